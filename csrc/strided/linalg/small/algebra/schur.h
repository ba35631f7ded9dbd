// The Schur form of a general matrix in shared memory, and its eigenvectors. The form is triangular but for blocks of
// order 2, which are left as they are. A real matrix therefore needs no complex arithmetic until its values are read.
#pragma once

#include "strided/linalg/small/algebra/reductions.h"

namespace strided::small {

template <class T>
STRIDED_PORTABLE Complex<Real<T>> as_complex(T x) {
  return {real(x), imag(x)};
}

template <class T, class R>
STRIDED_PORTABLE T from_complex(Complex<R> z) {
  if constexpr (kIsComplex<T>) {
    return z;
  } else {
    return z.re;
  }
}

// Moves the rows and columns that hold an eigenvalue by themselves to the ends, so that those values stay exact. Then,
// if it `scales`, multiplies the others by powers of two until each row is about as large as its column. With a = B^-1
// a B, the basis is multiplied by B^H. One thread does this. `exponents` is scratch.
template <class T>
STRIDED_PORTABLE void balance(const SharedMatrix<T>& a, const SharedMatrix<T>& basis, int* exponents, bool scales) {
  using R = Real<T>;
  constexpr int kMostExponent = Format<R>::kBias / 3;
  constexpr R kLeastGain = R{0.95};
  const auto each = [&](auto visit) { for_each(Solo{}, 0, a.rows, visit); };
  int begin = 0, end = a.rows;
  const auto is_alone = [&](int i, bool in_row) {
    int j = begin;
    while (j < end && (j == i || is_zero(in_row ? a.at(i, j) : a.at(j, i)))) ++j;
    return j == end;
  };
  const auto exchange = [&](int i, int j) {
    for_each(Solo{}, 0, a.across(), [&](int tile) { a.swap_rows(i, j, tile), basis.swap_rows(i, j, tile); });
    each([&](int row) {
      const T kept = a.at(row, i);
      a.at(row, i) = a.at(row, j);
      a.at(row, j) = kept;
    });
  };
  for (int i = end - 1; i >= begin; --i) {
    if (is_alone(i, true)) exchange(i, --end), i = end;
  }
  for (int j = begin; j < end; ++j) {
    if (is_alone(j, false)) exchange(j, begin), j = begin++;
  }
  each([&](int i) { exponents[i] = 0; });
  constexpr int kMostPasses = 100;
  bool changed = scales;
  for (int pass = 0; changed && pass < kMostPasses; ++pass) {
    changed = false;
    for_each(Solo{}, begin, end, [&](int i) {
      R column = 0, row = 0;
      each([&](int j) { column += abs1(a.at(j, i)), row += abs1(a.at(i, j)); });
      const int wanted = exponents[i] + (exponent_of(row) - exponent_of(column)) / 2;
      const int step = lesser(greater(wanted, -kMostExponent), kMostExponent) - exponents[i];
      const R up = power_of_two<R>(step), down = power_of_two<R>(-step);
      if (!(column * up + row * down < kLeastGain * (column + row))) return;
      each([&](int j) {
        if (j != i) a.at(j, i) = a.at(j, i) * up, a.at(i, j) = a.at(i, j) * down;
        basis.at(i, j) = basis.at(i, j) * up;
      });
      exponents[i] += step;
      changed = true;
    });
  }
}

// The eigenvalues of the block at (k, k), less its last diagonal element. The second is the nearer to that element. If
// they are a conjugate pair, the first has the positive imaginary part.
template <class T>
struct BlockRoots {
  using R = Real<T>;
  using Z = Complex<R>;

  Z far, near;

  STRIDED_PORTABLE BlockRoots(const SharedMatrix<T>& a, int k) {
    const Z half_gap = as_complex(a.at(k, k) - a.at(k + 1, k + 1)) * R{0.5};
    const Z corners = as_complex(a.at(k, k + 1) * a.at(k + 1, k)), square = half_gap * half_gap + corners;
    const R larger = std::sqrt((std::hypot(square.re, square.im) + std::fabs(square.re)) / 2);
    const R smaller = larger == 0 ? 0 : square.im / (2 * larger);
    const Z root = square.re < 0 ? Z{smaller, larger} : Z{larger, smaller};
    far = real(conj(half_gap) * root) < 0 ? half_gap - root : half_gap + root;
    near = (!kIsComplex<T> && square.re < 0) || is_zero(far) ? conj(far) : Denominator<Z>(far).quotient(-corners);
  }
};

// The first column of (a - s1)(a - s2), for the shifts s1 and s2 of a step on rows `first` to `last`.
template <class T>
STRIDED_PORTABLE void start_bulge(const SharedMatrix<T>& a, int first, int last, int stalls, T (&column)[3]) {
  using R = Real<T>;
  using Z = Complex<R>;
  // The usual shifts make no progress on some matrices, such as a cyclic permutation.
  constexpr int kExceptionEvery = 10;
  const bool from_top = stalls % (2 * kExceptionEvery) != 0;
  Z shift = as_complex(a.at(last, last)) + BlockRoots<T>(a, last - 1).near;
  if (stalls > 0 && stalls % kExceptionEvery == 0) {
    const int k = from_top ? first : last - 2, centre = from_top ? first : last;
    shift = as_complex(a.at(centre, centre)) + Z{R{0.75}, R{0.66}} * (abs1(a.at(k + 1, k)) + abs1(a.at(k + 2, k + 1)));
  }
  const Z other = kIsComplex<T> ? shift : conj(shift);
  const Z top = as_complex(a.at(first, first)), second = as_complex(a.at(first + 1, first + 1));
  const T below = a.at(first + 1, first);
  column[0] = from_complex<T>((top - shift) * (top - other)) + a.at(first, first + 1) * below;
  column[1] = from_complex<T>((top - shift) + (second - other)) * below;
  column[2] = a.at(first + 2, first + 1) * below;
}

// Francis's double-shift step on rows `first` to `last` of a Hessenberg matrix. Unless the vectors are `wanted`, only
// that block is updated. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void chase_hessenberg(const Team& team, const SharedMatrix<T>& a, int first, int last, int stalls,
                                       const SharedMatrix<T>& basis, bool wanted) {
  T column[3] = {};
  if (first < last) start_bulge(a, first, last, stalls, column);
  team.sync();
  STRIDED_ROLLED
  for (int k = first; team.any(k < last); ++k) {
    const bool active = k < last, has_third = k + 2 <= last, chases = active && k > first;
    if (chases) column[0] = a.at(k, k - 1), column[1] = a.at(k + 1, k - 1);
    if (chases) column[2] = has_third ? a.at(k + 2, k - 1) : T{};
    Reflector<T> h(column[0], greater(largest_part(column[1]), largest_part(column[2])));
    h.finish(abs_squared(h.scaled(column[1])) + abs_squared(h.scaled(column[2])));
    const T v1 = h.vector_element(column[1]), v2 = h.vector_element(column[2]);
    // Takes element(0) to element(2) through I - tau u u^H, where u is (1, u1, u2).
    const auto mix = [&](auto element, T tau, T u1, T u2) {
      const T x = element(0), y = element(1), z = has_third ? element(2) : T{};
      const T weight = tau * (x + conj(u1) * y + conj(u2) * z);
      element(0) = x - weight;
      element(1) = y - weight * u1;
      if (has_third) element(2) = z - weight * u2;
    };
    const auto mix_rows = [&](const SharedMatrix<T>& x, int begin, int end) {
      for_each(team, begin, active ? end : 0,
               [&](int j) { mix([&](int r) -> T& { return x.at(k + r, j); }, conj(h.tau), v1, v2); });
    };
    mix_rows(a, k, wanted ? a.columns : last + 1);
    mix_rows(basis, 0, wanted ? a.columns : 0);
    team.sync();
    for_each(team, wanted ? 0 : first, active ? lesser(k + 3, last) + 1 : 0, [&](int i) {
      mix([&](int c) -> T& { return a.at(i, k + c); }, h.tau, conj(v1), conj(v2));
      if (chases && i >= k && i <= k + 2) a.at(i, k - 1) = i == k ? h.beta : T{};
    });
    team.sync();
  }
}

// For a balanced and normalised matrix. With a = Q^H a Q, the basis is multiplied by Q^H if it is `wanted`. Returns
// whether it converged.
template <class Team, class T>
STRIDED_PORTABLE bool factor_schur(Team& team, const SharedMatrix<T>& a, const Work<T>& work,
                                   const SharedMatrix<T>& basis, bool wanted) {
  reduce_to_hessenberg(team, a, work, basis, wanted);
  // Ahues and Tisseur's test also bounds the change in the lower eigenvalue, which matters in a graded matrix.
  const auto scale = [&](int i, bool strict) {
    const T upper = a.at(i, i), lower = a.at(i + 1, i + 1);
    const Real<T> sum = abs1(upper) + abs1(lower), allowed = abs1(lower) * abs1(upper - lower),
                  above = abs1(a.at(i, i + 1));
    return strict && allowed < sum * above ? allowed / above : sum;
  };
  return deflate<2, Real<T>>(
      team, a.rows, scale, [&](int i) -> T& { return a.at(i + 1, i); },
      [&](int first, int last, int stalls) { chase_hessenberg(team, a, first, last, stalls, basis, wanted); });
}

// Eigenvalue j of a Schur form.
template <class T>
class SchurValue {
 public:
  using R = Real<T>;
  using Z = Complex<R>;

  STRIDED_PORTABLE SchurValue(const SharedMatrix<T>& a, int j)
      : a_(a), first_(ends_block(j) ? j - 1 : j), last_(j + 1 < a.rows && ends_block(j + 1) ? j + 1 : j) {
    if (first_ != last_) offset_ = j == first_ ? BlockRoots<T>(a, first_).far : BlockRoots<T>(a, first_).near;
    value = at(last_, last_) + offset_;
  }

  // Its eigenvector, by back substitution into `x`, which starts as zeros and has get(i) and set(i, z).
  template <class Vector>
  STRIDED_PORTABLE void substitute(const Vector& x) const {
    Z upper{1}, lower{1};
    if (first_ != last_) {
      // The longer row of the singular block gives the more accurate null vector.
      const Z gap = offset_ - (at(first_, first_) - at(last_, last_));
      const bool by_top = abs1(at(first_, last_)) + abs1(gap) > abs1(offset_) + abs1(at(last_, first_));
      upper = by_top ? at(first_, last_) : offset_;
      lower = by_top ? gap : at(last_, first_);
    }
    const R start = normaliser(greater(abs1(upper), abs1(lower)));
    x.set(first_, upper * start), x.set(last_, lower * start);
    STRIDED_ROLLED
    for (int i = first_ - 1; i >= 0; --i) {
      const auto rest = [&](int row) {
        Z sum{};
        for_each(Solo{}, i + 1, last_ + 1, [&](int c) { add_product(sum, -at(row, c), x.get(c)); });
        return sum;
      };
      lower = rest(i);
      if (ends_block(i)) {
        upper = rest(i - 1);
        solve_block(i - 1, upper, lower);
        x.set(i--, lower);
      } else {
        upper = lower = pivot(at(i, i) - value).quotient(lower);
      }
      x.set(i, upper);
      // A defective matrix multiplies the vector by 1 / epsilon or more in each row.
      const R largest = greater(abs1(upper), abs1(lower));
      if (largest > 4) for_each(Solo{}, i, last_ + 1, [&](int c) { x.set(c, x.get(c) * normaliser(largest)); });
    }
  }

  Z value;

 private:
  STRIDED_PORTABLE bool ends_block(int i) const { return i > 0 && !is_zero(a_.at(i, i - 1)); }
  STRIDED_PORTABLE Z at(int i, int j) const { return as_complex(a_.at(i, j)); }

  // A repeated eigenvalue is moved by a rounding error.
  STRIDED_PORTABLE Denominator<Z> pivot(Z z) const {
    const R least = kEpsilon<R> * (abs1(value) + kEpsilon<R>);
    return Denominator<Z>(abs1(z) < least ? Z{least} : z);
  }

  // Solves with the block at (k, k) less the eigenvalue, by complete pivoting.
  STRIDED_PORTABLE void solve_block(int k, Z& upper, Z& lower) const {
    const auto element = [&](int r, int c) { return r == c ? at(k + r, k + c) - value : at(k + r, k + c); };
    int row = 0, column = 0;
    for_each_element<2, 2>([&](int r, int c) {
      if (abs1(element(r, c)) > abs1(element(row, column))) row = r, column = c;
    });
    const Denominator<Z> largest = pivot(element(row, column));
    const Z multiplier = largest.quotient(element(1 - row, column)), beside = element(row, 1 - column);
    const Z own = row == 0 ? upper : lower, other = row == 0 ? lower : upper;
    const Z second = pivot(element(1 - row, 1 - column) - multiplier * beside).quotient(other - multiplier * own);
    const Z first = largest.quotient(own - beside * second);
    upper = column == 0 ? first : second;
    lower = column == 0 ? second : first;
  }

  const SharedMatrix<T>& a_;
  int first_, last_;  // of its block
  Z offset_{0};
};

}  // namespace strided::small
