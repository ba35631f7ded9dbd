// The kernels that belong to no route. All of these only enqueue work on the stream.
#pragma once

#include "strided/reduce/plan.h"

namespace strided::reduce {

// x to the NaN record.
void mark_nans(const Reduction& r, const Buffers& buffers, Stream stream);

// dx = grad * exp(x - out), the gradient of logsumexp. `out` and `grad` are in the accumulator type.
constexpr int kSoftmaxRank = 5;
inline bool suits_softmax(const Reduction& r) {
  return r.axes.size() <= kSoftmaxRank &&
         std::max({count(r.axes), reach(r.axes, X), reach(r.axes, GRAD)}) < INT32_MAX - (1 << 16);
}
void scaled_softmax(const Reduction& r, const Buffers& buffers, Stream stream);

// Finishes the results, if the pass before left partial ones.
void merge_partials(const Plan& plan, const Arguments& arguments, Stream stream);

// flip_key over a contiguous array, which may be in place.
template <class Key>
void flip_keys(const Key* from, Key* to, int64_t elements, int nan_sign, Stream stream);

}  // namespace strided::reduce
