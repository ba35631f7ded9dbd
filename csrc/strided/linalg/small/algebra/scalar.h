// Real and complex arithmetic that both nvcc and the host's compiler take.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// nvcc compiles a routine for the device alone, and the host's compiler compiles it again.
#ifdef __CUDACC__
#define STRIDED_PORTABLE __device__ __forceinline__
#define STRIDED_UNROLL _Pragma("unroll")
#define STRIDED_ROLLED _Pragma("unroll 1")
#else
#define STRIDED_PORTABLE inline
#define STRIDED_UNROLL
#define STRIDED_ROLLED
#endif

namespace strided::small {

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;

  // It is no aggregate, because nvcc 13.0 compiles `flag ? z : Complex{x}` to keep z's imaginary part.
  Complex() = default;
  STRIDED_PORTABLE explicit Complex(R real_part) : re(real_part), im(0) {}
  STRIDED_PORTABLE Complex(R real_part, R imaginary_part) : re(real_part), im(imaginary_part) {}

  friend STRIDED_PORTABLE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend STRIDED_PORTABLE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend STRIDED_PORTABLE Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend STRIDED_PORTABLE Complex operator*(Complex a, R b) { return {a.re * b, a.im * b}; }
  friend STRIDED_PORTABLE Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
};

template <class T>
constexpr bool kIsComplex = std::is_class_v<T>;

template <class T>
using Real = std::conditional_t<sizeof(T) == (kIsComplex<T> ? 8 : 4), float, double>;

template <class T>
STRIDED_PORTABLE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
STRIDED_PORTABLE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
STRIDED_PORTABLE Real<T> real(T value) {
  if constexpr (kIsComplex<T>) {
    return value.re;
  } else {
    return value;
  }
}

template <class T>
STRIDED_PORTABLE Real<T> imag([[maybe_unused]] T value) {
  if constexpr (kIsComplex<T>) {
    return value.im;
  } else {
    return 0;
  }
}

// Applies a function to a real number, or to both parts of a complex one.
template <class T, class F>
STRIDED_PORTABLE T by_parts(T value, F f) {
  if constexpr (kIsComplex<T>) {
    return {f(value.re), f(value.im)};
  } else {
    return f(value);
  }
}

template <class T>
STRIDED_PORTABLE T conj(T value) {
  if constexpr (kIsComplex<T>) value.im = -value.im;
  return value;
}

template <class T>
STRIDED_PORTABLE bool is_zero(T value) {
  return real(value) == 0 && imag(value) == 0;
}

// |re| + |im|, by which LAPACK chooses a pivot.
template <class T>
STRIDED_PORTABLE Real<T> abs1(T value) {
  return kIsComplex<T> ? std::fabs(real(value)) + std::fabs(imag(value)) : std::fabs(real(value));
}

template <class T>
STRIDED_PORTABLE Real<T> abs_squared(T value) {
  return kIsComplex<T> ? real(value) * real(value) + imag(value) * imag(value) : real(value) * real(value);
}

// The larger of two magnitudes, or a NaN if either is one.
template <class R>
STRIDED_PORTABLE R max_or_nan(R a, R b) {
  return a < b || b != b ? b : a;  // NOLINT(misc-redundant-expression)
}

template <class T>
STRIDED_PORTABLE Real<T> largest_part(T value) {
  return kIsComplex<T> ? max_or_nan(std::fabs(real(value)), std::fabs(imag(value))) : std::fabs(real(value));
}

// sum += a * b, in the order that fuses a complex product into four instructions.
template <class T>
STRIDED_PORTABLE void add_product(T& sum, T a, T b) {
  if constexpr (kIsComplex<T>) {
    sum = {sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re};
  } else {
    sum += a * b;
  }
}

// The layout of a floating-point number.
template <class R>
struct Format {
  using Bits = std::conditional_t<sizeof(R) == 4, uint32_t, uint64_t>;
  static constexpr int kFractionBits = sizeof(R) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(R) == 4 ? 127 : 1023;

  static STRIDED_PORTABLE Bits bits(R value) {
    Bits result;
    memcpy(&result, &value, sizeof(R));
    return result;
  }

  static STRIDED_PORTABLE R from_bits(Bits bits) {
    R result;
    memcpy(&result, &bits, sizeof(R));
    return result;
  }
};

// 2^exponent, for an exponent in the normal range.
template <class R>
STRIDED_PORTABLE R power_of_two(int exponent) {
  using F = Format<R>;
  return F::from_bits(static_cast<typename F::Bits>(exponent + F::kBias) << F::kFractionBits);
}

// floor(log2(magnitude)), clamped so that both 2^e and 2^-e are normal. Scaling by 2^-e is exact, and brings a normal
// magnitude into [1, 4) and a subnormal one above the machine's epsilon.
template <class R>
STRIDED_PORTABLE int exponent_of(R magnitude) {
  constexpr int kBias = Format<R>::kBias;
  const int field = static_cast<int>(Format<R>::bits(magnitude) >> Format<R>::kFractionBits) & (2 * kBias + 1);
  return lesser(greater(field, 1), 2 * kBias - 1) - kBias;
}

// A normal power of two that brings a magnitude near 1, in three instructions.
template <class R>
STRIDED_PORTABLE R normaliser(R magnitude) {
  constexpr int kLowBits = 8 * sizeof(R) - 32, kOne = 1 << (Format<R>::kFractionBits - kLowBits);
  constexpr int kTop = 2 * Format<R>::kBias * kOne;
  const int field = static_cast<int>(Format<R>::bits(magnitude) >> kLowBits) & (kTop + kOne);
  return Format<R>::from_bits(static_cast<typename Format<R>::Bits>(greater(kTop - field, kOne)) << kLowBits);
}

// 1 / x for an x within fp32's range, with no branch to hold up the steps after it.
template <class R>
STRIDED_PORTABLE R reciprocal(R x) {
#ifdef __CUDACC__
  const R estimate = __fdividef(1, static_cast<float>(x));
  if constexpr (sizeof(R) == 4) return estimate;
  // One step of third order turns 23 bits into 69. It gives NaN for an estimate of zero or infinity, which is exact.
  const R error = fma(-x, estimate, R{1}), refined = fma(fma(error, error, error), estimate, estimate);
  return error == error ? refined : estimate;
#else
  return 1 / x;
#endif
}

// Divides many numbers by one. It is scaled first, since the reciprocal of a subnormal number overflows, and so does
// the square of a large complex one.
template <class T>
class Denominator {
 public:
  STRIDED_PORTABLE explicit Denominator(T value)
      : scale_(normaliser(kIsComplex<T> ? largest_part(value) : real(value))), value_(value * scale_) {
    if constexpr (kIsComplex<T>) {
      inverse_ = conj(value_) * reciprocal(abs_squared(value_));
    } else {
      inverse_ = reciprocal(value_);
    }
  }

  // To within two units in the last place.
  STRIDED_PORTABLE T quotient(T numerator) const { return numerator * inverse_ * scale_; }

  // Exact whenever the quotient can be represented, so that elimination leaves zeros in a singular matrix of whole
  // numbers. Markstein's correction rounds as a division does, without the division's branch.
  STRIDED_PORTABLE T exact_quotient(T numerator) const {
    const T scaled = numerator * scale_;
    if constexpr (kIsComplex<T>) {
      const T estimate = scaled * inverse_;
      T residual = scaled;
      add_product(residual, -estimate, value_);
      return estimate + residual * inverse_;
    } else {
#ifdef __CUDACC__
      const T estimate = scaled * inverse_;
      const T corrected = fma(fma(-estimate, value_, scaled), inverse_, estimate);
      return corrected == corrected ? corrected : estimate;
#else
      return scaled / value_;
#endif
    }
  }

 private:
  Real<T> scale_;
  T value_, inverse_;
};

}  // namespace strided::small
