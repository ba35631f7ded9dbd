#include "strided/linalg/small/routines/pinv.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Pinv>(const Launch&, Stream);
template void enqueue<PinvGrad>(const Launch&, Stream);

}  // namespace strided::small
