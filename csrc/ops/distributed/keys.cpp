#include "ops/distributed/keys.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "ops/runtime/schedule.h"
#include "strided/reduce/kernels.h"
#include "strided/reduce/keys.h"

namespace torchops {
namespace {

template <class Key>
void flip_as(const at::Tensor& from, const at::Tensor& to, int nan_sign) {
  const auto* source = static_cast<const Key*>(from.const_data_ptr());
  auto* destination = static_cast<Key*>(to.data_ptr());
  if (from.is_cpu()) {
    return at::parallel_for(0, from.numel(), at::internal::GRAIN_SIZE, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) destination[i] = strided::reduce::flip_key(source[i], nan_sign);
    });
  }
  target_for(from);  // raises in a CPU-only build
  if constexpr (kHasCuda)
    issue(from,
          [&](Stream stream) { strided::reduce::flip_keys(source, destination, from.numel(), nan_sign, stream); });
}

}  // namespace

void flip_keys(const at::Tensor& from, const at::Tensor& to, int nan_sign) {
  (from.element_size() == 4 ? flip_as<int32_t> : flip_as<int64_t>)(from, to, nan_sign);
}

}  // namespace torchops
