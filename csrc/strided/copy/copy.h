// Copies between two layouts.
#pragma once

#include "strided/core/layout.h"
#include "strided/core/target.h"
#include "strided/device/runtime.h"

namespace strided {

// Positions in an axis's strides.
constexpr int FROM = 0;
constexpr int TO = 1;

// The axes are collapsed in the destination's order, and at most kMaxRank. Only complex types are conjugated.
void copy(Axes<2> axes, Dtype dtype, bool conj, const void* source, void* destination, cudaStream_t stream);

// The same where the innermost axis is a contiguous line on both sides. The lines may start at any element.
void copy_lines(const Axes<2>& axes, int64_t element_bytes, const void* source, void* destination, cudaStream_t stream);

// The same where each side is contiguous along another axis, and its lines are aligned to at least two elements and 8
// bytes. Returns false, having launched nothing, for any other copy.
bool transpose_vectors(const Axes<2>& axes, Dtype dtype, bool conj, const void* source, void* destination,
                       cudaStream_t stream);

// destination = scale * source, for a real floating source that is broadcast along some of the axes. The destination is
// dense, and starts on a vector.
void expand(const Axes<2>& axes, Dtype dtype, double scale, const void* source, void* destination, cudaStream_t stream);

// Multiplies an aligned array by a factor that is on the device, and rounds it to a half type.
void round_scaled(int64_t elements, Dtype dtype, const float* factor, const float* source, void* destination,
                  cudaStream_t stream);

}  // namespace strided
