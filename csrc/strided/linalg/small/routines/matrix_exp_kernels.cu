#include "strided/linalg/small/routines/matrix_exp.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<MatrixExp>(const Launch&, Stream);
template void enqueue<MatrixExpGrad>(const Launch&, Stream);

}  // namespace strided::small
