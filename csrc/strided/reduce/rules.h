// What the planners of several routes share.
#pragma once

#include "strided/reduce/routes.h"

namespace strided::reduce {

// Whether the fast kernels can index it.
inline bool suits_kernels(const Request& request) {
  return request.target.cuda && request.problem.reduction.axes.size() <= kMaxRank;
}

// Enough threads to keep memory busy, and no more: a second, partial wave or a longer merge costs more than it gains.
inline int64_t wanted_threads(const Target& target, int64_t bytes_in_flight_per_thread) {
  return std::min<int64_t>(2048, int64_t{64} * 1024 / bytes_in_flight_per_thread) * target.processors;
}

inline void split_groups(Plan& plan, int64_t places, int64_t least_groups_per_lane, int64_t threads) {
  const int64_t wanted = std::max<int64_t>(1, threads / (places * plan.lanes));
  plan.groups_per_split = round_up(ceil_div(plan.groups, wanted), plan.lanes * least_groups_per_lane);
  plan.splits = ceil_div(plan.groups, plan.groups_per_split);
}

// A thread of the backward's `rows` takes one line. If that is a pair or a short odd one, it does better to go down
// many.
inline bool has_scraps(const Reduction& r, const Target& target) {
  const int64_t inner = first(r.axes).size;
  return (inner == 2 || (inner < 8 && inner % 2 != 0)) && r.length() > inner &&
         count(r.axes) >= wanted_threads(target, 64);
}

// The results that lie side by side in x, which is a single one where the innermost axis is reduced.
inline Axis<5> row_of(const Reduction& r) { return r.inner_is_reduced() ? Axis<5>{1, {1}} : first(r.kept); }

// Many short rows whose neighbours in x are far apart in the result, so that each would write a sector of its own.
inline bool is_written_scattered(const Reduction& r) {
  const Axis<5> next = first(r.kept);
  return !is_half(r.dtype) && !is_complex(r.dtype) && r.inner_is_reduced() && r.reduced.size() == 1 &&
         r.length() <= 12 && next.size >= 128 && next.stride[OUT] >= 16 && count(r.axes) >= 1 << 17;
}

// Whether a route that only sums, and writes no record, may take the pass. It leaves the NaN record to a second pass,
// which pays only where writing the results is most of the work.
inline bool is_plain_sum(const Request& request) {
  const auto& [r, pass] = request.problem;
  if (!suits_kernels(request) || !is_sum(pass)) return false;
  const bool marks = request.baseline != nullptr && request.baseline->marks;
  return !marks || (is_written_scattered(r) && r.length() < kGroup);
}

}  // namespace strided::reduce
