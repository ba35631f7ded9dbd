// The constants of the estimates. Each architecture that has been measured has its values in a file of this folder, and
// a planner reads them through Target::profile().
//
// A name ends in its unit. Cycles are one multiprocessor's, a factor multiplies a time or a count of bytes, and a share
// is a fraction of one. A head start is how much sooner a kernel starts than KernelCosts says.
#pragma once

#include "strided/core/target.h"

namespace strided {

// Any kernel of ours.
struct KernelCosts {
  double start_us;
  double unhidden_share;  // of the shorter of its arithmetic and its memory traffic
};

// Adding the partial sums of split-K.
struct PartialsCosts {
  double start_us;
  double bytes_factor;
};

// Copying an operand into another layout.
struct PackingCosts {
  double start_us;
  double transpose_start_us;  // for the kernel that transposes tiles
  double bytes_factor;
  double line_bytes;  // the extra traffic of each line
  double element_us;  // to index an element, where lines cannot be copied whole
  double margin_us;   // to zero one margin
};

// One family of cuBLAS's kernels. They take square tiles of the result.
struct BlasKernelCosts {
  double start_us;
  double tile_ns;     // of the whole GPU
  double term_ns;     // of the whole GPU, for one term of a tile
  double latency_ns;  // that a block waits for a term
  double bytes_factor;
  double tiles_to_fill;  // a multiprocessor
};

// cuBLAS has other kernels for one matrix than for a batch. Lines of `pairs` are aligned to 4 bytes only, and `odd`
// ones to less than their fastest kernels need.
struct BlasCosts {
  BlasKernelCosts half_one;
  BlasKernelCosts half_batch;
  BlasKernelCosts half_small;
  BlasKernelCosts half_pairs_one;
  BlasKernelCosts half_pairs_batch;
  BlasKernelCosts half_odd_batch;
  BlasKernelCosts half_odd_one;
  BlasKernelCosts tf32_c64_one;
  BlasKernelCosts tf32_c64_batch;
  BlasKernelCosts tf32_one;
  BlasKernelCosts tf32_batch;
  BlasKernelCosts tf32_odd_one;
  BlasKernelCosts tf32_odd_batch;
  BlasKernelCosts conjugate_vector;
  BlasKernelCosts vector_one;
  BlasKernelCosts vector_batch;
  BlasKernelCosts c128_conjugate_vectors;
  BlasKernelCosts f64_one;
  BlasKernelCosts f64_batch;
  BlasKernelCosts c64_one;
  BlasKernelCosts c64_batch;
  BlasKernelCosts c128_one;
  BlasKernelCosts c128_batch;
  BlasKernelCosts f32_few_rows;
  BlasKernelCosts f32_narrow_one;
  BlasKernelCosts f32_narrow_batch;
  BlasKernelCosts f32_one;
  BlasKernelCosts f32_batch;
  double half_long_sum_factor;
  double half_pointer_arrays_factor;
  double half_odd_small_factor;
  double half_odd_short_sum_factor;
  double odd_half_risk_factor;  // this and the next two sometimes get a far slower kernel
  double odd_f64_risk_factor;
  double small_c128_risk_factor;
  double large_f64_factor;
  double medium_f64_factor;
  double unhidden_share;
  double pointer_arrays_us;  // to fill them
  double short_sum_factor;
};

struct CompactCosts {
  double nested_term_cycles;  // the least for a warp's term, where K has several axes
  double flat_term_cycles;    // and where it has one
  double warp_cycles;
  double merge_cycles;  // for each halving of the lanes that share a sum
  double written_line_cycles;
  double round_cycles;      // for each further round of loads
  double wide_type_factor;  // for types wider than a half
  double head_start_us;
};

struct ShallowCosts {
  double load_cycles;
  double load_word_cycles;
  double load_line_cycles;
  double store_line_cycles;
  double store_sector_cycles;
  double block_line_cycles;    // for each cache line that a block reads
  double whole_sector_factor;  // for a sector that one block writes whole
  double partial_sector_factor;
  double cache_miss_factor;  // where the L1 cache cannot keep a block's lines
  double head_start_us;
  double term_us;
};

struct GemvCosts {
  double warp_cycles;
  double load_cycles;
  double load_line_cycles;
  double half_vector_cycles;  // to multiply one vector of a half type
  double wide_vector_cycles;
  double merge_cycles;  // for each halving of the lanes that share a sum
  double store_sector_cycles;
  double block_line_cycles;  // for each cache line that a block reads
  double round_cycles;       // that a thread waits for the terms that it has in flight
  double bytes_factor;
  double head_start_us;
};

// The tiny kernel in one element type. Half and complex types have longer code.
struct TinyTypeCosts {
  double start_us;             // beyond that of any kernel
  double element_term_cycles;  // a warp's, where a thread has one result
  double tile_term_cycles;     // and where it has a tile of them
};

struct TinyCosts {
  TinyTypeCosts half;
  TinyTypeCosts f32;
  TinyTypeCosts f64;
  TinyTypeCosts c64;
  TinyTypeCosts c128;
  double stage_contiguous_cycles;  // to stage one element, as are the next four
  double stage_scattered_cycles;   // where each has a cache line to itself
  double store_scattered_cycles;   // the same for a result, whose parts of sectors no L1 cache gathers
  double stage_half_cycles;
  double stage_wide_cycles;
  double extra_terms;  // that a result's overhead is worth
  double bank_conflict_cycles;
  double block_cycles;
  double latency_factor;
  double f64_factor;
  double bytes_factor;
};

struct MmaCosts {
  double element_copy_cycles;  // to move a tile by single elements
  double vector_copy_cycles;   // to move it by vectors, times their width
  double large_k_tile_cycles;
  double small_k_tile_cycles;
  double l2_bytes_per_cycle;
  double partial_epilogue_cycles;
  double epilogue_cycles;
  double resident_blocks;  // that a multiprocessor needs to hide their waits
  double bytes_factor;
  double head_start_us;
};

// Loads and stores are of one 64 x 64 block, by each hopper::Access.
struct WgmmaCosts {
  double load_by8_cycles;
  double load_by4_cycles;
  double load_by2_cycles;
  double load_skewed_cycles;
  double store_partial_cycles;
  double addend_cycles;
  double store_spans_cycles;
  double store_by8_cycles;
  double store_ragged_cycles;
  double across_lines_share;  // added for each block of a tile that runs across the result's lines
  double short_lines_share;   // and for each block of one whose lines are short
  double single_write_us;     // for each element of the distance between results
  double k_tile_64_cycles;    // by the width of a tile
  double k_tile_128_cycles;
  double k_tile_192_cycles;
  double k_tile_256_cycles;
  double tile_cycles;
  double start_cycles;
  double head_start_us;
  double few_stages_factor;
};

// The warp kernel in one element type.
struct WarpTypeCosts {
  double start_cycles;  // for each warp
  double load_cycles;
  double line_cycles;
  double store_cycles;
  double k_tile_latency_cycles;
  double bytes_factor;
  double shared_bytes_factor;  // for sectors that several tiles fetch
  double partial_ns;           // for each partial sum
};

struct WarpCosts {
  WarpTypeCosts half;
  WarpTypeCosts f64;
  double store_latency_cycles;
  double head_start_us;
  double unsplit_factor;  // for small half matrices whose sum is not split
  double shared_sectors_factor;
};

// An `area` constant is for each element of a tile.
struct DmmaCosts {
  double head_start_us;
  double k_tile_cycles;
  double tf32_area_cycles;
  double fp64_area_cycles;
  double request_cycles;
  double line_cycles;
  double epilogue_area_cycles;
  double written_line_cycles;
  double stage_latency_cycles;
  double fp64_area_latency_cycles;
  double deep_area_latency_cycles;  // with more than two stages
  double addend_latency_cycles;
  double tf32_terms_per_cycle;
  double fp64_terms_per_cycle;
  double ragged_run_bytes;  // for a run of results that starts or ends within a sector
  double fetched_bytes_factor;
  double partial_bytes_factor;
  double split_us;
  double bytes_factor;
};

struct TinyGradientCosts {
  double stage_contiguous_cycles;  // for one element
  double stage_strided_cycles;
  double product_cycles;
  double block_cycles;
  double element_cycles;      // for each element of the operand that stays
  double latency_blocks;      // whose time is not hidden
  double interleaved_factor;  // for short matrices that alternate with those of other blocks
  double streaming_factor;
  double usual_factor;
  double head_start_us;
};

struct WgmmaGradientCosts {
  double load_by8_cycles;
  double load_skewed_cycles;
  double load_narrow_cycles;
  double store_by8_cycles;
  double store_ragged_cycles;
  double split_cycles;
  double block_cycles;  // for each block of the operand that stays
  double start_us;
};

// The kernels that give both gradients in one pass.
struct GradientCosts {
  double split_us;
  TinyGradientCosts tiny;
  WgmmaGradientCosts wgmma;
};

// What the reference GPU of gemm/cost.h sustains.
struct DeviceCosts {
  double launch_us;  // of a kernel that only streams memory
  double bytes_per_us;
  double cycles_per_us;
  double reread_share;   // of a matrix's bytes, when a batch reads it again from the cache
  double run_end_bytes;  // fetched in vain at the ends of a contiguous run
  double usable_l2_bytes_per_megabyte;
  double hidden_bank_conflicts;  // the rounds of a load that its other instructions hide
};

struct CpuCosts {
  double bytes_per_us;
  double flop_bytes_per_us;  // a thread's operations in BLAS, times their width in bytes
  double blas_call_us;
  double blas_bytes_factor;
  double copy_line_bytes;  // the extra traffic of each line that is copied in order
  double half_transpose_factor;
  double transpose_factor;
};

// A challenger's estimate is raised by this share of what it has above a threshold.
struct RampMargin {
  double share;
  double above_us;
};

// By how much a challenger has to win, because the estimates err.
struct Margins {
  double direct_call_factor;  // it must come under this much of a call that torch would make too
  double unprofiled_factor;   // and this much again on an architecture with no profile
  RampMargin compact;
  RampMargin compact_half;       // against the tensor cores
  RampMargin compact_long_half;  // where they would have to split the sum
  double dmma_us;
  double dmma_factor;
  double dmma_short_sum_factor;
};

// What stock PyTorch and Inductor would take, and where a call is not worth weighing.
struct TorchCosts {
  double eager_copy_slowdown;    // a strided copy's or sum's time over that of its bytes
  double launch_bound_us;        // a call that stock finishes within this is bound by its launch
  double plain_bound_us;         // and cuBLAS is seldom far behind on a plain product within this
  double vector_share;           // of its estimate, that cuBLAS takes for a matrix times a vector
  double inductor_terms_per_us;  // in a product that Inductor fuses into a reduction
};

// It holds nothing but doubles, so that benchmarks/calibrate.py can treat it as a vector.
struct Profile {
  KernelCosts kernel;
  PartialsCosts partials;
  PackingCosts packing;
  BlasCosts blas;
  CompactCosts compact;
  ShallowCosts shallow;
  GemvCosts gemv;
  TinyCosts tiny;
  MmaCosts mma;
  WgmmaCosts wgmma;
  WarpCosts warp;
  DmmaCosts dmma;
  GradientCosts gradients;

  // benchmarks/calibrate.py fits the groups above, and leaves these as they are.
  DeviceCosts device;
  CpuCosts cpu;
  Margins margins;
  TorchCosts torch;
};

// An architecture's file defines one of these, which makes its profile known when the library loads.
struct ProfileRegistration {
  ProfileRegistration(Architecture architecture, const Profile& profile) noexcept;
};

// The name of an architecture's enumerator, and of its file.
const char* name_of(Architecture architecture);

}  // namespace strided
