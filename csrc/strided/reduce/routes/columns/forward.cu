// The columns route for functors that take their elements in turn.
#include "strided/reduce/routes/columns/thread_map.cuh"

namespace strided::reduce::columns {
namespace {

template <class Op, int V>
__global__ void __launch_bounds__(kThreads, 2) forward_kernel(const __grid_constant__ ForwardParams<Op> p) {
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
    if (p.per_line.divmod(lines) + kGroup <= p.line) {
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

}  // namespace

void run(const Plan& plan, const Arguments& arguments, Stream stream) {
  const Reduction& r = arguments.reduction;
  if (arguments.pass == Pass::backward && arguments.selection == Selection::first && suits_scatter(r))
    return run_scatter(plan, arguments, stream);
  if (arguments.pass == Pass::backward)
    return (plan.order == Order::across_runs ? run_backward_across : run_backward)(plan, arguments, stream);
  if (plan.order != Order::in_turn) return run_sum(plan, arguments, stream);
  with_functor(plan, arguments, [&](auto op) {
    using Op = decltype(op);
    if constexpr (Op::kInTurn) {
      const auto kernel = for_width<typename Op::Element>(plan, [](auto width) {
        constexpr int V = Op::kMarks ? kGroup : decltype(width)::value;
        return forward_kernel<Op, V>;
      });
      launch<Start::early>(kernel, column_blocks(r, plan), kThreads, 0, stream, column_params(plan, arguments, op));
    }
  });
  merge_partials(plan, arguments, stream);
}

}  // namespace strided::reduce::columns
