#include "strided/linalg/small/routines/triangular.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<TriangularSolve>();
template const Routine& routine_of<TriangularSolveGrad>();

}  // namespace strided::small
