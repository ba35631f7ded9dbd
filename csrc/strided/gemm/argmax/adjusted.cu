// The epilogue that adjusts the scores before it compares them. It keeps their maxima, or in a second pass, which
// computes the same bits, marks the scores that equal those.
//
// T is the factors' type and S the results'. Scores are held in 32-bit words: two of a half type, or one of fp32. Of a
// block's 64 columns a thread has 8 j + 2 (lane % 4) and the next, for each j below 8, in two rows.
#include "strided/gemm/argmax/leaders.cuh"

namespace strided::gemm::argmax {
namespace {

using Kind = Adjustment::Kind;

struct Step {
  Kind kind;
  bool by_row;
  float constant;
  const void* operand;
  Track batch, rows, columns;
};

struct Params : MaxParams {
  Step steps[kMostAdjustments];
  int step_count;
  int32_t *ties, *tie_counts;  // null in the pass that finds the maxima
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Arithmetic on words. Every operation rounds, as torch's does, so none may be contracted with the next.
template <class S>
struct Words {
  using Pair = std::conditional_t<std::is_same_v<S, __half>, __half2, __nv_bfloat162>;
  using Stored = uint16_t;
  static constexpr int kPerPair = 1;
  static constexpr uint32_t kLowest = Leaders<S>::kLowest;

  static STRIDED_INLINE Pair pair(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  static STRIDED_INLINE uint32_t word(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

  // The word of a pair of columns that holds `part`, from the bits of each column.
  static STRIDED_INLINE uint32_t join(uint32_t even, uint32_t odd, int /*part*/) {
    return __byte_perm(even, odd, 0x5410);
  }
  static STRIDED_INLINE uint32_t of(float value) { return round_pair<S>(value, value); }
  static STRIDED_INLINE uint32_t times(uint32_t a, uint32_t b) { return word(__hmul2_rn(pair(a), pair(b))); }
  static STRIDED_INLINE uint32_t plus(uint32_t a, uint32_t b) { return word(__hadd2_rn(pair(a), pair(b))); }
  static STRIDED_INLINE uint32_t scaled(uint32_t a, float factor) {
    return round_pair<S>(widen(pair(a).y) * factor, widen(pair(a).x) * factor);
  }
  // All ones in the half of a word that is the column's.
  static STRIDED_INLINE uint32_t equal(uint32_t a, uint32_t b, int /*part*/) { return __heq2_mask(pair(a), pair(b)); }
};

template <>
struct Words<float> {
  using Stored = uint32_t;
  static constexpr int kPerPair = 2;
  static constexpr uint32_t kLowest = 0xff800000;

  static STRIDED_INLINE uint32_t join(uint32_t even, uint32_t odd, int part) { return part == 0 ? even : odd; }
  static STRIDED_INLINE uint32_t of(float value) { return __float_as_uint(value); }
  static STRIDED_INLINE uint32_t times(uint32_t a, uint32_t b) { return scaled(a, __uint_as_float(b)); }
  static STRIDED_INLINE uint32_t plus(uint32_t a, uint32_t b) {
    return of(__fadd_rn(__uint_as_float(a), __uint_as_float(b)));
  }
  static STRIDED_INLINE uint32_t scaled(uint32_t a, float factor) { return of(__fmul_rn(__uint_as_float(a), factor)); }
  static STRIDED_INLINE uint32_t equal(uint32_t a, uint32_t b, int part) {
    return __uint_as_float(a) == __uint_as_float(b) ? 0xffffU << 16 * part : 0;
  }
};

// A thread's part of one row of a block.
template <class S>
using Row = uint32_t[8 * Words<S>::kPerPair];

// A thread's running maximum of one row. Its key is the ordered score above the complement of the first column that has
// it.
template <class S>
struct Best : Leaders<S> {
  STRIDED_INLINE Key key() const {
    const uint32_t narrow_key = Leaders<S>::key();
    return Key{narrow_key >> 16} << 32 | narrow_key | 0xffff0000;
  }
};

template <>
struct Best<float> {
  float top = -INFINITY;
  uint32_t column = 0;

  STRIDED_INLINE void take(const Row<float>& scores, uint32_t first_column) {
#pragma unroll
    for (int w = 0; w < 16; ++w) {
      const float score = __uint_as_float(scores[w]);
      if (!(score <= top) && top == top) top = score, column = first_column + w / 2 * 8 + w % 2;
    }
  }

  STRIDED_INLINE Key key() const {
    constexpr uint32_t kZero = 0x80000000;
    const uint32_t bits = __float_as_uint(top), size = bits & ~kZero;
    const uint32_t ordered = top != top ? ~0U : bits & kZero ? kZero - size : kZero + size;
    return Key{ordered} << 32 | ~(column + lane_index() % 4 * 2);
  }
};

template <class S>
STRIDED_INLINE uint32_t load_operand(const Step& step, int64_t at) {
  if (step.kind == Kind::fill) return static_cast<const uint8_t*>(step.operand)[at];
  return static_cast<const typename Words<S>::Stored*>(step.operand)[at];
}

template <class T, class S>
STRIDED_INLINE void round_block(Row<S> (&scores)[2], const float* sums) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const uint32_t pair = round_pair<T>(sums[2 * i + 1], sums[2 * i]);
    if constexpr (kIsHalf<S>) {
      scores[i % 2][i / 2] = pair;
    } else {
      scores[i % 2][i / 2 * 2] = __float_as_uint(widen(Words<T>::pair(pair).x));
      scores[i % 2][i / 2 * 2 + 1] = __float_as_uint(widen(Words<T>::pair(pair).y));
    }
  }
}

// `first` and `second` are the operand at the thread's two rows, or at the block's columns 2 lane and 2 lane + 1.
template <class S>
STRIDED_INLINE void adjust_block(Row<S> (&scores)[2], const Step& step, uint32_t first, uint32_t second) {
  using W = Words<S>;
  constexpr int kWords = 8 * W::kPerPair;
  const auto combine = [&](uint32_t a, uint32_t b, auto with) {
    if (step.by_row) {
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        scores[0][w] = with(scores[0][w], W::join(a, a, 0));
        scores[1][w] = with(scores[1][w], W::join(b, b, 0));
      }
      return;
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint32_t operand = shuffle(W::join(a, b, w % W::kPerPair), w / W::kPerPair * 4 + lane_index() % 4);
      scores[0][w] = with(scores[0][w], operand);
      scores[1][w] = with(scores[1][w], operand);
    }
  };
  if (step.kind == Kind::multiply) {
    combine(first, second, [](uint32_t score, uint32_t factor) { return W::times(score, factor); });
  } else if (step.kind == Kind::add) {
    combine(first, second, [](uint32_t score, uint32_t term) { return W::plus(score, term); });
  } else if (step.kind == Kind::fill) {
    const uint32_t filler = W::of(step.constant);
    combine(first != 0 ? ~0U : 0, second != 0 ? ~0U : 0,
            [=](uint32_t score, uint32_t shown) { return blend(shown, score, filler); });
  } else {
#pragma unroll
    for (int w = 0; w < 2 * kWords; ++w) scores[w % 2][w / 2] = W::scaled(scores[w % 2][w / 2], step.constant);
  }
}

template <class S>
STRIDED_INLINE void hide_padding(Row<S> (&scores)[2], int valid) {
  using W = Words<S>;
#pragma unroll
  for (int w = 0; w < 8 * W::kPerPair; ++w) {
    const int left = valid - w / W::kPerPair * 8 - lane_index() % 4 * 2;
    const uint32_t inside = W::join(left > 0 ? ~0U : 0, left > 1 ? ~0U : 0, w % W::kPerPair);
    for (auto& row : scores) row[w] = blend(inside, row[w], W::kLowest);
  }
}

// A block's ties make two words in each row. The four lanes that share two rows get one word each: that of row lane % 2
// and of half lane % 4 / 2 of the columns.
template <class S>
STRIDED_INLINE uint32_t tie_word(const Row<S> (&scores)[2], const uint32_t (&tops)[2], int valid) {
  using W = Words<S>;
  const int lane = lane_index();
  uint32_t bits[2][2] = {};
#pragma unroll
  for (int w = 0; w < 8 * W::kPerPair; ++w) {
    const int j = w / W::kPerPair;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      bits[r][j / 4] |= W::equal(scores[r][w], tops[r], w % W::kPerPair) & 0x10001 << j % 4 * 4;
  }
  const auto exchange = [&](uint32_t low, uint32_t high, int distance) {
    return (lane & distance ? high : low) | shuffle_xor(lane & distance ? low : high, distance);
  };
  const auto of_half = [&](int half) { return exchange(bits[0][half] << lane % 4, bits[1][half] << lane % 4, 1); };
  const uint32_t low = of_half(0), high = of_half(1);
  const int inside = min(max(valid - lane % 4 / 2 * kTiesPerWord, 0), kTiesPerWord);
  return exchange(low, high, 2) & (((1U << (inside + 1) / 2) - 1) | ((1U << inside / 2) - 1) << 16);
}

#endif

template <class T, class S, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) adjusted_max_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  take_roles<kBlocks>(p, [&](Pipeline pipeline, int warp) {
    constexpr int kColumns = kBlocks * kSide;
    const int lane = lane_index(), width = p.tiles_per_job.value * kColumns;
    Sums<kBlocks> sums = {};
    for (int index = first_tile(p); index < p.tiles; index = next_job(p, index)) {
      const Tile tile(p, index);
      const int upper_row = tile.row * 2 * kSide + warp * kStrip + lane / 4;
      const Piece columns = p.columns.at(tile.column * kColumns);
      const int first_column = p.columns.size - columns.valid;
      // A lane answers for the upper row if it is even, and for the row eight below if it is odd.
      const Piece line = p.rows.at(upper_row + lane % 2 * 8);
      const int64_t at = p.batch.at(tile.item).offset + line.offset + columns.offset;
      uint32_t top = 0;
      if (p.ties != nullptr && line.valid > 0)
        top = static_cast<const typename Words<S>::Stored*>(p.results.values)[at];
      int64_t offsets[kMostAdjustments];
#pragma unroll
      for (int s = 0; s < kMostAdjustments; ++s) {
        const Step& step = p.steps[s];
        if (s >= p.step_count) break;
        offsets[s] = step.batch.at(tile.item).offset + step.columns.at(tile.column * kColumns).offset +
                     (step.by_row ? step.rows.at(upper_row + lane % 2 * 8).offset : 2 * lane * step.columns.strides[0]);
      }

      Best<S> best[2];
      int tie_count = 0;
#pragma unroll 1
      for (int start = 0; start < width; start += kColumns) {
        const int valid = columns.valid - start;
        // The operands are on their way while the tile is multiplied.
        uint32_t operands[kMostAdjustments][2 * kBlocks] = {};
#pragma unroll
        for (int s = 0; s < kMostAdjustments; ++s) {
          const Step& step = p.steps[s];
          if (s >= p.step_count) break;
          if (step.kind == Kind::scale) continue;
          if (step.by_row) {
            if (line.valid > 0) operands[s][0] = load_operand<S>(step, offsets[s]);
            continue;
          }
#pragma unroll
          for (int i = 0; i < 2 * kBlocks; ++i) {
            const int column = i / 2 * kSide + i % 2;
            if (column + 2 * lane < valid)
              operands[s][i] = load_operand<S>(step, offsets[s] + (start + column) * step.columns.strides[0]);
          }
        }
        multiply<T, kBlocks>(p, pipeline, warp, p.k_tiles, sums);
        const auto of_row = [&](uint32_t value, int row) { return shuffle(value, row, 2); };
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          Row<S> scores[2];
          round_block<T, S>(scores, sums + 32 * b);
#pragma unroll
          for (int s = 0; s < kMostAdjustments; ++s) {
            if (s >= p.step_count) break;
            uint32_t first = operands[s][2 * b], second = operands[s][2 * b + 1];
            if (p.steps[s].by_row) first = of_row(operands[s][0], 0), second = of_row(operands[s][0], 1);
            adjust_block<S>(scores, p.steps[s], first, second);
          }
          if (p.ties == nullptr) {
            if (valid < (b + 1) * kSide) hide_padding<S>(scores, valid - b * kSide);
            best[0].take(scores[0], start + b * kSide);
            best[1].take(scores[1], start + b * kSide);
            continue;
          }
          const uint32_t both = Words<S>::join(top, top, 0), tops[2] = {of_row(both, 0), of_row(both, 1)};
          const uint32_t word = tie_word<S>(scores, tops, valid - b * kSide);
          const int column = b * kSide + lane % 4 / 2 * kTiesPerWord;
          if (line.valid > 0 && column < valid)
            p.ties[at * ceil_div(p.columns.size, kTiesPerWord) + (first_column + start + column) / kTiesPerWord] = word;
          tie_count += __popc(word);
        }
      }

      if (p.ties != nullptr) {
        if (line.valid > 0 && tie_count != 0) atomicAdd(p.tie_counts + at, tie_count);
        continue;
      }
      const Key upper = best[0].key(), lower = best[1].key();
      Key key = max(lane % 2 ? lower : upper, shuffle_xor(lane % 2 ? upper : lower, 1));
      key = max(key, shuffle_xor(key, 2));
      if (lane % 4 < 2 && line.valid > 0) p.offer(at, key >> 32, first_column + ~static_cast<uint32_t>(key), width);
    }
  });
#else
  __trap();
#endif
}

template <class T>
auto kernel_for(bool widens, int blocks) {
  const std::array narrow{adjusted_max_kernel<T, T, 1>, adjusted_max_kernel<T, T, 2>, adjusted_max_kernel<T, T, 3>};
  const std::array wide{adjusted_max_kernel<T, float, 1>, adjusted_max_kernel<T, float, 2>,
                        adjusted_max_kernel<T, float, 3>};
  return (widens ? wide : narrow)[blocks - 1];
}

}  // namespace

void launch_adjusted(const FusedPlan& plan, const MaxParams& params, const Buffers& buffers, bool finds_ties,
                     Stream stream) {
  const auto step = [&](size_t s) -> Step {
    const PlacedAdjustment a = s < plan.adjustments.size() ? plan.adjustments[s] : PlacedAdjustment{};
    return {a.kind,
            a.by_row,
            static_cast<float>(a.constant),
            buffers.operands[s],
            {a.batch, first(plan.core.batch).size, 0},
            {a.rows, plan.rows_run, 0},
            {a.columns, plan.layout.n_run, 0}};
  };
  static_assert(kMostAdjustments == 4);
  const Params p{params,
                 {step(0), step(1), step(2), step(3)},
                 static_cast<int>(plan.adjustments.size()),
                 finds_ties ? buffers.ties : nullptr,
                 buffers.tie_counts};
  const int blocks = plan.tile_n / kSide;
  launch(plan.core.dtype == Dtype::f16 ? kernel_for<__half>(plan.widens, blocks)
                                       : kernel_for<__nv_bfloat16>(plan.widens, blocks),
         blocks_for(plan, p), kThreads, plan.layout.memory.bytes, stream, p);
}

}  // namespace strided::gemm::argmax
