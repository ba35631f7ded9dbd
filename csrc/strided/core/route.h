// A route is one way to compute a family's problems: a name, a planner and a kernel. `select` chooses among them.
#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "strided/core/target.h"

struct CUstream_st;

// A build for the CPU has every planner and no kernel.
#ifdef TORCHOPS_CUDA
#define STRIDED_KERNEL(run) run
#else
#define STRIDED_KERNEL(run) nullptr
#endif

// For a family's list of routes, each of which is a namespace that defines kRoute.
#define STRIDED_DECLARE_ROUTE(name) \
  namespace name {                  \
  extern const Route kRoute;        \
  }
#define STRIDED_LIST_ROUTE(name) &name::kRoute,

namespace strided {

using Stream = CUstream_st*;

enum class Role : uint8_t {
  baseline,    // the first of these that applies makes the plan to beat
  challenger,  // takes the problem if its estimate beats the best so far
  reference,   // computes the definition, where nothing else applies
};

// What every plan has. A family derives its Plan from this, and a route its own from that.
template <class Route>
struct Choice {
  const Route* route = nullptr;
  // A route that goes by a rule leaves this as it is if it is a baseline, and sets it to 0 if it is a challenger.
  double microseconds = HUGE_VAL;
  double margin = 1;         // a challenger has to come under this share of the estimate
  int64_t shared_bytes = 0;  // of a block, where that can pass the 48 KiB that every GPU has
};

// What a route's planner is given.
template <class Problem, class Plan>
struct Request {
  const Problem& problem;
  const Target& target;
  bool forced = false;  // it is to take whatever it can compute, however slowly
  const Plan* baseline = nullptr;
  double to_beat = HUGE_VAL;
};

template <class Problem, class Plan, class Arguments>
struct Route {
  using Asked = Request<Problem, Plan>;
  using Chosen = std::shared_ptr<const Plan>;

  const char* name;
  Role role;
  // Null unless the route applies, fits the device and beats the request.
  Chosen (*plan)(const Route& self, const Asked& request);
  // Enqueues the kernel. Null where the caller runs the plan, as it does a library's.
  void (*run)(const Plan& plan, const Arguments& arguments, Stream stream);

  // kPlanner returns an optional plan of the route's own type, which is what kRunner takes.
  template <auto kPlanner, auto kRunner = nullptr>
  static constexpr Route of(const char* name, Role role) {
    using Own = typename std::invoke_result_t<decltype(kPlanner), const Asked&>::value_type;
    Route route{name, role, plan_as<Own, kPlanner>, nullptr};
    if constexpr (!std::is_null_pointer_v<decltype(kRunner)>) route.run = run_as<Own, kRunner>;
    return route;
  }

 private:
  template <class Own, auto kPlanner>
  static Chosen plan_as(const Route& self, const Asked& request) {
    std::optional<Own> own = kPlanner(request);
    if (!own || own->shared_bytes > request.target.shared_bytes) return nullptr;
    if (self.role == Role::challenger && own->microseconds >= request.to_beat) return nullptr;
    own->route = &self;
    return std::make_shared<const Own>(*std::move(own));
  }

  template <class Own, auto kRunner>
  static void run_as(const Plan& plan, const Arguments& arguments, Stream stream) {
    kRunner(static_cast<const Own&>(plan), arguments, stream);
  }
};

// A family lists its baselines, then its challengers, then its reference. Null if none applies.
template <class Route, class Problem>
typename Route::Chosen select(const std::vector<const Route*>& routes, const Problem& problem, const Target& target) {
  for (const Route* route : routes) {
    if (target.routes != Routes::only || route != target.named) continue;
    if (auto forced = route->plan(*route, {problem, target, true})) return forced;
  }
  typename Route::Asked request{problem, target};
  typename Route::Chosen baseline, best;
  for (const Route* route : routes) {
    const bool barred = target.routes == Routes::reference || route == target.named;
    if (route->role != Role::reference && barred) continue;
    if (route->role == Role::challenger ? !target.chooses() : best != nullptr) continue;
    auto plan = route->plan(*route, request);
    if (!plan) continue;
    best = std::move(plan);
    request.to_beat = best->microseconds * best->margin;
    if (route->role == Role::baseline) request.baseline = (baseline = best).get();
  }
  return best;
}

// The planner of a route that takes every problem, and has nothing to choose.
template <class Route, class Plan>
std::optional<Plan> any_problem(const typename Route::Asked& /*request*/) {
  return Plan{};
}

// For a planner that tries several configurations.
template <class Plan>
void keep_faster(std::optional<Plan>& best, const Plan& plan) {
  if (!best || plan.microseconds < best->microseconds) best = plan;
}

}  // namespace strided
