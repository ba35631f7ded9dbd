// A reduction is a functor that plugs into the routes' forward kernels. It has:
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

#include "strided/reduce/functors/extremum.cuh"
#include "strided/reduce/functors/logsumexp.cuh"
#include "strided/reduce/functors/sum.cuh"

namespace strided::reduce {

template <class T, bool kMarks = false>
Sum<T, kMarks> sum_functor(const Arguments& a) {
  return {a.buffers.out, kMarks ? static_cast<uint8_t*>(a.buffers.record) : nullptr, a.sum,
          static_cast<double>(a.reduction.length())};
}

// Calls `visit` with the functor of a forward pass.
template <class Visit>
void with_functor(const Plan& plan, const Arguments& a, Visit visit) {
  const Dtype dtype = a.reduction.dtype;
  if (plan.marks) return dispatch_real(dtype, [&](auto zero) { visit(sum_functor<decltype(zero), true>(a)); });
  if (is_sum(a.pass)) return dispatch_floating(dtype, [&](auto zero) { visit(sum_functor<decltype(zero)>(a)); });
  if (a.pass == Pass::logsumexp)
    return dispatch_real(dtype, [&](auto zero) { visit(LogSumExp<decltype(zero)>{a.buffers.out, a.sum.wide_result}); });
  const TieFormat format(a.reduction.length(), a.selection);
  const auto keeping = [&](auto keeper) {
    return [&](auto zero) {
      using T = decltype(zero);
      visit(Extremum<T, decltype(keeper)>{static_cast<T*>(a.buffers.out), a.buffers.record, format,
                                          Wide<T>(a.sign < 0 ? -1 : 1), a.sign == 0, a.selection != Selection::equal});
    };
  };
  if (format.is_index()) return dispatch_real(dtype, keeping(FirstTie{}));
  format.is_mask() ? dispatch_ordered(dtype, keeping(TieMask{})) : dispatch_ordered(dtype, keeping(TieRange{}));
}

}  // namespace strided::reduce
