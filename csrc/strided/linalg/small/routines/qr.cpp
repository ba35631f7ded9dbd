#include "strided/linalg/small/routines/qr.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<Qr>();
template const Routine& routine_of<QrGrad>();

}  // namespace strided::small
