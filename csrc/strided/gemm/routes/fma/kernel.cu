// The fma route. A block gathers boxes of A and B into shared memory an element at a time, so that any strides will
// do, and each thread keeps 4x4 results. Blocks stay, and take tiles in turn.
#include "strided/device/span.cuh"
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/fma/plan.h"

namespace strided::gemm::fma {
namespace {

// Where an element is in a box, as Walk's strides have it.
struct alignas(16) Position {
  int offset, line, place, along_split;
};

struct Walker {
  static constexpr int kCapacity = 7;
  Divisor32 size[kCapacity];
  int stride[kCapacity][4];
  int rank, threads, turns, split_size;

  explicit Walker(const Walk& walk)
      : rank(static_cast<int>(walk.axes.size())),
        threads(walk.threads),
        turns(walk.turns),
        split_size(walk.split_size) {
    for (int d = 0; d < rank; ++d) {
      size[d] = Divisor32(walk.axes[d].size);
      std::copy(walk.axes[d].stride.begin(), walk.axes[d].stride.end(), stride[d]);
    }
  }

  STRIDED_INLINE Position operator()(int element) const {
    Position at{};
#pragma unroll 1
    for (int d = 0; d < rank; ++d) {
      const int index = size[d].divmod(element);
      const int* s = stride[d];
      at = {at.offset + index * s[0], at.line + index * s[1], at.place + index * s[2], at.along_split + index * s[3]};
    }
    return at;
  }
};

// One box of A times one of B.
struct alignas(16) Step {
  int rows, columns, terms;
  bool ends_sum;
  int64_t offset[3];
};

// After the operands' offsets, these nests count boxes along the cut axes of M and N, and splits of the sum.
constexpr int kDown = 3, kAcross = 4, kSplit = 5, kAlongSum = 3;

template <class T>
struct Params {
  Typed<T> io;
  Walker walkers[3];
  Indexer<6> jobs;
  Indexer<4> sum;
  int64_t job_count, steps, whole_m, whole_n, whole_k;
  Divisor32 steps_per_job, by_across, by_down;
  int rows, columns, terms, k_slices, m_pitch, n_pitch, stage_elements;
  bool partial, conj_a, conj_b;

  STRIDED_INLINE Step locate(int step) const {
    int64_t along_sum = steps_per_job.divmod(step);
    const bool ends_sum = along_sum + 1 == steps_per_job.value;
    const Offsets<6> job = jobs(blockIdx.x + int64_t{step} * gridDim.x);
    along_sum += job[kSplit] * steps_per_job.value;
    const Offsets<4> term = sum(along_sum);
    const auto left = [](int64_t whole, int64_t box, int extent) {
      return static_cast<int>(min(whole - box * extent, int64_t{extent}));
    };
    return {left(whole_m, job[kDown], rows),
            left(whole_n, job[kAcross], columns),
            along_sum < steps ? left(whole_k, term[kAlongSum], terms) : 0,
            ends_sum,
            {job[A] + term[A], job[B] + term[B], job[C]}};
  }
};

// An element's place in shared memory, and its offset from the box's origin.
struct Element {
  int slot, offset;
  bool inside;
};

// A thread's share of one operand's boxes. An element is at the thread's own position plus that of the turn.
struct Share {
  Position own;
  const Position* table;
  int turns;

  STRIDED_INLINE Share(const Walker& walker, Position* room)
      : own(walker(threadIdx.x)), table(room), turns(threadIdx.x < walker.threads ? walker.turns : 0) {
    for (int turn = threadIdx.x; turn < table_size(walker.turns); turn += blockDim.x) {
      Position at = walker(turn * walker.threads);
      at.along_split -= turn < walker.turns ? walker.split_size : 0;
      room[turn] = at;
    }
  }

  // Calls visit(elements) for kAtOnce turns at a time, so that their reads overlap.
  template <int kAtOnce, class Visit>
  STRIDED_INLINE void for_each(int lines, int places, int pitch, Visit visit) const {
    static_assert(table_size(1) % kAtOnce == 0);
#pragma unroll 1
    for (int first = 0; first < turns; first += kAtOnce) {
      Element elements[kAtOnce];
#pragma unroll
      for (int u = 0; u < kAtOnce; ++u) {
        const Position at = table[first + u];
        elements[u].slot = at.line * pitch + at.place + (own.line * pitch + own.place);
        elements[u].offset = at.offset + own.offset;
        elements[u].inside =
            (at.line < lines - own.line) & (at.place < places - own.place) & (at.along_split < -own.along_split);
      }
      visit(elements);
    }
  }
};

template <class T>
STRIDED_INLINE void gather(Wide<T>* shared, const T* global, const Share& share, int lines, int places, int pitch) {
  constexpr int kAtOnce = kIsHalf<T> ? 8 : 4;
  share.for_each<kAtOnce>(lines, places, pitch, [&](const Element(&elements)[kAtOnce]) {
    if constexpr (kIsHalf<T>) {
      // Each value has a register to itself, since packing two would wait for both. That also marks an element outside
      // the box, because there are too few predicates to keep one for each while the loads are in flight.
      uint32_t bits[kAtOnce];
#pragma unroll
      for (int u = 0; u < kAtOnce; ++u)
        bits[u] = elements[u].inside ? reinterpret_cast<const uint16_t*>(global)[elements[u].offset] : ~0U;
#pragma unroll
      for (int u = 0; u < kAtOnce; ++u) {
        T value;
        memcpy(&value, &bits[u], sizeof value);
        if (bits[u] != ~0U) shared[elements[u].slot] = widen(value);
      }
    } else {
#pragma unroll
      for (const Element& e : elements) {
        if (e.inside) copy_async(shared + e.slot, global + e.offset);
      }
    }
  });
}

template <class T>
__global__ void __launch_bounds__(most_threads(sizeof(Wide<T>)), resident_blocks(sizeof(Wide<T>)))
    fma_kernel(const __grid_constant__ Params<T> p) {
  using W = Wide<T>;
  using Piece = Vector<W, kPerVector<W>>;
  constexpr int V = kPerVector<W>, kPieces = kThreadTile / V;
  // One warp locates the next 32 steps for the whole block.
  Step* steps = shared_memory<Step>();
  static_assert(64 * sizeof(Step) == kStepBytes);
  let_next_kernel_start();
  auto* stages = reinterpret_cast<W*>(steps + 64);
  auto* tables = reinterpret_cast<Position*>(stages + 2 * p.stage_elements);
  const Share a(p.walkers[A], tables), b(p.walkers[B], tables + table_size(p.walkers[A].turns));
  const Share c(p.walkers[C], tables + table_size(p.walkers[A].turns) + table_size(p.walkers[B].turns));

  // A thread tile is pieces of 16 bytes, interleaved with its neighbours'.
  int k_slice = threadIdx.x;
  const int column = p.by_across.divmod(k_slice), row = p.by_down.divmod(k_slice);
  const int across = p.by_across.value, down = p.by_down.value;
  const int b_start = p.terms * p.m_pitch, k_slice_elements = down * kThreadTile * p.n_pitch;
  const int last = static_cast<int>((p.job_count - 1 - blockIdx.x) / gridDim.x + 1) * p.steps_per_job.value - 1;
  W sums[kThreadTile][kThreadTile] = {};
#pragma unroll 1
  for (int s = -1; s <= last; ++s) {
    if ((s + 1) % 32 == 0 && threadIdx.x < 32) steps[(s + 1 + threadIdx.x) % 64] = p.locate(s + 1 + threadIdx.x);
    if (s < 0) wait_for_last_kernel();
    wait_for_copies();
    __syncthreads();
    if (s < last) {
      const Step& next = steps[(s + 1) % 64];
      W* stage = stages + (s + 1) % 2 * p.stage_elements;
      gather(stage, p.io.a + next.offset[A], a, next.terms, next.rows, p.m_pitch);
      gather(stage + b_start, p.io.b + next.offset[B], b, next.terms, next.columns, p.n_pitch);
    }
    if (s < 0) continue;

    const Step& step = steps[s % 64];
    W* stage = stages + s % 2 * p.stage_elements;
    const int terms = k_slice < p.k_slices ? step.terms : 0;
    const W *lefts = stage + k_slice * p.m_pitch + row * V,
            *rights = stage + b_start + k_slice * p.n_pitch + column * V;
#pragma unroll 2
    for (int k = k_slice; k < terms;
         k += p.k_slices, lefts += p.k_slices * p.m_pitch, rights += p.k_slices * p.n_pitch) {
      Piece left[kPieces], right[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        left[i] = reinterpret_cast<const Piece*>(lefts)[i * down];
        right[i] = reinterpret_cast<const Piece*>(rights)[i * across];
      }
#pragma unroll
      for (int t = 0; t < kThreadTile * kThreadTile; ++t) {
        const int i = t / kThreadTile, j = t % kThreadTile;
        add_product(sums[i][j], conj_if(p.conj_a, left[i / V].at[i % V]), conj_if(p.conj_b, right[j / V].at[j % V]));
      }
    }
    if (!step.ends_sum) continue;

    // The thread tiles meet where the operands were, and leave in the result's order.
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kThreadTile; ++i) {
      W* line = stage + k_slice * k_slice_elements + ((i / V * down + row) * V + i % V) * p.n_pitch;
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        Piece piece;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          piece.at[v] = sums[i][j * V + v];
          sums[i][j * V + v] = {};
        }
        if (k_slice < p.k_slices) reinterpret_cast<Piece*>(line)[j * across + column] = piece;
      }
    }
    __syncthreads();
    const int rows = step.rows, columns = step.columns;
    const int64_t origin = step.offset[C];
    if (p.k_slices == 1 && !p.partial && !p.io.adds) {
      c.for_each<4>(rows, columns, p.n_pitch, [&, result = p.io.c + origin](const Element(&elements)[4]) {
        W values[4];
#pragma unroll
        for (int u = 0; u < 4; ++u) values[u] = stage[elements[u].inside ? elements[u].slot : 0];
#pragma unroll
        for (int u = 0; u < 4; ++u) {
          if (elements[u].inside) result[elements[u].offset] = narrow<T>(p.io.scaled(values[u]));
        }
      });
      continue;
    }
    c.for_each<1>(rows, columns, p.n_pitch, [&](const Element(&elements)[1]) {
      const auto [slot, offset, inside] = elements[0];
      if (!inside) return;
      W sum = stage[slot];
#pragma unroll 4
      for (int other = 1; other < p.k_slices; ++other) sum += stage[slot + other * k_slice_elements];
      if (p.partial) {
        reinterpret_cast<W*>(p.io.c)[origin + offset] = sum;
      } else {
        p.io.store(origin + offset, sum);
      }
    });
  }
}

// The axes, with one more stride at `counter` that counts along the first.
template <int N>
Axes<N> counted(const Axes<3>& axes, int counter) {
  Axes<N> result;
  for (const auto& axis : axes) result.push_back({axis.size, {axis.stride[A], axis.stride[B], axis.stride[C]}});
  if (counter >= 0) result[0].stride[counter] = 1;
  result.resize(std::remove_if(result.begin(), result.end(), [](const auto& a) { return a.size == 1; }) -
                result.begin());
  return result;
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Layout l(plan);
  const Axes<3> splits{{std::max<int64_t>(plan.partials, 1), {0, 0, core.outputs()}}};
  const Axes<6> jobs = join(join(counted<6>(l.n.outside, kAcross), counted<6>(l.m.outside, kDown)),
                            join(counted<6>(core.batch, -1), counted<6>(splits, kSplit)));
  dispatch_floating(core.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch<Start::early>(fma_kernel<T>, plan.blocks, plan.threads, l.shared_bytes, stream,
                         {Typed<T>(operands),  {Walker(l.walks[A]), Walker(l.walks[B]), Walker(l.walks[C])},
                          Indexer<6>(jobs),    Indexer<4>(counted<4>(l.k.outside, kAlongSum)),
                          count(jobs),         l.steps,
                          l.m.whole,           l.n.whole,
                          l.k.whole,           Divisor32(plan.k_tiles_per_split),
                          Divisor32(l.across), Divisor32(l.down),
                          l.m.extent,          l.n.extent,
                          l.k.extent,          l.k_slices,
                          l.m_pitch,           l.n_pitch,
                          l.stage_elements,    plan.partials != 0,
                          core.conj[A],        core.conj[B]});
  });
}

}  // namespace strided::gemm::fma
