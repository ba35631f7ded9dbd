// The dmma route. A block gathers k-tiles of A and B by elements or vectors, so that any strides will do, and
// multiplies them on the fp64 tensor cores. Those are as fast as fp32 arithmetic, so single precision is widened on its
// way there, or rounded to TF32 where that is allowed.
#include "strided/gemm/routes/dmma/plan.h"
#include "strided/gemm/routes/dmma/tile.cuh"

namespace strided::gemm::dmma {
namespace {

template <class T>
struct Params {
  Typed<T> io;
  Indexer<3> batch;
  ShortNest<kRank, 2> rows, columns, terms;  // with the offsets in A and C, in B and C, and in A and B
  Divisor32 inner_tiles, outer_tiles, splits;
  int m, n, k, k_tiles, k_tiles_per_split;
  int64_t outputs;
  Staging<T> a, b;
  bool goes_down_first, c_along_n, bias_along_n, conj_a, conj_b;
};

// A warp's MMA atoms of a tile.
template <class T, class S>
struct WarpTile {
  using R = Real<T>;
  using Sum = typename S::Sum;
  static constexpr int P = S::P;
  struct Step {
    decltype(as_factor(Sum{})) left[S::kDown][S::kStep / 2], right[S::kAcross][S::kStep / 4];
  };

  const Params<T>& p;
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int row = warp / S::kWarpsAcross * 16 + line, column = warp % S::kWarpsAcross * 8 / P;
  // A complex element of B stands for the real matrix [re im; -im re].
  const int a_part = quad % P, b_part = (quad ^ line) % P;
  const int sign_bit = (a_part * (b_part ^ p.conj_a)) ^ (b_part * p.conj_b) ? INT32_MIN : 0;
  const int left_start = p.a.place(row, quad / P) + a_part * sizeof(R);
  const int right_start = S::kLeftBytes + p.b.place(column + line / P, quad / P) + b_part * sizeof(R);
  Sum sums[S::kDown][S::kAcross][4] = {};

  STRIDED_INLINE Step read(const char* stage, int step) const {
    const auto at = [&](int place) -> Sum { return *reinterpret_cast<const R*>(stage + place); };
    Step s;
#pragma unroll
    for (int t = 0; t < S::kStep / 4; ++t) {
      const int term = (step * S::kStep + 4 * t) / P;
#pragma unroll
      for (int j = 0; j < S::kAcross; ++j)
        s.right[j][t] = as_factor(at(right_start + p.b.place(j * S::kColumnStep, term)), P == 1 ? 0 : sign_bit);
#pragma unroll
      for (int i = 0; i < 2 * S::kDown; ++i)
        s.left[i / 2][2 * t + i % 2] = as_factor(at(left_start + p.a.place(i / 2 * S::kRowStep + i % 2 * 8, term)));
    }
    return s;
  }

  STRIDED_INLINE void add(const Step& s) {
#pragma unroll
    for (int i = 0; i < S::kDown; ++i) {
#pragma unroll
      for (int j = 0; j < S::kAcross; ++j) multiply_add(sums[i][j], s.left[i], s.right[j]);
    }
  }

  STRIDED_INLINE void leave_in(R* tile) const {
#pragma unroll
    for (int t = 0; t < 4 * S::kDown * S::kAcross; ++t) {
      const int i = t / 4 / S::kAcross, j = t / 4 % S::kAcross;
      const int element = (row + i * S::kRowStep + t % 4 / 2 * 8) * (S::kColumns + 1) + column + j * S::kColumnStep;
      tile[element * P + 2 * quad + t % 2] = static_cast<R>(sums[i][j][t % 4]);
    }
  }
};

// Writes a tile that is in shared memory, with the threads along whichever side is nearer to contiguous in the result.
template <class S, class T>
STRIDED_INLINE void write_tile(const Params<T>& p, int64_t origin, const Line* lines, int rows, int columns) {
  constexpr int kPitch = S::kColumns + 1;
  const bool along_n = p.c_along_n;
  const int own = along_n ? threadIdx.x % S::kColumns : threadIdx.x % S::kRows;
  if (own >= (along_n ? columns : rows)) return;
  const unsigned own_offset = lines[along_n ? S::kRows + own : own].out;
  T* c = p.io.c + origin + own_offset;
  const T* staged = shared_memory<T>() + own * (along_n ? 1 : kPitch);
  const Line* others = along_n ? lines : lines + S::kRows;
  const int step = kThreads / (along_n ? S::kColumns : S::kRows), end = along_n ? rows : columns;
  const int begin = along_n ? threadIdx.x / S::kColumns : threadIdx.x / S::kRows, pitch = along_n ? kPitch : 1;
  // Multiplying by 1 would queue behind the other blocks' products.
  if (!p.io.scales && !p.io.adds) {
#pragma unroll 4
    for (int i = begin; i < end; i += step) c[others[i].out] = staged[i * pitch];
    return;
  }
  // A bias is found by its column's offset in the result, and a thread may keep to one column.
  const bool fixed = p.io.is_bias && p.bias_along_n == along_n;
  const T* addend = p.io.addends() + (!p.io.is_bias ? origin + own_offset : fixed ? own_offset : 0);
#pragma unroll 1
  for (int first = begin; first < end; first += kAddendsInFlight * step) {
    T addends[kAddendsInFlight] = {};
#pragma unroll
    for (int u = 0, i = first; u < kAddendsInFlight; ++u, i += step) {
      if (p.io.adds && i < end) addends[u] = addend[fixed ? 0 : others[i].out];
    }
#pragma unroll
    for (int u = 0, i = first; u < kAddendsInFlight; ++u, i += step) {
      if (i < end) c[others[i].out] = p.io.added(staged[i * pitch], addends[u]);
    }
  }
}

template <class T, class S>
__global__ void __launch_bounds__(kThreads, S::kGiven.resident) dmma_kernel(const __grid_constant__ Params<T> p) {
#if __CUDA_ARCH__ >= 900
  constexpr int kTerms = kDepth / S::P;
  int item = blockIdx.x;
  const int inner = p.inner_tiles.divmod(item), outer = p.outer_tiles.divmod(item), split = p.splits.divmod(item);
  const int first_row = (p.goes_down_first ? inner : outer) * S::kRows;
  const int first_column = (p.goes_down_first ? outer : inner) * S::kColumns;
  const int rows = min(S::kRows, p.m - first_row), columns = min(S::kColumns, p.n - first_column);
  const int first_k_tile = split * p.k_tiles_per_split, k_tiles = min(p.k_tiles_per_split, p.k_tiles - first_k_tile);
  const Offsets<3> base = p.batch(item);

  __shared__ Line lines[S::kRows + S::kColumns];
  for (int i = threadIdx.x; i < S::kRows + S::kColumns; i += kThreads) {
    const uint4 at = i < S::kRows ? p.rows.template offsets<kRank>(first_row + i)
                                  : p.columns.template offsets<kRank>(first_column + i - S::kRows);
    lines[i] = {at.x, at.y};
  }
  __syncthreads();
  const Feed<T, S::kRows> a(p.io.a + base[A], p.a, lines, rows);
  const Feed<T, S::kColumns> b(p.io.b + base[B], p.b, lines + S::kRows, columns);
  const auto stage = [](unsigned k_tile) { return shared_memory<char>() + k_tile % S::kStages * S::kStageBytes; };
  const auto load = [&](int k_tile) {
    if (k_tile < k_tiles) {
      const int first = (first_k_tile + k_tile) * kTerms;
      const uint4 at = p.terms.template offsets<kRank>(first + threadIdx.x % 32);
      const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(stage(k_tile)));
      a.stage(to, at.x, p.k - first);
      b.stage(to + S::kLeftBytes, at.y, p.k - first);
    }
    __pipeline_commit();
  };
  const auto await_k_tile = [] {
    __pipeline_wait_prior(S::kStages - 2);
    __syncthreads();
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < S::kStages - 1; ++k_tile) load(k_tile);

  WarpTile<T, S> warp_tile{p};
  if constexpr (S::kReadsAhead) {
    await_k_tile();
    auto now = warp_tile.read(stage(0), 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
#pragma unroll
      for (int step = 1; step <= S::kSteps; ++step) {
        if (step == S::kSteps) await_k_tile();
        const auto next = warp_tile.read(stage(min(k_tile + step / S::kSteps, k_tiles - 1)), step % S::kSteps);
        warp_tile.add(now);
        if (step == 1) load(k_tile + S::kStages - 1);
        now = next;
      }
    }
  } else {
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      await_k_tile();
      load(k_tile + S::kStages - 1);
#pragma unroll
      for (int step = 0; step < S::kSteps; ++step) warp_tile.add(warp_tile.read(stage(k_tile), step));
    }
  }

  // The sums meet where the operands were.
  __syncthreads();
  warp_tile.leave_in(shared_memory<Real<T>>());
  __syncthreads();
  write_tile<S>(p, base[C] + split * p.outputs, lines, rows, columns);
#else
  // A build for an older GPU that is running on a newer one, from its PTX.
  __trap();
#endif
}

template <class T, bool kTf32, int kTile = 0>
void launch_tile(const Plan& plan, int64_t blocks, cudaStream_t stream, const Params<T>& p) {
  if constexpr (tile_of(kTile, kTf32).columns >= kLeastLines * kParts<T>) {
    using S = Shape<T, kTile, kTf32>;
    if (plan.shape == kTile) return launch(dmma_kernel<T, S>, blocks, kThreads, plan.shared_bytes, stream, p);
  }
  if constexpr (kTile + 1 < kTileCount) launch_tile<T, kTf32, kTile + 1>(plan, blocks, stream, p);
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Layout layout(plan);
  const int64_t splits = std::max<int64_t>(plan.partials, 1);
  const auto small = [](int64_t value) { return static_cast<int>(value); };
  dispatch_wide(core.dtype, [&](auto zero) {
    using T = decltype(zero);
    // Blocks that run together then share the most of their operands.
    const auto [inner, outer] = std::minmax(layout.down, layout.across);
    const Params<T> p{Typed<T>(operands),
                      Indexer<3>(core.batch),
                      ShortNest<kRank, 2>(project(core.m, A, C)),
                      ShortNest<kRank, 2>(project(core.n, B, C)),
                      ShortNest<kRank, 2>(project(core.k, A, B)),
                      Divisor32(inner),
                      Divisor32(outer),
                      Divisor32(splits),
                      small(count(core.m)),
                      small(count(core.n)),
                      small(count(core.k)),
                      small(layout.k_tiles),
                      small(plan.k_tiles_per_split),
                      core.outputs(),
                      Staging<T>(layout, A, plan.tile_m),
                      Staging<T>(layout, B, plan.tile_n),
                      layout.down < layout.across,
                      layout.along_columns[C],
                      !plan.transposed,
                      core.conj[A],
                      core.conj[B]};
    const auto start = plan.tf32 ? launch_tile<T, std::is_same_v<Real<T>, float>> : launch_tile<T, false>;
    start(plan, count(core.batch) * splits * inner * outer, stream, p);
  });
}

}  // namespace strided::gemm::dmma
