// The panels route. A block keeps a tile of columns in shared memory and streams the matrix past it, 16 columns at
// a time. For each panel, a thread per column substitutes through the diagonal block, and then all threads
// subtract from the rows below. No block is inverted, so the accuracy is that of substitution.
#include "strided/device/span.cuh"
#include "strided/linalg/trsm/lower.cuh"
#include "strided/linalg/trsm/routes/panels/plan.h"

namespace strided::trsm::panels {
namespace {

template <class T>
struct Params {
  Lower<T> s;
  Indexer<3> batch;
  Indexer<2> columns;  // B and X
  int64_t total_columns;
  Divisor32 tiles;
  int width_bits, pitch, padded_order;
  bool b_down, x_down;  // whether the rows are nearer to contiguous than the columns
};

// Visits a tile so that neighbouring threads are neighbours in global memory.
template <class Visit>
STRIDED_INLINE void for_each_element(bool down, int rows, int columns, int width_bits, const int64_t* offsets,
                                     int64_t row_stride, Visit visit) {
  if (down && columns > 1) {
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < rows; i += 32) {
      const int64_t offset = i * row_stride;
#pragma unroll 1
      for (int c = threadIdx.x / 32; c < columns; c += blockDim.x / 32) visit(i, c, offsets[c] + offset);
    }
  } else if (const int c = threadIdx.x & ((1 << width_bits) - 1); c < columns) {
    const int step = blockDim.x >> width_bits;
    int i = threadIdx.x >> width_bits;
    int64_t offset = offsets[c] + i * row_stride;
#pragma unroll 1
    for (; i < rows; i += step, offset += step * row_stride) visit(i, c, offset);
  }
}

// Starts fetching columns [start, start + 16) from the diagonal down, a column to a line of `panel`. Whole warps
// take part, `threads` in all.
template <class T>
STRIDED_INLINE void fetch_panel(T* panel, int pitch, const Lower<T>& s, const T* matrix, int start, int thread,
                                int threads) {
  // One panel ahead does not cover the latency of global memory, so a later one is called into the L2 cache.
  constexpr int kAhead = 2 * kPanel;
  const int rows = s.n - start;
  matrix += start * (s.row[M] + s.across[M]);
  // These loops are short, and unrolling them would cost more to set up than it saves.
  const int j = thread % kPanel, step = threads / kPanel;
  if (abs(s.across[M]) < abs(s.row[M])) {
    int i = thread / kPanel;
    const T* from = matrix + i * s.row[M] + j * s.across[M];
    const int64_t jump = step * s.row[M];
#pragma unroll 1
    for (; i < rows; i += step, from += jump) {
      if (i > j) copy_async(panel + j * pitch + i, from);
    }
#pragma unroll 1
    for (i = kAhead + thread; i < rows; i += threads) prefetch(matrix + i * s.row[M] + kAhead * s.across[M]);
  } else {
#pragma unroll 1
    for (int i = thread; i < rows; i += threads) {
      const T* from = matrix + i * s.row[M];
#pragma unroll
      for (int column = 0; column < kPanel; ++column, from += s.across[M]) {
        if (i > column) copy_async(panel + column * pitch + i, from);
      }
    }
#pragma unroll 1
    for (int i = kAhead + thread; i < rows; i += threads) prefetch(matrix + i * s.row[M] + (kAhead + j) * s.across[M]);
  }
}

// A panel's work on a tile, from its row `top` down: a thread substitutes through a column of the diagonal block,
// unless that is solved already.
template <int kWide, class T>
STRIDED_INLINE void advance_by_thread_tiles(const Params<T>& p, T* top, const T* panel, int panel_pitch,
                                            const T* inverse, int rows, int columns, bool solved) {
  if (threadIdx.x < columns && !solved) {
    T x[kPanel];
#pragma unroll
    for (int i = 0; i < kPanel; ++i) x[i] = top[i * p.pitch + threadIdx.x];
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      x[j] = x[j] * inverse[j];
#pragma unroll
      for (int group = (j + 1) / 4 * 4; group < kPanel; group += 4) {
        T factors[4];
        load_vectors(factors, panel + j * panel_pitch + group);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (group + i > j) add_product(x[group + i], -conj_if(p.s.conj, factors[i]), x[j]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kPanel; ++i) top[i * p.pitch + threadIdx.x] = x[i];
  }
  __syncthreads();

  // A thread takes 4 rows by kWide columns, and eight neighbouring threads take 16 rows.
  const int group_bits = p.width_bits - (kWide == 4 ? 2 : 0);
  const int jobs = (rows - kPanel) / 4 << group_bits;
#pragma unroll 1
  for (int job = threadIdx.x; job < jobs; job += blockDim.x) {
    // Shared memory serves a wide read twice as fast if lanes 1 or 2 apart want the same address, so those two
    // bits go one to the rows and one to the columns.
    const int index = group_bits == 0 ? job : (job & ~6) | (job & 2) << 1 | (job & 4) >> 1;
    const int row = ((index >> (2 + group_bits)) + 1) * kPanel + index % 4 * 4;
    const int column = (index / 4 & ((1 << group_bits) - 1)) * kWide;
    T rest[4][kWide];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_vectors(rest[i], top + (row + i) * p.pitch + column);
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      T factors[4], unknowns[kWide];
      load_vectors(factors, panel + j * panel_pitch + row);
      load_vectors(unknowns, top + j * p.pitch + column);
#pragma unroll
      for (int i = 0; i < 4 * kWide; ++i)
        add_product(rest[i / kWide][i % kWide], -conj_if(p.s.conj, factors[i / kWide]), unknowns[i % kWide]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) store_vectors(top + (row + i) * p.pitch + column, rest[i]);
  }
}

// The same on a single column, with a thread for each row. That pays where a product is several instructions.
template <class T>
STRIDED_INLINE void advance_by_rows(T* column, const T* panel, int pitch, const T* inverse, int rows, bool conj,
                                    bool solved) {
  if (threadIdx.x < 32 && !solved) {
    const int row = threadIdx.x % kPanel;
    const T scale = inverse[row];
    T x = column[row];
#pragma unroll
    for (int j = 0; j < kPanel - 1; ++j) {
      const T factor = -conj_if(conj, panel[j * pitch + row]), unknown = shuffle(x * scale, j);
      if (row > j) add_product(x, factor, unknown);
    }
    __syncwarp();
    if (threadIdx.x < kPanel) column[row] = x * scale;
  }
  __syncthreads();
#pragma unroll 1
  for (int row = kPanel + threadIdx.x; row < rows; row += blockDim.x) {
    T rest = column[row];
#pragma unroll
    for (int j = 0; j < kPanel; ++j) add_product(rest, -conj_if(conj, panel[j * pitch + row]), column[j]);
    column[row] = rest;
  }
}

// A column's part in a diagonal block, for a system with a subnormal entry, whose reciprocal may overflow.
template <class T>
STRIDED_INLINE void divide_through(const Params<T>& p, T* column, const T* panel, int64_t matrix, int start) {
#pragma unroll 1
  for (int i = 0; i < min(kPanel, p.s.n - start); ++i) {
    T rest = column[i * p.pitch];
#pragma unroll 1
    for (int j = 0; j < i; ++j)
      add_product(rest, -conj_if(p.s.conj, panel[j * (p.padded_order + 4) + i]), column[j * p.pitch]);
    column[i * p.pitch] = divide(rest, p.s.diagonal(matrix, start + i));
  }
}

// Rows and columns past the system's own hold whatever was in shared memory. Nothing flows back from them.
template <class T, int kWide>
__global__ void __launch_bounds__(512, sizeof(T) == 4 ? 2 : 1) panels_kernel(const __grid_constant__ Params<T> p) {
  const Lower<T>& s = p.s;
  const int width = 1 << p.width_bits, panel_pitch = p.padded_order + 4;
  int64_t* b_offsets = shared_memory<int64_t>();
  int64_t* x_offsets = b_offsets + width;
  T* inverse = reinterpret_cast<T*>(x_offsets + width);
  T* panels = inverse + p.padded_order;
  T* tile = panels + 2 * kPanel * panel_pitch;

  int system = blockIdx.x;
  const int64_t first_column = int64_t{p.tiles.divmod(system)} * width;
  const int columns = min(int64_t{width}, p.total_columns - first_column);
  const Offsets<3> base = p.batch(system);
  fetch_panel(panels, panel_pitch, s, s.m + base[M], 0, threadIdx.x, blockDim.x);
  if (threadIdx.x < columns) {
    const Offsets<2> offsets = p.columns(first_column + threadIdx.x);
    b_offsets[threadIdx.x] = base[B] + offsets[0];
    x_offsets[threadIdx.x] = base[X] + offsets[1];
  }
  __syncthreads();
  for_each_element(p.b_down, s.n, columns, p.width_bits, b_offsets, s.row[B],
                   [&](int i, int c, int64_t offset) { copy_async(tile + i * p.pitch + c, s.b + offset); });
  bool subnormal = false;
#pragma unroll 1
  for (int i = threadIdx.x; i < s.n; i += blockDim.x) {
    const Reciprocal<T> reciprocal = s.inverse_diagonal(base[M], i);
    inverse[i] = reciprocal.inverse;
    subnormal |= reciprocal.scale != 1;
  }
  subnormal = __syncthreads_or(subnormal);

  // The warps that substitute are the critical path, so any others do the fetching.
  const int first_fetcher = width < blockDim.x ? max(width, 32) : 0;
  for (int start = 0; start < s.n; start += kPanel) {
    const T* panel = panels + (start / kPanel % 2) * kPanel * panel_pitch;
    T* top = tile + start * p.pitch;
    wait_for_copies();
    __syncthreads();
    if (start + kPanel < s.n && threadIdx.x >= first_fetcher) {
      fetch_panel(panels + (1 - start / kPanel % 2) * kPanel * panel_pitch, panel_pitch, s, s.m + base[M],
                  start + kPanel, threadIdx.x - first_fetcher, blockDim.x - first_fetcher);
    }

    if (subnormal && threadIdx.x < columns) divide_through(p, top + threadIdx.x, panel, base[M], start);
    if constexpr (kWide == 1 && kIsComplex<T>) {
      advance_by_rows(top, panel, panel_pitch, inverse + start, s.n - start, s.conj, subnormal);
    } else {
      advance_by_thread_tiles<kWide>(p, top, panel, panel_pitch, inverse + start, p.padded_order - start, columns,
                                     subnormal);
    }
  }
  if (kWide == 4 && p.x_down) {
    // Going down a column one element at a time would meet bank conflicts.
#pragma unroll 1
    for (int c = threadIdx.x / 32 * 4; c < columns; c += blockDim.x / 8) {
      T* to[4];
#pragma unroll
      for (int v = 0; v < 4; ++v) to[v] = s.x + x_offsets[min(c + v, columns - 1)];
#pragma unroll 1
      for (int i = threadIdx.x % 32; i < s.n; i += 32) {
        T values[4];
        load_vectors(values, tile + i * p.pitch + c);
#pragma unroll
        for (int v = 0; v < 4; ++v) {
          if (c + v < columns) to[v][i * s.row[X]] = values[v];
        }
      }
    }
    return;
  }
  for_each_element(p.x_down, s.n, columns, p.width_bits, x_offsets, s.row[X],
                   [&](int i, int c, int64_t offset) { s.x[offset] = tile[i * p.pitch + c]; });
}

}  // namespace

void run(const Plan& plan, const Buffers& buffers, cudaStream_t stream) {
  const System& s = plan.core;
  const int64_t tiles = ceil_div(count(s.columns), plan.columns);
  const auto down = [&](int operand) { return s.rows.stride[operand] < first(s.columns).stride[operand]; };
  dispatch_wide(s.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Params<T> p{Lower<T>(s, buffers),
                      Indexer<3>(project(s.batch, M, B, X)),
                      Indexer<2>(project(s.columns, B, X)),
                      count(s.columns),
                      Divisor32(tiles),
                      log2_of(plan.columns),
                      static_cast<int>(panel_pitch(plan.columns)),
                      static_cast<int>(round_up(s.order(), kPanel)),
                      down(B),
                      down(X)};
    launch(plan.columns == 1 ? panels_kernel<T, 1> : panels_kernel<T, 4>, count(s.batch) * tiles, plan.threads,
           plan.shared_bytes, stream, p);
  });
}

}  // namespace strided::trsm::panels
