#include "strided/linalg/small/routines/eig.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Eig>();
template const Routine& routine_of<EigGrad>();

}  // namespace strided::small
