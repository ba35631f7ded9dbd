#include "strided/reduce/sum_routes.h"

#include <optional>

namespace strided::reduce {
namespace {

// The results that lie side by side in x, which is a single one where the innermost axis is reduced.
Axis<5> row_of(const Reduction& r) { return r.inner_is_reduced() ? Axis<5>{1, {1}} : first(r.kept); }

// Past these, a sum wants vectors, or more blocks than it has results.
bool is_small(const Reduction& r, const Plan& shared) {
  const int64_t elements = count(r.axes);
  // Many results of so few elements are mostly written, which this route would do in the order of x.
  if (shared.order == Order::across_runs && r.length() <= 3 && row_of(r).stride[OUT] > 1) return false;
  if (r.length() <= 512) return elements < 1 << 21;
  // A long column takes most of a block, which then reads only a scrap of each row.
  if (!r.inner_is_reduced()) return r.length() <= int64_t{kThreads} * kGroup && elements < 1 << 19;
  const bool has_long_vectors = shared.route == Route::rows && is_half(r.dtype);
  return r.length() <= kCompactThreads * kGroup / (has_long_vectors ? 4 : 1) && elements < 1 << 20;
}

// Short sums for which the other routes' vectors would not pay for their longer code.
bool is_read_piecemeal(const Reduction& r, const Plan& shared) {
  if (is_complex(r.dtype)) return false;
  if (shared.route == Route::rows)
    return r.length() <= 512 && !is_half(r.dtype) && !r.x_has_vectors(kVectorBytes / size_of(r.dtype));
  // Staged columns of such a size start in the same banks of shared memory.
  if (shared.route == Route::short_rows)
    return !is_half(r.dtype) && !r.inner_is_reduced() && r.pitch() * r.length() * size_of(r.dtype) % 64 == 0;
  // Going across reads only two terms of a result at a time, which measured slower wherever x has gaps.
  if (shared.order == Order::across_runs) {
    return shared.width == 1 && !r.x_is_dense() && row_of(r).stride[OUT] <= 1 &&
           r.length() > (is_half(r.dtype) ? 4 : 2);
  }
  // Lanes leave a block few columns, and in a large problem its neighbours then fetch the lines it shares again.
  if (row_of(r).size >= 128 && r.length() > kGroup && count(r.axes) >= 1 << 24) return false;
  return shared.order == Order::down_runs && shared.width == 1 && r.length() <= (is_half(r.dtype) ? 32 : 64);
}

// Many short rows whose neighbours in x are far apart in the result, so that each would write a sector of its own.
bool is_written_scattered(const Reduction& r) {
  const Axis<5> next = first(r.kept);
  return !is_half(r.dtype) && !is_complex(r.dtype) && r.inner_is_reduced() && r.reduced.size() == 1 &&
         r.length() <= 12 && next.size >= 128 && next.stride[OUT] >= 16 && count(r.axes) >= 1 << 17;
}

std::optional<Plan> plan_compact(const Reduction& r) {
  if (project(r.kept, X, OUT).size() > kCompactRank || project(r.reduced, X).size() > kCompactRank) return std::nullopt;
  // The kernel counts in 32 bits, and its last block overhangs.
  if (std::max(reach(r.axes, X), count(r.axes)) > INT32_MAX / 2) return std::nullopt;
  Plan plan;
  plan.route = Route::compact;
  plan.lanes = static_cast<int>(next_power_of_two(ceil_div(r.length(), kGroup)));
  const int64_t line = next_power_of_two(row_of(r).size);
  plan.adjacent = static_cast<int>(std::min<int64_t>({line, 32, std::max(1, kThreads / plan.lanes)}));
  plan.along_result = is_written_scattered(r);
  return plan;
}

// The kernel finds the end of a column by address, so a row has to end before the next begins.
bool is_foldable(const Reduction& r) {
  if (r.reduced.size() != 1 || is_complex(r.dtype)) return false;
  const Axis<5> row = row_of(r);
  return row.stride[X] > 0 && (row.size - 1) * row.stride[X] < r.reduced[0].stride[X];
}

Plan plan_folded(const Reduction& r, const Fold& fold, const Target& target) {
  Plan plan;
  plan.route = Route::folded;
  plan.groups = ceil_div(r.length(), fold.rows * kWarps);
  const int64_t blocks = r.outputs() / fold.columns * fold.pieces;
  const int64_t wanted = std::max<int64_t>(1, int64_t{kFoldedResident} * target.processors / blocks);
  plan.stretch = std::max<int64_t>(ceil_div(plan.groups, wanted), kGroup / 2);
  plan.splits = ceil_div(plan.groups, plan.stretch);
  return plan;
}

// It takes columns that lack whole vectors, and enough of them to outweigh the merging, with few gaps between.
bool gains_by_folding(const Reduction& r, const Fold& fold, const Plan& shared) {
  return shared.order == Order::down_runs && shared.width * size_of(r.dtype) < kVectorBytes &&
         count(r.axes) >= 1 << 21 && r.length() >= 16 * fold.rows * kWarps &&
         4 * fold.rows * fold.piece_columns >= fold.room;
}

}  // namespace

Fold::Fold(const Reduction& r)
    : room(int64_t{31} * kVectorBytes / size_of(r.dtype) + 1),
      pitch(first(r.reduced).stride[X]),
      columns(row_of(r).size),
      spacing(row_of(r).stride[X]),
      pieces(ceil_div(columns, ceil_div(room, spacing))),
      piece_columns(ceil_div(columns, pieces)),
      rows(pieces == 1 ? (room - 1 - (columns - 1) * spacing) / pitch + 1 : 1),
      extent((rows - 1) * pitch + (piece_columns - 1) * spacing + 1) {}

Plan plan_sum(const Reduction& r, const Target& target, const Plan& shared) {
  const bool fastest = target.routes == Routes::all;
  // These routes leave the NaN record to a second pass, which pays only where writing the results is most of the work.
  if (shared.marks && !(is_written_scattered(r) && r.length() < kGroup)) return shared;
  if (fastest && (is_small(r, shared) || is_read_piecemeal(r, shared) || is_written_scattered(r)))
    return plan_compact(r).value_or(shared);
  if (!is_foldable(r)) return shared;
  const Fold fold(r);
  const bool folds = fastest ? gains_by_folding(r, fold, shared) : target.routes == Routes::kernels;
  return folds ? plan_folded(r, fold, target) : shared;
}

}  // namespace strided::reduce
