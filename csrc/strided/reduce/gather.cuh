// The forward routes, shared by every reduction.
#pragma once

#include "strided/device/span.cuh"
#include "strided/reduce/columns.cuh"

namespace strided::reduce {

template <class Op>
__global__ void __launch_bounds__(kThreads, 3) gather_rows_kernel(const __grid_constant__ GatherParams<Op> p) {
  using T = typename Op::Element;
  constexpr int kInFlight = sizeof(T) < 8 ? 8 / sizeof(T) : 1;
  const int lanes = p.plan.lanes, lane = threadIdx.x & (lanes - 1);
  int64_t output = global_thread() >> p.lane_bits;
  const int64_t split = p.together.split(output);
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
  const ColumnShare<V> share(p, false);
  const Offsets<3>& base = share.base;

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
  for (int64_t group = share.begin; group < share.end; group += p.plan.lanes) {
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
  share.deliver(p, states);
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
  const T* x = static_cast<const T*>(buffers.x);
  if constexpr (!Op::kMarks) {
    if (plan.route == Route::reference) {
      const Axes<2> kept = project(r.kept, X, OUT), all = join(kept, project(r.reduced, X, OUT));
      return launch_flat<Start::early>(
          gather_reference_kernel<Op>, r.outputs(), stream,
          {op, x, Nest<2>(all), int(kept.size()), int(all.size()), r.outputs(), r.length()});
    }
  }

  const GatherParams<Op> p = gather_params(r, plan, op, buffers);
  if (plan.route == Route::rows) {
    launch_flat<Start::early>(gather_rows_kernel<Op>, p.outputs * plan.splits * plan.lanes, stream, p);
  } else if (plan.route == Route::short_rows) {
    launch<Start::early>(gather_short_rows_kernel<Op>, ceil_div(p.outputs, plan.rows), plan.lanes,
                         plan.rows * p.length * sizeof(T) + kVectorBytes, stream, p);
  } else if constexpr (Op::kInTurn) {
    const auto kernel = for_width<T>(
        plan, [](auto width) { return gather_columns_kernel < Op, Op::kMarks ? kGroup : decltype(width)::value > ; });
    launch<Start::early>(kernel, column_blocks(r, plan), kThreads, 0, stream, p);
  }
  merge_partials(r, p, stream);
}

}  // namespace strided::reduce
