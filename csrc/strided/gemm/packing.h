// Copying an operand into dense, aligned matrices, for the routes that gain by it.
#pragma once

#include "strided/gemm/plan.h"

namespace strided::gemm {

using Group = Axes<3> Product::*;

// For each operand, its row and column groups, and the operand that shares each.
struct MatrixGroups {
  Group rows, columns;
  int row_partner, column_partner;
};
constexpr MatrixGroups kShapes[] = {
    {&Product::m, &Product::k, C, B}, {&Product::k, &Product::n, A, C}, {&Product::m, &Product::n, A, B}};

inline int64_t in_whole_vectors(int64_t elements, Dtype dtype) {
  return round_up(elements, kVectorBytes / size_of(dtype));
}

// The group that a packed operand is contiguous along, then its other one. It keeps its own contiguous side, unless
// that is a short piece of a group, which the copy would have to gather from far apart.
std::array<Group, 2> storage_order(const Product& p, int operand);

// Gives an operand its strides in scratch, in that order unless it is `turned`. Lines of `long_line` bytes or more
// start on a cache line, and shorter ones on a vector. Each group takes the order of the operand that it must collapse
// with, unless that one has a bit in `unsettled`. The `lengthened` groups get a margin.
Packing pack(Product& p, int operand, int64_t long_line, bool turned = false, unsigned unsettled = 0,
             const std::vector<Group>& lengthened = {});

}  // namespace strided::gemm
