// What a routine declares about itself. A routine computes one item of a batch, on operands that are already staged:
//
//   struct Inverse {
//     enum { A, X, Info, Pivots };
//     static constexpr Operand kOperands[] = {input(kSquare), output(kSquare), output(kInfo), scratch(kPivots)};
//     static constexpr Traits kTraits{"inverse", 288};
//     template <class Team> static STRIDED_PORTABLE void run(Team& team);
//   };
//
// skeleton/tiers.h has what `team` gives it, and algebra/ what it can do with that.
#pragma once

#include <array>
#include <cstdint>

#include "strided/core/route.h"

namespace strided::small {

constexpr int kMaxOperands = 10;

// The problem's extents. A matrix has m rows and n columns, k is the routine's own, and `sides` counts right-hand
// sides.
enum class Extent : uint8_t { one, m, n, k, sides };

// `value` is the problem's type, and `real` and `complex` have its precision. `work` is kWorkReals real numbers, for
// scratch that a routine divides up itself. The thread tier has its registers for that, and gets none.
enum class Element : uint8_t { value, real, complex, int32, work };
constexpr int kWorkReals = 12;

// With one column by declaration it is a plain array. Otherwise it is a matrix of values.
struct Shape {
  Extent rows = Extent::one, columns = Extent::one;
  Element element = Element::value;

  constexpr bool is_matrix() const { return columns != Extent::one; }
  constexpr bool has_sides() const { return columns == Extent::sides; }
};

constexpr Shape kSquare{Extent::n, Extent::n}, kRectangle{Extent::m, Extent::n}, kSides{Extent::n, Extent::sides};
constexpr Shape kScalar{}, kRealScalar{Extent::one, Extent::one, Element::real};
constexpr Shape kInfo{Extent::one, Extent::one, Element::int32}, kPivots{Extent::k, Extent::one, Element::int32};

enum class Use : uint8_t { input, output, scratch };

struct Operand {
  Use use = Use::scratch;
  Shape shape;
  int host = -1;  // an earlier operand with as many columns, whose place it takes

  constexpr Operand in_place_of(int operand) const { return {use, shape, operand}; }
};

constexpr Operand input(Shape shape) { return {Use::input, shape}; }
constexpr Operand output(Shape shape) { return {Use::output, shape}; }
constexpr Operand scratch(Shape shape) { return {Use::scratch, shape}; }

struct Traits {
  const char* name;
  // The largest matrix, in bytes, for which the routine fits in one thread's registers and is worth a kernel.
  int thread_bytes;
  // Whether each right-hand side can be computed without the others.
  bool independent_sides = false;
  // Whether it spends its time in an iteration of which one thread computes the serial part.
  bool iterates = false;
  int most_thread_order = 8;
};

// The thread tier has a kernel for each of these orders, and pads the others. 0 ends the list.
constexpr std::array<int, 7> thread_orders(bool complex) {
  return complex ? std::array<int, 7>{2, 4} : std::array<int, 7>{2, 3, 4, 6, 8, 10};
}

constexpr bool has_thread_tier(const Traits& traits, int order, int64_t element_bytes) {
  return order != 0 && order <= traits.most_thread_order && element_bytes * order * order <= traits.thread_bytes;
}

// The host compiles the thread tier for real matrices of orders 2 to 4. On others, LAPACK's vector code makes up for
// the cost of its call.
constexpr int kHostThreadOrder = 4;

struct Launch;

// A routine without its type. routine_of<Inverse>() is instantiated in the routine's .cpp file.
struct Routine {
  Traits traits;
  const Operand* operands;
  int operand_count;
  void (*run_on_host)(const Launch& launch, int64_t first_block, int64_t end_block);
  void (*enqueue)(const Launch& launch, Stream stream);
};

template <class R>
const Routine& routine_of();

}  // namespace strided::small
