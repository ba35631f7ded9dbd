#include "strided/linalg/small/routines/solve.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Solve>(const Launch&, Stream);
template void enqueue<SolveGrad>(const Launch&, Stream);
template void enqueue<Inverse>(const Launch&, Stream);
template void enqueue<InverseGrad>(const Launch&, Stream);

}  // namespace strided::small
