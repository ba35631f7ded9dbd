// The autocast kernels of operators that run in the lower precision, or in fp32.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/support/operator.h"

namespace torchops {

// Casts to whichever dtype autocast has at the time of the call.
template <class Op, at::DeviceType kDevice, class Signature = decltype(Op::kernel)>
struct Autocast;

template <class Op, at::DeviceType kDevice, class Result, class... Args>
struct Autocast<Op, kDevice, Result(Args...)> {
  static Result kernel(Args... args) {
    const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
    return call<Op>(at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), args, kDevice)...);
  }
};

// On the CPU, torch's autocast gives its factorisations fp32.
template <class Op, class Signature = decltype(Op::kernel)>
struct InFloat;

template <class Op, class Result, class... Args>
struct InFloat<Op, Result(Args...)> {
  static Result kernel(Args... args) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCPU);
    return call<Op>(at::autocast::cached_cast(at::kFloat, args, at::kCPU)...);
  }
};

template <class... Ops>
void define_in_float(torch::Library& library) {
  (library.impl(Ops::name, torch::dispatch(c10::DispatchKey::AutocastCPU, &InFloat<Ops>::kernel)), ...);
}

template <class Op, at::DeviceType kDevice>
void define_autocast(torch::Library& library) {
  library.impl(Op::name, torch::dispatch(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice),
                                         &Autocast<Op, kDevice>::kernel));
}

}  // namespace torchops
