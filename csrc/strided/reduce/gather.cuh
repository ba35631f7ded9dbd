// The forward routes, shared by every reduction. A reduction is a functor with:
//   Element, State       the type of x, and a partial result
//   start(out)           the State of no elements, for the result at that offset
//   absorb(state, values, valid, position)   takes in consecutive elements; those past `valid` are padding
//   preview(state, groups, valid, lanes)     lets a row's lanes confer before they absorb; all of a warp calls it
//   pad(first)           the padding that goes with a real element
//   merge(a, b)          two partial results as one
//   finish(state, out)   writes the result
//   kMarks               whether it can write the NaN record, through mark(values, dense_offset)
//   kPrefetches          whether it computes for so long that a row's next round should be on its way meanwhile
#pragma once

#include "strided/device/index.cuh"
#include "strided/device/span.cuh"
#include "strided/reduce/kernels.h"

namespace strided::reduce {

template <class T>
using Group = T[kGroup];

template <class T>
STRIDED_INLINE uint8_t nan_bits(const Group<T>& values) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) bits |= is_nan(widen(values[i])) ? 1U << i : 0;
  return bits;
}

template <class Op>
struct GatherParams {
  Op op;
  const typename Op::Element* x;
  typename Op::State* partials;
  Indexer<3> kept;     // X, DENSE, OUT; for columns, in units of a thread's width
  Indexer<2> reduced;  // X, DENSE; for rows, without the line itself
  int64_t outputs, length, line;
  Plan plan;
  Divisor64 by_splits, per_line;  // a line of the innermost reduced axis: its groups for rows, else its elements
  int lane_bits;
  int64_t out_step;   // between a thread's adjacent columns
  int pitch;          // short_rows
  bool whole_groups;  // rows: a result is one line of aligned groups

  STRIDED_INLINE void deliver(const typename Op::State& state, int64_t split, int64_t output, int64_t offset) const {
    if (plan.splits == 1 || plan.local) return op.finish(state, offset);
    partials[split * outputs + output] = state;
  }
};

template <class Op, class T>
STRIDED_INLINE void load_padded(const Op& op, Group<T>& values, const T* from, int valid, int step = 1) {
  values[0] = from[0];
#pragma unroll
  for (int i = 1; i < kGroup; ++i) values[i] = i < valid ? from[i * step] : op.pad(values[0]);
}

// Merges the states of threads `across` apart. Those of the block's first `across` threads end up complete.
template <class Op, int V>
STRIDED_INLINE void merge_down(const Op& op, typename Op::State (&states)[V], int across) {
  __shared__ typename Op::State handed[V][kThreads / 2];
  // This runs once, so its time is that of fetching its code.
#pragma unroll 1
  for (int half = kThreads / 2; half >= across; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
#pragma unroll
      for (int v = 0; v < V; ++v) handed[v][threadIdx.x - half] = states[v];
    }
    __syncthreads();
    if (threadIdx.x < half) {
#pragma unroll
      for (int v = 0; v < V; ++v) states[v] = op.merge(states[v], handed[v][threadIdx.x]);
    }
  }
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 3) gather_rows_kernel(const __grid_constant__ GatherParams<Op> p) {
  using T = typename Op::Element;
  constexpr int kInFlight = sizeof(T) < 8 ? 8 / sizeof(T) : 1;
  const int lanes = p.plan.lanes, lane = threadIdx.x & (lanes - 1);
  int64_t output = global_thread() >> p.lane_bits;
  const int64_t split = p.by_splits.split(output);
  const bool live = output < p.outputs;
  const Offsets<3> base = p.kept(live ? output : 0);
  const int64_t begin = split * p.plan.stretch;
  const int groups = live ? min(p.plan.stretch, p.plan.groups - begin) : 0;  // 0 or less past the end

  begin_early_kernel();
  auto state = p.op.start(base[OUT]);
  for (int round = 0; round < min(p.plan.stretch, p.plan.groups); round += kInFlight * lanes) {
    Group<T> values[kInFlight];
    int64_t position[kInFlight], dense[kInFlight];
    int valid[kInFlight];
    const int next = round + lane;
    if (p.whole_groups) {
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        position[u] = (begin + next) * kGroup + u * lanes * kGroup;
        dense[u] = base[DENSE] + position[u];
        valid[u] = next + u * lanes < groups ? kGroup : 0;
        if (valid[u] != 0) load_vectors(values[u], p.x + base[X] + position[u]);
        if (Op::kPrefetches && next + (u + kInFlight) * lanes < groups)
          prefetch(p.x + base[X] + position[u] + kInFlight * lanes * kGroup);
      }
    } else {
      // All whole groups are asked for before any is used, or any partial one is waited for.
      uint4 whole[kInFlight][sizeof(Group<T>) / kVectorBytes] = {};
      const T* from[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        int64_t index = begin + next + u * lanes;
        const int64_t group = p.per_line.split(index);
        const Offsets<2> offsets = p.reduced(index);
        const T* line = p.x + base[X] + offsets[X];
        const int64_t aligned = group * kGroup - skew_of(line);
        const int64_t start = max(aligned, int64_t{0});
        valid[u] = next + u * lanes < groups ? min(aligned + kGroup, p.line) - start : 0;
        position[u] = index * p.line + start;
        dense[u] = base[DENSE] + offsets[DENSE] + start;
        from[u] = line + start;
        if (valid[u] == kGroup) load_vectors(whole[u], reinterpret_cast<const uint4*>(from[u]));
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        memcpy(values[u], whole[u], sizeof whole[u]);
        if (valid[u] > 0 && valid[u] < kGroup) load_padded(p.op, values[u], from[u], valid[u]);
      }
    }
    p.op.preview(state, values, valid, lanes);
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (valid[u] <= 0) continue;
      p.op.absorb(state, values[u], valid[u], position[u]);
      if constexpr (Op::kMarks) p.op.mark(values[u], dense[u]);
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) state = p.op.merge(state, shuffle_xor(state, distance));
  if (p.plan.local) {
    __shared__ typename Op::State states[kWarps];
    const int warp = threadIdx.x / 32;
    if (lane == 0) states[warp] = state;
    __syncthreads();
    if (split != 0) return;
    for (int other = 1; other < p.plan.splits; ++other) state = p.op.merge(state, states[warp + other]);
  }
  if (live && lane == 0) p.deliver(state, split, output, base[OUT]);
}

template <class Op>
__global__ void __launch_bounds__(kThreads) gather_short_rows_kernel(const __grid_constant__ GatherParams<Op> p) {
  begin_early_kernel();
  using T = typename Op::Element;
  const int64_t first_row = blockIdx.x * p.plan.rows;
  const int rows = min(p.plan.rows, p.outputs - first_row), length = p.length;
  const T* span = stage_span(shared_memory<T>(), p.x + first_row * length, rows * length);
  Group<T> values;
  const bool wide = sizeof(T) < 8 && p.pitch == 1 && (reinterpret_cast<uintptr_t>(span) | length * sizeof(T)) % 8 == 0;
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    const Offsets<3> base = p.kept(first_row + row);
    const T* line = span + static_cast<int>(base[DENSE] - first_row * length);
    auto state = p.op.start(base[OUT]);
    int position = 0;
    const auto take_groups = [&](auto load) {
      for (; position + kGroup <= length; position += kGroup) {
        load();
        p.op.absorb(state, values, kGroup, position);
      }
    };
    if (wide) {
      take_groups([&] { load_vectors<8>(values, line + position); });
    } else if (p.pitch == 1) {
      take_groups([&] { load_padded(p.op, values, line + position, kGroup); });
    }
    for (; position < length; position += kGroup) {
      const int valid = min(kGroup, length - position);
      load_padded(p.op, values, line + position * p.pitch, valid, p.pitch);
      p.op.absorb(state, values, valid, position);
    }
    p.op.finish(state, base[OUT]);
  }
  if constexpr (Op::kMarks) {
    for (int i = threadIdx.x * kGroup; i < rows * length; i += blockDim.x * kGroup) {
      load_padded(p.op, values, span + i, rows * length - i);
      p.op.mark(values, first_row * length + i);
    }
  }
}

template <class Op, int V>
__global__ void __launch_bounds__(kThreads, 2) gather_columns_kernel(const __grid_constant__ GatherParams<Op> p) {
  using T = typename Op::Element;
  const int across = kThreads >> p.lane_bits;
  int64_t block = blockIdx.x;
  const int64_t split = p.by_splits.split(block);
  const int64_t team = block * across + (threadIdx.x & (across - 1));
  const bool live = team * V < p.outputs;
  const Offsets<3> base = p.kept(live ? team : 0);
  const int64_t end = live ? min((split + 1) * p.plan.stretch, p.plan.groups) : 0;

  begin_early_kernel();
  typename Op::State states[V];
#pragma unroll
  for (int v = 0; v < V; ++v) states[v] = p.op.start(base[OUT] + v * p.out_step);
  const auto take = [&](int64_t position, int valid, auto offsets_of) {
    T values[kGroup][V] = {};
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i < valid) load_vectors(values[i], p.x + base[X] + offsets_of(i)[X]);
    }
    if constexpr (Op::kMarks && V == kGroup) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (i < valid) p.op.mark(values[i], base[DENSE] + offsets_of(i)[DENSE]);
      }
    }
#pragma unroll
    for (int v = 0; v < V; ++v) {
      Group<T> column;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) column[i] = i < valid ? values[i][v] : p.op.pad(values[0][v]);
      p.op.absorb(states[v], column, valid, position);
    }
  };
  for (int64_t group = split * p.plan.stretch + threadIdx.x / across; group < end; group += p.plan.lanes) {
    const int64_t position = group * kGroup;
    int64_t lines = position;
    if (p.per_line.split(lines) + kGroup <= p.line) {
      const Offsets<2> start = p.reduced(position);
      take(position, kGroup, [&](int i) {
        return Offsets<2>{start[X] + i * p.reduced.stride[0][X], start[DENSE] + i * p.reduced.stride[0][DENSE]};
      });
    } else {
      take(position, min(int64_t{kGroup}, p.length - position), [&](int i) { return p.reduced(position + i); });
    }
  }
  merge_down(p.op, states, across);
  if (!live || threadIdx.x >= across) return;
#pragma unroll
  for (int v = 0; v < V; ++v) p.deliver(states[v], split, team * V + v, base[OUT] + v * p.out_step);
}

template <class Op>
__global__ void __launch_bounds__(kThreads) merge_partials_kernel(const __grid_constant__ GatherParams<Op> p) {
  const int across = kThreads >> p.lane_bits;
  const int64_t output = int64_t{blockIdx.x} * across + (threadIdx.x & (across - 1));
  const bool live = output < p.outputs;
  const int64_t out = p.kept(live ? output : 0)[OUT];
  begin_early_kernel();
  typename Op::State state[] = {p.op.start(out)};
#pragma unroll 8
  for (int64_t split = threadIdx.x / across; split < (live ? p.plan.splits : 0); split += kThreads / across) {
    state[0] = p.op.merge(state[0], p.partials[split * p.outputs + output]);
  }
  merge_down(p.op, state, across);
  if (live && threadIdx.x < across) p.op.finish(state[0], out);
}

template <class Op>
struct ReferenceParams {
  Op op;
  const typename Op::Element* x;
  Nest<2> nest;  // X and OUT: the kept axes, then the reduced ones
  int kept_rank, rank;
  int64_t outputs, length;
};

template <class Op>
__global__ void gather_reference_kernel(const __grid_constant__ ReferenceParams<Op> p) {
  begin_early_kernel();
  if (global_thread() >= p.outputs) return;
  const Offsets<2> base = p.nest(0, p.kept_rank, global_thread());
  // Two levels keep the rounding error of a long sum small.
  constexpr int64_t kRun = 4096;
  auto total = p.op.start(base[1]);
  for (int64_t start = 0; start < p.length; start += kRun) {
    auto run = p.op.start(base[1]);
    for (int64_t position = start; position < min(start + kRun, p.length); ++position) {
      Group<typename Op::Element> values;
      load_padded(p.op, values, p.x + base[0] + p.nest(p.kept_rank, p.rank, position)[0], 1);
      p.op.absorb(run, values, 1, position);
    }
    total = p.op.merge(total, run);
  }
  p.op.finish(total, base[1]);
}

template <class Op>
void gather(const Reduction& r, const Plan& plan, const Op& op, const Buffers& buffers, cudaStream_t stream) {
  using T = typename Op::Element;
  static_assert(sizeof(typename Op::State) <= kStateBytes);
  const T* x = static_cast<const T*>(buffers.x);
  if constexpr (!Op::kMarks) {
    if (plan.route == Route::reference) {
      const Axes<2> kept = project(r.kept, X, OUT), all = join(kept, project(r.reduced, X, OUT));
      return launch_flat<Start::early>(
          gather_reference_kernel<Op>, r.outputs(), stream,
          {op, x, Nest<2>(all), int(kept.size()), int(all.size()), r.outputs(), r.length()});
    }
  }

  const Axes<3> kept = project(r.kept, X, DENSE, OUT);
  const Axes<5> reduced = plan.route == Route::rows ? rest(r.reduced) : r.reduced;
  GatherParams<Op> p{op,
                     x,
                     static_cast<typename Op::State*>(buffers.scratch),
                     Indexer<3>(in_vectors(kept, plan.width)),
                     Indexer<2>(project(reduced, X, DENSE)),
                     r.outputs(),
                     r.length(),
                     first(r.reduced).size,
                     plan,
                     Divisor64(plan.splits),
                     Divisor64(plan.route == Route::rows ? plan.groups / count(reduced) : first(r.reduced).size),
                     log2_of(plan.lanes),
                     first(kept).stride[OUT],
                     static_cast<int>(r.pitch()),
                     r.reduced.size() == 1 && r.x_has_vectors(kGroup)};
  if (plan.route == Route::rows) {
    launch_flat<Start::early>(gather_rows_kernel<Op>, p.outputs * plan.splits * plan.lanes, stream, p);
  } else if (plan.route == Route::short_rows) {
    launch<Start::early>(gather_short_rows_kernel<Op>, ceil_div(p.outputs, plan.rows), plan.lanes,
                         plan.rows * p.length * sizeof(T) + kVectorBytes, stream, p);
  } else {
    constexpr int kWidth = Op::kMarks ? kGroup : kPerVector<T>;
    auto kernel = gather_columns_kernel<Op, kWidth>;
    if constexpr (!Op::kMarks) {
      if (plan.width < kWidth)
        kernel = plan.width == 1 ? gather_columns_kernel<Op, 1> : gather_columns_kernel<Op, (kWidth + 1) / 2>;
    }
    launch<Start::early>(kernel, ceil_div(p.outputs / plan.width, kThreads / plan.lanes) * plan.splits, kThreads, 0,
                         stream, p);
  }
  if (plan.splits == 1 || plan.local) return;
  const int64_t lanes = std::min<int64_t>(kThreads, next_power_of_two(ceil_div(plan.splits, 4)));
  p.kept = Indexer<3>(kept);
  p.lane_bits = log2_of(lanes);
  launch<Start::early>(merge_partials_kernel<Op>, ceil_div(p.outputs, kThreads / lanes), kThreads, 0, stream, p);
}

}  // namespace strided::reduce
