// The axes by which TMA addresses an operand.
//
// A tensor map has at most five axes, and the driver requires each stride to be a multiple of the one before it that
// holds that whole axis. An operand may have many more axes, so those that a block does not span are merged into two.
// In order of stride, the map runs along a line, through the axes that lie between one line and the next (such as the
// heads of attention), across the lines, and through the axes that lie beyond the last line.
#pragma once

#include <numeric>
#include <optional>

#include "strided/core/layout.h"

namespace strided::gemm::wgmma {

// Every stride of a map is a whole number of 16-byte vectors, each of which has this many elements.
constexpr int kVectorElements = kVectorBytes / 2;

// Strides are in elements. A map has no `inner` axis if its size is 1.
struct TensorMapAxes {
  Axis<1> along, inner, across, outer;
};

// A block spans the first axis of `along`, whose stride is 1, and the first of `across`. All other strides must be
// whole vectors. There is no map where they do not nest, or where the kernel could not count the vectors in 31 bits.
template <int N>
std::optional<TensorMapAxes> tensor_map_axes(const Axes<N>& along, const Axes<N>& across, const Axes<N>& batch,
                                             int operand) {
  const int64_t length = first(along).size;
  const int64_t lines = first(across).size;
  const int64_t pitch = first(across).stride[operand];
  int64_t inner_stride = pitch, inner_last = 0;
  int64_t outer_stride = 0, outer_last = 0;
  for (const auto& axis : join(join(rest(along), rest(across)), batch)) {
    const int64_t stride = axis.stride[operand];
    if (axis.size == 1 || stride == 0) continue;
    int64_t& common = stride < pitch ? inner_stride : outer_stride;
    common = std::gcd(common, stride);
    (stride < pitch ? inner_last : outer_last) += (axis.size - 1) * stride;
  }
  if (outer_stride == 0) outer_stride = lines * pitch;
  const bool nests =
      length <= inner_stride && inner_last < pitch && outer_stride % pitch == 0 && lines * pitch <= outer_stride;
  if (!nests || (outer_last + outer_stride) / kVectorElements > INT32_MAX) return std::nullopt;
  return TensorMapAxes{{length, {1}},
                       {inner_last / inner_stride + 1, {inner_stride}},
                       {lines, {pitch}},
                       {outer_last / outer_stride + 1, {outer_stride}}};
}

}  // namespace strided::gemm::wgmma
