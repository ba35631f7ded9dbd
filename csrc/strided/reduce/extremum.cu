// The extrema, with their ties. A minimum is the maximum of the negated values.
#include "strided/reduce/gather.cuh"

namespace strided::reduce {
namespace {

// NaN wins.
template <class W>
STRIDED_INLINE W greater(W a, W b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<W, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || is_nan(a) ? a : b;
}

// The two ways to keep ties. `hits` has a bit for each of the elements from `position` on, and is not 0.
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
    add({static_cast<uint64_t>(__popc(hits)), static_cast<uint32_t>((position + __ffs(hits) - 1) >> format.coarseness()),
         static_cast<uint32_t>((position + 31 - __clz(hits)) >> format.coarseness())});
  }
  STRIDED_INLINE void add(const TieRange& other) {
    *this = {count + other.count, min(first, other.first), max(last, other.last)};
  }
  STRIDED_INLINE uint64_t word(const TieFormat& format) const { return format.pack(count, first, last); }
};

template <class T, class Keeper>
struct Extremum {
  using Element = T;
  using W = Wide<T>;
  struct State {
    Keeper ties;
    W best;
  };
  static constexpr bool kMarks = false;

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

  STRIDED_INLINE void absorb(State& state, const Group<T>& values, int valid, int64_t position) const {
    W v[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) v[i] = sign * widen(values[i]);
    if (!is_given()) {
      const W top = greater(greater(greater(v[0], v[1]), greater(v[2], v[3])),
                            greater(greater(v[4], v[5]), greater(v[6], v[7])));
      if (top < state.best) return;
      if (!is_nan(state.best) && top != state.best) state = {Keeper::none(), top};
    }
    if (record == nullptr) return;
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) hits |= v[i] == state.best ? 1U << i : 0;
    if (is_nan(state.best) && nan_ties) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) hits |= is_nan(v[i]) ? 1U << i : 0;
    }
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

template <class Keeper>
void gather_extremum(const Reduction& r, const Plan& plan, int sign, Selection selection, const Buffers& buffers,
                     cudaStream_t stream) {
  dispatch_ordered(r.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Extremum<T, Keeper> op{static_cast<T*>(buffers.out), buffers.record, TieFormat(r.length()),
                                 Wide<T>(sign < 0 ? -1 : 1),   sign == 0,      selection == Selection::equal_or_nan};
    gather(r, plan, op, buffers, stream);
  });
}

}  // namespace

void extremum(const Reduction& r, const Plan& plan, int sign, Selection selection, const Buffers& buffers,
              cudaStream_t stream) {
  const auto run = TieFormat(r.length()).is_mask() ? gather_extremum<TieMask> : gather_extremum<TieRange>;
  run(r, plan, sign, selection, buffers, stream);
}

}  // namespace strided::reduce
