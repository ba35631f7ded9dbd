#include "strided/gemm/cost.h"

namespace strided::gemm {
namespace {

constexpr double kLaunch = 3;

double bytes_per_microsecond(const Target& target) { return target.cuda ? 2.7e6 : 8e3; }

double flops_per_microsecond(Dtype dtype, int alignment, const Target& target) {
  if (!target.cuda) return 2e5 * target.processors / static_cast<double>(std::max<int64_t>(size_of(dtype), 4));
  // cuBLAS keeps its fastest tensor-core kernels for lines that start and end on 16 bytes.
  if (is_half(dtype)) return alignment == kVectorBytes ? 700e6 : alignment >= 4 ? 260e6 : 110e6;
  if (is_complex(dtype)) return 13e6;
  return dtype == Dtype::f32 && target.tf32 ? 300e6 : 50e6;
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

double packing_cost(const Packing& packing, Dtype dtype, const Target& target) {
  const Axis<2> inner = first(packing.axes);
  const bool lines = inner.stride[0] <= 1 && inner.stride[1] == 1 && inner.size * size_of(dtype) >= 32;
  const auto bytes = static_cast<double>((count(packing.axes) + packing.elements) * size_of(dtype));
  return stream_cost(bytes * (lines ? 1.1 : 3), target);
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

  const int64_t side = !target.cuda ? 8 : is_half(core.dtype) ? 64 : 32;
  const double tiles = batch * static_cast<double>(ceil_div(m, side) * ceil_div(n, side));
  double compute = 2 * tiles * static_cast<double>(side * side * round_up(k, side / 2)) /
                   flops_per_microsecond(core.dtype, alignment, target);
  double memory = bytes / bytes_per_microsecond(target);
  if (!target.cuda) return kLaunch + 0.3 * batch + compute + 0.5 * memory;

  if (std::min(m, n) == 1) {
    compute = 0;
  } else if (is_half(core.dtype) && alignment < kVectorBytes) {
    memory *= alignment >= 4 ? 1.7 : 2.6;
  }
  // cuBLAS splits a long sum to fill the chip, but only that of a single matrix.
  const double blocks = batch == 1 ? tiles * static_cast<double>(ceil_div(k, 512)) : tiles;
  const double busy = std::min(1.0, blocks / (2.0 * target.processors));
  const double overlapped = std::max(compute, memory) + 0.3 * std::min(compute, memory);
  return kLaunch * (core.batch.size() > 1 ? 2 : 1) + 0.002 * (batch - 1) + overlapped / busy;
}

}  // namespace strided::gemm
