#include "strided/linalg/small/routines/solve.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Solve>();
template const Routine& routine_of<SolveGrad>();
template const Routine& routine_of<Inverse>();
template const Routine& routine_of<InverseGrad>();

}  // namespace strided::small
