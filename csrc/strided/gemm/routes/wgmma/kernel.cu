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
  float* line_sums;          // null unless they are wanted
  int summed, items;         // the operand whose lines they are, and the size of the batch
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The sums along K of one factor's lines are that factor times eight lines of ones. The tiles of the first row, or
// column, compute them, and their two warpgroups take the factor's blocks in turn.
template <class T, int kBlocks>
class LineSums {
 public:
  STRIDED_INLINE LineSums(const Params& p, int warp) : p_(p), share_{p.summed}, warp_(warp) {}

  STRIDED_INLINE void begin(const Tile& tile) {
    blocks_ = p_.line_sums != nullptr && (share_.operand == A ? tile.column : tile.row) == 0 ? share_.blocks() : 0;
  }

  STRIDED_INLINE void add(int slot, bool accumulate) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (block(i) >= blocks_) break;
      with_flags(p_.views[share_.operand].side.along == 0, false, [&](auto across, auto) {
        start_product<T, across(), false>(sums_[i], block_address(slot + 2 * share_.operand + block(i)),
                                          shared_address(block_memory(p_.memory.ones)), accumulate);
      });
    }
  }

  // Every column of the product is the same, so two lanes of four write a row each.
  STRIDED_INLINE void store(const Tile& tile) {
    const int lines = p_.views[share_.operand].groups[0].size, half = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      take_sums(sums_[i]);
      const int line = share_.start(tile) + block(i) * kSide + warp_ % 4 * kStrip + 8 * half + lane_index() / 4;
      if (block(i) < blocks_ && half < 2 && line < lines)
        p_.line_sums[(int64_t{tile.split} * p_.items + tile.item) * lines + line] =
            half == 0 ? sums_[i][0] : sums_[i][2];
    }
  }

 private:
  static constexpr int kTurns = kBlocks > 2 ? 2 : 1;
  STRIDED_INLINE int block(int turn) const { return warp_ / 4 + 2 * turn; }

  const Params& p_;
  Share<kBlocks> share_;
  int warp_, blocks_ = 0;
  float sums_[kTurns][4] = {};
};

#endif

template <class T, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) tiles_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (p.line_sums != nullptr) reinterpret_cast<T*>(block_memory(p.memory.ones))[threadIdx.x] = narrow<T>(1);
  take_roles<kBlocks>(p, [&](Pipeline pipeline, int warp) {
    const View& c = p.c;
    Sums<kBlocks> sums = {};
    LineSums<T, kBlocks> line_sums(p, warp);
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
      line_sums.begin(tile);
      multiply<T, kBlocks>(p, pipeline, warp, tile.end - tile.begin, sums,
                           [&](int slot, bool accumulate) { line_sums.add(slot, accumulate); });
      line_sums.store(tile);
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

void run_with_column_sums(const Plan& plan, const Operands& operands, float* sums, cudaStream_t stream) {
  const Product& core = plan.core;
  Layout layout(core, plan.tile_n);
  if (sums != nullptr) layout.memory = with_ones(layout.memory);
  const View c(operands.c, core.batch, {core.m, layout.m_run, C}, {core.n, layout.n_run, C}, C, layout.sides[C]);
  const Params p{main_loop(core, layout, plan.k_tiles_per_split, operands.a, operands.b),
                 c,
                 Epilogue<float>(operands),
                 plan.partials != 0 ? core.outputs() : 0,
                 sums,
                 plan.transposed ? A : B,
                 static_cast<int>(count(core.batch))};
  const int blocks = plan.tile_n / kSide;
  launch(core.dtype == Dtype::f16 ? kernel_for<__half>(blocks) : kernel_for<__nv_bfloat16>(blocks),
         std::min<int64_t>(p.tiles, plan.blocks), kThreads, layout.memory.bytes, stream, p);
}

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  run_with_column_sums(plan, operands, nullptr, stream);
}

}  // namespace strided::gemm::wgmma
