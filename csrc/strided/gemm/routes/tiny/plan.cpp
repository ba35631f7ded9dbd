// Plans for the tiny route: how much a block stages, and a thread's tile.
#include "strided/gemm/routes/tiny/plan.h"

#include <numeric>

#include "strided/gemm/cost.h"
#include "strided/gemm/routes/blas/plan.h"
#include "strided/gemm/search.h"

namespace strided::gemm::tiny {
namespace {

const TinyTypeCosts& costs_for(Dtype dtype, const TinyCosts& costs) {
  if (is_half(dtype)) return costs.half;
  if (dtype == Dtype::f32) return costs.f32;
  if (dtype == Dtype::f64) return costs.f64;
  return dtype == Dtype::c64 ? costs.c64 : costs.c128;
}

// A multiprocessor's cycles to stage an element of an operand.
double staging_cycles(const Axes<3>& together, const Axis<3>& rows, const Axis<3>& columns, int operand, Dtype dtype,
                      const TinyCosts& costs) {
  if (is_span(together, rows, columns, operand)) return costs.stage_contiguous_cycles;
  const Axes<1> matrix = collapse(project(Axes<3>{rows, columns}, operand), 0);
  const bool a_line_each = !matrix.empty() && matrix[0].stride[0] * size_of(dtype) >= 128;
  if (a_line_each) return operand == C ? costs.store_scattered_cycles : costs.stage_scattered_cycles;
  return is_half(dtype) ? costs.stage_half_cycles : costs.stage_wide_cycles;
}

// Cycles are a multiprocessor's.
double estimate(const Plan& plan, const Target& target) {
  const Product& p = plan.core;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  const Axes<3> together = plan.items > 1 ? p.batch : Axes<3>{};
  const int64_t per_item = ceil_div(plan.rows, plan.thread_tile) * ceil_div(n, plan.thread_tile);
  const auto& costs = target.profile().tiny;
  double staging = 0;
  int64_t conflicts = 0;
  for (int operand : {A, B, C}) {
    const Axis<3> rows = operand == B ? first(p.k) : Axis<3>{plan.rows, first(p.m).stride};
    const Axis<3> columns = first(operand == A ? p.k : p.n);
    const double each = staging_cycles(together, rows, columns, operand, p.dtype, costs);
    staging += static_cast<double>(plan.items * rows.size * columns.size) * each;
    // A warp that spans several matrices finds the same element of each in few banks, if their size is even.
    const int64_t lines = (columns.stride[operand] <= rows.stride[operand] ? rows : columns).size;
    const int64_t ways = std::gcd(lines, 128 / size_of(accumulator(p.dtype)));
    if (operand != C) conflicts += std::min({ways, int64_t{plan.items}, ceil_div(32, per_item)}) - 1;
  }
  const auto& typed = costs_for(p.dtype, costs);
  const int64_t thread_tiles = plan.items * per_item;
  const double per_warp =
      (static_cast<double>(k) + costs.extra_terms) *
          (plan.thread_tile > 1 ? typed.tile_term_cycles : typed.element_term_cycles) +
      costs.bank_conflict_cycles * static_cast<double>(k * conflicts * plan.thread_tile) * words_of(p.dtype);
  const auto blocks = static_cast<double>(ceil_div(count(p.batch), plan.items) * ceil_div(count(p.m), plan.rows));
  const double block = costs.block_cycles + staging + static_cast<double>(ceil_div(thread_tiles, 32)) * per_warp;
  const double alone =
      costs.latency_factor * (staging + static_cast<double>(4 * ceil_div(thread_tiles, 128)) * per_warp);
  const double cycles = (p.dtype == Dtype::f64 ? costs.f64_factor : 1) * (alone + block * blocks / target.processors);
  return typed.start_us + kernel_cost(cycles, costs.bytes_factor * bytes_moved(p, together, target), target) +
         fp64_cost(p, target, plan.thread_tile) + finishing_cost(plan, target);
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (product.k.size() > 1 || (target.cuda && blas::is_plain(request))) return std::nullopt;
  // This is the folded product, because a broadcast axis gives BLAS reuse that this kernel does not have.
  if (!request.forced && intensity(count(product.m), count(product.n), count(product.k)) > (target.cuda ? 16 : 6))
    return std::nullopt;

  Plan plan = with_single_matrix<Plan>(product);
  const Product& p = plan.core;
  const int64_t m = count(p.m);
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  // On the CPU this route is plain loops, which beat a BLAS call only while the call's overhead dominates.
  if (!target.cuda) {
    plan.microseconds = 0;
    return (m * n * k <= 256 || p.outputs() * k <= 1024) && !is_half(p.dtype) ? std::optional(plan) : std::nullopt;
  }
  if (k > 64 || n > 1024 || p.batch.size() > kMaxRank) return std::nullopt;

  const int64_t budget = tiny_elements(p.dtype);
  const auto footprint = [&](int64_t rows) { return padded_area(rows, k) + padded_area(k, n) + padded_area(rows, n); };
  // A small problem is spread thinly over the whole GPU, because its time is that of one block.
  const int64_t wanted_blocks = int64_t{2} * target.processors;
  const int64_t fair_rows =
      std::max(round_up(ceil_div(m * count(p.batch), wanted_blocks), 8), round_up(ceil_div(512, n + k), 8));
  if (m <= std::min(budget, fair_rows) && footprint(m) <= budget) {
    plan.rows = static_cast<int>(m);
    plan.items = static_cast<int>(std::min(budget / footprint(m), ceil_div(count(p.batch), wanted_blocks)));
    if (plan.items > 8) plan.items -= plan.items % 8;  // keeps each block's first element aligned
  } else {
    const int64_t rows = std::min(fair_rows, (budget - padded_area(k, n)) / ((k | 1) + (n | 1)) - 1);
    if (rows < 4) return std::nullopt;
    plan.rows = static_cast<int>(rows - rows % (rows >= 8 ? 8 : 4));
  }
  std::optional<Plan> best;
  for (const int tile : {1, largest_thread_tile(size_of(p.dtype))}) {
    if (tile > 1 && n == 1) break;
    plan.thread_tile = tile;
    plan.microseconds = estimate(plan, target);
    keep_faster(best, plan);
  }
  return best;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("tiny", Role::challenger);

}  // namespace strided::gemm::tiny
