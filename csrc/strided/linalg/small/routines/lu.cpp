#include "strided/linalg/small/routines/lu.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<LuFactor>();
template const Routine& routine_of<LuFactorGrad>();
template const Routine& routine_of<LuSolve>();
template const Routine& routine_of<LuSolveGrad>();

}  // namespace strided::small
