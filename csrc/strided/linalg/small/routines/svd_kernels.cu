#include "strided/linalg/small/routines/svd.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Svd>(const Launch&, Stream);
template void enqueue<SvdGrad>(const Launch&, Stream);

}  // namespace strided::small
