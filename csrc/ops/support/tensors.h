// Between torch's tensors and the engine's layouts.
#pragma once

#include <ATen/core/Tensor.h>

#include "strided/core/layout.h"
#include "strided/core/target.h"

namespace torchops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Pair = std::tuple<Tensor, Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;
using Sizes = c10::SymIntArrayRef;
using SizeVector = std::vector<c10::SymInt>;

inline OptionalTensor if_defined(const Tensor& t) { return t.defined() ? OptionalTensor(t) : std::nullopt; }

inline int64_t bytes_of(const Tensor& t) { return t.defined() ? t.numel() * t.element_size() : 0; }

// A meta tensor that the planners cannot tell from t.
Tensor meta_twin(const Tensor& t);

// fp16, bf16, fp32, fp64, complex64 or complex128.
bool is_blas_type(at::ScalarType type);
inline bool is_real_floating(at::ScalarType type) { return is_blas_type(type) && !c10::isComplexType(type); }

std::optional<strided::Dtype> engine_type(at::ScalarType type);

// Of the first element, in bytes. A meta tensor is taken to start an allocation.
int alignment(const at::Tensor& t);

// The strides of a dense tensor whose axes are stored in the same order as t's. They are t's own if it is dense.
SizeVector dense_strides(const at::Tensor& t);

// Dense with the last two axes exchanged, which is how torch stores the results of linear algebra.
SizeVector strides_by_columns(Sizes sizes);
at::Tensor empty_by_columns(Sizes sizes, const at::TensorOptions& options);

// `value`, copied only if it does not have these strides.
at::Tensor with_strides(const at::Tensor& value, Sizes strides);

// With leading axes of size 1 up to that rank.
at::Tensor with_rank(at::Tensor t, size_t rank);

// Whether a size is known to be 1, adding no guard on a size that depends on data.
bool is_one(const c10::SymInt& size);
bool same_sizes(Sizes a, Sizes b);
std::optional<SizeVector> broadcast_sizes(Sizes a, Sizes b);

// Requires sizes and strides that give each element of an allocation one place. Symbolic ones are checked when they
// run.
void check_dense(const char* op, const char* name, Sizes sizes, Sizes strides);

// Requires these sizes, which `what` names.
void check_sizes(const char* op, const char* name, const at::Tensor& t, const char* what, Sizes sizes);

// Whether its storage holds all of its elements. That of a traced tensor is taken to.
bool is_backed(const at::Tensor& t);

// Requires one dtype and one device.
void check_alike(const char* op, const char* name, const at::Tensor& t, const char* other_name,
                 const at::Tensor& other);

// Null for an undefined tensor. Asking torch for a mutable pointer would copy an input that is shared lazily.
inline void* address(const at::Tensor& t) { return t.defined() ? const_cast<void*>(t.const_data_ptr()) : nullptr; }

// t's stored values, under other strides: any conjugate or negative flag is dropped. It is an inference tensor, so it
// must not leave an operator, and can be written only below autograd.
at::Tensor raw_view(const at::Tensor& t, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset = 0);

template <int N>
at::Tensor raw_view(const at::Tensor& t, const strided::Axes<N>& axes, int operand, int64_t offset = 0) {
  at::DimVector sizes;
  at::DimVector strides;
  for (auto axis = std::make_reverse_iterator(axes.end()); axis.base() != axes.begin(); ++axis) {
    sizes.push_back(axis->size);
    strides.push_back(axis->stride[operand]);
  }
  return raw_view(t, sizes, strides, offset);
}

}  // namespace torchops
