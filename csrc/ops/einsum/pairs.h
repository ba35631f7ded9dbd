// Lowers an einsum: its operands become views with an axis for every label, which are contracted in pairs.
#pragma once

#include <deque>

#include "ops/einsum/contraction.h"
#include "ops/einsum/equation.h"

namespace torchops {

using OperandList = std::deque<Tensor>;

// A view with an axis at every place. A repeated label takes the diagonal. Undefined if that is not square.
Tensor align(Tensor t, at::DimVector places, int64_t rank);

struct Aligned {
  Equation equation;
  OperandList operands;
  SizeVector sizes;  // at every place
};

// Nothing if torch would refuse them.
std::optional<Aligned> align_all(std::string_view text, at::TensorList operands);

inline bool spans(const Tensor& t, int64_t place) { return !is_one(t.sym_size(place)); }
bool any_spans(const OperandList& operands, int64_t place);

// Two aligned operands and their places, as torch would hand them to bmm. x is the one that comes first in the result.
struct Factors {
  Factors(const Tensor& left, const Tensor& right, c10::function_ref<bool(int64_t)> is_needed);

  // How torch stores the product, and the gradients of x and y.
  Geometry result() const { return stored({&columns, &rows, &batch}); }
  Geometry dx() const { return stored({&summed, &rows, &batch}); }
  Geometry dy() const { return stored({&columns, &summed, &batch}); }

  Tensor x, y;
  at::DimVector batch, rows, summed, columns;

 private:
  // Dense along these groups, from the first outwards.
  Geometry stored(std::initializer_list<const at::DimVector*> groups) const;
};

// The steps of an einsum. These compute them.
struct Steps {
  virtual ~Steps() = default;
  virtual Tensor sum(const Tensor& t, at::IntArrayRef dims);
  virtual Tensor multiply(const Tensor& x, const Tensor& y) { return x.mul(y); }
  virtual Tensor contract(const Factors& factors);
};

// The product of two operands, summed along the axes that are not needed afterwards.
Tensor contract_pair(const Tensor& left, const Tensor& right, c10::function_ref<bool(int64_t)> is_needed, Steps& steps);

// Each pair of a path names two of the operands that are left, and their product goes to the end. With no path, the
// product goes on from the left. `combine` is also given the operands that remain.
Tensor follow(at::IntArrayRef path, OperandList operands,
              c10::function_ref<Tensor(const Tensor&, const Tensor&, const OperandList&)> combine);

bool is_valid_path(at::IntArrayRef path, size_t operands);

// The order that torch.einsum takes.
std::vector<int64_t> default_path(std::string_view equation, at::TensorList operands);

Tensor evaluate(const Aligned& all, at::IntArrayRef path, Steps& steps);

}  // namespace torchops
