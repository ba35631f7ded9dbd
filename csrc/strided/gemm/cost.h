// Estimated times in microseconds. They only rank plans, so what matters is their ratios. Each is a plan's features
// times the constants of a profile.
#pragma once

#include "strided/gemm/plan.h"
#include "strided/profiles/profile.h"

namespace strided::gemm {

// The bytes in a line of the GPU's caches, and in a sector of one.
constexpr int kLine = 128, kSector = 32;

// Every profile states its rates for an H100's size and clock, from which they are scaled to the target's.
constexpr Target kReferenceGpu{};

// What the target sustains of its peak bandwidth and clock.
inline double bytes_per_microsecond(const Target& target) {
  if (!target.cuda) return target.profile().cpu.bytes_per_us;
  return target.profile().device.bytes_per_us * target.gigabytes_per_second / kReferenceGpu.gigabytes_per_second;
}
inline double cycles_per_microsecond(const Target& target) {
  return target.profile().device.cycles_per_us * target.megahertz / kReferenceGpu.megahertz;
}

// How many times as long the target's multiprocessors take, all together, as the reference GPU's.
inline double slowness(const Target& target) {
  return static_cast<double>(kReferenceGpu.processors * kReferenceGpu.megahertz) /
         (target.processors * target.megahertz);
}

// The share of a library call's estimate that a kernel of ours has to come under, because the estimates may not hold.
inline double trust(const Target& target) {
  return target.is_profiled() ? 1 : target.profile().margins.unprofiled_factor;
}

// Whether its tensor cores do fp64 as fast as its other units do fp32, which only an uncut Hopper's do.
inline bool has_fast_fp64(const Target& target) {
  return target.wgmma && target.fp64_per_cycle >= kReferenceGpu.fp64_per_cycle;
}

// What double precision takes beyond the estimates on a GPU that has fewer units for it. A thread tile is computed
// whole.
double fp64_cost(const Product& p, const Target& target, int thread_tile = 1);

// How many of an operand's matrices a batch costs. One that is read again comes from the cache.
double matrices_read(const Axes<3>& batch, int operand, const Target& target);

// Multiply-adds per element moved.
inline double intensity(int64_t m, int64_t n, int64_t k) {
  return 1 / (1 / static_cast<double>(m) + 1 / static_cast<double>(n) + 1 / static_cast<double>(k));
}

// The 32-bit words of an accumulator.
constexpr double words_of(Dtype dtype) { return static_cast<double>(size_of(accumulator(dtype))) / 4; }

// What a tiny kernel's block may stage. Eight of them share a multiprocessor, so some load while others compute.
constexpr int64_t tiny_elements(Dtype dtype) { return int64_t{26} * 1024 / size_of(accumulator(dtype)); }

// A staged matrix's elements. Either axis may be the padded one, depending on the operand's order.
constexpr int64_t padded_area(int64_t a, int64_t b) { return std::max((a | 1) * b, a * (b | 1)); }

double stream_cost(double bytes, const Target& target);

// The bytes of the 32-byte sectors that a kernel of ours touches. It reads matrices `together` along these batch axes.
double bytes_moved(const Product& p, const Axes<3>& together, const Target& target);

// Roughly how many aligned pieces of `bytes` hold the elements of a nest.
double footprint(Axes<1> axes, int64_t element_bytes, int bytes);

using Lanes = std::array<int64_t, 32>;

// An operand's offsets at the first 32 positions of a nest, which starts again if it has fewer.
template <int N>
Lanes first_offsets(const Axes<N>& axes, int operand) {
  Lanes offsets{};
  size_t filled = 1;
  for (const auto& axis : axes) {
    const size_t inner = filled;
    filled = std::min<size_t>(offsets.size(), inner * axis.size);
    for (size_t i = inner; i < filled; ++i) offsets[i] = offsets[i - inner] + axis.stride[operand];
  }
  for (size_t i = filled; i < offsets.size(); ++i) offsets[i] = offsets[i - filled];
  return offsets;
}

// How many aligned pieces of `bytes` a warp touches at these offsets.
int pieces_touched(Lanes offsets, int64_t element_bytes, int bytes);

// One of our kernels, which keeps a multiprocessor busy for this many cycles while the GPU moves these bytes.
double kernel_cost(double cycles, double bytes, const Target& target);

// Adding a plan's partial sums, if it has any.
double partials_cost(const Plan& plan, const Target& target);

// The passes around such a kernel: copying an addend into the result, and adding partial sums.
double finishing_cost(const Plan& plan, const Target& target);

double packing_cost(const Packing& packing, Dtype dtype, const Target& target);

}  // namespace strided::gemm
