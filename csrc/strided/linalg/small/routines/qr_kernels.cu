#include "strided/linalg/small/routines/qr.h"
#include "strided/linalg/small/skeleton/kernel.cuh"

namespace strided::small {

template void enqueue<Qr>(const Launch&, Stream);
template void enqueue<QrGrad>(const Launch&, Stream);

}  // namespace strided::small
