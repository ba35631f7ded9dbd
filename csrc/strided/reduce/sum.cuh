// The functor of sum, mean and nansum.
#pragma once

#include "strided/reduce/states.cuh"

namespace strided::reduce {

template <class T, bool kWritesRecord>
struct Sum {
  using Element = T;
  using State = Wide<T>;
  static constexpr bool kInTurn = kWritesRecord, kMarks = kWritesRecord, kPrefetches = false;

  void* out;
  uint8_t* record;
  SumOptions options;
  double length;

  STRIDED_INLINE State start(int64_t) const { return {}; }
  STRIDED_INLINE T pad(T) const { return {}; }
  STRIDED_INLINE State merge(State a, State b) const { return a + b; }
  STRIDED_INLINE void mark(const Group<T>& values, int64_t dense) const { record[dense >> 3] = nan_bits(values); }

  template <int N>
  STRIDED_INLINE void preview(State&, const Group<T> (&)[N], const int (&)[N], int) const {}

  STRIDED_INLINE bool skips_nan() const { return kMarks || options.skips_nan; }
  STRIDED_INLINE State term(T value) const { return skips_nan() && is_nan(widen(value)) ? State{} : widen(value); }

  STRIDED_INLINE void absorb(State& state, const Group<T>& values, int, int64_t) const {
    State v[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) v[i] = widen(values[i]);
    // One test for the group, so that a plain sum pays for none of its elements.
    if (skips_nan()) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) v[i] = term(values[i]);
    }
    state += ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
  }

  STRIDED_INLINE void finish(State state, int64_t offset) const {
    if (options.averages) {
      if constexpr (kIsComplex<T>) {
        state = {state.re / decltype(state.re)(length), state.im / decltype(state.re)(length)};
      } else {
        state /= State(length);
      }
    }
    if (options.wide_result) {
      static_cast<State*>(out)[offset] = state;
    } else {
      static_cast<T*>(out)[offset] = narrow<T>(state);
    }
  }
};

}  // namespace strided::reduce
