// How the kernels of the columns route divide their work.
#pragma once

#include "strided/reduce/forward.cuh"
#include "strided/reduce/routes/columns/plan.h"

namespace strided::reduce::columns {

// A thread's part: V adjacent results, and every `lanes`th group of one split.
template <int V>
struct ColumnShare {
  int across, lane, place;  // a block is `across` places of `lanes` threads
  int64_t split, first_output, begin, end;
  bool live;
  Offsets<3> base;

  template <class Op>
  STRIDED_INLINE ColumnShare(const ForwardParams<Op>& p, bool lanes_adjoin)
      : across(kThreads >> p.lane_bits),
        lane(lanes_adjoin ? threadIdx.x & (p.plan.lanes - 1) : threadIdx.x / across),
        place(lanes_adjoin ? threadIdx.x >> p.lane_bits : threadIdx.x & (across - 1)) {
    // The blocks of a split run together, so a cache line that two of them share comes from memory once.
    split = blockIdx.x;
    const int64_t own_place = p.together.divmod(split) * across + place;
    first_output = own_place * V;
    live = first_output < p.outputs;
    base = p.kept(live ? own_place : 0);
    begin = split * p.plan.groups_per_split + lane;
    end = live ? min((split + 1) * p.plan.groups_per_split, p.plan.groups) : 0;
  }

  // The whole block calls this.
  template <class Op>
  STRIDED_INLINE void deliver(const ForwardParams<Op>& p, typename Op::State (&states)[V]) const {
    merge_down(p.op, states, across, lane * across + place);
    if (!live || lane != 0) return;
#pragma unroll
    for (int v = 0; v < V; ++v) p.deliver(states[v], split, first_output + v, base[OUT] + v * p.out_step);
  }
};

inline int64_t column_blocks(const Reduction& r, const Plan& plan) { return blocks_across(r, plan) * plan.splits; }

template <class Op>
ForwardParams<Op> column_params(const Plan& plan, const Arguments& arguments, const Op& op) {
  ForwardParams<Op> p = forward_params(plan, arguments, op, arguments.reduction.reduced);
  p.together = Divisor64(blocks_across(arguments.reduction, plan));
  return p;
}

// The kernel for a plan's width: a vector of columns, half of one, a pair, or one.
template <class T, class KernelOf>
auto for_width(const Plan& plan, KernelOf kernel_of) {
  constexpr int V = kPerVector<T>;
  return plan.width == V   ? kernel_of(std::integral_constant<int, V>{})
         : plan.width == 2 ? kernel_of(std::integral_constant<int, std::min(V, 2)>{})
         : plan.width == 1 ? kernel_of(std::integral_constant<int, 1>{})
                           : kernel_of(std::integral_constant<int, (V + 1) / 2>{});
}

}  // namespace strided::reduce::columns
