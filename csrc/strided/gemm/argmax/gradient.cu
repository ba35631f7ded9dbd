// Segmented sums of gathered rows. The entries are cut into pieces of equal length. One kernel sums the part of each
// piece that continues an earlier segment, and a second gives a few lanes to each segment, so no segment holds the
// others up.
#include "strided/device/index.cuh"
#include "strided/gemm/argmax/gradient.h"

namespace strided::gemm::argmax {
namespace {

template <class T>
struct Listing {
  Indexer<3> results;
  Divisor32 others, rows;
  int64_t mask_step, length;
  uint32_t count, none;
  const int64_t* indices;
  const T* grad;
  const bool* mask;
  Entries entries;
};

template <class T>
__global__ void __launch_bounds__(kFlatThreads) list_kernel(const __grid_constant__ Listing<T> p) {
  begin_early_kernel();
  if (global_thread() >= p.count) return;
  const uint32_t number = global_thread();
  const Offsets<3> at = p.results(number);
  const uint64_t index = p.indices[at[0]];
  const bool counts = index < p.length && (p.mask == nullptr || p.mask[at[2] + index * p.mask_step]);
  uint32_t row = number;
  const uint32_t other = p.others.divmod(row);
  p.entries.chosen[number] = counts ? (p.rows.quotient(row) * p.others.value + other) * p.length + index : p.none;
  p.entries.numbers[number] = number;
  static_cast<Wide<T>*>(p.entries.weights)[number] = widen(p.grad[at[1]]);
}

constexpr int kEnoughThreads = 1 << 16;

struct Params {
  Entries entries;
  Rows rows;
  Divisor32 others;
  Divisor64 vectors;  // in a row
  uint32_t count, segments, none;
  bool in_pieces;
};

// Where each row of y has its first sorted entry.
__global__ void __launch_bounds__(kFlatThreads) starts_kernel(const __grid_constant__ Params p) {
  begin_early_kernel();
  if (global_thread() > p.segments) return;
  uint32_t low = 0, high = p.count;
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    p.entries.chosen[middle] < global_thread() ? low = middle + 1 : high = middle;
  }
  p.rows.starts[global_thread()] = low;
}

// On a multiprocessor. Turing's hold only four.
#if __CUDA_ARCH__ >= 800
constexpr int kSortedBlocks = 5;
#else
constexpr int kSortedBlocks = 4;
#endif

// A thread takes V columns of one segment or, with kPieces, of the part of one piece that continues a segment.
template <class T, int V, bool kSorted, bool kPieces>
__global__ void __launch_bounds__(kFlatThreads, kSorted ? kSortedBlocks : 3)
    sum_kernel(const __grid_constant__ Params p) {
  using W = Wide<T>;
  // The segments of dy are often short, and a part-filled round costs as much as a full one.
  constexpr int kInFlight = kSorted ? 4 : 8;
  int64_t job = global_thread();
  const int64_t column = p.vectors.divmod(job) * V;
  begin_early_kernel();
  if (job >= (kPieces ? ceil_div(p.count, kPiece) : p.segments)) return;
  const auto start_of = [&](uint32_t segment) { return kSorted ? p.rows.starts[segment] : segment * p.others.value; };
  uint32_t segment = job;
  if (kPieces) segment = kSorted ? p.entries.chosen[job * kPiece] : p.others.quotient(job * kPiece);
  if (segment >= p.segments) return;
  const uint32_t start = start_of(segment), end = start_of(segment + 1);
  // A segment's own thread takes it up to the second boundary of a piece, so a short one needs no help.
  const uint32_t shared_from = p.in_pieces ? (start / kPiece + 2) * kPiece : end;
  const uint32_t begin = kPieces ? job * kPiece : start, stop = min(end, kPieces ? begin + kPiece : shared_from);
  if (kPieces && begin < shared_from) return;

  W sums[V] = {};
  const T* source = static_cast<const T*>(p.rows.source) + column;
  // Each round's entries are fetched in the round before, so that it waits for memory only once.
  uint32_t rows[kInFlight];
  const auto fetch_entries = [&](uint32_t first) {
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (first + u < stop) rows[u] = (kSorted ? p.entries.numbers : p.entries.chosen)[first + u];
    }
  };
  fetch_entries(begin);
#pragma unroll 1
  for (uint32_t first = begin; first < stop; first += kInFlight) {
    W weights[kInFlight];
    // Halves stay in words, or the compiler would unpack each load, and so wait for it, before the next.
    using Words = std::conditional_t<V == 1, T, uint4>;
    Words words[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const bool counts = first + u < stop && (kSorted || rows[u] != p.none);
      weights[u] = 0;
      words[u] = Words{};
      if (!counts) continue;
      weights[u] = static_cast<const W*>(p.entries.weights)[kSorted ? rows[u] : first + u];
      const uint32_t row = kSorted ? p.others.quotient(rows[u]) : rows[u];
      words[u] = *reinterpret_cast<const Words*>(source + row * p.rows.pitch);
    }
    fetch_entries(first + kInFlight);
    T values[kInFlight * V];
    memcpy(values, words, sizeof values);
#pragma unroll
    for (int i = 0; i < kInFlight * V; ++i) sums[i % V] += weights[i / V] * widen(values[i]);
  }
  W* pieces = static_cast<W*>(p.rows.pieces) + column;
  if constexpr (kPieces) {
    store_vectors(pieces + job * p.rows.width, sums);
  } else {
#pragma unroll 4
    for (uint32_t from = shared_from; from < end; from += kPiece) {
      W more[V];
      load_vectors(more, pieces + from / kPiece * p.rows.width);
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] += more[v];
    }
    T results[V];
#pragma unroll
    for (int v = 0; v < V; ++v) results[v] = narrow<T>(sums[v]);
    store_vectors(static_cast<T*>(p.rows.sums) + job * p.rows.width + column, results);
  }
}

template <bool kSorted>
void sum_rows(const Choices& choices, Dtype dtype, const Entries& entries, const Rows& rows, Stream stream) {
  const int64_t results = count(choices.results), segments = kSorted ? choices.y_rows() : results / choices.others;
  dispatch_real(dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int V = kPerVector<T>;
    const bool whole =
        (rows.pitch | rows.width) % V == 0 && reinterpret_cast<uintptr_t>(rows.source) % kVectorBytes == 0;
    const int64_t vectors = whole ? rows.width / V : rows.width;
    // The segments of dx have one length, so they need no sharing once they are enough to fill the GPU.
    const bool in_pieces =
        kSorted ? choices.rows > kPiece : choices.others > kPiece && segments * vectors < kEnoughThreads;
    const Params p{entries,
                   rows,
                   Divisor32(choices.others),
                   Divisor64(vectors),
                   static_cast<uint32_t>(results),
                   static_cast<uint32_t>(segments),
                   static_cast<uint32_t>(choices.y_rows()),
                   in_pieces};
    if (kSorted) launch_flat<Start::early>(starts_kernel, segments + 1, stream, p);
    if (in_pieces) {
      launch_flat<Start::early>(whole ? sum_kernel<T, V, kSorted, true> : sum_kernel<T, 1, kSorted, true>,
                                ceil_div(results, kPiece) * vectors, stream, p);
    }
    launch_flat<Start::early>(whole ? sum_kernel<T, V, kSorted, false> : sum_kernel<T, 1, kSorted, false>,
                              segments * vectors, stream, p);
  });
}

}  // namespace

void list_entries(const Choices& choices, Dtype dtype, const int64_t* indices, const void* grad, const bool* mask,
                  const Entries& entries, Stream stream) {
  const int64_t results = count(choices.results);
  dispatch_real(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_flat<Start::early>(
        list_kernel<T>, results, stream,
        {Indexer<3>(choices.results), Divisor32(choices.others), Divisor32(choices.rows), choices.mask_step,
         choices.length, static_cast<uint32_t>(results), static_cast<uint32_t>(choices.y_rows()), indices,
         static_cast<const T*>(grad), mask, entries});
  });
}

void sum_rows_of_y(const Choices& choices, Dtype dtype, const Entries& entries, const Rows& rows, Stream stream) {
  sum_rows<false>(choices, dtype, entries, rows, stream);
}

void sum_rows_of_x(const Choices& choices, Dtype dtype, const Entries& entries, const Rows& rows, Stream stream) {
  sum_rows<true>(choices, dtype, entries, rows, stream);
}

}  // namespace strided::gemm::argmax
