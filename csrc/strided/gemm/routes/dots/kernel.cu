// The dots route. A few lanes share one split of the sum for one small thread tile of the result, reading straight
// from global memory. If the sum has several splits, each leaves a partial sum.
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/dots/plan.h"

namespace strided::gemm::dots {
namespace {

template <class T>
struct Params {
  Typed<T> io;
  Indexer<3> batch, k;
  int64_t a_row, b_column, c_row, c_column;
  int m, n, lanes;
  Divisor64 by_lanes, tiles_across, tiles_down, items;
  int64_t length, terms, splits;
  int64_t partial_elements;  // 0 if the result is written directly
  bool conj_a, conj_b;
};

// V consecutive terms are read at once; k then counts such vectors.
template <class T, int kTile, int V, bool kOneAxis = false>
__global__ void __launch_bounds__(kFlatThreads, sizeof(T) <= 4 ? 3 : 1)
    dots_kernel(const __grid_constant__ Params<T> p) {
  let_next_kernel_start();
  using W = Wide<T>;
  constexpr int kInFlight = kTile == 1 ? (V == 1 ? 8 : 2) : sizeof(T) <= 4 ? 4 : 1;
  int64_t split = global_thread();
  const int lane = p.by_lanes.divmod(split);
  const int column = p.tiles_across.divmod(split) * kTile;
  const int row = p.tiles_down.divmod(split) * kTile;
  const Offsets<3> base = p.batch(p.items.divmod(split));
  const T* a = p.io.a + base[A] + row * p.a_row;
  const T* b = p.io.b + base[B] + column * p.b_column;
  const int64_t end = min((split + 1) * p.terms, p.length);

  W sums[kTile][kTile] = {};
  for (int64_t start = split * p.terms + lane; start < end; start += kInFlight * p.lanes) {
    Vector<T, V> left[kInFlight][kTile] = {}, right[kInFlight][kTile] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int64_t k = start + u * p.lanes;
      const Offsets<3> term = kOneAxis ? Offsets<3>{k * p.k.stride[0][A], k * p.k.stride[0][B]} : p.k(k);
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        using Terms = const Vector<T, V>;
        if (k < end && row + t < p.m) left[u][t] = *reinterpret_cast<Terms*>(a + term[A] + t * p.a_row);
        if (k < end && column + t < p.n) right[u][t] = *reinterpret_cast<Terms*>(b + term[B] + t * p.b_column);
      }
    }
#pragma unroll
    for (int u = 0; u < kInFlight * V; ++u) {
#pragma unroll
      for (int i = 0; i < kTile * kTile; ++i) {
        add_product(sums[i / kTile][i % kTile], conj_if(p.conj_a, widen(left[u / V][i / kTile].at[u % V])),
                    conj_if(p.conj_b, widen(right[u / V][i % kTile].at[u % V])));
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kTile * kTile; ++i) {
    const W sum = sum_lanes(sums[i / kTile][i % kTile], p.lanes);
    const int r = row + i / kTile, q = column + i % kTile;
    if (lane != 0 || split >= p.splits || r >= p.m || q >= p.n) continue;
    const int64_t offset = base[C] + r * p.c_row + q * p.c_column;
    if (p.partial_elements == 0) {
      p.io.store(offset, sum);
    } else {
      reinterpret_cast<W*>(p.io.c)[split * p.partial_elements + offset] = sum;
    }
  }
}

// Whether every run of `width` terms is one aligned vector in both operands.
bool sums_vectors(const Product& p, int64_t width) {
  const Axis<3> inner = first(p.k);
  int64_t strides = inner.size;
  for (const auto& axis : join(rest(p.k), p.batch)) strides |= axis.stride[A] | axis.stride[B];
  return inner.stride[A] == 1 && inner.stride[B] == 1 && strides % width == 0 &&
         std::min(p.alignment[A], p.alignment[B]) == kVectorBytes;
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Axis<3> m = first(core.m), n = first(core.n);
  const int64_t down = ceil_div(m.size, plan.thread_tile), across = ceil_div(n.size, plan.thread_tile);
  const int64_t splits = std::max<int64_t>(plan.partials, 1);
  dispatch_floating(core.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int width = plan.thread_tile == 1 && sums_vectors(core, kPerVector<T>) ? kPerVector<T> : 1;
    const Axes<3> k = in_vectors(core.k, width);
    const auto kernel = plan.thread_tile > 1 ? (k.size() == 1 ? dots_kernel<T, 4, 1, true> : dots_kernel<T, 4, 1>)
                        : width > 1          ? dots_kernel<T, 1, kPerVector<T>>
                                             : dots_kernel<T, 1, 1>;
    launch_flat(kernel, splits * count(core.batch) * down * across * plan.lanes, stream,
                {Typed<T>(operands),
                 Indexer<3>(core.batch),
                 Indexer<3>(k),
                 m.stride[A],
                 n.stride[B],
                 m.stride[C],
                 n.stride[C],
                 static_cast<int>(m.size),
                 static_cast<int>(n.size),
                 plan.lanes,
                 Divisor64(plan.lanes),
                 Divisor64(across),
                 Divisor64(down),
                 Divisor64(count(core.batch)),
                 count(k),
                 plan.terms_per_split / width,
                 splits,
                 plan.partials != 0 ? core.outputs() : 0,
                 core.conj[A],
                 core.conj[B]});
  });
}

}  // namespace strided::gemm::dots
