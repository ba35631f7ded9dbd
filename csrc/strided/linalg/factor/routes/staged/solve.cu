// Solves through a Cholesky factor or through LU with partial pivoting, and their gradients, in shared memory.
#include "strided/linalg/factor/routes/staged/block.cuh"

namespace strided::factor::staged {
namespace {

// Orders the candidates for a pivot by their leading bits, and then by the earlier row. Only a zero ranks as one.
template <class T>
STRIDED_INLINE unsigned pivot_key(T value, int row) {
  const auto size = fabs(real_part(value)) + fabs(imaginary_part(value));
  const unsigned bits = sizeof(size) == 4 ? __float_as_uint(size) : __double2hiint(size);
  return (size == 0 ? 1 : (bits & INT32_MAX) / 64 + 2) * 32 + 31 - row;
}

template <int kLanes>
STRIDED_INLINE unsigned greatest_of_lanes(unsigned key) {
#if __CUDA_ARCH__ >= 800
  if (kLanes == 32) key = __reduce_max_sync(kWholeWarp, key);
  constexpr int kFirstDistance = kLanes % 32 / 2;
#else
  constexpr int kFirstDistance = kLanes / 2;
#endif
#pragma unroll
  for (int distance = kFirstDistance; distance > 0; distance /= 2) key = max(key, shuffle_xor(key, distance));
  return key;
}

// A lane to each row, in registers. Rows are not exchanged: each is written back where its turn as the pivot puts it,
// and `origins` says where it came from. Returns the first column with no pivot, from 1, or 0.
template <int kLanes, class T>
STRIDED_INLINE int factor_lu(const Tile<T>& a, uint8_t* origins, int n, int item, int row, bool exists) {
  const bool live = exists && row < n;
  T own[kLanes];
#pragma unroll
  for (int j = 0; j < kLanes; ++j) own[j] = row < n && j < n ? a(item, row, j) : T{};
  __syncwarp();
  bool waiting = row < n;
  int place = 0, failed = 0;
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    if (k >= n) break;
    unsigned key = waiting ? pivot_key(own[k], row) : 0;
    key = greatest_of_lanes<kLanes>(key);
    const int chosen = 31 - key % 32;
    const bool singular = key / 32 == 1;
    if (singular && failed == 0) failed = k + 1;
    if (row == chosen) waiting = false, place = k;
    const T pivot = shuffle(own[k], chosen, kLanes);
    if (waiting && !singular) own[k] = trsm::divide(own[k], pivot);
#pragma unroll
    for (int j = k + 1; j < kLanes; ++j) {
      if (j % 4 == 0 && j >= n) break;
      const T above = shuffle(own[j], chosen, kLanes);
      if (waiting) add_product(own[j], -own[k], above);
    }
  }
  if (!live) return failed;
  origins[item * n + place] = row;
#pragma unroll
  for (int j = 0; j < kLanes; ++j) {
    if (j < n) a(item, place, j) = own[j];
  }
  return failed;
}

// With no B, the right-hand sides are the identity.
template <class T, int kOrder>
__global__ void __launch_bounds__(kMostThreads) lu_kernel(const __grid_constant__ Params p) {
  constexpr int kPanel = panel_of(kOrder);
  const Block<T> block(p);
  const int n = p.n;
  const bool inverts = p.buffers.b == nullptr;
  const Tile<T> a = block.read(M, p.buffers.m), b = block.tile(B, B), x = block.tile(X, X), y = block.tile(Y, Y);
  auto* origins = reinterpret_cast<uint8_t*>(block.tile(DM, DM).data);
  if (!inverts) block.read(B, p.buffers.b);
  if (p.fused) block.read(Y, p.buffers.y);
  wait_for_copies();
  __syncthreads();
  block.template for_each_row<kOrder>([&](int item, int row, bool exists) {
    const int failed = factor_lu<kOrder>(p.transposed ? a.transposed() : a, origins, n, item, row, exists);
    if (exists && row == 0 && p.buffers.info != nullptr) block.info(item) = failed;
  });
  __syncthreads();
  // The transpose's factors are U^T and then L^T, and its unknowns are permuted in place of its right-hand sides.
  const Tile<T> solved = p.transposed ? b : x;
  for_each_column(block.items, block.columns, [&](int item, int column) {
    const auto side = [&](int i) {
      const int origin = p.transposed ? i : origins[item * n + i];
      return !inverts ? b(item, origin, column) : origin == column ? T{1} : T{};
    };
    substitute<kPanel, (kOrder > kPanel)>(a, false, n, solved, item, column, side,
                                          [&](T rest, T entry) { return p.transposed ? Divide{}(rest, entry) : rest; });
    solve_upper<kPanel, (kOrder > kPanel)>(a, false, n, solved, item, column, [&](T rest, T entry) {
      return p.transposed ? rest : Divide{}(rest, entry);
    });
    for (int i = 0; p.transposed && i < n; ++i) x(item, origins[item * n + i], column) = b(item, i, column);
  });
  __syncthreads();
  block.write(X, p.buffers.x, x.data);
  if (!p.fused) return;
  const Tile<T> dm = block.tile(DM, M);
  multiply<kThreadTile<T>>(x, y.transposed(), block.items, n, n, block.columns,
                           [&](int item, int i, int j, T sum) { dm(item, i, j) = -sum; });
  __syncthreads();
  block.write(DM, p.buffers.dm, dm.data);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) inverse_gradient_kernel(const __grid_constant__ Params p) {
  const Block<T> block(p);
  const int n = p.n;
  const Tile<T> m = block.read(M, p.buffers.m), g = block.read(B, p.buffers.b);
  const Tile<T> half = block.tile(X, X), x = block.tile(X, B);
  wait_for_copies();
  __syncthreads();
  multiply<kThreadTile<T>>(m, g, block.items, n, n, n, [&](int item, int i, int j, T sum) { half(item, i, j) = sum; });
  __syncthreads();
  multiply<kThreadTile<T>>(half, m, block.items, n, n, n, [&](int item, int i, int j, T sum) { x(item, i, j) = -sum; });
  __syncthreads();
  block.write(X, p.buffers.x, x.data);
}

template <class T, int kOrder>
__global__ void __launch_bounds__(kMostThreads) cholesky_solve_kernel(const __grid_constant__ Params p) {
  constexpr int kPanel = panel_of(kOrder);
  const Block<T> block(p);
  const int n = p.n;
  const Tile<T> l = block.read(M, p.buffers.m), b = block.read(B, p.buffers.b), x = block.tile(X, X);
  if (p.fused) block.read(Y, p.buffers.y);
  wait_for_copies();
  __syncthreads();
  for_each_column(block.items, block.columns, [&](int item, int column) {
    const auto side = [&](int i) { return b(item, i, column); };
    substitute<kPanel, (kOrder > kPanel)>(l, false, n, x, item, column, side, Divide{});
    solve_upper<kPanel, (kOrder > kPanel)>(l.transposed(), true, n, x, item, column);
  });
  __syncthreads();
  block.write(X, p.buffers.x, x.data);
  if constexpr (!kIsComplex<T>) {
    if (!p.fused) return;
    const Tile<T> s = block.tile(DM, B), dm = block.tile(DM, Y);
    multiply<4>(x, block.tile(Y, Y).transposed(), block.items, n, n, block.columns,
                [&](int item, int i, int j, T sum) { s(item, i, j) = sum; });
    __syncthreads();
    for_each_column(block.items, n, [&](int item, int j) {
      for (int i = 0; i <= j; ++i) {
        s(item, i, j) = s(item, j, i) = s(item, i, j) + s(item, j, i);
        if (p.triangular_gradient && i < j) l(item, i, j) = 0;
      }
    });
    __syncthreads();
    multiply<4>(s, l, block.items, n, n, n,
                [&](int item, int i, int j, T sum) { dm(item, i, j) = p.triangular_gradient && i < j ? 0 : -sum; });
    __syncthreads();
    block.write(DM, p.buffers.dm, dm.data);
  }
}

}  // namespace

void run_solve(const Plan& plan, const Buffers& buffers, Stream stream) {
  launch_staged(plan, buffers, stream, [operation = plan.core.operation](auto zero, auto order) {
    using T = decltype(zero);
    return operation == Operation::cholesky_solve ? cholesky_solve_kernel<T, order()>
           : operation == Operation::inverse_grad ? inverse_gradient_kernel<T>
                                                  : lu_kernel<T, order()>;
  });
}

}  // namespace strided::factor::staged
