// Chooses how to compute a Product. Planning is a pure function and needs no GPU.
#pragma once

#include <cmath>
#include <optional>

#include "strided/gemm/hopper/blocking.h"
#include "strided/gemm/product.h"
#include "strided/runs.h"

namespace strided::gemm {

enum class Route : uint8_t {
  blas,       // cuBLAS, or ATen's BLAS on the CPU
  tiny,       // many small matrices, or many rows times a small matrix, staged in shared memory
  dots,       // a small result and a long sum, accumulated in registers
  mma,        // half types on the tensor cores, at any alignment and with a sum over several axes
  wgmma,      // the same for larger matrices, with Hopper's instructions; tiles also cross M and N axes
  warp,       // half types and fp64 on the tensor cores, with a warp to each small tile
  dmma,       // the other types on the fp64 or TF32 tensor cores, on any strides, with several axes in each group
  fma,        // any type on any strides, with several axes in each group, gathered an element at a time
  shallow,    // many results of a few terms each, unstaged, on any strides
  compact,    // a product so small that it costs only its launch
  reference,  // one thread per element of the result
};

inline const char* name_of(Route route) {
  constexpr const char* kNames[] = {"blas", "tiny", "dots",    "mma",     "wgmma",    "warp",
                                    "dmma", "fma",  "shallow", "compact", "reference"};
  return kNames[static_cast<int>(route)];
}

// A sum is split into no more parts than fit in this much scratch, so that they stay in the cache and a shared
// operand's gradient is never expanded. The dots route is bounded by its threads instead.
constexpr int64_t kPartialBytes = int64_t{16} << 20;

// An operand moved between its own layout (stride 0 of each axis) and scratch (stride 1).
struct Packing {
  // Rows or columns of scratch that the product reads but the operand does not have. They are zeroed.
  struct Margin {
    Axes<1> axes;
    int64_t offset;
    bool operator==(const Margin& other) const { return axes == other.axes && offset == other.offset; }
  };

  Axes<2> axes;
  int64_t elements = 0;  // of scratch, padding included
  std::vector<Margin> margins;

  bool operator==(const Packing& other) const { return axes == other.axes && margins == other.margins; }
};

struct Plan {
  Route route = Route::reference;

  // By the caller's operand. A and B are packed before the product, and C is unpacked after it.
  std::array<std::optional<Packing>, 3> packed;

  // If not 0, C's scratch is this many partial sums in the accumulator type, which unpacking adds in order.
  int64_t partials = 0;

  // What the route computes, over the scratch of packed operands.
  Product core;
  bool transposed = false;  // the core's A is the caller's B

  // blas: the core is repeated along `calls`, and each of those along `steps`, adding to the same result.
  Axes<3> calls, steps;

  // tiny: a block takes `items` matrices, or `rows` rows of one; a thread takes a square of side `tile`.
  // dots: `lanes` threads share `terms` terms of such a square.
  // mma: a block takes a square of side `tile`, over `terms` slices of the sum.
  // wgmma: `items` blocks take tiles of 128 rows by `tile` columns in turn, each over `terms` slices.
  // warp: a warp takes a tile of `rows` by `tile`, over `terms` slices.
  // dmma: a block does, and `items` is that tile's place in the route's list.
  // fma: `items` blocks of `lanes` threads take boxes of up to `rows` by `tile` in turn, each over `terms` steps.
  // shallow: threads lie along `order`, and each takes up to `rows` results along its axis `items`.
  // compact: `lanes` threads share a sum, with those of `items` outputs interleaved; outputs are taken in `order`.
  int items = 1, rows = 1, tile = 1, lanes = 1;
  int64_t terms = 0;
  Axes<3> order;

  bool tf32 = false;  // dmma: single precision is rounded to TF32

  double microseconds = 0;  // the estimate that it was chosen by
  bool direct = false;      // blas: one call, with no copy
  bool aligned = false;     // blas: on lines that start and end on 16 bytes
};

// The compact route's threads in a block, terms that one of them reads at once, and most axes.
constexpr int kCompactThreads = 256, kCompactInFlight = 8, kCompactResultRank = 4, kCompactSumRank = 3;

// The most axes in a result of the shallow route, and the most results of this size that a thread takes.
constexpr int kShallowRank = 4;
constexpr int shallow_run(int64_t bytes) { return bytes == 2 ? 16 : bytes == 16 ? 4 : 8; }

// Its kernels are compiled for that many and for half of them.
constexpr int shallow_kernel_run(int results, int64_t bytes) {
  return results > shallow_run(bytes) / 2 ? shallow_run(bytes) : shallow_run(bytes) / 2;
}

inline Runs<3> shallow_runs(const Plan& plan) {
  return {plan.order, static_cast<size_t>(plan.items), plan.rows, Spacing::interleaved};
}

// The side of the larger square that a thread of the tiny route can take, for elements of this size.
constexpr int tiny_square(int64_t bytes) { return bytes == 16 ? 2 : 4; }

// Terms in a slice of the mma route's sum, and the slices that a block has in shared memory at once.
constexpr int kMmaDepth = 64;
constexpr int mma_stages(int tile) { return tile == 64 ? 2 : 3; }

// How the mma route reads and writes a core.
struct MmaLayout {
  explicit MmaLayout(const Product& core);

  std::array<bool, 2> along_k{};  // whether A and B are nearer to contiguous along the sum
  std::array<int, 3> width{};     // elements per access
  std::array<bool, 3> reread{};   // a small matrix that many blocks read
};

// How the wgmma route cuts a core into tiles of `tile` columns, and moves them.
struct TileLayout {
  TileLayout(const Product& core, int tile);

  std::array<hopper::Side, 3> sides;
  int64_t m_run, n_run, k_run;
  int64_t down, across, slices;
  hopper::Memory memory;
  // Whether every tile finds the same blocks of A, or of B, in the same stages, so that they need loading only once.
  std::array<bool, 2> kept{};
};

// Scratch for the pointer arrays of a BLAS batch that has several axes.
inline int64_t pointer_bytes(const Plan& plan) {
  const bool arrays = plan.route == Route::blas && plan.core.batch.size() > 1;
  return arrays ? 3 * count(plan.core.batch) * static_cast<int64_t>(sizeof(void*)) : 0;
}

// The two gradients of a matmul read the same incoming gradient, so one packed copy can serve both.
struct Sharing {
  int operand = -1;             // which operand another product reads too
  std::optional<Packing> done;  // its copy, if that product ran first and made one
  bool first = true;
};

// The product must have at least one result and one term.
Plan plan(Product product, const Target& target, const Sharing& sharing = {});

Summary summarize(const Plan& plan, const std::array<const char*, 3>& names, const Sharing& sharing = {});

// Each route's planner. They take collapsed axes and return nothing if the route does not apply.
std::optional<Plan> plan_blas(const Product& product, const Target& target, const Sharing& sharing);
std::optional<Plan> plan_mma(const Product& product, const Target& target);
std::optional<Plan> plan_wgmma(const Product& product, const Target& target);
std::optional<Plan> plan_warp(const Product& product, const Target& target);
std::optional<Plan> plan_dmma(const Product& product, const Target& target, double to_beat = HUGE_VAL);
std::optional<Plan> plan_fma(const Product& product, const Target& target, double to_beat = HUGE_VAL);
std::optional<Plan> plan_shallow(const Product& product, const Target& target);
std::optional<Plan> plan_compact(const Product& product, const Target& target);
std::optional<Plan> plan_tiny(Product product, const Target& target);
std::optional<Plan> plan_dots(Product product, const Target& target);

// Sends the plan's result through `parts` partial sums, each dense. Returns the elements in one.
int64_t use_partials(Plan& plan, int64_t parts);

}  // namespace strided::gemm
