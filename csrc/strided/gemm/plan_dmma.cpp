// Plans for the dmma route: the order of each group's axes, the shape of a tile, and how far the sum is split.
#include "strided/gemm/cost.h"
#include "strided/gemm/dmma.h"
#include "strided/gemm/search.h"

namespace strided::gemm {
namespace {

using namespace dmma;

int parts_of(Dtype dtype) { return is_complex(dtype) ? 2 : 1; }

// The axes that a group's first positions run over.
Axes<3> leading(const Axes<3>& group, int64_t positions) {
  Axes<3> axes;
  for (const auto& axis : group) {
    if (positions > 1) axes.push_back({std::min(axis.size, positions), axis.stride});
    positions = ceil_div(positions, axis.size);
  }
  return axes;
}

// An operand's part of a tile and a slice. Its rows are the lines of A and of B.
class Box {
 public:
  Box(const Plan& plan, int operand)
      : product_(plan.core),
        operand_(operand),
        down_(operand == B ? product_.n : product_.m),
        across_(operand == C ? product_.n : product_.k),
        rows_(operand == B ? plan.tile : plan.rows),
        columns_(operand == C ? plan.tile : kDepth / parts_of(product_.dtype)) {}

  // The cache lines that a warp touches at once, if its threads lie along the columns or along the rows.
  double lines_touched(bool along_columns) const {
    const int64_t abreast = std::min<int64_t>(32, along_columns ? columns_ : rows_);
    const Axes<1> axes = along_columns ? corner(32 / abreast, abreast) : corner(abreast, 32 / abreast);
    return footprint(axes, size_of(product_.dtype), kLine);
  }

  // A side of only a few elements touches few lines because it leaves most threads idle.
  bool is_better_along_columns() const {
    const auto filled = [](const Axes<3>& side) { return static_cast<double>(std::min<int64_t>(count(side), 8)); };
    return lines_touched(true) / filled(across_) <= lines_touched(false) / filled(down_);
  }

  bool has_vectors(bool along_columns) const {
    const auto width = static_cast<int>(kVectorBytes / size_of(product_.dtype));
    return takes_vectors(product_, along_columns ? across_ : down_, along_columns ? down_ : across_, operand_, width);
  }

  // Of an average box, since the last ones are part-filled.
  double elements() const { return mean(down_, rows_) * mean(across_, columns_); }
  double pieces(int bytes) const {
    const int64_t first_box = std::min(count(down_), rows_) * std::min(count(across_), columns_);
    return footprint(corner(rows_, columns_), size_of(product_.dtype), bytes) * elements() /
           static_cast<double>(first_box);
  }

  // The contiguous runs in it that start or end within a sector.
  double ragged_runs() const {
    const Axis<1> nearest = first(collapse(corner(rows_, columns_), 0));
    const int64_t run = nearest.stride[0] == 1 ? nearest.size : 1;
    int64_t ends = run;
    for (const auto& axis : join(join(down_, across_), product_.batch))
      ends |= axis.stride.at(operand_) >= run ? axis.stride.at(operand_) : 0;
    return ends * size_of(product_.dtype) % kSector == 0 ? 0 : elements() / static_cast<double>(run);
  }

 private:
  static double mean(const Axes<3>& side, int64_t extent) {
    return static_cast<double>(count(side)) / static_cast<double>(ceil_div(count(side), extent));
  }

  Axes<1> corner(int64_t rows, int64_t columns) const {
    return project(join(leading(down_, rows), leading(across_, columns)), operand_);
  }

  const Product& product_;
  int operand_;
  const Axes<3>&down_, &across_;
  int64_t rows_, columns_;
};

double time_of(double cycles, double bytes, const Target& target) { return kernel_cost(cycles, bytes, target) - 1.7; }

// The route has to win by more than the estimates' usual error, which is larger where a slice is half empty. The
// smallest products are left to the compact route, whose two gradients share a launch.
double with_margin(double time, const Product& p) {
  const bool unsure = count(p.k) * parts_of(p.dtype) <= kDepth / 2;
  return std::max(time + 1, (unsure ? 1.25 : 1.06) * time);
}

// Cycles are a multiprocessor's.
double estimate(const Plan& plan, const Layout& layout, const Target& target) {
  const Product& p = plan.core;
  const Tile tile = tile_of(plan.items, plan.tf32);
  const double area = tile.rows * tile.columns;
  double slice = 48 + (plan.tf32 ? 0.025 : 0.038) * area;
  double fetched = 0;
  for (int operand : {A, B}) {
    const Box box(plan, operand);
    const int64_t bytes = size_of(p.dtype) * (operand == A ? plan.rows : plan.tile) * kDepth / parts_of(p.dtype);
    const int64_t requests = bytes / (32 * (layout.wide.at(operand) ? kVectorBytes : size_of(p.dtype)));
    slice += 2.6 * static_cast<double>(requests) + 0.16 * box.pieces(kLine);
    fetched += kSector * box.pieces(kSector);
  }
  const Box result(plan, C);
  const auto slices = static_cast<double>(plan.terms);
  const double busy =
      slices * slice + 0.24 * area + 0.37 * result.elements() / 32 * result.lines_touched(layout.along_columns[C]);
  // A block waits besides, for its slices and for an addend. The other blocks of its wave hide that.
  const bool adds = p.addend != Addend::none && plan.partials == 0;
  const double waiting = slices * (770.0 / (tile.stages - 1) + (plan.tf32 ? 0 : 0.073 * area)) +
                         (tile.stages > 2 ? 0.175 * area : 0) +
                         (adds ? 1000 * std::ceil(result.elements() / (kThreads * kAddendsInFlight)) : 0);
  const int64_t jobs = count(p.batch) * layout.down * layout.across * std::max<int64_t>(plan.partials, 1);
  const auto turns = static_cast<double>(ceil_div(jobs, target.processors));
  const auto waves = static_cast<double>(ceil_div(jobs, int64_t{tile.resident} * target.processors));
  const double most_multiply_adds = plan.tf32 ? 320 : 111;  // in a cycle
  const double cycles = std::max(turns * busy + waves * waiting, turns * slices * area * kDepth / most_multiply_adds);
  const double bytes = 0.91 * bytes_moved(p, {}) +
                       static_cast<double>(jobs) * (55 * result.ragged_runs() + 0.16 * slices * fetched) +
                       1.1 * static_cast<double>(plan.partials * p.outputs() * size_of(p.dtype));
  const double time = time_of(cycles, bytes, target) + finishing_cost(plan, target) + (plan.partials != 0 ? 0.75 : 0);
  return with_margin(time, p);
}

void consider(const Plan& whole, const Target& target, std::optional<Plan>& best) {
  const Layout layout(whole);
  const int64_t tiles = count(whole.core.batch) * layout.down * layout.across;
  if (tiles > INT32_MAX) return;
  const int64_t room = int64_t{tile_of(whole.items, whole.tf32).resident} * target.processors;
  // A sum is split to fill a wave or half of one, in short stretches or in long ones.
  for (const auto& [blocks, least] : {std::pair(room, 4), {room / 2, 4}, {room, 12}}) {
    Plan plan = whole;
    split_slices(plan, layout.slices, blocks / tiles, least);
    if (plan.partials != 0 && plan.core.addend == Addend::row) plan.core.addend = Addend::result;
    plan.microseconds = estimate(plan, plan.partials != 0 ? Layout(plan) : layout, target);
    keep_faster(best, plan);
    if (plan.partials == 0 && blocks == room) return;
  }
}

// Within a matrix, the kernel counts in 32 bits.
bool is_indexable(const Product& p) {
  const Axes<3> all = join(join(p.m, p.n), p.k);
  return std::max({p.m.size(), p.n.size(), p.k.size()}) <= kRank && p.batch.size() + 2 <= kMaxRank &&
         std::max({count(p.m), count(p.n), count(p.k)}) <= INT32_MAX / 2 &&
         std::max({reach(all, A), reach(all, B), reach(all, C)}) <= INT32_MAX;
}

// Most GPUs but Hopper are far slower at fp64, and vectors would leave the tensor cores nearly empty.
bool is_suited(const Product& p, const Target& target) {
  return target.wgmma && std::min({count(p.m), count(p.n), count(p.k)}) >= 3;
}

}  // namespace

dmma::Layout::Layout(const Plan& plan)
    : down(ceil_div(count(plan.core.m), plan.rows)),
      across(ceil_div(count(plan.core.n), plan.tile)),
      slices(ceil_div(count(plan.core.k) * parts_of(plan.core.dtype), kDepth)) {
  for (int operand : {A, B, C}) along_columns.at(operand) = Box(plan, operand).is_better_along_columns();
  for (int operand : {A, B}) wide.at(operand) = Box(plan, operand).has_vectors(along_columns.at(operand));
}

std::optional<Plan> plan_dmma(const Product& product, const Target& target, double to_beat) {
  if (!target.cuda || target.capability < 90 || is_half(product.dtype) || !is_indexable(product)) return std::nullopt;
  if (target.routes == Routes::all && !is_suited(product, target)) return std::nullopt;
  if (time_of(0, 0.91 * bytes_moved(product, {}), target) >= to_beat) return std::nullopt;
  std::optional<Plan> best;
  for_each_order(product, [&](const Product& ordered) {
    Plan plan;
    plan.route = Route::dmma;
    Product& p = plan.core = ordered;
    plan.tf32 = target.tf32 && !is_double(p.dtype);
    // No tile is wider than it is tall.
    plan.transposed = count(p.n) > count(p.m);
    if (plan.transposed) p.transpose();
    for (plan.items = 0; plan.items < kTileCount; ++plan.items) {
      const Tile tile = tile_of(plan.items, plan.tf32);
      plan.rows = tile.rows;
      plan.tile = tile.columns / parts_of(p.dtype);
      if (plan.tile >= kLeastLines) consider(plan, target, best);
    }
  });
  return best;
}

}  // namespace strided::gemm
