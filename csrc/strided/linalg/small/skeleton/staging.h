// Moves a block's operands between global and shared memory.
#pragma once

#include "strided/linalg/small/algebra/matrix.h"
#include "strided/linalg/small/skeleton/launch.h"

namespace strided::small {

template <int kBytes>
struct alignas(kBytes) Unit {
  uint32_t words[kBytes / 4];
};

// One thread's part in a block.
struct Share {
  const Launch& launch;
  char* shared;
  unsigned block;
  int thread;
  int items = 0;  // that the block has

  STRIDED_PORTABLE Share(const Launch& whole, char* memory, unsigned block_number, int thread_number)
      : launch(whole), shared(memory), block(block_number), thread(thread_number) {
    const unsigned along = launch.rank > 1 ? block % launch.block_counts[0] : block;
    items = static_cast<int>(lesser<int64_t>(launch.items, launch.count - int64_t{along} * launch.items));
  }

  STRIDED_PORTABLE void clear() const {
    STRIDED_ROLLED
    for (int at = thread * kVectorBytes; at < launch.shared_bytes; at += launch.threads * kVectorBytes)
      *reinterpret_cast<Unit<kVectorBytes>*>(shared + at) = {};
  }

  // Calls move(shared unit, global unit) for this thread's units.
  template <class Move>
  STRIDED_PORTABLE void for_each_unit(const Transfer& t, Move move) const {
    if (thread >= t.threads) return;
    char* const origin = start_of(t);
    const Walk outer = walk(t.axes[0]), middle = walk(t.axes[1]), inner = walk(t.axes[2]);
    STRIDED_ROLLED
    for (int i = outer.first; i < outer.end; i += outer.axis.threads) {
      STRIDED_ROLLED
      for (int j = middle.first; j < middle.end; j += middle.axis.threads) {
        char* near = shared + t.shared + outer.shared(i) + middle.shared(j);
        char* far = origin + outer.global(i) + middle.global(j) + inner.global(inner.first);
        if (t.unit_bytes == 4) {
          move_line<Unit<4>>(inner, near, far, move);
        } else if (t.unit_bytes == 8) {
          move_line<Unit<8>>(inner, near, far, move);
        } else {
          move_line<Unit<16>>(inner, near, far, move);
        }
      }
    }
  }

  // Conjugates, in shared memory, the units that this thread moves.
  template <class T>
  STRIDED_PORTABLE void conjugate(int begin, int end) const {
    if constexpr (kIsComplex<T>) {
      STRIDED_ROLLED
      for (int i = begin; i < end; ++i) {
        if (!launch.transfers[i].conj) continue;
        for_each_unit(launch.transfers[i], [](auto* near, auto* /*far*/) {
          if constexpr (sizeof(*near) == sizeof(T)) near->words[sizeof(T) / 4 - 1] ^= 1U << 31;
        });
      }
    }
  }

 private:
  // This thread's steps along one axis.
  struct Walk {
    const TransferAxis& axis;
    int first, end;

    STRIDED_PORTABLE int shared(int i) const { return i * axis.shared_step + (i >> axis.skew_shift) * kSkewBytes; }
    STRIDED_PORTABLE int64_t global(int i) const { return i * axis.global_step; }
  };

  STRIDED_PORTABLE Walk walk(const TransferAxis& axis) const {
    constexpr int kShift = TransferAxis::kReciprocalShift;
    const int first =
        (thread * axis.step_reciprocal >> kShift) - (thread * axis.span_reciprocal >> kShift) * axis.threads;
    return {axis, first, axis.item_shift < 0 ? axis.size : items >> axis.item_shift};
  }

  template <class U, class Move>
  STRIDED_PORTABLE void move_line(const Walk& line, char* near, char* far, Move move) const {
    constexpr int kInFlight = 4;
    const int gap = line.axis.threads;
    const int64_t global_gap = line.global(gap);
    int i = line.first;
    const auto step = [&] {
      move(reinterpret_cast<U*>(near + line.shared(i)), reinterpret_cast<U*>(far));
      i += gap;
      far += global_gap;
    };
    STRIDED_ROLLED
    while (i + (kInFlight - 1) * gap < line.end) {
      STRIDED_UNROLL
      for (int u = 0; u < kInFlight; ++u) step();
    }
    STRIDED_ROLLED
    while (i < line.end) step();
  }

  STRIDED_PORTABLE char* start_of(const Transfer& t) const {
    char* start = t.global;
    unsigned rest = block;
    int d = 0;
    STRIDED_ROLLED
    for (; d + 1 < launch.rank; ++d) {
      start += rest % launch.block_counts[d] * t.batch_steps[d];
      rest /= launch.block_counts[d];
    }
    return start + rest * t.batch_steps[d];
  }
};

// The whole of a block's work. `machine` has fetch(shared unit, global unit), which may be asynchronous,
// finish_fetches(), store(shared unit, global unit) and barrier(). compute() runs the routine on the items.
template <class T, class Machine, class Compute>
STRIDED_PORTABLE void run_block(const Share& share, const Machine& machine, Compute compute) {
  const Launch& launch = share.launch;
  // A team that has no item keeps in step with those that do, and works on zeros.
  if (launch.clears || (launch.lanes > 1 && share.items < launch.items)) {
    share.clear();
    machine.barrier();
  }
  STRIDED_ROLLED
  for (int i = 0; i < launch.inputs; ++i)
    share.for_each_unit(launch.transfers[i], [&](auto* near, auto* far) { machine.fetch(near, far); });
  machine.finish_fetches();
  share.conjugate<T>(0, launch.inputs);
  machine.barrier();
  compute();
  machine.barrier();
  share.conjugate<T>(launch.inputs, launch.inputs + launch.outputs);
  STRIDED_ROLLED
  for (int i = launch.inputs; i < launch.inputs + launch.outputs; ++i)
    share.for_each_unit(launch.transfers[i], [&](auto* near, auto* far) { machine.store(near, far); });
}

// Calls `f` with a zero of the type.
template <class F>
void dispatch_value(Dtype dtype, F f) {
  if (is_complex(dtype)) return is_double(dtype) ? f(Complex<double>{}) : f(Complex<float>{});
  return is_double(dtype) ? f(double{}) : f(float{});
}

}  // namespace strided::small
