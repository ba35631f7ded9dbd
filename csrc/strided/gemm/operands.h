#pragma once

#include <complex>
#include <cstdint>

namespace strided::gemm {

// The memory and scalars of one Product.
struct Operands {
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  std::complex<double> alpha = 1;
  std::complex<double> beta = 0;  // no addend is read if this is 0
  const void* bias = nullptr;     // for Addend::row
  const void* addend = nullptr;   // for Addend::dense; otherwise the addend is C
  int64_t bias_stride = 0;
};

}  // namespace strided::gemm
