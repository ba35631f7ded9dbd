// The warp route. Each warp reads its operands from global memory straight into the tensor cores' registers, and
// waits for no other warp, so a small matrix costs little more than its bytes.
#include "strided/arch/mma.cuh"
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/warp/plan.h"

namespace strided::gemm::warp {
namespace {

struct Strides {
  int line, term;
};

template <class T>
struct Params {
  Typed<T> io;
  ShortNest<kBatchRank> batch;
  ShortNest<kRunsRank> runs;  // the sum's outer axes
  Divisor32 across, down, splits, k_tiles_per_run, stores_per_row;
  Strides a, b;
  int c_row, c_column;
  int m, n, k, k_tiles, k_tiles_per_split, jobs;
  int partial_elements;  // 0 if the result is written directly
  bool wide_stores;
};

// A thread's share of one MMA atom of an operand, by line. The tensor cores are told that its lines are 8 apart, and
// its terms in another order, which the result's way out undoes and a sum does not mind.
template <class T>
struct Fragment {
  uint32_t pairs[2][2];
};

template <>
struct Fragment<double> {
  double terms[2][4];
};

// A thread's terms are adjacent in the half types. In fp64 they take turns with its neighbours', to share sectors.
template <class T>
constexpr int kTermStep = kIsHalf<T> ? 1 : 4;

// A thread's two lines of one MMA atom. Past the last line it reads that one again, for sums that are not stored.
template <class T, Fetch kFetch>
struct LinePair {
  const T* starts[2];

  LinePair() = default;
  STRIDED_INLINE LinePair(const T* matrix, int line, int lines, int stride)
      : starts{advance(matrix, min(line, lines - (kFetch == Fetch::lines ? 2 : 1)) * stride),
               advance(matrix, min(line + 1, lines - 1) * stride)} {}

  // `offset` is that of the thread's first term, from which `terms` remain. The others are zero.
  STRIDED_INLINE Fragment<T> fetch(int offset, int stride, int terms) const {
    const auto read = [&](auto value, int line, int u) {
      using Stored = std::conditional_t<kIsHalf<T> && kFetch == Fetch::single, uint16_t, decltype(value)>;
      const auto* at = reinterpret_cast<const Stored*>(advance(starts[line], offset + u * kTermStep<T> * stride));
      if (u * kTermStep<T> < terms) value = *at;
      return value;
    };
    Fragment<T> f;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (!kIsHalf<T> && kFetch == Fetch::lines) {
#pragma unroll
        for (int u = 2 * i; u < 2 * i + 2; ++u) {
          const double2 both = read(double2{}, 0, u);
          f.terms[0][u] = both.x;
          f.terms[1][u] = both.y;
        }
      } else if constexpr (!kIsHalf<T>) {
#pragma unroll
        for (int u = 0; u < 4; ++u) f.terms[i][u] = read(0.0, i, u);
      } else if constexpr (kFetch == Fetch::terms) {
        const uint2 all = read(uint2{}, i, 0);
        f.pairs[i][0] = all.x;
        f.pairs[i][1] = all.y;
      } else if constexpr (kFetch == Fetch::lines) {
        const uint32_t even = read(0U, 0, 2 * i), odd = read(0U, 0, 2 * i + 1);
        f.pairs[0][i] = __byte_perm(even, odd, 0x5410);
        f.pairs[1][i] = __byte_perm(even, odd, 0x7632);
      } else {
        f.pairs[i][0] = __byte_perm(read(0U, i, 0), read(0U, i, 1), 0x5410);
        f.pairs[i][1] = __byte_perm(read(0U, i, 2), read(0U, i, 3), 0x5410);
      }
    }
    return f;
  }
};

// Of an MMA atom of the result, a thread holds two rows of four columns: sums[column % 2][2 * row + column / 2].
template <class T>
STRIDED_INLINE void multiply_add(Wide<T> (&sums)[2][4], const Fragment<T>& a, const Fragment<T>& b, int depth) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if constexpr (kIsHalf<T>) {
      arch::multiply_add<T>(sums[j], {a.pairs[0][0], a.pairs[1][0], a.pairs[0][1], a.pairs[1][1]}, b.pairs[j][0],
                            b.pairs[j][1]);
    } else {
#pragma unroll
      for (int t = 0; t < 8; ++t) {
        const int i = t % 2, u = t / 2;
        if (u * kTermStep<T> >= depth) break;
        arch::multiply_add(sums[j][2 * i], sums[j][2 * i + 1], a.terms[i][u], b.terms[j][u]);
      }
    }
  }
}

// Writes staged rows in the order of memory, so that sectors are written whole.
template <int kPitch, class T>
STRIDED_INLINE void write_rows(const Params<T>& p, const Wide<T>* staged, int corner, int rows, int columns) {
  constexpr int V = store_width(sizeof(T));
#pragma unroll 1
  for (int store = threadIdx.x % 32; store < rows * static_cast<int>(p.stores_per_row.value); store += 32) {
    int row = store;
    const int column = p.stores_per_row.divmod(row) * (p.wide_stores ? V : 1);
    if (column >= columns) continue;
    const Wide<T>* from = staged + row * kPitch + column;
    const int offset = corner + row * p.c_row + column * p.c_column;
    if (p.wide_stores) {
      Wide<T> sums[V];
      load_vectors(sums, from);
      T values[V];
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = narrow<T>(p.io.scaled(sums[v]));
      store_vectors(p.io.c + offset, values);
    } else if (p.partial_elements != 0) {
      reinterpret_cast<Wide<T>*>(p.io.c)[offset] = *from;
    } else {
      p.io.store(offset, *from);
    }
  }
}

// With no count of blocks in its bounds, the compiler saves registers by waiting for some loads before it starts
// others.
template <class T, int kDown, int kAcross, Fetch kA, Fetch kB>
__global__ void __launch_bounds__(32 * kWarps, kIsHalf<T> ? 1 : 0) warp_kernel(const __grid_constant__ Params<T> p) {
#if __CUDA_ARCH__ >= 800
  let_next_kernel_start();
  int job = blockIdx.x * kWarps + threadIdx.x / 32;
  if (job >= p.jobs) return;
  const int first_column = p.across.divmod(job) * kAcross * kSide, first_row = p.down.divmod(job) * kDown * kSide;
  const int split = p.splits.divmod(job);
  const uint4 base = p.batch.template offsets<kBatchRank>(job);
  const int rows = p.m - first_row, columns = p.n - first_column;
  const int line = threadIdx.x % 32 / 4 * 2, quad = threadIdx.x % 4;
  LinePair<T, kA> a[kDown];
  LinePair<T, kB> b[kAcross];
#pragma unroll
  for (int i = 0; i < kDown; ++i) a[i] = {p.io.a + base.x, first_row + i * kSide + line, p.m, p.a.line};
#pragma unroll
  for (int j = 0; j < kAcross; ++j) b[j] = {p.io.b + base.y, first_column + j * kSide + line, p.n, p.b.line};
  wait_for_last_kernel();

  Wide<T> sums[kDown][kAcross][2][4] = {};
  const int end = min((split + 1) * p.k_tiles_per_split, p.k_tiles);
#pragma unroll 1
  for (int k_tile = split * p.k_tiles_per_split; k_tile < end; ++k_tile) {
    int run = k_tile;
    const int first_term = p.k_tiles_per_run.divmod(run) * kSide, term = first_term + quad * (4 / kTermStep<T>);
    const uint4 at = p.runs.template offsets<kRunsRank>(run);
    Fragment<T> left[kDown], right[kAcross];
#pragma unroll
    for (int i = 0; i < kDown; ++i) left[i] = a[i].fetch(at.x + term * p.a.term, p.a.term, p.k - term);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) right[j] = b[j].fetch(at.y + term * p.b.term, p.b.term, p.k - term);
#pragma unroll
    for (int t = 0; t < kDown * kAcross; ++t)
      multiply_add(sums[t / kAcross][t % kAcross], left[t / kAcross], right[t % kAcross], p.k - first_term);
  }

  // The gap keeps a warp's writes from meeting in a bank.
  constexpr int kPitch = kAcross * kSide + 8;
  alignas(kVectorBytes) __shared__ Wide<T> staging[kWarps][kSide * kPitch];
  Wide<T>* staged = staging[threadIdx.x / 32];
  const int corner = base.z + split * p.partial_elements + first_row * p.c_row + first_column * p.c_column;
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    __syncwarp();
#pragma unroll
    for (int t = 0; t < 2 * kAcross; ++t) {
      const int row = t % 2, j = t / 2;
      const auto& s = sums[i][j];
      store_vectors(staged + (line + row) * kPitch + j * kSide + 4 * quad,
                    {s[0][2 * row], s[1][2 * row], s[0][2 * row + 1], s[1][2 * row + 1]});
    }
    __syncwarp();
    write_rows<kPitch>(p, staged, corner + i * kSide * p.c_row, min(kSide, rows - i * kSide), columns);
  }
#else
  // A build for an older GPU that is running on a newer one, from its PTX.
  __trap();
#endif
}

// Returns visit(the fetch as a constant).
template <class T, class Visit>
auto with_fetch(Fetch fetch, Visit visit) {
  if constexpr (kIsHalf<T>) {
    if (fetch == Fetch::terms) return visit(std::integral_constant<Fetch, Fetch::terms>{});
  }
  if (fetch == Fetch::lines) return visit(std::integral_constant<Fetch, Fetch::lines>{});
  return visit(std::integral_constant<Fetch, Fetch::single>{});
}

template <class T, size_t kTile = 0>
auto kernel_for(const Plan& plan, const Layout& layout) {
  constexpr int kDown = kTiles[kTile][0], kAcross = kTiles[kTile][1];
  if constexpr (kTile + 1 < kTiles.size()) {
    if (plan.tile_m != kDown * kSide || plan.tile_n != kAcross * kSide) return kernel_for<T, kTile + 1>(plan, layout);
  }
  return with_fetch<T>(layout.fetch[A], [&](auto a) {
    return with_fetch<T>(layout.fetch[B],
                         [](auto b) { return warp_kernel<T, kDown, kAcross, decltype(a)::value, decltype(b)::value>; });
  });
}

template <class T>
void run_as(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Layout layout(plan);
  const Axis<3> m = first(core.m), n = first(core.n), k = first(core.k);
  const auto small = [](int64_t value) { return static_cast<int>(value); };
  const Params<T> p{Typed<T>(operands),
                    ShortNest<kBatchRank>(core.batch),
                    ShortNest<kRunsRank>(rest(core.k)),
                    Divisor32(layout.across),
                    Divisor32(layout.down),
                    Divisor32(std::max<int64_t>(plan.partials, 1)),
                    Divisor32(ceil_div(k.size, kSide)),
                    Divisor32(layout.stores_per_row),
                    {small(m.stride[A]), small(k.stride[A])},
                    {small(n.stride[B]), small(k.stride[B])},
                    small(m.stride[C]),
                    small(n.stride[C]),
                    small(m.size),
                    small(n.size),
                    small(k.size),
                    small(layout.k_tiles),
                    small(plan.k_tiles_per_split),
                    small(layout.jobs),
                    small(plan.partials != 0 ? core.outputs() : 0),
                    layout.wide_stores};
  launch<Start::early>(kernel_for<T>(plan, layout), ceil_div(layout.jobs, kWarps), 32 * kWarps, 0, stream, p);
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Dtype dtype = plan.core.dtype;
  (dtype == Dtype::f64   ? run_as<double>
   : dtype == Dtype::f16 ? run_as<__half>
                         : run_as<__nv_bfloat16>)(plan, operands, stream);
}

}  // namespace strided::gemm::warp
