// The wgmma route: half types on Hopper's tensor cores, with tiles that may cross several axes of M and N.
#pragma once

#include "strided/gemm/hopper/blocking.h"
#include "strided/gemm/routes.h"
#include "strided/gemm/routes/wgmma/tensor_map.h"

namespace strided::gemm::wgmma {

// `blocks` blocks take tiles of 128 rows by `tile_n` columns in turn.
struct Plan : gemm::Plan {
  int tile_n = hopper::kSide, blocks = 1;
  int64_t k_tiles_per_split = 0;

  void remark(Summary& summary, const Names& names) const override;
};

// How a core is cut into tiles of `tile` columns, and moved.
struct Layout {
  // An epilogue that reduces along N's first axis stores no tile. It asks that each job, which one block takes, be
  // `reduced_tiles` tiles that lie side by side within one run. Otherwise a job is one tile.
  Layout(const Product& core, int tile, std::optional<int64_t> reduced_tiles = std::nullopt);

  std::array<hopper::Side, 3> sides;
  int64_t m_run, n_run, k_run;
  int64_t down, across, k_tiles, tiles_per_job;
  hopper::Memory memory;
  // Whether every tile finds the same blocks of A, or of B, in the same stages, so that they need loading only once.
  // Blocks that all read the same few lines would queue at one slice of the L2 cache, which can double the time.
  std::array<bool, 2> kept{};
};

// The axes by which TMA would load the factor A or B, if it is aligned and its strides allow a map.
std::optional<TensorMapAxes> tensor_map_of(const Product& core, int operand, hopper::Side side);

// Two stages are being multiplied while a third is settled.
constexpr int kLeastStages = 3;

// Whether the main loop can load and index a core that is laid out so.
bool suits_main_loop(const Product& core, const Layout& layout);

// The same places, and eight lines of ones after them.
hopper::Memory with_ones(hopper::Memory memory);

// Whether the kernel can also sum each of the caller's B's columns along K, for a batch of this many matrices with this
// many columns. That is the gradient of a bias, where B is the incoming gradient.
bool can_sum_columns(const Plan& plan, int64_t items, int64_t columns, const Target& target);

// `sums` has a row for each item, within one such array for each split of the sum.
void run_with_column_sums(const Plan& plan, const Operands& operands, float* sums, Stream stream);

void run(const Plan& plan, const Operands& operands, Stream stream);

}  // namespace strided::gemm::wgmma
