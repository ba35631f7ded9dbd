// Runs a batch of triangular systems on tensors: describes it, plans it, and executes the plan.
#pragma once

#include "ops/runtime/schedule.h"
#include "ops/support/tensors.h"
#include "strided/linalg/trsm/system.h"

namespace torchops {

// m x = b, and optionally dm as in strided/linalg/trsm/system.h. All are views with the matrix on the left, in one
// dtype that is not a half type. Their batch axes broadcast to b's and m's together, which x and y have in full.
struct Systems {
  at::Tensor m{}, b{}, x{}, y{}, dm{};
  bool upper = false, unit = false;
  bool conj = false;  // of the values that m stores, whatever its own flag says
};

strided::trsm::System describe_systems(const Systems& systems);
strided::trsm::Buffers buffers_of(const Systems& systems);

// A step that takes about as long as the systems' tensors take to move.
Schedule step_on(const Systems& systems, const std::string& result, const strided::Summary& summary);

// Fills x, and dm if it is defined. x may be undefined if only dm is wanted. `name` is x's, for explain.
void solve_triangular_systems(Systems systems, const char* name, int64_t copied_bytes = 0);

namespace cpu {
bool has_subnormal_diagonal(const strided::trsm::System& s, at::ScalarType type, const strided::trsm::Buffers& buffers);
void substitute_by_loops(const strided::trsm::System& s, at::ScalarType type, const strided::trsm::Buffers& buffers);
}  // namespace cpu

}  // namespace torchops
