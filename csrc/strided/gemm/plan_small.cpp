// Plans for the two routes that take what is too small for a BLAS tile: tiny and dots.
#include <numeric>

#include "strided/gemm/cost.h"
#include "strided/gemm/search.h"

namespace strided::gemm {
namespace {

// Keeps the M and N axes that lie innermost in the result as the matrix, with the longer as M. The others join
// the batch.
Plan single_matrix(Route route, Product product) {
  Plan plan;
  plan.route = route;
  for (Axes<3>* group : {&product.m, &product.n}) {
    product.batch = join(product.batch, rest(*group));
    group->resize(std::min<size_t>(group->size(), 1));
  }
  product.batch = collapse(std::move(product.batch), C);
  plan.transposed = count(product.n) > count(product.m);
  if (plan.transposed) product.transpose();
  plan.core = std::move(product);
  return plan;
}

// The microseconds that the tiny kernel adds to the usual start, and a warp's cycles for one term of a single element
// and of a square. Half and complex types have longer code.
struct TinyKind {
  double start, single, square;
};

TinyKind tiny_kind(Dtype dtype) {
  if (is_half(dtype)) return {1.8, 2.3, 12};
  if (dtype == Dtype::f32) return {-0.1, 2.4, 9.9};
  if (dtype == Dtype::f64) return {-0.1, 3.3, 17};
  return dtype == Dtype::c64 ? TinyKind{1.6, 2.6, 60} : TinyKind{1.1, 5.9, 13};
}

// A multiprocessor's cycles to stage an element of an operand.
double staging_cycles(const Axes<3>& together, const Axis<3>& rows, const Axis<3>& columns, int operand, Dtype dtype) {
  if (is_span(together, rows, columns, operand)) return 0.12;
  const Axes<1> matrix = collapse(project(Axes<3>{rows, columns}, operand), 0);
  const bool a_line_each = !matrix.empty() && matrix[0].stride[0] * size_of(dtype) >= 128;
  return a_line_each ? 1.5 : is_half(dtype) ? 0.86 : 0.56;
}

// Cycles are a multiprocessor's.
double estimate_tiny(const Plan& plan, const Target& target) {
  const Product& p = plan.core;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  const Axes<3> together = plan.items > 1 ? p.batch : Axes<3>{};
  const int64_t per_item = ceil_div(plan.rows, plan.tile) * ceil_div(n, plan.tile);
  double staging = 0;
  int64_t conflicts = 0;
  for (int operand : {A, B, C}) {
    const Axis<3> rows = operand == B ? first(p.k) : Axis<3>{plan.rows, first(p.m).stride};
    const Axis<3> columns = first(operand == A ? p.k : p.n);
    const double each = staging_cycles(together, rows, columns, operand, p.dtype);
    staging += static_cast<double>(plan.items * rows.size * columns.size) * each;
    // A warp that spans several matrices finds the same element of each in few banks, if their size is even.
    const int64_t lines = (columns.stride[operand] <= rows.stride[operand] ? rows : columns).size;
    const int64_t ways = std::gcd(lines, 128 / size_of(accumulator(p.dtype)));
    if (operand != C) conflicts += std::min({ways, int64_t{plan.items}, ceil_div(32, per_item)}) - 1;
  }
  const TinyKind kind = tiny_kind(p.dtype);
  const int64_t squares = plan.items * per_item;
  const double per_warp = (static_cast<double>(k) + 5.3) * (plan.tile > 1 ? kind.square : kind.single) +
                          0.23 * static_cast<double>(k * conflicts * plan.tile) * words_of(p.dtype);
  const auto blocks = static_cast<double>(ceil_div(count(p.batch), plan.items) * ceil_div(count(p.m), plan.rows));
  const double block = 220 + staging + static_cast<double>(ceil_div(squares, 32)) * per_warp;
  const double alone = 1.7 * (staging + static_cast<double>(4 * ceil_div(squares, 128)) * per_warp);
  const double cycles = (p.dtype == Dtype::f64 ? 1.25 : 1) * (alone + block * blocks / target.processors);
  return kind.start + kernel_cost(cycles, 0.81 * bytes_moved(p, together), target) + finishing_cost(plan, target);
}

double estimate_dots(const Plan& plan, int64_t squares, const Target& target) {
  const Product& p = plan.core;
  const double sums = plan.tile * plan.tile * words_of(p.dtype);
  const auto rows = static_cast<double>(std::min<int64_t>(count(p.m), plan.tile));
  const auto columns = static_cast<double>(std::min<int64_t>(count(p.n), plan.tile));
  const auto load = [&](int operand) { return first(p.k).stride[operand] == 1 && plan.lanes >= 4 ? 0.25 : 0.7; };
  const auto terms = static_cast<double>(ceil_div(std::min(plan.terms, count(p.k)), plan.lanes));
  const auto warps = static_cast<double>(ceil_div(squares * std::max<int64_t>(plan.partials, 1) * plan.lanes, 32));
  const double warp = 100 + terms * (rows * load(A) + columns * load(B) + 1.5 * sums) +
                      0.4 * sums * (1 + log2_of(plan.lanes)) + 24 * rows * columns;
  const double alone = 700 + terms * (sums > 16 ? 1000 : 480) + 42 * sums;
  return kernel_cost(alone + warp * warps / target.processors, 1.5 * bytes_moved(p, p.batch), target) +
         finishing_cost(plan, target);
}

}  // namespace

std::optional<Plan> plan_tiny(Product product, const Target& target) {
  if (product.k.size() > 1) return std::nullopt;
  // This is the folded product, because a broadcast axis gives BLAS reuse that this kernel does not have.
  if (target.routes != Routes::kernels &&
      intensity(count(product.m), count(product.n), count(product.k)) > (target.cuda ? 16 : 6))
    return std::nullopt;

  Plan plan = single_matrix(Route::tiny, std::move(product));
  const Product& p = plan.core;
  const int64_t m = count(p.m);
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  // On the CPU this route is plain loops, which beat a BLAS call only while the call's overhead dominates.
  if (!target.cuda)
    return (m * n * k <= 256 || p.outputs() * k <= 1024) && !is_half(p.dtype) ? std::optional(plan) : std::nullopt;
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
  for (const int tile : {1, tiny_square(size_of(p.dtype))}) {
    if (tile > 1 && n == 1) break;
    plan.tile = tile;
    plan.microseconds = estimate_tiny(plan, target);
    keep_faster(best, plan);
  }
  return best;
}

std::optional<Plan> plan_dots(Product product, const Target& target) {
  // Each 4x4 square of the result reads its operands anew, so only a few squares stay at memory speed.
  const int64_t most = std::min(count(product.m), count(product.n)) == 1 ? 4096 : 32;
  if (!target.cuda || std::max(count(product.m), count(product.n)) > most) return std::nullopt;
  Plan plan = single_matrix(Route::dots, std::move(product));
  const Product& p = plan.core;
  if (p.batch.size() + 2 > kMaxRank || p.k.size() > kMaxRank) return std::nullopt;

  plan.tile = count(p.m) > 1 ? 4 : 1;
  const int64_t k = count(p.k);
  const int64_t squares = count(p.batch) * ceil_div(count(p.m), plan.tile) * ceil_div(count(p.n), plan.tile);
  // Neighbouring threads go along whichever of the sum and the batch is nearer to contiguous.
  const int64_t item_stride = first(p.batch).stride[A];
  const bool along_batch = count(p.batch) >= 32 && item_stride != 0 && item_stride < first(p.k).stride[A];
  const int64_t per_lane = plan.tile == 1 ? int64_t{2} * kVectorBytes / size_of(p.dtype) : 8;
  plan.lanes = along_batch ? 1 : static_cast<int>(std::min<int64_t>(32, next_power_of_two(ceil_div(k, per_lane))));

  // Two whole waves of threads.
  const int64_t wanted = std::max<int64_t>(1, int64_t{1536} * target.processors / (squares * plan.lanes));
  const int64_t grain = int64_t{plan.lanes} * 16;
  plan.terms = round_up(ceil_div(k, wanted), grain);
  if (plan.terms < k) use_partials(plan, ceil_div(k, plan.terms));
  plan.microseconds = estimate_dots(plan, squares, target);
  return plan;
}

}  // namespace strided::gemm
