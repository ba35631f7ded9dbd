#include "ops/linalg/substitute.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include "ops/products/contract.h"
#include "ops/support/copy.h"
#include "strided/gemm/split_k.h"
#include "strided/linalg/trsm/gradient/routes/outer/plan.h"
#include "strided/linalg/trsm/schedule.h"

namespace torchops {
namespace {

using namespace strided;
using trsm::M, trsm::B, trsm::X, trsm::Y, trsm::DM, trsm::System, trsm::Rows;
namespace gradient = trsm::gradient;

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

void execute(const trsm::Plan& plan, const Systems& t, Stream stream) {
  if (t.m.is_cpu()) {
    const at::ScalarType type = t.m.scalar_type();
    // LAPACK multiplies by the diagonal's reciprocals.
    if (plan.route == &trsm::vendor::kRoute && !cpu::has_subnormal_diagonal(plan.core, type, buffers_of(t)))
      return execute_vendor(t, plan.core);
    return cpu::substitute_by_loops(plan.core, type, buffers_of(t));
  }
  const at::Tensor scratch =
      plan.scratch_bytes != 0 ? at::empty({plan.scratch_bytes}, t.m.options().dtype(at::kByte)) : at::Tensor();
  trsm::Buffers buffers = buffers_of(t);
  buffers.scratch = address(scratch);
  plan.route->run(plan, buffers, stream);
}

// The blocked route's steps. They are recorded as parts of the result of this name.
void run_steps(const std::vector<trsm::Step>& steps, const Systems& t, const std::string& name) {
  if (!t.b.is_same(t.x)) issue(t.x, [&](Stream /*stream*/) { copy_values(t.b, t.x); });
  const auto rows = [](const at::Tensor& tensor, Rows range) { return tensor.slice(-2, range.begin, range.end); };
  const std::string update = name + " update";
  for (const trsm::Step& step : steps) {
    const Rows across = step.plan ? step.rows : step.solved;
    const at::Tensor block = rows(t.m, step.rows).slice(-1, across.begin, across.end);
    const at::Tensor x = rows(t.x, step.rows);
    if (!step.plan) {
      const at::Tensor solved = rows(t.x, step.solved);
      Matrices left = Matrices::of(block, "a");
      left.conj = t.conj != block.is_conj();
      contract(left, Matrices::of(solved, "x"), Matrices::of(x, update.c_str()), {-1, 1, x});
    } else {
      const Systems part{.m = block, .b = x, .x = x, .upper = t.upper, .unit = t.unit, .conj = t.conj};
      issue(
          x, [&] { return step_on(part, name + " block", summarize(*step.plan)); },
          [&](Stream stream) { execute(*step.plan, part, stream); });
    }
  }
}

// A GPU's route may write several partial gradients, which are then added.
void execute_in_parts(const trsm::Plan& plan, Systems t, Stream stream) {
  const int64_t parts = plan.partial_gradients;
  if (parts <= 1) return execute(plan, t, stream);
  const at::Tensor whole = std::exchange(t.dm, at::empty({parts, t.dm.numel()}, t.dm.options()));
  execute(plan, t, stream);
  if constexpr (kHasCuda) {
    gemm::add_partials({{whole.numel(), {1, 1}}}, parts, *engine_type(whole.scalar_type()),
                       {address(t.dm), nullptr, address(whole)}, stream);
  }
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
    return issue(
        t.m,
        [&] {
          return step_on(t, "da", {plan->route->name, "only the triangle is computed"});
        },
        [&](Stream stream) { plan->route->run(*plan, buffers_of(t), stream); });
  }
  merging_repeats([&] { multiply_triangle(t.x, t.y, t.dm.mT(), t.upper); });
  issue(t.m, [&](Stream stream) {
    if constexpr (kHasCuda) {
      if (gradient::suits_kernels(s, target)) return gradient::outer::mask(s, buffers_of(t), stream);
    }
    // ATen masks in place only what is contiguous.
    const bool by_rows = t.dm.stride(-1) <= t.dm.stride(-2);
    const at::Tensor stored = by_rows ? t.dm : t.dm.mT();
    t.upper == by_rows ? stored.triu_(t.unit ? 1 : 0) : stored.tril_(t.unit ? -1 : 0);
  });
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

Schedule step_on(const Systems& t, const std::string& result, const Summary& summary) {
  const int64_t bytes = bytes_of(t.m) + bytes_of(t.b) + bytes_of(t.x) + bytes_of(t.y) + bytes_of(t.dm);
  return {{result, summary, Cost::of_pass(static_cast<double>(bytes), target_for(t.m)).device}};
}

trsm::Buffers buffers_of(const Systems& t) {
  return {t.m.const_data_ptr(), t.b.const_data_ptr(), address(t.x), address(t.y), address(t.dm)};
}

void solve_triangular_systems(Systems systems, const char* name, int64_t copied_bytes) {
  const at::Tensor full = systems.x.defined() ? systems.x : systems.y;
  if (!needs_plan(full)) return;
  // Permission to multiply in TF32 is not permission to solve in it.
  const at::NoTF32Guard full_precision;
  const Target target = native_target_for(full);
  trsm::Schedule schedule = make_schedule(describe_systems(systems), target);
  const bool needs_scratch = !systems.x.defined() && !schedule.plan->fused;
  if (needs_scratch) {
    systems.x = at::empty_like(full);
    schedule = make_schedule(describe_systems(systems), target);
  }
  const trsm::Plan& chosen = *schedule.plan;
  const auto describe = [&] {
    Summary summary = summarize(chosen);
    summary.copied_bytes = copied_bytes;
    summary.scratch_bytes += copied_bytes + (needs_scratch ? bytes_of(full) : 0);
    Schedule steps = step_on(systems, name, summary);
    if (chosen.fused)
      steps.push_back(
          {"da", {summary.route, "in the same kernel", 0, chosen.partial_gradients * bytes_of(systems.dm)}});
    return steps;
  };
  issue(full, describe, [&](Stream stream) {
    if (schedule.steps.empty()) execute_in_parts(chosen, systems, stream);
  });
  if (!schedule.steps.empty()) merging_repeats([&] { run_steps(schedule.steps, systems, name); });
  if (systems.dm.defined() && !chosen.fused) form_gradient(systems, target);
}

}  // namespace torchops
