#include "ops/products/contract.h"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>

#include "ops/runtime/schedule.h"
#include "ops/support/copy.h"
#include "ops/support/memo.h"
#include "strided/gemm/fused/plan.h"

namespace torchops {
namespace {

using namespace strided;
using namespace strided::gemm;

bool is_conjugated(const Matrices& t) { return t.tensor.is_complex() && t.conj != t.tensor.is_conj(); }

bool is_row_bias(const Scaling& scaling, const Matrices& c) {
  const at::Tensor& bias = scaling.addend;
  return scaling.beta == 1.0 && bias.dim() >= 1 && c.column_dim == c.tensor.dim() - 1 &&
         bias.size(-1) == bias.numel() && bias.numel() == c.tensor.size(-1) && bias.stride(-1) == 1 && !bias.is_neg() &&
         !bias.is_conj() && alignment(bias) == kVectorBytes;
}

bool is_row_for_each_item(const Scaling& scaling, const Matrices& c) {
  const at::Tensor& bias = scaling.addend;
  return scaling.beta == 1.0 && c.column_dim == 2 && c.row_dim == 1 && c.tensor.size(1) > 1 &&
         bias.sizes() == at::IntArrayRef{c.tensor.size(0), 1, c.tensor.size(2)} && bias.stride(0) != 0 &&
         bias.stride(2) == 1 && !bias.is_neg() && !bias.is_conj();
}

// Only the GPU's epilogues read an addend of their own.
bool is_laid_out_as(const at::Tensor& addend, const at::Tensor& c) {
  if (c.is_cpu() || addend.is_neg() || addend.is_conj() || addend.numel() != c.numel()) return false;
  for (int64_t back = 1; back <= addend.dim(); ++back) {
    if (addend.size(-back) > 1 && addend.stride(-back) != c.stride(-back)) return false;
  }
  return alignment(addend) == kVectorBytes && alignment(c) == kVectorBytes;
}

Addend addend_of(const Scaling& scaling, const Matrices& c) {
  if (scaling.beta == 0.0) return Addend::none;
  if (scaling.addend.is_same(c.tensor)) return Addend::result;
  return is_row_bias(scaling, c)                    ? Addend::row
         : is_laid_out_as(scaling.addend, c.tensor) ? Addend::dense
                                                    : Addend::result;
}

using SharedSchedule = std::shared_ptr<const gemm::Schedule>;

const SharedSchedule& schedule_of(const Multiplication& m, const Product& p, Target target, const Sharing& sharing) {
  target.tf32 = target.tf32 && m.may_take_tf32();
  const bool in_place = m.scaling.addend.is_same(m.c.tensor);
  thread_local Memo<SharedSchedule> schedules;
  schedules.at(target).with({int64_t(p.dtype), p.alignment[A], p.alignment[B], p.alignment[C], p.conj[A], p.conj[B],
                             int64_t(p.addend), p.bias_stride, p.wide_result, p.scratch_limit, sharing.operand,
                             sharing.first, in_place});
  for (const Axes<3>* group : {&p.batch, &p.m, &p.n, &p.k}) schedules.with(*group);
  if (sharing.done) {
    schedules.with(sharing.done->axes);
    for (const auto& margin : sharing.done->margins) schedules.with(margin.axes);
  }
  return schedules.get(
      [&] { return std::make_shared<const gemm::Schedule>(make_schedule(p, target, sharing, in_place)); });
}

const ProductBackend& backend_for(const at::Tensor& t) {
  if constexpr (kHasCuda) {
    if (t.is_cuda()) return cuda_products();
  }
  return cpu_products();
}

// `shared` brings the packed A of the product before, and takes away this one's.
void execute(const gemm::Schedule& schedule, const Multiplication& m, at::Tensor& shared) {
  const Plan& plan = *schedule.plan;
  const ProductBackend::Tensors operands{m.a.tensor, m.b.tensor, m.c.tensor};
  const Scaling& scaling = m.scaling;
  const at::Tensor& result = operands[C];
  const ProductBackend& backend = backend_for(result);
  const Scaling epilogue{
      operands[A].is_neg() != operands[B].is_neg() ? -scaling.alpha : scaling.alpha,
      plan.core.adds_a_matrix() ? scaling.beta : 0,
      plan.core.addend == Addend::row || plan.core.addend == Addend::dense ? scaling.addend : at::Tensor()};

  const auto is_reuse = [](const gemm::Step& step) { return step.action == Action::reuse; };
  at::Tensor earlier = std::exchange(shared, at::Tensor());
  if (std::none_of(schedule.steps.begin(), schedule.steps.end(), is_reuse)) earlier.reset();
  ProductBackend::Tensors core = operands;
  if (plan.packed[C]) {
    const auto type = plan.partials != 0 && is_half(plan.core.dtype) ? at::kFloat : result.scalar_type();
    core[C] = at::empty({std::max<int64_t>(plan.partials, 1) * plan.packed[C]->elements}, result.options().dtype(type));
  }
  for (const auto& [action, i] : schedule.steps) {
    const std::optional<Packing>& packing = plan.packed[i];
    switch (action) {
      case Action::pack:
        if (i != C) core[i] = at::empty({packing->elements}, operands[i].options());
        copy_stored(packing->axes, 0, operands[i], core[i], i != C && is_conjugated(i == A ? m.a : m.b));
        for (const auto& margin : packing->margins) raw_view(core[i], margin.axes, 0, margin.offset).zero_();
        if (i == A) shared = core[i];
        break;
      case Action::reuse:
        core[i] = earlier;
        break;
      case Action::copy_addend:
        copy_values(scaling.addend, result);
        break;
      case Action::multiply: {
        if (plan.transposed) std::swap(core[A], core[B]);
        backend.multiply(plan, core, plan.partials == 0 ? epilogue : Scaling{});
        break;
      }
      case Action::finish:
        backend.add_partials(plan, core[C], result, epilogue);
        break;
      case Action::unpack:
        copy_stored(packing->axes, 1, core[C], result);
    }
  }
}

void fill_without_terms(const Multiplication& m) {
  at::Tensor result = m.c.tensor;
  const auto describe = [&] { return torchops::Schedule{{m.c.name, {"fill", "there is nothing to sum"}}}; };
  issue(result, describe, [&](Stream /*stream*/) {
    if (m.scaling.beta == 0.0) return void(result.zero_());
    at::mul_out(result, m.scaling.addend.expand(result.sizes()),
                at::native::wrapped_scalar_tensor(to_scalar(m.scaling.beta)));
  });
}

}  // namespace

Product describe_product(const Matrices& a, const Matrices& b, const Matrices& c, const Scaling& scaling) {
  Product p;
  p.dtype = *engine_type(a.tensor.scalar_type());
  p.wide_result = c.tensor.scalar_type() != a.tensor.scalar_type();
  p.m = p.n = p.k = {Axis<3>{}};
  attach(p.m[0], A, a.tensor, a.row_dim);
  attach(p.m[0], C, c.tensor, c.row_dim);
  attach(p.n[0], B, b.tensor, b.column_dim);
  attach(p.n[0], C, c.tensor, c.column_dim);
  attach(p.k[0], A, a.tensor, a.column_dim);
  attach(p.k[0], B, b.tensor, b.row_dim);
  const Matrices* operands[] = {&a, &b, &c};
  for (int64_t back = 1; back <= std::max({a.batch_rank(), b.batch_rank(), c.batch_rank()}); ++back) {
    Axis<3> axis;
    for (int i : {A, B, C}) attach(axis, i, operands[i]->tensor, operands[i]->batch_rank() - back);
    if (axis.size != 1) p.add_outer(axis);
  }
  for (int i : {A, B, C}) p.alignment[i] = alignment(operands[i]->tensor);
  for (int i : {A, B}) p.conj[i] = is_conjugated(*operands[i]);
  p.addend = addend_of(scaling, c);
  if (p.addend == Addend::result && p.batch.size() == 1 && is_row_for_each_item(scaling, c)) {
    p.addend = Addend::row;
    p.bias_stride = scaling.addend.stride(0);
  }
  if (p.n.size() != 1) p.demote_bias();
  return p;
}

// cuBLAS does not for a vector, nor for a batch of small matrices, which a fold may make into one large one.
bool Multiplication::may_take_tf32() const {
  if (exact || (a.tensor.scalar_type() != at::kFloat && a.tensor.scalar_type() != at::kComplexFloat)) return false;
  const auto in_a_batch = [](int64_t m, int64_t n, int64_t k) { return std::min(m, n) >= 64 && k > 16; };
  // Torch's einsum merges each group of axes into one.
  if (a.batch_rank() == a.tensor.dim()) {
    const Product p = describe_product(a, b, c, {});
    return p.batch.empty() ? std::min({count(p.m), count(p.n), count(p.k)}) > 1
                           : in_a_batch(count(p.m), count(p.n), count(p.k));
  }
  const auto size = [](const Matrices& t, int64_t dim) { return dim == Matrices::kAbsent ? 1 : t.tensor.size(dim); };
  const int64_t m = size(a, a.row_dim);
  const int64_t n = size(b, b.column_dim);
  const int64_t k = size(b, b.row_dim);
  const int64_t items = std::max(a.tensor.numel() / std::max<int64_t>(m * k, 1), int64_t{1});
  if (b.batch_rank() == 0) return std::min({m * items, n, k}) > 1;
  if (c.batch_rank() == 0) return std::min({m, n, k * items}) > 1;
  return in_a_batch(m, n, k);
}

gemm::Route::Chosen plan_of(const Multiplication& product, const Target& target) {
  return schedule_of(product, describe_product(product.a, product.b, product.c, product.scaling), target, {})->plan;
}

PlannedProducts::PlannedProducts(Multiplications products, const Target& target, int64_t scratch_limit)
    : products_(products) {
  Sharing sharing;
  for (size_t i = 0; i < products.size(); ++i) {
    const Multiplication& m = products[i];
    if (m.c.tensor.numel() == 0 || m.scaling.alpha == 0.0) continue;
    Product product = describe_product(m.a, m.b, m.c, m.scaling);
    if (count(product.k) == 0) continue;
    product.scratch_limit = scratch_limit;
    sharing.operand = products.size() == 1 ? -1 : i == 0 ? A : B;
    schedules_.at(i) = schedule_of(m, product, target, sharing);
    const Plan& plan = *schedules_.at(i)->plan;
    microseconds += plan.microseconds;
    scratch_bytes = std::max(scratch_bytes, plan.scratch_bytes());
    if (sharing.operand == A) sharing = {B, plan.packed[A], false};
  }
}

void PlannedProducts::run() const {
  at::Tensor shared;
  for (size_t i = 0; i < products_.size(); ++i) {
    const Multiplication& m = products_[i];
    if (!needs_plan(m.c.tensor)) continue;
    if (!schedules_.at(i)) {
      fill_without_terms(m);
      continue;
    }
    // The guard reaches the BLAS handle.
    std::optional<at::NoTF32Guard> full_precision;
    if (!m.may_take_tf32()) full_precision.emplace();
    const gemm::Schedule& chosen = *schedules_.at(i);
    const auto describe = [&] {
      return torchops::Schedule{
          {m.c.name, summarize(chosen, {m.a.name, m.b.name, m.c.name}), chosen.plan->microseconds}};
    };
    issue(m.c.tensor, describe, [&](Stream /*stream*/) { execute(chosen, m, shared); });
  }
}

std::vector<Multiplication> separately(const Backward& t, std::complex<double> alpha) {
  using namespace fused;
  const Scaling scaling{alpha, 0, {}};
  std::vector<Multiplication> products;
  products.reserve(2);
  if (t[DX].tensor.defined()) products.push_back({t[G], t[Y].adjoint(), t[DX], scaling});
  if (t[DY].tensor.defined()) products.push_back({t[X].adjoint(), t[G], t[DY], scaling});
  return products;
}

}  // namespace torchops
