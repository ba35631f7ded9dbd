// A product of which only each row's largest score is kept, on the wgmma route's main loop.
#pragma once

#include "strided/gemm/routes/wgmma/plan.h"

namespace strided::gemm::argmax {

// A position in an axis's strides, after A, B and C.
constexpr int MASK = 3;

// The maximum is over `along`. C's strides are those of the dense values and indices.
struct Problem {
  Dtype dtype;
  Axes<4> batch{}, m{}, others{};  // `others` are the axes that only B moves along
  Axis<4> along, k;
  std::array<int, 2> alignment;
};

// The kernel numbers the columns of one job in 16 bits.
constexpr int kMostJobColumns = 1 << 16;

struct Buffers {
  const void *a, *b;
  const bool* mask;  // may be null
  void* values;
  int64_t* indices;
};

struct Plan;
using Route = strided::Route<Problem, Plan, Buffers>;
struct Plan : Choice<Route> {};

// `fused` takes half types on Hopper, and a mask that is the same for every row. The caller runs `chunks`, which stores
// a part of the scores at a time.
const std::vector<const Route*>& routes();

struct FusedPlan : Plan {
  Product core;  // `along` leads its N
  wgmma::Layout layout;
  Axes<1> mask_batch, mask_n;  // with the core's sizes
  // M in the result. The core has it as one axis if A does, which TMA can then load.
  Axes<1> rows;
  int64_t rows_run;
  int tile_n, blocks;
};

void run(const FusedPlan& plan, const Buffers& buffers, Stream stream);

}  // namespace strided::gemm::argmax
