// A batch of triangular systems M X = B.
//
// Transposes and the side that the matrix stands on are already in the strides. A backward pass is the same
// problem with the adjoint matrix, plus the matrix's gradient: the triangle of DM[i, j] = -sum(conj(Y[i]) X[j]),
// over the columns, where Y is the forward's solution.
#pragma once

#include "strided/core/layout.h"
#include "strided/core/target.h"

namespace strided::trsm {

// Positions in an axis's strides.
constexpr int M = 0;
constexpr int B = 1;
constexpr int X = 2;
constexpr int Y = 3;
constexpr int DM = 4;

struct System {
  Dtype dtype = Dtype::f32;  // never a half type
  Axis<5> rows;              // i
  Axis<5> across;            // j, for M and DM
  Axes<5> columns, batch;    // an axis that the matrix is broadcast along is more columns
  bool upper = false, unit = false, conj = false;
  bool wants_gradient = false;

  int64_t order() const { return rows.size; }

  void collapse_axes() {
    columns = collapse(std::move(columns), X);
    batch = collapse(std::move(batch), X);
  }
};

struct Buffers {
  const void* m = nullptr;
  const void* b = nullptr;
  void* x = nullptr;  // may be b, and may be null if the plan is fused
  const void* y = nullptr;
  void* dm = nullptr;
  void* scratch = nullptr;
};

// Whether the CPU's loops solve several columns at once.
constexpr int kSideBySideOrder = 32;
inline bool goes_side_by_side(const System& core) {
  return core.order() <= kSideBySideOrder && first(core.columns).size >= 4 && !is_complex(core.dtype);
}

}  // namespace strided::trsm
