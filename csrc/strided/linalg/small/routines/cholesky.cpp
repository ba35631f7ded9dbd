#include "strided/linalg/small/routines/cholesky.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Cholesky>();
template const Routine& routine_of<CholeskyGrad>();

}  // namespace strided::small
