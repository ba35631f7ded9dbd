#pragma once

#include <complex>

namespace strided::gemm {

// The memory and scalars of one Product.
struct Operands {
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  std::complex<double> alpha = 1;
  std::complex<double> beta = 0;  // C is not read if this is 0
  const void* bias = nullptr;     // added to every row, by the routes that take Addend::row
};

}  // namespace strided::gemm
