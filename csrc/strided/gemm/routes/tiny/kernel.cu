// The tiny route. A block stages several small matrices, or some rows of a tall one, and each thread computes a
// thread tile of one result from shared memory.
#include "strided/device/thread_tiles.cuh"
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/tiny/plan.h"

namespace strided::gemm::tiny {
namespace {

constexpr int kThreads = 128;

template <class T>
struct Params {
  Typed<T> io;
  Staged a, b, c;
  int64_t batch, m, a_row_stride, c_row_stride;
  int n, k, items, rows;
  Divisor32 pieces, tiles_down, tiles_across;
};

template <class T, int kTile>
__global__ void __launch_bounds__(kThreads) tiny_kernel(const __grid_constant__ Params<T> p) {
  using W = Wide<T>;
  W* a = shared_memory<W>();
  W* b = a + p.a.room(p.items);
  W* c = b + p.b.room(p.items);

  int group = blockIdx.x;
  const int64_t first_row = int64_t{p.pieces.divmod(group)} * p.rows;
  const int64_t first_item = int64_t{group} * p.items;
  const int items = min(int64_t{p.items}, p.batch - first_item);
  const int rows = min(int64_t{p.rows}, p.m - first_row);
  T* result = p.io.c + first_row * p.c_row_stride;
  stage_in(a, p.io.a + first_row * p.a_row_stride, p.a, {first_item, items, rows, p.k});
  stage_in(b, p.io.b, p.b, {first_item, items, p.k, p.n});
  if (p.io.adds) stage_in(c, p.io.addends() + first_row * p.c_row_stride, p.c, {first_item, items, rows, p.n});
  wait_for_copies();
  __syncthreads();
  multiply_thread_tiles<kTile>(a, p.a, b, p.b, {first_item, items, rows, p.n}, p.k, p.tiles_down, p.tiles_across,
                               [&](int item, int row, int column, W sum) {
                                 W& slot = c[p.c.at(item, row, column)];
                                 slot = p.io.adds ? p.io.added(sum, slot) : p.io.scaled(sum);
                               });
  __syncthreads();
  stage_out(result, c, p.c, {first_item, items, rows, p.n});
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Axis<3> m = first(core.m), n = first(core.n), k = first(core.k);
  const Axis<3> piece{plan.rows, m.stride};
  const auto staged = [&](int operand, const Axis<3>& rows, const Axis<3>& columns) {
    return Staged::of(core.batch, rows, columns, operand, plan.items, operand != C && core.conj[operand]);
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
                      Divisor32(ceil_div(plan.rows, plan.thread_tile)),
                      Divisor32(ceil_div(n.size, plan.thread_tile))};
    const size_t shared = sizeof(Wide<T>) * (p.a.room(plan.items) + p.b.room(plan.items) + p.c.room(plan.items));
    launch(plan.thread_tile == 1 ? tiny_kernel<T, 1> : tiny_kernel<T, largest_thread_tile(sizeof(T))>,
           ceil_div(p.batch, plan.items) * pieces, kThreads, shared, stream, p);
  });
}

}  // namespace strided::gemm::tiny
