#include "ops/reductions/passes.h"

#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/amax.h>
#include <ATen/ops/amin.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/logsumexp.h>
#include <ATen/ops/max.h>
#include <ATen/ops/mean.h>
#include <ATen/ops/min.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/nansum.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>

#include "ops/runtime/schedule.h"
#include "strided/reduce/kernels.h"
#include "strided/reduce/routes.h"

namespace torchops {

using namespace strided;
using reduce::Buffers, reduce::Reduction;

Dims::Dims(const char* op, at::IntArrayRef dim, Sizes sizes, bool keepdim) : sizes_(sizes.vec()), keepdim_(keepdim) {
  try {
    reduced_ = at::dim_list_to_bitset(dim.empty() ? at::OptionalIntArrayRef() : dim, sizes.size());
  } catch (c10::Error& error) {
    TORCH_RETHROW(error, "torchops.", op, ": dim ", dim, " of an input ", sizes);
  }
}

at::DimVector Dims::list() const {
  at::DimVector axes;
  for (size_t d = 0; d < sizes_.size(); ++d) {
    if (has(d)) axes.push_back(static_cast<int64_t>(d));
  }
  return axes;
}

SizeVector Dims::result_sizes(bool keepdim) const {
  SizeVector sizes;
  for (size_t d = 0; d < sizes_.size(); ++d) {
    if (!has(d) || keepdim) sizes.push_back(has(d) ? 1 : sizes_[d]);
  }
  return sizes;
}

c10::SymInt Dims::length() const {
  c10::SymInt total = 1;
  for (const int64_t d : list()) total *= sizes_[d];
  return total;
}

c10::SymInt Dims::outputs() const {
  c10::SymInt total = 1;
  for (const auto& size : result_sizes(false)) total *= size;
  return total;
}

void Dims::check_not_empty(const char* op, bool all_axes) const {
  for (const int64_t d : list()) {
    if (!TORCH_GUARD_OR_FALSE(sizes_[d].sym_eq(0))) continue;
    TORCH_CHECK(!all_axes, "torchops.", op, "(): Expected reduction dim to be specified for input.numel() == 0. x is ",
                input_sizes());
    TORCH_CHECK_INDEX(false, "torchops.", op, "(): Expected reduction dim ", d, " to have non-zero size. x is ",
                      input_sizes());
  }
}

void Dims::check_result(const char* op, const char* name, const at::Tensor& t) const {
  const SizeVector sizes = result_sizes();
  TORCH_CHECK(same_sizes(t.sym_sizes(), sizes), "torchops.", op, ": ", name, " ", t.sym_sizes(),
              " must have the shape ", Sizes(sizes), " of an input ", input_sizes(), " reduced over ",
              at::IntArrayRef(list()));
}

at::Tensor Dims::unsqueeze(at::Tensor t) const {
  if (keepdim_) return t;
  for (const int64_t d : list()) t = t.unsqueeze(d);
  return t;
}

namespace {

Reduction describe_pass(const Pass& pass, const at::Tensor& full) {
  Axes<5> axes;
  int64_t out_stride = 1;
  int64_t grad_dim = pass.grad.defined() ? pass.grad.dim() : 0;
  for (int64_t d = full.dim() - 1; d >= 0; --d) {
    const bool reduced = pass.dims.has(d);
    if (!reduced || pass.dims.keepdim()) --grad_dim;
    const int64_t dense = pass.layout[d].expect_int();
    axes.push_back({full.size(d),
                    {pass.x.defined() ? pass.x.stride(d) : dense, dense, reduced ? 0 : out_stride,
                     reduced || !pass.grad.defined() ? 0 : pass.grad.stride(grad_dim), 0}});
    if (!reduced) out_stride *= full.size(d);
  }
  return {*engine_type(full.scalar_type()), std::move(axes), alignment(pass.x.defined() ? pass.x : full)};
}

// A step that takes about as long as the pass's tensors take to move.
Schedule step_of(const Pass& pass, const at::Tensor& full, const char* result, const Summary& summary) {
  const int64_t bytes = bytes_of(pass.x) + bytes_of(pass.out) + bytes_of(pass.grad) + bytes_of(pass.dx);
  return {{result, summary, Cost::of_pass(static_cast<double>(bytes), target_for(full)).device}};
}

// Plans a pass over `full`, which has the input's shape, and runs it. On a GPU, `how` completes the arguments.
void run_pass(const Pass& pass, const at::Tensor& full, const char* result, reduce::Pass kind,
              c10::function_ref<void(const Reduction&, const Buffers&)> on_cpu,
              c10::function_ref<void(reduce::Arguments&)> how) {
  if (!needs_plan(full)) return;
  const Reduction r = describe_pass(pass, full);
  const reduce::Problem problem{r, kind};
  const auto plan = choose(problem, target_for(full));
  const auto describe = [&] {
    Summary summary = summarize(r, *plan);
    if (pass.record.defined()) summary.detail += c10::str(", record of ", pass.record.nbytes(), " bytes");
    return step_of(pass, full, result, summary);
  };
  issue(full, describe, [&](Stream stream) {
    Buffers buffers{address(pass.x), address(pass.out), address(pass.record), address(pass.grad), address(pass.dx)};
    if (full.is_cpu()) return on_cpu(r, buffers);
    at::Tensor scratch;
    if (scratch_bytes(r, *plan) != 0) scratch = at::empty({scratch_bytes(r, *plan)}, full.options().dtype(at::kByte));
    buffers.scratch = address(scratch);
    reduce::Arguments arguments{problem, buffers, {}};
    how(arguments);
    plan->route->run(*plan, arguments, stream);
    if constexpr (kHasCuda) {
      if (is_sum(kind) && pass.record.defined() && !plan->marks) mark_nans(r, buffers, stream);
    }
  });
}

}  // namespace

void run_sum(const Pass& pass, SumKind kind) {
  const at::Tensor& x = pass.x;
  const bool records = pass.record.defined();
  const auto on_cpu = [&](const Reduction& r, const Buffers& buffers) {
    at::Tensor out = pass.out;
    if (kind != SumKind::nansum && out.dtype() == x.dtype() &&
        cpu::sum(r, x.scalar_type(), kind == SumKind::mean, buffers))
      return;
    const at::DimVector dims = pass.dims.list();
    if (kind == SumKind::sum) at::sum_out(out, x, dims, pass.dims.keepdim(), out.scalar_type());
    if (kind == SumKind::mean) at::mean_out(out, x, dims, pass.dims.keepdim(), out.scalar_type());
    if (kind == SumKind::nansum && !x.is_complex()) {
      // ATen's nansum rounds its partial sums to the result's type.
      out.copy_(at::nansum(x, dims, pass.dims.keepdim(), at::toOpMathType(x.scalar_type())));
    }
    if (kind == SumKind::nansum && x.is_complex())
      at::sum_out(out, x.masked_fill(x.isnan(), 0), dims, pass.dims.keepdim());
    if (records) cpu::mark_nans(r, x.scalar_type(), buffers);
  };
  const auto planned = records && !x.is_complex() ? reduce::Pass::marking_sum : reduce::Pass::sum;
  run_pass(pass, x, "out", planned, on_cpu, [&](reduce::Arguments& arguments) {
    arguments.sum = {kind == SumKind::nansum, kind == SumKind::mean, pass.out.dtype() != x.dtype()};
  });
}

void run_mark_nans(const Pass& pass) {
  const at::Tensor& x = pass.x;
  if (!needs_plan(x)) return;
  const Reduction r = describe_pass(pass, x);
  const char* route = target_for(x).cuda ? "mark_nans" : "loops";
  const auto describe = [&] {
    return step_of(pass, x, "record", {route, c10::str("record of ", pass.record.numel(), " bytes")});
  };
  issue(x, describe, [&](Stream stream) {
    const Buffers buffers{.x = address(x), .record = address(pass.record)};
    if (x.is_cpu()) return cpu::mark_nans(r, x.scalar_type(), buffers);
    if constexpr (kHasCuda) mark_nans(r, buffers, stream);
  });
}

void run_extremum(const Pass& pass, int sign, Selection selection) {
  const auto on_cpu = [&](const Reduction& r, const Buffers& buffers) {
    at::Tensor out = pass.out;
    if (selection == Selection::first) {
      at::Tensor indices = pass.record;
      const int64_t dim = pass.dims.list()[0];
      sign > 0 ? at::max_out(out, indices, pass.x, dim, pass.dims.keepdim())
               : at::min_out(out, indices, pass.x, dim, pass.dims.keepdim());
      return;
    }
    if (sign != 0 && cpu::reduce_short_rows(r, out.scalar_type(), sign, selection, buffers)) return;
    if (sign > 0) at::amax_out(out, pass.x, pass.dims.list(), pass.dims.keepdim());
    if (sign < 0) at::amin_out(out, pass.x, pass.dims.list(), pass.dims.keepdim());
    if (pass.record.defined()) cpu::find_ties(r, out.scalar_type(), selection, buffers);
  };
  run_pass(pass, pass.x, sign == 0 ? "record" : "out", reduce::Pass::extremum, on_cpu,
           [&](reduce::Arguments& arguments) {
             arguments.sign = sign;
             arguments.selection = selection;
           });
}

void run_logsumexp(const Pass& pass) {
  const auto on_cpu = [&](const Reduction& /*r*/, const Buffers& /*buffers*/) {
    const at::Tensor wide = pass.x.to(at::toOpMathType(pass.x.scalar_type()));
    pass.out.copy_(at::logsumexp(wide, pass.dims.list(), pass.dims.keepdim()));
  };
  run_pass(pass, pass.x, "out", reduce::Pass::logsumexp, on_cpu,
           [&](reduce::Arguments& arguments) { arguments.sum.wide_result = pass.out.dtype() != pass.x.dtype(); });
}

void run_scaled_softmax(const Pass& pass) {
  if (!needs_plan(pass.dx)) return;
  const Reduction r = describe_pass(pass, pass.dx);
  const bool in_one_pass = target_for(pass.dx).cuda && suits_softmax(r);
  const auto describe = [&] {
    return step_of(pass, pass.dx, "dx", {in_one_pass ? "softmax" : "loops", "from x and the result"});
  };
  issue(pass.dx, describe, [&](Stream stream) {
    if constexpr (kHasCuda) {
      if (in_one_pass && pass.dx.is_cuda())
        return scaled_softmax(r, {address(pass.x), address(pass.out), nullptr, address(pass.grad), address(pass.dx)},
                              stream);
    }
    at::Tensor dx = pass.dx;
    at::Tensor shares = dx.dtype() == pass.out.dtype() ? dx : at::empty_like(dx, pass.out.scalar_type());
    at::mul_out(dx, at::sub_out(shares, pass.x, pass.dims.unsqueeze(pass.out)).exp_(), pass.dims.unsqueeze(pass.grad));
  });
}

void run_backward(const Pass& pass, Selection selection) {
  const auto on_cpu = [&](const Reduction& r, const Buffers& buffers) {
    if (selection != Selection::first) return cpu::backward(r, pass.dx.scalar_type(), selection, buffers);
    pass.dx.zero_().scatter_(pass.dims.list()[0], pass.dims.unsqueeze(pass.record), pass.dims.unsqueeze(pass.grad));
  };
  run_pass(pass, pass.dx, "dx", reduce::Pass::backward, on_cpu,
           [&](reduce::Arguments& arguments) { arguments.selection = selection; });
}

}  // namespace torchops
