#include "ops/switch/rules.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/library.h>

#include "ops/compat/foreign.h"
#include "ops/compat/transforms.h"
#include "ops/support/tensors.h"

namespace torchops {
namespace {

struct Query : c10::OperatorKernel {
  explicit Query(decltype(Rule::verdict) own) : verdict(own) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) const {
    const torch::jit::Stack all = torch::jit::pop(*stack, op.schema().arguments().size());
    const Arguments arguments = Arguments(all).slice(3);
    for_each_tensor(all, [](const at::Tensor& t) { TORCH_CHECK(t.is_meta(), "a verdict takes meta tensors"); });
    const std::vector<at::Tensor> unshared = all[2].toTensorVector();
    CallSite site{
        .peer = Peer::inductor, .device = all[0].toDevice(), .similar_calls = all[1].toInt(), .unshared = unshared};
    const char* in_the_way = obstacle(Level::kernel, site, arguments);
    const Verdict found = in_the_way != nullptr ? declined(in_the_way) : verdict(site, arguments);
    torch::jit::push(*stack, found.is_taken(), found.reason, site.kept);
  }

  decltype(Rule::verdict) verdict;
};

}  // namespace

std::vector<Rule>& rules() {
  static std::vector<Rule> all;
  return all;
}

const char* obstacle(Level level, CallSite& site, Arguments arguments, bool crosses_transforms) {
  const bool graph = level == Level::graph;
  if (graph && c10::impl::dispatch_mode_enabled()) return "a dispatch mode is active";
  at::Tensor first;
  const char* reason = nullptr;
  bool recorded = false;
  bool unwatched = false;
  const auto check = [&](const at::Tensor& given) -> const char* {
    if (!given.defined()) return kInvalid.reason;
    if (graph && !crosses_transforms && is_under_transform(given)) return "torch.func or forward AD is active";
    const at::Tensor t = crosses_transforms ? innermost(given) : given;
    if (!is_plain(t)) return "a tensor is traced, sparse, nested or a subclass";
    if (has_names(t)) return "a tensor has named axes";
    if (!first.defined()) first = t;
    if (!is_blas_type(first.scalar_type())) return kUnsupportedType.reason;
    if (t.device() != first.device()) return kInvalid.reason;
    if (t.numel() == 0 && &given != &site.out) return "a tensor is empty";
    recorded |= graph && is_differentiated(given);
    unwatched |= t.is_inference() || (t.is_cpu() && !t.storage().resizable());
    return nullptr;
  };
  for_each_tensor(arguments, [&](const at::Tensor& t) { reason = reason != nullptr ? reason : check(t); });
  if (reason == nullptr && site.out.defined()) reason = check(site.out);
  if (reason != nullptr || !first.defined()) return reason != nullptr ? reason : kInvalid.reason;
  // Checkpointing pairs the tensors of a forward and of its recomputation, whichever side of the switch each is on.
  if (recorded && at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true))
    return "saved-tensor hooks are active";
  // We may save a tensor that torch does not, and these have no version counter that would show a write.
  if (recorded && unwatched) return "a tensor is borrowed or from inference mode";
  if (site.peer == Peer::eager) site.device = first.device();
  return can_run_on(site.device) ? nullptr : "torchops has no kernels for the device";
}

void define_query(const char* name, const std::string& schema, Verdict (*verdict)(CallSite&, Arguments)) {
  static auto& library =
      *new torch::Library(torch::Library::DEF, "torchops_verdicts", std::nullopt, __FILE__, __LINE__);
  const std::string arguments = schema.substr(1, schema.find(") ->") - 1);
  library.def(
      c10::str(name, "(Device device, int similar_calls, Tensor[] unshared, ", arguments, ") -> (bool, str, Tensor[])")
          .c_str(),
      torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Query>(verdict)));
}

}  // namespace torchops
