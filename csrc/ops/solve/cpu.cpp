// Triangular systems on the CPU.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "ops/solve/substitute.h"

namespace torchops::cpu {
namespace {

using namespace strided;
using namespace strided::trsm;

template <class T>
void substitute_column(const System& s, const T* m, const T* b, T* x) {
  const int64_t n = s.order();
  const auto& row = s.rows.stride;
  const auto element = [&](int64_t i, int64_t j) {
    const T value = m[i * row[M] + j * s.across.stride[M]];
    if constexpr (c10::is_complex<T>::value) return s.conj ? std::conj(value) : value;
    return value;
  };
  for (int64_t step = 0; step < n; ++step) {
    const int64_t i = s.upper ? n - 1 - step : step;
    T rest = b[i * row[B]];
    for (int64_t known = 0; known < step; ++known) {
      const int64_t j = s.upper ? n - 1 - known : known;
      rest -= element(i, j) * x[j * row[X]];
    }
    x[i * row[X]] = s.unit ? rest : rest / element(i, i);
  }
}

}  // namespace

void substitute_by_loops(const System& s, at::ScalarType type, const Buffers& buffers) {
  const Axes<3> columns = project(join(s.columns, s.batch), M, B, X);
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(type, "triangular_solve", [&] {
    at::parallel_for(0, count(columns), ceil_div(at::internal::GRAIN_SIZE, s.order() * s.order()),
                     [&](int64_t begin, int64_t end) {
                       for_each_offset(columns, begin, end, [&](const auto& at) {
                         substitute_column(s, static_cast<const scalar_t*>(buffers.m) + at[M],
                                           static_cast<const scalar_t*>(buffers.b) + at[B],
                                           static_cast<scalar_t*>(buffers.x) + at[X]);
                       });
                     });
  });
}

}  // namespace torchops::cpu
