// The functor of logsumexp: a running maximum, and the sum of exponentials relative to it.
#pragma once

#include "strided/reduce/functors/extremum.cuh"

namespace strided::reduce {

// For elements of type T. The fast one is off by a few units of fp32's last place, which a half type cannot show.
template <class T>
STRIDED_INLINE Wide<T> exponential(Wide<T> value) {
  if constexpr (kIsHalf<T>) {
    return __expf(value);
  } else {
    return exp(value);
  }
}

template <class T>
struct LogSumExp {
  using Element = T;
  using W = Wide<T>;
  struct State {
    W top, sum;
  };
  static constexpr bool kInTurn = true, kMarks = false, kPrefetches = kIsHalf<T>;

  void* out;
  bool wide_result;

  STRIDED_INLINE State start(int64_t) const { return {W(-INFINITY), 0}; }
  STRIDED_INLINE T pad(T) const { return narrow<T>(-INFINITY); }

  template <int N>
  STRIDED_INLINE void preview(State&, const Group<T> (&)[N], const int (&)[N], int) const {}

  // A state's sum, relative to a top that is no less. Equal infinities have no difference.
  STRIDED_INLINE W sum_under(const State& state, W top) const {
    return state.sum * exponential<T>(state.top == top ? 0 : state.top - top);
  }

  STRIDED_INLINE void absorb(State& state, const Group<T>& values, int, int64_t) const {
    const W top = greater(state.top, greatest(values, W(1)));
    const W shift = isinf(top) ? 0 : top;
    const auto two = [&](int i) {
      return exponential<T>(widen(values[i]) - shift) + exponential<T>(widen(values[i + 1]) - shift);
    };
    state = {top, sum_under(state, top) + ((two(0) + two(2)) + (two(4) + two(6)))};
  }

  STRIDED_INLINE State merge(const State& a, const State& b) const {
    const W top = greater(a.top, b.top);
    return {top, sum_under(a, top) + sum_under(b, top)};
  }

  STRIDED_INLINE void finish(const State& state, int64_t offset) const {
    const W result = state.top + log(state.sum);
    if (wide_result) {
      static_cast<W*>(out)[offset] = result;
    } else {
      static_cast<T*>(out)[offset] = narrow<T>(result);
    }
  }
};

}  // namespace strided::reduce
