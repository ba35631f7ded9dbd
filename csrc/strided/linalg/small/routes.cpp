// The planners of the three tiers and of the CPU. They differ in how many threads a matrix has, and share one skeleton.
#include "strided/linalg/small/algebra/matrix.h"
#include "strided/linalg/small/skeleton/launch.h"

namespace strided::small {
namespace {

// Past this, a library's blocked algorithms put the tensor cores and several multiprocessors to work on a matrix.
constexpr int64_t kMaxOrder = 128;
// A tall matrix may be this long, if it fits.
constexpr int64_t kMaxLength = 4096;
constexpr int64_t kLeastLongMatrices = 8;
constexpr int64_t kMaxSubwarpOrder = 32;

// Sized so that several blocks share a multiprocessor, and some load while others compute.
constexpr int64_t kBlockBytes = int64_t{28} * 1024;
constexpr int64_t kFullBlockBytes = int64_t{60} * 1024;
// Enough warps on a multiprocessor to hide the latency of shared memory.
constexpr int64_t kBusyThreads = 256;
// The lanes of a team all repeat the serial part of an iteration, so fewer of them waste fewer instructions.
constexpr int64_t kIteratingThreads = 128;
// Fewer right-hand sides than this would not repay reading their matrix again.
constexpr int64_t kLeastPiece = 8;

bool moves_only_sides(const Problem& p, const Axis<kMaxOperands>& axis) {
  for (int i = 0; i < p.routine->operand_count; ++i) {
    if (axis.stride[i] != 0 && !p.routine->operands[i].shape.has_sides()) return false;
  }
  return true;
}

// An axis that the matrix is broadcast along is more right-hand sides. The longest such axis is staged as columns.
void gather_sides(Problem& p) {
  Axis<kMaxOperands> sides{p.sides};
  for (int i = 0; i < p.routine->operand_count; ++i) {
    if (p.routine->operands[i].shape.has_sides()) sides.stride[i] = p.layouts[i].column_stride;
  }
  for (Axis<kMaxOperands>& axis : p.batch) {
    if (!moves_only_sides(p, axis)) continue;
    if (continues(sides, axis)) {
      sides.size *= std::exchange(axis.size, 1);
    } else if (axis.size > sides.size) {
      std::swap(axis, sides);
    }
  }
  p.sides = sides.size;
  for (int i = 0; i < p.routine->operand_count; ++i) {
    if (p.routine->operands[i].shape.has_sides()) p.layouts[i].column_stride = sides.stride[i];
  }
}

// A plan with its batch in order and its right-hand sides cut, so that an item takes at most `item_bytes` if it can.
std::optional<Plan> begin_plan(const Request& request, int thread_order, int64_t item_bytes) {
  Plan plan;
  Problem& p = plan.core = request.problem;
  if (request.target.routes == Routes::vendor || std::min(p.m, p.n) > kMaxOrder || p.order() > kMaxLength)
    return std::nullopt;
  const bool splits = p.routine->traits.independent_sides;
  if (splits) gather_sides(p);
  p.batch = collapse(p.batch, 0);
  // One axis is kept for the pieces.
  if (p.batch.size() >= kMaxRank || (!splits && p.sides > kMaxLength)) return std::nullopt;
  // A block stays within one axis, so a short axis must not come first.
  const auto shorter = [](const auto& a, const auto& b) { return a.size < b.size; };
  if (!p.batch.empty() && p.batch[0].size < kMaxSoloThreads)
    std::iter_swap(p.batch.begin(), std::max_element(p.batch.begin(), p.batch.end(), shorter));
  plan.thread_order = thread_order;
  plan.piece = splits ? std::min(p.sides, kMaxLength) : p.sides;
  const auto exceeds = [&](int64_t bytes) { return staged_bytes(plan, 1) > bytes; };
  const int64_t least = std::max(kLeastPiece, thread_order == 0 ? p.n : 0);
  while (splits && ((plan.piece > least && exceeds(kExchangeBytes + item_bytes)) ||
                    (plan.piece > kLeastPiece && exceeds(request.target.shared_bytes))))
    plan.piece = next_power_of_two(plan.piece) / 2;
  return plan;
}

// The matrices, each with one piece of right-hand sides, that a multiprocessor has to get through.
int64_t items_per_processor(const Plan& plan, const Target& target) {
  return ceil_div(count(plan.core.batch) * ceil_div(plan.core.sides, plan.piece), target.processors);
}

// The least order of the thread tier that holds the matrices, or 0.
int thread_order_for(const Problem& p) {
  for (const int order : thread_orders(is_complex(p.dtype))) {
    if (order >= p.order()) return has_thread_tier(p.routine->traits, order, size_of(p.dtype)) ? order : 0;
  }
  return 0;
}

std::optional<Plan> plan_thread(const Request& request) {
  const int order = thread_order_for(request.problem);
  std::optional<Plan> plan =
      request.target.cuda && order != 0 ? begin_plan(request, order, kBlockBytes / 32) : std::nullopt;
  if (!plan) return plan;
  // Fewer items than a warp fit only where the right-hand sides are many, and a team shares those out.
  if (!request.forced && staged_bytes(*plan, 32) > 2 * kBlockBytes) return std::nullopt;
  // A thread takes several of the smallest matrices, which spreads the cost of finding its place in each operand.
  plan->items = 4 * kMaxSoloThreads;
  const int64_t available = items_per_processor(*plan, request.target);
  // Full blocks move their operands in fewer instructions, so they may take more memory.
  const auto limit = [&] { return plan->items > kMaxSoloThreads ? kBlockBytes : kFullBlockBytes; };
  while (plan->items > 32 && (staged_bytes(*plan, plan->items) > limit() || 2 * int64_t{plan->items} > available))
    plan->items /= 2;
  plan->threads = std::min(plan->items, kMaxSoloThreads);
  plan->shared_bytes = staged_bytes(*plan, plan->items);
  return plan;
}

// A sweep rotates one column of tiles of the results for nothing on each lane, and takes another pass for any more.
int64_t lanes_for_sweeps(const Problem& p, int64_t tile) {
  int64_t columns = 0;
  for (int i = 0; i < p.routine->operand_count; ++i) {
    const Operand& operand = p.routine->operands[i];
    if (p.layouts[i].given && operand.use == Use::output && operand.shape.is_matrix())
      columns += ceil_div(p.extent(operand.shape.columns), tile);
  }
  return p.routine->traits.iterates ? std::min<int64_t>(columns * 3 / 4, 32) : 0;
}

// Few threads to a matrix waste the least, so it gets only as many as it takes to keep a multiprocessor busy.
std::optional<Plan> plan_team(const Request& request, int least_lanes, int most_lanes) {
  const Target& target = request.target;
  std::optional<Plan> plan = target.cuda ? begin_plan(request, 0, kBlockBytes / 2) : std::nullopt;
  if (!plan) return plan;
  const Problem& p = plan->core;
  // A library spreads one long matrix over the GPU, which is better unless it has many to loop over.
  if (!request.forced && p.order() > kMaxOrder && count(p.batch) < kLeastLongMatrices) return std::nullopt;
  // Each piece reads or factors the matrix again, which is free only while there are multiprocessors to spare.
  if (!request.forced && p.n > kMaxSubwarpOrder && p.sides > 4 * p.n && items_per_processor(*plan, target) > 2)
    return std::nullopt;
  const int64_t tile = tile_order(static_cast<int>(size_of(p.dtype)));
  const int64_t tiles = ceil_div(p.m, tile) * ceil_div(std::max(p.n, plan->piece), tile);
  const int64_t fitting = std::max<int64_t>(target.shared_bytes / (staged_bytes(*plan, 1) - kExchangeBytes), 1);
  const int64_t resident = std::min(fitting, items_per_processor(*plan, target));
  const int64_t for_rows = std::min<int64_t>(ceil_div(p.m, kPanelRowsPerLane), 32);
  // If all of the matrices fit at once, none is waiting for the room, and more lanes of a warp only finish them sooner.
  const int64_t threads = p.routine->traits.iterates ? kIteratingThreads : kBusyThreads;
  const int64_t busy =
      std::max(threads / resident, resident < fitting ? std::min<int64_t>(2 * threads / resident, 32) : 0);
  const int64_t wanted =
      next_power_of_two(std::max({for_rows, lanes_for_sweeps(p, tile), std::min(busy, std::max(tiles, p.m))}));
  if (!request.forced && wanted > most_lanes && most_lanes < kMaxTeamThreads) return std::nullopt;
  plan->lanes = static_cast<int>(std::clamp<int64_t>(wanted, least_lanes, most_lanes));
  plan->threads = std::max(plan->lanes, 32);
  const auto doubles = [&] { return staged_bytes(*plan, 2 * plan->threads / plan->lanes) <= kBlockBytes; };
  while (plan->lanes <= 32 && plan->threads < 128 && doubles()) plan->threads *= 2;
  plan->items = plan->threads / plan->lanes;
  plan->shared_bytes = staged_bytes(*plan, plan->items);
  return plan;
}

std::optional<Plan> plan_subwarp(const Request& request) {
  const Problem& p = request.problem;
  return request.forced || std::min(p.m, p.n) <= kMaxSubwarpOrder ? plan_team(request, 2, 32) : std::nullopt;
}

std::optional<Plan> plan_block(const Request& request) { return plan_team(request, 32, kMaxTeamThreads); }

std::optional<Plan> plan_loops(const Request& request) {
  const Problem& p = request.problem;
  const bool is_tiny = p.order() <= kHostThreadOrder && !is_complex(p.dtype) && p.routine->traits.thread_bytes != 0;
  if (request.target.cuda || (!request.forced && !is_tiny)) return std::nullopt;
  std::optional<Plan> plan = begin_plan(request, is_tiny ? std::max(static_cast<int>(p.order()), 2) : 0, kBlockBytes);
  if (!plan || staged_bytes(*plan, 1) > request.target.shared_bytes) return std::nullopt;
  // A block stays in the first level of cache.
  while (plan->items < count(p.batch) && plan->items < 128 &&
         staged_bytes(*plan, int64_t{2} * plan->items) <= kBlockBytes)
    plan->items *= 2;
  return plan;
}

std::optional<Plan> plan_vendor(const Request& request) {
  Plan plan;
  plan.core = request.problem;
  return plan;
}

[[maybe_unused]] void run_kernel(const Plan& plan, const Buffers& buffers, Stream stream) {
  for_each_launch(plan, buffers, [&](const Launch& launch) { plan.core.routine->enqueue(launch, stream); });
}

void run_loops(const Plan& plan, const Buffers& buffers, Stream /*stream*/) {
  // About ten microseconds of work.
  constexpr int64_t kGrainElements = 4096;
  for_each_launch(plan, buffers, [&](const Launch& launch) {
    buffers.parallel_for(launch.blocks, ceil_div(kGrainElements, plan.items * plan.core.m * plan.core.n),
                         [&](int64_t begin, int64_t end) { plan.core.routine->run_on_host(launch, begin, end); });
  });
}

}  // namespace

const Route thread::kRoute = Route::of<plan_thread, STRIDED_KERNEL(run_kernel)>("thread", Role::baseline);
const Route subwarp::kRoute = Route::of<plan_subwarp, STRIDED_KERNEL(run_kernel)>("subwarp", Role::baseline);
const Route block::kRoute = Route::of<plan_block, STRIDED_KERNEL(run_kernel)>("block", Role::baseline);
const Route loops::kRoute = Route::of<plan_loops, run_loops>("loops", Role::baseline);
const Route vendor::kRoute = Route::of<plan_vendor>("vendor", Role::reference);

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{STRIDED_SMALL_ROUTES(STRIDED_LIST_ROUTE)};
  return all;
}

bool has_kernel(const Routine& routine, Dtype dtype, const BatchShape& shape, const Target& target) {
  Problem problem{&routine, dtype, shape.m, shape.n, std::min(shape.m, shape.n), shape.sides};
  problem.layouts.fill({true});
  problem.batch.push_back({shape.matrices});
  problem.batch[0].stride.fill(1);
  return select(routes(), problem, target)->route != &vendor::kRoute;
}

}  // namespace strided::small
