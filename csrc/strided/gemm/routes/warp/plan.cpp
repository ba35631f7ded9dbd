// Plans for the warp route: the axes that form its matrices, and the shape of a tile.
#include "strided/gemm/routes/blas/plan.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/routes/warp/plan.h"
#include "strided/gemm/search.h"

namespace strided::gemm::warp {
namespace {

Fetch fetch_of(const Product& p, const Axes<3>& lines, int operand) {
  if (is_half(p.dtype) && takes_vectors(p, p.k, lines, operand, 4)) return Fetch::terms;
  return takes_vectors(p, lines, p.k, operand, 2) ? Fetch::lines : Fetch::single;
}

// Whether an operand's innermost axis runs across tiles, so that each uses only part of a sector.
bool shares_sectors(const Product& p) {
  const Axes<3> all = join(join(p.batch, p.k), join(p.m, p.n));
  const Axes<3> tile{first(p.m), first(p.n), first(p.k)};
  const auto lacks_innermost = [&](int operand) {
    const int64_t least = least_stride(tile, operand);
    return least != INT64_MAX && least != least_stride(all, operand);
  };
  return lacks_innermost(A) || lacks_innermost(B) || lacks_innermost(C);
}

// The bytes of the sectors that tiles fetch. By the end of a long run of its sum, a tile has lost those of the start.
double bytes_fetched(const Product& p, const Target& target) {
  if (first(p.k).size <= int64_t{4} * kSide) return bytes_moved(p, {}, target);
  Product run = p;
  run.k.resize(1);
  const auto result = static_cast<double>(p.outputs() * size_of(p.dtype));
  const double one_run = bytes_moved(run, {}, target);
  return one_run + static_cast<double>(count(rest(p.k)) - 1) * (one_run - result);
}

double estimate(const Plan& plan, const Layout& layout, const Target& target) {
  const Product& p = plan.core;
  const auto& costs = target.profile().warp;
  const WarpTypeCosts& typed = is_half(p.dtype) ? costs.half : costs.f64;
  const auto loading = [&](int operand, const Axes<3>& lines, int side) {
    const Fetch fetch = layout.fetch.at(operand);
    const int loads = side / kSide * (fetch == Fetch::terms ? 2 : fetch == Fetch::lines ? 4 : 8);
    const auto cut = [&](const Axis<3>& axis, int64_t most) {
      return Axis<1>{std::min(axis.size, most), {axis.stride.at(operand)}};
    };
    return typed.load_cycles * loads +
           typed.line_cycles * footprint({cut(first(lines), side), cut(first(p.k), kSide)}, size_of(p.dtype), 128);
  };
  const int64_t in_a_row_of_atoms = std::min<int64_t>(count(p.m), kSide) * layout.stores_per_row;
  const auto stores = static_cast<double>(ceil_div(plan.tile_m, kSide) * ceil_div(in_a_row_of_atoms, 32));
  const auto k_tiles = static_cast<double>(plan.k_tiles_per_split);
  const double job = typed.start_cycles + k_tiles * (loading(A, p.m, plan.tile_m) + loading(B, p.n, plan.tile_n)) +
                     typed.store_cycles * stores;
  const double cycles = job * static_cast<double>(layout.jobs) / target.processors +
                        typed.k_tile_latency_cycles * k_tiles + costs.store_latency_cycles * stores;
  const double bytes = bytes_moved(p, p.batch, target);
  const double time =
      kernel_cost(cycles, typed.bytes_factor * bytes + typed.shared_bytes_factor * (bytes_fetched(p, target) - bytes),
                  target) -
      costs.head_start_us;
  // Small half matrices whose sum has several k-tiles, and is not split, measure faster than the rest predicts.
  const bool whole =
      is_half(p.dtype) && std::max(count(p.m), count(p.n)) <= 32 && plan.partials == 0 && plan.k_tiles_per_split > 1;
  return (whole ? costs.unsplit_factor : 1) * (shares_sectors(p) ? costs.shared_sectors_factor : 1) * time +
         finishing_cost(plan, target) + typed.partial_ns * static_cast<double>(plan.partials) / 1000;
}

// Where the estimate holds. It leaves out the cache's limits, which bind where tiles read the same operand many times
// over, or share the sectors of more than the cache keeps.
bool is_suited(const Product& p, const Target& target) {
  const double cached_bytes = target.profile().device.usable_l2_bytes_per_megabyte * target.l2_megabytes;
  return intensity(count(p.m), count(p.n), count(p.k)) <= 64 &&
         (!shares_sectors(p) || bytes_fetched(p, target) <= cached_bytes);
}

// The kernel counts in 32 bits, and a tile may overhang its matrix.
bool is_indexable(Plan plan) {
  Product& p = plan.core;
  if (std::max(p.outputs(), count(p.k)) > INT32_MAX) return false;
  for (const auto& [group, overhang] : {std::pair(&p.m, plan.tile_m), {&p.n, plan.tile_n}, {&p.k, kSide}}) {
    if (!group->empty()) (*group)[0].size += overhang;
  }
  const Axes<3> all = join(join(p.batch, p.k), join(p.m, p.n));
  return std::max({reach(all, A), reach(all, B), reach(all, C)}) <= INT32_MAX;
}

void consider(Plan plan, const Target& target, std::optional<Plan>& best) {
  if (!is_indexable(plan)) return;
  const Layout whole(plan);
  plan.k_tiles_per_split = split_k(plan, whole.k_tiles, int64_t{32} * target.processors / whole.jobs, 4);
  plan.microseconds = estimate(plan, plan.partials != 0 ? Layout(plan) : whole, target);
  keep_faster(best, plan);
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (!target.cuda || target.capability < 80 || !(is_half(product.dtype) || product.dtype == Dtype::f64) ||
      product.k.size() > kRunsRank + 1 || blas::is_plain(request))
    return std::nullopt;
  // Most GPUs but Hopper are far slower at fp64, and would pay for the padding of every MMA atom.
  if (product.dtype == Dtype::f64 && !has_fast_fp64(target) && !request.forced) return std::nullopt;
  std::optional<Plan> best;
  for_each_choice(product, [&](size_t m, size_t n, size_t k) {
    Plan plan = writing_along_n<Plan>(as_matrices(product, m, n, k));
    const Product& p = plan.core;
    if (p.batch.size() > kBatchRank || (!request.forced && !is_suited(p, target))) return;
    for (const auto [down, across] : kTiles) {
      plan.tile_m = down * kSide;
      plan.tile_n = across * kSide;
      if (count(p.m) > plan.tile_m - kSide && count(p.n) > plan.tile_n - kSide) consider(plan, target, best);
    }
  });
  return best;
}

}  // namespace

Layout::Layout(const Plan& plan)
    : fetch{fetch_of(plan.core, plan.core.m, A), fetch_of(plan.core, plan.core.n, B)},
      wide_stores(plan.partials == 0 && plan.core.addend == Addend::none &&
                  takes_vectors(plan.core, plan.core.n, plan.core.m, C, store_width(size_of(plan.core.dtype)))),
      down(ceil_div(count(plan.core.m), plan.tile_m)),
      across(ceil_div(count(plan.core.n), plan.tile_n)),
      k_tiles(ceil_div(first(plan.core.k).size, kSide) * count(rest(plan.core.k))),
      jobs(count(plan.core.batch) * down * across * std::max<int64_t>(plan.partials, 1)),
      stores_per_row(std::min<int64_t>(count(plan.core.n), plan.tile_n) /
                     (wide_stores ? store_width(size_of(plan.core.dtype)) : 1)) {}

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("warp", Role::challenger);

}  // namespace strided::gemm::warp
