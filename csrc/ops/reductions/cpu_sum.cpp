// Sums and means on the CPU, of contiguous rows or of adjacent columns. Terms are added in halves, so the error grows
// with the logarithm of their number, and in an order that depends on neither the threads nor the instruction set.
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "ops/reductions/passes.h"

namespace torchops::cpu {
namespace {

using namespace strided;
using namespace strided::reduce;
using at::opmath_type;
using at::internal::GRAIN_SIZE;

constexpr int64_t kTile = 1024;  // results that are summed together
constexpr int64_t kJobs = 256;   // wanted, to share among the threads
// The longest sums that are not halved. Both leave about 32 additions to each accumulator.
constexpr int64_t kRowTerms = 1024, kColumnTerms = 128;

// Runs `loops`, compiled for the widest vectors that pay.
#ifdef __x86_64__
template <class Loops>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(Loops loops) {
  loops();
}
template <class Loops>
void vectorised(Loops loops) {
  __builtin_cpu_supports("avx2") ? with_avx2(loops) : loops();
}
#else
template <class Loops>
void vectorised(Loops loops) {
  loops();
}
#endif

// Some results, `across` apart in x, each of terms that are `step` apart. One of the two is 1.
template <class T>
struct Tile {
  const T* x;
  int64_t width, across, length, step;

  Tile terms(int64_t begin, int64_t end) const { return {x + begin * step, width, across, end - begin, step}; }
};

template <int kLanes, class T>
opmath_type<T> add_whole_vectors(const T* row, int64_t length, int64_t& done) {
  using W = opmath_type<T>;
  if (length - done < kLanes) return 0;
  std::array<W, kLanes> lanes{};
  for (; done + kLanes <= length; done += kLanes) {
    // The hardware's prefetcher stops at the end of each page.
    for (size_t line = 0; line < kLanes * sizeof(T); line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(row + done) + 4096 + line);
#pragma omp simd
    for (int j = 0; j < kLanes; ++j) lanes[j] += W(row[done + j]);
  }
#pragma GCC unroll 5
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int j = 0; j < half; ++j) lanes[j] += lanes[j + half];
  }
  return lanes[0];
}

template <class T>
void sum_rows(const Tile<T> t, opmath_type<T>* totals) {
  for (int64_t j = 0; j < t.width; ++j) {
    const T* row = t.x + j * t.across;
    int64_t done = 0;
    opmath_type<T> total = t.length >= 128 ? add_whole_vectors<32>(row, t.length, done) : 0;
    total += add_whole_vectors<8>(row, t.length, done);
    for (; done < t.length; ++done) total += row[done];
    totals[j] = total;
  }
}

template <class T>
void sum_columns(const Tile<T> t, opmath_type<T>* totals) {
  using W = opmath_type<T>;
  std::fill_n(totals, t.width, W(0));
  int64_t i = 0;
  for (; i + 4 <= t.length; i += 4) {
#pragma omp simd
    for (int64_t j = 0; j < t.width; ++j) {
      const T* x = t.x + i * t.step + j * t.across;
      totals[j] += (W(x[0]) + W(x[t.step])) + (W(x[2 * t.step]) + W(x[3 * t.step]));
    }
  }
  for (; i < t.length; ++i) {
#pragma omp simd
    for (int64_t j = 0; j < t.width; ++j) totals[j] += W(t.x[i * t.step + j * t.across]);
  }
}

template <class T>
void sum_tile(const Tile<T>& t, opmath_type<T>* totals) {
  if (t.length > (t.step == 1 ? kRowTerms : kColumnTerms)) {
    const int64_t half = round_up(t.length / 2, 32);
    std::array<opmath_type<T>, kTile> back;
    sum_tile(t.terms(0, half), totals);
    sum_tile(t.terms(half, t.length), back.data());
    for (int64_t j = 0; j < t.width; ++j) totals[j] += back[j];
  } else if (t.step != 1) {
    vectorised([=] { sum_columns(Tile<T>{t.x, t.width, 1, t.length, t.step}, totals); });
  } else if (t.length < 8) {
    // Rows too short to fill a vector.
    sum_columns(t, totals);
  } else {
    vectorised([=] { sum_rows(t, totals); });
  }
}

// `kept` has strides in x and in the result, and tiles lie along its first axis.
template <class T>
void sum_as(const Axes<2>& kept, Axis<1> terms, opmath_type<T> divisor, const T* x, T* out) {
  using W = opmath_type<T>;
  const Axis<2> across = first(kept);
  const int64_t length = terms.size;
  const int64_t step = terms.stride[0];
  // Halving several long rows at once would read them out of order.
  const int64_t widest = step != 1 ? kTile : length > kRowTerms ? 1 : std::min(kTile, GRAIN_SIZE / length);
  const int64_t width = std::min(across.size, widest);
  Axes<3> nest{{ceil_div(across.size, width), {width * across.stride[0], width * across.stride[1], width}}};
  for (const auto& axis : rest(kept)) nest.push_back({axis.size, {axis.stride[0], axis.stride[1], 0}});
  const auto tile_at = [&](const std::array<int64_t, 3>& at) {
    return Tile<T>{x + at[0], std::min(width, across.size - at[2]), across.stride[0], length, step};
  };

  // Few tiles are each cut into pieces, whose sums are then added as columns.
  const int64_t tiles = count(nest);
  const int64_t piece = std::max({ceil_div(length, ceil_div(kJobs, tiles)), GRAIN_SIZE / width, kColumnTerms});
  const int64_t pieces = length > piece ? ceil_div(length, piece) : 0;
  std::vector<W> partials(pieces * tiles * width);
  at::parallel_for(0, pieces * tiles, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t start = i / tiles * piece;
      sum_tile(tile_at(offsets_at(nest, i % tiles)).terms(start, std::min(start + piece, length)),
               &partials[i * width]);
    }
  });

  const int64_t grain = ceil_div(GRAIN_SIZE, width * (pieces != 0 ? pieces : length));
  at::parallel_for(0, tiles, grain, [&](int64_t index, int64_t end) {
    std::array<W, kTile> totals;
    for_each_offset(nest, index, end, [&](const auto& at) {
      const Tile<T> tile = tile_at(at);
      if (pieces != 0) {
        sum_tile(Tile<W>{&partials[index++ * width], tile.width, 1, pieces, tiles * width}, totals.data());
      } else {
        sum_tile(tile, totals.data());
      }
      for (int64_t j = 0; divisor != 1 && j < tile.width; ++j) totals[j] /= divisor;
      for (int64_t j = 0; j < tile.width; ++j) out[at[1] + j * across.stride[1]] = T(totals[j]);
    });
  });
}

}  // namespace

bool sum(const Reduction& r, at::ScalarType type, bool mean, const Buffers& buffers) {
  const Axes<1> terms = project(r.reduced, X);
  const Axes<2> kept = project(r.kept, X, OUT);
  if (terms.size() != 1 || (terms[0].stride[0] != 1 && first(kept).stride[0] != 1)) return false;
  if (type != at::kFloat && type != at::kDouble && type != at::kBFloat16) return false;
  AT_DISPATCH_FLOATING_TYPES_AND(at::kBFloat16, type, "sum", [&] {
    sum_as(kept, terms[0], static_cast<opmath_type<scalar_t>>(mean ? r.length() : 1),
           static_cast<const scalar_t*>(buffers.x), static_cast<scalar_t*>(buffers.out));
  });
  return true;
}

}  // namespace torchops::cpu
