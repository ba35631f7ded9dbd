// Estimated times in microseconds. They only rank plans, so what matters is their ratios. The GPU figures are an
// H100's.
#pragma once

#include "strided/gemm/plan.h"

namespace strided::gemm {

// The alignment, in bytes, of both ends of every line of an operand.
int line_alignment(const Product& product, int operand, const Matrix& matrix);

// One BLAS call: single M, N and K axes, and a batch.
double blas_cost(const Product& core, const std::array<Matrix, 3>& matrices, bool partial, const Target& target);

// How many of an operand's matrices a batch costs. One that is read again comes from the cache.
double matrices_read(const Axes<3>& batch, int operand);

double stream_cost(double bytes, const Target& target);

double packing_cost(const Packing& packing, Dtype dtype, const Target& target);

}  // namespace strided::gemm
