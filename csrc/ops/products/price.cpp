#include "ops/products/price.h"

#include <ATen/EmptyTensor.h>

#include "strided/gemm/cost.h"
#include "strided/gemm/fused/plan.h"
#include "strided/gemm/routes/blas/direct.h"

namespace torchops {
namespace {

using namespace strided;
using namespace strided::gemm;

// Torch's strided copies and sums reach about half of the memory's bandwidth.
constexpr double kEagerSlowdown = 2;

Axes<1> axis_of(const Matrices& t, int64_t dim) {
  if (dim == Matrices::kAbsent || t.tensor.size(dim) == 1) return {};
  return {{t.tensor.size(dim), {t.tensor.stride(dim)}}};
}

bool is_row(const Tensor& addend, int64_t columns) { return addend.dim() == 1 && addend.size(0) == columns; }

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
struct Stack {
  int64_t items, rows, columns;
  int64_t item_stride, row_stride, column_stride;
  int alignment = kVectorBytes;

  static Stack dense(int64_t items, int64_t rows, int64_t columns) {
    return {items, rows, columns, rows * columns, columns, 1};
  }
  Stack transposed() const { return {items, columns, rows, item_stride, column_stride, row_stride, alignment}; }
  int64_t elements() const { return items * rows * columns; }

  // Torch stores a single matrix's gradient by columns if the matrix is.
  Stack gradient() const {
    return items == 1 && row_stride < column_stride ? dense(1, columns, rows).transposed()
                                                    : dense(items, rows, columns);
  }
};

class Tally {
 public:
  Tally(Dtype dtype, Peer peer, const Target& target) : dtype_(dtype), peer_(peer), target_(target) {}

  // The operand where it lies, if `reshape` gives a view that BLAS can address, and otherwise a copy.
  Stack present(const Tensor& t, const Axes<1>& batch, const Axes<1>& rows, const Axes<1>& columns,
                bool wants_gradient) {
    const Axes<1> merged = project(rows, 0);
    const Stack own{count(batch),
                    count(rows),
                    count(columns),
                    first(batch).stride[0],
                    first(merged).stride[0],
                    first(columns).stride[0],
                    alignment(t)};
    const bool expanded = own.elements() > t.numel();
    const bool repeats = std::any_of(batch.begin(), batch.end(), [](const Axis<1>& a) { return a.stride[0] == 0; });
    price.expands |= repeats;
    if (expanded && wants_gradient) stream(own.elements());
    const bool addressable = as_matrix({own.rows, {own.row_stride}}, {own.columns, {own.column_stride}}, 0).ld != 0;
    if (batch.size() <= 1 && merged.size() <= 1 && columns.size() <= 1 && addressable) return own;
    repeats ? stream(own.elements()) : copy(own.elements());
    return Stack::dense(own.items, own.rows, own.columns);
  }

  void copy(int64_t elements) {
    if (peer_ == Peer::eager) stream(2 * elements);
  }

  void pass(int64_t elements) {
    price.microseconds += stream_cost(static_cast<double>(elements * size_of(dtype_)), target_);
  }

  void multiply(const Stack& a, const Stack& b, const Stack& c) {
    const blas::DirectCall call = blas::assess_direct_call({dtype_,
                                                            {{c.items, {a.item_stride, b.item_stride, c.item_stride}}},
                                                            {{c.rows, {a.row_stride, 0, c.row_stride}}},
                                                            {{c.columns, {0, b.column_stride, c.column_stride}}},
                                                            {{a.columns, {a.column_stride, b.row_stride, 0}}},
                                                            {a.alignment, b.alignment, c.alignment}},
                                                           target_);
    price.microseconds += call.microseconds;
    price.batched |= c.items > 1;
    price.large &= call.large;
    price.aligned &= call.aligned;
    price.faulty |= call.faulty;
  }

  StockPrice price;

 private:
  void stream(int64_t elements) {
    const auto bytes = static_cast<double>(elements * size_of(dtype_));
    price.microseconds += stream_cost(bytes * (peer_ == Peer::eager ? kEagerSlowdown : 1), target_);
    price.copies = true;
  }

  Dtype dtype_;
  Peer peer_;
  const Target& target_;
};

}  // namespace

Lowering stock_lowering(const Matrices& left, const Matrices& right) {
  if (left.batch_rank() == 0 && right.batch_rank() == 0) return Lowering::matrices;
  if (left.batch_rank() > 0 && right.batch_rank() > 0) return Lowering::batched;
  const bool on_left = left.batch_rank() > 0;
  const Matrices stack = on_left ? left : right.transposed();
  const Tensor& shared = (on_left ? right : left).tensor;
  // It will copy the batch to spare a gradient's expansion. Otherwise it folds only what is one matrix already.
  const Axes<1> rows = join(axis_of(stack, stack.row_dim), batch_of(stack, stack));
  const bool folds = shared.requires_grad() || ((on_left || shared.dim() == 1) && project(rows, 0).size() <= 1);
  return !folds ? Lowering::batched : on_left ? Lowering::folds_left : Lowering::folds_right;
}

StockPrice price_stock(const Job& job, Peer peer, const Target& target) {
  const Lowering lowering = stock_lowering(job.left, job.right);
  const bool turned = lowering == Lowering::folds_right;
  const Matrices left = turned ? job.right.transposed() : job.left;
  const Matrices right = turned ? job.left.transposed() : job.right;
  const bool wants_dx = turned ? job.wants_dy : job.wants_dx;
  const bool wants_dy = turned ? job.wants_dx : job.wants_dy;
  const bool batched = lowering == Lowering::batched;
  const Axes<1> rows = axis_of(left, left.row_dim);
  Tally tally(*engine_type(left.tensor.scalar_type()), peer, target);
  const Stack x =
      tally.present(left.tensor, batched ? batch_of(left, right) : Axes<1>{},
                    batched ? rows : join(rows, batch_of(left, left)), axis_of(left, left.column_dim), wants_dx);
  const Stack y = tally.present(right.tensor, batched ? batch_of(right, left) : Axes<1>{},
                                axis_of(right, right.row_dim), axis_of(right, right.column_dim), wants_dy);
  const Stack out = Stack::dense(x.items, x.rows, y.columns);
  tally.multiply(x, y, out);
  tally.price.has_vector = std::min(out.rows, out.columns) == 1;
  if (wants_dx) tally.multiply(out, y.transposed(), x.gradient());
  if (wants_dy) tally.multiply(x.transposed(), out, y.gradient());
  if (turned && y.columns > 1) tally.copy(out.elements() * (wants_dx || wants_dy ? 2 : 1));
  if (job.addend.defined() && peer == Peer::eager) {
    // cuBLASLt adds a row to one matrix in its epilogue. Any other addend is a pass over the result.
    if (batched || !is_row(job.addend, out.columns)) tally.pass(2 * out.elements());
    if (job.wants_addend && is_row(job.addend, out.columns)) tally.pass(out.elements());
  }
  return tally.price;
}

void add_stock_price(StockPrice& price, const Grouped& x, const Grouped& y, Peer peer, const Target& target) {
  Tally tally(*engine_type(x.tensor.scalar_type()), peer, target);
  tally.price = price;
  const auto present = [&](const Grouped& t) {
    return tally.present(t.tensor, project(t.batch, 0), t.rows, project(t.columns, 0), t.wants_gradient);
  };
  const Stack left = present(x);
  const Stack right = present(y);
  const Stack out = Stack::dense(left.items, left.rows, right.columns);
  tally.multiply(left, right, out);
  if (x.wants_gradient) tally.multiply(out, right.transposed(), Stack::dense(left.items, left.rows, left.columns));
  if (y.wants_gradient) tally.multiply(left.transposed(), out, Stack::dense(right.items, right.rows, right.columns));
  price = tally.price;
  price.has_vector |= std::min(out.rows, out.columns) == 1;
}

double price_ours(const Job& job, const Form& form, const Target& target) {
  using namespace strided::gemm::fused;
  const Tensor& x = job.left.tensor;
  const Tensor& y = job.right.tensor;
  const auto gradient_of = [](const Tensor& t) -> Tensor {
    return at::detail::empty_strided_meta(t.sizes(), c10::asIntArrayRefUnchecked(dense_strides(t)), t.scalar_type());
  };
  const SizeVector sizes = product_sizes(form, x.sym_sizes(), y.sym_sizes());
  const Tensor out = at::detail::empty_meta(c10::asIntArrayRefUnchecked(sizes), x.scalar_type());
  const Tensor dx = gradient_of(x);
  const Tensor dy = gradient_of(y);
  const Backward t = backward_of(out, x, y, dx, dy, form.transpose_x, form.transpose_y);
  const auto price = [&](const Matrices& a, const Matrices& b, const Matrices& c, const Scaling& scaling = {}) {
    const Multiplication product{a, b, c, scaling};
    return plan_of(product, target)->microseconds + price_chunks(product, target);
  };
  const double forward = price(t[X], t[Y], t[G], {1, job.addend.defined() ? to_complex(form.beta) : 0, job.addend});
  const bool has_bias = job.wants_addend && y.dim() == 2 && is_row(job.addend, out.size(-1));
  if (job.wants_dx && job.wants_dy) return forward + price_gradients(t, has_bias, target);
  return forward + (has_bias ? stream_cost(static_cast<double>(out.nbytes()), target) : 0) +
         (job.wants_dx ? price(t[G], t[Y].adjoint(), t[DX]) : 0) +
         (job.wants_dy ? price(t[X].adjoint(), t[G], t[DY]) : 0);
}

}  // namespace torchops
