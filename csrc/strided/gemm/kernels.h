// The CUDA side of each route. All of these only enqueue work on the stream.
#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>

#include "strided/gemm/joint.h"
#include "strided/gemm/operands.h"
#include "strided/launch.h"

namespace strided::gemm {

void run_reference(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_tiny(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_dots(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_mma(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_wgmma(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_warp(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_dmma(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_fma(const Plan& plan, const Operands& operands, cudaStream_t stream);
void run_shallow(const Plan& plan, const Operands& operands, cudaStream_t stream);

// One product, or two of one dtype that do not depend on each other.
struct CompactJob {
  const Plan& plan;
  Operands operands;
};
void run_compact(std::initializer_list<CompactJob> jobs, cudaStream_t stream);

namespace joint {
void run_tiny(const Plan& plan, const Buffers& buffers, cudaStream_t stream);
void run_wgmma(const Plan& plan, const Buffers& buffers, cudaStream_t stream);
}  // namespace joint

// `handle` is already bound to the stream. `pointers` is scratch of pointer_bytes(plan).
void run_blas(const Plan& plan, const Operands& operands, cublasHandle_t handle, void** pointers, cudaStream_t stream);

struct LtContext {
  cublasLtHandle_t handle;
  void* workspace;
  size_t workspace_bytes;
  int device;
  bool tf32;
};

// C = alpha * A B + bias. Returns false, having launched nothing, if cuBLASLt has no kernel for the plan.
bool run_blas_with_bias(const Plan& plan, const Operands& operands, const LtContext& context, cudaStream_t stream);

// Writes the addresses of every A, then every B, then every C of a batch.
void fill_pointers(const Axes<3>& batch, const std::array<const void*, 3>& bases, const std::array<int64_t, 3>& widths,
                   void** pointers, cudaStream_t stream);

// C = alpha * (the dense partial sums, which are at A) + beta * C. The axes have C's strides and a partial sum's.
void add_partials(const Axes<2>& axes, int64_t parts, Dtype dtype, const Operands& operands, cudaStream_t stream);

}  // namespace strided::gemm
