// The epilogue that keeps a running maximum. Each result is a 64-bit key, the rounded score above the complement of its
// column, which tiles raise atomically in the indices' own memory. A maximum does not depend on their order.
#include "strided/arch/numeric.cuh"
#include "strided/gemm/argmax/plan.h"
#include "strided/gemm/routes/wgmma/main_loop.cuh"

namespace strided::gemm::argmax {
namespace {

using namespace wgmma;
using Key = unsigned long long;

struct Params : MainLoop {
  Track batch, rows, columns;  // of the result
  Track mask_batch, mask_columns;
  const bool* mask;
  Key* keys;
};

template <class T>
constexpr uint32_t kInfinity = std::is_same_v<T, __half> ? 0x7c00 : 0x7f80;

// A half's bits in the order of the numbers, with the zeros equal and NaN above all.
template <class T>
STRIDED_INLINE uint32_t ordered(uint32_t bits) {
  const uint32_t size = bits & 0x7fff;
  return size > kInfinity<T> ? 0xffff : bits & 0x8000 ? 0x8000 - size : 0x8000 + size;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One block's part of two rows. A thread has columns 8 j + 2 (lane % 4) and the next, for j up to 8, and bit c of
// `visible` says whether the block's column c counts. Gives each row's ordered score above 63 less its first column.
template <class T>
STRIDED_INLINE void best_of_block(const float* sums, uint64_t visible, uint32_t (&best)[2]) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  constexpr uint32_t kLowest = (0x8000 | kInfinity<T>)*0x10001;
  const auto pair = [](uint32_t bits) { return reinterpret_cast<const Pair&>(bits); };
  const int first = lane_index() % 4 * 2;
  uint32_t scores[2][8];
#pragma unroll
  for (int i = 0; i < 16; ++i) scores[i % 2][i / 2] = round_pair<T>(sums[2 * i + 1], sums[2 * i]);
  if (~visible != 0) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t two = static_cast<uint32_t>(visible >> j / 4 * 32) >> first >> j % 4 * 8;
      const uint32_t kept = (two & 1) * 0xffff + (two & 2) * 0x7fff8000;
#pragma unroll
      for (int row = 0; row < 2; ++row) scores[row][j] = (scores[row][j] & kept) | (kLowest & ~kept);
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Pair top = pair(scores[row][0]);
#pragma unroll
    for (int j = 1; j < 8; ++j) top = __hmax2_nan(top, pair(scores[row][j]));
    top = __hmax2_nan(top, __lowhigh2highlow(top));
    // A bit for each of the thread's scores that is the top, with the first column highest: odd columns in the high
    // half.
    uint32_t hits = 0;
    if (__hisnan(top.x)) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        hits |= __hneu2_mask(pair(scores[row][j]), pair(scores[row][j])) & 0x40008000U >> 2 * j;
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) hits |= __heq2_mask(pair(scores[row][j]), top) & 0x40008000U >> 2 * j;
    }
    const int place = __clz(hits | hits << 16);
    best[row] = ordered<T>(reinterpret_cast<const uint16_t&>(top.x)) << 6 | 63 - (place / 2 * 8 + place % 2 + first);
  }
}

#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1) max_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  take_roles<kTileBlocks>(p, [&](Pipeline pipeline, int warp) {
    static_assert(kTileBlocks <= 4);
    const int lane = lane_index();
    for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
      const Tile tile(p, index);
      const int start = tile.column * kTileBlocks * kSide;
      // Lane b of every four finds block b, since finding them in turn would take longer than a short product.
      const Piece block = p.columns.at(start + lane % 4 * kSide);
      // Of a row's four lanes, the first writes it and the second writes the row eight below.
      const Piece line = p.rows.at(tile.row * 2 * kSide + warp * kStrip + lane / 4 + lane % 2 * 8);
      Key* keys = p.keys + p.batch.at(tile.item).offset + line.offset;
      // A lane's eight columns of that block's mask are on their way while the tile is multiplied.
      const int first_shown = lane / 4 * 8;
      uint8_t shown[8];
      if (p.mask != nullptr) {
        const bool* mask =
            p.mask + p.mask_batch.at(tile.item).offset + p.mask_columns.at(start + lane % 4 * kSide).offset;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          shown[i] = first_shown + i < block.valid ? mask[(first_shown + i) * p.mask_columns.strides[0]] : 0;
      }
      Sums<kTileBlocks> sums;
      multiply<T, kTileBlocks>(p, pipeline, warp, tile, sums);

      uint64_t visible = block.valid >= kSide ? ~0ULL : (1ULL << max(block.valid, 0)) - 1;
      if (p.mask != nullptr) {
        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) bits |= (shown[i] != 0) << i;
        visible = uint64_t{bits} << first_shown;
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) visible |= shuffle_xor(visible, distance);
      }
      uint32_t running[2] = {};  // the ordered score, above 255 less the column within the tile
#pragma unroll
      for (int b = 0; b < kTileBlocks; ++b) {
        const int valid = shuffle(block.valid, b);
        if (valid <= 0) break;
        uint32_t best[2];
        best_of_block<T>(sums + 32 * b, shuffle(visible, b), best);
#pragma unroll
        for (int row = 0; row < 2; ++row)
          running[row] = max(running[row], best[row] >> 6 << 8 | (3 - b) << 6 | best[row] & 63);
        if (b + 1 < kTileBlocks && valid > kSide) continue;

        // The run or the tile ends here.
        uint32_t key = max(lane % 2 ? running[1] : running[0], shuffle_xor(lane % 2 ? running[0] : running[1], 1));
        key = max(key, shuffle_xor(key, 2));
        const uint32_t column = p.columns.size - valid - b * kSide + 255 - key % 256;
        Key* result = keys + shuffle(block.offset, b);
        if (lane % 4 < 2 && line.valid > 0) atomicMax(result, Key{key >> 8} << 32 | ~column);
        running[0] = running[1] = 0;
      }
    }
  });
#else
  __trap();
#endif
}

struct Keys {
  Key* keys;
  uint16_t* values;
  int64_t results;
};

__global__ void __launch_bounds__(kFlatThreads) decode_kernel(const __grid_constant__ Keys p) {
  begin_early_kernel();
  const int64_t i = global_thread();
  if (i >= p.results) return;
  const Key key = p.keys[i];
  const uint32_t score = key >> 32;
  p.values[i] = score >= 0x8000 ? score - 0x8000 : 0x10000 - score;
  p.keys[i] = ~static_cast<uint32_t>(key);
}

}  // namespace

void run(const Plan& plan, const Buffers& buffers, Stream stream) {
  const Product& core = plan.core;
  const Layout& layout = plan.layout;
  const int64_t results = core.outputs() / core.n[0].size, items = first(core.batch).size;
  Key* keys = reinterpret_cast<Key*>(buffers.indices);
  check(cudaMemsetAsync(keys, 0, results * sizeof(Key), stream), "clearing the keys");
  const Params p{main_loop(core, layout, layout.k_tiles, buffers.a, buffers.b),
                 {core.batch, items, C},
                 {plan.rows, plan.rows_run, 0},
                 {core.n, layout.n_run, C},
                 {plan.mask_batch, items, 0},
                 {plan.mask_n, layout.n_run, 0},
                 buffers.mask,
                 keys};
  launch(core.dtype == Dtype::f16 ? max_kernel<__half> : max_kernel<__nv_bfloat16>, std::min(p.tiles, plan.blocks),
         kThreads, layout.memory.bytes, stream, p);
  launch_flat<Start::early>(decode_kernel, results, stream, {keys, static_cast<uint16_t*>(buffers.values), results});
}

}  // namespace strided::gemm::argmax
