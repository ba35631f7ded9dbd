// The trsv route. A block takes some rows. It subtracts each earlier block's unknowns as they appear, substitutes
// through its own diagonal block, and publishes its unknowns. Blocks take their rows in the order in which they start,
// so none waits for one that is not running.
#include "strided/device/span.cuh"
#include "strided/linalg/trsm/lower.cuh"
#include "strided/linalg/trsm/routes/trsv/plan.h"

namespace strided::trsm::trsv {
namespace {

constexpr int kWarps = 16, kGroup = 8;

// Each word of an unknown travels in one access with the flag that says it is there, so no fence is needed.
using Packet = unsigned long long;

template <class T>
struct Params {
  Lower<T> s;
  Indexer<3> offsets;  // of a system, in M, B and X
  Divisor32 systems;
  Packet* started;  // blocks so far. The unknowns' packets follow it, and all begin as zeros
};

// One system's unknowns, as blocks pass them on.
template <class T>
struct Mailbox {
  static constexpr int kWords = sizeof(T) / sizeof(uint32_t);

  Packet* first;

  STRIDED_INLINE Mailbox(const Params<T>& p, int system) : first(p.started + 1 + int64_t{system} * p.s.n * kWords) {}

  STRIDED_INLINE volatile Packet* packets(int row) const { return first + int64_t{row} * kWords; }

  STRIDED_INLINE void publish(int row, T unknown) const {
    uint32_t words[kWords];
    memcpy(words, &unknown, sizeof(T));
#pragma unroll
    for (int w = 0; w < kWords; ++w) packets(row)[w] = Packet{1} << 32 | words[w];
  }

  STRIDED_INLINE T await(int row) const {
    uint32_t words[kWords];
    for (bool arrived = false; !arrived;) {
      arrived = true;
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const Packet packet = packets(row)[w];
        words[w] = static_cast<uint32_t>(packet);
        arrived &= packet >> 32 != 0;
      }
    }
    T unknown;
    memcpy(&unknown, words, sizeof(T));
    return unknown;
  }
};

// Lanes lie along the matrix's contiguous index, which kAlongRow says is the column, and warps across it.
template <class T, int kRows, bool kAlongRow>
__global__ void __launch_bounds__(32 * kWarps, 1) trsv_kernel(const __grid_constant__ Params<T> p) {
  constexpr int kLines = kRows / kWarps, kAlong = kRows / 32, kPitch = kRows + 4, kParts = kAlongRow ? 32 : kWarps;
  const Lower<T>& s = p.s;
  T* diagonal = shared_memory<T>();  // by columns
  T* known = diagonal + kRows * kPitch;
  T* partials = known + kRows;
  auto* inverses = reinterpret_cast<Reciprocal<T>*>(partials + kRows * 33);
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;

  __shared__ int turn;
  if (thread == 0) turn = static_cast<int>(atomicAdd(p.started, 1));
  __syncthreads();
  int block = turn;
  const int system = p.systems.divmod(block), first = block * kRows, rows = min(kRows, s.n - first);
  const Offsets<3> base = p.offsets(system);
  const Mailbox<T> mailbox(p, system);
  const T* matrix = s.m + base[M] + first * s.row[M];
  // Calls visit(line, place along it, row, column) for this thread's elements of a square block.
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int e = 0; e < kLines * kAlong; ++e) {
      const int line = warp + e / kAlong * kWarps, along = lane + e % kAlong * 32;
      visit(e / kAlong, e % kAlong, kAlongRow ? line : along, kAlongRow ? along : line);
    }
  };
  for_each([&](int, int, int i, int j) {
    if (i > j && i < rows) copy_async(diagonal + j * kPitch + i, matrix + i * s.row[M] + (first + j) * s.across[M]);
  });
  T rest{};
  if (thread < rows) {
    rest = s.b[base[B] + (first + thread) * s.row[B]];
    inverses[thread] = s.inverse_diagonal(base[M], first + thread);
  }

  T sums[kAlongRow ? kLines : kAlong] = {};
#pragma unroll 1
  for (int start = 0; start < first; start += kRows, matrix += kRows * s.across[M]) {
    T tile[kLines][kAlong];
    for_each([&](int line, int along, int i, int j) {
      tile[line][along] = i < rows ? matrix[i * s.row[M] + j * s.across[M]] : T{};
    });
    if (thread < kRows) known[thread] = mailbox.await(start + thread);
    __syncthreads();
    for_each([&](int line, int along, int, int j) {
      add_product(sums[kAlongRow ? line : along], conj_if(s.conj, tile[line][along]), known[j]);
    });
    __syncthreads();
  }
  for_each([&](int line, int along, int i, int) {
    if ((kAlongRow ? along : line) == 0) partials[i * 33 + (kAlongRow ? lane : warp)] = sums[kAlongRow ? line : along];
  });
  wait_for_copies();
  __syncthreads();
  if (thread < kRows) {
    T quarters[4] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) quarters[part % 4] += partials[thread * 33 + part];
    known[thread] = rest = rest - ((quarters[0] + quarters[1]) + (quarters[2] + quarters[3]));
  }

  // Every thread that has a row solves each group of unknowns itself, which is sooner done than passing them on one by
  // one. Rows past the system's own hold whatever was in shared memory, and nothing flows back from them.
#pragma unroll 1
  for (int top = 0; top < rows; top += kGroup) {
    __syncthreads();
    if (thread < top || thread >= rows) continue;
    T x[kGroup], own{};
    load_vectors(x, known + top);
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const T* column = diagonal + (top + j) * kPitch;
      T factors[kGroup];
      load_vectors(factors, column + top);
      x[j] = x[j] * inverses[top + j];
#pragma unroll
      for (int i = j + 1; i < kGroup; ++i) add_product(x[i], -conj_if(s.conj, factors[i]), x[j]);
      add_product(rest, -conj_if(s.conj, column[thread]), x[j]);
      if (thread == top + j) own = x[j];
    }
    if (thread >= top + kGroup) {
      known[thread] = rest;
    } else {
      mailbox.publish(first + thread, own);
      s.x[base[X] + (first + thread) * s.row[X]] = own;
    }
  }
}

template <class T, int kRows>
auto kernel_for(bool along_row) {
  return along_row ? trsv_kernel<T, kRows, true> : trsv_kernel<T, kRows, false>;
}

}  // namespace

void run(const Plan& plan, const Buffers& buffers, cudaStream_t stream) {
  const System& s = plan.core;
  const Axes<3> systems = project(join(s.columns, s.batch), M, B, X);
  const bool along_row = s.across.stride[M] < s.rows.stride[M];
  check(cudaMemsetAsync(buffers.scratch, 0, plan.scratch_bytes, stream), "clearing the flags");
  dispatch_wide(s.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kMostRows = sizeof(T) <= 8 ? 128 : 64;
    launch(plan.rows == 64 ? kernel_for<T, 64>(along_row) : kernel_for<T, kMostRows>(along_row),
           count(systems) * ceil_div(s.order(), plan.rows), 32 * kWarps, plan.shared_bytes, stream,
           Params<T>{Lower<T>(s, buffers), Indexer<3>(systems), Divisor32(count(systems)),
                     static_cast<Packet*>(buffers.scratch)});
  });
}

}  // namespace strided::trsm::trsv
