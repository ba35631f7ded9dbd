#include "strided/linalg/small/routines/det.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Det>(const Launch&, Stream);
template void enqueue<DetGrad>(const Launch&, Stream);

}  // namespace strided::small
