#include "strided/linalg/small/routines/eigh.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Eigh>(const Launch&, Stream);
template void enqueue<EighGrad>(const Launch&, Stream);

}  // namespace strided::small
