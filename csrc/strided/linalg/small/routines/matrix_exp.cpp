#include "strided/linalg/small/routines/matrix_exp.h"

#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {

template const Routine& routine_of<MatrixExp>();
template const Routine& routine_of<MatrixExpGrad>();

}  // namespace strided::small
