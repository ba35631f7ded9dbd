// What a block needs to know: where each operand is staged, and how it gets there and back.
#pragma once

#include "strided/linalg/small/plan.h"

namespace strided::small {

constexpr int kMaxTeamThreads = 512;
constexpr int kMaxSoloThreads = 128;

// A block's threads combine their values through this much of the start of its shared memory.
constexpr int kExchangeBytes = 2 * (kMaxTeamThreads / 32) * 32;

// Where an operand's items are in shared memory.
struct Place {
  int start = 0, item_bytes = 0;
  int row_step = 0, column_step = 0;  // in elements
};

// One axis of a transfer, with its steps in bytes.
struct TransferAxis {
  static constexpr int kReciprocalShift = 20;

  int64_t global_step = 0;
  int size = 1, shared_step = 0;
  int skew_shift = 31;  // kSkewShift along the rows of a SharedMatrix
  int item_shift = -1;  // along the items, each step passes 2^item_shift of them
  // This many threads lie side by side along it. The reciprocals, in fixed point, are those of how many threads there
  // are to one step along it, and to all of those steps.
  int threads = 1, step_reciprocal = 0, span_reciprocal = 0;
};

// Moves one operand in units of 4, 8 or 16 bytes. Adjacent threads take units that are adjacent in global memory.
struct Transfer {
  char* global = nullptr;
  int64_t batch_steps[kMaxRank] = {};  // from one block to the next, along each axis
  TransferAxis axes[3];                // items, rows and columns, in the order of a thread's loops, the longest last
  int shared = 0, unit_bytes = 0, threads = 0;
  bool conj = false;
};

struct Launch {
  Dtype dtype = Dtype::f32;
  int thread_order = 0, lanes = 1, threads = 1, items = 1, shared_bytes = 0;
  int extents[5] = {};  // by Extent
  int options = 0;
  unsigned given = 0;   // a bit for each operand
  bool clears = false;  // shared memory starts as zeros, for padding or for an input that is not given
  int rank = 1;
  int64_t blocks = 0, count = 0;         // `count` matrices lie along the first axis
  unsigned block_counts[kMaxRank] = {};  // along each axis
  int inputs = 0, outputs = 0;
  Place places[kMaxOperands];
  Transfer transfers[kMaxOperands];  // the inputs, and then the outputs
};

// The shared memory of a block that has this many items.
int64_t staged_bytes(const Plan& plan, int64_t items);

// One launch, and a second if the right-hand sides leave a shorter last piece.
void for_each_launch(const Plan& plan, const Buffers& buffers, const std::function<void(const Launch&)>& run);

}  // namespace strided::small
