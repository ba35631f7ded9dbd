// The blas route's products that cuBLASLt does better than cuBLAS.
#include <map>
#include <tuple>

#include "strided/gemm/blas_call.h"

namespace strided::gemm {
namespace {

// The descriptors and the kernel of one cuBLASLt product: a strided batch with a bias, or pointer arrays without one.
struct LtProduct {
  // Choosing the kernel costs more than a small product. Returns null if there is none.
  static LtProduct* find(const Product& p, const Call& call, const Axis<3>& batch, const LtContext& context) {
    constexpr size_t kCapacity = 1024;
    const auto key = std::tuple(call.m, call.n, call.k, call.type, call.ld, call.op, batch.size, batch.stride,
                                p.batch.size() > 1, context.device, context.tf32, context.workspace_bytes);
    thread_local std::map<std::remove_const_t<decltype(key)>, LtProduct> cache;
    if (cache.size() >= kCapacity) cache.clear();
    LtProduct& product = cache.try_emplace(key, p, call, batch, context).first->second;
    return product.found != 0 ? &product : nullptr;
  }

  LtProduct(const Product& p, const Call& call, const Axis<3>& batch, const LtContext& context) {
    const bool tf32 = context.tf32 && p.dtype == Dtype::f32;
    check_blas(cublasLtMatmulDescInit(&operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : call.compute,
                                      data_type(accumulator(p.dtype))));
    set(CUBLASLT_MATMUL_DESC_TRANSA, call.op[B]);
    set(CUBLASLT_MATMUL_DESC_TRANSB, call.op[A]);
    const bool arrays = p.batch.size() > 1;
    if (!arrays) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    const int rows[] = {call.m, call.k, call.m};
    const int columns[] = {call.k, call.n, call.n};
    for (int i : {A, B, C}) {
      const bool plain = i == C || call.op[i] == CUBLAS_OP_N;
      check_blas(cublasLtMatrixLayoutInit(&layout[i], call.type, plain ? columns[i] : rows[i],
                                          plain ? rows[i] : columns[i], call.ld[i]));
      const auto describe = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
        check_blas(cublasLtMatrixLayoutSetAttribute(&layout[i], attribute, &value, sizeof value));
      };
      describe(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch.size));
      describe(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch.stride[i]);
#if CUBLAS_VER_MAJOR >= 13
      if (arrays) describe(CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, uint32_t{CUBLASLT_BATCH_MODE_POINTER_ARRAY});
#endif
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

  void run(const Operands& o, Dtype dtype, const LtContext& context, cudaStream_t stream) {
    const Scalar alpha(o.alpha, dtype);
    const Scalar beta(o.beta, dtype);
    if (o.bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, o.bias);
    check_blas(cublasLtMatmul(context.handle, &operation, alpha.get(), o.b, &layout[B], o.a, &layout[A], beta.get(),
                              o.c, &layout[C], o.c, &layout[C], &kernel.algo, context.workspace,
                              context.workspace_bytes, stream));
  }

  cublasLtMatmulDescOpaque_t operation{};
  std::array<cublasLtMatrixLayoutOpaque_t, 3> layout{};
  cublasLtMatmulHeuristicResult_t kernel{};
  int found = 0;
};

}  // namespace

// Given pointer arrays, cuBLAS passes over its fastest kernels for matrices in double precision, and cuBLASLt does not.
bool run_arrays_by_lt(const Product& p, const Call& call, int batch, const Operands& arrays, cublasHandle_t handle,
                      cudaStream_t stream) {
  if (CUBLAS_VER_MAJOR < 13 || !is_double(p.dtype) || std::min(call.m, call.n) == 1) return false;
  // A cuBLAS handle is a cuBLASLt handle too.
  LtContext context{reinterpret_cast<cublasLtHandle_t>(handle), nullptr, 0, 0, false};
  check(cudaGetDevice(&context.device), "finding the device");
  LtProduct* product = LtProduct::find(p, call, {batch, {}}, context);
  if (product != nullptr) product->run(arrays, p.dtype, context, stream);
  return product != nullptr;
}

bool run_blas_with_bias(const Plan& plan, const Operands& operands, const LtContext& context, cudaStream_t stream) {
  const Product& p = plan.core;
  const Axis<3> batch = first(p.batch);
  if (batch.size > batch_limit(p.batch)) return false;
  const Call call(plan);
  LtProduct* product = LtProduct::find(p, call, batch, context);
  if (product == nullptr) return false;
  for (int64_t i = 0; i < count(plan.calls); ++i)
    product->run(call.at(operands, offsets_at(plan.calls, i)), p.dtype, context, stream);
  return true;
}

}  // namespace strided::gemm
