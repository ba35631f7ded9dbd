// The gradient of matmul_max.
#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include "ops/fused/scores.h"
#include "ops/products/contract.h"
#include "strided/gemm/argmax/gradient.h"

namespace torchops {
namespace {

using namespace strided;
namespace argmax = gemm::argmax;

// The scores with their axes in the order of argmax::Choices, and each operand as one matrix of rows.
struct Arranged {
  explicit Arranged(const Scores& scores) : s(scores) {
    const auto groups = s.groups();
    for (size_t i = 0; i < groups.size(); ++i) {
      order.append(groups[i]);
      for (const int64_t d : groups[i]) counts[i] *= s.sizes[d];
    }
  }

  Tensor permuted(const Tensor& t) const {
    std::vector<int64_t> all(order.begin(), order.end());
    for (int64_t d = s.rank(); d < t.dim(); ++d) all.push_back(d);
    return t.permute(all);
  }

  Tensor rows_of(const Tensor& operand) const { return permuted(operand).flatten(0, -2); }

  // From rows back to the shape of `operand`, which is s.x or s.y.
  Tensor unflatten(const Tensor& rows, const Tensor& operand) const {
    at::DimVector back(operand.dim());
    for (int64_t d = 0; d < operand.dim(); ++d) back[d < s.rank() ? order[d] : d] = d;
    return rows.view_symint(permuted(operand).sym_sizes()).permute(back);
  }

  const Scores& s;
  at::DimVector order;
  std::array<c10::SymInt, 3> counts{1, 1, 1};
};

// In differentiable operators, `step` results at a time if that is given. The sums are deterministic on both devices.
Pair by_indexing(const Arranged& a, const Tensor& indices, const Tensor& g, std::array<bool, 2> wanted,
                 std::optional<int64_t> step) {
  const Scores& s = a.s;
  const at::ScalarType wide = at::toOpMathType(g.scalar_type());
  const Tensor places = indices.clamp_min(0).clamp_max(s.columns() - 1);
  Tensor counts = places.eq(indices);
  if (s.mask.defined()) counts = counts.logical_and(s.mask_at(places));
  const auto [items, rows, others] = a.counts;
  const auto range = [&](const c10::SymInt& n) { return at::arange(at::Scalar(n), indices.options()); };
  const auto listed = [&](const Tensor& t) {
    return a.permuted(t).reshape_symint({a.counts[0], a.counts[1], a.counts[2]});
  };
  const Tensor of_y =
      listed(places).add(range(items * others).mul(s.columns()).view_symint({items, 1, others})).flatten();
  const Tensor of_x = range(items * rows).unsqueeze(-1).expand_symint({items * rows, others}).flatten();
  const Tensor counted = listed(counts).flatten().unsqueeze(-1);
  const Tensor weights = listed(g).flatten().unsqueeze(-1).to(wide);
  const Tensor x = a.rows_of(s.x);
  const Tensor y = a.rows_of(s.y);
  const auto sum = [&](const Tensor& own, const Tensor& to, const Tensor& source, const Tensor& from) {
    Tensor sums = weights.new_zeros_symint(own.sym_sizes());
    const auto terms = [&](auto part) {
      return at::where(part(counted), source.index_select(0, part(from)).mul(part(weights)), 0);
    };
    if (!step) return sums.index_put({to}, terms([](const Tensor& t) { return t; }), true).to(g.scalar_type());
    for_each_chunk(to.size(0), *step, [&](int64_t start, int64_t length) {
      const auto part = [&](const Tensor& t) { return t.narrow(0, start, length); };
      g.is_cpu() ? sums.index_add_(0, part(to), terms(part)) : sums.index_put_({part(to)}, terms(part), true);
    });
    return sums.to(g.scalar_type());
  };
  return {wanted[0] ? sum(x, of_x, y, of_y) : Tensor(), wanted[1] ? sum(y, of_y, x, of_x) : Tensor()};
}

argmax::Choices choices_of(const Arranged& a, const Tensor& indices, const Tensor& g) {
  const Scores& s = a.s;
  Axes<3> axes;
  for (auto d = a.order.rbegin(); d != a.order.rend(); ++d) {
    Axis<3> axis;
    attach(axis, 0, indices, *d);
    attach(axis, 1, g, *d);
    if (s.mask.defined()) attach(axis, 2, s.mask, *d);
    if (axis.size > 1) axes.push_back(axis);
  }
  return {project(axes, 0, 1, 2), s.mask.defined() && s.mask.size(-1) > 1 ? s.mask.stride(-1) : 0,
          a.counts[2].expect_int(), a.counts[1].expect_int(), s.y.size(-2)};
}

#ifdef TORCHOPS_CUDA
Pair by_kernels(const Arranged& a, const argmax::Choices& choices, const Tensor& indices, const Tensor& g,
                std::array<bool, 2> wanted, Stream stream) {
  const Dtype dtype = *engine_type(g.scalar_type());
  const at::TensorOptions wide = g.options().dtype(at::toOpMathType(g.scalar_type()));
  const auto words = [&](int64_t n) { return at::empty({n}, g.options().dtype(at::kInt)); };
  const auto data = [](const Tensor& t) { return static_cast<uint32_t*>(address(t)); };
  const int64_t results = g.numel();
  const int64_t width = a.s.x.size(-1);
  std::vector<Tensor> lists{words(results), words(results)};
  const Tensor weights = at::empty({results}, wide);
  argmax::Entries entries{data(lists[0]), data(lists[1]), address(weights)};
  argmax::list_entries(choices, dtype, indices.const_data_ptr<int64_t>(), address(g),
                       static_cast<const bool*>(address(a.s.mask)), entries, stream);

  const auto sum = [&](auto run, const Tensor& other, int64_t rows, const Tensor& starts) {
    Tensor source = a.rows_of(other);
    if (source.stride(1) != 1) source = source.contiguous();
    const Tensor pieces = at::empty({ceil_div(results, argmax::kPiece), width}, wide);
    Tensor sums = at::empty({rows, width}, g.options());
    run(choices, dtype, entries,
        {address(source), source.stride(0), width, address(sums), address(pieces), data(starts)}, stream);
    return sums;
  };
  const Tensor dx = wanted[0] ? sum(argmax::sum_rows_of_y, a.s.y, results / choices.others, {}) : Tensor();
  if (!wanted[1]) return {dx, Tensor()};
  {
    lists.insert(lists.end(), {words(results), words(results)});
    argmax::Entries spare{data(lists[2]), data(lists[3]), nullptr};
    const size_t bytes = argmax::sort_entries(choices, entries, spare, nullptr, 0, stream);
    argmax::sort_entries(choices, entries, spare, address(words(static_cast<int64_t>(bytes / 4 + 1))), bytes, stream);
    for (Tensor& list : lists) {
      if (data(list) != entries.chosen && data(list) != entries.numbers) list.reset();
    }
  }
  return {dx, sum(argmax::sum_rows_of_x, a.s.x, choices.y_rows(), words(choices.y_rows() + 1))};
}
#endif

struct MatmulMaxGrad : Operator {
  static constexpr const char* name = "matmul_max_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, Tensor indices, Tensor out_grad, bool[2] output_mask=[True, True], *, Tensor? mask=None) "
      "-> (Tensor, Tensor)";

  static Scores checked(const Tensor& x, const Tensor& y, const Tensor& indices, const Tensor& g,
                        const OptionalTensor& mask) {
    Scores s(name, x, y, mask);
    check_alike(name, "out_grad", g, "x", x);
    check_sizes(name, "out_grad", g, "the result", s.sizes);
    check_sizes(name, "indices", indices, "the result", s.sizes);
    TORCH_CHECK(indices.scalar_type() == at::kLong && indices.device() == g.device(), "torchops.", name,
                ": indices must be int64 on ", g.device(), ", but they are ", indices.scalar_type(), " on ",
                indices.device());
    return s;
  }

  static Pair shaped(const Arranged& a, const Pair& rows, const Tensor& x, const Tensor& y) {
    const auto finish = [](const Tensor& full, const Tensor& operand) {
      const Tensor view = full.view_symint(operand.sym_sizes());
      return is_transformed(view) ? view : with_strides(view, dense_strides(operand));
    };
    const auto& [dx, dy] = rows;
    return {dx.defined() ? finish(a.unflatten(dx, a.s.x), x) : dx,
            dy.defined() ? finish(a.unflatten(dy, a.s.y).squeeze(-3).mT(), y) : dy};
  }

  static Pair kernel(const Tensor& x, const Tensor& y, const Tensor& indices, const Tensor& g,
                     std::array<bool, 2> wanted, const OptionalTensor& mask) {
    const Scores s = checked(x, y, indices, g, mask);
    const Arranged a(s);
    const auto empty = [](bool yes, const Tensor& t) {
      return yes ? at::empty_strided_symint(t.sym_sizes(), dense_strides(t), t.options()) : Tensor();
    };
    Pair gradients;
    if (needs_plan(g) && x.numel() != 0) {
      const argmax::Choices choices = choices_of(a, indices, g);
      const argmax::GradientRoute& route = *select(argmax::gradient_routes(), choices, native_target_for(g))->route;
      const auto describe = [&] {
        Schedule steps;
        if (wanted[0]) steps.push_back({"dx", {route.name, "the rows of y that were chosen"}});
        if (wanted[1]) steps.push_back({"dy", {route.name, "the rows of x that chose each, in order"}});
        return steps;
      };
      issue(g, describe, [&]([[maybe_unused]] Stream stream) {
#ifdef TORCHOPS_CUDA
        if (route.role != Role::reference) return void(gradients = by_kernels(a, choices, indices, g, wanted, stream));
#endif
        constexpr int64_t kTermsAtOnce = 1 << 21;
        gradients = by_indexing(a, indices, g, wanted, ceil_div(kTermsAtOnce, x.size(-1)));
      });
      if (!g.is_meta()) return shaped(a, gradients, x, y);
    }
    gradients = {empty(wanted[0], x), empty(wanted[1], y)};
    issue(g, [&](Stream /*stream*/) {
      for (const Tensor& t : as_list(gradients)) t.defined() ? void(t.zero_()) : void();
    });
    return gradients;
  }

  static Pair stock(const Tensor& x, const Tensor& y, const Tensor& indices, const Tensor& g,
                    std::array<bool, 2> wanted, const OptionalTensor& mask) {
    const Scores s = checked(x, y, indices, g, mask);
    const Arranged a(s);
    return shaped(a, by_indexing(a, indices, g, wanted, std::nullopt), x, y);
  }
};

}  // namespace

Pair matmul_max_grad(const Tensor& x, const Tensor& y, const Tensor& indices, const Tensor& g,
                     std::array<bool, 2> wanted, const OptionalTensor& mask) {
  return call<MatmulMaxGrad>(x, y, indices, g, wanted, mask);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<MatmulMaxGrad>(library); }

}  // namespace torchops
