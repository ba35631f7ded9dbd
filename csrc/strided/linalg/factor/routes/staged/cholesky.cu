// Cholesky and its gradient in shared memory, a panel of columns at a time. Up to order 16 there is only one panel.
#include "strided/linalg/factor/routes/staged/block.cuh"

namespace strided::factor::staged {
namespace {

// A factor's diagonal holds square roots, which are far from both ends of the range. That makes fp32's quick division
// safe, and it has no branch to hold up the steps after it.
struct OverRoot {
  template <class T>
  STRIDED_INLINE T operator()(T rest, T entry) const {
    if constexpr (sizeof(real_part(entry)) == sizeof(float)) {
      return trsm::Reciprocal<T>::scaled(rest, __fdividef(1, real_part(entry)));
    } else {
      return trsm::Reciprocal<T>::scaled(rest, 1 / real_part(entry));
    }
  }
};

// A singular matrix of whole numbers has a pivot of exactly zero only if the quotients before it are exact.
struct ExactlyOverRoot {
  template <class T, class Entry>
  STRIDED_INLINE T operator()(T rest, Entry entry) const {
    if constexpr (kIsComplex<T>) {
      return {rest.re / real_part(entry), rest.im / real_part(entry)};
    } else {
      return rest / entry;
    }
  }
};

// A lane to each row of a diagonal block, in registers. Returns the first column that is not positive, from 1, or 0.
template <int kLanes, class T>
STRIDED_INLINE int factor_diagonal(const Tile<T>& a, const Tile<T>& l, int width, int item, int row, bool exists,
                                   bool check_nan) {
  using Scaling = trsm::Reciprocal<T>;
  const bool live = exists && row < width;
  T own[kLanes];
  typename Scaling::Real own_pivot = 1;
#pragma unroll
  for (int j = 0; j < kLanes; ++j) own[j] = row < width && j <= row ? a(item, row, j) : T{};
  __syncwarp();
  int failed = 0;
#pragma unroll
  for (int k = 0; k < kLanes; ++k) {
    if (k >= width) break;
    const auto pivot = shuffle(real_part(own[k]), k, kLanes);
    if ((pivot <= 0 || (check_nan && is_nan(pivot))) && failed == 0) failed = k + 1;
    if (row == k) own_pivot = pivot;
    own[k] = ExactlyOverRoot{}(own[k], sqrt(pivot));
#pragma unroll
    for (int j = k + 1; j < kLanes; ++j) add_product(own[j], -own[k], conj_if(true, shuffle(own[k], j, kLanes)));
  }
#pragma unroll
  for (int j = 0; j < kLanes; ++j) {
    if (live && j < width) l(item, row, j) = j < row ? own[j] : T{};
  }
  // The imaginary part is the zero that was just written.
  if (live) reinterpret_cast<typename Scaling::Real&>(l(item, row, row)) = sqrt(own_pivot);
  return failed;
}

// The factor takes the matrix's place. If they are stored in opposite orders, it takes the triangle that is not read.
template <class T, int kOrder>
__global__ void __launch_bounds__(kMostThreads) cholesky_kernel(const __grid_constant__ Params p) {
  constexpr int kPanel = panel_of(kOrder);
  const Block<T> block(p);
  const Tile<T> a = block.read(M, p.buffers.m), l = block.tile(X, M);
  wait_for_copies();
  __syncthreads();
#pragma unroll 1
  for (int start = 0;; start += kPanel) {
    const int width = min(kPanel, p.n - start), next = start + width, below = p.n - next;
    const Tile<T> diagonal = l.from(start, start);
    block.template for_each_row<kPanel>([&](int item, int row, bool exists) {
      const int failed = factor_diagonal<kPanel>(a.from(start, start), diagonal, width, item, row, exists, p.check_nan);
      const int before = p.buffers.first_row + start;
      if (!exists || row != 0 || (before != 0 && (failed == 0 || block.info(item) != 0))) return;
      block.info(item) = failed != 0 ? before + failed : 0;
    });
    __syncthreads();
    if (kOrder == kPanel || below == 0) break;

    const Tile<T> panel = l.from(next, start), trailing = a.from(next, next);
    for_each_column(block.items, below, [&](int item, int row) {
      substitute<kPanel, true>(
          diagonal, true, kPanel, panel.transposed(), item, row, [&](int j) { return a(item, next + row, start + j); },
          ExactlyOverRoot{});
#pragma unroll
      for (int j = 0; j < kPanel; ++j) l(item, start + j, next + row) = T{};
    });
    __syncthreads();
    const auto subtract = [&](int item, int i, int j, T sum) {
      if (i >= j) trailing(item, i, j) -= sum;
    };
    multiply<kThreadTile<T>>(panel, panel.transposed(), block.items, below, below, kPanel, subtract, true);
    __syncthreads();
  }
  block.write(X, p.buffers.x, l.data);
}

// A diagonal block of the gradient: L^-T sym(tril(L^T G)) L^-1 / 2, in G's place.
template <int kPanel, class T>
STRIDED_INLINE void differentiate_diagonal(const Tile<T>& l, const Tile<T>& g, int items, int width) {
  for_each_column(items, width, [&](int item, int j) {
    T own[kPanel];
#pragma unroll
    for (int k = 0; k < kPanel; ++k) own[k] = k >= j && k < width ? g(item, k, j) : 0;
#pragma unroll
    for (int i = 0; i < kPanel; ++i) {
      if (i >= width) break;
      T sum = 0;
#pragma unroll
      for (int k = i; k < kPanel; ++k) {
        if (k < width) sum += l(item, k, i) * own[k];
      }
      if (i >= j) g(item, i, j) = g(item, j, i) = sum / 2;
    }
  });
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    __syncthreads();
    for_each_column(items, width, [&](int item, int j) {
      solve_upper<kPanel, false>(l.transposed(), false, width, side == 0 ? g : g.transposed(), item, j, OverRoot{});
    });
  }
  __syncthreads();
}

// The forward's steps in reverse. The result is symmetric, so it does not matter in which order it is stored.
template <class T, int kOrder>
__global__ void __launch_bounds__(kMostThreads) gradient_kernel(const __grid_constant__ Params p) {
  constexpr int kPanel = panel_of(kOrder);
  const Block<T> block(p);
  const Tile<T> l = block.read(M, p.buffers.m), g = block.read(B, p.buffers.b);
  wait_for_copies();
  __syncthreads();
#pragma unroll 1
  for (int start = (p.n - 1) / kPanel * kPanel; start >= 0; start -= kPanel) {
    const int width = min(kPanel, p.n - start), next = start + width, below = p.n - next;
    if (kOrder > kPanel && below > 0) {
      const Tile<T> panel = l.from(next, start), own = g.from(next, start);
      multiply<4>(g.from(next, next), panel, block.items, below, kPanel, below,
                  [&](int item, int i, int j, T sum) { own(item, i, j) = own(item, i, j) / 2 - sum; });
      __syncthreads();
      for_each_column(block.items, below, [&](int item, int row) {
        solve_upper<kPanel, true>(l.from(start, start).transposed(), false, kPanel, own.transposed(), item, row,
                                  OverRoot{});
#pragma unroll
        for (int j = 0; j < kPanel; ++j) g(item, start + j, next + row) = own(item, row, j);
      });
      __syncthreads();
      multiply<2>(own.transposed(), panel, block.items, kPanel, kPanel, below,
                  [&](int item, int i, int j, T sum) { g(item, start + i, start + j) -= 2 * sum; });
      __syncthreads();
    }
    differentiate_diagonal<kPanel>(l.from(start, start), g.from(start, start), block.items, width);
  }
  block.write(X, p.buffers.x, g.data);
}

}  // namespace

void run_cholesky(const Plan& plan, const Buffers& buffers, Stream stream) {
  launch_staged(plan, buffers, stream, [&](auto zero, auto order) {
    using T = decltype(zero);
    if constexpr (!kIsComplex<T>) {
      if (plan.core.operation == Operation::cholesky_grad) return gradient_kernel<T, order()>;
    }
    return cholesky_kernel<T, order()>;
  });
}

}  // namespace strided::factor::staged
