// The estimated time of a BLAS call.
#include "strided/gemm/cost.h"

#include "strided/gemm/routes/blas/plan.h"

namespace strided::gemm::blas {
namespace {

// The family of cuBLAS's kernels that a product gets.
struct KernelFamily {
  int64_t tile_side;
  const BlasKernelCosts& costs;
  double slowdown = 1;
};

KernelFamily half_family(const Product& core, int alignment, const BlasCosts& costs) {
  const bool single = count(core.batch) == 1;
  const int64_t k = count(core.k);
  // cuBLAS keeps its fastest tensor-core kernels for lines that start and end on 16 bytes. They take no pointer arrays.
  if (alignment == kVectorBytes) {
    return single ? KernelFamily{64, costs.half_one, k > 20000 ? costs.half_long_sum_factor : 1}
                  : KernelFamily{64, costs.half_batch, core.batch.size() > 1 ? costs.half_pointer_arrays_factor : 1};
  }
  if (!single && std::max(count(core.m), count(core.n)) <= 16)
    return KernelFamily{16, costs.half_small, alignment < 4 && k > 64 ? costs.half_odd_small_factor : 1};
  if (alignment >= 4) return single ? KernelFamily{64, costs.half_pairs_one} : KernelFamily{64, costs.half_pairs_batch};
  if (!single) return KernelFamily{64, costs.half_odd_batch};
  // So short a sum is bound by its unaligned stores, and in fp16 often gets a kernel that takes twice as long again.
  return KernelFamily{64, costs.half_odd_one, k <= 8 ? costs.half_odd_short_sum_factor : 1};
}

// A short sum gains nothing, and a narrow result only if the other two extents are long.
bool gains_by_tf32(const Product& core) {
  const int64_t shorter = std::min(count(core.m), count(core.n));
  const int64_t longer = std::max(count(core.m), count(core.n));
  const int64_t k = count(core.k);
  return !is_double(core.dtype) && k > 16 && (shorter > 16 || (shorter > 1 && std::min(longer, k) >= 128));
}

KernelFamily tf32_family(const Product& core, int alignment, const BlasCosts& costs) {
  const bool single = count(core.batch) == 1;
  if (core.dtype == Dtype::c64)
    return single ? KernelFamily{32, costs.tf32_c64_one} : KernelFamily{32, costs.tf32_c64_batch};
  if (alignment == kVectorBytes) return single ? KernelFamily{128, costs.tf32_one} : KernelFamily{64, costs.tf32_batch};
  return single ? KernelFamily{64, costs.tf32_odd_one} : KernelFamily{64, costs.tf32_odd_batch};
}

// A single matrix and a batch get different kernels.
KernelFamily family_of(const Product& core, int alignment, const Target& target) {
  const BlasCosts& costs = target.profile().blas;
  const bool single = count(core.batch) == 1;
  const int64_t shorter = std::min(count(core.m), count(core.n));
  if (shorter == 1) {
    // The matrix-vector kernels conjugate a matrix only if it is contiguous along the sum. Others get a large tile.
    const int matrix = count(core.m) > 1 ? A : B;
    if (single && core.outputs() > 1 && core.conj[matrix] && first(core.k).stride[matrix] != 1)
      return KernelFamily{64, costs.conjugate_vector};
    if (single) return KernelFamily{16, costs.vector_one};
    if (!core.conj[A] && !core.conj[B]) return KernelFamily{16, costs.vector_batch};
    // A conjugate keeps a batch from the matrix-vector kernels, and in complex128 it gets a very large tile.
    if (core.dtype == Dtype::c128) return KernelFamily{64, costs.c128_conjugate_vectors};
  }
  if (is_half(core.dtype)) return half_family(core, alignment, costs);
  if (target.tf32 && gains_by_tf32(core)) return tf32_family(core, alignment, costs);
  if (core.dtype == Dtype::f64) return single ? KernelFamily{32, costs.f64_one} : KernelFamily{32, costs.f64_batch};
  if (core.dtype == Dtype::c64) return single ? KernelFamily{32, costs.c64_one} : KernelFamily{32, costs.c64_batch};
  if (core.dtype == Dtype::c128) return single ? KernelFamily{16, costs.c128_one} : KernelFamily{16, costs.c128_batch};
  // A batch of few rows has a kernel that splits a long sum, if both operands are contiguous along it.
  const Axis<3> k = first(core.k);
  if (!single && count(core.m) <= 16 && k.size >= 128 && k.stride[A] == 1 && k.stride[B] == 1)
    return KernelFamily{32, costs.f32_few_rows};
  if (shorter <= 16) return single ? KernelFamily{32, costs.f32_narrow_one} : KernelFamily{32, costs.f32_narrow_batch};
  return single ? KernelFamily{32, costs.f32_one} : KernelFamily{32, costs.f32_batch};
}

// These sometimes get a far slower kernel than is usual for their family.
double risk_of(const Product& core, int alignment, const BlasCosts& costs) {
  if (is_half(core.dtype) && alignment < kVectorBytes) return costs.odd_half_risk_factor;
  if (core.dtype == Dtype::f64 && alignment < kVectorBytes && std::min(count(core.m), count(core.n)) >= 64)
    return costs.odd_f64_risk_factor;
  return core.dtype == Dtype::c128 && std::max(count(core.m), count(core.n)) <= 16 ? costs.small_c128_risk_factor : 1;
}

// Large, aligned fp64 matrices take less than is usual for their family.
double share_at_best(const Product& core, int alignment, const BlasCosts& costs) {
  if (core.dtype != Dtype::f64 || alignment < kVectorBytes) return 1;
  const int64_t least = std::min({count(core.m), count(core.n), count(core.k)});
  return least >= 128 ? costs.large_f64_factor : least >= 64 ? costs.medium_f64_factor : 1;
}

// cuBLAS splits a long sum to fill the chip, but only that of a single matrix, poorly for a single result, and not for
// a conjugate times a vector.
int64_t pieces_of_sum(const Product& core) {
  const int64_t shorter = std::min(count(core.m), count(core.n));
  const int64_t longer = std::max(count(core.m), count(core.n));
  const int64_t k = count(core.k);
  if (count(core.batch) > 1 || longer == 1 || (shorter == 1 && (core.conj[A] || core.conj[B]))) return 1;
  if (is_half(core.dtype)) return ceil_div(k, 512);
  // In the other types, a small and narrow result often gets a kernel that splits little or not at all.
  if (is_double(core.dtype) && shorter > 1 && shorter * longer <= 512 && k < 16384) return 1;
  if (shorter > 1 && shorter <= 16 && longer <= 128) return k < 8192 ? 1 : 32;
  return ceil_div(k, 256);
}

}  // namespace

int line_alignment(const Product& product, int operand, const Matrix& matrix) {
  int64_t strides = matrix.ld | (matrix.line > 1 ? matrix.line : 0);
  for (const auto& axis : product.batch) strides |= axis.stride[operand];
  return std::min(product.alignment[operand], alignment_of(strides * size_of(product.dtype)));
}

double call_cost(const Plan& plan, const std::array<Matrix, 3>& matrices, const Target& target) {
  const Product& core = plan.core;
  const int64_t m = count(core.m);
  const int64_t n = count(core.n);
  const int64_t k = count(core.k);
  const auto batch = static_cast<double>(count(core.batch));
  const std::array<int64_t, 3> elements{m * k, k * n, m * n};

  int alignment = kVectorBytes;
  double bytes = 0;
  for (int operand : {A, B, C}) {
    alignment = std::min(alignment, line_alignment(core, operand, matrices[operand]));
    const int64_t width = size_of(operand == C ? plan.result_type() : core.dtype);
    const int passes = target.cuda && operand == C && !plan.steps.empty() ? 2 : 1;
    // A shared matrix saves cuBLAS next to nothing.
    bytes += (target.cuda ? batch : matrices_read(core.batch, operand, target)) *
             static_cast<double>(elements[operand] * width * passes);
  }

  const double memory = bytes / bytes_per_microsecond(target);
  if (!target.cuda) {
    const auto flops = static_cast<double>(2 * round_up(m, 8) * round_up(n, 8) * round_up(k, 4));
    const CpuCosts& cpu = target.profile().cpu;
    const double rate =
        cpu.flop_bytes_per_us * target.processors / static_cast<double>(std::max<int64_t>(size_of(core.dtype), 4));
    return target.profile().device.launch_us + batch * (cpu.blas_call_us + flops / rate) +
           cpu.blas_bytes_factor * memory;
  }

  const KernelFamily family = family_of(core, alignment, target);
  const auto& kernel = family.costs;
  const auto& costs = target.profile().blas;
  const double tiles = batch * static_cast<double>(ceil_div(m, family.tile_side) * ceil_div(n, family.tile_side));
  const double compute = slowness(target) * tiles * (kernel.tile_ns + static_cast<double>(k) * kernel.term_ns) / 1000;
  const auto pieces = static_cast<double>(pieces_of_sum(core));
  const double busy = std::min(1.0, tiles * pieces / (kernel.tiles_to_fill * target.processors));
  const double moving = memory * kernel.bytes_factor;
  const double waiting = kernel.latency_ns * static_cast<double>(k) / pieces / 1000;
  const double running = (std::max(compute, moving) + costs.unhidden_share * std::min(compute, moving)) / busy;
  const double pointer_arrays = core.batch.size() > 1 ? costs.pointer_arrays_us : 0;
  // Very short sums measure slower than their family.
  const double slowdown =
      family.slowdown * (k <= 8 ? costs.short_sum_factor : 1) * share_at_best(core, alignment, costs);
  return kernel.start_us + pointer_arrays + waiting + slowdown * risk_of(core, alignment, costs) * running +
         fp64_cost(core, target);
}

}  // namespace strided::gemm::blas
