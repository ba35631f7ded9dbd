#include "ops/compat/lowering.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/routes/blas/direct.h"

namespace torchops {
namespace {

using namespace strided;

Axes<1> axis_of(const Matrices& t, int64_t dim) {
  if (dim == Matrices::kAbsent || t.tensor.size(dim) == 1) return {};
  return {{t.tensor.size(dim), {t.tensor.stride(dim)}}};
}

// An operand's strides along the batch axes of the result, innermost first.
Axes<1> batch_of(const Matrices& t, const Matrices& other) {
  Axes<2> both;
  for (int64_t back = 1; back <= std::max(t.batch_rank(), other.batch_rank()); ++back) {
    Axis<2> axis;
    attach(axis, 0, t.tensor, t.batch_rank() - back);
    attach(axis, 1, other.tensor, other.batch_rank() - back);
    if (axis.size != 1) both.push_back(axis);
  }
  return project(both, 0);
}

// A batch of matrices as BLAS is given it.
struct BlasOperand {
  int64_t items, rows, columns;
  int64_t item_stride, row_stride, column_stride;
  int alignment = kVectorBytes;

  static BlasOperand dense(int64_t items, int64_t rows, int64_t columns) {
    return {items, rows, columns, rows * columns, columns, 1};
  }
  BlasOperand transposed() const { return {items, columns, rows, item_stride, column_stride, row_stride, alignment}; }
  int64_t elements() const { return items * rows * columns; }

  // Torch stores a single matrix's gradient by columns if the matrix is.
  BlasOperand gradient() const {
    return items == 1 && row_stride < column_stride ? dense(1, columns, rows).transposed()
                                                    : dense(items, rows, columns);
  }
};

// The copies and calls that make up a price.
class StockCalls {
 public:
  StockCalls(StockPrice& price, const CallSite& site, const Tensor& operand)
      : price_(price), peer_(site.peer), target_(site.target(operand)), dtype_(*engine_type(operand.scalar_type())) {}

  // The operand where it lies, if `reshape` gives a view that BLAS can address, and otherwise a copy.
  BlasOperand present(const Grouped& t) {
    const auto step = [](const Axes<1>& group) { return first(project(group, 0)).stride[0]; };
    const BlasOperand own{count(t.batch), count(t.rows),   count(t.columns),   step(t.batch),
                          step(t.rows),   step(t.columns), alignment(t.tensor)};
    const bool repeats = std::any_of(t.batch.begin(), t.batch.end(), [](const Axis<1>& a) { return a.stride[0] == 0; });
    if (repeats) price_.expanded_bytes += own.elements() * size_of(dtype_);
    if (own.elements() > t.tensor.numel() && t.wants_gradient) move(own.elements(), own.elements());
    const bool addressable =
        gemm::as_matrix({own.rows, {own.row_stride}}, {own.columns, {own.column_stride}}, 0).ld != 0;
    if (!t.is_copied() && addressable) return own;
    repeats ? move(own.elements(), own.elements()) : copy(own.elements());
    return BlasOperand::dense(own.items, own.rows, own.columns);
  }

  void copy(int64_t elements) {
    if (peer_ == Peer::eager) move(2 * elements, elements);
  }

  void pass(int64_t elements) {
    price_.blas += Cost::of_pass(static_cast<double>(elements * size_of(dtype_)), target_);
  }

  void multiply(const BlasOperand& a, const BlasOperand& b, const BlasOperand& c) {
    const gemm::blas::DirectCall call =
        gemm::blas::assess_direct_call({dtype_,
                                        {{c.items, {a.item_stride, b.item_stride, c.item_stride}}},
                                        {{c.rows, {a.row_stride, 0, c.row_stride}}},
                                        {{c.columns, {0, b.column_stride, c.column_stride}}},
                                        {{a.columns, {a.column_stride, b.row_stride, 0}}},
                                        {a.alignment, b.alignment, c.alignment}},
                                       target_);
    price_.blas += Cost::of_launch(call.microseconds);
    price_.batched |= c.items > 1;
    price_.large &= call.large;
    price_.aligned &= call.aligned;
    price_.faulty |= call.faulty;
    ++price_.calls;
  }

  BlasOperand forward(const BlasOperand& x, const BlasOperand& y) {
    const BlasOperand out = BlasOperand::dense(x.items, x.rows, y.columns);
    multiply(x, y, out);
    price_.has_vector |= std::min(out.rows, out.columns) == 1;
    return out;
  }

 private:
  void move(int64_t moved, int64_t allocated) {
    const auto bytes = static_cast<double>(moved * size_of(dtype_));
    price_.copying += Cost::of_pass(
        bytes * (peer_ == Peer::eager && target_.cuda ? target_.profile().torch.eager_copy_slowdown : 1), target_);
    price_.copying.peak_bytes += allocated * size_of(dtype_);
  }

  StockPrice& price_;
  Peer peer_;
  Target target_;
  Dtype dtype_;
};

// The operands of torch's mm or bmm. Where y's batch is folded, they are the transposes in the other order.
std::array<Grouped, 2> blas_operands(const Matrices& x, const Matrices& y, Lowering lowering, const CallSite* site) {
  const Matrices left = lowering == Lowering::folds_right ? y.transposed() : x;
  const Matrices right = lowering == Lowering::folds_right ? x.transposed() : y;
  const auto grouped = [&](const Matrices& t, const Matrices& other) -> Grouped {
    const bool wants = site != nullptr && site->differentiates(t.tensor);
    if (lowering == Lowering::batched)
      return {t.tensor, batch_of(t, other), axis_of(t, t.row_dim), axis_of(t, t.column_dim), wants};
    return {t.tensor, {}, join(axis_of(t, t.row_dim), batch_of(t, t)), axis_of(t, t.column_dim), wants};
  };
  return {grouped(left, right), grouped(right, left)};
}

}  // namespace

bool Grouped::is_copied() const {
  return project(batch, 0).size() > 1 || project(rows, 0).size() > 1 || project(columns, 0).size() > 1;
}

Lowering stock_lowering(const Matrices& left, const Matrices& right) {
  // Torch drops a batch of one from an operand that needs a gradient.
  const auto has_batch = [](const Matrices& t, const Matrices& other) {
    const bool dropped = t.batch_rank() == 1 && other.batch_rank() == 1 && t.tensor.size(0) == 1 &&
                         other.tensor.size(0) != 1 && t.tensor.requires_grad();
    return t.batch_rank() > 0 && !dropped;
  };
  const bool on_left = has_batch(left, right);
  if (on_left == has_batch(right, left)) return on_left ? Lowering::batched : Lowering::matrices;
  const Matrices stack = on_left ? left : right.transposed();
  const Tensor& shared = (on_left ? right : left).tensor;
  // It will copy the batch to spare a gradient's expansion. Otherwise it folds only what is one matrix already.
  const Axes<1> rows = join(axis_of(stack, stack.row_dim), batch_of(stack, stack));
  const bool folds = shared.requires_grad() || ((on_left || shared.dim() == 1) && project(rows, 0).size() <= 1);
  return !folds ? Lowering::batched : on_left ? Lowering::folds_left : Lowering::folds_right;
}

std::array<bool, 2> stock_copies(const Matrices& left, const Matrices& right) {
  const Lowering lowering = stock_lowering(left, right);
  const auto [x, y] = blas_operands(left, right, lowering, nullptr);
  if (lowering == Lowering::folds_right) return {y.is_copied(), x.is_copied()};
  return {x.is_copied(), y.is_copied()};
}

void StockPrice::add_matmul(const CallSite& site, const Matrices& left, const Matrices& right, const Tensor& addend) {
  const Lowering lowering = stock_lowering(left, right);
  const auto [first, second] = blas_operands(left, right, lowering, &site);
  StockCalls stock(*this, site, left.tensor);
  const BlasOperand x = stock.present(first);
  const BlasOperand y = stock.present(second);
  const BlasOperand out = stock.forward(x, y);
  if (first.wants_gradient) stock.multiply(out, y.transposed(), x.gradient());
  if (second.wants_gradient) stock.multiply(x.transposed(), out, y.gradient());
  if (lowering == Lowering::folds_right && y.columns > 1)
    stock.copy(out.elements() * (first.wants_gradient || second.wants_gradient ? 2 : 1));
  if (!addend.defined() || site.peer != Peer::eager) return;
  // cuBLASLt adds a row to one matrix in its epilogue. Any other addend is a pass over the result.
  const bool is_row = addend.dim() == 1 && addend.size(0) == out.columns;
  if (lowering == Lowering::batched || !is_row) stock.pass(2 * out.elements());
  if (site.differentiates(addend) && is_row) stock.pass(out.elements());
}

void StockPrice::add_einsum(const CallSite& site, const Grouped& x, const Grouped& y) {
  StockCalls stock(*this, site, x.tensor);
  const BlasOperand left = stock.present(x);
  const BlasOperand right = stock.present(y);
  const BlasOperand out = stock.forward(left, right);
  const auto dense = [](const BlasOperand& t) { return BlasOperand::dense(t.items, t.rows, t.columns); };
  if (x.wants_gradient) stock.multiply(out, right.transposed(), dense(left));
  if (y.wants_gradient) stock.multiply(left.transposed(), out, dense(right));
}

}  // namespace torchops
