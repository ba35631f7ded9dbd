// Runs a routine of strided/linalg/small on tensors.
#pragma once

#include "ops/support/tensors.h"
#include "ops/switch/verdict.h"
#include "strided/linalg/small/plan.h"

namespace torchops {

namespace small = strided::small;
using small::routine_of;

// A routine's operand, by its number. The tensor has the axes of the operand's shape, after batch axes that broadcast.
// It may be a conjugate view, and is left out if it is undefined.
struct SmallOperand {
  int number;
  Tensor tensor;
};

// The tensors are not empty, and the first is an input. Their shapes and dtypes must already have been checked.
class SmallJob {
 public:
  SmallJob(const small::Routine& routine, std::initializer_list<SmallOperand> operands, int options = 0);

  bool has_kernel() const { return plan_->route != &small::vendor::kRoute; }

  // If there is a kernel for the job, issues it under the name of this result, and returns true. `also` names a second
  // result that `explain` should show.
  bool run(const std::string& result, const char* also = nullptr) const;

  // The same for a job that otherwise goes to ATen, which meta tensors only record. False if ATen has to be called.
  bool run_or_record(const std::string& result) const;

 private:
  Schedule describe(const std::string& result, const char* also) const;

  c10::SmallVector<SmallOperand, small::kMaxOperands> operands_;
  small::Route::Chosen plan_;
};

// A call that is beyond a limit of ours stays with stock whole, as one with nothing to gain does.
constexpr Verdict beyond_limit(const char* reason) { return {Verdict::Outcome::no_gain, reason}; }
constexpr Verdict kNoKernel = beyond_limit("torchops has no kernel for this size on this device");

// What a verdict plans for. A route that is forced does not sway it.
strided::Target unforced_target(const CallSite& site, const Tensor& a);

// Whether a routine has a kernel for these matrices, with the right-hand sides `b` if it is defined.
bool has_small_kernel(const CallSite& site, const small::Routine& routine, const Tensor& a, const Tensor& b = {});

// The switch's verdict on a decomposition of `a`. It stays with stock where ATen would compute it for us, or its
// gradient if one is needed.
Verdict decomposition_verdict(const CallSite& site, const Tensor& a, const small::Routine& forward,
                              const small::Routine* backward = nullptr);

}  // namespace torchops
