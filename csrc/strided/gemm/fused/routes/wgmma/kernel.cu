// Both gradients in one pass, on the tensor cores. Y stays in shared memory while G and X pass by, 64 rows a step.
// Two warpgroups load the steps in turn. A third writes their rows of DX, and a fourth adds them to DY and to the
// bias gradient.
#include "strided/gemm/fused/routes/wgmma/plan.h"
#include "strided/gemm/hopper/load.cuh"
#include "strided/gemm/hopper/multiply.cuh"
#include "strided/gemm/hopper/pipeline.cuh"
#include "strided/gemm/hopper/store.cuh"

namespace strided::gemm::fused::wgmma {
namespace {

using namespace hopper;

struct Params {
  View views[5];
  bool flipped[2];  // whether the views of DX and DY have their groups exchanged, to put their lines second
  Memory memory;
  Divisor32 splits;
  int jobs, least_steps, longer_splits, n_blocks, k_blocks, y_buffers;
  float alpha;
  void* dbias;
  int64_t partial_elements;  // 0 if DY is written directly
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One split of one matrix's rows.
struct Job {
  int item, split, begin, end;
  int y;  // Y's first slot; its blocks are numbered by k and then by n
};

template <class Visit>
STRIDED_INLINE void for_each_job(const Params& p, Visit visit) {
  int buffer = 0;
#pragma unroll 1
  for (int index = blockIdx.x; index < p.jobs; index += gridDim.x) {
    Job job{index};
    job.split = p.splits.divmod(job.item);
    job.begin = job.split * p.least_steps + min(job.split, p.longer_splits);
    job.end = job.begin + p.least_steps + (job.split < p.longer_splits ? 1 : 0);
    job.y = p.memory.stages * (p.n_blocks + p.k_blocks) + buffer * p.n_blocks * p.k_blocks;
    visit(job);
    if (++buffer == p.y_buffers) buffer = 0;
  }
}

// A stage holds G's blocks and then X's.
STRIDED_INLINE int stage_slot(const Params& p, const Pipeline& pipeline) {
  return pipeline.stage() * (p.n_blocks + p.k_blocks);
}

STRIDED_INLINE void load(const Params& p, Pipeline pipeline, int warp) {
  const auto load_row = [&](const View& view, int item, int row, int slot, int blocks) {
    with_access(view.side.access, [&](auto access) {
      const Strip<access()> strip(view, p.memory, warp);
      const Bits* base = view.data + view.batch.at(item).offset;
      const Piece rows = view.groups[0].at(row * kSide + strip.place(0));
#pragma unroll 1
      for (int b = 0, column = strip.place(1); b < blocks; ++b, column += kSide)
        strip.load(Slot{slot, slot} + b, base, rows,
                   {column * view.groups[1].strides[0], view.groups[1].size - column});
    });
  };
  const auto is_skewed = [&](int operand) { return p.views[operand].side.access == Access::skewed; };
  int turn = warp / 4;
  for_each_job(p, [&](const Job& job) {
#pragma unroll 1
    for (int step = job.begin; step < job.end; ++step, ++turn, pipeline.advance()) {
      if (turn % 2 != 0) continue;
      const int g = stage_slot(p, pipeline), x = g + p.n_blocks, y_rows = step == job.begin ? p.k_blocks : 0;
      pipeline.wait_until_empty();
#pragma unroll 1
      for (int i = -2; i < y_rows; ++i) {
        const int operand = min(i, 0) + Y, slot = operand == G ? g : operand == X ? x : job.y + i * p.n_blocks;
        load_row(p.views[operand], job.item, i < 0 ? step : i, slot, operand == X ? p.k_blocks : p.n_blocks);
      }
      if (!is_skewed(G) && !is_skewed(X) && !is_skewed(Y)) {
        pipeline.fill_after_copies();
        continue;
      }
      wait_for_copies();
      __syncwarp();
      const Strip<Access::skewed> strip(p.views[G], p.memory, warp);
      const int first = is_skewed(G) ? g : x, passing = (is_skewed(X) ? x + p.k_blocks : x) - first;
#pragma unroll 1
      for (int i = 0; i < passing + (is_skewed(Y) ? y_rows * p.n_blocks : 0); ++i) {
        const int slot = i < passing ? first + i : job.y + i - passing;
        strip.settle({slot, slot});
      }
      pipeline.fill();
    }
  });
  wait_for_copies();
}

// Calls `f` with a function that starts a block's product, given the slots of the factors that have the result's
// first and second groups. The flags say whether those factors' lines run across the sum.
template <class T, class F>
STRIDED_INLINE void with_product(bool flipped, bool first_across, bool second_across, F f) {
  with_flags(flipped ? second_across : first_across, flipped ? first_across : second_across, [&](auto a, auto b) {
    f([&](Sums<1>& sums, int first, int second, bool accumulate) {
      start_product<T, a(), b()>(sums, block_address(flipped ? second : first), block_address(flipped ? first : second),
                                 accumulate);
    });
  });
}

template <class T>
STRIDED_INLINE void store_block(const Params& p, int operand, Sums<1>& sums, int64_t base, int first, int second,
                                int warp) {
  const bool flipped = p.flipped[operand - DX];
  const Patch patch(p.views[operand], base, (flipped ? second : first) * kSide + warp % 4 * kStrip);
  const int column = (flipped ? first : second) * kSide;
  if (patch.is_empty()) return;
  if (operand == DY && p.partial_elements != 0) return patch.store_wide(sums, column);
  patch.store<T>(sums, column, p.alpha, block_memory(p.memory.staging + warp * staging_bytes(1)));
}

template <class T>
STRIDED_INLINE void multiply_dx(const Params& p, Pipeline pipeline, int warp) {
  Sums<1> sums = {};
  for_each_job(p, [&](const Job& job) {
    const int64_t base = p.views[DX].batch.at(job.item).offset;
#pragma unroll 1
    for (int step = job.begin; step < job.end; ++step, pipeline.advance()) {
      pipeline.wait_until_full(true);
#pragma unroll 1
      for (int i = 0; i < p.k_blocks; ++i) {
        with_product<T>(p.flipped[0], p.views[G].side.along == 0, p.views[Y].side.along == 0, [&](auto start) {
#pragma unroll 1
          for (int j = 0; j < p.n_blocks; ++j)
            start(sums, stage_slot(p, pipeline) + j, job.y + i * p.n_blocks + j, j > 0);
          wait_for_products<0>();
        });
        take_sums(sums);
        if (i + 1 == p.k_blocks) pipeline.release();
        store_block<T>(p, DX, sums, base, step, i, warp);
      }
    }
  });
}

// Every column of the product with ones is the same, so two lanes of four write a row each.
template <class T>
STRIDED_INLINE void store_bias(const Params& p, const float (&sums)[4], int split, int block, int warp) {
  const int n = p.views[G].groups[1].size, half = lane_index() % 4;
  const int column = block * kSide + warp % 4 * kStrip + 8 * half + lane_index() / 4;
  if (half >= 2 || column >= n) return;
  const float sum = half == 0 ? sums[0] : sums[2];
  if (p.partial_elements != 0) {
    static_cast<float*>(p.dbias)[split * n + column] = sum;
  } else {
    static_cast<T*>(p.dbias)[column] = narrow<T>(sum);
  }
}

template <class T>
STRIDED_INLINE void multiply_dy(const Params& p, Pipeline pipeline, int warp) {
  const int y_blocks = p.n_blocks * p.k_blocks;
  const bool g_across = p.views[G].side.along == 1;
  for_each_job(p, [&](const Job& job) {
    Sums<1> sums[kMostBlocks] = {};
    float column_sums[kMostBlocks][4] = {};
    const auto take_all = [&] {
#pragma unroll
      for (int b = 0; b < kMostBlocks; ++b) take_sums(sums[b]), take_sums(column_sums[b]);
    };
    take_all();
    with_product<T>(p.flipped[1], p.views[X].side.along == 1, g_across, [&](auto start) {
#pragma unroll 1
      for (int step = job.begin; step < job.end; ++step, pipeline.advance()) {
        const int g = stage_slot(p, pipeline);
        pipeline.wait_until_full(true);
#pragma unroll
        for (int b = 0, i = 0, j = 0; b < kMostBlocks; ++b) {
          if (b < y_blocks) start(sums[b], g + p.n_blocks + i, g + j, true);
          if (++j == p.n_blocks) j = 0, ++i;
        }
#pragma unroll
        for (int b = 0; b < kMostBlocks; ++b) {
          if (p.dbias == nullptr || b >= p.n_blocks) break;
          with_flags(g_across, false, [&](auto across, auto) {
            start_product<T, across(), false>(column_sums[b], block_address(g + b),
                                              shared_address(block_memory(p.memory.ones)), true);
          });
        }
        wait_for_products<0>();
        pipeline.release();
      }
    });
    take_all();
    const int64_t base = p.views[DY].batch.at(job.item).offset + job.split * p.partial_elements;
#pragma unroll
    for (int b = 0; b < kMostBlocks; ++b) {
      if (p.dbias != nullptr) store_bias<T>(p, column_sums[b], job.split, b, warp);
    }
    // The blocks move up in turn, so that one copy of the code stores them all.
#pragma unroll 1
    for (int b = 0, i = 0, j = 0; b < y_blocks; ++b) {
      store_block<T>(p, DY, sums[0], base, i, j, warp);
#pragma unroll
      for (int e = 0; e < 32 * (kMostBlocks - 1); ++e) sums[e / 32][e % 32] = sums[e / 32 + 1][e % 32];
      if (++j == p.n_blocks) j = 0, ++i;
    }
  });
}

#endif

template <class T>
__global__ void __launch_bounds__(kThreads, 1) fused_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The bias gradient is G's transpose times eight lines of ones.
  if (p.dbias != nullptr) reinterpret_cast<T*>(block_memory(p.memory.ones))[threadIdx.x] = narrow<T>(1);
  const Pipeline pipeline(p.memory, 128);
  const int warp = warp_index();
  if (warp < 8) {
    become_consumer();
    warp < 4 ? multiply_dx<T>(p, pipeline, warp) : multiply_dy<T>(p, pipeline, warp);
    wait_for_spans();
  } else {
    become_producer();
    load(p, pipeline, warp);
  }
#else
  __trap();
#endif
}

}  // namespace

void run(const Plan& plan, const Buffers& buffers, cudaStream_t stream) {
  const Gradients& core = plan.core;
  const Layout layout(core, plan.splits);
  const auto is_flipped = [&](int operand) { return operand >= DX && layout.sides[operand].along == 0; };
  const auto view = [&](int operand, const Axes<5>& rows, const Axes<5>& columns) {
    Track first(rows, &rows == &core.m ? layout.m_run : run_of(rows, true), operand),
        second(columns, run_of(columns, true), operand);
    Side side = layout.sides[operand];
    if (is_flipped(operand)) std::swap(first, second), side.along = 1;
    return View(buffers.data[operand], core.batch, first, second, operand, side);
  };
  const int64_t jobs = count(core.batch) * plan.splits;
  launch(core.dtype == Dtype::f16 ? fused_kernel<__half> : fused_kernel<__nv_bfloat16>,
         std::min<int64_t>(jobs, plan.blocks), kThreads, layout.memory.bytes, stream,
         {{view(G, core.m, core.n), view(X, core.m, core.k), view(Y, core.k, core.n), view(DX, core.m, core.k),
           view(DY, core.k, core.n)},
          {is_flipped(DX), is_flipped(DY)},
          layout.memory,
          Divisor32(plan.splits),
          static_cast<int>(jobs),
          static_cast<int>(layout.steps / plan.splits),
          static_cast<int>(layout.steps % plan.splits),
          layout.n_blocks,
          layout.k_blocks,
          layout.y_buffers,
          from_host<float>(buffers.alpha),
          buffers.dbias,
          partial_elements(plan)[0] / plan.splits});
}

}  // namespace strided::gemm::fused::wgmma
