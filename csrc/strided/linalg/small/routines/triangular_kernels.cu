#include "strided/linalg/small/routines/triangular.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<TriangularSolve>(const Launch&, Stream);
template void enqueue<TriangularSolveGrad>(const Launch&, Stream);

}  // namespace strided::small
