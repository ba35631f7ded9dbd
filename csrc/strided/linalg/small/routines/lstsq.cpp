#include "strided/linalg/small/routines/lstsq.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Lstsq>();
template const Routine& routine_of<LstsqGrad>();

}  // namespace strided::small
