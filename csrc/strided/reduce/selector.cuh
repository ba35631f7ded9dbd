// Reads a record: which elements of a result get a share of its gradient, and how much.
#pragma once

#include "strided/device/index.cuh"
#include "strided/reduce/kernels.h"

namespace strided::reduce {

// The low n bits, for n up to 32.
STRIDED_INLINE unsigned low_bits(int n) { return __funnelshift_lc(~0U, 0, n); }

template <class T>
struct Selector {
  const T* x;
  const T* out;
  const T* grad;
  const void* record;
  TieFormat format;
  Selection selection;
  int64_t length;

  // One result's part of the record.
  struct Entry {
    uint64_t word;
    T share;
    bool everywhere;  // a NaN result of amax or amin
  };

  Selector(const Reduction& r, Selection selects, const Buffers& b)
      : x(static_cast<const T*>(b.x)),
        out(static_cast<const T*>(b.out)),
        grad(static_cast<const T*>(b.grad)),
        record(b.record),
        format(r.length(), selects),
        selection(selects),
        length(r.length()) {}

  // Complex numbers have no order, so they only come from nansum, and integers have no NaN, so they never do.
  STRIDED_INLINE bool by_bits() const {
    return kIsComplex<T> || (!std::is_integral_v<T> && selection == Selection::not_nan);
  }

  // The first n entries, at offsets_of(i) in the result and the incoming gradient. Choosing the words' width once, and
  // decoding later, keeps all of the reads in flight together.
  template <int N, class OffsetsOf>
  STRIDED_INLINE void fetch(Entry (&entries)[N], OffsetsOf offsets_of, int n = N) const {
#pragma unroll
    for (int i = 0; i < N; ++i) entries[i] = {0, i < n ? grad[offsets_of(i)[1]] : T{}, false};
    if (by_bits()) return;
    format.with_words(record, [&](const auto* words) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < n) entries[i].word = words[offsets_of(i)[0]];
      }
    });
  }

  STRIDED_INLINE Entry entry(int64_t out_offset, int64_t grad_offset) const {
    Entry only[1];
    fetch(only, [&](int) { return Offsets<2>{out_offset, grad_offset}; });
    return decode(only[0]);
  }

  STRIDED_INLINE Entry decode(Entry e) const {
    if constexpr (!kIsComplex<T>) {
      if (by_bits()) return e;
      if (format.is_index()) return {e.word < length ? format.from_index(e.word) : 0, e.share, false};
      const int64_t count = format.is_mask() ? __popcll(e.word) : format.unpack(e.word).count;
      if (count > 1) e.share = narrow<T>(widen(e.share) / static_cast<Wide<T>>(count));
      if constexpr (!std::is_integral_v<T>) {
        e.everywhere = count == 0 && selection == Selection::equal;
        if (e.everywhere) e.share = narrow<T>(NAN);
      }
    }
    return e;
  }

  // Every position from the first to the last ties, as after a ReLU that passed nothing.
  STRIDED_INLINE bool is_run(const Ties& ties) const { return ties.count == min(ties.last + 1, length) - ties.first; }

  // Whether the record leaves it to x to say which of n elements tie.
  STRIDED_INLINE bool needs_x(const Entry& e, int64_t position, int n) const {
    if (by_bits() || format.is_mask() || e.word == 0) return false;
    const Ties ties = format.unpack(e.word);
    return !format.is_complete(ties) && !is_run(ties) && position <= ties.last && position + n > ties.first;
  }

  // Whether the record alone shows that none of n elements is selected.
  STRIDED_INLINE bool excludes(const Entry& e, int64_t position, int n) const {
    if (by_bits() || format.is_mask() || e.word == 0) return false;
    const Ties ties = format.unpack(e.word);
    return position > ties.last || position + n <= ties.first;
  }

  STRIDED_INLINE bool ties_with(T value, T result) const {
    if constexpr (kIsComplex<T>) {
      return false;
    } else {
      // Not short-circuited, so that it compiles to no branch.
      return (widen(value) == widen(result)) | (is_nan(widen(value)) & is_nan(widen(result)));
    }
  }

  // A bit for each of n <= 32 consecutive positions of an extremum, unless needs_x.
  STRIDED_INLINE unsigned ties(const Entry& e, int64_t position, int n) const {
    if (e.word == 0) return e.everywhere ? low_bits(n) : 0;
    if (format.is_mask()) return static_cast<unsigned>(e.word >> position) & low_bits(n);
    const Ties ends = format.unpack(e.word);
    if (ends.count > 2 || format.coarseness() != 0) {
      const auto before = [&](int64_t end) { return low_bits(max(int64_t{0}, min(end - position, int64_t{n}))); };
      return before(ends.last + 1) & ~before(ends.first);
    }
    const uint64_t first = ends.first - position, last = ends.last - position;
    return (first < n ? 1U << first : 0) | (last < n ? 1U << last : 0);
  }

  // A bit for each of n <= 8 elements, from `dense` on, that is not NaN.
  STRIDED_INLINE unsigned numbers(int64_t dense, int n) const {
    const uint8_t* bytes = static_cast<const uint8_t*>(record) + (dense >> 3);
    const int skew = dense & 7;
    return ~((bytes[0] | (skew + n > 8 ? bytes[1] << 8 : 0)) >> skew) & low_bits(n);
  }

  // Either of those, for n <= 8 elements that are consecutive in position and in dx.
  STRIDED_INLINE unsigned hits(const Entry& e, int64_t position, int64_t dense, int n) const {
    return by_bits() ? numbers(dense, n) : ties(e, position, n);
  }
};

}  // namespace strided::reduce
