// A batch of triangular systems M X = B, and the plan for solving it.
//
// Transposes and the side that the matrix stands on are already in the strides. A backward pass is the same
// problem with the adjoint matrix, plus the matrix's gradient: the triangle of DM[i, j] = -sum(conj(Y[i]) X[j]),
// over the columns, where Y is the forward's solution.
#pragma once

#include "strided/layout.h"
#include "strided/target.h"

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
};

enum class Route : uint8_t {
  threads,  // a thread per column, with the column in registers
  streams,  // a backward pass over many columns of a low order: each thread keeps its share of DM in registers
  teams,  // many columns whose elements are adjacent: eight lanes take one after another, keeping M and DM in registers
  lanes,  // a lane per row, for very few columns
  panels,     // a block per tile of columns, streaming the matrix through shared memory
  blocked,    // two halves and a matrix product between them
  reference,  // plain substitution, a thread per column
  vendor,     // LAPACK's or cuBLAS's trsm, through ATen
};

constexpr int kPanel = 16;
constexpr int kStreamOrder = 8;
constexpr int kTeamLanes = 8;

struct Plan {
  Route route = Route::reference;
  System core;         // the system as the route takes it
  bool fused = false;  // the kernel forms DM too
  int threads = 0;     // per block
  int items = 1;       // threads: systems per block
  int columns = 1;     // threads, streams, teams and panels: per block
  int tile = 4;        // threads: the side of the square of DM that a thread forms
  int slices = 0;      // threads: if not 0, each block leaves a partial DM, summed over this many sets of its columns
  int64_t split = 0;   // blocked: the order of the leading half
};

// If it is not 0, DM is this many dense copies of itself, to be summed.
inline int64_t partial_gradients(const Plan& plan) {
  const bool in_pieces = plan.slices != 0 || plan.route == Route::streams || plan.route == Route::teams;
  return plan.fused && in_pieces ? ceil_div(count(plan.core.columns), plan.columns) : 0;
}

// Whether the CPU's loops solve several columns at once.
constexpr int kSideBySideOrder = 32;
inline bool goes_side_by_side(const System& core) {
  return core.order() <= kSideBySideOrder && first(core.columns).size >= 4 && !is_complex(core.dtype);
}

Plan plan(System system, const Target& target);

// Who forms DM where the solve's kernel does not.
enum class Gradient : uint8_t {
  outer,         // our kernel for a few columns
  triangle,      // our kernel for many, in fp32
  product,       // a matrix product, and our kernel zeroes the other triangle
  plain_product  // a matrix product, and ATen zeroes it
};
Gradient plan_gradient(const System& core, const Target& target);

// The triangle kernel takes a tile of DM over slices of the columns. If they are split into several stretches, DM is
// that many dense copies of itself, to be summed.
constexpr int kTriangleSide = 64, kTriangleDepth = 16, kTriangleOrder = 256;
int64_t triangle_stretches(const System& core, const Target& target);

// Elements of shared memory per row of a system, in the panels route.
constexpr int64_t panel_pitch(int64_t columns) { return columns < 4 ? columns : columns + 4; }

Summary summarize(const Plan& plan);

}  // namespace strided::trsm
