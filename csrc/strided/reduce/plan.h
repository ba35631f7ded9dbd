// What every route's plan for a pass of a reduction has.
#pragma once

#include "strided/core/route.h"
#include "strided/reduce/record.h"
#include "strided/reduce/reduction.h"

namespace strided::reduce {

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

enum class Pass : uint8_t {
  extremum,
  logsumexp,
  sum,
  marking_sum,  // the NaN record is written in the same pass, where the layout allows
  backward,     // dx from the incoming gradient and the record. An extremum past kMaskLength also needs x and out
};

constexpr bool is_sum(Pass pass) { return pass == Pass::sum || pass == Pass::marking_sum; }

struct Problem {
  const Reduction& reduction;
  Pass pass;
};

struct Arguments : Problem {
  Buffers buffers;
  SumOptions sum;
  // Of an extremum: 1 for a maximum and -1 for a minimum. With 0, out is given, and only the record is written.
  int sign = 0;
  Selection selection = Selection::equal;
};

// How a pass is divided among threads. Kernels take it as it is.
struct Partition {
  Order order = Order::in_turn;
  int width = 1;       // columns: adjacent results per thread
  int lanes = 1;       // threads that share one result, or a split of it; in short_rows, threads in a block
  int64_t rows = 0;    // results in a block of short_rows, or a thread's run in across_runs
  int64_t groups = 0;  // of one result, in all
  int64_t groups_per_split = 0;
  int64_t splits = 1;  // unless they are local, each of several leaves a partial result
  bool local = false;  // rows: the splits of a result are warps of one block, which merges them itself
  bool marks = false;  // the pass also writes the NaN record

  // down_runs: neighbouring threads are lanes of one result, where otherwise they take neighbouring results.
  bool lanes_adjoin = false;
  // down_runs along a single axis: the lanes take its rows in rotation, so that a warp loads adjacent ones.
  bool lanes_rotate = false;
};

struct Plan;
using Route = strided::Route<Problem, Plan, Arguments>;
using Request = Route::Asked;

struct Plan : Choice<Route>, Partition {};

inline int64_t scratch_bytes(const Reduction& r, const Plan& plan) {
  return plan.splits > 1 && !plan.local ? plan.splits * r.outputs() * kStateBytes : 0;
}

Summary summarize(const Reduction& r, const Plan& plan);

}  // namespace strided::reduce
