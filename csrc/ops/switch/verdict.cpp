#include "ops/switch/verdict.h"

#include "ops/compat/transforms.h"
#include "ops/support/snapshot.h"

namespace torchops {
namespace {

// The share of the peer's time that we have to save, which is more than the estimates usually err by. A compiled graph
// cannot choose our operands' layouts, so it has to gain more.
constexpr double kLeastGain[] = {0.1, 0.2};

// A saving in memory counts from this share and this size, and may then cost as much time as the estimates resolve.
constexpr double kLeastMemoryGain = 0.1, kResolution = 0.05;
constexpr int64_t kLeastSavedBytes = int64_t{16} << 20;

}  // namespace

bool is_differentiated(const at::Tensor& t) {
  if (is_torch_func_active()) return t.defined() && may_be_differentiated(t);
  return at::GradMode::is_enabled() && t.defined() && t.requires_grad() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

bool CallSite::differentiates(const at::Tensor& t) const {
  return peer == Peer::eager ? is_differentiated(t) : t.defined() && t.requires_grad();
}

bool CallSite::is_shared(const at::Tensor& t) const {
  return std::none_of(unshared.begin(), unshared.end(), [&](const at::Tensor& own) { return own.is_alias_of(t); });
}

at::Tensor CallSite::keep(const at::Tensor& t, at::IntArrayRef order) {
  if (!is_shared(t)) return t;
  at::Tensor copy;
  const int64_t held = keeping.peak_bytes;
  keeping += price(target(t), [&] { copy = snapshot(meta_twin(t), order); }) + Cost{0, call_overhead(peer)};
  keeping.peak_bytes = held + static_cast<int64_t>(copy.storage().nbytes());
  kept.insert(kept.end(), {t, copy});
  return copy;
}

// A compiled graph calls us through Python. That takes 10 microseconds in a tight loop, and four times as long within a
// step, where the code is no longer in the CPU's caches.
double call_overhead(Peer peer) { return peer == Peer::eager ? 2 : 40; }

Verdict weigh(const CallSite& site, const Cost& ours, const Cost& stock, const char* reason) {
  const double saved = stock.device - ours.device;
  const double more_host = ours.host + call_overhead(site.peer) - stock.host;
  const int64_t freed = stock.peak_bytes - ours.peak_bytes;
  const bool faster = saved >= std::max(kLeastGain[static_cast<int>(site.peer)] * stock.device, more_host);
  const bool smaller = freed >= kLeastSavedBytes &&
                       static_cast<double>(freed) >= kLeastMemoryGain * static_cast<double>(stock.peak_bytes) &&
                       saved - std::max(more_host, 0.0) >= -kResolution * stock.device;
  if (freed < 0) return declined("it would take more memory");
  return faster || smaller ? Verdict{Verdict::Outcome::taken, reason} : kNothingToGain;
}

}  // namespace torchops
