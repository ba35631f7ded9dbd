#include "strided/reduce/routes/short_rows/plan.h"

#include <numeric>

#include "strided/reduce/routes/columns/plan.h"
#include "strided/reduce/rules.h"

namespace strided::reduce::short_rows {
namespace {

// Stages what the other routes could not move in whole vectors. Lines that they can would meet bank conflicts here.
std::optional<Plan> make_plan(const Request& request) {
  const auto& [r, pass] = request.problem;
  const Target& target = request.target;
  if (!suits_kernels(request) || r.reduced.size() != 1 || !r.x_is_dense()) return std::nullopt;
  const int64_t bytes = r.length() * size_of(r.dtype);
  // An extremum's lanes would also spend long on the part-filled group of a short row.
  const bool ragged = !is_sum(pass) && r.inner_is_reduced() && r.length() % kGroup != 0 && bytes < 128;
  const bool odd = ragged || first(r.axes).size * size_of(r.dtype) % kVectorBytes != 0;
  if (bytes > (odd ? 640 : r.inner_is_reduced() ? 32 : 0)) return std::nullopt;
  // A few long rows are finished sooner by many lanes each.
  if (r.length() > 32 && r.outputs() < int64_t{32} * target.processors) return std::nullopt;
  if (columns::is_bound_by_writing(request, /*staged=*/true)) return std::nullopt;
  constexpr int64_t kSharedBytes = int64_t{16} * 1024;
  const int64_t lanes = bytes <= 64 ? 256 : bytes <= 192 ? 128 : 64;
  // A block takes all of the columns that are interleaved, and starts on a vector of dx and a byte of the NaN record.
  const int64_t unit = r.pitch() * kGroup / std::gcd(int64_t{kGroup}, r.pitch() * r.length());
  const int64_t fair = std::min(kSharedBytes / (bytes * lanes), r.outputs() / (4 * lanes * target.processors));
  // A thread has only one result whose gradient may need x.
  const int64_t per_thread = std::clamp<int64_t>(std::max(fair, ceil_div(unit, kThreads)), 1,
                                                 r.length() > kMaskLength ? 1 : kShortRowsPerThread);
  if (unit > kThreads * per_thread || unit * bytes > 2 * kSharedBytes) return std::nullopt;
  Plan plan;
  plan.marks = pass == Pass::marking_sum;
  plan.rows = std::max<int64_t>(1, lanes * per_thread / unit) * unit;
  plan.lanes = static_cast<int>(round_up(ceil_div(plan.rows, per_thread), 32));
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("short_rows", Role::baseline);

}  // namespace strided::reduce::short_rows
