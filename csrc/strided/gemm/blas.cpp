// The blas route through cuBLAS. cuBLAS is column-major, so it is handed C' = B' A'.
#include <map>

#include "strided/gemm/kernels.h"

namespace strided::gemm {
namespace {

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("torchops: cuBLAS failed with ") + cublasGetStatusName(status));
  }
}

cudaDataType_t data_type(Dtype dtype) {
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
    const Dtype result = plan.partials != 0 ? accumulator(p.dtype) : p.dtype;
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
int64_t batch_limit(const Axes<3>& batch) {
  const Axis<3> axis = first(batch);
  const int64_t reach = batch.size() == 1 ? *std::max_element(axis.stride.begin(), axis.stride.end()) : 1;
  return std::clamp<int64_t>(INT32_MAX / std::max<int64_t>(reach, 1), 1, 32768);
}

void run_batch(const Product& p, const Call& call, const Operands& base, cublasHandle_t handle, void** pointers,
               cudaStream_t stream) {
  const Scalar alpha(base.alpha, p.dtype);
  const Scalar beta(base.beta, p.dtype);
  const int64_t total = count(p.batch);
  const int64_t limit = batch_limit(p.batch);
  if (p.batch.size() > 1) fill_pointers(p.batch, {base.a, base.b, base.c}, call.width, pointers, stream);
  for (int64_t start = 0; start < total; start += limit) {
    const int batch = static_cast<int>(std::min(limit, total - start));
    const Operands o = call.at(base, offsets_at(p.batch, start));
    if (batch == 1) {
      check_blas(cublasGemmEx(handle, call.op[B], call.op[A], call.n, call.m, call.k, alpha.get(), o.b, call.type,
                              call.ld[B], o.a, call.type, call.ld[A], beta.get(), o.c, call.result_type, call.ld[C],
                              call.compute, CUBLAS_GEMM_DEFAULT));
    } else if (p.batch.size() == 1) {
      const auto& stride = p.batch[0].stride;
      check_blas(cublasGemmStridedBatchedEx(handle, call.op[B], call.op[A], call.n, call.m, call.k, alpha.get(), o.b,
                                            call.type, call.ld[B], stride[B], o.a, call.type, call.ld[A], stride[A],
                                            beta.get(), o.c, call.result_type, call.ld[C], stride[C], batch,
                                            call.compute, CUBLAS_GEMM_DEFAULT));
    } else {
      void** array = pointers + start;
      check_blas(cublasGemmBatchedEx(handle, call.op[B], call.op[A], call.n, call.m, call.k, alpha.get(),
                                     array + B * total, call.type, call.ld[B], array + A * total, call.type, call.ld[A],
                                     beta.get(), array + C * total, call.result_type, call.ld[C], batch, call.compute,
                                     CUBLAS_GEMM_DEFAULT));
    }
  }
}

// Left to itself, cuBLAS adds the pieces of a split sum in the result's type. The handle is the caller's, so its
// mode is put back.
class FullPrecisionSums {
 public:
  explicit FullPrecisionSums(cublasHandle_t handle) : handle_(handle) {
    check_blas(cublasGetMathMode(handle, &mode_));
    check_blas(cublasSetMathMode(handle, cublasMath_t(mode_ | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)));
  }
  FullPrecisionSums(const FullPrecisionSums&) = delete;
  FullPrecisionSums& operator=(const FullPrecisionSums&) = delete;
  ~FullPrecisionSums() { cublasSetMathMode(handle_, mode_); }

 private:
  cublasHandle_t handle_;
  cublasMath_t mode_{};
};

// The descriptors and the kernel of one cuBLASLt product. Choosing the kernel costs more than a small product.
struct BiasProduct {
  BiasProduct(const Product& p, const Call& call, const LtContext& context) {
    const bool tf32 = context.tf32 && p.dtype == Dtype::f32;
    check_blas(cublasLtMatmulDescInit(&operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : call.compute,
                                      data_type(accumulator(p.dtype))));
    set(CUBLASLT_MATMUL_DESC_TRANSA, call.op[B]);
    set(CUBLASLT_MATMUL_DESC_TRANSB, call.op[A]);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    const int rows[] = {call.m, call.k, call.m};
    const int columns[] = {call.k, call.n, call.n};
    const Axis<3> batch = first(p.batch);
    const auto matrices = static_cast<int32_t>(batch.size);
    for (int i : {A, B, C}) {
      const bool plain = i == C || call.op[i] == CUBLAS_OP_N;
      check_blas(cublasLtMatrixLayoutInit(&layout[i], call.type, plain ? columns[i] : rows[i],
                                          plain ? rows[i] : columns[i], call.ld[i]));
      check_blas(
          cublasLtMatrixLayoutSetAttribute(&layout[i], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &matrices, sizeof matrices));
      check_blas(cublasLtMatrixLayoutSetAttribute(&layout[i], CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                  &batch.stride[i], sizeof(int64_t)));
    }

    cublasLtMatmulPreferenceOpaque_t preference;
    check_blas(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{context.workspace_bytes});
    // The other ways to split a sum round to the result's type, and their kernels are slower unless the sum is long.
    if (is_half(p.dtype) || call.k < 1024)
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (auto attribute : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                           CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, uint32_t{kVectorBytes});
    }
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        context.handle, &operation, &layout[B], &layout[A], &layout[C], &layout[C], &preference, 1, &kernel, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value));
  }

  cublasLtMatmulDescOpaque_t operation{};
  std::array<cublasLtMatrixLayoutOpaque_t, 3> layout{};
  cublasLtMatmulHeuristicResult_t kernel{};
  int found = 0;
};

}  // namespace

void run_blas(const Plan& plan, const Operands& operands, cublasHandle_t handle, void** pointers, cudaStream_t stream) {
  const Call call(plan);
  const FullPrecisionSums guard(handle);
  for (int64_t i = 0; i < count(plan.calls); ++i) {
    Operands base = call.at(operands, offsets_at(plan.calls, i));
    for (int64_t step = 0; step < count(plan.steps); ++step) {
      run_batch(plan.core, call, call.at(base, offsets_at(plan.steps, step)), handle, pointers, stream);
      base.beta = 1;
    }
  }
}

bool run_blas_with_bias(const Plan& plan, const Operands& operands, const LtContext& context, cudaStream_t stream) {
  const Product& p = plan.core;
  const Axis<3> batch = first(p.batch);
  if (batch.size > batch_limit(p.batch)) return false;
  const Call call(plan);

  constexpr size_t kCapacity = 1024;
  thread_local std::map<std::array<int64_t, 16>, BiasProduct> cache;
  if (cache.size() >= kCapacity) cache.clear();
  const std::array<int64_t, 16> key{call.m,          call.n,         call.k,          call.type,
                                    call.ld[A],      call.ld[B],     call.ld[C],      call.op[A],
                                    call.op[B],      batch.size,     batch.stride[A], batch.stride[B],
                                    batch.stride[C], context.device, context.tf32,    int64_t(context.workspace_bytes)};
  BiasProduct& product = cache.try_emplace(key, p, call, context).first->second;
  if (product.found == 0) return false;

  product.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.bias);
  const Scalar alpha(operands.alpha, p.dtype);
  const Scalar zero(0, p.dtype);
  auto& layout = product.layout;
  for (int64_t i = 0; i < count(plan.calls); ++i) {
    const Operands o = call.at(operands, offsets_at(plan.calls, i));
    check_blas(cublasLtMatmul(context.handle, &product.operation, alpha.get(), o.b, &layout[B], o.a, &layout[A],
                              zero.get(), o.c, &layout[C], o.c, &layout[C], &product.kernel.algo, context.workspace,
                              context.workspace_bytes, stream));
  }
  return true;
}

}  // namespace strided::gemm
