// Plans for the dmma route: the order of each group's axes, the shape of a tile, and how far the sum is split.
#include "strided/gemm/routes/dmma/plan.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/routes/blas/plan.h"
#include "strided/gemm/search.h"

namespace strided::gemm::dmma {
namespace {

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

// An operand's part of a tile and a k-tile. Its rows are the lines of A and of B.
class Box {
 public:
  Box(const Plan& plan, int operand)
      : product_(plan.core),
        operand_(operand),
        down_(operand == B ? product_.n : product_.m),
        across_(operand == C ? product_.n : product_.k),
        rows_(operand == B ? plan.tile_n : plan.tile_m),
        columns_(operand == C ? plan.tile_n : kDepth / parts_of(product_.dtype)) {}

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

double time_of(double cycles, double bytes, const Target& target) {
  return kernel_cost(cycles, bytes, target) - target.profile().dmma.head_start_us;
}

// The route has to win by more than the estimates' usual error, which is larger where a k-tile is half empty. The
// smallest products are left to the compact route, whose two gradients share a launch.
double with_margin(double time, const Product& p, const Margins& margins) {
  const bool unsure = count(p.k) * parts_of(p.dtype) <= kDepth / 2;
  return std::max(time + margins.dmma_us, (unsure ? margins.dmma_short_sum_factor : margins.dmma_factor) * time);
}

// What a tile's reads and writes cost.
struct Accesses {
  double requests = 0, lines = 0, fetched_bytes = 0;  // for each k-tile
  double results = 0, written_lines = 0, ragged_runs = 0;
};

Accesses accesses_of(const Plan& plan) {
  const Product& p = plan.core;
  const Layout layout(plan);
  Accesses accesses;
  for (int operand : {A, B}) {
    const Box box(plan, operand);
    const int64_t bytes = size_of(p.dtype) * (operand == A ? plan.tile_m : plan.tile_n) * kDepth / parts_of(p.dtype);
    const int64_t requests = bytes / (32 * (layout.wide.at(operand) ? kVectorBytes : size_of(p.dtype)));
    accesses.requests += static_cast<double>(requests);
    accesses.lines += box.pieces(kLine);
    accesses.fetched_bytes += kSector * box.pieces(kSector);
  }
  const Box result(plan, C);
  accesses.results = result.elements();
  accesses.written_lines = result.lines_touched(layout.along_columns[C]);
  accesses.ragged_runs = result.ragged_runs();
  return accesses;
}

// The least, from whole vectors in whole cache lines.
Accesses least_accesses(const Plan& plan) {
  const Product& p = plan.core;
  const int64_t terms = kDepth / parts_of(p.dtype);
  const auto bytes = static_cast<double>(size_of(p.dtype) * (plan.tile_m + plan.tile_n) * terms);
  return {bytes / (32 * kVectorBytes)};
}

int64_t tiles_of(const Plan& plan) {
  return count(plan.core.batch) * ceil_div(count(plan.core.m), plan.tile_m) * ceil_div(count(plan.core.n), plan.tile_n);
}

// Cycles are a multiprocessor's.
double estimate(const Plan& plan, const Accesses& accesses, double moved, const Request& request) {
  const Target& target = request.target;
  const auto& costs = target.profile().dmma;
  const Product& p = plan.core;
  const Tile tile = tile_of(plan.shape, plan.tf32);
  const double area = tile.rows * tile.columns;
  const double k_tile = costs.k_tile_cycles + (plan.tf32 ? costs.tf32_area_cycles : costs.fp64_area_cycles) * area +
                        costs.request_cycles * accesses.requests + costs.line_cycles * accesses.lines;
  const auto k_tiles = static_cast<double>(plan.k_tiles_per_split);
  const double busy = k_tiles * k_tile + costs.epilogue_area_cycles * area +
                      costs.written_line_cycles * accesses.results / 32 * accesses.written_lines;
  // A block waits besides, for its k-tiles and for an addend. The other blocks of its wave hide that.
  const bool adds = p.addend != Addend::none && plan.partials == 0;
  const double waiting =
      k_tiles *
          (costs.stage_latency_cycles / (tile.stages - 1) + (plan.tf32 ? 0 : costs.fp64_area_latency_cycles * area)) +
      (tile.stages > 2 ? costs.deep_area_latency_cycles * area : 0) +
      (adds ? costs.addend_latency_cycles * std::ceil(accesses.results / (kThreads * kAddendsInFlight)) : 0);
  const int64_t jobs = tiles_of(plan) * std::max<int64_t>(plan.partials, 1);
  const auto turns = static_cast<double>(ceil_div(jobs, target.processors));
  const auto waves = static_cast<double>(ceil_div(jobs, int64_t{tile.resident} * target.processors));
  const double most_multiply_adds = plan.tf32 ? costs.tf32_terms_per_cycle : costs.fp64_terms_per_cycle;  // in a cycle
  const double cycles = std::max(turns * busy + waves * waiting, turns * k_tiles * area * kDepth / most_multiply_adds);
  const double bytes = moved +
                       static_cast<double>(jobs) * (costs.ragged_run_bytes * accesses.ragged_runs +
                                                    costs.fetched_bytes_factor * k_tiles * accesses.fetched_bytes) +
                       costs.partial_bytes_factor * static_cast<double>(plan.partials * p.outputs() * size_of(p.dtype));
  const double time =
      time_of(cycles, bytes, target) + finishing_cost(plan, target) + (plan.partials != 0 ? costs.split_us : 0);
  return request.forced ? time : with_margin(time, p, target.profile().margins);
}

// The result is staged where the k-tiles were.
int64_t shared_bytes_of(const Plan& plan) {
  const int64_t width = size_of(plan.core.dtype);
  const auto real_bytes = static_cast<int>(width / parts_of(plan.core.dtype));
  const int64_t stages = std::min<int64_t>(tile_of(plan.shape, plan.tf32).stages, plan.k_tiles_per_split);
  return std::max(stages * (k_tile_bytes(plan.tile_m, real_bytes) + k_tile_bytes(plan.tile_n, real_bytes)),
                  width * plan.tile_m * (plan.tile_n + 1));
}

void consider(const Plan& whole, double moved, const Request& request, std::optional<Plan>& best) {
  const Target& target = request.target;
  const int64_t tiles = tiles_of(whole);
  if (tiles > INT32_MAX) return;
  const int64_t k_tiles = ceil_div(count(whole.core.k) * parts_of(whole.core.dtype), kDepth);
  const int64_t room = int64_t{tile_of(whole.shape, whole.tf32).resident} * target.processors;
  int64_t last = 0;
  // A sum is split to fill a wave or half of one, in short splits or in long ones.
  for (const auto& [blocks, least] : {std::pair(room, 4), {room / 2, 4}, {room, 12}}) {
    Plan plan = whole;
    plan.k_tiles_per_split = split_k(plan, k_tiles, blocks / tiles, least);
    if (std::exchange(last, plan.k_tiles_per_split) != plan.k_tiles_per_split &&
        estimate(plan, least_accesses(plan), moved, request) < least_so_far(request, best)) {
      plan.shared_bytes = shared_bytes_of(plan);
      plan.microseconds = estimate(plan, accesses_of(plan), moved, request);
      keep_faster(best, plan);
    }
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
  return has_fast_fp64(target) && std::min({count(p.m), count(p.n), count(p.k)}) >= 3;
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (!target.cuda || target.capability < 90 || is_half(product.dtype) || !is_indexable(product)) return std::nullopt;
  if (!request.forced && !is_suited(product, target)) return std::nullopt;
  // Outside the half types, cuBLAS is at its best only on larger matrices.
  if (blas::is_plain(request, 256, 256)) return std::nullopt;
  const double moved = target.profile().dmma.bytes_factor * bytes_moved(product, {}, target);
  if (time_of(0, moved, target) >= request.to_beat) return std::nullopt;
  std::optional<Plan> best;
  for_each_order(product, [&](const Product& ordered) {
    Plan plan;
    Product& p = plan.core = ordered;
    if (!has_unit_columns(product) || product.bias_stride != 0) p.demote_bias();
    plan.tf32 = target.tf32 && !is_double(p.dtype);
    // No tile is wider than it is tall.
    plan.transposed = count(p.n) > count(p.m);
    if (plan.transposed) p.transpose();
    for (plan.shape = 0; plan.shape < kTileCount; ++plan.shape) {
      const Tile tile = tile_of(plan.shape, plan.tf32);
      plan.tile_m = tile.rows;
      plan.tile_n = tile.columns / parts_of(p.dtype);
      if (plan.tile_n >= kLeastLines) consider(plan, moved, request, best);
    }
  });
  return best;
}

}  // namespace

Layout::Layout(const Plan& plan)
    : down(ceil_div(count(plan.core.m), plan.tile_m)),
      across(ceil_div(count(plan.core.n), plan.tile_n)),
      k_tiles(ceil_div(count(plan.core.k) * parts_of(plan.core.dtype), kDepth)) {
  for (int operand : {A, B, C}) along_columns.at(operand) = Box(plan, operand).is_better_along_columns();
  for (int operand : {A, B}) wide.at(operand) = Box(plan, operand).has_vectors(along_columns.at(operand));
}

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("dmma", Role::challenger);

}  // namespace strided::gemm::dmma
