#include "strided/gemm/argmax/plan.h"

namespace strided::gemm::argmax {
namespace {

// Unlike `project`, it merges no axes.
template <class... Operands>
Axes<sizeof...(Operands)> keep(const Axes<4>& axes, Operands... operands) {
  Axes<sizeof...(Operands)> result;
  for (const auto& axis : axes) result.push_back({axis.size, {axis.stride[operands]...}});
  return result;
}

}  // namespace

std::optional<Plan> make_plan(Problem p, const Target& target) {
  if (!target.cuda || !target.wgmma || !is_half(p.dtype) || target.routes == Routes::reference) return std::nullopt;
  if (reach(p.m, MASK) != 1) return std::nullopt;
  p.batch = collapse(p.batch, C);
  const Axes<4> n = join({p.along}, collapse(p.others, B));
  const Axes<4> m = collapse(p.m, A);
  const Axes<1> lines = project(m, A);
  const bool is_flat = lines.size() == 1;
  const Product core{p.dtype,
                     keep(p.batch, A, B, C),
                     is_flat ? Axes<3>{{lines[0].size, {lines[0].stride[0], 0, 0}}} : keep(m, A, B, C),
                     keep(n, A, B, C),
                     keep({p.k}, A, B, C),
                     {p.alignment[A], p.alignment[B], kVectorBytes}};
  if (!hopper::is_indexable({core.batch, core.m, core.n, core.k}) || !hopper::is_indexable({m})) return std::nullopt;
  const wgmma::Layout layout(core, kTileBlocks * hopper::kSide, /*whole_runs=*/true);
  if (!wgmma::suits_main_loop(core, layout)) return std::nullopt;
  return Plan{core,
              layout,
              keep(p.batch, MASK),
              keep(n, MASK),
              keep(m, C),
              is_flat ? first(m).size : layout.m_run,
              target.processors};
}

}  // namespace strided::gemm::argmax
