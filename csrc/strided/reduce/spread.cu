// The backward routes. Each writes all of dx once, in vectors, and reads x only where the record falls short.
#include "strided/device/span.cuh"
#include "strided/reduce/columns.cuh"
#include "strided/reduce/selector.cuh"

namespace strided::reduce {
namespace {

template <class T>
struct Params {
  Selector<T> selector;
  T* dx;
  Indexer<5> outer;    // rows: all but the line; otherwise the kept axes, in units of a thread's width
  Indexer<2> reduced;  // columns: X and DENSE
  int64_t inner[5];    // the innermost axis's strides
  int64_t line, teams, length;
  Plan plan;
  Divisor64 divisor;  // rows: stretches per line; columns: teams
  int lane_bits;
  bool x_has_vectors;
};

template <class T, int V, class Share>
STRIDED_INLINE void store_selected(T* to, Share share_if_selected) {
  T values[V];
#pragma unroll
  for (int v = 0; v < V; ++v) values[v] = share_if_selected(v);
  store_vectors(to, values);
}

template <class T>
__global__ void __launch_bounds__(kThreads) spread_rows_kernel(const __grid_constant__ Params<T> p) {
  begin_early_kernel();
  constexpr int V = kPerVector<T>, kVectors = 4;
  const Selector<T>& s = p.selector;
  int64_t line = global_thread() >> p.lane_bits;
  const int64_t stretch = p.divisor.split(line);
  if (line >= p.teams) return;
  const Offsets<5> base = p.outer(line);
  const auto entry = s.entry(base[OUT], base[GRAD]);

  // The thread's vectors are aligned in dx, so the first and last of a line may be partial.
  const int step = p.plan.lanes * V;
  const int64_t origin = (stretch * p.plan.stretch + (threadIdx.x & (p.plan.lanes - 1))) * V - (base[DENSE] & (V - 1));
  const auto start_of = [&](int u) { return max(origin + u * step, int64_t{0}); };
  const auto valid_of = [&](int u) { return static_cast<int>(min(origin + u * step + V, p.line) - start_of(u)); };
  const bool interior = origin >= 0 && origin + (kVectors - 1) * step + V <= p.line;
  if (interior && s.excludes(entry, base[POSITION] + origin, kVectors * step)) {
#pragma unroll
    for (int u = 0; u < kVectors; ++u) *reinterpret_cast<Vector<T, V>*>(p.dx + base[DENSE] + origin + u * step) = {};
    return;
  }
  unsigned hits[kVectors] = {};
  if (s.needs_x(entry, base[POSITION] + origin, kVectors * step)) {
    T values[kVectors][V] = {};
    const T result = s.out[base[OUT]];
#pragma unroll
    for (int u = 0; u < kVectors; ++u) {
      const T* from = s.x + base[X] + start_of(u) * p.inner[X];
      if (valid_of(u) == V && p.inner[X] == 1 && reinterpret_cast<uintptr_t>(from) % kVectorBytes == 0) {
        load_vectors(values[u], from);
      } else {
#pragma unroll
        for (int v = 0; v < V; ++v) values[u][v] = v < valid_of(u) ? from[v * p.inner[X]] : T{};
      }
    }
#pragma unroll
    for (int i = 0; i < kVectors * V; ++i) hits[i / V] |= s.ties_with(values[i / V][i % V], result) ? 1U << i % V : 0;
  } else {
#pragma unroll
    for (int u = 0; u < kVectors; ++u) {
      if (valid_of(u) > 0)
        hits[u] = s.hits(entry, base[POSITION] + start_of(u), base[DENSE] + start_of(u), valid_of(u));
    }
  }
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    T* to = p.dx + base[DENSE] + start_of(u);
    const auto share = [&](int v) { return hits[u] >> v & 1 ? entry.share : T{}; };
    if (valid_of(u) == V) {
      store_selected<T, V>(to, share);
    } else {
      for (int v = 0; v < valid_of(u); ++v) to[v] = share(v);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) spread_short_rows_kernel(const __grid_constant__ Params<T> p) {
  begin_early_kernel();
  constexpr int V = kPerVector<T>;
  const Selector<T>& s = p.selector;
  const int64_t first_row = blockIdx.x * p.plan.rows, first = first_row * p.length;
  const int rows = min(p.plan.rows, p.teams - first_row), length = p.length, elements = rows * length;
  const int pitch = p.reduced.stride[0][DENSE];
  T* span = shared_memory<T>();

  typename Selector<T>::Entry fetched[kShortRowsPerThread];
  Offsets<2> places[kShortRowsPerThread];
  int starts[kShortRowsPerThread], own_rows = 0;
#pragma unroll
  for (int u = 0; u < kShortRowsPerThread; ++u) {
    if (u > 0 && u * blockDim.x >= rows) break;
    const Offsets<5> base = p.outer(first_row + min(int(threadIdx.x + u * blockDim.x), rows - 1));
    places[u] = {base[OUT], base[GRAD]};
    starts[u] = base[DENSE] - first;
    own_rows = u + 1;
  }
  const auto place_of = [&](int u) { return places[u]; };
  s.fetch(fetched, place_of, own_rows);
  // Only rows longer than a mask can need x, and a thread has one of those at most.
  const bool compares = s.needs_x(fetched[0], 0, length);
  const bool staged = __syncthreads_or(compares);
  if (staged) {
    span = stage_span(span, s.x + first, elements);
  } else if (!s.by_bits()) {
    for (int i = threadIdx.x * V; i < elements; i += blockDim.x * V) *reinterpret_cast<Vector<T, V>*>(span + i) = {};
    __syncthreads();
  }

#pragma unroll
  for (int u = 0; u < kShortRowsPerThread; ++u) {
    const int row = threadIdx.x + u * blockDim.x;
    if (row >= rows) break;
    const auto entry = s.decode(fetched[u]);
    T* line = span + starts[u];
    if (u == 0 && compares) {
      const T result = s.out[p.outer(first_row + row)[OUT]];
#pragma unroll 8
      for (int i = 0; i < length * pitch; i += pitch) line[i] = s.ties_with(line[i], result) ? entry.share : T{};
      continue;
    }
    // nansum's NaNs are taken out on the way to dx.
    const T background = s.by_bits() ? entry.share : T{};
    for (int i = 0; i < (staged || s.by_bits() ? length : 0); ++i) line[i * pitch] = background;
    for (int position = 0; position < (s.by_bits() ? 0 : length); position += 32) {
      unsigned hits = s.ties(entry, position, min(32, length - position));
      for (; hits != 0; hits &= hits - 1) line[(position + __ffs(hits) - 1) * pitch] = entry.share;
    }
  }
  __syncthreads();

  const int whole = span == shared_memory<T>() ? elements / V * V : 0;
  if (s.by_bits()) {
#pragma unroll 4
    for (int i = threadIdx.x * V; i < whole; i += blockDim.x * V) {
      const unsigned numbers = s.numbers(first + i, V);
      const auto shares = *reinterpret_cast<const Vector<T, V>*>(span + i);
      store_selected<T, V>(p.dx + first + i, [&](int v) { return numbers >> v & 1 ? shares.at[v] : T{}; });
    }
  } else {
    for (int i = threadIdx.x * V; i < whole; i += blockDim.x * V)
      *reinterpret_cast<Vector<T, V>*>(p.dx + first + i) = *reinterpret_cast<const Vector<T, V>*>(span + i);
  }
  for (int i = whole + threadIdx.x; i < elements; i += blockDim.x)
    p.dx[first + i] = s.by_bits() && s.numbers(first + i, 1) == 0 ? T{} : span[i];
}

// Blocks are small because a warp that has to read x holds up the rest of its block.
constexpr int kColumnThreads = 64;

template <class T, int V>
__global__ void __launch_bounds__(kColumnThreads, 8) spread_columns_kernel(const __grid_constant__ Params<T> p) {
  begin_early_kernel();
  const Selector<T>& s = p.selector;
  const int lanes = p.plan.lanes, lane = threadIdx.x & (lanes - 1);
  int64_t position = global_thread() >> p.lane_bits;
  const Offsets<5> base = p.outer(p.divisor.split(position));
  position *= p.plan.stretch;
  if (position >= p.length) return;
  const int n = min(p.plan.stretch, p.length - position);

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

template <class T>
struct ElementParams {
  Selector<T> selector;
  T* dx;
  Nest<4> nest;  // X, OUT, GRAD, POSITION
  int rank;
  int64_t elements;
};

template <class T>
__global__ void spread_reference_kernel(const __grid_constant__ ElementParams<T> p) {
  begin_early_kernel();
  const Selector<T>& s = p.selector;
  const int64_t dense = global_thread();
  if (dense >= p.elements) return;
  const auto [x, out, grad, position] = p.nest(0, p.rank, dense).at;
  const auto entry = s.entry(out, grad);
  const bool hit = s.needs_x(entry, position, 1) ? s.ties_with(s.x[x], s.out[out]) : s.hits(entry, position, dense, 1);
  p.dx[dense] = hit ? entry.share : T{};
}

template <class T>
void spread_as(const Reduction& r, const Plan& plan, Selection selection, const Buffers& buffers, cudaStream_t stream) {
  const Selector<T> selector(r, selection, buffers);
  T* dx = static_cast<T*>(buffers.dx);
  if (plan.route == Route::reference) {
    const Axes<4> axes = project(r.axes, X, OUT, GRAD, POSITION);
    return launch_flat<Start::early>(spread_reference_kernel<T>, count(axes), stream,
                                     {selector, dx, Nest<4>(axes), static_cast<int>(axes.size()), count(axes)});
  }
  const Axis<5> inner = first(r.axes);
  const Axes<5> outer = plan.route == Route::rows ? rest(r.axes) : in_vectors(r.kept, plan.width);
  const int64_t stretches = plan.route == Route::short_rows ? 1 : ceil_div(plan.groups, plan.stretch);
  Params<T> p{selector,
              dx,
              Indexer<5>(outer),
              Indexer<2>(project(r.reduced, X, DENSE)),
              {},
              inner.size,
              count(outer),
              r.length(),
              plan,
              Divisor64(plan.route == Route::rows ? stretches : count(outer)),
              log2_of(plan.lanes),
              r.x_has_vectors(plan.width)};
  std::copy(inner.stride.begin(), inner.stride.end(), p.inner);
  if (plan.route == Route::short_rows) {
    return launch<Start::early>(spread_short_rows_kernel<T>, ceil_div(p.teams, plan.rows), plan.lanes,
                                plan.rows * p.length * sizeof(T) + kVectorBytes, stream, p);
  }
  if (plan.route == Route::rows)
    return launch_flat<Start::early>(spread_rows_kernel<T>, p.teams * stretches * plan.lanes, stream, p);
  const auto kernel = for_width<T>(plan, [](auto width) { return spread_columns_kernel<T, decltype(width)::value>; });
  launch<Start::early>(kernel, ceil_div(p.teams * stretches * plan.lanes, kColumnThreads), kColumnThreads, 0, stream,
                       p);
}

}  // namespace

void spread(const Reduction& r, const Plan& plan, Selection selection, const Buffers& buffers, cudaStream_t stream) {
  if (plan.order == Order::across_runs) return spread_across(r, selection, buffers, stream);
  const auto run = [&](auto zero) { spread_as<decltype(zero)>(r, plan, selection, buffers, stream); };
  selection == Selection::not_nan ? dispatch_floating(r.dtype, run) : dispatch_ordered(r.dtype, run);
}

}  // namespace strided::reduce
