// What every main loop, and split-K's finisher, makes of a finished sum.
#pragma once

#include "strided/device/index.cuh"
#include "strided/gemm/plan.h"

namespace strided::gemm {

// alpha * sum + beta * addend, in the accumulator type W. A kernel fetches the addends in whatever way suits its tiles.
template <class W>
struct Epilogue {
  const void* addend;   // at the result's offsets, or if it is a bias at those of its columns
  int64_t bias_stride;  // from one item's bias to the next
  W alpha, beta;
  bool scales, adds, is_bias;

  explicit Epilogue(const Operands& o)
      : addend(o.bias != nullptr     ? o.bias
               : o.addend != nullptr ? o.addend
                                     : o.c),
        bias_stride(o.bias_stride),
        alpha(from_host<W>(o.alpha)),
        beta(from_host<W>(o.bias != nullptr ? 1.0 : o.beta)),
        scales(o.alpha != 1.0),
        adds(o.bias != nullptr || o.beta != 0.0),
        is_bias(o.bias != nullptr) {}

  // A complex infinity times 1 + 0i is NaN, so 1 is not multiplied by.
  STRIDED_INLINE W scaled(W sum) const { return kIsComplex<W> && !scales ? sum : alpha * sum; }

  template <class T>
  STRIDED_INLINE W added(W sum, T term) const {
    return scaled(sum) + (kIsComplex<W> && is_bias ? widen(term) : beta * widen(term));
  }
};

// Operands as a kernel takes them.
template <class T>
struct Typed : Epilogue<Wide<T>> {
  const T* a;
  const T* b;
  T* c;

  explicit Typed(const Operands& o)
      : Epilogue<Wide<T>>(o), a(static_cast<const T*>(o.a)), b(static_cast<const T*>(o.b)), c(static_cast<T*>(o.c)) {}

  STRIDED_INLINE const T* addends() const { return static_cast<const T*>(this->addend); }

  STRIDED_INLINE void store(int64_t offset, Wide<T> sum, int64_t addend_offset) const {
    c[offset] = narrow<T>(this->adds ? this->added(sum, addends()[addend_offset]) : this->scaled(sum));
  }
  STRIDED_INLINE void store(int64_t offset, Wide<T> sum) const { store(offset, sum, offset); }
};

}  // namespace strided::gemm
