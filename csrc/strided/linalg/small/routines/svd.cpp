#include "strided/linalg/small/routines/svd.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Svd>();
template const Routine& routine_of<SvdGrad>();

}  // namespace strided::small
