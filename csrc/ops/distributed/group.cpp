#include "ops/distributed/group.h"

#include <Python.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace torchops {
namespace {

// Only torch.distributed's Python side knows which global ranks a group has. A back end's options may be missing, or
// shared with a group that was made later.
int64_t rank_in_group(std::string_view name, int64_t global_rank) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torchops::_rank_in_group", "")
                             .typed<int64_t(std::string_view, int64_t)>();
  return op.call(name, global_rank);
}

template <class Collective, class Options>
void run_collective(c10d::ProcessGroup& group, Collective collective, const at::Tensor& buffer, Options options) {
  std::vector<at::Tensor> buffers{buffer};
  options.asyncOp = false;
  // Compiled autograd calls a backward with the GIL held. Gloo's threads need that to free a tensor, and hold the lock
  // of their queue meanwhile, so even starting a collective can wait for them.
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyThreadState* thread = PyEval_SaveThread();
  const auto restore = c10::make_scope_exit([&] {
    PyEval_RestoreThread(thread);
    PyGILState_Release(gil);
  });
  if (const auto work = (group.*collective)(buffers, options)) work->wait();
}

}  // namespace

Group::Group(const char* op, std::string_view name, int64_t root) {
  try {
    group_ = c10d::resolve_process_group(std::string(name));
  } catch (const c10::Error&) {
    TORCH_CHECK(false, "torchops.", op, ": this process is in no process group named '", name, "'");
  }
  root_ = rank_in_group(name, root);
  TORCH_CHECK_VALUE(root_ >= 0, "torchops.", op, ": root ", root, " is not a global rank of this group of ", size());
}

bool Group::writes_only_the_root(const at::Tensor& t) const {
  // Torch 2.16 has nccl2 and nccl-lazy.
  return group_->hasBackends() && group_->getBackend(t.device().type())->getBackendName().rfind("nccl", 0) == 0;
}

void Group::reduce(const at::Tensor& buffer, c10d::ReduceOp::RedOpType op) const {
  c10d::ReduceOptions options;
  options.reduceOp = op;
  options.rootRank = root_;
  run_collective(*group_, &c10d::ProcessGroup::reduce, buffer, options);
}

void Group::all_reduce(const at::Tensor& buffer, c10d::ReduceOp::RedOpType op) const {
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  run_collective(*group_, &c10d::ProcessGroup::allreduce, buffer, options);
}

void Group::broadcast(const at::Tensor& buffer) const {
  c10d::BroadcastOptions options;
  options.rootRank = root_;
  run_collective(*group_, &c10d::ProcessGroup::broadcast, buffer, options);
}

// Its kernel is in torchops/distributed.py.
TORCH_LIBRARY_FRAGMENT(torchops, library) { library.def("_rank_in_group(str group_name, int global_rank) -> int"); }

}  // namespace torchops
