#include "strided/linalg/small/routines/det.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Det>();
template const Routine& routine_of<DetGrad>();

}  // namespace strided::small
