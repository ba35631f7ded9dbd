// The extrema, with their ties. A minimum is the maximum of the negated values.
#pragma once

#include "strided/arch/numeric.cuh"
#include "strided/reduce/group.cuh"

namespace strided::reduce {

// NaN wins.
template <class W>
STRIDED_INLINE W greater(W a, W b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<W, float>) return arch::max_or_nan(a, b);
#endif
  return a > b || is_nan(a) ? a : b;
}

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// The greatest of a group, after multiplying by a sign. Half types go two to an instruction: widening each first
// would leave the kernel waiting for arithmetic rather than for memory.
template <class T>
STRIDED_INLINE Wide<T> greatest(const Group<T>& values, Wide<T> sign) {
  if constexpr (kIsHalf<T>) {
    uint32_t words[kGroup / 2];
    Pair<T> pairs[kGroup / 2];
    memcpy(words, values, sizeof words);
#pragma unroll
    for (uint32_t& word : words) word ^= sign < 0 ? 0x80008000 : 0;
    memcpy(pairs, words, sizeof words);
    const Pair<T> top = __hmax2_nan(__hmax2_nan(pairs[0], pairs[1]), __hmax2_nan(pairs[2], pairs[3]));
    return widen(__hmax_nan(top.x, top.y));
  } else {
    const auto two = [&](int i) { return greater(sign * values[i], sign * values[i + 1]); };
    return greater(greater(two(0), two(2)), greater(two(4), two(6)));
  }
}

// A bit for each of a group that equals `target`.
template <class T>
STRIDED_INLINE unsigned equal_bits(const Group<T>& values, T target) {
  unsigned bits = 0;
  if constexpr (kIsHalf<T>) {
#pragma unroll
    for (int i = 0; i < kGroup; i += 2)
      bits |= __heq2_mask(Pair<T>(values[i], values[i + 1]), Pair<T>(target, target)) & 0x20001U << i;
    return (bits | bits >> 16) & 0xff;
  } else {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) bits |= values[i] == target ? 1U << i : 0;
    return bits;
  }
}

// The ways to keep ties. `hits` has a bit for each of the elements from `position` on, and is not 0.
struct TieMask {
  uint64_t bits;

  static STRIDED_INLINE TieMask none() { return {0}; }
  STRIDED_INLINE void add(unsigned hits, int64_t position, const TieFormat&) { bits |= uint64_t{hits} << position; }
  STRIDED_INLINE void add(const TieMask& other) { bits |= other.bits; }
  STRIDED_INLINE uint64_t word(const TieFormat&) const { return bits; }
};

struct TieRange {
  uint64_t count;
  uint32_t first, last;

  static STRIDED_INLINE TieRange none() { return {0, UINT32_MAX, 0}; }
  STRIDED_INLINE void add(unsigned hits, int64_t position, const TieFormat& format) {
    // Coarse positions are only bounds, so the group's start will do for the first.
    const int shift = format.coarseness();
    const auto start = static_cast<uint32_t>(position >> shift);
    add({static_cast<uint64_t>(__popc(hits)), shift != 0 ? start : start + __ffs(hits) - 1,
         shift != 0 ? static_cast<uint32_t>((position + 31 - __clz(hits)) >> shift) : start + 31 - __clz(hits)});
  }
  STRIDED_INLINE void add(const TieRange& other) {
    *this = {count + other.count, min(first, other.first), max(last, other.last)};
  }
  STRIDED_INLINE uint64_t word(const TieFormat& format) const { return format.pack(count, first, last); }
};

struct FirstTie {
  uint32_t first;

  static STRIDED_INLINE FirstTie none() { return {UINT32_MAX}; }
  STRIDED_INLINE void add(unsigned hits, int64_t position, const TieFormat&) {
    add({static_cast<uint32_t>(position) + __ffs(hits) - 1});
  }
  STRIDED_INLINE void add(const FirstTie& other) { first = min(first, other.first); }
  STRIDED_INLINE uint64_t word(const TieFormat&) const { return first; }
};

template <class T, class Keeper>
struct Extremum {
  using Element = T;
  using W = Wide<T>;
  struct State {
    Keeper ties;
    W best;
  };
  static constexpr bool kInTurn = true, kMarks = false, kPrefetches = kIsHalf<T>;

  T* out;
  void* record;
  TieFormat format;
  W sign;
  bool given, nan_ties;

  // Integer extrema are only ever given.
  STRIDED_INLINE bool is_given() const { return std::is_integral_v<T> || given; }
  STRIDED_INLINE T pad(T first) const { return first; }

  STRIDED_INLINE State start(int64_t offset) const {
    if (is_given()) return {Keeper::none(), widen(out[offset])};
    if constexpr (!std::is_integral_v<T>) return {Keeper::none(), W(-INFINITY)};
    return {};
  }

  STRIDED_INLINE void raise(State& state, W top) const {
    if (!(top <= state.best) && !is_nan(state.best)) state = {Keeper::none(), top};
  }

  // Once the lanes agree on the best so far, few of their groups have any ties to look for.
  template <int N>
  STRIDED_INLINE void preview(State& state, const Group<T> (&groups)[N], const int (&valid)[N], int lanes) const {
    if (is_given()) return;
    W top = state.best;
#pragma unroll
    for (int u = 0; u < N; ++u) top = valid[u] > 0 ? greater(top, greatest(groups[u], sign)) : top;
    for (int distance = lanes / 2; distance > 0; distance /= 2) top = greater(top, shuffle_xor(top, distance));
    raise(state, top);
  }

  STRIDED_INLINE void absorb(State& state, const Group<T>& values, int valid, int64_t position) const {
    if (!is_given()) {
      const W top = greatest(values, sign);
      if (top < state.best) return;
      raise(state, top);
    }
    if (record == nullptr) return;
    unsigned hits = equal_bits(values, narrow<T>(sign * state.best));
    if (is_nan(state.best) && nan_ties) hits = nan_bits(values);
    hits &= (1U << valid) - 1;
    if (hits != 0) state.ties.add(hits, position, format);
  }

  STRIDED_INLINE State merge(State a, const State& b) const {
    const W top = greater(a.best, b.best);
    if (a.best != top && !is_nan(a.best)) return b;
    if (b.best == top || is_nan(b.best)) a.ties.add(b.ties);
    return a;
  }

  STRIDED_INLINE void finish(const State& state, int64_t offset) const {
    if (!is_given()) out[offset] = narrow<T>(sign * state.best);
    if (record != nullptr) format.store(record, offset, state.ties.word(format));
  }
};

}  // namespace strided::reduce
