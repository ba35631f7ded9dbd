// What the staged route's kernels share: their parameters, and a block's part of the problem.
#pragma once

#include "strided/linalg/factor/routes/staged/plan.h"
#include "strided/linalg/tiles.cuh"

namespace strided::factor::staged {

using namespace linalg;

constexpr int kMostThreads = 256;

// A complex128 tile of 4x4 would not fit in registers.
template <class T>
constexpr int kThreadTile = sizeof(T) < 16 ? 4 : 2;

struct Params {
  Buffers buffers;
  Staged operands[5];
  int64_t systems, total_columns, column_strides[5];
  int n, items, columns, starts[5];
  Divisor32 pieces;
  bool fused, triangular_gradient, transposed, check_nan;

  Params(const Plan& plan, const Buffers& memory)
      : buffers(memory),
        systems(count(plan.core.batch)),
        total_columns(count(plan.core.columns)),
        n(static_cast<int>(plan.core.order())),
        items(plan.items),
        columns(plan.columns),
        pieces(ceil_div(total_columns, columns)),
        fused(plan.fused),
        triangular_gradient(plan.core.triangular_gradient),
        transposed(plan.core.transposed),
        check_nan(plan.core.check_nan) {
    const Problem& p = plan.core;
    const Axis<5> piece{columns, first(p.columns).stride};
    for (const int i : {M, B, X, Y, DM}) {
      const bool conj = is_complex(p.dtype) && (i == Y || (i == M && p.conj));
      operands[i] = Staged::of(p.batch, p.rows, i == M || i == DM ? p.across : piece, i, items, conj);
      column_strides[i] = i == M || i == DM ? 0 : piece.stride[i];
      starts[i] = plan.starts[i];
    }
  }
};

// Y is conjugated as it is read.
template <class T>
struct Block {
  const Params& p;
  int64_t first_item, first_column;
  int items, columns;

  STRIDED_INLINE explicit Block(const Params& params) : p(params) {
    int group = blockIdx.x;
    first_column = int64_t{p.pieces.divmod(group)} * p.columns;
    first_item = int64_t{group} * p.items;
    items = min(int64_t{p.items}, p.systems - first_item);
    columns = min(int64_t{p.columns}, p.total_columns - first_column);
  }

  // An operand's matrices, in its own place or in that of another.
  STRIDED_INLINE Tile<T> tile(int operand, int place) const {
    return {shared_memory<T>() + p.starts[place], p.operands[operand]};
  }

  STRIDED_INLINE Tile<T> read(int operand, const void* from) const {
    const Tile<T> own = tile(operand, operand);
    stage_in(own.data, static_cast<const T*>(from) + first_column * p.column_strides[operand], p.operands[operand],
             portion(operand));
    return own;
  }

  STRIDED_INLINE void write(int operand, void* to, const T* from) const {
    stage_out(static_cast<T*>(to) + first_column * p.column_strides[operand], from, p.operands[operand],
              portion(operand));
  }

  STRIDED_INLINE int32_t& info(int item) const { return p.buffers.info[p.operands[DM].batch(first_item + item)[0]]; }

  // Calls visit(item, row, whether the item exists) with kLanes adjacent lanes to each item, in whole warps.
  template <int kLanes, class Visit>
  STRIDED_INLINE void for_each_row(Visit visit) const {
#pragma unroll 1
    for (int job = threadIdx.x; job / 32 * 32 < items * kLanes; job += blockDim.x)
      visit(min(job / kLanes, items - 1), job % kLanes, job / kLanes < items);
  }

 private:
  STRIDED_INLINE Portion portion(int operand) const {
    return {first_item, items, p.n, operand == M || operand == DM ? p.n : columns};
  }
};

// `kernel_of` takes a zero of the type, and the least of the orders 4, 8, 16 and 32 that is enough, or 32.
template <class KernelOf>
void launch_staged(const Plan& plan, const Buffers& buffers, Stream stream, KernelOf kernel_of) {
  const Params p(plan, buffers);
  dispatch_wide(plan.core.dtype, [&](auto zero) {
    const auto kernel = p.n <= 4    ? kernel_of(zero, std::integral_constant<int, 4>{})
                        : p.n <= 8  ? kernel_of(zero, std::integral_constant<int, 8>{})
                        : p.n <= 16 ? kernel_of(zero, std::integral_constant<int, 16>{})
                                    : kernel_of(zero, std::integral_constant<int, 32>{});
    launch(kernel, ceil_div(p.systems, p.items) * p.pieces.value, plan.threads, plan.shared_bytes, stream, p);
  });
}

// The rows that a thread keeps in registers, for that order.
constexpr int panel_of(int order) { return order < 16 ? order : 16; }

}  // namespace strided::factor::staged
