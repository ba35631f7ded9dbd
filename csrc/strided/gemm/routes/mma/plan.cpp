// Plans for the mma route, with an estimate of their time to set against that of BLAS.
#include "strided/gemm/routes/mma/plan.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/routes/blas/plan.h"
#include "strided/gemm/search.h"

namespace strided::gemm::mma {
namespace {

bool is_nearer(const Axis<3>& a, const Axis<3>& b, int operand) {
  const auto distance = [&](const Axis<3>& axis) {
    return axis.size == 1 || axis.stride[operand] == 0 ? INT64_MAX : axis.stride[operand];
  };
  return distance(a) <= distance(b);
}

// Multiprocessor cycles, set against the time that the bytes need.
double estimate(const Plan& plan, const Target& target) {
  const Product& p = plan.core;
  const Layout layout(p);
  const int64_t m = count(p.m);
  const int64_t n = count(p.n);
  const bool large = plan.tile == 128;
  const auto& costs = target.profile().mma;
  const auto moving = [&](int operand) {
    return (large ? 2.0 : 1.0) *
           (layout.width[operand] == 1 ? costs.element_copy_cycles : costs.vector_copy_cycles / layout.width[operand]);
  };
  const auto mean = [](int64_t extent, int64_t side) {
    return static_cast<double>(extent) / static_cast<double>(ceil_div(extent, side));
  };
  // A gap between elements is fetched with them, up to a sector.
  const auto lines = [&](int operand, const Axes<3>& side) {
    const int64_t spacing = first(layout.along_k[operand] ? p.k : side).stride[operand];
    return mean(count(side), plan.tile) * static_cast<double>(std::clamp<int64_t>(spacing, 1, 16));
  };
  const double fetched = 2 * (lines(A, p.m) + lines(B, p.n)) * mean(first(p.k).size, kDepth);
  // A k-tile takes a least time, or that of its bytes at the L2 cache's rate.
  const double k_tile =
      std::max(large ? costs.large_k_tile_cycles : costs.small_k_tile_cycles, fetched / costs.l2_bytes_per_cycle) +
      moving(A) + moving(B);
  const double ending = plan.partials != 0 ? costs.partial_epilogue_cycles
                                           : costs.epilogue_cycles + (p.adds_a_matrix() ? 4 : 1) * moving(C);
  const double block = (large ? 4 : 1) * ending + k_tile * static_cast<double>(plan.k_tiles_per_split);
  const auto blocks = static_cast<double>(count(p.batch) * ceil_div(m, plan.tile) * ceil_div(n, plan.tile) *
                                          std::max<int64_t>(plan.partials, 1));
  // A multiprocessor needs this many blocks to hide their waits.
  const double resident = large ? 2 : costs.resident_blocks;
  const double cycles = block * std::max(resident, blocks / target.processors);
  return kernel_cost(cycles, costs.bytes_factor * bytes_moved(p, {}, target), target) - costs.head_start_us +
         finishing_cost(plan, target);
}

void split_sum(Plan& plan, const Target& target) {
  const Product& p = plan.core;
  const int64_t k_tiles = ceil_div(first(p.k).size, kDepth) * count(rest(p.k));
  const int64_t tiles = count(p.batch) * ceil_div(count(p.m), plan.tile) * ceil_div(count(p.n), plan.tile);
  const int64_t resident = int64_t{target.processors} * (plan.tile == 128 ? 2 : 6);
  plan.k_tiles_per_split = split_k(plan, k_tiles, resident / tiles);
  const int64_t stages = std::min<int64_t>(stages_of(plan.tile), plan.k_tiles_per_split);
  plan.shared_bytes = stages * 2 * staged_elements(plan.tile) * size_of(p.dtype);
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (!target.cuda || target.capability < 80 || !is_half(product.dtype) || blas::is_plain(request)) return std::nullopt;
  std::optional<Plan> best;
  const auto consider = [&](Plan plan) {
    Product& p = plan.core;
    if (p.batch.size() + 2 > kMaxRank || p.k.size() > kMaxRank ||
        std::max({count(p.m), count(p.n), count(p.k)}) > INT32_MAX / 2)
      return;
    plan.transposed = !is_nearer(first(p.n), first(p.m), C);
    if (plan.transposed) p.transpose();
    if (plan.transposed || !has_unit_columns(product) || (product.bias_stride != 0 && product.m.size() > 1))
      p.demote_bias();
    split_sum(plan, target);
    plan.microseconds = estimate(plan, target);
    keep_faster(best, plan);
  };
  for_each_choice(product, [&](size_t m, size_t n, size_t k) {
    Plan plan;
    plan.core = as_matrices(product, m, n, k);
    for (const int tile : {64, 128}) {
      plan.tile = tile;
      if (tile == 64 || target.shared_bytes >= 112 * 1024) consider(plan);
    }
  });
  return best;
}

}  // namespace

Layout::Layout(const Product& p) {
  const Axis<3> m = first(p.m);
  const Axis<3> n = first(p.n);
  const Axis<3> k = first(p.k);
  along_k = {is_nearer(k, m, A), is_nearer(k, n, B)};
  const Axis<3> along[] = {along_k[A] ? k : m, along_k[B] ? k : n, n};
  const Axis<3> across[] = {along_k[A] ? m : k, along_k[B] ? n : k, m};
  for (int operand : {A, B, C}) {
    // A load fills the end of a vector with zeros, but a store has to end on one.
    int64_t strides = across[operand].stride[operand] | (operand == C ? n.size : 0);
    for (const auto& axis : join(p.batch, rest(p.k))) strides |= axis.stride[operand];
    if (strides == 0) strides = along[operand].size;  // nothing follows a single line
    width[operand] =
        along[operand].stride[operand] == 1 ? std::min(p.alignment[operand], alignment_of(2 * strides)) / 2 : 1;
  }
  for (int operand : {A, B}) {
    const auto [own, other] = operand == A ? std::pair(m.size, n.size) : std::pair(n.size, m.size);
    int64_t readers = ceil_div(other, 64);
    for (const auto& axis : p.batch) readers *= axis.stride[operand] == 0 ? axis.size : 1;
    reread[operand] = readers >= 8 && count(p.k) <= (1 << 14) / own;
  }
}

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("mma", Role::challenger);

}  // namespace strided::gemm::mma
