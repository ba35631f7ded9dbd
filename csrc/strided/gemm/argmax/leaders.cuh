// What the kernels that keep a running maximum share. Where several blocks share a row, each result is a 64-bit key,
// the score above the complement of its column, which they raise atomically in the indices' own memory. A maximum does
// not depend on their order.
#pragma once

#include "strided/arch/numeric.cuh"
#include "strided/gemm/argmax/plan.h"
#include "strided/gemm/routes/wgmma/main_loop.cuh"

namespace strided::gemm::argmax {

using namespace wgmma;
using Key = unsigned long long;

struct Results {
  Key* keys;
  void* values;
  int64_t count;
  bool is_wide;

  STRIDED_INLINE void write(int64_t at, uint32_t ordered_score, uint32_t column) const {
    const uint32_t zero = is_wide ? 0x80000000 : 0x8000;
    const uint32_t bits = ordered_score >= zero ? ordered_score - zero : 2 * zero - ordered_score;
    if (is_wide) {
      static_cast<uint32_t*>(values)[at] = bits;
    } else {
      static_cast<uint16_t*>(values)[at] = bits;
    }
    keys[at] = column;
  }
};

struct MaxParams : MainLoop {
  Track batch, rows, columns;  // of the result
  Results results;

  // One job's best score, where a job is `width` columns.
  STRIDED_INLINE void offer(int64_t at, uint32_t ordered_score, uint32_t column, int width) const {
    if (columns.size <= width) {
      results.write(at, ordered_score, column);
    } else {
      atomicMax(results.keys + at, Key{ordered_score} << 32 | ~column);
    }
  }
};

// The kernel that applies any adjustments. It finds the maxima, or else the scores that tie with them.
void launch_adjusted(const FusedPlan& plan, const MaxParams& params, const Buffers& buffers, bool finds_ties,
                     Stream stream);

inline int64_t blocks_for(const FusedPlan& plan, const MainLoop& loop) {
  return std::min<int64_t>(loop.tiles / plan.layout.tiles_per_job, plan.blocks);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T>
constexpr uint32_t kInfinity = std::is_same_v<T, __half> ? 0x7c00 : 0x7f80;

// A half's bits in the order of the numbers, with the zeros equal and NaN above all.
template <class T>
STRIDED_INLINE uint32_t ordered(uint32_t bits) {
  const uint32_t size = bits & 0x7fff;
  return size > kInfinity<T> ? 0xffff : bits & 0x8000 ? 0x8000 - size : 0x8000 + size;
}

STRIDED_INLINE uint32_t blend(uint32_t mask, uint32_t set, uint32_t clear) { return (mask & set) | (~mask & clear); }

// A thread's running maxima of one row: one of its even columns and one of its odd ones, each in half of a word. Of a
// block it has columns 8 j + 2 (lane % 4) and the next. The epilogue is bound by its instructions, so the winning
// block's scores are kept, and searched only at the end.
template <class T>
class Leaders {
 public:
  static constexpr uint32_t kLowest = (0x8000 | kInfinity<T>)*0x10001;

  STRIDED_INLINE void take(const uint32_t (&scores)[8], uint32_t first_column) {
    const auto of_two = [&](int j) { return __hmax2_nan(pair(scores[j]), pair(scores[j + 1])); };
    const Pair top = __hmax2_nan(__hmax2_nan(of_two(0), of_two(2)), __hmax2_nan(of_two(4), of_two(6)));
    const uint32_t wins = __hgtu2_mask(top, top_) & __heq2_mask(top_, top_);
    top_ = __hmax2_nan(top_, top);
    starts_ = blend(wins, first_column * 0x10001, starts_);
#pragma unroll
    for (int j = 0; j < 8; ++j) kept_[j] = blend(wins, scores[j], kept_[j]);
  }

  // The ordered top score, above the complement of the first column that has it.
  STRIDED_INLINE uint32_t key() const {
    uint32_t places = 0;
#pragma unroll
    for (int j = 7; j >= 0; --j) {
      const Pair score = pair(kept_[j]);
      places = blend(__heq2_mask(score, top_) | __hneu2_mask(score, score), j * 0x80008, places);
    }
    const uint32_t columns = ~(starts_ + places + lane_index() % 4 * 0x20002 + 0x10000);
    const uint32_t tops = reinterpret_cast<const uint32_t&>(top_);
    return max(ordered<T>(tops & 0xffff) << 16 | (columns & 0xffff), ordered<T>(tops >> 16) << 16 | columns >> 16);
  }

 private:
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  static STRIDED_INLINE Pair pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  Pair top_ = pair(kLowest);
  uint32_t starts_ = 0, kept_[8] = {kLowest, kLowest, kLowest, kLowest, kLowest, kLowest, kLowest, kLowest};
};

#endif

}  // namespace strided::gemm::argmax
