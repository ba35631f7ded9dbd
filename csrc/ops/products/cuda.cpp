// Executes product plans on a GPU, with torch's stream, BLAS handles and allocator.
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/products/contract.h"
#include "ops/runtime/schedule.h"
#include "strided/gemm/routes/blas/cublas.h"
#include "strided/gemm/split_k.h"

// Where torch has a function of this name, it is the better match, and its public handle comes with no workspace.
template <class = void>
static cublasHandle_t getCurrentCUDABlasHandleWithWorkspace() {
  return at::cuda::getCurrentCUDABlasHandle();
}

namespace torchops {
namespace {

using namespace strided;
using namespace strided::gemm;

Operands operands_of(const Plan& plan, const ProductBackend::Tensors& t, const Scaling& epilogue) {
  Operands operands{t[A].const_data_ptr(), t[B].const_data_ptr(), t[C].data_ptr(), epilogue.alpha, epilogue.beta};
  (plan.core.addend == Addend::row ? operands.bias : operands.addend) = address(epilogue.addend);
  operands.bias_stride = plan.core.bias_stride;
  return operands;
}

// Torch's handle comes with the stream, the workspace and the TF32 setting.
void run_blas(const blas::Plan& plan, const Operands& operands, const at::Tensor& operand) {
  using namespace at::cuda;
  const auto handle = getCurrentCUDABlasHandleWithWorkspace();
  auto* allocator = c10::cuda::CUDACachingAllocator::get();
  const at::DataPtr pointers = allocator->allocate(plan.pointer_bytes());
  at::DataPtr workspace;
  const auto allocate = [&](size_t bytes) { return (workspace = allocator->allocate(bytes)).get(); };
  blas::run(plan, operands,
            {handle, c10::cuda::getCurrentCUDAStream(), operand.get_device(), target_for(operand),
             getCUDABlasLtWorkspaceSize(), static_cast<void**>(pointers.get()), allocate});
}

struct Cuda final : ProductBackend {
  void multiply(const Plan& plan, const Tensors& tensors, const Scaling& epilogue) const override {
    const Operands operands = operands_of(plan, tensors, epilogue);
    if (plan.route == &blas::kRoute) return run_blas(static_cast<const blas::Plan&>(plan), operands, tensors[A]);
    plan.route->run(plan, operands, c10::cuda::getCurrentCUDAStream());
  }

  void add_partials(const Plan& plan, const at::Tensor& partials, const at::Tensor& result,
                    const Scaling& epilogue) const override {
    gemm::add_partials(plan.packed[C]->axes, plan.partials, *engine_type(result.scalar_type()),
                       operands_of(plan, {partials, partials, result}, epilogue), c10::cuda::getCurrentCUDAStream());
  }
};

}  // namespace

const ProductBackend& cuda_products() {
  static const Cuda backend;
  return backend;
}

}  // namespace torchops
