// The switch's verdict on a reduction.
#include <ATen/OpMathType.h>

#include "ops/reductions/records.h"
#include "strided/profiles/profile.h"

namespace torchops {
namespace {

// Whether our kernels take the call whole. Torch has its own messages for the rest.
bool suits_kernels(const Tensor& x, at::IntArrayRef dim, OptionalType dtype) {
  const bool converts = dtype && *dtype != x.scalar_type() && *dtype != at::toOpMathType(x.scalar_type());
  if (converts || x.dim() > strided::kMaxRank) return false;
  const int64_t rank = std::max<int64_t>(x.dim(), 1);
  std::bitset<strided::kMaxRank> seen;
  for (const int64_t d : dim) {
    if (d < -rank || d >= rank || seen[(d + rank) % rank]) return false;
    seen.set((d + rank) % rank);
  }
  return true;
}

}  // namespace

double stock_slowdown(const CallSite& site, const Tensor& x) {
  const strided::Target target = site.target(x);
  // The CPU's are ATen's own, and we would first copy a lazy view.
  return target.cuda && !x.is_conj() && !x.is_neg() ? target.profile().torch.eager_copy_slowdown : 1;
}

Verdict reduction_verdict(const CallSite& site, const Tensor& x, at::IntArrayRef dim, OptionalType dtype,
                          double slowdown, int more_passes, const char* reason) {
  if (!suits_kernels(x, dim, dtype)) return kNothingToGain;
  const strided::Target target = site.target(x);
  const auto bytes = static_cast<double>(bytes_of(x));
  const Cost ours = Cost::of_pass(bytes, target);
  return weigh(site, ours, Cost::of_pass(slowdown * bytes, target) + more_passes * ours, reason);
}

}  // namespace torchops
