#include "strided/linalg/small/routines/lstsq.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Lstsq>(const Launch&, Stream);
template void enqueue<LstsqGrad>(const Launch&, Stream);

}  // namespace strided::small
