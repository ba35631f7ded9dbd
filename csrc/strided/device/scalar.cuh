// Element types on the device: what each accumulates in, and how a Dtype selects one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <complex>
#include <type_traits>

#include "strided/arch/inline.cuh"
#include "strided/core/layout.h"
#include "strided/core/target.h"
#include "strided/device/runtime.h"

namespace strided {

using namespace arch;

// Multiplies as BLAS does, without the standard's recovery of infinities from NaN.
template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;

  friend STRIDED_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend STRIDED_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend STRIDED_INLINE Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend STRIDED_INLINE Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  STRIDED_INLINE void operator+=(Complex b) { *this = *this + b; }
  STRIDED_INLINE void operator-=(Complex b) { *this = *this - b; }
};

template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;
template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <class T>
using Wide = std::conditional_t<kIsHalf<T>, float, T>;

template <class T>
STRIDED_INLINE Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class T>
STRIDED_INLINE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

template <class T>
STRIDED_INLINE T conj_if(bool conj, T value) {
  if constexpr (kIsComplex<T>) value.im = conj ? -value.im : value.im;
  return value;
}

template <class T>
STRIDED_INLINE auto real_part(T value) {
  if constexpr (kIsComplex<T>) {
    return value.re;
  } else {
    return value;
  }
}

template <class T>
STRIDED_INLINE auto imaginary_part(T value) {
  if constexpr (kIsComplex<T>) {
    return value.im;
  } else {
    return T{};
  }
}

// sum += a * b, which for complex numbers the compiler would not fuse into four instructions.
template <class W>
STRIDED_INLINE void add_product(W& sum, W a, W b) {
  if constexpr (kIsComplex<W>) {
    sum = {fma(-a.im, b.im, fma(a.re, b.re, sum.re)), fma(a.im, b.re, fma(a.re, b.im, sum.im))};
  } else {
    sum += a * b;
  }
}

template <class W>
STRIDED_INLINE bool is_nan(W value) {
  if constexpr (kIsComplex<W>) {
    return is_nan(value.re) || is_nan(value.im);
  } else {
    return value != value;
  }
}

template <class W>
W from_host(std::complex<double> value) {
  if constexpr (kIsComplex<W>) {
    return {static_cast<decltype(W::re)>(value.real()), static_cast<decltype(W::re)>(value.imag())};
  } else {
    return static_cast<W>(value.real());
  }
}

// The value that another lane holds. `exchange` moves one 32-bit word between lanes.
template <class T, class Exchange>
STRIDED_INLINE T shuffle_words(T value, Exchange exchange) {
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = exchange(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

constexpr unsigned kWholeWarp = 0xffffffff;

template <class T>
STRIDED_INLINE T shuffle_xor(T value, int distance) {
  return shuffle_words(value, [=](uint32_t word) { return __shfl_xor_sync(kWholeWarp, word, distance); });
}

template <class T>
STRIDED_INLINE T shuffle(T value, int lane, int lanes = 32) {
  return shuffle_words(value, [=](uint32_t word) { return __shfl_sync(kWholeWarp, word, lane, lanes); });
}

// The sum over each aligned group of `lanes` lanes, in a fixed order. The whole warp must call it.
template <class T>
STRIDED_INLINE T sum_lanes(T value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

// Elements in the widest access.
template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// `from` is aligned to the smaller of kBytes and the whole array.
template <int kBytes = kVectorBytes, class T, int N>
STRIDED_INLINE void load_vectors(T (&values)[N], const T* from) {
  constexpr int V = std::clamp<int>(kBytes / sizeof(T), 1, N);
#pragma unroll
  for (int i = 0; i < N; i += V) {
    const auto vector = *reinterpret_cast<const Vector<T, V>*>(from + i);
#pragma unroll
    for (int v = 0; v < V; ++v) values[i + v] = vector.at[v];
  }
}

template <class T, int N>
STRIDED_INLINE void store_vectors(T* to, const T (&values)[N]) {
  constexpr int V = N < kPerVector<T> ? N : kPerVector<T>;
#pragma unroll
  for (int i = 0; i < N; i += V) {
    Vector<T, V> vector;
#pragma unroll
    for (int v = 0; v < V; ++v) vector.at[v] = values[i + v];
    *reinterpret_cast<Vector<T, V>*>(to + i) = vector;
  }
}

// Calls `f` with a value of the real floating type that `dtype` names.
template <class F>
void dispatch_real(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::f16:
      return f(__half{});
    case Dtype::bf16:
      return f(__nv_bfloat16{});
    case Dtype::f32:
      return f(float{});
    case Dtype::f64:
      return f(double{});
    default:
      throw std::logic_error("torchops: this kernel does not take the dtype");
  }
}

// The same, with the two wide integer types.
template <class F>
void dispatch_ordered(Dtype dtype, F f) {
  if (dtype == Dtype::i32) return f(int32_t{});
  if (dtype == Dtype::i64) return f(int64_t{});
  dispatch_real(dtype, f);
}

// The real floating types and the complex ones.
template <class F>
void dispatch_floating(Dtype dtype, F f) {
  if (dtype == Dtype::c64) return f(Complex<float>{});
  if (dtype == Dtype::c128) return f(Complex<double>{});
  dispatch_real(dtype, f);
}

// The same, without the half types.
template <class F>
void dispatch_wide(Dtype dtype, F f) {
  dispatch_floating(dtype, [&](auto zero) {
    if constexpr (!kIsHalf<decltype(zero)>) f(zero);
  });
}

}  // namespace strided
