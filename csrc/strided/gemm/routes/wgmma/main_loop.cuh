// The wgmma route's main loop. A block stays on its multiprocessor and takes one tile of the result after another, each
// over one split of the sum. One warpgroup loads A and one B, running ahead into the next tile, and two multiply.
#pragma once

#include "strided/gemm/hopper/load.cuh"
#include "strided/gemm/hopper/multiply.cuh"
#include "strided/gemm/hopper/pipeline.cuh"
#include "strided/gemm/routes/wgmma/plan.h"
#include "strided/gemm/routes/wgmma/tma.cuh"

namespace strided::gemm::wgmma {

struct MainLoop {
  CUtensorMap maps[2];
  View views[2];  // each has its own group first and K second
  Memory memory;
  bool rows_first;
  Divisor32 tiles_per_job, inner_tiles, outer_tiles, splits;
  int tiles, k_tiles, k_tiles_per_split;
  bool kept[2];
  TensorMapStrides map_strides[2];
};

inline MainLoop main_loop(const Product& core, const Layout& layout, int64_t k_tiles_per_split, const void* left,
                          const void* right) {
  const View a(left, core.batch, {core.m, layout.m_run, A}, {core.k, layout.k_run, A}, A, layout.sides[A]);
  const View b(right, core.batch, {core.n, layout.n_run, B}, {core.k, layout.k_run, B}, B, layout.sides[B]);
  const int64_t splits = ceil_div(layout.k_tiles, k_tiles_per_split);
  // Tiles that run together share the larger operand's lines, so that it is read from memory once.
  const bool rows_first = count(core.m) < count(core.n);
  const int64_t across = layout.across / layout.tiles_per_job;
  MainLoop loop{{},
                {a, b},
                layout.memory,
                rows_first,
                Divisor32(layout.tiles_per_job),
                Divisor32(rows_first ? layout.down : across),
                Divisor32(rows_first ? across : layout.down),
                Divisor32(splits),
                static_cast<int>(count(core.batch) * splits * layout.down * layout.across),
                static_cast<int>(layout.k_tiles),
                static_cast<int>(k_tiles_per_split),
                {splits == 1 && layout.kept[A], splits == 1 && layout.kept[B]}};
  for (int operand : {A, B}) {
    if (layout.sides[operand].access != Access::tma) continue;
    const TensorMapAxes axes = tensor_map_of(core, operand, layout.sides[operand]).value();
    loop.maps[operand] = encode_tensor_map(loop.views[operand].data, axes);
    loop.map_strides[operand] = TensorMapStrides(axes);
  }
  return loop;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Positions count tiles and k-tiles.
struct Tile {
  int row, column, item, split, begin, end;

  STRIDED_INLINE Tile(const MainLoop& p, int index) : item(index) {
    const int step = p.tiles_per_job.divmod(item), inner = p.inner_tiles.divmod(item),
              outer = p.outer_tiles.divmod(item);
    row = p.rows_first ? inner : outer;
    column = (p.rows_first ? outer : inner) * p.tiles_per_job.value + step;
    split = p.splits.divmod(item);
    begin = split * p.k_tiles_per_split;
    end = min(begin + p.k_tiles_per_split, p.k_tiles);
  }
};

// The blocks take jobs in turn. A job is a number of adjacent tiles along N.
STRIDED_INLINE int first_tile(const MainLoop& p) { return blockIdx.x * p.tiles_per_job.value; }

STRIDED_INLINE int next_job(const MainLoop& p, int index) { return index + gridDim.x * p.tiles_per_job.value; }

STRIDED_INLINE int next_tile(const MainLoop& p, int index) {
  int jobs = ++index;
  return p.tiles_per_job.divmod(jobs) != 0 ? index : next_job(p, index - p.tiles_per_job.value);
}

// A stage holds A's two blocks and then B's.
template <int kBlocks>
struct Share {
  int operand;

  STRIDED_INLINE int blocks() const { return operand == A ? 2 : kBlocks; }
  STRIDED_INLINE int slot(const Pipeline& pipeline) const { return pipeline.stage() * (2 + kBlocks) + 2 * operand; }
  STRIDED_INLINE int start(const Tile& tile) const {
    return (operand == A ? tile.row : tile.column) * blocks() * kSide;
  }
};

// Hands on the stages of the tiles from `index` on, which still hold a kept operand's blocks.
STRIDED_INLINE void pass_stages(const MainLoop& p, Pipeline pipeline, int index) {
  for (; index < p.tiles; index = next_tile(p, index)) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, pipeline.advance()) {
      pipeline.wait_until_empty();
      pipeline.fill();
    }
  }
}

// One thread of each warp loads one block of each k-tile.
template <int kBlocks>
STRIDED_INLINE void load_by_tma(const MainLoop& p, Share<kBlocks> share, Pipeline pipeline, int block) {
  if (block >= share.blocks() || lane_index() != 0) return;
  const View& view = p.views[share.operand];
  const int advance = share.operand == B ? kBlocks * kSide : 0;
  int index = first_tile(p);
  for (; index < p.tiles && !(p.kept[share.operand] && pipeline.has_lapped()); index = next_job(p, index)) {
    const Tile tile(p, index);
    Piece own = view.groups[0].at(share.start(tile) + block * kSide);
    own.offset += view.batch.at(tile.item).offset;
#pragma unroll 1
    for (int step = 0; step < p.tiles_per_job.value; ++step) {
#pragma unroll 1
      for (int k_tile = tile.begin; k_tile < tile.end; ++k_tile, pipeline.advance()) {
        const Box box(view, p.map_strides[share.operand], own, view.groups[1].at(k_tile * kSide));
        pipeline.wait_until_empty();
        pipeline.fill_after_bytes(kBlockBytes);
        box.load(block_address(share.slot(pipeline) + block), p.maps[share.operand], pipeline.full());
      }
      own = {own.offset + advance * view.groups[0].strides[0], own.valid - advance};
    }
  }
  pass_stages(p, pipeline, index);
}

template <Access kAccess, int kBlocks>
STRIDED_INLINE void load_by_threads(const MainLoop& p, Share<kBlocks> share, Pipeline pipeline, int warp) {
  constexpr int kMost = std::max(2, kBlocks);
  const View& view = p.views[share.operand];
  const Strip<kAccess> strip(view, p.memory, warp);
  const bool both_skewed = p.views[1 - share.operand].side.access == Access::skewed;
  const auto slot_in = [&](const Pipeline& at) {
    return Slot{share.slot(at), both_skewed ? share.slot(at) : at.stage() * share.blocks()};
  };
  // Skewed lines are settled one k-tile behind those that are being fetched.
  Pipeline behind = pipeline;
  bool is_behind = false;
  const auto settle = [&] {
    if constexpr (kAccess == Access::skewed) {
      __syncwarp();
#pragma unroll 1
      for (int b = 0; b < share.blocks(); ++b) strip.settle(slot_in(behind) + b);
      behind.fill();
      behind.advance();
    }
  };
  int index = first_tile(p);
  for (; index < p.tiles && !(p.kept[share.operand] && pipeline.has_lapped()); index = next_tile(p, index)) {
    const Tile tile(p, index);
    const Bits* base = view.data + view.batch.at(tile.item).offset;
    Piece own[kMost];
#pragma unroll
    for (int b = 0; b < kMost; ++b) own[b] = view.groups[0].at(share.start(tile) + b * kSide + strip.place(0));
#pragma unroll 1
    for (int k_tile = tile.begin; k_tile < tile.end; ++k_tile, pipeline.advance()) {
      const Piece terms = view.groups[1].at(k_tile * kSide + strip.place(1));
      pipeline.wait_until_empty();
#pragma unroll
      for (int b = 0; b < kMost; ++b) {
        if (b < share.blocks()) strip.load(slot_in(pipeline) + b, base, own[b], terms);
      }
      if constexpr (kAccess == Access::skewed) {
        __pipeline_commit();
        __pipeline_wait_prior(1);
        if (is_behind) settle();
        is_behind = true;
      } else {
        pipeline.fill_after_copies();
      }
    }
  }
  wait_for_copies();
  settle();
  pass_stages(p, pipeline, index);
}

// A consumer warp's part in one tile. besides(first slot, whether to accumulate) may start other products of a stage.
template <class T, int kBlocks, class Besides = std::nullptr_t>
STRIDED_INLINE void multiply(const MainLoop& p, Pipeline& pipeline, int warp, int k_tiles, Sums<kBlocks>& sums,
                             Besides besides = nullptr) {
  const bool by_threads = p.views[A].side.access != Access::tma || p.views[B].side.access != Access::tma;
  Pipeline behind = pipeline;
  int k_tile = 0;
#pragma unroll 1
  do {
    const int slot = pipeline.stage() * (2 + kBlocks);
    pipeline.wait_until_full(by_threads);
    if constexpr (!std::is_null_pointer_v<Besides>) besides(slot, k_tile != 0);
    with_flags(p.views[A].side.along == 0, p.views[B].side.along == 0, [&](auto a, auto b) {
      start_product<T, a(), b()>(sums, block_address(slot + warp / 4), block_address(slot + 2), k_tile != 0);
    });
    wait_for_products<1>();
    if (k_tile != 0) behind.release();
    behind = pipeline;
    pipeline.advance();
  } while (++k_tile < k_tiles);
  wait_for_products<0>();
  behind.release();
  take_sums(sums);
}

// The whole block calls this. Each of the eight consumer warps goes on to consume(pipeline, warp).
template <int kBlocks, class Consume>
STRIDED_INLINE void take_roles(const MainLoop& p, Consume consume) {
  const auto arrivals = [&](int operand) {
    return p.views[operand].side.access == Access::tma ? Share<kBlocks>{operand}.blocks() : 128;
  };
  const Pipeline pipeline(p.memory, arrivals(A) + arrivals(B));
  const int warp = warp_index();
  constexpr int kGiven = kBlocks == 4 ? 56 : 32;
  if (warp < 8) {
    become_consumer<kGiven>();
    consume(pipeline, warp);
  } else {
    become_producer<kGiven>();
    const Share<kBlocks> share{warp / 4 - 2};
    const Access access = p.views[share.operand].side.access;
    if (access == Access::tma) return load_by_tma(p, share, pipeline, warp % 4);
    with_access(access, [&](auto constant) { load_by_threads<constant()>(p, share, pipeline, warp % 4); });
  }
}

#endif

}  // namespace strided::gemm::wgmma
