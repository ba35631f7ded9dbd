// The mma route: half types on the tensor cores, for layouts that BLAS could take only after a copy. A block
// computes one square tile of the result over one split of the sum, which may run over several axes.
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/mma/plan.h"
#include "strided/gemm/routes/mma/tile.cuh"

namespace strided::gemm::mma {
namespace {

template <class T>
struct Params {
  Typed<T> io;
  Indexer<3> batch;
  Indexer<2> runs;  // the sum's outer axes
  Lines lines[3];
  int64_t a_row, a_term, b_column, b_term;
  int m, n, k;
  Divisor32 tiles_across, tiles_down, splits, k_tiles_per_run;
  int k_tiles, k_tiles_per_split;
  int64_t partial_elements;  // 0 if the result is written directly
};

template <int kSide>
struct Shape {
  static constexpr int kThreads = 2 * kSide, kStages = stages_of(kSide);
  static constexpr int kOperand = staged_elements(kSide);
};

template <class T, int kSide, bool kAAlongK, bool kBAlongK>
__global__ void __launch_bounds__(2 * kSide, kSide == 64 ? 6 : 2) mma_kernel(const __grid_constant__ Params<T> p) {
#if __CUDA_ARCH__ >= 800
  using S = Shape<kSide>;
  constexpr int kWarpRows = kSide / 2, kWarpColumns = 32;
  int item = blockIdx.x;
  const int first_column = p.tiles_across.divmod(item) * kSide, first_row = p.tiles_down.divmod(item) * kSide;
  const int split = p.splits.divmod(item);
  const int rows = min(kSide, p.m - first_row), columns = min(kSide, p.n - first_column);
  const Offsets<3> base = p.batch(item);
  const Bits* a = reinterpret_cast<const Bits*>(p.io.a) + base[A] + first_row * p.a_row;
  const Bits* b = reinterpret_cast<const Bits*>(p.io.b) + base[B] + first_column * p.b_column;
  const int first_k_tile = split * p.k_tiles_per_split, k_tiles = min(p.k_tiles_per_split, p.k_tiles - first_k_tile);
  const auto stage = [](int k_tile) {
    return shared_memory<Bits>() + (k_tile + S::kStages) % S::kStages * 2 * S::kOperand;
  };

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp % 2 * kWarpRows, warp_column = warp / 2 * kWarpColumns;
  const bool has_work = warp_row < rows && warp_column < columns;
  float sums[kWarpRows / 16][kWarpColumns / 8][4] = {};

  // The first turns only load.
  for (int k_tile = 1 - S::kStages; k_tile < k_tiles; ++k_tile) {
    if (k_tile >= 0) {
      __pipeline_wait_prior(S::kStages - 2);
      __syncthreads();
    }
    if (const int ahead = k_tile + S::kStages - 1; ahead < k_tiles) {
      int run = first_k_tile + ahead;
      const int term = p.k_tiles_per_run.divmod(run) * kDepth, depth = min(kDepth, p.k - term);
      const Offsets<2> offsets = p.runs(run);
      const auto load = [&](auto along_k, Bits* tile, const Bits* from, const Lines& lines, int extent) {
        if constexpr (along_k()) {
          load_tile<kSide, kDepth, S::kThreads>(tile, from, lines, extent, depth);
        } else {
          load_tile<kDepth, kSide, S::kThreads>(tile, from, lines, depth, extent);
        }
      };
      load(std::bool_constant<kBAlongK>{}, stage(ahead) + S::kOperand, b + offsets[B] + term * p.b_term, p.lines[B],
           columns);
      load(std::bool_constant<kAAlongK>{}, stage(ahead), a + offsets[A] + term * p.a_term, p.lines[A], rows);
    }
    __pipeline_commit();
    if (k_tile < 0 || !has_work) continue;

#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      if (k >= p.k) break;
      uint32_t right[kWarpColumns / 16][4];
#pragma unroll
      for (int j = 0; j < kWarpColumns / 16; ++j) {
        load_fragments<kBAlongK, true, pitch_of(kBAlongK ? kDepth : kSide)>(right[j], stage(k_tile) + S::kOperand,
                                                                            warp_column + 16 * j, k);
      }
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        uint32_t left[4];
        load_fragments<kAAlongK, false, pitch_of(kAAlongK ? kDepth : kSide)>(left, stage(k_tile), warp_row + 16 * i, k);
#pragma unroll
        for (int j = 0; j < kWarpColumns / 8; ++j) {
          multiply_add<T>(sums[i][j], left, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
        }
      }
    }
  }

  // A thread holds pairs of neighbouring columns.
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kWarpRows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        float* pair = sums[i / 2][j] + i % 2 * 2;
        visit(warp_row + 8 * i + lane / 4, warp_column + 8 * j + lane % 4 * 2, pair[0], pair[1]);
      }
    }
  };
  const Lines& c = p.lines[C];
  const int64_t corner = base[C] + first_row * c.line_stride + first_column * c.element_stride;
  if (p.partial_elements != 0) {
    float* partial = reinterpret_cast<float*>(p.io.c) + split * p.partial_elements;
    const auto put = [&](int row, int column, float sum) {
      if (row < rows && column < columns) partial[corner + row * c.line_stride + column * c.element_stride] = sum;
    };
    return for_each_pair([&](int row, int column, float first, float second) {
      put(row, column, first);
      put(row, column + 1, second);
    });
  }
  __syncthreads();
  T* tile = shared_memory<T>();
  const float alpha = p.io.adds ? 1 : p.io.alpha;
  if (p.io.is_bias) {
    const T* bias = p.io.addends() + item * p.io.bias_stride + first_column;
    for_each_pair([&](int, int column, float& first, float& second) {
      first = p.io.added(first, column < columns ? bias[column] : T{});
      second = p.io.added(second, column + 1 < columns ? bias[column + 1] : T{});
    });
  } else if (p.io.adds) {
    load_tile<kSide, kSide, S::kThreads>(shared_memory<Bits>(), reinterpret_cast<const Bits*>(p.io.addends() + corner),
                                         c, rows, columns);
    wait_for_copies();
    __syncthreads();
    for_each_pair([&](int row, int column, float& first, float& second) {
      T addends[2];
      load_vectors(addends, tile + row * pitch_of(kSide) + column);
      first = p.io.added(first, addends[0]);
      second = p.io.added(second, addends[1]);
    });
  }
  if (has_work) {
    for_each_pair([&](int row, int column, float first, float second) {
      store_vectors(tile + row * pitch_of(kSide) + column, {narrow<T>(alpha * first), narrow<T>(alpha * second)});
    });
  }
  __syncthreads();
  store_tile<kSide, kSide, S::kThreads>(reinterpret_cast<Bits*>(p.io.c + corner), shared_memory<Bits>(), c, rows,
                                        columns);
#else
  // A build for an older GPU that is running on a newer one, from its PTX.
  __trap();
#endif
}

template <class T, int kSide>
void launch_mma(const Params<T>& p, const Layout& layout, int64_t blocks, size_t shared_bytes, cudaStream_t stream) {
  using S = Shape<kSide>;
  const auto kernel =
      layout.along_k[A] ? (layout.along_k[B] ? mma_kernel<T, kSide, true, true> : mma_kernel<T, kSide, true, false>)
                        : (layout.along_k[B] ? mma_kernel<T, kSide, false, true> : mma_kernel<T, kSide, false, false>);
  launch(kernel, blocks, S::kThreads, shared_bytes, stream, p);
}

template <class T>
void run_as(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Axis<3> m = first(core.m), n = first(core.n), k = first(core.k);
  const Layout layout(core);
  const auto lines = [&](int operand, const Axis<3>& across, const Axis<3>& along) {
    return Lines{across.stride[operand], along.stride[operand], layout.width[operand], layout.reread[operand]};
  };
  const int64_t down = ceil_div(m.size, plan.tile), across = ceil_div(n.size, plan.tile);
  const int64_t splits = std::max<int64_t>(plan.partials, 1), per_run = ceil_div(k.size, kDepth);
  const Params<T> p{Typed<T>(operands),
                    Indexer<3>(core.batch),
                    Indexer<2>(project(rest(core.k), A, B)),
                    {layout.along_k[A] ? lines(A, m, k) : lines(A, k, m),
                     layout.along_k[B] ? lines(B, n, k) : lines(B, k, n), lines(C, m, n)},
                    m.stride[A],
                    k.stride[A],
                    n.stride[B],
                    k.stride[B],
                    static_cast<int>(m.size),
                    static_cast<int>(n.size),
                    static_cast<int>(k.size),
                    Divisor32(across),
                    Divisor32(down),
                    Divisor32(splits),
                    Divisor32(per_run),
                    static_cast<int>(per_run * count(rest(core.k))),
                    static_cast<int>(plan.k_tiles_per_split),
                    plan.partials != 0 ? core.outputs() : 0};
  (plan.tile == 64 ? launch_mma<T, 64> : launch_mma<T, 128>)(p, layout, count(core.batch) * splits * down * across,
                                                             plan.shared_bytes, stream);
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  (plan.core.dtype == Dtype::f16 ? run_as<__half> : run_as<__nv_bfloat16>)(plan, operands, stream);
}

}  // namespace strided::gemm::mma
