#include "ops/linalg/small.h"

#include <ATen/Parallel.h>

#include "ops/linalg/triangular_solve.h"

namespace torchops {
namespace {

void parallel_blocks(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  at::parallel_for(0, count, grain, work);
}

// Adds one operand's extents, strides and batch to the problem.
void describe_operand(small::Problem& p, int number, const Tensor& t) {
  const small::Shape shape = p.routine->operands[number].shape;
  small::Layout& layout = p.layouts.at(number);
  layout = {.given = true, .conj = t.is_conj()};
  int64_t dim = t.dim();
  const auto take = [&](small::Extent extent, int64_t& stride) {
    if (extent == small::Extent::one) return;
    stride = t.stride(--dim);
    *std::array{&p.m, &p.n, &p.k, &p.sides}.at(static_cast<int>(extent) - 1) = t.size(dim);
  };
  take(shape.columns, layout.column_stride);
  take(shape.rows, layout.row_stride);
  p.batch.resize(std::max<size_t>(p.batch.size(), dim));
  for (size_t axis = 0; dim > 0; ++axis) {
    if (t.size(--dim) == 1) continue;
    p.batch[axis].size = t.size(dim);
    p.batch[axis].stride.at(number) = t.stride(dim);
  }
}

}  // namespace

SmallJob::SmallJob(const small::Routine& routine, std::initializer_list<SmallOperand> operands, int options) {
  const Tensor& first = operands.begin()->tensor;
  small::Problem problem{
      .routine = &routine, .dtype = engine_type(first.scalar_type()).value(), .m = 0, .k = 0, .options = options};
  for (const SmallOperand& operand : operands) {
    if (!operand.tensor.defined()) continue;
    operands_.push_back(operand);
    describe_operand(problem, operand.number, operand.tensor);
  }
  if (problem.m == 0) problem.m = problem.n;
  if (problem.k == 0) problem.k = std::min(problem.m, problem.n);
  plan_ = select(small::routes(), problem, native_target_for(first));
}

Schedule SmallJob::describe(const std::string& result, const char* also) const {
  const small::Problem& p = plan_->core;
  std::string detail =
      c10::str("batch=", strided::describe(p.batch), " order=", p.m == p.n ? "" : c10::str(p.m, "x"), p.n);
  int64_t bytes = 0;
  bool has_sides = false;
  for (const SmallOperand& operand : operands_) {
    bytes += bytes_of(operand.tensor);
    has_sides |= p.routine->operands[operand.number].shape.has_sides();
  }
  if (has_sides) detail += c10::str(" columns=", p.sides);
  if (plan_->lanes > 1) detail += c10::str(" threads=", plan_->lanes);
  const double microseconds = Cost::of_pass(static_cast<double>(bytes), target_for(operands_[0].tensor)).device;
  Schedule steps{{result, {plan_->route->name, detail, 0, 0, plan_->shared_bytes}, microseconds}};
  if (also != nullptr) steps.push_back({also, {plan_->route->name, "in the same kernel"}});
  return steps;
}

bool SmallJob::run(const std::string& result, const char* also) const {
  if (!has_kernel()) return false;
  const auto launch = [&](Stream stream) {
    small::Buffers buffers{.parallel_for = parallel_blocks};
    for (const SmallOperand& operand : operands_) buffers.data.at(operand.number) = address(operand.tensor);
    plan_->route->run(*plan_, buffers, stream);
  };
  issue(
      operands_[0].tensor, [&] { return describe(result, also); }, launch);
  return true;
}

bool SmallJob::run_or_record(const std::string& result) const {
  if (run(result)) return true;
  issue(
      operands_[0].tensor, [&] { return describe(result, nullptr); }, [](Stream /*stream*/) {});
  return operands_[0].tensor.is_meta();
}

strided::Target unforced_target(const CallSite& site, const Tensor& a) {
  strided::Target target = site.target(a);
  target.routes = strided::Routes::all;
  target.named = nullptr;
  return target;
}

bool has_small_kernel(const CallSite& site, const small::Routine& routine, const Tensor& a, const Tensor& b) {
  const int64_t m = a.size(-2);
  const int64_t n = a.size(-1);
  const int64_t matrices = a.numel() / (m * n);
  const int64_t sides = b.defined() ? std::max(b.size(-1), b.numel() / (n * matrices)) : 1;
  return small::has_kernel(routine, accumulator(engine_type(a.scalar_type()).value()), {matrices, m, n, sides},
                           unforced_target(site, a));
}

Verdict decomposition_verdict(const CallSite& site, const Tensor& a, const small::Routine& forward,
                              const small::Routine* backward) {
  if (a.dim() < 2) return kInvalid;
  if (a.element_size() == 2) return kUnsupportedType;
  const bool ours = has_small_kernel(site, forward, a) &&
                    (backward == nullptr || !site.differentiates(a) || has_small_kernel(site, *backward, a));
  return ours ? weigh_against_library(site, a, a) : kNoKernel;
}

}  // namespace torchops
