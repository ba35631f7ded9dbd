// The blas route's products that cuBLASLt does better than cuBLAS.
#include <map>
#include <tuple>

#include "strided/gemm/routes/blas/call.h"
#include "strided/gemm/routes/blas/faults.h"

namespace strided::gemm::blas {
namespace {

// What cuBLAS itself has on Hopper. Only as much as the chosen kernel needs is allocated.
constexpr size_t kSplitWorkspaceBytes = size_t{32} << 20;

enum class LtVariant : uint8_t { plain, bias, pointer_arrays };

// A cuBLAS handle is a cuBLASLt handle too.
cublasLtHandle_t lt_handle(const Context& context) { return reinterpret_cast<cublasLtHandle_t>(context.handle); }

// The descriptors and the kernel of one cuBLASLt product.
struct LtProduct {
  // Choosing the kernel costs more than a small product. Returns null if there is none.
  static LtProduct* find(LtVariant variant, const Product& p, const Call& call, const Axis<3>& batch, int alignment,
                         const Context& context) {
    constexpr size_t kCapacity = 1024;
    const auto key = std::tuple(variant, call.m, call.n, call.k, call.type, call.result_type, call.ld, call.op,
                                batch.size, batch.stride, alignment, context.device, context.target.tf32,
                                context.target.split_k, context.bias_workspace_bytes);
    thread_local std::map<std::remove_const_t<decltype(key)>, LtProduct> cache;
    if (cache.size() >= kCapacity) cache.clear();
    LtProduct& product = cache.try_emplace(key, variant, p, call, batch, alignment, context).first->second;
    return product.found != 0 ? &product : nullptr;
  }

  LtProduct(LtVariant variant, const Product& p, const Call& call, const Axis<3>& batch, int alignment,
            const Context& context) {
    const bool tf32 = context.target.tf32 && p.dtype == Dtype::f32;
    check_blas(cublasLtMatmulDescInit(&operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : call.compute,
                                      data_type(accumulator(p.dtype))));
    set(CUBLASLT_MATMUL_DESC_TRANSA, call.op[B]);
    set(CUBLASLT_MATMUL_DESC_TRANSB, call.op[A]);
    if (variant == LtVariant::bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    const int rows[] = {call.m, call.k, call.m};
    const int columns[] = {call.k, call.n, call.n};
    for (int i : {A, B, C}) {
      const bool plain = i == C || call.op[i] == CUBLAS_OP_N;
      check_blas(cublasLtMatrixLayoutInit(&layout[i], i == C ? call.result_type : call.type,
                                          plain ? columns[i] : rows[i], plain ? rows[i] : columns[i], call.ld[i]));
      const auto describe = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
        check_blas(cublasLtMatrixLayoutSetAttribute(&layout[i], attribute, &value, sizeof value));
      };
      describe(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch.size));
      describe(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch.stride[i]);
#if CUBLAS_VER_MAJOR >= 13
      if (variant == LtVariant::pointer_arrays)
        describe(CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, uint32_t{CUBLASLT_BATCH_MODE_POINTER_ARRAY});
#endif
    }

    cublasLtMatmulPreferenceOpaque_t preference;
    check_blas(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    const size_t workspace = variant == LtVariant::plain  ? kSplitWorkspaceBytes
                             : variant == LtVariant::bias ? context.bias_workspace_bytes
                                                          : 0;
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace});
    // The other ways to split a sum round to the result's type, and their kernels are slower unless the sum is long.
    if (is_half(p.dtype) || call.k < 1024)
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    if (!context.target.split_k)
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
    for (auto attribute : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                           CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, static_cast<uint32_t>(alignment));
    }
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(lt_handle(context), &operation, &layout[B], &layout[A], &layout[C], &layout[C],
                                       &preference, 1, &kernel, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_blas(status);
    if (found != 0 && is_half(p.dtype)) keep_every_term(call.k);
  }

  // Fewer splits need no more workspace.
  void keep_every_term(int64_t k) {
    int32_t splits = 0;
    size_t written = 0;
    check_blas(cublasLtMatmulAlgoConfigGetAttribute(&kernel.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                                    sizeof splits, &written));
    if (splits <= 1 || !drops_terms(k, splits)) return;
    while (drops_terms(k, splits)) --splits;
    const auto configure = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulAlgoConfigSetAttribute(&kernel.algo, attribute, &value, sizeof value));
    };
    configure(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, splits);
    if (splits == 1) configure(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value));
  }

  void run(const Operands& o, Dtype dtype, const Context& context) {
    const Scalar alpha(o.alpha, dtype);
    const Scalar beta(o.beta, dtype);
    if (o.bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, o.bias);
    check_blas(cublasLtMatmul(lt_handle(context), &operation, alpha.get(), o.b, &layout[B], o.a, &layout[A], beta.get(),
                              o.c, &layout[C], o.c, &layout[C], &kernel.algo, context.workspace(kernel.workspaceSize),
                              kernel.workspaceSize, context.stream));
  }

  cublasLtMatmulDescOpaque_t operation{};
  std::array<cublasLtMatrixLayoutOpaque_t, 3> layout{};
  cublasLtMatmulHeuristicResult_t kernel{};
  int found = 0;
};

}  // namespace

// Given pointer arrays, cuBLAS passes over its fastest kernels for matrices in double precision, and cuBLASLt does not.
bool run_arrays_by_lt(const Product& p, const Call& call, int batch, const Operands& arrays, const Context& context) {
  if (CUBLAS_VER_MAJOR < 13 || !is_double(p.dtype) || std::min(call.m, call.n) == 1) return false;
  LtProduct* product = LtProduct::find(LtVariant::pointer_arrays, p, call, {batch, {}}, kVectorBytes, context);
  if (product != nullptr) product->run(arrays, p.dtype, context);
  return product != nullptr;
}

void run_one_by_lt(const Product& p, const Call& call, const Operands& operands, const Context& context) {
  const auto bits = [](const void* address) { return reinterpret_cast<intptr_t>(address); };
  const int alignment = alignment_of(bits(operands.a) | bits(operands.b) | bits(operands.c));
  LtProduct* product = LtProduct::find(LtVariant::plain, p, call, {}, alignment, context);
  if (product == nullptr) check_blas(CUBLAS_STATUS_NOT_SUPPORTED);
  product->run(operands, p.dtype, context);
}

bool run_with_bias_by_lt(const Plan& plan, const Operands& operands, const Context& context) {
  const Product& p = plan.core;
  const Axis<3> batch = first(p.batch);
  if (batch.size > batch_limit(p.batch)) return false;
  const Call call(plan);
  LtProduct* product = LtProduct::find(LtVariant::bias, p, call, batch, kVectorBytes, context);
  if (product == nullptr) return false;
  for (int64_t i = 0; i < count(plan.calls); ++i)
    product->run(call.at(operands, offsets_at(plan.calls, i)), p.dtype, context);
  return true;
}

}  // namespace strided::gemm::blas
