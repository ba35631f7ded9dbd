#include "strided/reduce/backward.cuh"
#include "strided/reduce/routes/columns/thread_map.cuh"

namespace strided::reduce::columns {
namespace {

// Blocks are small because a warp that has to read x holds up the rest of its block.
constexpr int kColumnThreads = 64;

template <class T, int V>
__global__ void __launch_bounds__(kColumnThreads, 8) backward_kernel(const __grid_constant__ BackwardParams<T> p) {
  begin_early_kernel();
  const Selector<T>& s = p.selector;
  const int lanes = p.plan.lanes, lane = threadIdx.x & (lanes - 1);
  int64_t position = global_thread() >> p.lane_bits;
  const Offsets<5> base = p.outer(p.divisor.divmod(position));
  position *= p.plan.groups_per_split;
  if (position >= p.length) return;
  const int n = min(p.plan.groups_per_split, p.length - position);

  T shares[V];
  typename Selector<T>::Entry entries[V];
  s.fetch(entries, [&](int v) { return Offsets<2>{base[OUT] + v * p.inner[OUT], base[GRAD] + v * p.inner[GRAD]}; });
  bool compares = false;
  unsigned everywhere = 0;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    entries[v] = s.decode(entries[v]);
    shares[v] = entries[v].share;
    compares |= s.needs_x(entries[v], position, n);
    everywhere |= entries[v].everywhere ? 1U << v : 0;
  }

  // Writes the rows a few at a time, so that what `read` needs for them is in flight together.
  const auto write_rows = [&](auto read, auto is_hit) {
    constexpr int kInFlight = 8;
    const auto run = [&](auto offsets_of) {
#pragma unroll 1
      for (int i = lane; i < n; i += kInFlight * lanes) {
        decltype(read(Offsets<2>{})) rows[kInFlight];
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) rows[u] = read(offsets_of(position + min(i + u * lanes, n - 1)));
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          const int row = i + u * lanes;
          if (row >= n) break;
          store_selected<T, V>(p.dx + base[DENSE] + offsets_of(position + row)[DENSE],
                               [&](int v) { return is_hit(rows[u], row, v) ? shares[v] : T{}; });
        }
      }
    };
    if (p.reduced.last != 0) return run([&](int64_t row) { return p.reduced(row); });
    run([&](int64_t row) { return Offsets<2>{row * p.reduced.stride[0][X], row * p.reduced.stride[0][DENSE]}; });
  };

  if (s.by_bits()) {
    // A thread's columns are aligned in dx, so their bits are in one byte.
    const auto nans = [&](const Offsets<2>& at) {
      const int64_t dense = base[DENSE] + at[DENSE];
      return static_cast<const uint8_t*>(s.record)[dense >> 3] >> (dense & 7);
    };
    write_rows(nans, [](int bits, int, int v) { return (bits & 1 << v) == 0; });
  } else if (compares) {
    // Once x is read for one column, comparing is the cheapest way to decide them all.
    T results[V];
#pragma unroll
    for (int v = 0; v < V; ++v) results[v] = s.out[base[OUT] + v * p.inner[OUT]];
    const auto values = [&](const Offsets<2>& at) {
      const T* from = s.x + base[X] + at[X];
      if (p.x_has_vectors) return *reinterpret_cast<const Vector<T, V>*>(from);
      Vector<T, V> row;
#pragma unroll
      for (int v = 0; v < V; ++v) row.at[v] = from[v * p.inner[X]];
      return row;
    };
    write_rows(values, [&](const Vector<T, V>& row, int, int v) {
      return s.ties_with(row.at[v], results[v]) | ((everywhere >> v & 1) != 0);
    });
  } else {
    unsigned hits[V];
#pragma unroll
    for (int v = 0; v < V; ++v) hits[v] = s.ties(entries[v], position, n);
    write_rows([](const Offsets<2>&) { return 0; }, [&](int, int row, int v) { return (hits[v] & 1U << row) != 0; });
  }
}

}  // namespace

void run_backward(const Plan& plan, const Arguments& arguments, Stream stream) {
  const Reduction& r = arguments.reduction;
  const Axes<5> outer = in_vectors(r.kept, plan.width);
  const int64_t threads = count(outer) * ceil_div(plan.groups, plan.groups_per_split) * plan.lanes;
  dispatch_backward(arguments, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = for_width<T>(plan, [](auto width) { return backward_kernel<T, decltype(width)::value>; });
    launch<Start::early>(kernel, ceil_div(threads, kColumnThreads), kColumnThreads, 0, stream,
                         backward_params<T>(plan, arguments, outer, count(outer)));
  });
}

}  // namespace strided::reduce::columns
