// Loading blocks with TMA, through the axes that tensor_map.h describes.
#pragma once

#include <cuda.h>

#include "strided/arch/tma.cuh"
#include "strided/gemm/hopper/view.cuh"
#include "strided/gemm/routes/wgmma/tensor_map.h"

namespace strided::gemm::wgmma {

using namespace hopper;

// The driver's functions are looked up at run time, so that the library loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "finding a driver function");
  return reinterpret_cast<Function*>(function);
}

// The driver needs a current context, which a new thread, such as autograd's, may not have yet. cudaSetDevice makes the
// primary context current, so a thread that has another, such as a green context, must not call it.
inline void ensure_current_context() {
  static const auto get_current = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (get_current(&context) == CUDA_SUCCESS && context != nullptr) return;
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  check(cudaSetDevice(device), "selecting the device");
}

inline CUtensorMap encode_tensor_map(void* data, const TensorMapAxes& axes) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  ensure_current_context();
  cuuint64_t sizes[4], strides[4];
  cuuint32_t box[4], rank = 0;
  const auto add = [&](const Axis<1>& axis, int extent) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride[0] * sizeof(Bits);
    box[rank++] = extent;
  };
  add(axes.along, kSide);
  if (axes.inner.size > 1) add(axes.inner, 1);
  add(axes.across, kSide);
  add(axes.outer, 1);
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map{};
  // The driver is not given the first axis's stride, which is one element.
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes, strides + 1, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("torchops: a tensor map failed with " + std::to_string(status));
  return map;
}

// The strides of a map's inner and outer axes, in vectors.
struct TensorMapStrides {
  Divisor32 inner, outer;
  bool has_inner = false;

  TensorMapStrides() = default;
  explicit TensorMapStrides(const TensorMapAxes& axes)
      : inner(axes.inner.stride[0] / kVectorElements),
        outer(axes.outer.stride[0] / kVectorElements),
        has_inner(axes.inner.size > 1) {}
};

// The coordinates of the block whose corner is at these pieces of a view's two groups. A block that lies past the end
// of a group is out of bounds along or across the lines, so TMA fills it with zeros whatever its other coordinates are.
struct Box {
  int along, inner, across, outer;
  bool has_inner;

  STRIDED_INLINE Box(const View& view, const TensorMapStrides& strides, Piece first, Piece second)
      : has_inner(strides.has_inner) {
    const int i = view.groups[0].size - first.valid, j = view.groups[1].size - second.valid;
    along = view.side.along == 1 ? j : i;
    across = view.side.along == 1 ? i : j;
    const int64_t others = first.offset + second.offset - along - int64_t{across} * view.pitch;
    auto vectors = static_cast<uint32_t>(static_cast<uint64_t>(others) / kVectorElements);
    inner = static_cast<int>(strides.inner.quotient(strides.outer.divmod(vectors)));
    outer = static_cast<int>(vectors);
  }

  STRIDED_INLINE void load(uint32_t to, const CUtensorMap& map, uint32_t barrier) const {
    if (has_inner) return load_box(to, &map, along, inner, across, outer, barrier);
    load_box(to, &map, along, across, outer, barrier);
  }
};

}  // namespace strided::gemm::wgmma
