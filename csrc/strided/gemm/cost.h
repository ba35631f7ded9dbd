// Estimated times in microseconds. They only rank plans, so what matters is their ratios. The GPU figures
// were fitted to the candidate plans of 10,000 or more random products on an H100.
#pragma once

#include "strided/gemm/plan.h"

namespace strided::gemm {

// The bytes in a line of the GPU's caches, and in a sector of one.
constexpr int kLine = 128, kSector = 32;

// The alignment, in bytes, of both ends of every line of an operand.
int line_alignment(const Product& product, int operand, const Matrix& matrix);

// One of a plan's BLAS calls: single M, N and K axes, and a batch.
double blas_cost(const Plan& plan, const std::array<Matrix, 3>& matrices, const Target& target);

// Multiply-adds per element moved.
inline double intensity(int64_t m, int64_t n, int64_t k) {
  return 1 / (1 / static_cast<double>(m) + 1 / static_cast<double>(n) + 1 / static_cast<double>(k));
}

// The 32-bit words of an accumulator.
constexpr double words_of(Dtype dtype) { return static_cast<double>(size_of(accumulator(dtype))) / 4; }

// What a tiny kernel's block may stage. Eight of them share a multiprocessor, so some load while others compute.
constexpr int64_t tiny_elements(Dtype dtype) { return int64_t{26} * 1024 / size_of(accumulator(dtype)); }

// A staged matrix's elements. Either axis may be the padded one, depending on the operand's order.
constexpr int64_t padded_area(int64_t a, int64_t b) { return std::max((a | 1) * b, a * (b | 1)); }

double stream_cost(double bytes, const Target& target);

// The bytes of the 32-byte sectors that a kernel of ours touches. It reads matrices `together` along these batch axes.
double bytes_moved(const Product& p, const Axes<3>& together);

// Roughly how many aligned pieces of `bytes` hold the elements of a nest.
double footprint(Axes<1> axes, int64_t element_bytes, int bytes);

// One of our kernels, which keeps a multiprocessor busy for this many cycles while the GPU moves these bytes.
double kernel_cost(double cycles, double bytes, const Target& target);

// Adding a plan's partial sums, if it has any.
double partials_cost(const Plan& plan, const Target& target);

// The passes around such a kernel: copying an addend into the result, and adding partial sums.
double finishing_cost(const Plan& plan, const Target& target);

double packing_cost(const Packing& packing, Dtype dtype, const Target& target);

}  // namespace strided::gemm
