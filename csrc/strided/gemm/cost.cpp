#include "strided/gemm/cost.h"

namespace strided::gemm {
namespace {

constexpr double kLaunch = 3;

double bytes_per_microsecond(const Target& target) { return target.cuda ? 2.7e6 : 8e3; }

// How cuBLAS's kernels for one kind of product behave. They take square tiles of the result.
struct BlasKind {
  int64_t side;
  double per_tile, per_term;  // nanoseconds of the whole GPU
  double memory_factor;       // over the time of a plain copy
  double tiles_to_fill;       // for each multiprocessor
};

BlasKind kind_of(const Product& core, int alignment, const Target& target) {
  if (std::min(count(core.m), count(core.n)) == 1) {
    if (count(core.batch) == 1 || !(core.conj[A] || core.conj[B])) return {16, 0.6, 0.009, 1.15, 0.9};
    // A conjugate keeps a batch from the matrix-vector kernels, and in complex128 it gets a very large tile.
    if (core.dtype == Dtype::c128) return {64, 30, 0.5, 1, 0.9};
  }
  // cuBLAS keeps its fastest tensor-core kernels for lines that start and end on 16 bytes.
  if (is_half(core.dtype) && alignment == kVectorBytes) return {64, 1.7, 0.011, 1, 0.5};
  if (is_half(core.dtype) && std::max(count(core.m), count(core.n)) <= 16 && count(core.batch) > 1)
    return {16, 0.85, 0.02, 1.7, 1.4};
  if (is_half(core.dtype))
    return alignment >= 4 ? BlasKind{64, 1.7, 0.03, 1.7, 0.8} : BlasKind{64, 2.7, 0.065, 2.4, 1.4};
  if (core.dtype == Dtype::f32) return {32, 1.4, target.tf32 ? 0.01 : 0.06, 1, 1.9};
  if (core.dtype == Dtype::f64) return {32, 2.8, 0.043, 1, 0.9};
  return core.dtype == Dtype::c64 ? BlasKind{32, 2.2, 0.17, 1, 1.2} : BlasKind{16, 1.8, 0.036, 1.1, 0.9};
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
  if (shorter > 1 && shorter <= 16 && longer <= 128) return k < 8192 ? 1 : 32;
  return ceil_div(k, 256);
}

}  // namespace

int line_alignment(const Product& product, int operand, const Matrix& matrix) {
  int64_t strides = matrix.ld | (matrix.line > 1 ? matrix.line : 0);
  for (const auto& axis : product.batch) strides |= axis.stride[operand];
  return std::min(product.alignment[operand], alignment_of(strides * size_of(product.dtype)));
}

double matrices_read(const Axes<3>& batch, int operand) {
  double distinct = 1;
  for (const auto& axis : batch) distinct *= axis.stride[operand] == 0 ? 1 : static_cast<double>(axis.size);
  return distinct + 0.3 * (static_cast<double>(count(batch)) - distinct);
}

double stream_cost(double bytes, const Target& target) { return kLaunch + bytes / bytes_per_microsecond(target); }

double bytes_moved(const Product& p, bool along_batch) {
  const Axes<3> matrices[] = {join(p.m, p.k), join(p.k, p.n), join(p.m, p.n)};
  const int64_t width = size_of(p.dtype);
  double bytes = 0;
  for (int operand : {A, B, C}) {
    const int64_t nearest = least_stride(along_batch ? join(matrices[operand], p.batch) : matrices[operand], operand);
    bytes += matrices_read(p.batch, operand) *
             static_cast<double>(count(matrices[operand]) * width * std::min(nearest, 32 / width));
  }
  return bytes;
}

double kernel_cost(double cycles, double bytes, const Target& target) {
  const double compute = cycles / 1750;
  const double memory = bytes / bytes_per_microsecond(target);
  return kLaunch + 0.5 + std::max(compute, memory) + 0.2 * std::min(compute, memory);
}

double finishing_cost(const Plan& plan, const Target& target) {
  const auto outputs = static_cast<double>(plan.core.outputs());
  const double adding = plan.core.addend == Addend::result
                            ? stream_cost(2 * outputs * static_cast<double>(size_of(plan.core.dtype)), target)
                            : 0;
  return adding + (plan.partials != 0 ? stream_cost(8 * static_cast<double>(plan.partials) * outputs, target) : 0);
}

double packing_cost(const Packing& packing, Dtype dtype, const Target& target) {
  const Axis<2> inner = first(packing.axes);
  const bool lines = inner.stride[0] <= 1 && inner.stride[1] == 1 && inner.size * size_of(dtype) >= 32;
  const auto bytes = static_cast<double>((count(packing.axes) + packing.elements) * size_of(dtype));
  const double slowdown = lines ? 1 + 32 / static_cast<double>(inner.size * size_of(dtype)) : is_half(dtype) ? 2 : 1.4;
  // Each margin is zeroed by a small kernel of its own.
  return stream_cost(bytes * slowdown, target) + 0.8 * static_cast<double>(packing.margins.size());
}

double blas_cost(const Product& core, const std::array<Matrix, 3>& matrices, bool partial, const Target& target) {
  const int64_t m = count(core.m);
  const int64_t n = count(core.n);
  const int64_t k = count(core.k);
  const auto batch = static_cast<double>(count(core.batch));
  const std::array<int64_t, 3> elements{m * k, k * n, m * n};

  int alignment = kVectorBytes;
  double bytes = 0;
  for (int operand : {A, B, C}) {
    alignment = std::min(alignment, line_alignment(core, operand, matrices[operand]));
    // A partial sum is both read and written, but mostly in the cache.
    const int64_t width = operand == C && partial ? size_of(accumulator(core.dtype)) : size_of(core.dtype);
    bytes += matrices_read(core.batch, operand) * static_cast<double>(elements[operand] * width);
  }

  const double memory = bytes / bytes_per_microsecond(target);
  if (!target.cuda) {
    const auto flops = static_cast<double>(2 * round_up(m, 8) * round_up(n, 8) * round_up(k, 4));
    const double rate = 2e5 * target.processors / static_cast<double>(std::max<int64_t>(size_of(core.dtype), 4));
    return kLaunch + batch * (0.3 + flops / rate) + 0.5 * memory;
  }

  const BlasKind kind = kind_of(core, alignment, target);
  const double tiles = batch * static_cast<double>(ceil_div(m, kind.side) * ceil_div(n, kind.side));
  const double compute = tiles * (kind.per_tile + static_cast<double>(k) * kind.per_term) / 1000;
  const double blocks = tiles * static_cast<double>(pieces_of_sum(core));
  const double busy = std::min(1.0, blocks / (kind.tiles_to_fill * target.processors));
  const double moving = memory * kind.memory_factor;
  const bool arrays = core.batch.size() > 1;
  // Small half matrices get slower kernels through pointer arrays than in a strided batch.
  const double slowdown = arrays && is_half(core.dtype) && std::max({m, n, k}) <= 64 ? 1.35 : 1;
  return kLaunch + (arrays ? 2 : 0) + slowdown * (std::max(compute, moving) + 0.3 * std::min(compute, moving)) / busy;
}

}  // namespace strided::gemm
