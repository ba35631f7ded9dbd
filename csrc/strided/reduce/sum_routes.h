// The two routes that only a sum has. They write no record.
#pragma once

#include "strided/reduce/plan.h"

namespace strided::reduce {

constexpr int kCompactThreads = 1024;  // at most
constexpr int kCompactRank = 3;        // of the kept axes, and of the reduced ones
constexpr int kFoldedResident = 3;     // blocks on a multiprocessor

// How the folded route cuts x. A warp reads a line: a piece of one row, or several whole rows.
struct Fold {
  explicit Fold(const Reduction& r);

  int64_t room;              // the elements that a warp's vectors hold, wherever the first of them lies
  int64_t pitch;             // between rows
  int64_t columns, spacing;  // of a row
  int64_t pieces;            // of a row
  int64_t piece_columns;
  int64_t rows;    // in a line
  int64_t extent;  // of a line, in elements
};

// One of them where it beats `shared`, the best plan among the routes that every reduction has. Otherwise that.
Plan plan_sum(const Reduction& r, const Target& target, const Plan& shared);

}  // namespace strided::reduce
