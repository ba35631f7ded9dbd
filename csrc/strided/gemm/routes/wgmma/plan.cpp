// Plans for the wgmma route, with an estimate of their time to set against the other routes'.
#include "strided/gemm/routes/wgmma/plan.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/packing.h"
#include "strided/gemm/routes/blas/plan.h"
#include "strided/gemm/search.h"

namespace strided::gemm::wgmma {

using namespace hopper;

namespace {

// Each operand's groups: M, N and K are 0, 1 and 2.
constexpr int kGroups[3][2] = {{0, 2}, {1, 2}, {0, 1}};

// Multiprocessor cycles for one block of an operand.
double loading(Access access, const WgmmaCosts& costs) {
  return access == Access::tma   ? 0
         : access == Access::by8 ? costs.load_by8_cycles
         : access == Access::by4 ? costs.load_by4_cycles
         : access == Access::by2 ? costs.load_by2_cycles
                                 : costs.load_skewed_cycles;
}

double storing(const Plan& plan, Access access, const WgmmaCosts& costs) {
  if (plan.partials != 0) return costs.store_partial_cycles;
  return (plan.core.adds_a_matrix() ? costs.addend_cycles : 0) + (access == Access::spans ? costs.store_spans_cycles
                                                                  : access == Access::by8 ? costs.store_by8_cycles
                                                                                          : costs.store_ragged_cycles);
}

// A wide tile of a result with short lines writes a sector or two at each of many places, and one that runs across the
// lines writes single elements. This is the slowdown for each block of its width.
double scattering(const Plan& plan, const WgmmaCosts& costs) {
  const Product& p = plan.core;
  if (p.n.size() <= 1 || plan.partials != 0) return 0;
  if (least_stride(rest(p.n), C) < std::min(p.n[0].stride[C], least_stride(p.m, C))) return costs.across_lines_share;
  return p.n[0].size <= 24 ? costs.short_lines_share : 0;
}

// The least microseconds for a result that has no lines, so that the L2 cache takes each element by itself.
double single_writes(const Plan& plan, const WgmmaCosts& costs) {
  const int64_t spacing = first(plan.core.n).stride[C];
  if (spacing <= 1 || plan.partials != 0) return 0;
  return costs.single_write_us * static_cast<double>(plan.core.outputs()) *
         static_cast<double>(std::clamp<int64_t>(spacing, 5, 24));
}

double estimate(const Plan& plan, const Layout& layout, const Target& target) {
  const Product& p = plan.core;
  const auto& costs = target.profile().wgmma;
  const double blocks = plan.tile_n / static_cast<double>(kSide);
  const auto block = [&](int operand) {
    return layout.kept.at(operand) ? 0 : loading(layout.sides.at(operand).access, costs);
  };
  const std::array multiplying{costs.k_tile_64_cycles, costs.k_tile_128_cycles, costs.k_tile_192_cycles,
                               costs.k_tile_256_cycles};
  const double k_tile = std::max({multiplying.at(plan.tile_n / kSide - 1), 2 * block(A), blocks * block(B)});
  const int64_t tiles = count(p.batch) * layout.down * layout.across * std::max<int64_t>(plan.partials, 1);
  const double tile = k_tile * static_cast<double>(plan.k_tiles_per_split) + costs.tile_cycles +
                      blocks * storing(plan, layout.sides[C].access, costs);
  const double cycles = costs.start_cycles + tile * static_cast<double>(ceil_div(tiles, target.processors));
  const double time = (1 + blocks * scattering(plan, costs)) * kernel_cost(cycles, bytes_moved(p, {}, target), target) -
                      costs.head_start_us;
  // A wide tile leaves room for few stages, which hide less of the wait for memory.
  return std::max((blocks > 2 ? costs.few_stages_factor : 1) * time, single_writes(plan, costs)) +
         finishing_cost(plan, target);
}

// A bit for each factor that is not aligned and is small beside the other tensors. Many tiles read it, so a copy that
// TMA can load may pay.
unsigned worth_packing(const Product& p) {
  const auto elements = [&](int operand) {
    int64_t product = count(p.*kShapes[operand].rows) * count(p.*kShapes[operand].columns);
    for (const auto& axis : p.batch) product *= axis.stride[operand] != 0 ? axis.size : 1;
    return product;
  };
  unsigned packs = 0;
  for (int operand : {A, B}) {
    const MatrixGroups& shape = kShapes[operand];
    const Side side = side_of(p.*shape.rows, p.*shape.columns, p.batch, operand, p.alignment[operand], false);
    const bool small = elements(operand) <= (elements(1 - operand) + p.outputs()) / 4;
    if (side.access != Access::by8 && small && p.batch.size() + p.m.size() + p.n.size() + p.k.size() <= kMaxRank)
      packs |= 1U << operand;
  }
  return packs;
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (!target.cuda || !target.wgmma || !is_half(product.dtype) || blas::is_plain(request)) return std::nullopt;
  if (product.batch.size() + product.m.size() + product.n.size() > kMaxRank) return std::nullopt;
  std::optional<Plan> best;
  const auto consider = [&](Plan plan) {
    Product& p = plan.core;
    const Layout layout(p, plan.tile_n);
    if (!suits_main_loop(p, layout)) return;
    plan.blocks = target.processors;
    plan.shared_bytes = layout.memory.bytes;
    plan.k_tiles_per_split =
        split_k(plan, layout.k_tiles, plan.blocks / (count(p.batch) * layout.down * layout.across));
    plan.microseconds += estimate(plan, layout, target);
    keep_faster(best, plan);
  };
  const auto search = [&](const Plan& start) {
    for_each_order(start.core, [&](const Product& ordered) {
      Plan plan = start;
      Product& p = plan.core = ordered;
      plan.transposed = first(p.m).stride[C] == 1;
      if (plan.transposed) p.transpose();
      if (plan.transposed || !has_unit_columns(product)) p.demote_bias();
      for (plan.tile_n = kSide; plan.tile_n <= 4 * kSide; plan.tile_n += kSide) consider(plan);
    });
  };
  Plan plan;
  plan.core = product;
  plan.microseconds = 0;
  search(plan);
  const unsigned packs = worth_packing(product);
  for (int operand : {A, B}) {
    if ((packs >> operand & 1) == 0) continue;
    // TMA asks the L2 cache twice for a block's line that straddles two of its own.
    plan.packed[operand] = pack(plan.core, operand, /*long_line=*/kLineBytes);
    plan.microseconds += packing_cost(*plan.packed[operand], product.dtype, target);
  }
  plan.core.collapse_axes();
  if (packs != 0 && plan.scratch_bytes() <= product.scratch_limit) search(plan);
  return best;
}

}  // namespace

std::optional<TensorMapAxes> tensor_map_of(const Product& p, int operand, Side side) {
  const Axes<3>& own = operand == A ? p.m : p.n;
  return side.along == 0 ? tensor_map_axes(own, p.k, p.batch, operand) : tensor_map_axes(p.k, own, p.batch, operand);
}

Layout::Layout(const Product& p, int tile, std::optional<int64_t> reduced_tiles)
    : tiles_per_job(reduced_tiles.value_or(1)) {
  const Axes<3>* groups[] = {&p.m, &p.n, &p.k};
  std::array<bool, 3> whole{};
  for (int operand : {A, B, C}) {
    const auto [rows, columns] = kGroups[operand];
    Side& side = sides[operand] =
        side_of(*groups[rows], *groups[columns], p.batch, operand, p.alignment[operand], operand == C);
    if (operand == C) {
      if (side.along == 0) side = {};
      if (suits_spans(p.m, p.n, C, tile)) {
        side.access = Access::spans;
        whole[1] = true;
      }
      break;
    }
    const auto fills_blocks = [](const Axes<3>& group) {
      return group.size() <= 1 || 8 * run_of(group, true) <= 9 * run_of(group, false);
    };
    if (side.access == Access::by8 && fills_blocks(*groups[rows]) && fills_blocks(*groups[columns]) &&
        tensor_map_of(p, operand, side)) {
      side.access = Access::tma;
      whole[rows] = whole[columns] = true;
    }
    if (side.access == Access::skewed) whole[kGroups[operand][side.along]] = true;
  }
  m_run = run_of(p.m, whole[0]);
  n_run = reduced_tiles ? round_up(p.n[0].size, tiles_per_job * tile) : run_of(p.n, whole[1]);
  k_run = run_of(p.k, whole[2]);
  down = ceil_div(blocks_of(p.m, m_run), 2);
  across = ceil_div(blocks_of(p.n, n_run), tile / kSide);
  k_tiles = blocks_of(p.k, k_run);
  const int blocks = tile / kSide;
  const int skewed = (sides[A].access == Access::skewed ? 2 : 0) + (sides[B].access == Access::skewed ? blocks : 0);
  // Copies of under 16 bytes wait in the L1 cache, which has only what shared memory leaves.
  const bool cached = std::min(sides[A].access, sides[B].access) < Access::by8;
  const auto with = [&](int stages) {
    return Memory::of(stages, stages * (2 + blocks), false, stages * skewed, reduced_tiles ? 0 : blocks);
  };
  for (int stages = Memory::kMostStages;
       memory.bytes == 0 || memory.bytes > (cached && stages >= kLeastStages ? 163 * 1024 : Memory::kCapacity);
       --stages)
    memory = with(stages);
  // An operand that all tiles share can stay if each stage always holds the same k-tile, which is worth a few stages.
  const auto whole_laps = static_cast<int>(memory.stages / k_tiles * k_tiles);
  if (whole_laps < kLeastStages) return;
  kept = {down == 1 && reach(p.batch, A) == 1, across == 1 && reach(p.batch, B) == 1};
  if (kept[A] || kept[B]) memory = with(whole_laps);
}

bool suits_main_loop(const Product& p, const Layout& layout) {
  return layout.sides[A].access != Access::single && layout.sides[B].access != Access::single &&
         layout.memory.stages >= kLeastStages && is_indexable({p.batch, p.m, p.n, p.k}) &&
         count(p.batch) * layout.down * layout.across <= INT32_MAX / 2;
}

Memory with_ones(Memory memory) {
  constexpr int kBytes = 8 * kLineBytes;  // which is also the period of the swizzle
  memory.ones = static_cast<int>(round_up(memory.bytes, kBytes));
  memory.bytes = memory.ones + kBytes;
  return memory;
}

bool can_sum_columns(const Plan& plan, int64_t items, int64_t columns, const Target& target) {
  const Product& p = plan.core;
  const Axes<3>& own = plan.transposed ? p.m : p.n;
  return own.size() == 1 && count(own) == columns && p.batch.size() <= 1 && count(p.batch) == items &&
         with_ones(Layout(p, plan.tile_n).memory).bytes <= target.shared_bytes;
}

void Plan::remark(Summary& summary, const Names& names) const {
  const Layout layout(core, tile_n);
  for (int operand : {A, B}) {
    if (partials == 0 && layout.kept[transposed ? 1 - operand : operand])
      summary.detail += std::string(", keeps ") + names[operand] + " in shared memory";
  }
}

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("wgmma", Role::challenger);

}  // namespace strided::gemm::wgmma
