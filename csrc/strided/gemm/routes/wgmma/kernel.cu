// The wgmma route: the main loop, with the epilogue that stores a product.
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/hopper/store.cuh"
#include "strided/gemm/routes/wgmma/main_loop.cuh"

namespace strided::gemm::wgmma {
namespace {

struct Params : MainLoop {
  View c;
  Epilogue<float> epilogue;
  int64_t partial_elements;  // 0 if the result is written directly
};

template <class T, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) tiles_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  take_roles<kBlocks>(p, [&](Pipeline pipeline, int warp) {
    const View& c = p.c;
    Sums<kBlocks> sums = {};
    for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
      const Tile tile(p, index);
      const Epilogue<float>& epilogue = p.epilogue;
      const int column = tile.column * kBlocks * kSide;
      // A lane fetches a pair of each block's bias while the tile is multiplied.
      T biases[kBlocks][2] = {};
      if (epilogue.is_bias) {
        const T* from = static_cast<const T*>(epilogue.addend) + tile.item * epilogue.bias_stride;
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          const int own = column + i / 2 * kSide + 2 * lane_index() + i % 2;
          if (own < c.groups[1].size) biases[i / 2][i % 2] = from[own];
        }
      }
      multiply<T, kBlocks>(p, pipeline, warp, tile.end - tile.begin, sums);
      const Patch patch(c, c.batch.at(tile.item).offset + tile.split * p.partial_elements,
                        tile.row * 2 * kSide + warp * kStrip);
      if (patch.is_empty()) continue;
      if (p.partial_elements != 0) {
        patch.store_wide(sums, column);
        continue;
      }
      if (epilogue.is_bias) {
#pragma unroll
        for (int j = 0; j < 8 * kBlocks; ++j) {
          const auto pair = shuffle(Vector<T, 2>{biases[j / 8][0], biases[j / 8][1]}, j % 8 * 4 + lane_index() % 4);
#pragma unroll
          for (int i = 4 * j; i < 4 * j + 4; ++i) sums[i] = epilogue.added(sums[i], pair.at[i % 2]);
        }
      } else if (epilogue.adds) {
        patch.for_each_pair(sums, column, [&](float* pair, int valid, int64_t line, int64_t offset) {
          const T* from = static_cast<const T*>(epilogue.addend) + line + offset;
#pragma unroll
          for (int i = 0; i < 2; ++i)
            pair[i] = epilogue.added(pair[i], i < valid ? from[i * c.groups[1].strides[0]] : T{});
        });
      }
      patch.store<T>(sums, column, epilogue.adds ? 1 : epilogue.alpha,
                     block_memory(p.memory.staging + warp * staging_bytes(kBlocks)));
    }
    wait_for_spans();
  });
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
  const View c(operands.c, core.batch, {core.m, layout.m_run, C}, {core.n, layout.n_run, C}, C, layout.sides[C]);
  const Params p{main_loop(core, layout, plan.k_tiles_per_split, operands.a, operands.b), c, Epilogue<float>(operands),
                 plan.partials != 0 ? core.outputs() : 0};
  const int blocks = plan.tile_n / kSide;
  launch(core.dtype == Dtype::f16 ? kernel_for<__half>(blocks) : kernel_for<__nv_bfloat16>(blocks),
         std::min<int64_t>(p.tiles, plan.blocks), kThreads, layout.memory.bytes, stream, p);
}

}  // namespace strided::gemm::wgmma
