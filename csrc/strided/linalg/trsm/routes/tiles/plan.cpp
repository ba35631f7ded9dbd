// The tiles route: a team of threads keeps a whole system in shared memory, and works on it in tiles. It is a routine
// of linalg/small.
#include "strided/linalg/trsm/plan.h"

#include "strided/linalg/small/plan.h"
#include "strided/linalg/small/routines/triangular.h"

namespace strided::trsm::tiles {
namespace {

constexpr int64_t kMostFusedColumns = 128;

struct Plan : trsm::Plan {
  small::Route::Chosen launch;
};

bool wins(const System& /*s*/, const Target& /*target*/) { return false; }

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
    if (fused && (!s.wants_gradient || s.columns.size() > 1 || count(s.columns) > kMostFusedColumns)) continue;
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
