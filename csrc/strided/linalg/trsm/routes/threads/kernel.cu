// The threads route. A block stages several small systems, or some columns of one, and a thread solves a column,
// 16 rows at a time in registers. In a backward pass the block goes on to form the matrices' gradients.
#include "strided/linalg/trsm/routes/threads/plan.h"
#include "strided/linalg/trsm/routes/threads/substitute.cuh"

namespace strided::trsm::threads {
namespace {

template <class T>
struct Params {
  Buffers buffers;
  Staged m, b, x, y, dm;
  int64_t systems, total_columns, b_column, x_column, y_column, dm_elements;
  int n, items, k_slices, b_start, x_start, y_start;
  Divisor32 pieces, columns, thread_tiles;
  bool upper, unit, conj, fused;
};

template <class T, int kPanel, bool kLong, bool kSliced>
__global__ void __launch_bounds__(kThreads) threads_kernel(const __grid_constant__ Params<T> p) {
  T* m = shared_memory<T>();
  T *b = m + p.b_start, *x = m + p.x_start, *y = m + p.y_start;
  int group = blockIdx.x;
  const int64_t piece = p.pieces.divmod(group), first_column = piece * p.columns.value;
  const int64_t first_item = int64_t{group} * p.items;
  const int items = min(int64_t{p.items}, p.systems - first_item), n = p.n;
  const Portion matrices{first_item, items, n, n};
  const Portion sides{first_item, items, n, int(min(int64_t{p.columns.value}, p.total_columns - first_column))};
  stage_in(m, static_cast<const T*>(p.buffers.m), p.m, matrices);
  stage_in(b, static_cast<const T*>(p.buffers.b) + first_column * p.b_column, p.b, sides);
  if (p.fused) stage_in(y, static_cast<const T*>(p.buffers.y) + first_column * p.y_column, p.y, sides);
  wait_for_copies();
  __syncthreads();

  // A complex division is too long for every row of every column, so the diagonal is inverted in place.
  if (kIsComplex<T> && !p.unit) {
#pragma unroll 1
    for (int job = threadIdx.x; job < items * n; job += kThreads) {
      const int item = job / n, i = job % n;
      const auto reciprocal = Reciprocal<T>::of(m[p.m.at(item, i, i)]);
      // There is no room for the scale of a subnormal entry, so the rest of its equation takes it.
      if (reciprocal.scale != 1) {
        const auto lift = [&](T& value) { value = Reciprocal<T>::scaled(value, reciprocal.scale); };
#pragma unroll 1
        for (int j = 0; j < n; ++j) lift(m[p.m.at(item, i, j)]);
#pragma unroll 1
        for (int column = 0; column < sides.columns; ++column) lift(b[p.b.at(item, i, column)]);
      }
      m[p.m.at(item, i, i)] = reciprocal.inverse;
    }
    __syncthreads();
  }

  using Tile = threads::Tile<T>;
  const auto downwards = [&](const Tile& tile) { return p.upper ? tile.upside_down(n) : tile; };
  const Tile lower = p.upper ? Tile{m, p.m}.reversed(n) : Tile{m, p.m};
  const Tile known = downwards({b, p.b}), unknown = downwards({x, p.x});
  const auto over = [&](T rest, T entry) {
    if constexpr (kIsComplex<T>) {
      return p.unit ? rest : rest * entry;
    } else {
      return p.unit ? rest : rest / entry;
    }
  };
#pragma unroll 1
  for (int job = threadIdx.x; job < items * sides.columns; job += kThreads) {
    int item = job;
    const int column = p.columns.divmod(item);
    substitute<kPanel, kLong>(
        lower, p.conj, n, unknown, item, column, [&](int i) { return known(item, i, column); }, over);
  }
  __syncthreads();
  if (p.buffers.x != nullptr) stage_out(static_cast<T*>(p.buffers.x) + first_column * p.x_column, x, p.x, sides);
  if (!p.fused) return;

  // The gradients take the matrices' place. If the block has only one, it gives every thread work by taking
  // interleaved sets of columns as if they were items, whose sums wait in b's place.
  const auto put = [&](int item, int i, int j, T sum) {
    const bool inside = i == j ? !p.unit : (i < j) == p.upper;
    m[p.dm.at(item, i, j)] = inside ? -sum : T{};
  };
  if constexpr (!kSliced) {
    if (p.thread_tiles.value == n) {
      multiply_thread_tiles<1>(y, p.y, x, p.x.transposed(), matrices, sides.columns, p.thread_tiles, p.thread_tiles,
                               put);
    } else {
      multiply_thread_tiles<4>(y, p.y, x, p.x.transposed(), matrices, sides.columns, p.thread_tiles, p.thread_tiles,
                               put);
    }
  } else {
    const int terms = (sides.columns + p.k_slices - 1) / p.k_slices, area = n * n | 1;
    for (int column = sides.columns + threadIdx.x; column < terms * p.k_slices; column += kThreads) {
      for (int i = 0; i < n; ++i) x[p.x.at(0, i, column)] = y[p.y.at(0, i, column)] = T{};
    }
    __syncthreads();
    const auto sliced = [&](const Steps& s) { return Steps{s.column_step, s.row_step, s.column_step * p.k_slices}; };
    multiply_thread_tiles<4>(y, sliced(p.y), x, sliced(p.x).transposed(), {0, p.k_slices, n, n}, terms, p.thread_tiles,
                             p.thread_tiles,
                             [&](int k_slice, int i, int j, T sum) { b[k_slice * area + i * n + j] = sum; });
    __syncthreads();
    for (int element = threadIdx.x; element < n * n; element += kThreads) {
      T sum{};
      for (int k_slice = 0; k_slice < p.k_slices; ++k_slice) sum += b[k_slice * area + element];
      put(0, element / n, element % n, sum);
    }
  }
  __syncthreads();
  stage_out(static_cast<T*>(p.buffers.dm) + piece * p.dm_elements, m, p.dm, matrices);
}

}  // namespace

void run(const Plan& plan, const Buffers& buffers, cudaStream_t stream) {
  const System& s = plan.core;
  const Axis<5> all = first(s.columns), piece{plan.columns, all.stride};
  const auto staged = [&](int operand, const Axis<5>& across, bool conj = false) {
    return Staged::of(s.batch, s.rows, across, operand, plan.items, conj);
  };
  const int64_t pieces = ceil_div(all.size, plan.columns);
  dispatch_wide(s.dtype, [&](auto zero) {
    using T = decltype(zero);
    Params<T> p{buffers,
                staged(M, s.across),
                staged(B, piece),
                staged(X, piece),
                staged(Y, piece, is_complex(s.dtype)),
                staged(DM, s.across),
                count(s.batch),
                all.size,
                all.stride[B],
                all.stride[X],
                all.stride[Y],
                count(s.batch) * s.order() * s.order(),
                static_cast<int>(s.order()),
                plan.items,
                plan.k_slices,
                0,
                0,
                0,
                Divisor32(pieces),
                Divisor32(plan.columns),
                Divisor32(ceil_div(s.order(), plan.thread_tile)),
                s.upper,
                s.unit,
                s.conj,
                plan.fused};
    p.b_start = p.m.room(plan.items);
    p.x_start = p.b_start + p.b.room(plan.items);
    p.y_start = p.x_start + p.x.room(plan.items);
    const int elements = p.y_start + (plan.fused ? p.y.room(plan.items) : 0);
    // The planner slices the sum only for real types.
    const auto kernel = plan.k_slices != 0 ? threads_kernel<T, 16, false, !kIsComplex<T>>
                        : p.n <= 4         ? threads_kernel<T, 4, false, false>
                        : p.n <= 16        ? threads_kernel<T, 16, false, false>
                                           : threads_kernel<T, 16, true, false>;
    launch(kernel, ceil_div(p.systems, plan.items) * pieces, kThreads, sizeof(T) * elements, stream, p);
  });
}

}  // namespace strided::trsm::threads
