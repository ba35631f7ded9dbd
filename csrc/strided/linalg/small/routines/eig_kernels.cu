#include "strided/linalg/small/routines/eig.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Eig>(const Launch&, Stream);
template void enqueue<EigGrad>(const Launch&, Stream);

}  // namespace strided::small
