// The matrix's gradient for a few columns, where writing it is the whole cost. A block takes a 64x64 tile.
#include "strided/device/span.cuh"
#include "strided/linalg/trsm/gradient/routes/outer/plan.h"
#include "strided/linalg/trsm/lower.cuh"

namespace strided::trsm::gradient::outer {
namespace {

constexpr int kSide = 64, kRows = 8, kThreads = 256;

// The columns that are staged at once.
template <class T>
constexpr int kDepth = sizeof(T) <= 8 ? 32 : 16;

// out[r, q] = -sum(u[r] v[q]) over the columns, with q the contiguous index. It is cut into square tiles.
template <class T>
struct Params {
  struct Factor {
    const T* data;
    int64_t row, column;
    int operand;
  } factors[2];
  T* out;
  Indexer<3> batch;  // u, v, out
  int64_t r_stride, q_stride;
  Divisor32 tiles;  // along each side
  int n, columns;   // with no columns, the triangle is left as it is
  bool lower, unit;

  Params(const System& s, const Buffers& buffers, bool only_zeros)
      : out(static_cast<T*>(buffers.dm)),
        tiles(ceil_div(s.order(), kSide)),
        n(static_cast<int>(s.order())),
        columns(only_zeros ? 0 : static_cast<int>(first(s.columns).size)),
        unit(s.unit) {
    const bool q_is_j = s.across.stride[DM] < s.rows.stride[DM];
    for (const int operand : {X, Y}) {
      factors[(operand == X) == q_is_j ? 1 : 0] = {static_cast<const T*>(operand == Y ? buffers.y : buffers.x),
                                                   s.rows.stride[operand], first(s.columns).stride[operand], operand};
    }
    batch = Indexer<3>(project(s.batch, factors[0].operand, factors[1].operand, DM));
    r_stride = (q_is_j ? s.rows : s.across).stride[DM];
    q_stride = (q_is_j ? s.across : s.rows).stride[DM];
    lower = q_is_j != s.upper;
  }

  // Whether a rectangle has any of the triangle.
  STRIDED_INLINE bool touches(int r, int height, int q, int width) const {
    return max(r, q) < n && (lower ? r + height > q : q + width > r);
  }
};

// Starts fetching `lines` rows of `depth` columns. A warp lies along the columns or, in eights, along both.
template <class T>
STRIDED_INLINE void stage(T (&staged)[kDepth<T>][kSide + 4], const T* from, const typename Params<T>::Factor& factor,
                          int lines, int depth) {
  const bool down = depth == 1 || factor.row < factor.column;
  const int i = down ? threadIdx.x % kSide : threadIdx.x / 8, step = down ? kThreads / kSide : 8;
  int c = down ? threadIdx.x / kSide : threadIdx.x % 8;
  from += i * factor.row + c * factor.column;
  const bool first = i < lines, second = !down && i + 32 < lines;
#pragma unroll 1
  for (; c < depth; c += step, from += step * factor.column) {
    if (first) copy_async(&staged[c][i], from);
    if (second) copy_async(&staged[c][i + 32], from + 32 * factor.row);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) outer_kernel(const __grid_constant__ Params<T> p) {
  __shared__ __align__(16) T staged[2][kDepth<T>][kSide + 4];
  int system = blockIdx.x;
  const int first_q = p.tiles.divmod(system) * kSide, first_r = p.tiles.divmod(system) * kSide;
  const Offsets<3> base = p.batch(system);
  const int lane = threadIdx.x % 32, rows = threadIdx.x / 32 * kRows;
  const auto has_half = [&](int half) { return p.touches(first_r + rows, kRows, first_q + 32 * half, 32); };

  T sums[kRows][2] = {};
  const int columns = p.touches(first_r, kSide, first_q, kSide) ? p.columns : 0;
  for (int start = 0; start < columns; start += kDepth<T>) {
    const int depth = min(kDepth<T>, columns - start);
    if (start > 0) __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto& factor = p.factors[side];
      const int first = side == 0 ? first_r : first_q;
      stage<T>(staged[side], factor.data + base[side] + first * factor.row + start * factor.column, factor, p.n - first,
               depth);
    }
    wait_for_copies();
    __syncthreads();
    const auto add = [&](auto first_half, auto last_half) {
#pragma unroll 4
      for (int c = 0; c < depth; ++c) {
        T u[kRows];
        load_vectors(u, &staged[0][c][rows]);
#pragma unroll
        for (int half = first_half; half <= last_half; ++half) {
          const T v = conj_if(p.factors[1].operand == Y, staged[1][c][lane + 32 * half]);
#pragma unroll
          for (int i = 0; i < kRows; ++i) add_product(sums[i][half], -conj_if(p.factors[0].operand == Y, u[i]), v);
        }
      }
    };
    constexpr std::integral_constant<int, 0> left;
    constexpr std::integral_constant<int, 1> right;
    if (has_half(0)) {
      has_half(1) ? add(left, right) : add(left, left);
    } else if (has_half(1)) {
      add(right, right);
    }
  }
  if (first_r + rows >= p.n) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int q = first_q + lane + 32 * half, r = first_r + rows;
    if (q >= p.n) break;
    // The rows of this thread that lie in the triangle are [begin, end).
    const int begin = p.lower ? q + p.unit - r : 0, end = p.lower ? kRows : q + !p.unit - r;
    T* to = p.out + base[2] + r * p.r_stride + q * p.q_stride;
#pragma unroll
    for (int i = 0; i < kRows; ++i, to += p.r_stride) {
      const bool inside = i >= begin && i < end;
      if (r + i < p.n && !(inside && p.columns == 0)) *to = inside ? sums[i][half] : T{};
    }
  }
}

void run_or_mask(const System& s, const Buffers& buffers, bool only_zeros, cudaStream_t stream) {
  const int64_t tiles = ceil_div(s.order(), kSide);
  dispatch_wide(s.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(outer_kernel<T>, count(s.batch) * tiles * tiles, kThreads, 0, stream, Params<T>(s, buffers, only_zeros));
  });
}

}  // namespace

void run(const Plan& plan, const Buffers& buffers, Stream stream) { run_or_mask(plan.core, buffers, false, stream); }

void mask(const System& core, const Buffers& buffers, Stream stream) { run_or_mask(core, buffers, true, stream); }

}  // namespace strided::trsm::gradient::outer
