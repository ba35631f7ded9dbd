// The tiles route: a team of threads keeps a whole system in shared memory, and works on it in tiles. It is a routine
// of linalg/small.
#include "strided/linalg/trsm/plan.h"

#include "strided/linalg/small/plan.h"
#include "strided/linalg/small/routines/triangular.h"

namespace strided::trsm::tiles {
namespace {

struct Plan : trsm::Plan {
  small::Route::Chosen launch;
};

// Tiles need many right-hand sides to share among a team, and many systems to hide their chains of steps. Larger
// systems leave room for too few of those, and `panels`, which streams the matrix, does better.
bool wins(const System& s, const Target& target) {
  const int64_t n = s.order();
  const int64_t columns = count(s.columns);
  const bool in_range = n > 8 && n <= (size_of(s.dtype) == 4 ? 40 : 24) && !is_complex(s.dtype);
  // From order 17 to 24, a lane to each row leaves much of a warp idle.
  const int64_t least_columns = n > 16 && n <= 24 ? 8 : 32;
  return in_range && s.columns.size() == 1 && columns >= least_columns && columns <= small::kMostFusedColumns &&
         count(s.batch) >= int64_t{8} * target.processors;
}

small::Problem as_small(const System& s, bool fused) {
  small::Problem p;
  p.routine = fused ? &small::routine_of<small::TriangularSolveGrad>() : &small::routine_of<small::TriangularSolve>();
  p.dtype = s.dtype;
  p.m = p.n = p.k = s.order();
  p.sides = first(s.columns).size;
  p.options = (s.upper ? small::kUpperSystem : 0) | (s.unit ? small::kUnitDiagonal : 0);
  for (int i = 0; i < p.routine->operand_count; ++i) {
    const Axis<5> columns = i == M || i == DM ? s.across : first(s.columns);
    p.layouts.at(i) = {true, i == Y || (i == M && s.conj), s.rows.stride.at(i), columns.stride.at(i)};
  }
  for (const Axis<5>& axis : join(rest(s.columns), s.batch)) {
    p.batch.push_back({axis.size});
    std::copy_n(axis.stride.begin(), p.routine->operand_count, p.batch.back().stride.begin());
  }
  return p;
}

std::optional<Plan> make_plan(const Request& request) {
  const System& s = request.problem;
  if (!request.target.cuda || (!request.forced && !wins(s, request.target))) return std::nullopt;
  Plan plan;
  plan.core = s;
  for (const bool fused : {true, false}) {
    if (fused && (!s.wants_gradient || s.columns.size() > 1 || count(s.columns) > small::kMostFusedColumns)) continue;
    plan.fused = fused;
    plan.launch = select(small::routes(), as_small(s, fused), request.target);
    plan.shared_bytes = plan.launch->shared_bytes;
    if (plan.launch->route != &small::vendor::kRoute) return plan;
  }
  return std::nullopt;
}

[[maybe_unused]] void run(const Plan& plan, const Buffers& b, Stream stream) {
  small::Plan launch = *plan.launch;
  launch.core.layouts[X].given = b.x != nullptr;
  const auto in = [](const void* data) { return const_cast<void*>(data); };
  launch.route->run(launch, {{in(b.m), in(b.b), b.x, in(b.y), b.dm}}, stream);
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("tiles", Role::baseline);

}  // namespace strided::trsm::tiles
