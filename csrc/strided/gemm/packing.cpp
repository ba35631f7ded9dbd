#include "strided/gemm/packing.h"

namespace strided::gemm {

std::array<Group, 2> storage_order(const Product& p, int operand) {
  const MatrixGroups& shape = kShapes[operand];
  std::array<Group, 2> order{shape.columns, shape.rows};
  if (least_stride(p.*order[0], operand) > least_stride(p.*order[1], operand)) std::swap(order[0], order[1]);
  const Axes<1> own = collapse(project(p.*order[0], operand), 0);
  if (own.size() > 1 && own[0].size * size_of(p.dtype) < 64 && count(p.*order[1]) >= own[0].size)
    std::swap(order[0], order[1]);
  return order;
}

Packing pack(Product& p, int operand, int64_t long_line, bool turned, unsigned unsettled,
             const std::vector<Group>& lengthened) {
  const MatrixGroups& shape = kShapes[operand];
  auto [line, across] = storage_order(p, operand);
  if (turned) std::swap(line, across);
  Packing packing{{}, 1, {}};
  Axes<1> laid;  // one axis per group
  for (const Group group : {line, across, &Product::batch}) {
    const int partner = group == shape.rows      ? shape.row_partner
                        : group == shape.columns ? shape.column_partner
                        : operand == C           ? A
                                                 : C;
    sort_by_stride(p.*group, (unsettled >> partner & 1) != 0 ? operand : partner);
    const int64_t step = packing.elements;
    for (auto& axis : p.*group) {
      if (group == &Product::batch && axis.stride[operand] == 0) continue;
      packing.axes.push_back({axis.size, {axis.stride[operand], packing.elements}});
      axis.stride[operand] = packing.elements;
      packing.elements *= axis.size;
    }
    const Axis<1> whole{packing.elements / step, {step}};
    for (auto& margin : packing.margins) margin.axes.push_back(whole);
    if (std::find(lengthened.begin(), lengthened.end(), group) != lengthened.end()) {
      const int64_t extra = in_whole_vectors(whole.size, p.dtype) - whole.size;
      if (operand != C) packing.margins.push_back({join(laid, {{extra, {step}}}), packing.elements});
      packing.elements += extra * step;
    }
    laid.push_back(whole);
    if (group != line || packing.elements == 1) continue;
    const int64_t width = size_of(p.dtype);
    packing.elements = round_up(packing.elements, (packing.elements * width >= long_line ? 128 : kVectorBytes) / width);
  }
  packing.axes = collapse(std::move(packing.axes), 1);
  p.alignment[operand] = kVectorBytes;
  if (operand != C) p.conj[operand] = false;
  return packing;
}

}  // namespace strided::gemm
