// The epilogue that keeps a running maximum of the scores as they are, with some columns hidden.
#include "strided/gemm/argmax/leaders.cuh"

namespace strided::gemm::argmax {
namespace {

struct Params : MaxParams {
  Track mask_batch, mask_columns;
  const bool* mask;  // may be null
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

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
      p.offer(at, key >> 16, column, width);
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

void launch_plain(const FusedPlan& plan, const MaxParams& params, const Buffers& buffers, Stream stream) {
  const PlacedAdjustment mask = plan.adjustments.empty() ? PlacedAdjustment{} : plan.adjustments[0];
  const Params p{params,
                 {mask.batch, first(plan.core.batch).size, 0},
                 {mask.columns, plan.layout.n_run, 0},
                 static_cast<const bool*>(buffers.operands[0])};
  const int blocks = plan.tile_n / kSide;
  launch(plan.core.dtype == Dtype::f16 ? kernel_for<__half>(blocks) : kernel_for<__nv_bfloat16>(blocks),
         blocks_for(plan, p), kThreads, plan.layout.memory.bytes, stream, p);
}

}  // namespace

void run(const FusedPlan& plan, const Buffers& buffers, Stream stream) {
  const Product& core = plan.core;
  const Layout& layout = plan.layout;
  const Results results{reinterpret_cast<Key*>(buffers.indices), buffers.values, core.outputs() / core.n[0].size,
                        plan.widens};
  const bool by_keys = core.n[0].size > layout.tiles_per_job * plan.tile_n;
  if (by_keys) check(cudaMemsetAsync(results.keys, 0, results.count * sizeof(Key), stream), "clearing the keys");
  const MaxParams p{main_loop(core, layout, layout.k_tiles, buffers.a, buffers.b),
                    {core.batch, first(core.batch).size, C},
                    {plan.rows, plan.rows_run, 0},
                    {core.n, layout.n_run, C},
                    results};
  plan.only_hides ? launch_plain(plan, p, buffers, stream) : launch_adjusted(plan, p, buffers, false, stream);
  if (by_keys) launch_flat<Start::early>(decode_kernel, results.count, stream, results);
  if (buffers.ties == nullptr) return;
  check(cudaMemsetAsync(buffers.tie_counts, 0, results.count * sizeof(int32_t), stream), "clearing the counts");
  launch_adjusted(plan, p, buffers, true, stream);
}

}  // namespace strided::gemm::argmax
