#include "ops/einsum/pairs.h"

#include <ATen/ops/_unsafe_view.h>

#include <numeric>

#include "ops/compat/dispatcher.h"
#include "ops/einsum/saving.h"
#include "ops/reductions/records.h"
#include "ops/support/snapshot.h"

namespace torchops {

Tensor align(Tensor t, at::DimVector places, int64_t rank) {
  for (auto axis = static_cast<int64_t>(places.size()) - 1; axis > 0; --axis) {
    const int64_t twin = std::find(places.begin(), places.end(), places[axis]) - places.begin();
    if (twin == axis) continue;
    if (!same_sizes(t.sym_size(twin), t.sym_size(axis))) return {};
    t = t.diagonal(0, twin, axis).movedim(-1, twin);
    places.erase(places.begin() + axis);
  }
  at::DimVector order;
  for (int64_t place = 0; place < rank; ++place) {
    const auto* found = std::find(places.begin(), places.end(), place);
    order.push_back(found != places.end() ? found - places.begin() : t.dim());
    if (found == places.end()) t = t.unsqueeze(-1);
  }
  return t.permute(order);
}

std::optional<Aligned> align_all(std::string_view text, at::TensorList operands) {
  std::optional<Equation> equation = parse_equation(text, operands);
  if (!equation) return std::nullopt;
  Aligned all{*std::move(equation), {}, {}};
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor view = align(operands[i], all.equation.operands[i], all.equation.rank);
    auto sizes = view.defined() ? broadcast_sizes(all.sizes, view.sym_sizes()) : std::nullopt;
    if (!sizes) return std::nullopt;
    all.operands.push_back(view);
    all.sizes = *std::move(sizes);
  }
  return all;
}

bool any_spans(const OperandList& operands, int64_t place) {
  return std::any_of(operands.begin(), operands.end(), [&](const Tensor& t) { return spans(t, place); });
}

Factors::Factors(const Tensor& left, const Tensor& right, c10::function_ref<bool(int64_t)> is_needed)
    : x(left), y(right) {
  for (int64_t place = 0; place < x.dim(); ++place) {
    (!spans(x, place) ? columns : !spans(y, place) ? rows : is_needed(place) ? batch : summed).push_back(place);
  }
  if (summed.empty() || rows.empty() || columns.empty() || columns.back() > rows.front()) return;
  std::swap(x, y);
  std::swap(rows, columns);
}

Geometry Factors::stored(std::initializer_list<const at::DimVector*> groups) const {
  Geometry dense{SizeVector(x.dim(), 1), SizeVector(x.dim(), 1)};
  c10::SymInt next = 1;
  for (const at::DimVector* group : groups) {
    for (auto place = group->rbegin(); place != group->rend(); ++place) {
      dense.sizes[*place] = (spans(x, *place) ? x : y).sym_size(*place);
      dense.strides[*place] = next;
      next *= dense.sizes[*place].max(1);
    }
  }
  return dense;
}

Tensor Steps::sum(const Tensor& t, at::IntArrayRef dims) { return torchops::sum(t, dims, /*keepdim=*/true); }

Tensor Steps::contract(const Factors& f) {
  const Geometry result = f.result();
  const auto [packs_x, packs_y] = saves_packed(f);
  if (!packs_x && !packs_y) return contraction(f.x, f.y, result.sizes, result.strides);
  const Tensor x = packs_x ? snapshot(f.x, packed_order(f, true)) : f.x;
  const Tensor y = packs_y ? snapshot(f.y, packed_order(f, false)) : f.y;
  return record_contraction(x, y, {geometry_of(f.x), geometry_of(f.y), result}, /*exact=*/false);
}

Tensor contract_pair(const Tensor& left, const Tensor& right, c10::function_ref<bool(int64_t)> is_needed,
                     Steps& steps) {
  const auto sum_alone = [&](const Tensor& t, const Tensor& other) {
    at::DimVector dims;
    for (int64_t place = 0; place < t.dim(); ++place) {
      if (spans(t, place) && !spans(other, place) && !is_needed(place)) dims.push_back(place);
    }
    return dims.empty() ? t : steps.sum(t, dims);
  };
  const Factors factors(sum_alone(left, right), sum_alone(right, left), is_needed);
  return factors.summed.empty() ? steps.multiply(factors.x, factors.y) : steps.contract(factors);
}

Tensor follow(at::IntArrayRef path, OperandList operands,
              c10::function_ref<Tensor(const Tensor&, const Tensor&, const OperandList&)> combine) {
  for (size_t step = 0; operands.size() > 1; step += 2) {
    const auto take = [&](int64_t index) {
      Tensor t = operands[index];
      operands.erase(operands.begin() + index);
      return t;
    };
    const Tensor right = take(path.empty() ? 1 : std::max(path[step], path[step + 1]));
    const Tensor left = take(path.empty() ? 0 : std::min(path[step], path[step + 1]));
    const Tensor product = combine(left, right, operands);
    operands.insert(path.empty() ? operands.begin() : operands.end(), product);
  }
  return operands.front();
}

// Only Python knows it.
std::vector<int64_t> default_path(std::string_view equation, at::TensorList operands) {
  if (operands.size() <= 2) return {};
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchops::_einsum_path", "");
  return call_python(op, {equation, operands})[0].toIntVector();
}

bool is_valid_path(at::IntArrayRef path, size_t operands) {
  if (operands == 1 || path.size() != 2 * (operands - 1)) return false;
  for (size_t step = 0; step < path.size(); step += 2, --operands) {
    const auto [first, second] = std::minmax(path[step], path[step + 1]);
    if (first < 0 || first == second || second >= static_cast<int64_t>(operands)) return false;
  }
  return true;
}

Tensor evaluate(const Aligned& all, at::IntArrayRef path, Steps& steps) {
  const int64_t rank = all.equation.result_rank;
  Tensor out = follow(path, all.operands, [&](const Tensor& left, const Tensor& right, const OperandList& rest) {
    return contract_pair(
        left, right, [&](int64_t place) { return place < rank || any_spans(rest, place); }, steps);
  });
  if (out.dim() == rank) return out;
  if (all.operands.size() == 1) {
    // Even a sum of one term is a new tensor, and no view.
    at::DimVector summed(out.dim() - rank);
    std::iota(summed.begin(), summed.end(), rank);
    return at::_unsafe_view_symint(steps.sum(out, summed), Sizes(all.sizes).slice(0, rank));
  }
  return out.view_symint(out.sym_sizes().slice(0, rank));
}

}  // namespace torchops
