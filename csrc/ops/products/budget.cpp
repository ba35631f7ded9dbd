#include "ops/products/budget.h"

#include "ops/compat/lowering.h"

namespace torchops {
namespace {

using namespace strided;
using gemm::kScratchDivisor;

constexpr int64_t kBudgetCeiling = int64_t{4} << 30;

// The allocator may hand out up to 1 MiB more than it was asked for, rather than split one of its large blocks.
int64_t less_slack(int64_t bytes) { return bytes - std::min(bytes / 16, int64_t{1} << 20); }

// Chunks with this much scratch are long enough that torch's copies are no reason to take more. Where M, N and K are
// all long, arithmetic is most of the work, and chunks of so few tiles would leave much of each last wave idle.
constexpr int64_t kAmpleBytes = int64_t{48} << 20, kAmpleBytesIfLong = 2 * kAmpleBytes, kLongExtent = 1024;

int64_t ample_bytes(const Multiplication& m, int64_t wanted) {
  const gemm::Product p = describe_product(m.a, m.b, m.c, {});
  const bool is_long = std::min({count(p.m), count(p.n), count(p.k)}) >= kLongExtent;
  return is_long && wanted <= kAmpleBytesIfLong ? kAmpleBytesIfLong : kAmpleBytes;
}

int64_t bytes_held(Multiplications products) {
  const Multiplication& m = products[0];
  return bytes_of(m.a.tensor) + bytes_of(m.b.tensor) + bytes_of(m.c.tensor);
}

// The bytes that torch allocates for one tensor of a product, besides the tensor and its gradient.
struct StockCopies {
  int64_t saved = 0;     // by `reshape`, until the backward is over
  int64_t passing = 0;   // for the length of one BLAS call
  int64_t expanded = 0;  // for the gradient of a broadcast operand

  explicit StockCopies(const Grouped& t) {
    const int64_t bytes = count(t.batch) * count(t.rows) * count(t.columns) * t.tensor.element_size();
    const auto merged = [](const Axes<1>& group) { return Axis<3>{count(group), {first(group).stride[0]}}; };
    if (t.is_copied()) {
      saved = bytes;
    } else if (gemm::as_matrix(merged(t.rows), merged(t.columns), 0).ld == 0) {
      passing = bytes;
    }
    expanded = std::max<int64_t>(bytes - bytes_of(t.tensor), 0);
  }
};

// Of x, y and x y, when both operands need gradients.
std::array<StockCopies, 3> stock_copies_of(const Matrices& x, const Matrices& y, const Matrices& out) {
  const auto grouped = [](const Matrices& t) {
    const auto axis = [&](int64_t dim) {
      return dim < 0 || t.tensor.size(dim) == 1 ? Axes<1>{} : Axes<1>{{t.tensor.size(dim), {t.tensor.stride(dim)}}};
    };
    return Grouped{t.tensor, {}, axis(t.row_dim), axis(t.column_dim), true};
  };
  Grouped left = grouped(x), right = grouped(y), result = grouped(out);
  // einsum folds every axis that an operand lacks, and matmul only a whole batch.
  const int64_t rank = std::max(x.batch_rank(), y.batch_rank());
  const bool folds = x.batch_rank() == x.tensor.dim() || std::min(x.batch_rank(), y.batch_rank()) == 0 || rank == 1;
  for (int64_t back = 1; back <= rank; ++back) {
    std::array<Axis<1>, 3> own;
    attach(own[0], 0, x.tensor, x.batch_rank() - back);
    attach(own[1], 0, y.tensor, y.batch_rank() - back);
    attach(own[2], 0, out.tensor, out.batch_rank() - back);
    const int64_t size = std::max(own[0].size, own[1].size);
    const auto add = [&](Axes<1>& group, int tensor) { group.push_back({size, own.at(tensor).stride}); };
    if (size == 1) continue;
    if (own[2].size == 1) {
      add(left.columns, 0), add(right.rows, 1);
    } else if (folds && own[1].size == 1) {
      add(left.rows, 0), add(result.rows, 2);
    } else if (folds && own[0].size == 1) {
      add(right.columns, 1), add(result.columns, 2);
    } else {
      add(left.batch, 0), add(right.batch, 1), add(result.batch, 2);
    }
  }
  return {StockCopies(left), StockCopies(right), StockCopies(result)};
}

int64_t with_share(int64_t bytes) { return bytes + bytes / kScratchDivisor; }

int64_t earned_by_forward(const Multiplication& m) {
  const auto [x, y, out] = stock_copies_of(m.a, m.b, m.c);
  return with_share(std::max(x.saved + x.passing, x.expanded) + std::max(y.saved + y.passing, y.expanded));
}

// Torch's peak is in its second product, which is one of two.
int64_t earned_by_backward(const Multiplication& for_x, const Multiplication& for_y) {
  const auto [x, y, g] = stock_copies_of(for_y.a.transposed(), for_x.b.transposed(), for_x.a);
  int64_t earned =
      with_share(x.saved + y.saved + g.saved + g.passing + std::min(x.passing, y.passing) + x.expanded + y.expanded);
  // A gradient lies as its operand did. If only that layout needs a copy, what we were given is one, like torch's.
  const auto [dx, dy, same] = stock_copies_of(for_x.c, for_y.c, for_x.a);
  earned += ((x.saved == 0 ? dx.saved : 0) + (y.saved == 0 ? dy.saved : 0)) / kScratchDivisor;
  return earned;
}

}  // namespace

int64_t usual_budget(Multiplications products) {
  return std::clamp(bytes_held(products) / kScratchDivisor, gemm::kScratchFloorBytes, kBudgetCeiling);
}

int64_t full_budget(Multiplications products, int64_t wanted) {
  const int64_t earned =
      products.size() == 1 ? earned_by_forward(products[0]) : earned_by_backward(products[0], products[1]);
  const int64_t allowed = less_slack(bytes_held(products) / kScratchDivisor + earned);
  return std::max(usual_budget(products), std::min(allowed, ample_bytes(products[0], wanted)));
}

int64_t most_scratch(int64_t bytes) { return std::max(bytes / kScratchDivisor, kAmpleBytesIfLong); }

}  // namespace torchops
