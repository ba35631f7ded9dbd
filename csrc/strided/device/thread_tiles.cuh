// Products of staged matrices.
#pragma once

#include "strided/device/staging.cuh"

namespace strided {

// Each thread computes thread tiles of kTile x kTile elements of left * right, and calls emit(item, row, column, sum)
// for those inside the portion. A thread tile's rows and columns are interleaved with its neighbours', which spreads a
// warp over the banks. `down` and `across` count the thread tiles of one matrix.
template <int kTile, class W, class Count, class Emit>
STRIDED_INLINE void multiply_thread_tiles(const W* left, Steps left_steps, const W* right, Steps right_steps,
                                          const Portion& result, int terms, const Count& down, const Count& across,
                                          Emit emit) {
  const int row_gap = down.value, column_gap = across.value;
#pragma unroll 1
  for (int thread_tile = threadIdx.x; thread_tile < result.items * row_gap * column_gap; thread_tile += blockDim.x) {
    int item = thread_tile;
    const int column = across.divmod(item);
    const int row = down.divmod(item);
    const W *rows[kTile], *columns[kTile];
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      rows[t] = left + left_steps.at(item, min(row + t * row_gap, result.rows - 1), 0);
      columns[t] = right + right_steps.at(item, 0, min(column + t * column_gap, result.columns - 1));
    }
    W sums[kTile][kTile] = {};
#pragma unroll 2
    for (int k = 0; k < terms; ++k) {
      W a[kTile], b[kTile];
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        a[t] = rows[t][k * left_steps.column_step];
        b[t] = columns[t][k * right_steps.row_step];
      }
#pragma unroll
      for (int i = 0; i < kTile * kTile; ++i) add_product(sums[i / kTile][i % kTile], a[i / kTile], b[i % kTile]);
    }
#pragma unroll
    for (int i = 0; i < kTile * kTile; ++i) {
      const int r = row + i / kTile * row_gap, q = column + i % kTile * column_gap;
      if (r < result.rows && q < result.columns) emit(item, r, q, sums[i / kTile][i % kTile]);
    }
  }
}

}  // namespace strided
