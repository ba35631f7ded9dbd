// A plan's core in the terms of cuBLAS and cuBLASLt. They are column-major, so they are handed C' = B' A'.
#pragma once

#include "strided/device/runtime.h"
#include "strided/gemm/routes/blas/cublas.h"

namespace strided::gemm::blas {

inline void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("torchops: cuBLAS failed with ") + cublasGetStatusName(status));
  }
}

inline cudaDataType_t data_type(Dtype dtype) {
  constexpr cudaDataType_t kTypes[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F, CUDA_C_32F, CUDA_C_64F};
  return kTypes[static_cast<int>(dtype)];
}

// alpha or beta in the compute type. A real type reads the leading, real part.
class Scalar {
 public:
  Scalar(std::complex<double> value, Dtype dtype) : wide_(value), narrow_(value), is_wide_(is_double(dtype)) {}
  const void* get() const { return is_wide_ ? static_cast<const void*>(&wide_) : &narrow_; }

 private:
  alignas(16) std::complex<double> wide_;
  alignas(8) std::complex<float> narrow_;
  bool is_wide_;
};

struct Call {
  explicit Call(const Plan& plan)
      : m(static_cast<int>(count(plan.core.m))),
        n(static_cast<int>(count(plan.core.n))),
        k(static_cast<int>(count(plan.core.k))),
        type(data_type(plan.core.dtype)),
        compute(is_double(plan.core.dtype) ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) {
    const Product& p = plan.core;
    const Dtype result = plan.result_type();
    result_type = data_type(result);
    width = {size_of(p.dtype), size_of(p.dtype), size_of(result)};
    const Matrix matrices[] = {as_matrix(first(p.m), first(p.k), A), as_matrix(first(p.k), first(p.n), B),
                               as_matrix(first(p.m), first(p.n), C)};
    for (int i : {A, B, C}) ld[i] = static_cast<int>(matrices[i].ld);
    for (int i : {A, B}) op[i] = matrices[i].row_major ? CUBLAS_OP_N : p.conj[i] ? CUBLAS_OP_C : CUBLAS_OP_T;
  }

  Operands at(Operands base, const std::array<int64_t, 3>& offset) const {
    base.a = static_cast<const char*>(base.a) + offset[A] * width[A];
    base.b = static_cast<const char*>(base.b) + offset[B] * width[B];
    base.c = static_cast<char*>(base.c) + offset[C] * width[C];
    return base;
  }

  int m, n, k;
  cudaDataType_t type, result_type;
  cublasComputeType_t compute;
  std::array<int64_t, 3> width{};
  std::array<int, 3> ld{};
  std::array<cublasOperation_t, 2> op{};
};

// Some cuBLAS kernels put the batch in a 16-bit grid dimension, or index it with 32-bit offsets.
inline int64_t batch_limit(const Axes<3>& batch) {
  const Axis<3> axis = first(batch);
  const int64_t reach = batch.size() == 1 ? *std::max_element(axis.stride.begin(), axis.stride.end()) : 1;
  return std::clamp<int64_t>(INT32_MAX / std::max<int64_t>(reach, 1), 1, 32768);
}

// Writes the addresses of every A, then every B, then every C of a batch.
void fill_pointers(const Axes<3>& batch, const std::array<const void*, 3>& bases, const std::array<int64_t, 3>& widths,
                   void** pointers, cudaStream_t stream);

// C = alpha * A B + bias. Returns false, having launched nothing, if cuBLASLt has no kernel for the plan.
bool run_with_bias_by_lt(const Plan& plan, const Operands& operands, const Context& context);

// The operands are arrays of `batch` pointers. Returns false, having launched nothing, if cuBLAS suits them better.
bool run_arrays_by_lt(const Product& p, const Call& call, int batch, const Operands& arrays, const Context& context);

// One matrix through cuBLASLt, which lets its caller see and change how the sum is split.
void run_one_by_lt(const Product& p, const Call& call, const Operands& operands, const Context& context);

}  // namespace strided::gemm::blas
