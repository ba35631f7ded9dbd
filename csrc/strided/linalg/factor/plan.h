// A batch of factorisations, or of solves that go through one. Each route is a folder of routes/.
#pragma once

#include "strided/core/route.h"
#include "strided/linalg/trsm/system.h"

namespace strided::factor {

using trsm::B, trsm::DM, trsm::M, trsm::X, trsm::Y;

// In terms of a System's operands. Those that give LAPACK's `info` have its strides in DM's place.
enum class Operation : uint8_t {
  cholesky,        // X X^H = M, from M's lower triangle; gives info
  cholesky_grad,   // X is the gradient of M M^T, from that of M in B; real types only
  cholesky_solve,  // M M^H X = B; DM = -(X Y^T + Y X^T) M in the real types
  solve,           // M X = B; gives info, or DM = -X Y^H
  inverse,         // M X = I; gives info
  inverse_grad     // X = -M B M
};

struct Problem : trsm::System {
  Operation operation = Operation::cholesky;
  bool triangular_gradient = false;  // cholesky_solve reads and differentiates only M's triangle
  bool transposed = false;           // solve factors the transpose of M, and its info is of that
  bool check_nan = true;             // a NaN makes cholesky fail, as in LAPACK

  bool is_cholesky() const { return operation == Operation::cholesky || operation == Operation::cholesky_grad; }
};

struct Buffers : trsm::Buffers {
  int32_t* info = nullptr;
  int first_row = 0;  // of a diagonal block. Past the first block, an earlier failure stays in info
};

struct Plan;
using Route = strided::Route<Problem, Plan, Buffers>;
using Request = Route::Asked;

struct Plan : Choice<Route> {
  Problem core;
  bool fused = false;   // the kernel forms DM too
  int64_t leading = 0;  // if not 0, the order of the first of two diagonal blocks, each of which is planned in turn
};

// clang-format off
#define STRIDED_FACTOR_ROUTES(ROUTE) \
  ROUTE(staged)                      \
  ROUTE(blocked)                     \
  ROUTE(vendor)
// clang-format on

STRIDED_FACTOR_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

}  // namespace strided::factor
