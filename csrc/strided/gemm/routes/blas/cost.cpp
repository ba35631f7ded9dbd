// The estimated time of a BLAS call.
#include "strided/gemm/cost.h"

#include "strided/gemm/routes/blas/plan.h"

namespace strided::gemm::blas {
namespace {

// How cuBLAS's kernels for one kind of product behave. They take square tiles of the result.
struct Kind {
  int64_t side;
  double start;               // microseconds
  double per_tile, per_term;  // nanoseconds of the whole GPU
  double latency;             // nanoseconds for each term of a block's sum
  double memory_factor;       // over the time of a plain copy
  double tiles_to_fill;       // for each multiprocessor
  double slowdown = 1;
};

Kind half_kind(const Product& core, int alignment) {
  const bool single = count(core.batch) == 1;
  const int64_t k = count(core.k);
  // cuBLAS keeps its fastest tensor-core kernels for lines that start and end on 16 bytes. They take no pointer arrays.
  if (alignment == kVectorBytes) {
    return single ? Kind{64, 2.5, 2.2, 0.012, 2.2, 0.87, 0.15, k > 20000 ? 1.3 : 1}
                  : Kind{64, 2.8, 2.6, 0.0099, 1.1, 0.75, 0.21, core.batch.size() > 1 ? 1.4 : 1};
  }
  if (!single && std::max(count(core.m), count(core.n)) <= 16)
    return {16, 3.1, 1.2, 0.0094, 6.8, 0.74, 1.4, alignment < 4 && k > 64 ? 1.7 : 1};
  if (alignment >= 4) return single ? Kind{64, 3.2, 3.4, 0.064, 5, 1.4, 0.33} : Kind{64, 3, 1.9, 0.014, 2.3, 1.8, 0.4};
  if (!single) return {64, 3.1, 4.3, 0.039, 7.3, 2.5, 0.4};
  // So short a sum is bound by its unaligned stores, and in fp16 often gets a kernel that takes twice as long again.
  return {64, 4.4, 3.6, 0.11, 2.8, 1.6, 0.24, k <= 8 ? 1.25 : 1};
}

// A short sum gains nothing, and a narrow result only if the other two extents are long.
bool gains_by_tf32(const Product& core) {
  const int64_t shorter = std::min(count(core.m), count(core.n));
  const int64_t longer = std::max(count(core.m), count(core.n));
  const int64_t k = count(core.k);
  return !is_double(core.dtype) && k > 16 && (shorter > 16 || (shorter > 1 && std::min(longer, k) >= 128));
}

Kind tf32_kind(const Product& core, int alignment) {
  const bool single = count(core.batch) == 1;
  if (core.dtype == Dtype::c64)
    return single ? Kind{32, 3.5, 0.05, 0.053, 15, 1.1, 0.05} : Kind{32, 2.8, 2.6, 0.045, 14, 0.9, 0.19};
  if (alignment == kVectorBytes)
    return single ? Kind{128, 3.6, 0.05, 0.15, 10, 1, 0.05} : Kind{64, 3, 2.5, 0.032, 5.6, 0.91, 0.23};
  return single ? Kind{64, 3.6, 0.05, 0.086, 15, 1.5, 0.05} : Kind{64, 3.7, 4.3, 0.068, 10, 1.1, 0.091};
}

// A single matrix and a batch get different kernels.
Kind kind_of(const Product& core, int alignment, const Target& target) {
  const bool single = count(core.batch) == 1;
  const int64_t shorter = std::min(count(core.m), count(core.n));
  if (shorter == 1) {
    // The matrix-vector kernels conjugate a matrix only if it is contiguous along the sum. Others get a large tile.
    const int matrix = count(core.m) > 1 ? A : B;
    if (single && core.outputs() > 1 && core.conj[matrix] && first(core.k).stride[matrix] != 1)
      return {64, 3.1, 20, 0.58, 0, 1, 1};
    if (single) return {16, 3.1, 0.62, 0.0094, 2.7, 0.94, 0.71};
    if (!core.conj[A] && !core.conj[B]) return {16, 2.9, 0.72, 0.013, 0.83, 1.1, 0.59};
    // A conjugate keeps a batch from the matrix-vector kernels, and in complex128 it gets a very large tile.
    if (core.dtype == Dtype::c128) return {64, 2.7, 21, 0.42, 5.1, 0.96, 0.78};
  }
  if (is_half(core.dtype)) return half_kind(core, alignment);
  if (target.tf32 && gains_by_tf32(core)) return tf32_kind(core, alignment);
  if (core.dtype == Dtype::f64)
    return single ? Kind{32, 3.6, 2.4, 0.041, 6.8, 1.1, 0.28} : Kind{32, 3, 3, 0.047, 5.2, 0.72, 0.49};
  if (core.dtype == Dtype::c64)
    return single ? Kind{32, 3.4, 2, 0.15, 9.6, 0.85, 1.8} : Kind{32, 3, 2.9, 0.15, 16, 0.65, 1.3};
  if (core.dtype == Dtype::c128)
    return single ? Kind{16, 3.9, 1.7, 0.031, 3.4, 1.1, 0.6} : Kind{16, 4.4, 2.1, 0.032, 1.9, 0.92, 0.54};
  // A batch of few rows has a kernel that splits a long sum, if both operands are contiguous along it.
  const Axis<3> k = first(core.k);
  if (!single && count(core.m) <= 16 && k.size >= 128 && k.stride[A] == 1 && k.stride[B] == 1)
    return {32, 2.8, 1.7, 0.058, 4, 0.54, 1.2};
  if (shorter <= 16)
    return single ? Kind{32, 4.2, 1, 0.095, 9.2, 0.99, 0.48} : Kind{32, 2.8, 1.7, 0.058, 9.1, 0.54, 2.8};
  return single ? Kind{32, 3.6, 0.92, 0.047, 8.8, 1.1, 1.1} : Kind{32, 2.7, 1.5, 0.043, 18, 0.54, 2.3};
}

// These sometimes get a far slower kernel than is usual for their kind.
double risk_of(const Product& core, int alignment) {
  if (is_half(core.dtype) && alignment < kVectorBytes) return 1.1;
  if (core.dtype == Dtype::f64 && alignment < kVectorBytes && std::min(count(core.m), count(core.n)) >= 64) return 1.2;
  return core.dtype == Dtype::c128 && std::max(count(core.m), count(core.n)) <= 16 ? 1.25 : 1;
}

// Large, aligned fp64 matrices take less than is usual for their kind.
double share_at_best(const Product& core, int alignment) {
  if (core.dtype != Dtype::f64 || alignment < kVectorBytes) return 1;
  const int64_t least = std::min({count(core.m), count(core.n), count(core.k)});
  return least >= 128 ? 0.8 : least >= 64 ? 0.86 : 1;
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
    bytes += (target.cuda ? batch : matrices_read(core.batch, operand)) *
             static_cast<double>(elements[operand] * width * passes);
  }

  const double memory = bytes / bytes_per_microsecond(target);
  if (!target.cuda) {
    const auto flops = static_cast<double>(2 * round_up(m, 8) * round_up(n, 8) * round_up(k, 4));
    const double rate = 2e5 * target.processors / static_cast<double>(std::max<int64_t>(size_of(core.dtype), 4));
    return kLaunch + batch * (0.3 + flops / rate) + 0.5 * memory;
  }

  const Kind kind = kind_of(core, alignment, target);
  const double tiles = batch * static_cast<double>(ceil_div(m, kind.side) * ceil_div(n, kind.side));
  const double compute = slowness(target) * tiles * (kind.per_tile + static_cast<double>(k) * kind.per_term) / 1000;
  const auto pieces = static_cast<double>(pieces_of_sum(core));
  const double busy = std::min(1.0, tiles * pieces / (kind.tiles_to_fill * target.processors));
  const double moving = memory * kind.memory_factor;
  const double waiting = kind.latency * static_cast<double>(k) / pieces / 1000;
  const double running = (std::max(compute, moving) + 0.3 * std::min(compute, moving)) / busy;
  const double pointer_arrays = core.batch.size() > 1 ? 1.5 : 0;
  // Very short sums measure slower than their kind.
  const double slowdown = kind.slowdown * (k <= 8 ? 1.15 : 1) * share_at_best(core, alignment);
  return kind.start + pointer_arrays + waiting + slowdown * risk_of(core, alignment) * running +
         fp64_cost(core, target);
}

}  // namespace strided::gemm::blas
