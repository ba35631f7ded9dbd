// Triangular systems on the CPU.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "ops/linalg/substitute.h"

namespace torchops::cpu {
namespace {

using namespace strided;
using namespace strided::trsm;

template <class T>
bool is_subnormal(T value) {
  if constexpr (c10::is_complex<T>::value) {
    return is_subnormal(std::max(std::abs(value.real()), std::abs(value.imag())));
  } else {
    return std::fpclassify(value) == FP_SUBNORMAL;
  }
}

// Complex division takes a reciprocal, which a subnormal divisor would overflow.
template <class T>
T divide(T value, T divisor) {
  if constexpr (c10::is_complex<T>::value) {
    constexpr auto kLift = 1 / std::numeric_limits<typename T::value_type>::epsilon();
    if (is_subnormal(divisor)) return value * kLift / (divisor * kLift);
  }
  return value / divisor;
}

// Solves `count` columns, at most kWide. Several are solved side by side in a copy, which vectorises.
template <int kWide, class T>
void substitute_columns(const System& s, int64_t count, const T* m, const T* b, T* x) {
  using Row = std::array<T, kWide>;
  const int64_t n = s.order();
  const auto& row = s.rows.stride;
  const auto column = first(s.columns).stride;
  const auto element = [&](int64_t i, int64_t j) {
    const T value = m[i * row[M] + j * s.across.stride[M]];
    if constexpr (c10::is_complex<T>::value) return s.conj ? std::conj(value) : value;
    return value;
  };
  std::array<Row, kWide == 1 ? 1 : kSideBySideOrder> solved;
  for (int64_t step = 0; step < n; ++step) {
    const int64_t i = s.upper ? n - 1 - step : step;
    Row rest;
    for (int c = 0; c < kWide; ++c) rest[c] = b[i * row[B] + std::min<int64_t>(c, count - 1) * column[B]];
    for (int64_t known = 0; known < step; ++known) {
      const int64_t j = s.upper ? n - 1 - known : known;
      const T factor = element(i, j);
      const T* unknowns = kWide == 1 ? x + j * row[X] : solved[j].data();
#pragma omp simd
      for (int c = 0; c < kWide; ++c) rest[c] -= factor * unknowns[c];
    }
    if (!s.unit) {
      const T diagonal = element(i, i);
      for (T& value : rest) value = divide(value, diagonal);
    }
    solved[kWide == 1 ? 0 : i] = rest;
    for (int c = 0; c < count; ++c) x[i * row[X] + c * column[X]] = rest[c];
  }
}

template <int kWide, class T>
void substitute_as(const System& s, const Buffers& buffers) {
  const Axis<5> inner = first(s.columns);
  // The last operand counts the columns of the innermost axis.
  Axes<4> sets = project(join(rest(s.columns), s.batch), M, B, X, M);
  for (auto& axis : sets) axis.stride[3] = 0;
  if (inner.size > 1)
    sets = join({{ceil_div(inner.size, kWide), {0, kWide * inner.stride[B], kWide * inner.stride[X], kWide}}}, sets);
  at::parallel_for(0, count(sets), ceil_div(at::internal::GRAIN_SIZE, kWide * s.order() * s.order()),
                   [&](int64_t begin, int64_t end) {
                     for_each_offset(sets, begin, end, [&](const auto& at) {
                       substitute_columns<kWide>(
                           s, std::min<int64_t>(kWide, inner.size - at[3]), static_cast<const T*>(buffers.m) + at[M],
                           static_cast<const T*>(buffers.b) + at[B], static_cast<T*>(buffers.x) + at[X]);
                     });
                   });
}

}  // namespace

bool has_subnormal_diagonal(const System& s, at::ScalarType type, const Buffers& buffers) {
  if (s.unit) return false;
  const Axes<1> diagonals = join({{s.order(), {s.rows.stride[M] + s.across.stride[M]}}}, project(s.batch, M));
  bool found = false;
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(type, "triangular_solve", [&] {
    const auto* m = static_cast<const scalar_t*>(buffers.m);
    for_each_offset(diagonals, 0, count(diagonals), [&](const auto& at) { found |= is_subnormal(m[at[0]]); });
  });
  return found;
}

void substitute_by_loops(const System& s, at::ScalarType type, const Buffers& buffers) {
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(type, "triangular_solve", [&] {
    (goes_side_by_side(s) ? substitute_as<8, scalar_t> : substitute_as<1, scalar_t>)(s, buffers);
  });
}

}  // namespace torchops::cpu
