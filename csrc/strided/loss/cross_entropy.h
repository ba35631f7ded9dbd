// Cross-entropy over rows of logits, which are replaced by their gradient.
#pragma once

#include "strided/core/route.h"

namespace strided::loss {

// A logit z counts as scale * z, or with a cap as cap * tanh(scale * z / cap).
struct LogitMap {
  double scale = 1;
  std::optional<double> cap{};

  bool is_identity() const { return scale == 1 && !cap; }
};

// The gradient lacks the factor `map.scale`, so that it fits the logits' type whatever that is.
// Other than the logits and the targets, everything is in the accumulator type.
struct CrossEntropy {
  Dtype dtype;
  void* logits = nullptr;  // rows that start on vectors
  int64_t rows, classes, pitch;
  const int64_t* targets = nullptr;  // one that is out of range is ignored
  int64_t ignored;
  double smoothing;
  LogitMap map;
  const void* class_weights = nullptr;  // may be null
  bool differentiates;
  const void* scales = nullptr;  // of each row's gradient, if it does
  void* losses = nullptr;
};

// A thread takes this many logits at a time, and a row has room for whole groups of them.
constexpr int kLogitGroup = 8;
constexpr int kMostThreads = 512, kGroupsInFlight = 4;

struct Plan;
using Route = strided::Route<CrossEntropy, Plan, CrossEntropy>;
struct Plan : Choice<Route> {
  int threads = 0;
  int kept_groups = 0;  // of a row, which stay in shared memory between its two passes
};

// `rows` gives each row a block. The caller runs `loops`, which is ATen's operators. The planners read no pointer.
const std::vector<const Route*>& routes();

void run(const Plan& plan, const CrossEntropy& job, Stream stream);

}  // namespace strided::loss
