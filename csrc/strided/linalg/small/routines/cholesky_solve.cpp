#include "strided/linalg/small/routines/cholesky_solve.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<CholeskySolve>();
template const Routine& routine_of<CholeskySolveGrad>();
template const Routine& routine_of<CholeskyInverse>();
template const Routine& routine_of<CholeskyInverseGrad>();

}  // namespace strided::small
