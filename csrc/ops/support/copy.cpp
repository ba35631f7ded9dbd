#include "ops/support/copy.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>

#ifdef TORCHOPS_CUDA
#include <c10/cuda/CUDAGuard.h>

#include "strided/copy/copy.h"
#endif

namespace torchops {
namespace {

strided::Axes<2> axes_of_copy(const at::Tensor& source, const at::Tensor& destination) {
  strided::Axes<2> axes;
  for (int64_t back = 1; back <= destination.dim(); ++back) {
    const bool moves = back <= source.dim() && source.size(-back) != 1;
    axes.push_back({destination.size(-back), {moves ? source.stride(-back) : 0, destination.stride(-back)}});
  }
  return axes;
}

}  // namespace

void copy_stored(strided::Axes<2> axes, int from, const at::Tensor& source, const at::Tensor& destination, bool conj) {
  for (auto& axis : axes) axis.stride = {axis.stride[from], axis.stride[1 - from]};
  axes = strided::collapse(std::move(axes), 1);
#ifdef TORCHOPS_CUDA
  if (source.is_cuda() && axes.size() <= strided::kMaxRank) {
    const c10::cuda::CUDAGuard guard(source.device());
    return strided::copy(axes, *engine_type(source.scalar_type()), conj, source.const_data_ptr(),
                         destination.data_ptr(), c10::cuda::getCurrentCUDAStream());
  }
#endif
  const at::AutoDispatchBelowADInplaceOrView guard;
  const at::Tensor values = raw_view(source, axes, 0);
  values._set_conj(conj);
  raw_view(destination, axes, 1).copy_(values);
}

void copy_values(const at::Tensor& source, const at::Tensor& destination) {
  if (!source.is_cuda() || source.is_neg() != destination.is_neg() || source.numel() == 0) {
    destination.copy_(source);
    return;
  }
  copy_stored(axes_of_copy(source, destination), 0, source, destination, source.is_conj() != destination.is_conj());
}

at::Tensor expand_scaled(const at::Tensor& view, double scale) {
#ifdef TORCHOPS_CUDA
  at::Tensor dense = at::empty_like(view);
  const strided::Axes<2> axes = strided::collapse(axes_of_copy(view, dense), strided::TO);
  if (axes.size() <= strided::kMaxRank) {
    const c10::cuda::CUDAGuard guard(view.device());
    strided::expand(axes, *engine_type(view.scalar_type()), scale, view.const_data_ptr(), dense.data_ptr(),
                    c10::cuda::getCurrentCUDAStream());
    return dense;
  }
#endif
  return view.mul(scale);
}

at::Tensor scaled_as(const at::Tensor& t, const at::Tensor& factor, at::ScalarType type) {
  if (at::areAnyTensorSubclassLike({t, factor}) || t.scalar_type() == type) return t.mul(factor).to(type);
  at::Tensor out = at::empty_like(t, type);
#ifdef TORCHOPS_CUDA
  const bool plain =
      t.scalar_type() == at::kFloat && factor.scalar_type() == at::kFloat && factor.device() == t.device();
  if (t.is_cuda() && plain && out.element_size() == 2 && t.is_contiguous() && alignment(t) == strided::kVectorBytes &&
      t.numel() != 0) {
    const c10::cuda::CUDAGuard guard(t.device());
    strided::round_scaled(t.numel(), *engine_type(type), factor.const_data_ptr<float>(), t.const_data_ptr<float>(),
                          out.data_ptr(), c10::cuda::getCurrentCUDAStream());
    return out;
  }
#endif
  return at::mul_out(out, t, factor);
}

}  // namespace torchops
