#include "strided/linalg/small/routines/pinv.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Pinv>();
template const Routine& routine_of<PinvGrad>();

}  // namespace strided::small
