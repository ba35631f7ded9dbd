#include "strided/gemm/cost.h"

namespace strided::gemm {
namespace {

// The bytes fetched for each element of these axes. A gap between elements comes with them, up to a sector, and so
// does part of a sector at each end of a run.
double bytes_per_element(const Axes<1>& axes, int64_t width, const Target& target) {
  const Axis<1> run = first(collapse(axes, 0));
  const int64_t spacing = std::clamp<int64_t>(run.stride[0], 1, 32 / width);
  const double ends = target.profile().device.run_end_bytes / static_cast<double>(run.size);
  return static_cast<double>(spacing) * (static_cast<double>(width) + ends);
}

}  // namespace

double matrices_read(const Axes<3>& batch, int operand, const Target& target) {
  double distinct = 1;
  for (const auto& axis : batch) distinct *= axis.stride[operand] == 0 ? 1 : static_cast<double>(axis.size);
  return distinct + target.profile().device.reread_share * (static_cast<double>(count(batch)) - distinct);
}

double fp64_cost(const Product& p, const Target& target, int thread_tile) {
  if (!target.cuda || !is_double(p.dtype)) return 0;
  const int64_t results = count(p.batch) * round_up(count(p.m), thread_tile) * round_up(count(p.n), thread_tile);
  const double terms = static_cast<double>(results) * static_cast<double>(count(p.k)) * (is_complex(p.dtype) ? 4 : 1);
  const double cycles = terms / target.processors * (1.0 / target.fp64_per_cycle - 1.0 / kReferenceGpu.fp64_per_cycle);
  return cycles / cycles_per_microsecond(target);
}

double stream_cost(double bytes, const Target& target) {
  return target.profile().device.launch_us + bytes / bytes_per_microsecond(target);
}

double bytes_moved(const Product& p, const Axes<3>& together, const Target& target) {
  const Axes<3> matrices[] = {join(p.m, p.k), join(p.k, p.n), join(p.m, p.n)};
  double bytes = 0;
  for (int operand : {A, B, C}) {
    bytes += matrices_read(p.batch, operand, target) * static_cast<double>(count(matrices[operand])) *
             bytes_per_element(project(join(matrices[operand], together), operand), size_of(p.dtype), target);
  }
  return bytes;
}

double footprint(Axes<1> axes, int64_t element_bytes, int bytes) {
  sort_by_stride(axes, 0);
  double pieces = 1;
  for (const auto& axis : axes) {
    const double further = std::min(pieces, static_cast<double>(axis.stride[0] * element_bytes) / bytes);
    pieces += static_cast<double>(axis.size - 1) * further;
  }
  return pieces;
}

int pieces_touched(Lanes offsets, int64_t element_bytes, int bytes) {
  const int shift = log2_of(bytes) - log2_of(element_bytes);
  for (int64_t& offset : offsets) offset >>= shift;
  if (!std::is_sorted(offsets.begin(), offsets.end())) std::sort(offsets.begin(), offsets.end());
  return static_cast<int>(std::unique(offsets.begin(), offsets.end()) - offsets.begin());
}

double kernel_cost(double cycles, double bytes, const Target& target) {
  const double compute = cycles / cycles_per_microsecond(target);
  const double memory = bytes / bytes_per_microsecond(target);
  const auto& costs = target.profile().kernel;
  return costs.start_us + std::max(compute, memory) + costs.unhidden_share * std::min(compute, memory);
}

double partials_cost(const Plan& plan, const Target& target) {
  if (plan.partials == 0) return 0;
  const int64_t elements = (plan.partials + 1) * plan.packed[C]->elements;
  const auto bytes = static_cast<double>(elements * size_of(accumulator(plan.core.dtype)));
  const auto& costs = target.profile().partials;
  return costs.start_us + costs.bytes_factor * bytes / bytes_per_microsecond(target);
}

double finishing_cost(const Plan& plan, const Target& target) {
  const auto bytes = static_cast<double>(plan.core.outputs() * size_of(plan.core.dtype));
  return (plan.core.addend == Addend::result ? stream_cost(2 * bytes, target) : 0) + partials_cost(plan, target);
}

double packing_cost(const Packing& packing, Dtype dtype, const Target& target) {
  const Axes<2>& axes = packing.axes;
  const int64_t width = size_of(dtype);
  const auto line_bytes = static_cast<double>(first(axes).size * width);
  if (!target.cuda) {
    const bool in_order = first(axes).stride[0] <= 1 && first(axes).stride[1] == 1 && line_bytes >= 32;
    const CpuCosts& cpu = target.profile().cpu;
    const double transposing = is_half(dtype) ? cpu.half_transpose_factor : cpu.transpose_factor;
    const double slowdown = in_order ? 1 + cpu.copy_line_bytes / line_bytes : transposing;
    return stream_cost(static_cast<double>((count(axes) + packing.elements) * width) * slowdown, target);
  }
  const int64_t spacing = least_stride(axes, 0);
  // The GPU's copy has three kernels: for whole lines, for tiles that it transposes, and for single elements.
  const bool lines = first(axes).stride[0] == 1 && line_bytes >= 32;
  const auto nearest = std::find_if(axes.begin(), axes.end(), [&](const auto& a) { return a.stride[0] == spacing; });
  const bool tiles = nearest != axes.end() && std::min(count(Axes<2>(axes.begin(), nearest)), nearest->size) >= 24;
  const double bytes = 32 * footprint(project(axes, 0), width, 32) + static_cast<double>(packing.elements * width);
  const auto& costs = target.profile().packing;
  const double moving =
      bytes / bytes_per_microsecond(target) * (costs.bytes_factor + (tiles ? 0 : costs.line_bytes / line_bytes));
  const double indexing = lines ? 0 : costs.element_us * slowness(target) * static_cast<double>(count(axes));
  // Each margin is zeroed by a small kernel of its own.
  return (tiles ? costs.transpose_start_us : costs.start_us) + moving + indexing +
         costs.margin_us * static_cast<double>(packing.margins.size());
}

}  // namespace strided::gemm
