#include "strided/linalg/small/routines/cholesky_solve.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<CholeskySolve>(const Launch&, Stream);
template void enqueue<CholeskySolveGrad>(const Launch&, Stream);
template void enqueue<CholeskyInverse>(const Launch&, Stream);
template void enqueue<CholeskyInverseGrad>(const Launch&, Stream);

}  // namespace strided::small
