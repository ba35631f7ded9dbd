#include "ops/einsum/saving.h"

#include "ops/support/memo.h"
#include "ops/support/snapshot.h"

namespace torchops {
namespace {

// A smaller product waits for the host, to which a saved copy costs as much as a second packing would.
constexpr int64_t kLeastBytes = int64_t{8} << 20;

// A copy holds its memory from the forward to the backward, so it has to save this share of the time.
constexpr double kLeastSaving = 0.02;

double microseconds_with(const Factors& f, std::array<bool, 2> packs, std::array<bool, 2> needed,
                         const strided::Target& target) {
  const auto issue_both_passes = [&] {
    const Tensor x = packs[0] ? snapshot(meta_twin(f.x), packed_order(f, true)) : meta_twin(f.x);
    const Tensor y = packs[1] ? snapshot(meta_twin(f.y), packed_order(f, false)) : meta_twin(f.y);
    const Geometry result = f.result();
    const Tensor out = contraction(x, y, result.sizes, result.strides);
    contraction_gradients(only_if(needed[0], x), only_if(needed[1], y), out, geometry_of(f.x), geometry_of(f.y),
                          /*exact=*/false);
  };
  return price(target, issue_both_passes).device;
}

}  // namespace

std::array<bool, 2> saves_packed(const Factors& f) {
  const auto is_traced = [](const Tensor& t) {
    return t.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || (t.is_meta() && recording() == nullptr);
  };
  if (!needs_graph(f.x, f.y) || any_tensor(is_traced, f.x, f.y) || bytes_of(f.x) + bytes_of(f.y) < kLeastBytes)
    return {};
  const std::array needed{is_differentiated(f.y), is_differentiated(f.x)};
  const std::array copied{needed[0] && grouped(f, true).is_copied(), needed[1] && grouped(f, false).is_copied()};
  if (!(copied[0] || copied[1]) || !is_plain(f.x) || !is_plain(f.y) || is_transformed(f.x, f.y)) return {};
  const strided::Target target = target_for(f.x);
  if (!target.cuda || (f.x.is_cpu() && at::autocast::is_autocast_enabled(at::kCPU))) return {};

  thread_local Memo<std::array<bool, 2>> choices;
  choices.at(target).with_layout(f.x).with_layout(f.y).with(f.summed).with({needed[0], needed[1]});
  return choices.get([&] {
    std::array<bool, 2> best{};
    double least = microseconds_with(f, best, needed, target) * (1 - kLeastSaving);
    for (const std::array packs : {std::array{true, false}, {false, true}, {true, true}}) {
      if ((packs[0] && !copied[0]) || (packs[1] && !copied[1])) continue;
      if (const double time = microseconds_with(f, packs, needed, target); time < least) {
        least = time;
        best = packs;
      }
    }
    return best;
  });
}

Grouped grouped(const Factors& f, bool is_x, bool wants_gradient) {
  const Tensor& t = is_x ? f.x : f.y;
  const auto axes = [&](const at::DimVector& places) {
    strided::Axes<1> group;
    for (auto place = places.rbegin(); place != places.rend(); ++place) {
      if (t.size(*place) > 1) group.push_back({t.size(*place), {t.stride(*place)}});
    }
    return group;
  };
  return {t, axes(f.batch), axes(is_x ? f.rows : f.summed), axes(is_x ? f.summed : f.columns), wants_gradient};
}

// Each group becomes one axis, as BLAS wants it. The summed one goes innermost, unless the other lies so already.
at::DimVector packed_order(const Factors& f, bool is_x) {
  const Tensor& t = is_x ? f.x : f.y;
  const auto is_innermost = [&](int64_t place) { return t.size(place) > 1 && t.stride(place) == 1; };
  const at::DimVector& own = is_x ? f.rows : f.columns;
  const bool turned = std::any_of(own.begin(), own.end(), is_innermost);
  at::DimVector order = f.batch;
  for (const at::DimVector* group :
       {turned ? &f.summed : &f.rows, turned ? &f.rows : &f.columns, turned ? &f.columns : &f.summed})
    order.append(*group);
  return order;
}

}  // namespace torchops
