#include "strided/linalg/small/routines/lu.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<LuFactor>(const Launch&, Stream);
template void enqueue<LuFactorGrad>(const Launch&, Stream);
template void enqueue<LuSolve>(const Launch&, Stream);
template void enqueue<LuSolveGrad>(const Launch&, Stream);

}  // namespace strided::small
