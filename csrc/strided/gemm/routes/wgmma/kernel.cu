// The wgmma route. A block stays on its multiprocessor and takes one tile of the result after another, each over one
// split of the sum. One warpgroup loads A and one B, running ahead into the next tile, and two multiply.
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/hopper/load.cuh"
#include "strided/gemm/hopper/multiply.cuh"
#include "strided/gemm/hopper/pipeline.cuh"
#include "strided/gemm/hopper/store.cuh"
#include "strided/gemm/routes/wgmma/plan.h"
#include "strided/gemm/routes/wgmma/tma.cuh"

namespace strided::gemm::wgmma {
namespace {

using namespace hopper;

struct Params {
  CUtensorMap maps[2];
  View views[3];  // A and B have their own group first and K second
  Memory memory;
  Epilogue<float> epilogue;
  bool rows_first;
  Divisor32 inner_tiles, outer_tiles, splits;
  int tiles, k_tiles, k_tiles_per_split;
  bool kept[2];
  int64_t partial_elements;  // 0 if the result is written directly
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Positions count tiles and k-tiles.
struct Tile {
  int row, column, item, split, begin, end;

  STRIDED_INLINE Tile(const Params& p, int index) : item(index) {
    const int inner = p.inner_tiles.divmod(item), outer = p.outer_tiles.divmod(item);
    row = p.rows_first ? inner : outer;
    column = p.rows_first ? outer : inner;
    split = p.splits.divmod(item);
    begin = split * p.k_tiles_per_split;
    end = min(begin + p.k_tiles_per_split, p.k_tiles);
  }
};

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
STRIDED_INLINE void pass_stages(const Params& p, Pipeline pipeline, int index) {
  for (; index < p.tiles; index += gridDim.x) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, pipeline.advance()) {
      pipeline.wait_until_empty();
      pipeline.fill();
    }
  }
}

// One thread of each warp loads one block of each k-tile.
template <int kBlocks>
STRIDED_INLINE void load_by_boxes(const Params& p, Share<kBlocks> share, Pipeline pipeline, int block) {
  if (block >= share.blocks() || lane_index() != 0) return;
  const View& view = p.views[share.operand];
  int index = blockIdx.x;
  for (; index < p.tiles && !(p.kept[share.operand] && pipeline.has_lapped()); index += gridDim.x) {
    const Tile tile(p, index);
    Piece own = view.groups[0].at(share.start(tile) + block * kSide);
    own.offset += view.batch.at(tile.item).offset;
#pragma unroll 1
    for (int k_tile = tile.begin; k_tile < tile.end; ++k_tile, pipeline.advance()) {
      const Box box(view, own, view.groups[1].at(k_tile * kSide));
      pipeline.wait_until_empty();
      pipeline.fill_after_bytes(kBlockBytes);
      box.load(block_address(share.slot(pipeline) + block), p.maps[share.operand], pipeline.full());
    }
  }
  pass_stages(p, pipeline, index);
}

template <Access kAccess, int kBlocks>
STRIDED_INLINE void load_by_threads(const Params& p, Share<kBlocks> share, Pipeline pipeline, int warp) {
  constexpr int kMost = std::max(2, kBlocks);
  const View& view = p.views[share.operand];
  const Strip<kAccess> strip(view, p.memory, warp);
  // Skewed lines are settled one k-tile behind those that are being fetched.
  Pipeline behind = pipeline;
  bool is_behind = false;
  const auto settle = [&] {
    if constexpr (kAccess == Access::skewed) {
      __syncwarp();
#pragma unroll 1
      for (int b = 0; b < share.blocks(); ++b) strip.settle(share.slot(behind) + b);
      behind.fill();
      behind.advance();
    }
  };
  int index = blockIdx.x;
  for (; index < p.tiles && !(p.kept[share.operand] && pipeline.has_lapped()); index += gridDim.x) {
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
        if (b < share.blocks()) strip.load(share.slot(pipeline) + b, base, own[b], terms);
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

template <class T, int kBlocks>
STRIDED_INLINE void multiply(const Params& p, Pipeline pipeline, int warp) {
  const bool by_threads = p.views[A].side.access != Access::boxes || p.views[B].side.access != Access::boxes;
  const View& c = p.views[C];
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    Sums<kBlocks> sums;
    Pipeline behind = pipeline;
    int k_tile = tile.begin;
#pragma unroll 1
    do {
      const int slot = pipeline.stage() * (2 + kBlocks);
      pipeline.wait_until_full(by_threads);
      with_flags(p.views[A].side.along == 0, p.views[B].side.along == 0, [&](auto a, auto b) {
        start_product<T, a(), b()>(sums, block_address(slot + warp / 4), block_address(slot + 2), k_tile != tile.begin);
      });
      wait_for_products<1>();
      if (k_tile != tile.begin) behind.release();
      behind = pipeline;
      pipeline.advance();
    } while (++k_tile < tile.end);
    wait_for_products<0>();
    behind.release();
    take_sums(sums);
    const Patch patch(c, c.batch.at(tile.item).offset + tile.split * p.partial_elements,
                      tile.row * 2 * kSide + warp * kStrip);
    const int column = tile.column * kBlocks * kSide;
    if (patch.is_empty()) continue;
    if (p.partial_elements != 0) {
      patch.store_wide(sums, column);
      continue;
    }
    const Epilogue<float>& epilogue = p.epilogue;
    if (epilogue.adds) {
      patch.for_each_pair(sums, column, [&](float* pair, int valid, int64_t line, int64_t offset) {
        const T* from = static_cast<const T*>(epilogue.addend) + (epilogue.is_bias ? 0 : line) + offset;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          pair[i] = epilogue.added(pair[i], i < valid ? from[i * c.groups[1].strides[0]] : T{});
      });
    }
    patch.store<T>(sums, column, epilogue.adds ? 1 : epilogue.alpha,
                   block_memory(p.memory.staging + warp * staging_bytes(kBlocks)));
  }
  wait_for_spans();
}

#endif

template <class T, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) tiles_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto arrivals = [&](int operand) {
    return p.views[operand].side.access == Access::boxes ? Share<kBlocks>{operand}.blocks() : 128;
  };
  const Pipeline pipeline(p.memory, arrivals(A) + arrivals(B));
  const int warp = warp_index();
  if (warp < 8) {
    become_consumer();
    multiply<T, kBlocks>(p, pipeline, warp);
  } else {
    become_producer();
    const Share<kBlocks> share{warp / 4 - 2};
    const Access access = p.views[share.operand].side.access;
    if (access == Access::boxes) return load_by_boxes(p, share, pipeline, warp % 4);
    with_access(access, [&](auto constant) { load_by_threads<constant()>(p, share, pipeline, warp % 4); });
  }
#else
  __trap();
#endif
}

template <class T>
auto kernel_for(int blocks) {
  return std::array{tiles_kernel<T, 1>, tiles_kernel<T, 2>, tiles_kernel<T, 3>, tiles_kernel<T, 4>}[blocks - 1];
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Layout layout(core, plan.tile_n);
  const View a(operands.a, core.batch, {core.m, layout.m_run, A}, {core.k, layout.k_run, A}, A, layout.sides[A]);
  const View b(operands.b, core.batch, {core.n, layout.n_run, B}, {core.k, layout.k_run, B}, B, layout.sides[B]);
  const View c(operands.c, core.batch, {core.m, layout.m_run, C}, {core.n, layout.n_run, C}, C, layout.sides[C]);
  const int64_t splits = std::max<int64_t>(plan.partials, 1);
  const int64_t tiles = count(core.batch) * splits * layout.down * layout.across;
  // Tiles that run together share the larger operand's lines, so that it is read from memory once.
  const bool rows_first = count(core.m) < count(core.n);
  const Params p{{map_of(a), map_of(b)},
                 {a, b, c},
                 layout.memory,
                 Epilogue<float>(operands),
                 rows_first,
                 Divisor32(rows_first ? layout.down : layout.across),
                 Divisor32(rows_first ? layout.across : layout.down),
                 Divisor32(splits),
                 static_cast<int>(tiles),
                 static_cast<int>(layout.k_tiles),
                 static_cast<int>(plan.k_tiles_per_split),
                 {splits == 1 && layout.kept[A], splits == 1 && layout.kept[B]},
                 plan.partials != 0 ? core.outputs() : 0};
  const int blocks = plan.tile_n / kSide;
  launch(core.dtype == Dtype::f16 ? kernel_for<__half>(blocks) : kernel_for<__nv_bfloat16>(blocks),
         std::min<int64_t>(tiles, plan.blocks), kThreads, layout.memory.bytes, stream, p);
}

}  // namespace strided::gemm::wgmma
