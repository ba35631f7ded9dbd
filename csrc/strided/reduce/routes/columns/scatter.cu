// The backward of an extremum with indices, as zeros and then one element for each result.
#include "strided/reduce/backward.cuh"
#include "strided/reduce/routes/columns/plan.h"

namespace strided::reduce::columns {
namespace {

template <class T>
__global__ void __launch_bounds__(kFlatThreads) scatter_kernel(const __grid_constant__ BackwardParams<T> p) {
  if (global_thread() >= p.outer_count) return;
  const Offsets<5> base = p.outer(global_thread());
  const uint64_t index = static_cast<const uint64_t*>(p.selector.record)[base[OUT]];
  if (index < p.length) p.dx[base[DENSE] + p.reduced(index)[DENSE]] = p.selector.grad[base[GRAD]];
}

}  // namespace

void run_scatter(const Plan& plan, const Arguments& arguments, Stream stream) {
  const Reduction& r = arguments.reduction;
  check(cudaMemsetAsync(arguments.buffers.dx, 0, count(r.axes) * size_of(r.dtype), stream), "clearing a gradient");
  dispatch_ordered(r.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_flat(scatter_kernel<T>, r.outputs(), stream, backward_params<T>(plan, arguments, r.kept, r.outputs()));
  });
}

}  // namespace strided::reduce::columns
