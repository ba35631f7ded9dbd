// A product of which only each row's largest score is kept, on the wgmma route's main loop.
#pragma once

#include "strided/gemm/routes/wgmma/plan.h"

namespace strided::gemm::argmax {

// An elementwise step that the scores take before they are compared. Each rounds to the results' type.
struct Adjustment {
  enum class Kind : uint8_t {
    multiply,  // by an operand of the results' type
    add,       // an operand of the results' type
    scale,     // by the constant
    fill       // with the constant, where a bool operand is false
  };

  Kind kind;
  double constant;
};

constexpr int kMostAdjustments = 4;

// In an axis's strides, the adjustments' operands follow A, B and C.
constexpr int ADJUSTMENTS = 3, kOperands = ADJUSTMENTS + kMostAdjustments;

// The scores that equal their row's maximum are recorded in words of this many bits. A word has its even columns in its
// low half and its odd ones in its high half, which is how a thread holds them.
constexpr int kTiesPerWord = 32;

// The maximum is over `along`. C's strides are those of the dense values and indices.
struct Problem {
  Dtype dtype;
  bool widens;                             // the rounded scores to fp32, which is then the results' type
  Axes<kOperands> batch{}, m{}, others{};  // `others` are the axes that only B moves along
  Axis<kOperands> along, k;
  std::array<int, 2> alignment;
  std::vector<Adjustment> adjustments{};
};

// The kernel numbers the columns of one job in 16 bits.
constexpr int kMostJobColumns = 1 << 16;

struct Buffers {
  const void *a, *b;
  std::array<const void*, kMostAdjustments> operands;
  void* values;
  int64_t* indices;
  // If these are not null, a second pass records each result's ties in whole words, and counts them.
  int32_t *ties, *tie_counts;
};

struct Plan;
using Route = strided::Route<Problem, Plan, Buffers>;
struct Plan : Choice<Route> {};

// `fused` takes half types on Hopper, and adjustments whose operands are the same for every row or for every column.
// The caller runs `chunks`, which stores a part of the scores at a time.
const std::vector<const Route*>& routes();

struct PlacedAdjustment : Adjustment {
  bool by_row;
  Axes<1> batch, rows, columns;  // of its operand, with the sizes that the result's have
};

struct FusedPlan : Plan {
  Product core;  // `along` leads its N
  wgmma::Layout layout;
  std::vector<PlacedAdjustment> adjustments;
  bool widens;
  bool only_hides;  // columns, or adjusts nothing, which a lighter kernel does
  // M in the result. The core has it as one axis if A does, which TMA can then load.
  Axes<1> rows;
  int64_t rows_run;
  int tile_n, blocks;
  double tie_microseconds = 0;
};

void run(const FusedPlan& plan, const Buffers& buffers, Stream stream);

}  // namespace strided::gemm::argmax
