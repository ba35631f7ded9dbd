// What the forward's kernels share. A reduction is a functor with:
//   Element, State       the type of x, and a partial result
//   start(out)           the State of no elements, for the result at that offset
//   absorb(state, values, valid, position)   takes in consecutive elements; those past `valid` are padding
//   preview(state, groups, valid, lanes)     lets a row's lanes confer before they absorb; all of a warp calls it
//   pad(first)           the padding that goes with a real element
//   merge(a, b)          two partial results as one
//   finish(state, out)   writes the result
//   kInTurn              whether its columns go in turn; if not, they have kernels of their own
//   kMarks               whether it can write the NaN record, through mark(values, dense_offset)
//   kPrefetches          whether it computes for so long that a row's next round should be on its way meanwhile
#pragma once

#include "strided/device/index.cuh"
#include "strided/reduce/group.cuh"
#include "strided/reduce/kernels.h"

namespace strided::reduce {

template <class Op>
struct GatherParams {
  Op op;
  const typename Op::Element* x;
  typename Op::State* partials;
  Indexer<3> kept;     // X, DENSE, OUT; for columns, in units of a thread's width
  Indexer<2> reduced;  // X, DENSE; for rows, without the line itself
  int64_t outputs, length, line;
  Plan plan;
  Divisor64 together;  // jobs that are numbered consecutively: for rows, a result's; for columns, a stretch's
  Divisor64 per_line;  // a line of the innermost reduced axis: its groups for rows, else its elements
  int lane_bits;
  int64_t out_step;   // between a thread's adjacent columns
  int pitch;          // short_rows
  bool whole_groups;  // rows: a result is one line of aligned groups

  STRIDED_INLINE void deliver(const typename Op::State& state, int64_t split, int64_t output, int64_t offset) const {
    if (plan.splits == 1 || plan.local) return op.finish(state, offset);
    partials[split * outputs + output] = state;
  }
};

// Merges the states of threads whose numbers are `across` apart. Those of the first `across` end up complete.
template <class Op, int V>
STRIDED_INLINE void merge_down(const Op& op, typename Op::State (&states)[V], int across, int thread) {
  __shared__ typename Op::State handed[V][kThreads / 2];
  // This runs once, so its time is that of fetching its code.
#pragma unroll 1
  for (int half = kThreads / 2; half >= across; half /= 2) {
    __syncthreads();
    if (thread >= half && thread < 2 * half) {
#pragma unroll
      for (int v = 0; v < V; ++v) handed[v][thread - half] = states[v];
    }
    __syncthreads();
    if (thread < half) {
#pragma unroll
      for (int v = 0; v < V; ++v) states[v] = op.merge(states[v], handed[v][thread]);
    }
  }
}

template <class Op>
GatherParams<Op> gather_params(const Reduction& r, const Plan& plan, const Op& op, const Buffers& buffers) {
  static_assert(sizeof(typename Op::State) <= kStateBytes);
  const Axes<3> kept = project(r.kept, X, DENSE, OUT);
  const Axes<5> reduced = plan.route == Route::rows ? rest(r.reduced) : r.reduced;
  return {op,
          static_cast<const typename Op::Element*>(buffers.x),
          static_cast<typename Op::State*>(buffers.scratch),
          Indexer<3>(in_vectors(kept, plan.width)),
          Indexer<2>(project(reduced, X, DENSE)),
          r.outputs(),
          r.length(),
          first(r.reduced).size,
          plan,
          Divisor64(plan.route == Route::columns ? blocks_across(r, plan) : plan.splits),
          Divisor64(plan.route == Route::rows ? plan.groups / count(reduced) : first(r.reduced).size),
          log2_of(plan.lanes),
          first(kept).stride[OUT],
          static_cast<int>(r.pitch()),
          r.reduced.size() == 1 && r.x_has_vectors(kGroup)};
}

constexpr int kMergedAtOnce = 4;

template <class Op>
__global__ void __launch_bounds__(kThreads, 4) merge_partials_kernel(const __grid_constant__ GatherParams<Op> p) {
  const int across = kThreads >> p.lane_bits;
  const int64_t output = int64_t{blockIdx.x} * across + (threadIdx.x & (across - 1));
  const bool live = output < p.outputs;
  const int64_t out = p.kept(live ? output : 0)[OUT];
  begin_early_kernel();
  typename Op::State state[] = {p.op.start(out)};
  const int64_t lanes = 1 << p.lane_bits, splits = live ? p.plan.splits : 0;
#pragma unroll 1
  for (int64_t split = threadIdx.x / across; split < splits; split += kMergedAtOnce * lanes) {
    // Merging may branch, so all of these are asked for first.
    typename Op::State parts[kMergedAtOnce];
#pragma unroll
    for (int u = 0; u < kMergedAtOnce; ++u)
      parts[u] = p.partials[min(split + u * lanes, splits - 1) * p.outputs + output];
#pragma unroll
    for (int u = 0; u < kMergedAtOnce; ++u) {
      if (split + u * lanes < splits) state[0] = p.op.merge(state[0], parts[u]);
    }
  }
  merge_down(p.op, state, across, threadIdx.x);
  if (live && threadIdx.x < across) p.op.finish(state[0], out);
}

// Finishes the results, if the pass before left partial ones.
template <class Op>
void merge_partials(const Reduction& r, GatherParams<Op> p, cudaStream_t stream) {
  if (p.plan.splits == 1 || p.plan.local) return;
  const int64_t lanes = std::min<int64_t>(kThreads, next_power_of_two(ceil_div(p.plan.splits, kMergedAtOnce)));
  p.kept = Indexer<3>(project(r.kept, X, DENSE, OUT));
  p.lane_bits = log2_of(lanes);
  launch<Start::early>(merge_partials_kernel<Op>, ceil_div(p.outputs, kThreads / lanes), kThreads, 0, stream, p);
}

}  // namespace strided::reduce
