// Plans for the two routes that take what is too small for a BLAS tile: tiny and dots.
#include "strided/gemm/plan.h"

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

// Multiply-adds per element moved.
double intensity(const Product& p) {
  const auto m = static_cast<double>(count(p.m));
  const auto n = static_cast<double>(count(p.n));
  const auto k = static_cast<double>(count(p.k));
  return m * n * k / (m * k + k * n + m * n);
}

}  // namespace

std::optional<Plan> plan_tiny(Product product, const Target& target) {
  if (product.k.size() > 1) return std::nullopt;
  // Past this the kernel waits for shared memory rather than for global memory. It is judged on the folded
  // product, because a broadcast axis gives BLAS reuse that this kernel does not have.
  const bool wide = size_of(product.dtype) >= 8;
  const double limit = is_half(product.dtype) ? 5.5 : wide ? 6 : 7.5;
  if (target.routes != Routes::kernels && intensity(product) > limit) return std::nullopt;

  Plan plan = single_matrix(Route::tiny, std::move(product));
  const Product& p = plan.core;
  const int64_t m = count(p.m);
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  // On the CPU this route is plain loops, which beat a BLAS call only while the call's overhead dominates.
  if (!target.cuda)
    return (m * n * k <= 256 || p.outputs() * k <= 1024) && !is_half(p.dtype) ? std::optional(plan) : std::nullopt;
  if (k > 64 || n > 1024 || p.batch.size() > kMaxRank) return std::nullopt;

  // Eight blocks of this size share a multiprocessor, so some load while others compute.
  constexpr int64_t kSharedBytes = int64_t{26} * 1024;
  const int64_t budget = kSharedBytes / size_of(accumulator(p.dtype));
  // Either axis may be the padded one, depending on the operand's order.
  const auto padded = [](int64_t a, int64_t b) { return std::max((a | 1) * b, a * (b | 1)); };
  const auto footprint = [&](int64_t rows) { return padded(rows, k) + padded(k, n) + padded(rows, n); };
  // A small problem is spread thinly over the whole GPU, because its time is that of one block.
  const int64_t wanted_blocks = int64_t{2} * target.processors;
  const int64_t fair_rows =
      std::max(round_up(ceil_div(m * count(p.batch), wanted_blocks), 8), round_up(ceil_div(512, n + k), 8));
  if (m <= std::min(budget, fair_rows) && footprint(m) <= budget) {
    plan.rows = static_cast<int>(m);
    plan.items = static_cast<int>(std::min(budget / footprint(m), ceil_div(count(p.batch), wanted_blocks)));
    if (plan.items > 8) plan.items -= plan.items % 8;  // keeps each block's first element aligned
  } else {
    const int64_t rows = std::min(fair_rows, (budget - padded(k, n)) / ((k | 1) + (n | 1)) - 1);
    if (rows < 4) return std::nullopt;
    plan.rows = static_cast<int>(rows - rows % (rows >= 8 ? 8 : 4));
  }
  const int64_t squares = plan.items * ceil_div(plan.rows, 4) * ceil_div(n, 4);
  plan.tile = n > 1 && squares >= (n > 4 ? 16 : 48) ? 4 : 1;
  return plan;
}

std::optional<Plan> plan_dots(Product product, const Target& target) {
  // Each 4x4 square of the result reads its operands anew, so only a few squares stay at memory speed.
  // cuBLAS catches up sooner in the types that it has tensor-core kernels for, if the sum is one axis.
  const bool tensor_cores = is_half(product.dtype) || product.dtype == Dtype::f64;
  const int64_t limit = target.routes == Routes::kernels ? 32 : tensor_cores && product.k.size() <= 1 ? 4 : 8;
  if (!target.cuda || count(product.m) > limit || count(product.n) > limit) return std::nullopt;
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
  return plan;
}

}  // namespace strided::gemm
