#include "strided/linalg/small/routines/eigh.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Eigh>();
template const Routine& routine_of<EighGrad>();

}  // namespace strided::small
