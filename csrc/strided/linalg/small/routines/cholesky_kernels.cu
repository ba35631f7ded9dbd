#include "strided/linalg/small/routines/cholesky.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Cholesky>(const Launch&, Stream);
template void enqueue<CholeskyGrad>(const Launch&, Stream);

}  // namespace strided::small
