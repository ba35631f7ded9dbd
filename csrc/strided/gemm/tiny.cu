// The tiny route. A block stages several small matrices, or some rows of a tall one, and each thread computes a
// square of one result from shared memory.
#include "strided/device/staging.cuh"
#include "strided/gemm/typed.cuh"

namespace strided::gemm {
namespace {

constexpr int kThreads = 128;

template <class T>
struct Params {
  Typed<T> io;
  Staged a, b, c;
  int64_t batch, m, a_row_stride, c_row_stride;
  int n, k, items, rows;
  Divisor32 pieces, squares_down, squares_across;
};

template <class T, int kTile>
__global__ void __launch_bounds__(kThreads) tiny_kernel(const __grid_constant__ Params<T> p) {
  using W = Wide<T>;
  W* a = shared_memory<W>();
  W* b = a + p.items * p.a.item_step;
  W* c = b + p.items * p.b.item_step;

  int group = blockIdx.x;
  const int64_t first_row = int64_t{p.pieces.split(group)} * p.rows;
  const int64_t first_item = int64_t{group} * p.items;
  const int items = min(int64_t{p.items}, p.batch - first_item);
  const int rows = min(int64_t{p.rows}, p.m - first_row);
  T* result = p.io.c + first_row * p.c_row_stride;
  stage_in(a, p.io.a + first_row * p.a_row_stride, p.a, {first_item, items, rows, p.k});
  stage_in(b, p.io.b, p.b, {first_item, items, p.k, p.n});
  if (p.io.adds) stage_in(c, result, p.c, {first_item, items, rows, p.n});
  __syncthreads();

  // A square's rows and columns are interleaved with its neighbours', which spreads a warp over the banks.
  const int down = p.squares_down.value, across = p.squares_across.value;
  for (int square = threadIdx.x; square < items * down * across; square += kThreads) {
    int item = square;
    const int column = p.squares_across.split(item);
    const int row = p.squares_down.split(item);
    int from_a[kTile], from_b[kTile];
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      from_a[t] = item * p.a.item_step + min(row + t * down, rows - 1) * p.a.row_step;
      from_b[t] = item * p.b.item_step + min(column + t * across, p.n - 1) * p.b.column_step;
    }
    W sums[kTile][kTile] = {};
#pragma unroll 2
    for (int k = 0; k < p.k; ++k) {
      W left[kTile], right[kTile];
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        left[t] = a[from_a[t] + k * p.a.column_step];
        right[t] = b[from_b[t] + k * p.b.row_step];
      }
#pragma unroll
      for (int i = 0; i < kTile * kTile; ++i) sums[i / kTile][i % kTile] += left[i / kTile] * right[i % kTile];
    }
#pragma unroll
    for (int i = 0; i < kTile * kTile; ++i) {
      const int r = row + i / kTile * down, q = column + i % kTile * across;
      if (r >= rows || q >= p.n) continue;
      W& slot = c[item * p.c.item_step + r * p.c.row_step + q * p.c.column_step];
      const W value = p.io.scaled(sums[i / kTile][i % kTile]);
      slot = p.io.adds ? value + p.io.beta * slot : value;
    }
  }
  __syncthreads();
  stage_out(result, c, p.c, {first_item, items, rows, p.n});
}

}  // namespace

void run_tiny(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Axis<3> m = first(core.m), n = first(core.n), k = first(core.k);
  const Axis<3> piece{plan.rows, m.stride};
  const auto staged = [&](int operand, const Axis<3>& rows, const Axis<3>& columns) {
    const Axis<1> down{rows.size, {rows.stride[operand]}}, across{columns.size, {columns.stride[operand]}};
    const bool conj = operand != C && core.conj[operand];
    const Axes<1> items = project(core.batch, operand);
    return plan.items == 1 ? Staged::piece(items, down, across, conj) : Staged(items, down, across, conj);
  };
  const int64_t pieces = ceil_div(m.size, plan.rows);
  dispatch_floating(core.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Params<T> p{Typed<T>(operands),
                      staged(A, piece, k),
                      staged(B, k, n),
                      staged(C, piece, n),
                      count(core.batch),
                      m.size,
                      m.stride[A],
                      m.stride[C],
                      static_cast<int>(n.size),
                      static_cast<int>(k.size),
                      plan.items,
                      plan.rows,
                      Divisor32(pieces),
                      Divisor32(ceil_div(plan.rows, plan.tile)),
                      Divisor32(ceil_div(n.size, plan.tile))};
    const size_t shared = sizeof(Wide<T>) * plan.items * (p.a.item_step + p.b.item_step + p.c.item_step);
    launch(plan.tile == 1 ? tiny_kernel<T, 1> : tiny_kernel<T, 4>, ceil_div(p.batch, plan.items) * pieces, kThreads,
           shared, stream, p);
  });
}

}  // namespace strided::gemm
