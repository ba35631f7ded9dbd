// The epilogue that keeps a running maximum. Where several blocks share a row, each result is a 64-bit key, the rounded
// score above the complement of its column, which they raise atomically in the indices' own memory. A maximum does not
// depend on their order.
#include "strided/arch/numeric.cuh"
#include "strided/gemm/argmax/plan.h"
#include "strided/gemm/routes/wgmma/main_loop.cuh"

namespace strided::gemm::argmax {
namespace {

using namespace wgmma;
using Key = unsigned long long;

struct Results {
  Key* keys;
  uint16_t* values;
  int64_t count;

  STRIDED_INLINE void write(int64_t at, uint32_t ordered_score, uint32_t column) const {
    values[at] = ordered_score >= 0x8000 ? ordered_score - 0x8000 : 0x10000 - ordered_score;
    keys[at] = column;
  }
};

struct Params : MainLoop {
  Track batch, rows, columns;  // of the result
  Track mask_batch, mask_columns;
  const bool* mask;
  Results results;
};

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

// One block's part of a thread's two rows. Bit c of `visible` says whether the block's column c counts.
template <class T>
STRIDED_INLINE void take_block(Leaders<T> (&rows)[2], const float* sums, uint2 visible, uint32_t first_column) {
  uint32_t scores[2][8];
#pragma unroll
  for (int i = 0; i < 16; ++i) scores[i % 2][i / 2] = round_pair<T>(sums[2 * i + 1], sums[2 * i]);
  if ((visible.x & visible.y) != ~0U) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t own = (j < 4 ? visible.x : visible.y) >> lane_index() % 4 * 2;
      const uint32_t counts = spread_signs(own << 7, own << 6, j % 4);
#pragma unroll
      for (auto& row : scores) row[j] = blend(counts, row[j], Leaders<T>::kLowest);
    }
  }
  rows[0].take(scores[0], first_column);
  rows[1].take(scores[1], first_column);
}

#endif

template <class T, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) max_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  take_roles<kBlocks>(p, [&](Pipeline pipeline, int warp) {
    constexpr int kColumns = kBlocks * kSide;
    const int lane = lane_index(), width = p.tiles_per_job.value * kColumns;
    const int64_t step = p.mask_columns.strides[0];
    Sums<kBlocks> sums = {};
    for (int index = first_tile(p); index < p.tiles; index = next_job(p, index)) {
      const Tile tile(p, index);
      const Piece columns = p.columns.at(tile.column * kColumns);
      const auto* mask = reinterpret_cast<const uint8_t*>(p.mask);
      if (p.mask != nullptr)
        mask += p.mask_batch.at(tile.item).offset + p.mask_columns.at(tile.column * kColumns).offset + lane * step;
      Leaders<T> rows[2];
#pragma unroll 1
      for (int start = 0; start < width; start += kColumns) {
        // A lane's columns of the mask are on their way while the tile is multiplied.
        uint32_t shown[kColumns / 32];
#pragma unroll
        for (int group = 0; group < kColumns / 32; ++group) shown[group] = 32 * group < columns.valid - start - lane;
        if (p.mask != nullptr) {
#pragma unroll
          for (uint32_t& flag : shown) {
            if (flag != 0) flag = *mask;
            mask += 32 * step;
          }
        }
        multiply<T, kBlocks>(p, pipeline, warp, p.k_tiles, sums);
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const uint2 visible{__ballot_sync(kWholeWarp, shown[2 * b]), __ballot_sync(kWholeWarp, shown[2 * b + 1])};
          take_block(rows, sums + 32 * b, visible, start + b * kSide);
        }
      }

      // Of a row's four lanes, the first writes it and the second writes the row eight below.
      const uint32_t upper = rows[0].key(), lower = rows[1].key();
      uint32_t key = max(lane % 2 ? lower : upper, shuffle_xor(lane % 2 ? upper : lower, 1));
      key = max(key, shuffle_xor(key, 2));
      const Piece line = p.rows.at(tile.row * 2 * kSide + warp * kStrip + lane / 4 + lane % 2 * 8);
      if (lane % 4 >= 2 || line.valid <= 0) continue;
      const int64_t at = p.batch.at(tile.item).offset + line.offset + columns.offset;
      const uint32_t column = p.columns.size - columns.valid + (~key & 0xffff);
      if (p.columns.size <= width) {
        p.results.write(at, key >> 16, column);
      } else {
        atomicMax(p.results.keys + at, Key{key >> 16} << 32 | ~column);
      }
    }
  });
#else
  __trap();
#endif
}

__global__ void __launch_bounds__(kFlatThreads) decode_kernel(const __grid_constant__ Results p) {
  begin_early_kernel();
  if (global_thread() >= p.count) return;
  const Key key = p.keys[global_thread()];
  p.write(global_thread(), key >> 32, ~static_cast<uint32_t>(key));
}

template <class T>
auto kernel_for(int blocks) {
  return std::array{max_kernel<T, 1>, max_kernel<T, 2>, max_kernel<T, 3>}[blocks - 1];
}

}  // namespace

void run(const FusedPlan& plan, const Buffers& buffers, Stream stream) {
  const Product& core = plan.core;
  const Layout& layout = plan.layout;
  const int64_t items = first(core.batch).size;
  const Results results{reinterpret_cast<Key*>(buffers.indices), static_cast<uint16_t*>(buffers.values),
                        core.outputs() / core.n[0].size};
  const bool by_keys = core.n[0].size > layout.tiles_per_job * plan.tile_n;
  if (by_keys) check(cudaMemsetAsync(results.keys, 0, results.count * sizeof(Key), stream), "clearing the keys");
  const Params p{main_loop(core, layout, layout.k_tiles, buffers.a, buffers.b),
                 {core.batch, items, C},
                 {plan.rows, plan.rows_run, 0},
                 {core.n, layout.n_run, C},
                 {plan.mask_batch, items, 0},
                 {plan.mask_n, layout.n_run, 0},
                 buffers.mask,
                 results};
  const int blocks = plan.tile_n / kSide;
  launch(core.dtype == Dtype::f16 ? kernel_for<__half>(blocks) : kernel_for<__nv_bfloat16>(blocks),
         std::min<int64_t>(p.tiles / layout.tiles_per_job, plan.blocks), kThreads, layout.memory.bytes, stream, p);
  if (by_keys) launch_flat<Start::early>(decode_kernel, results.count, stream, results);
}

}  // namespace strided::gemm::argmax
