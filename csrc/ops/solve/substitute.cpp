#include "ops/solve/substitute.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <c10/core/DeviceGuard.h>

#include "ops/products/contract.h"
#include "ops/support/copy.h"
#include "ops/support/planning.h"
#include "strided/linalg/trsm/gradient/routes/outer/plan.h"
#include "strided/linalg/trsm/schedule.h"

#ifdef TORCHOPS_CUDA
#include <c10/cuda/CUDAStream.h>

#include "strided/gemm/split_k.h"
#endif

namespace torchops {
namespace {

using namespace strided;
using namespace strided::trsm;

void execute_vendor(const Systems& t, const System& s) {
  // trsm solves in place, on dense matrices that are stored by columns.
  const at::Tensor m = raw_view(t.m, join({s.across, s.rows}, s.batch), M);
  m._set_conj(s.conj);
  const Axes<5> sides = join(join({s.rows}, s.columns), s.batch);
  const at::Tensor x = raw_view(t.x, sides, X);
  const at::Tensor work = x.is_contiguous() ? x : at::empty(x.sizes(), x.options());
  at::DimVector sizes(m.sizes());
  sizes[sizes.size() - 2] = count(s.columns);
  at::Tensor matrices = work.copy_(raw_view(t.b, sides, B)).view(sizes).mT();
  // An operand with a lazy flag would leave one on the result.
  at::linalg_solve_triangular_out(matrices, m.resolve_conj(), matrices, s.upper, /*left=*/true, s.unit);
  if (!work.is_same(x)) x.copy_(work);
}

void execute(const Plan& plan, const Systems& t) {
  if (t.m.is_cpu()) {
    const at::ScalarType type = t.m.scalar_type();
    // LAPACK multiplies by the diagonal's reciprocals.
    if (plan.route == &vendor::kRoute && !cpu::has_subnormal_diagonal(plan.core, type, buffers_of(t)))
      return execute_vendor(t, plan.core);
    return cpu::substitute_by_loops(plan.core, type, buffers_of(t));
  }
#ifdef TORCHOPS_CUDA
  const at::Tensor scratch =
      plan.scratch_bytes != 0 ? at::empty({plan.scratch_bytes}, t.m.options().dtype(at::kByte)) : at::Tensor();
  Buffers buffers = buffers_of(t);
  buffers.scratch = address(scratch);
  plan.route->run(plan, buffers, c10::cuda::getCurrentCUDAStream());
#endif
}

// The blocked route's steps. On meta tensors they are reported, as parts of the result of this name.
void run_steps(const std::vector<Step>& steps, const Systems& t, const std::string& name) {
  if (!t.x.is_meta() && !t.b.is_same(t.x)) copy_values(t.b, t.x);
  const auto rows = [](const at::Tensor& tensor, Rows range) { return tensor.slice(-2, range.begin, range.end); };
  const std::string update = name + " update";
  for (const Step& step : steps) {
    const Rows across = step.plan ? step.rows : step.solved;
    const at::Tensor block = rows(t.m, step.rows).slice(-1, across.begin, across.end);
    const at::Tensor x = rows(t.x, step.rows);
    if (!step.plan) {
      const at::Tensor solved = rows(t.x, step.solved);
      Matrices left = Matrices::of(block, "a");
      left.conj = t.conj != block.is_conj();
      contract(left, Matrices::of(solved, "x"), Matrices::of(x, update.c_str()), {-1, 1, x});
    } else if (x.is_meta()) {
      report(name + " block", summarize(*step.plan));
    } else {
      execute(*step.plan, {block, x, x, {}, {}, t.upper, t.unit, t.conj});
    }
  }
}

// Has `run` write this many partial gradients, which only a GPU's routes ask for, and adds them.
void in_parts(int64_t parts, Systems t, c10::function_ref<void(const Systems&)> run) {
  if (parts <= 1) return run(t);
#ifdef TORCHOPS_CUDA
  const at::Tensor whole = std::exchange(t.dm, at::empty({parts, t.dm.numel()}, t.dm.options()));
  run(t);
  gemm::add_partials({{whole.numel(), {1, 1}}}, parts, *engine_type(whole.scalar_type()),
                     {address(t.dm), nullptr, address(whole)}, c10::cuda::getCurrentCUDAStream());
#endif
}

// The triangle of dm' = -x y^H as matrix products, leaving out the large blocks that lie outside it.
void multiply_triangle(const at::Tensor& x, const at::Tensor& y, const at::Tensor& gradient, bool lower) {
  const auto product = [](const at::Tensor& left, const at::Tensor& right, const at::Tensor& out) {
    contract(Matrices::of(left, "db"), Matrices::of(right, "out").adjoint(), Matrices::of(out, "da"), {-1, 0, {}});
  };
  // Smaller blocks than this would not fill a GPU.
  const int64_t n = gradient.size(-1);
  if (n < 256 || gradient.numel() < int64_t{4} << 20) return product(x, y, gradient);
  const auto half = [&](const at::Tensor& t, int64_t dim, bool second) {
    const int64_t split = round_up(n / 2, 64);
    return second ? t.slice(dim, split, n) : t.slice(dim, 0, split);
  };
  product(half(x, -2, lower), half(y, -2, !lower), half(half(gradient, -2, lower), -1, !lower));
  for (const bool second : {false, true}) {
    multiply_triangle(half(x, -2, second), half(y, -2, second), half(half(gradient, -2, second), -1, second), lower);
  }
}

void form_gradient(const Systems& t, const Target& target) {
  System s = describe_systems(t);
  s.collapse_axes();
  const gradient::Route::Chosen plan = select(gradient::routes(), s, target);
  if (plan->route != &gradient::product::kRoute) {
    if (t.m.is_meta()) return report("da", {plan->route->name, "only the triangle is computed"});
#ifdef TORCHOPS_CUDA
    plan->route->run(*plan, buffers_of(t), c10::cuda::getCurrentCUDAStream());
#endif
    return;
  }
  merge_repeated_reports([&] { multiply_triangle(t.x, t.y, t.dm.mT(), t.upper); });
  if (t.m.is_meta()) return;
#ifdef TORCHOPS_CUDA
  if (gradient::suits_kernels(s, target))
    return gradient::outer::mask(s, buffers_of(t), c10::cuda::getCurrentCUDAStream());
#endif
  // ATen masks in place only what is contiguous.
  const bool by_rows = t.dm.stride(-1) <= t.dm.stride(-2);
  const at::Tensor stored = by_rows ? t.dm : t.dm.mT();
  t.upper == by_rows ? stored.triu_(t.unit ? 1 : 0) : stored.tril_(t.unit ? -1 : 0);
}

}  // namespace

System describe_systems(const Systems& t) {
  const at::Tensor& full = t.x.defined() ? t.x : t.y;
  // A solution that is not kept is planned as if it were laid out like y.
  const at::Tensor* tensors[] = {&t.m, &t.b, &full, &t.y, &t.dm};
  const auto axis = [&](int64_t back, int64_t size, std::initializer_list<int> operands) {
    Axis<5> result{size, {}};
    for (const int i : operands) {
      const at::Tensor& tensor = *tensors[i];
      if (tensor.defined() && back <= tensor.dim() && tensor.size(-back) != 1) result.stride[i] = tensor.stride(-back);
    }
    return result;
  };
  System s{*engine_type(full.scalar_type()),
           axis(2, t.m.size(-1), {M, B, X, Y, DM}),
           axis(1, t.m.size(-1), {M, DM}),
           {axis(1, full.size(-1), {B, X, Y})},
           {},
           t.upper,
           t.unit,
           t.conj,
           t.dm.defined()};
  for (int64_t back = 3; back <= full.dim(); ++back) {
    const Axis<5> outer = axis(back, full.size(-back), {M, B, X, Y, DM});
    (outer.stride[M] == 0 && outer.stride[DM] == 0 ? s.columns : s.batch).push_back(outer);
  }
  return s;
}

Buffers buffers_of(const Systems& t) {
  return {t.m.const_data_ptr(), t.b.const_data_ptr(), address(t.x), address(t.y), address(t.dm)};
}

void substitute(Systems systems, const char* name, int64_t copied_bytes) {
  const at::Tensor full = systems.x.defined() ? systems.x : systems.y;
  if (!needs_plan(full)) return;
  // Permission to multiply in TF32 is not permission to solve in it.
  const at::NoTF32Guard full_precision;
  Target target = target_for(full);
  // Only BLAS plans can run on the CPU as they were made for a GPU.
  if (full.is_cpu()) target.cuda = false;
  const c10::DeviceGuard guard(full.device());
  Schedule schedule = make_schedule(describe_systems(systems), target);
  const bool needs_scratch = !systems.x.defined() && !schedule.plan->fused;
  if (needs_scratch) {
    systems.x = at::empty_like(full);
    schedule = make_schedule(describe_systems(systems), target);
  }
  const Plan& chosen = *schedule.plan;
  if (full.is_meta()) {
    Summary summary = summarize(chosen);
    summary.copied_bytes = copied_bytes;
    summary.scratch_bytes += copied_bytes + (needs_scratch ? full.numel() * full.element_size() : 0);
    report(name, summary);
    const int64_t partial_bytes =
        chosen.fused ? chosen.partial_gradients * systems.dm.numel() * full.element_size() : 0;
    if (chosen.fused) report("da", {summary.route, "in the same kernel", 0, partial_bytes});
  } else if (schedule.steps.empty()) {
    in_parts(chosen.partial_gradients, systems, [&](const Systems& t) { execute(chosen, t); });
  }
  if (!schedule.steps.empty()) merge_repeated_reports([&] { run_steps(schedule.steps, systems, name); });
  if (systems.dm.defined() && !chosen.fused) form_gradient(systems, target);
}

}  // namespace torchops
