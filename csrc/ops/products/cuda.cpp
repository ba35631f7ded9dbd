// Executes product plans on a GPU, with torch's stream, BLAS handles and allocator.
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/products/contract.h"
#include "ops/support/planning.h"
#include "strided/gemm/kernels.h"

namespace torchops {
namespace {

using namespace strided;
using namespace strided::gemm;

Operands operands_of(const ProductBackend::Tensors& t, std::complex<double> alpha, std::complex<double> beta) {
  return {t[A].const_data_ptr(), t[B].const_data_ptr(), t[C].data_ptr(), alpha, beta};
}

struct Cuda final : ProductBackend {
  void multiply(const Plan& plan, const Tensors& tensors, Scalar alpha, Scalar beta) const override {
    run(plan, operands_of(tensors, alpha, beta));
  }

  static void run(const Plan& plan, const Operands& operands) {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    switch (plan.route) {
      case Route::tiny:
        return run_tiny(plan, operands, stream);
      case Route::dots:
        return run_dots(plan, operands, stream);
      case Route::mma:
        return run_mma(plan, operands, stream);
      case Route::wgmma:
        return run_wgmma(plan, operands, stream);
      case Route::warp:
        return run_warp(plan, operands, stream);
      case Route::dmma:
        return run_dmma(plan, operands, stream);
      case Route::fma:
        return run_fma(plan, operands, stream);
      case Route::shallow:
        return run_shallow(plan, operands, stream);
      case Route::compact:
        return run_compact({{plan, operands}}, stream);
      case Route::reference:
        return run_reference(plan, operands, stream);
      case Route::blas:
        const at::DataPtr pointers = c10::cuda::CUDACachingAllocator::get()->allocate(pointer_bytes(plan));
        // Torch's handle comes with the stream, the workspace and the TF32 setting.
        return run_blas(plan, operands, at::cuda::getCurrentCUDABlasHandle(), static_cast<void**>(pointers.get()),
                        stream);
    }
  }

  bool multiply_with_bias(const Plan& plan, const Tensors& tensors, Scalar alpha,
                          const at::Tensor& bias) const override {
    Operands operands = operands_of(tensors, alpha, 0);
    operands.bias = bias.const_data_ptr();
    if (plan.route != Route::blas) {
      run(plan, operands);
      return true;
    }
    const LtContext context{at::cuda::getCurrentCUDABlasLtHandle(), at::cuda::getCUDABlasLtWorkspace(),
                            at::cuda::getCUDABlasLtWorkspaceSize(), bias.get_device(), target_for(bias).tf32};
    return run_blas_with_bias(plan, operands, context, c10::cuda::getCurrentCUDAStream());
  }

  void add_partials(const Plan& plan, const at::Tensor& partials, const at::Tensor& result, Scalar alpha,
                    Scalar beta) const override {
    gemm::add_partials(plan.packed[C]->axes, plan.partials, plan.core.dtype,
                       operands_of({partials, partials, result}, alpha, beta), c10::cuda::getCurrentCUDAStream());
  }
};

}  // namespace

const ProductBackend& cuda_products() {
  static const Cuda backend;
  return backend;
}

}  // namespace torchops
