// A reduction, and the plans for its two directions: gathering x into a result, and spreading a gradient over x.
#pragma once

#include "strided/runs.h"
#include "strided/target.h"

namespace strided::reduce {

// Positions in an axis's strides.
constexpr int X = 0;
constexpr int DENSE = 1;     // the gradient of x, which is dense; also the order of a record's bits
constexpr int OUT = 2;       // the result and its record; 0 on a reduced axis
constexpr int GRAD = 3;      // the incoming gradient
constexpr int POSITION = 4;  // an element's place among those of its result; 0 on a kept axis

struct Reduction {
  // Takes the axes in any order, with POSITION unset. There must be at least one element.
  Reduction(Dtype type, Axes<5> all, int x_alignment);

  Dtype dtype;
  Axes<5> axes;  // in DENSE order
  Axes<5> kept, reduced;
  int alignment;  // of x, in bytes

  int64_t outputs() const { return count(kept); }
  int64_t length() const { return count(reduced); }
  bool inner_is_reduced() const { return first(axes).stride[OUT] == 0; }
  // The distance in dx from one element of a result to the next.
  int64_t pitch() const { return first(reduced).stride[DENSE]; }
  bool x_is_dense() const;
  // Whether x splits into aligned vectors of `width` elements along the innermost axis.
  bool x_has_vectors(int64_t width) const;
};

enum class Route : uint8_t {
  rows,        // the innermost axis is reduced: some lanes walk each row in vectors
  short_rows,  // short or odd rows, or short and narrow columns: a block stages many, and a thread takes one
  columns,     // a thread owns a few results and steps along the reduced axes; takes any strides
  folded,      // sums down tall columns whose rows are not whole vectors: a warp reads the aligned ones around them
  compact,     // small or short sums, by the shortest code; takes any strides
  reference,   // the definition, a thread per result or per element
  loops,       // the CPU's
};

// How the columns route visits x. Going forward, only a sum that writes no record is free to go out of turn.
enum class Order : uint8_t {
  in_turn,      // a group is consecutive elements of one result
  down_runs,    // a group is a run along the longest reduced axis
  across_runs,  // short columns: a thread takes a run of whole results, or of vectors of them
};

// Elements that a thread takes in at once. A byte of a NaN record covers one such group.
constexpr int kGroup = 8;
constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kShortRowsPerThread = 4;  // at most
constexpr int kStateBytes = 24;         // the most that a partial result takes

// The longest run of across_runs, in vectors of this width.
constexpr int most_across(int width) { return std::min(kGroup, 2 * kGroup / width); }

struct Plan {
  Route route = Route::reference;
  Order order = Order::in_turn;
  int width = 1;        // columns: adjacent results per thread
  int lanes = 1;        // threads that share one result, or its stretch; in short_rows, threads in a block
  int64_t rows = 0;     // results in a block of short_rows, or a thread's run in across_runs
  int64_t groups = 0;   // of one result, in all
  int64_t stretch = 0;  // groups that one set of lanes takes
  int64_t splits = 1;   // stretches; unless they are local, each of several leaves a partial result
  bool local = false;   // rows: the stretches of a result are warps of one block, which merges them itself
  bool marks = false;   // the pass also writes the NaN record

  // down_runs: neighbouring threads are lanes of one result, where otherwise they take neighbouring results.
  bool lanes_adjoin = false;
  // down_runs along a single axis: the lanes take its rows in rotation, so that a warp loads adjacent ones.
  bool lanes_rotate = false;
  // compact: neighbouring threads that take neighbouring results.
  int adjacent = 1;
  // compact: threads take the results in their own order, and not in that of x.
  bool along_result = false;
};

enum class Gathering : uint8_t {
  extremum,
  sum,
  marking_sum,  // the NaN record is written in the same pass, where the layout allows
};

Plan plan_gather(const Reduction& r, const Target& target, Gathering kind);
Plan plan_spread(const Reduction& r, const Target& target);

// The groups of down_runs, in x. Where a reduced axis is innermost, neighbouring lanes read neighbouring elements.
inline Runs<1> runs_down(const Reduction& r) {
  const Axes<1> axes = project(r.reduced, X);
  return {axes, longest_axis(axes), kGroup, r.inner_is_reduced() ? Spacing::interleaved : Spacing::consecutive};
}

// The blocks of the columns route that share one stretch.
inline int64_t blocks_across(const Reduction& r, const Plan& plan) {
  return ceil_div(r.outputs() / plan.width, kThreads / plan.lanes);
}

// The runs of across_runs, in x and in the result.
Runs<2> runs_across(const Reduction& r, const Plan& plan);

inline int64_t scratch_bytes(const Reduction& r, const Plan& plan) {
  return plan.splits > 1 && !plan.local ? plan.splits * r.outputs() * kStateBytes : 0;
}

Summary summarize(const Reduction& r, const Plan& plan);

}  // namespace strided::reduce
