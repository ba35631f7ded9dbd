// What the decompositions into values and vectors share: their failures, their verdict, and pieces of their gradients.
#pragma once

#include "ops/linalg/factor.h"
#include "ops/products/product.h"

namespace torchops {

// The routines take wide matrices, and give their vectors as rows. An undefined tensor stays undefined.
inline bool is_tall(const Tensor& a) { return a.size(-2) > a.size(-1); }
inline Tensor adjoint_if(bool wanted, const Tensor& t) { return wanted && t.defined() ? t.mH() : t; }
inline Tensor or_undefined(const OptionalTensor& t) { return t.value_or(Tensor()); }

inline at::TensorOptions real_options(const Tensor& t) {
  return t.options().dtype(c10::toRealValueType(t.scalar_type()));
}

// Room for a routine's report on each matrix. Undefined where the host could not read it.
Tensor status_for(const Tensor& a);

// Waits for the device, and raises if a matrix did not converge. Whether one that is not finite raises depends on the
// device and on torch's version, so `stock` is tried on those. If it returns, their results stay NaN.
void check_status(const Tensor& status, const Tensor& a, const char* name,
                  c10::function_ref<void(const Tensor&)> stock);

// Raises torch's error if any element is set: the loss depends on the phase of a complex vector. It waits for the
// device, and does nothing for a tensor that is undefined or cannot be read.
void check_phases(const Tensor& depends, const char* op, const char* vectors);

// Requires the type and device of `like`, and these sizes, of a tensor that is given.
void check_given(const char* op, const char* name, const OptionalTensor& t, const at::TensorOptions& like, Sizes sizes);

// The gradient of the matrices that have these eigenvalues and vectors, in differentiable operators.
Tensor eigen_gradient(const char* op, const Tensor& values, const Tensor& vectors, const OptionalTensor& values_grad,
                      const OptionalTensor& vectors_grad, bool hermitian);

// The tangents of the eigenvalues and of the vectors, from that of the matrices.
Pair eigen_tangents(const char* op, const Pair& results, const Tensor& tangent, bool hermitian);

// Element (i, j) is values[j] - values[i], and 1 on the diagonal.
Tensor gaps_between(const Tensor& values);

// Whether a result is the same, to rounding, whoever computes it. Vectors' signs and the order of eig's values are not.
enum class Answer : uint8_t { unique, one_of_many };

// One block computes a matrix, so above `most_alone` it takes several matrices to beat a library.
Verdict spectral_verdict(const CallSite& site, const Tensor& a, const small::Routine& routine, Answer answer,
                         int64_t most_alone = 64);

}  // namespace torchops
