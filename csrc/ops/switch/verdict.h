// Whether the switch takes a call. Every operator and every chain is judged by `weigh`.
#pragma once

#include "ops/runtime/schedule.h"

namespace torchops {

struct Verdict {
  enum class Outcome : uint8_t {
    taken,
    required,  // torch may get the call wrong, so it is taken whatever that costs
    declined,  // the calls that torch makes of it are judged in their turn
    no_gain    // nor would any of those gain
  };

  Outcome outcome;
  const char* reason;

  bool is_taken() const { return outcome <= Outcome::required; }
};

constexpr Verdict declined(const char* reason) { return {Verdict::Outcome::declined, reason}; }
constexpr Verdict kNothingToGain{Verdict::Outcome::no_gain, "nothing to gain"};
constexpr Verdict kInvalid = declined("torch will refuse it");
constexpr Verdict kUnsupportedType = declined("the dtype is not supported");

// Who would run the call otherwise. Inductor fuses the copies round a library call into their neighbours.
enum class Peer : uint8_t { eager, inductor };

// The circumstances of a call. For Inductor its operands are meta tensors, which stand for ones on `device`.
struct CallSite {
  Peer peer;
  at::Device device;
  at::Tensor out{};  // where the result has to go, if not to a fresh tensor
  bool in_place = false;
  int64_t similar_calls = 1;  // that hold what they have saved at the same time, this one included
  at::TensorList unshared{};  // operands that are known not to be written to before the backward

  // What `keep` has been asked for: each operand followed by its copy, and the cost of making them.
  std::vector<at::Tensor> kept{};
  Cost keeping{};

  strided::Target target(const at::Tensor& t) const { return target_for(device, t.scalar_type()); }
  bool differentiates(const at::Tensor& t) const;
  bool is_shared(const at::Tensor& t) const;

  // For a verdict to call where torch would save a copy. Returns the meta tensor that stands for `snapshot(t, order)`.
  at::Tensor keep(const at::Tensor& t, at::IntArrayRef order);
};

// False also inside the kernel of another operator, such as logsumexp, whose own backward will be used.
bool is_differentiated(const at::Tensor& t);

// The microseconds that it takes the host to reach an operator of ours, beyond the peer's own call.
double call_overhead(Peer peer);

// Takes a call that needs no more memory, if it is faster, or if it is much smaller and as fast.
Verdict weigh(const CallSite& site, const Cost& ours, const Cost& stock, const char* reason);

}  // namespace torchops
