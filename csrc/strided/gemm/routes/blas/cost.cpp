// The estimated time of a BLAS call.
#include "strided/gemm/cost.h"

#include "strided/gemm/routes/blas/plan.h"

namespace strided::gemm::blas {
namespace {

// How cuBLAS's kernels for one kind of product behave. They take square tiles of the result.
struct Kind {
  int64_t side;
  // Microseconds to start; nanoseconds of the whole GPU for a tile and for a term of one; nanoseconds that a block
  // waits for a term; the time of its bytes over that of a plain copy; and the tiles that fill a multiprocessor.
  const std::array<double, 6>& constants;
  double slowdown = 1;
};

Kind half_kind(const Product& core, int alignment) {
  const Profile& fitted = profile();
  const auto [long_sum, pointers, odd_small, odd_short] = fitted.blas_half_slowdowns;
  const bool single = count(core.batch) == 1;
  const int64_t k = count(core.k);
  // cuBLAS keeps its fastest tensor-core kernels for lines that start and end on 16 bytes. They take no pointer arrays.
  if (alignment == kVectorBytes) {
    return single ? Kind{64, fitted.blas_half_one, k > 20000 ? long_sum : 1}
                  : Kind{64, fitted.blas_half_batch, core.batch.size() > 1 ? pointers : 1};
  }
  if (!single && std::max(count(core.m), count(core.n)) <= 16)
    return Kind{16, fitted.blas_half_small, alignment < 4 && k > 64 ? odd_small : 1};
  if (alignment >= 4) return single ? Kind{64, fitted.blas_half_pairs_one} : Kind{64, fitted.blas_half_pairs_batch};
  if (!single) return Kind{64, fitted.blas_half_odd_batch};
  // So short a sum is bound by its unaligned stores, and in fp16 often gets a kernel that takes twice as long again.
  return Kind{64, fitted.blas_half_odd_one, k <= 8 ? odd_short : 1};
}

// A short sum gains nothing, and a narrow result only if the other two extents are long.
bool gains_by_tf32(const Product& core) {
  const int64_t shorter = std::min(count(core.m), count(core.n));
  const int64_t longer = std::max(count(core.m), count(core.n));
  const int64_t k = count(core.k);
  return !is_double(core.dtype) && k > 16 && (shorter > 16 || (shorter > 1 && std::min(longer, k) >= 128));
}

Kind tf32_kind(const Product& core, int alignment) {
  const Profile& fitted = profile();
  const bool single = count(core.batch) == 1;
  if (core.dtype == Dtype::c64)
    return single ? Kind{32, fitted.blas_tf32_c64_one} : Kind{32, fitted.blas_tf32_c64_batch};
  if (alignment == kVectorBytes) return single ? Kind{128, fitted.blas_tf32_one} : Kind{64, fitted.blas_tf32_batch};
  return single ? Kind{64, fitted.blas_tf32_odd_one} : Kind{64, fitted.blas_tf32_odd_batch};
}

// A single matrix and a batch get different kernels.
Kind kind_of(const Product& core, int alignment, const Target& target) {
  const Profile& fitted = profile();
  const bool single = count(core.batch) == 1;
  const int64_t shorter = std::min(count(core.m), count(core.n));
  if (shorter == 1) {
    // The matrix-vector kernels conjugate a matrix only if it is contiguous along the sum. Others get a large tile.
    const int matrix = count(core.m) > 1 ? A : B;
    if (single && core.outputs() > 1 && core.conj[matrix] && first(core.k).stride[matrix] != 1)
      return Kind{64, fitted.blas_conjugate_vector};
    if (single) return Kind{16, fitted.blas_vector_one};
    if (!core.conj[A] && !core.conj[B]) return Kind{16, fitted.blas_vector_batch};
    // A conjugate keeps a batch from the matrix-vector kernels, and in complex128 it gets a very large tile.
    if (core.dtype == Dtype::c128) return Kind{64, fitted.blas_c128_conjugate_vectors};
  }
  if (is_half(core.dtype)) return half_kind(core, alignment);
  if (target.tf32 && gains_by_tf32(core)) return tf32_kind(core, alignment);
  if (core.dtype == Dtype::f64) return single ? Kind{32, fitted.blas_f64_one} : Kind{32, fitted.blas_f64_batch};
  if (core.dtype == Dtype::c64) return single ? Kind{32, fitted.blas_c64_one} : Kind{32, fitted.blas_c64_batch};
  if (core.dtype == Dtype::c128) return single ? Kind{16, fitted.blas_c128_one} : Kind{16, fitted.blas_c128_batch};
  // A batch of few rows has a kernel that splits a long sum, if both operands are contiguous along it.
  const Axis<3> k = first(core.k);
  if (!single && count(core.m) <= 16 && k.size >= 128 && k.stride[A] == 1 && k.stride[B] == 1)
    return Kind{32, fitted.blas_f32_few_rows};
  if (shorter <= 16) return single ? Kind{32, fitted.blas_f32_narrow_one} : Kind{32, fitted.blas_f32_narrow_batch};
  return single ? Kind{32, fitted.blas_f32_one} : Kind{32, fitted.blas_f32_batch};
}

// These sometimes get a far slower kernel than is usual for their kind.
double risk_of(const Product& core, int alignment) {
  const auto [odd_half, odd_f64, small_c128] = profile().blas_risks;
  if (is_half(core.dtype) && alignment < kVectorBytes) return odd_half;
  if (core.dtype == Dtype::f64 && alignment < kVectorBytes && std::min(count(core.m), count(core.n)) >= 64)
    return odd_f64;
  return core.dtype == Dtype::c128 && std::max(count(core.m), count(core.n)) <= 16 ? small_c128 : 1;
}

// Large, aligned fp64 matrices take less than is usual for their kind.
double share_at_best(const Product& core, int alignment) {
  if (core.dtype != Dtype::f64 || alignment < kVectorBytes) return 1;
  const int64_t least = std::min({count(core.m), count(core.n), count(core.k)});
  const auto [large, medium] = profile().blas_f64_shares;
  return least >= 128 ? large : least >= 64 ? medium : 1;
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
  const auto [start, per_tile, per_term, latency, memory_factor, tiles_to_fill] = kind.constants;
  const auto [unhidden, filling_pointers, short_sum] = profile().blas;
  const double tiles = batch * static_cast<double>(ceil_div(m, kind.side) * ceil_div(n, kind.side));
  const double compute = slowness(target) * tiles * (per_tile + static_cast<double>(k) * per_term) / 1000;
  const auto pieces = static_cast<double>(pieces_of_sum(core));
  const double busy = std::min(1.0, tiles * pieces / (tiles_to_fill * target.processors));
  const double moving = memory * memory_factor;
  const double waiting = latency * static_cast<double>(k) / pieces / 1000;
  const double running = (std::max(compute, moving) + unhidden * std::min(compute, moving)) / busy;
  const double pointer_arrays = core.batch.size() > 1 ? filling_pointers : 0;
  // Very short sums measure slower than their kind.
  const double slowdown = kind.slowdown * (k <= 8 ? short_sum : 1) * share_at_best(core, alignment);
  return start + pointer_arrays + waiting + slowdown * risk_of(core, alignment) * running + fp64_cost(core, target);
}

}  // namespace strided::gemm::blas
