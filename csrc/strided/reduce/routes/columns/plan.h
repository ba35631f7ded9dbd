// The columns route: a thread owns a few results and steps along the reduced axes. It takes any strides.
#pragma once

#include "strided/core/runs.h"
#include "strided/reduce/routes.h"

namespace strided::reduce::columns {

// The longest run of across_runs, in vectors of this width.
constexpr int most_across(int width) { return std::min(kGroup, 2 * kGroup / width); }

// The groups of down_runs, in x. Where a reduced axis is innermost, neighbouring lanes read neighbouring elements.
inline Runs<1> runs_down(const Reduction& r) {
  const Axes<1> axes = project(r.reduced, X);
  return {axes, longest_axis(axes), kGroup, r.inner_is_reduced() ? Spacing::interleaved : Spacing::consecutive};
}

// The blocks that share one split.
inline int64_t blocks_across(const Reduction& r, const Plan& plan) {
  return ceil_div(r.outputs() / plan.width, kThreads / plan.lanes);
}

// The runs of across_runs, in x and in the result.
Runs<2> runs_across(const Reduction& r, const Plan& plan);

// So few bytes go into each result that writing it is much of the work, which the other routes do piecemeal. `staged`
// says that short_rows could take it.
bool is_bound_by_writing(const Request& request, bool staged = false);

// Whether an index's gradient is sooner written as zeros and then its one element: lines that straddle sectors are slow
// to write by columns, and the columns are long enough to pay for a sector that is read back for each.
bool suits_scatter(const Reduction& r);

// What `run` chooses from.
void run_sum(const Plan& plan, const Arguments& arguments, Stream stream);
void run_backward(const Plan& plan, const Arguments& arguments, Stream stream);
void run_scatter(const Plan& plan, const Arguments& arguments, Stream stream);
void run_backward_across(const Plan& plan, const Arguments& arguments, Stream stream);

void run(const Plan& plan, const Arguments& arguments, Stream stream);

}  // namespace strided::reduce::columns
