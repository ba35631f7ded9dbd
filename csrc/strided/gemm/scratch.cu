// The kernels around a product: packing, pointer arrays and adding partial sums.
#include "strided/device/unaligned.cuh"
#include "strided/gemm/typed.cuh"

namespace strided::gemm {
namespace {

constexpr int kCopiesPerThread = 2;

struct CopyParams {
  const char* source;
  char* destination;
  Indexer<2> lines;  // in bytes
  Divisor64 slots;   // per line: the aligned vectors that it can touch
  int64_t line_bytes, total_slots;
  const char* source_end;
};

// Each thread writes aligned vectors of the destination, made from the two aligned vectors of the source that
// hold their bytes. The ends of a line are written in 2-byte pieces.
__global__ void __launch_bounds__(kFlatThreads) copy_lines_kernel(const __grid_constant__ CopyParams p) {
  uint4 low[kCopiesPerThread] = {}, high[kCopiesPerThread] = {};
  const char* from[kCopiesPerThread];
  char* to[kCopiesPerThread];
  int begin[kCopiesPerThread], end[kCopiesPerThread];
  bool wide[kCopiesPerThread];
#pragma unroll
  for (int u = 0; u < kCopiesPerThread; ++u) {
    int64_t line = (int64_t{blockIdx.x} * kCopiesPerThread + u) * kFlatThreads + threadIdx.x;
    const bool live = line < p.total_slots;
    const int64_t slot = p.slots.split(line);
    const Offsets<2> base = p.lines(line);
    const int64_t start = slot * kVectorBytes - reinterpret_cast<uintptr_t>(p.destination + base[1]) % kVectorBytes;
    from[u] = p.source + base[0] + start;
    to[u] = p.destination + base[1] + start;
    begin[u] = max(int64_t{0}, -start);
    end[u] = live ? min(int64_t{kVectorBytes}, p.line_bytes - start) : 0;
    const unsigned shift = reinterpret_cast<uintptr_t>(from[u]) % kVectorBytes;
    const char* aligned = from[u] - shift;
    wide[u] = end[u] > begin[u] && aligned >= p.source && aligned + 2 * kVectorBytes <= p.source_end;
    if (wide[u]) low[u] = *reinterpret_cast<const uint4*>(aligned);
    if (wide[u] && shift != 0) high[u] = *reinterpret_cast<const uint4*>(aligned + kVectorBytes);
  }
#pragma unroll
  for (int u = 0; u < kCopiesPerThread; ++u) {
    const uint4 value = shift_bytes(low[u], high[u], reinterpret_cast<uintptr_t>(from[u]) % kVectorBytes);
    if (wide[u] && end[u] - begin[u] == kVectorBytes) {
      *reinterpret_cast<uint4*>(to[u]) = value;
      continue;
    }
    const uint32_t words[] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (int i = 0; i < kVectorBytes; i += 2) {
      if (i < begin[u] || i >= end[u]) continue;
      *reinterpret_cast<uint16_t*>(to[u] + i) =
          wide[u] ? words[i / 4] >> (i % 4 * 8) : *reinterpret_cast<const uint16_t*>(from[u] + i);
    }
  }
}

struct PointerParams {
  Indexer<3> batch;  // in bytes
  const char* bases[3];
  const void** pointers;
  int64_t total;
};

__global__ void fill_pointers_kernel(const __grid_constant__ PointerParams p) {
  const int64_t item = global_thread();
  if (item >= p.total) return;
  const Offsets<3> offsets = p.batch(item);
  for (int i = 0; i < 3; ++i) p.pointers[i * p.total + item] = p.bases[i] + offsets[i];
}

template <class T>
struct PartialParams {
  Typed<T> io;
  Indexer<2> result;
  int64_t outputs, parts;
  int lane_bits;
};

// `lanes` threads share an output, and their neighbours take its neighbours.
template <class T>
__global__ void __launch_bounds__(kFlatThreads) add_partials_kernel(const __grid_constant__ PartialParams<T> p) {
  __shared__ Wide<T> sums[kFlatThreads];
  const int across = kFlatThreads >> p.lane_bits, lanes = 1 << p.lane_bits, lane = threadIdx.x / across;
  const int64_t output = int64_t{blockIdx.x} * across + (threadIdx.x & (across - 1));
  const bool live = output < p.outputs;
  const Offsets<2> offsets = p.result(live ? output : 0);
  const auto* partial = reinterpret_cast<const Wide<T>*>(p.io.a) + offsets[1];
  Wide<T> sum{};
#pragma unroll 8
  for (int64_t part = lane; part < p.parts; part += lanes) sum += partial[part * p.outputs];
  if (lanes > 1) {
    sums[threadIdx.x] = sum;
    __syncthreads();
    for (int other = 1; lane == 0 && other < lanes; ++other) sum += sums[threadIdx.x + other * across];
  }
  if (live && lane == 0) p.io.store(offsets[0], sum);
}

}  // namespace

bool can_copy_lines(const Axes<2>& axes, Dtype dtype) {
  const Axis<2> line = first(axes);
  return line.stride[0] == 1 && line.stride[1] == 1 && line.size * size_of(dtype) >= 32 && axes.size() <= kMaxRank + 1;
}

void copy_lines(const Axes<2>& axes, int from, Dtype dtype, const void* source, void* destination,
                cudaStream_t stream) {
  const int64_t width = size_of(dtype), line_bytes = axes[0].size * width;
  Axes<2> lines;
  auto starts = static_cast<int64_t>(reinterpret_cast<uintptr_t>(destination));
  for (const auto& axis : rest(axes)) {
    lines.push_back({axis.size, {axis.stride[from] * width, axis.stride[1 - from] * width}});
    starts |= lines.back().stride[1];
  }
  sort_by_stride(lines, 1);
  const int64_t slots = ceil_div(line_bytes + kVectorBytes - alignment_of(starts), kVectorBytes);
  const auto* bytes = static_cast<const char*>(source);
  const CopyParams p{bytes,
                     static_cast<char*>(destination),
                     Indexer<2>(lines),
                     Divisor64(slots),
                     line_bytes,
                     slots * count(lines),
                     bytes + reach(axes, from) * width};
  launch_flat(copy_lines_kernel, ceil_div(p.total_slots, kCopiesPerThread), stream, p);
}

void fill_pointers(const Axes<3>& batch, const std::array<const void*, 3>& bases, const std::array<int64_t, 3>& widths,
                   void** pointers, cudaStream_t stream) {
  Axes<3> bytes = batch;
  PointerParams p{{}, {}, const_cast<const void**>(pointers), count(batch)};
  for (int i : {A, B, C}) {
    for (auto& axis : bytes) axis.stride[i] *= widths[i];
    p.bases[i] = static_cast<const char*>(bases[i]);
  }
  p.batch = Indexer<3>(bytes);
  launch_flat(fill_pointers_kernel, p.total, stream, p);
}

void add_partials(const Axes<2>& axes, int64_t parts, Dtype dtype, const Operands& operands, cudaStream_t stream) {
  // Few outputs with many parts need several threads each to fill the chip.
  const int64_t outputs = count(axes);
  const int64_t lanes = next_power_of_two(std::min({int64_t{32}, parts / 8, (int64_t{1} << 17) / outputs}));
  dispatch_floating(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_flat(add_partials_kernel<T>, outputs * lanes, stream,
                {Typed<T>(operands), Indexer<2>(axes), outputs, parts, log2_of(lanes)});
  });
}

}  // namespace strided::gemm
