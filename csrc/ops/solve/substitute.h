// Runs a batch of triangular systems on tensors: describes it, plans it, and executes the plan.
#pragma once

#include "ops/support/tensors.h"
#include "strided/linalg/trsm/system.h"

namespace torchops {

// m x = b, and optionally dm as in strided/linalg/trsm/system.h. All are views with the matrix on the left, in one
// dtype that is not a half type. Their batch axes broadcast to b's and m's together, which x and y have in full.
struct Systems {
  at::Tensor m, b, x, y, dm;
  bool upper, unit;
  bool conj;  // of the values that m stores, whatever its own flag says
};

strided::trsm::System describe_systems(const Systems& systems);
strided::trsm::Buffers buffers_of(const Systems& systems);

// Fills x, and dm if it is defined. x may be undefined if only dm is wanted. `name` is x's, for explain.
void substitute(Systems systems, const char* name, int64_t copied_bytes);

namespace cpu {
bool has_subnormal_diagonal(const strided::trsm::System& s, at::ScalarType type, const strided::trsm::Buffers& buffers);
void substitute_by_loops(const strided::trsm::System& s, at::ScalarType type, const strided::trsm::Buffers& buffers);
}  // namespace cpu

}  // namespace torchops
