#include "ops/support/snapshot.h"

#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "ops/support/copy.h"
#include "ops/support/operator.h"

namespace torchops {
namespace {

// A compiled graph cannot see through it, and so cannot save the operand and copy it again in the backward.
struct Snapshot : Operator {
  static constexpr const char* name = "_snapshot";
  static constexpr const char* schema = "(Tensor x, int[] order) -> Tensor";
  static constexpr bool reads_lazy_views = true;

  static Tensor kernel(const Tensor& x, at::IntArrayRef order) {
    at::DimVector axes(x.dim());
    std::iota(axes.begin(), axes.end(), 0);
    TORCH_CHECK(is_blas_type(x.scalar_type()) &&
                    (order.empty() || std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end())),
                "torchops.", name, ": x must be floating, and ", order, " an order of its ", x.dim(), " axes");
    SizeVector strides = dense_strides(x);
    const auto repeats = [&](int64_t d) { return TORCH_STATICALLY_KNOWN_TRUE(x.sym_stride(d).sym_eq(0)); };
    c10::SymInt next = 1;
    for (auto d = order.rbegin(); d != order.rend(); ++d) {
      if (!repeats(*d)) strides[*d] = std::exchange(next, next * x.sym_size(*d).max(1));
    }
    for (const int64_t d : axes) strides[d] = repeats(d) ? 0 : strides[d];
    Tensor copy = at::empty_strided_symint(x.sym_sizes(), strides, x.options());
    if (!needs_plan(copy)) return copy;
    const auto describe = [&]() -> Schedule {
      const auto bytes = static_cast<int64_t>(copy.storage().nbytes());
      const Cost cost = Cost::of_pass(2 * static_cast<double>(bytes), target_for(x));
      return {{"saved", {"copy", "as torch saves one", bytes}, cost.device}};
    };
    issue(x, describe, [&](Stream /*stream*/) {
      strided::Axes<2> stored;
      for (const int64_t d : axes) {
        if (!repeats(d)) stored.push_back({x.size(d), {x.stride(d), copy.stride(d)}});
      }
      copy_stored(stored, 0, x, copy, x.is_conj());
      if (x.is_neg()) raw_view(copy, stored, 1).neg_();
    });
    return copy;
  }

  static Tensor stock(const Tensor& x, at::IntArrayRef /*order*/) { return x.clone(); }

  static std::tuple<> saved(const Tensor& /*copy*/, const Tensor& /*x*/, at::IntArrayRef /*order*/) { return {}; }
  static Tensor backward(const Backprop& g) { return g[0]; }
};

}  // namespace

Tensor snapshot(const Tensor& t, at::IntArrayRef order) { return call<Snapshot>(t, order); }

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Snapshot>(library); }

}  // namespace torchops
