// What the product kernels' parameters are made of.
#pragma once

#include "strided/device/index.cuh"
#include "strided/gemm/kernels.h"

namespace strided::gemm {

// Operands as a kernel takes them.
template <class T>
struct Typed {
  const T* a;
  const T* b;
  T* c;
  Wide<T> alpha, beta;
  bool scales, adds;

  explicit Typed(const Operands& o)
      : a(static_cast<const T*>(o.a)),
        b(static_cast<const T*>(o.b)),
        c(static_cast<T*>(o.c)),
        alpha(from_host<Wide<T>>(o.alpha)),
        beta(from_host<Wide<T>>(o.beta)),
        scales(o.alpha != 1.0),
        adds(o.beta != 0.0) {}

  // A complex infinity times 1 + 0i is NaN, so 1 is not multiplied by.
  STRIDED_INLINE Wide<T> scaled(Wide<T> sum) const { return kIsComplex<T> && !scales ? sum : alpha * sum; }

  STRIDED_INLINE void store(int64_t offset, Wide<T> sum) const {
    c[offset] = narrow<T>(adds ? scaled(sum) + beta * widen(c[offset]) : scaled(sum));
  }
};

// An Indexer in 32 bits, and with no loop. A fourth operand is `w`.
template <int kCapacity, int N = 3>
struct ShortNest {
  Divisor32 size[kCapacity];
  int stride[kCapacity][N] = {};

  explicit ShortNest(const Axes<N>& axes) {
    for (size_t d = 0; d < axes.size(); ++d) {
      size[d] = Divisor32(axes[d].size);
      std::copy(axes[d].stride.begin(), axes[d].stride.end(), stride[d]);
    }
  }

  template <int kRank>
  STRIDED_INLINE uint4 offsets(unsigned position) const {
    uint4 at{};
#pragma unroll
    for (int d = 0; d < kRank; ++d) {
      const unsigned index = d + 1 < kRank ? size[d].split(position) : position;
      at = {at.x + index * stride[d][A], at.y + index * stride[d][B], at.z + index * stride[d][C],
            N > 3 ? at.w + index * stride[d][N - 1] : 0};
    }
    return at;
  }
};

}  // namespace strided::gemm
