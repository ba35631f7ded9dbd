#include "ops/override/solves.h"

#include "ops/linalg/factor.h"
#include "ops/support/planning.h"
#include "strided/linalg/factor/routes/staged/plan.h"

namespace torchops::override {
namespace {

using torch::jit::Stack;

constexpr char kSolve[] = "triangular_solve";

Verdict decide_system(const Tensor& a, const Tensor& b, bool left) {
  if (a.dim() < 2 || b.dim() < 2 || a.dtype() != b.dtype() || a.element_size() == 2) return kInvalid;
  const bool fits = a.size(-1) == a.size(-2) && a.size(-1) == b.size(left ? -2 : -1) &&
                    broadcast_sizes(a.sym_sizes().slice(0, a.dim() - 2), b.sym_sizes().slice(0, b.dim() - 2));
  return fits ? Verdict{true, "solves are always taken"} : kInvalid;
}

// On the CPU, and past our orders, the factorisation would be torch's own.
Verdict decide_factors(const Tensor& a, const Tensor& b, bool left, int64_t most_order) {
  if (!decide_system(a, b, left).taken) return kInvalid;
  return target_for(a).cuda && a.size(-1) <= most_order ? Verdict{true, "torch is slow on such matrices"}
                                                        : kNothingToGain;
}

}  // namespace

// From (a, b, upper, left, unit).
Verdict decide_solve_triangular(Arguments a) { return decide_system(a[0].toTensor(), a[1].toTensor(), a[3].toBool()); }
void run_solve_triangular(Stack& stack) {
  stack = {stack[0], stack[1], stack[2], false, stack[4], stack[3]};
  call_ours<kSolve>(stack);
}

// From (b, a, upper, transpose, unit). It also returns a copy of the matrices, broadcast and stored by columns.
Verdict decide_triangular_solve(Arguments a) { return decide_system(a[1].toTensor(), a[0].toTensor(), true); }
void run_triangular_solve(Stack& stack) {
  const Tensor a = stack[1].toTensor();
  stack = {a, stack[0], stack[2], stack[3], stack[4], true};
  call_ours<kSolve>(stack);
  at::DimVector sizes(stack[0].toTensor().sizes());
  sizes.back() = a.size(-1);
  stack.emplace_back(a.expand(sizes).mT().clone(at::MemoryFormat::Contiguous).mT());
}

Verdict decide_cholesky(Arguments a) { return decide_factors(a[0].toTensor(), a[0].toTensor(), true, INT64_MAX); }

Verdict decide_cholesky_solve(Arguments a) { return decide_system(a[1].toTensor(), a[0].toTensor(), true); }

Verdict decide_inverse(Arguments a) {
  return decide_factors(a[0].toTensor(), a[0].toTensor(), true, strided::factor::staged::kMostPivoted);
}

Verdict decide_solve(Arguments a) {
  const Tensor& b = a[1].toTensor();
  const bool left = a[2].toBool();
  const bool vectors = are_vectors(a[0].toTensor(), b);
  if (vectors && !left) return kInvalid;
  return decide_factors(a[0].toTensor(), vectors ? b.unsqueeze(-1) : b, left, strided::factor::staged::kMostPivoted);
}

}  // namespace torchops::override
