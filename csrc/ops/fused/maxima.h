// The maxima of a product's rows, after any elementwise adjustments.
#pragma once

#include "ops/fused/scores.h"
#include "strided/gemm/argmax/plan.h"

namespace torchops {

// Its operand broadcasts to the scores. A `scale` has none.
struct Adjustment : strided::gemm::argmax::Adjustment {
  Tensor operand;
};

using Adjustments = std::vector<Adjustment>;

// The adjustment that hides the scores where `shown` is false.
inline Adjustment hiding(const Tensor& shown) {
  return {{Adjustment::Kind::fill, -std::numeric_limits<double>::infinity()}, shown};
}

// In torch's own operators, which are differentiable.
Tensor adjusted(Tensor scores, const Adjustments& adjustments);

struct Maxima {
  Tensor values, indices;
  // A bit for each score that equals its row's maximum, in int32 words along a last axis, and how many each row has.
  // They hold nothing unless they were asked for.
  Tensor ties, tie_counts;

  // The bits as a bool tensor of the scores' sizes.
  Tensor tied(const c10::SymInt& columns) const;
};

// The scores are rounded to their own type, and then adjusted and compared in `type`, which is that or a wider one.
// The operands have the scores' rank.
Maxima maximise(const Scores& s, const Adjustments& adjustments, at::ScalarType type, bool finds_ties);

// The same for x y, as torchops::_adjusted_max through the dispatcher. It is not differentiable.
Maxima adjusted_max(const Tensor& x, const Tensor& y, const Adjustments& adjustments, at::ScalarType type,
                    bool finds_ties);

}  // namespace torchops
