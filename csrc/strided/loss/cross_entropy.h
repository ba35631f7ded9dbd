// Cross-entropy over rows of logits, which are replaced by their gradient.
#pragma once

#include "strided/core/route.h"

namespace strided::loss {

// Other than the logits and the targets, everything is in the accumulator type.
struct CrossEntropy {
  Dtype dtype;
  void* logits;  // rows that start on vectors, and have room for whole ones
  int64_t rows, classes, pitch;
  const int64_t* targets;  // one that is out of range is ignored
  int64_t ignored;
  double smoothing;
  const void* class_weights;  // may be null
  const void* scales;         // of each row's gradient; if it is null, none is written
  void* losses;
};

void run(const CrossEntropy& job, const Target& target, Stream stream);

}  // namespace strided::loss
