#include "strided/trsm/plan.h"

namespace strided::trsm {
namespace {

// Sized so that several blocks share a multiprocessor, and some load while others compute.
constexpr int64_t kStagedBytes = int64_t{36} * 1024;

bool plan_threads(Plan& plan, const Target& target) {
  System s = plan.core;
  const int64_t n = s.order();
  const int64_t width = size_of(s.dtype);
  // The column has to fit in registers.
  if (n > (width == 4 ? 32 : 16)) return false;
  if (s.columns.size() > 1) {
    // Only one axis can be staged as columns. The others re-read the matrix, which must not outweigh them.
    if (2 * s.columns[0].size < n) return false;
    s.batch = collapse(join(rest(s.columns), s.batch), X);
    s.columns.resize(1);
    if (s.batch.size() > kMaxRank) return false;
  }
  const int64_t columns = count(s.columns);
  // A few blocks would take as long as fetching their unrolled code, and that of panels is shorter.
  const bool few_blocks =
      count(s.batch) <= target.processors && count(s.batch) * columns <= int64_t{48} * target.processors;
  if (few_blocks && (n > 16 || columns > 96)) return false;
  const int64_t budget = kStagedBytes / width;
  const auto footprint = [&](int64_t c, int64_t sides) {
    return n * (n | 1) + sides * std::max((n | 1) * c, n * (c | 1));
  };
  plan.route = Route::threads;
  plan.threads = 128;
  const bool fusable = s.wants_gradient && plan.core.columns.size() <= 1;
  // With few systems, the threads that would form one gradient are too few for many columns.
  const bool lonely = n <= 16 && columns >= std::max<int64_t>(64, 8 * n) && count(s.batch) <= target.processors;
  plan.fused = fusable && !lonely && columns <= 128 && footprint(columns, 3) <= budget;
  const int64_t one = footprint(std::min(columns, budget), plan.fused ? 3 : 2);
  const auto piece = [&](int64_t sides) {
    const int64_t most = (budget - n * (n | 1)) / (sides * (n | 1)) - 1;
    return static_cast<int>(std::min<int64_t>(512, most - most % (most > plan.threads ? plan.threads : 32)));
  };
  // A partial gradient per block must be small beside the block's columns. For complex types, and for few columns, a
  // separate product is faster.
  const bool worth_partials = !is_complex(s.dtype) && count(s.batch) * columns >= 8192;
  if (fusable && !plan.fused && worth_partials && n <= 16 && piece(3) >= 8 * n) {
    plan.fused = true;
    plan.columns = piece(3);
    const int64_t squares = ceil_div(n, 4) * ceil_div(n, 4);
    plan.slices = static_cast<int>(
        next_power_of_two(std::min({int64_t{32}, plan.threads / squares, plan.columns / (n | 1)}) + 1) / 2);
  } else if (one <= budget) {
    const int64_t spread = ceil_div(count(s.batch), int64_t{2} * target.processors);
    const int64_t round = std::max<int64_t>(1, plan.threads / columns);
    int64_t items = std::min({budget / one, spread, 2 * round});
    if (items > 4) items -= items % (items > round ? round : 4);
    plan.items = static_cast<int>(items);
    plan.columns = static_cast<int>(columns);
    // Squares of 4x4 would leave the gradient to a few threads.
    if (items * ceil_div(n, 4) * ceil_div(n, 4) <= 64) plan.tile = 1;
  } else {
    plan.columns = piece(2);
  }
  plan.core = s;
  return true;
}

bool plan_streams(Plan& plan, const Target& target) {
  const System& s = plan.core;
  const int64_t columns = count(s.columns);
  // Nothing is staged, so neighbouring threads must write neighbouring elements. Reads are gathered by the cache.
  if (!s.wants_gradient || s.order() > kStreamOrder || size_of(s.dtype) > 8 || columns < 1024 ||
      first(s.columns).stride[X] != 1 || first(s.columns).size < 16)
    return false;
  plan.route = Route::streams;
  plan.fused = true;
  plan.threads = 128;
  const int64_t per_thread = count(s.batch) * columns / (int64_t{4} * plan.threads * target.processors);
  plan.columns = plan.threads * static_cast<int>(std::clamp<int64_t>(per_thread, 2, 32));
  return true;
}

bool plan_teams(Plan& plan, const Target& target) {
  const System& s = plan.core;
  const int64_t n = s.order();
  const int64_t columns = count(s.columns);
  // Where the columns lie side by side instead, a thread for each reads them better.
  const int64_t distance = first(s.columns).stride[B];
  if (s.rows.stride[X] != 1 || s.rows.stride[B] >= distance || n * size_of(s.dtype) > 128 || size_of(s.dtype) > 8)
    return false;
  // Idle lanes are worth it only beside staging columns that lie apart, and a part-filled block only on an idle GPU.
  if (n < (distance > n ? 3 : 5) || columns < (count(s.batch) <= int64_t{4} * target.processors ? 16 : 64))
    return false;
  plan.route = Route::teams;
  plan.fused = s.wants_gradient;
  constexpr int64_t kRound = 64;
  // A block's columns have to outweigh reading the matrix, and writing its partial gradient.
  const int64_t rounds = ceil_div(count(s.batch) * columns, kRound * 4 * target.processors);
  plan.columns = static_cast<int>(kRound * std::clamp<int64_t>(rounds, plan.fused ? ceil_div(n, 8) : 1, 32));
  return true;
}

bool plan_lanes(Plan& plan, const Target& target) {
  const System& s = plan.core;
  const int64_t columns = count(s.columns);
  if (s.order() <= 8 || s.order() > 32 || s.columns.size() > 1 || columns > 8) return false;
  // Past four columns, a few large systems are finished sooner by a block to a column, and many small ones by a thread.
  const bool few_large = s.order() > 16 && count(s.batch) * columns <= int64_t{2} * target.processors;
  const bool many_small = s.order() <= 12 && !is_complex(s.dtype) && count(s.batch) > int64_t{32} * target.processors;
  if (columns > 4 && (few_large || many_small)) return false;
  plan.route = Route::lanes;
  plan.threads = size_of(s.dtype) == 16 ? 64 : 128;
  plan.fused = s.wants_gradient;
  return true;
}

void plan_panels(Plan& plan, const Target& target) {
  const System& s = plan.core;
  const int64_t width = size_of(s.dtype);
  const int64_t n = round_up(s.order(), kPanel);
  const int64_t total = count(s.columns);
  const auto bytes = [&](int64_t columns) { return n * (panel_pitch(columns) + int64_t{2} * kPanel + 2) * width; };
  const auto blocks = [&](int64_t columns) { return count(s.batch) * ceil_div(total, columns); };
  // A wide tile reads the matrix fewer times; a narrow one makes more blocks and fits more of them at once.
  int64_t columns = total == 1 ? 1 : std::clamp<int64_t>(next_power_of_two(total), 4, 128);
  while (columns > 16 && (bytes(columns) > int64_t{56} * 1024 || 4 * blocks(columns) < int64_t{3} * target.processors))
    columns /= 2;
  // While the GPU has room, each column is finished sooner by a block of its own.
  if (blocks(1) <= int64_t{n > 256 ? 1 : 2} * target.processors) columns = 1;

  // Past order 256, with enough columns to occupy the GPU, a matrix product does the bulk of the work faster.
  const int64_t limit = target.shared_bytes - 4096;
  const bool crowded = n > 256 && columns >= 16 && blocks(columns) >= target.processors / 2;
  // With wider elements substitution is bound by arithmetic, and the product wins at lower orders too.
  const bool heavy = width >= 8 && n > 64 && total * width >= 512 &&
                     count(s.batch) * total * width >= int64_t{n > 128 ? 64 : 128} * 1024;
  // One block reads a large matrix slowly, and the product between two halves uses the whole GPU.
  const bool lonely = n * width > 2048 && 4 * blocks(columns) < target.processors;
  if (bytes(columns) > limit || crowded || heavy || lonely) {
    plan.route = Route::blocked;
    plan.split = round_up(s.order() / 2, s.order() > 256 ? 64 : kPanel);
    return;
  }
  plan.route = Route::panels;
  plan.columns = static_cast<int>(columns);
  plan.threads = static_cast<int>(std::clamp<int64_t>(next_power_of_two(std::max(n, n * columns / 32)), 64, 256));
  // With a multiprocessor to itself, a block hides its own waits only by being large.
  if (n >= 256 && blocks(columns) <= target.processors) plan.threads = 512;
  plan.threads = std::max(plan.threads, plan.columns);
}

}  // namespace

Plan plan(System system, const Target& target) {
  system.collapse_axes();
  Plan plan;
  plan.core = std::move(system);
  const System& s = plan.core;
  if (target.routes == Routes::reference) return plan;
  if (!target.cuda) {
    // Below this, calling LAPACK costs more than the substitution.
    if (s.order() * s.order() * count(s.columns) > (goes_side_by_side(s) ? 8192 : 1024)) plan.route = Route::vendor;
    return plan;
  }
  if (s.batch.size() > kMaxRank || s.columns.size() > kMaxRank) return plan;
  // cuBLAS spreads one large matrix times a vector over the whole GPU in a single kernel.
  if (s.batch.empty() && s.columns.empty() && s.order() > (is_complex(s.dtype) ? 256 : 512)) {
    plan.route = Route::vendor;
    return plan;
  }
  if (!plan_streams(plan, target) && !plan_teams(plan, target) && !plan_lanes(plan, target) &&
      !plan_threads(plan, target))
    plan_panels(plan, target);
  return plan;
}

Gradient plan_gradient(const System& core, const Target& target) {
  if (!target.cuda || target.routes == Routes::reference || core.batch.size() > kMaxRank)
    return Gradient::plain_product;
  // The kernel's tiles would be mostly empty.
  if (core.order() < 16 && count(core.batch) > target.processors) return Gradient::plain_product;
  if (core.order() < 32 && size_of(core.dtype) >= 8 && count(core.batch) > int64_t{4} * target.processors)
    return Gradient::plain_product;
  if (core.columns.size() <= 1 && count(core.columns) <= 32) return Gradient::outer;
  // BLAS is faster on a large triangle, and in the types that it has tensor-core kernels for.
  const bool fills_tiles = core.order() > kTriangleSide / 4 && core.order() <= kTriangleOrder &&
                           first(core.columns).size >= kTriangleDepth / 2;
  const bool indexable = core.columns.size() <= kMaxRank && count(core.columns) < INT32_MAX / 2;
  return core.dtype == Dtype::f32 && fills_tiles && indexable ? Gradient::triangle : Gradient::product;
}

int64_t triangle_stretches(const System& core, const Target& target) {
  const int64_t side = ceil_div(core.order(), kTriangleSide);
  const int64_t slices = ceil_div(first(core.columns).size, kTriangleDepth) * count(rest(core.columns));
  const int64_t wanted = int64_t{2} * target.processors / (count(core.batch) * side * (side + 1) / 2);
  // The partial gradients stay within a third of the solution's size, or a megabyte.
  const int64_t most =
      std::max(count(core.columns) / (3 * core.order()), (1 << 18) / (count(core.batch) * core.order() * core.order()));
  return ceil_div(slices, ceil_div(slices, std::max<int64_t>(1, std::min({wanted, slices / 4, most}))));
}

Summary summarize(const Plan& plan) {
  constexpr const char* kRouteNames[] = {"threads", "streams", "teams",     "lanes",
                                         "panels",  "blocked", "reference", "vendor"};
  const System& s = plan.core;
  return {kRouteNames[static_cast<int>(plan.route)],
          "batch=" + describe(s.batch) + " order=" + std::to_string(s.order()) + " columns=" + describe(s.columns)};
}

}  // namespace strided::trsm
