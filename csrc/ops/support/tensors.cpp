#include "ops/support/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>

// GCC takes the empty inline storage of this header's SmallVector for an uninitialized read.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <c10/core/Contiguity.h>
#pragma GCC diagnostic pop

namespace torchops {

std::optional<strided::Dtype> engine_type(at::ScalarType type) {
  // In the order of strided::Dtype.
  constexpr at::ScalarType kTypes[] = {at::kHalf,         at::kBFloat16,      at::kFloat, at::kDouble,
                                       at::kComplexFloat, at::kComplexDouble, at::kInt,   at::kLong};
  const auto* found = std::find(std::begin(kTypes), std::end(kTypes), type);
  if (found == std::end(kTypes)) return std::nullopt;
  return static_cast<strided::Dtype>(found - std::begin(kTypes));
}

bool is_blas_type(at::ScalarType type) {
  const auto dtype = engine_type(type);
  return dtype && *dtype <= strided::Dtype::c128;
}

int alignment(const at::Tensor& t) {
  if (t.is_meta()) return strided::alignment_of(t.storage_offset() * t.element_size());
  return strided::alignment_of(static_cast<int64_t>(reinterpret_cast<uintptr_t>(t.const_data_ptr())));
}

Tensor meta_twin(const Tensor& t) {
  if (!t.defined() || t.is_meta()) return t;
  const int64_t offset = alignment(t) % strided::kVectorBytes / t.element_size();
  const auto bytes =
      static_cast<int64_t>(at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), offset));
  Tensor twin = at::detail::empty_meta({bytes / t.element_size()}, t.scalar_type());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), offset);
  twin._set_conj(t.is_conj());
  twin._set_neg(t.is_neg());
  return twin;
}

at::Tensor with_rank(at::Tensor t, size_t rank) {
  while (static_cast<size_t>(t.dim()) < rank) t = t.unsqueeze(0);
  return t;
}

bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

SizeVector dense_strides(const at::Tensor& t) {
  const Sizes sizes = t.sym_sizes();
  SizeVector strides = t.sym_strides().vec();
  const auto is_zero = [&](int64_t d) { return TORCH_GUARD_OR_FALSE(strides[d].sym_eq(0)); };
  const auto precedes = [&](int64_t a, int64_t b) {
    return !is_zero(a) && (is_zero(b) || TORCH_GUARD_OR_FALSE(strides[a].sym_lt(strides[b])));
  };
  // An insertion sort, innermost first: symbolic comparisons need not form the strict order that std::sort assumes.
  at::DimVector order;
  for (int64_t d = t.dim() - 1; d >= 0; --d) {
    if (is_one(sizes[d])) continue;
    auto* place = order.end();
    while (place != order.begin() && precedes(d, place[-1])) --place;
    order.insert(place, d);
  }
  c10::SymInt next = 1;
  for (const int64_t d : order) {
    strides[d] = next;
    next *= sizes[d].max(1);
  }
  return strides;
}

SizeVector strides_by_columns(Sizes sizes) {
  SizeVector strides(sizes.size());
  c10::SymInt next = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    const size_t d = i + 2 < sizes.size() || sizes.size() == 1 ? i : 2 * sizes.size() - 3 - i;
    strides[d] = next;
    next *= sizes[d].max(1);
  }
  return strides;
}

at::Tensor empty_by_columns(Sizes sizes, const at::TensorOptions& options) {
  return at::empty_strided_symint(sizes, strides_by_columns(sizes), options);
}

at::Tensor with_strides(const at::Tensor& value, Sizes strides) {
  const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); };
  if (std::equal(strides.begin(), strides.end(), value.sym_strides().begin(), equal)) return value;
  return value.new_empty_strided_symint(value.sym_sizes(), strides).copy_(value);
}

bool same_sizes(Sizes a, Sizes b) {
  const auto equal = [](const c10::SymInt& x, const c10::SymInt& y) {
    return x.sym_eq(y).expect_true(__FILE__, __LINE__);
  };
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), equal);
}

std::optional<SizeVector> broadcast_sizes(Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  SizeVector result = a.vec();
  for (size_t i = 0; i < b.size(); ++i) {
    c10::SymInt& size = result[a.size() - b.size() + i];
    if (is_one(size)) {
      size = b[i];
    } else if (!is_one(b[i]) && !same_sizes(size, b[i])) {
      return std::nullopt;
    }
  }
  return result;
}

void check_dense(const char* op, const char* name, Sizes sizes, Sizes strides) {
  const auto is_dense = [](at::IntArrayRef extents, at::IntArrayRef steps) {
    const auto negative = [](int64_t value) { return value < 0; };
    if (std::any_of(extents.begin(), extents.end(), negative) || std::any_of(steps.begin(), steps.end(), negative))
      return false;
    return std::count(extents.begin(), extents.end(), 0) != 0 ||
           c10::_compute_non_overlapping_and_dense(extents, steps);
  };
  const auto extents = c10::asIntArrayRefSlowOpt(sizes);
  const auto steps = c10::asIntArrayRefSlowOpt(strides);
  TORCH_CHECK(sizes.size() == strides.size() && (!extents || !steps || is_dense(*extents, *steps)), "torchops.", op,
              ": ", name, " ", strides, " are not the strides of a dense tensor of shape ", sizes);
}

void check_sizes(const char* op, const char* name, const at::Tensor& t, const char* what, Sizes sizes) {
  TORCH_CHECK(same_sizes(t.sym_sizes(), sizes), "torchops.", op, ": ", name, " ", t.sym_sizes(),
              " must have the shape of ", what, ", ", sizes);
}

bool is_backed(const at::Tensor& t) {
  if (at::isTensorSubclassLike(t) || !t.has_storage() || t._is_zerotensor()) return true;
  return at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset()) <=
         t.storage().nbytes();
}

void check_alike(const char* op, const char* name, const at::Tensor& t, const char* other_name,
                 const at::Tensor& other) {
  TORCH_CHECK(t.scalar_type() == other.scalar_type(), "torchops.", op, ": ", name, " and ", other_name,
              " must have the same dtype, but got ", t.scalar_type(), " and ", other.scalar_type());
  TORCH_CHECK(t.device() == other.device(), "torchops.", op, ": ", name, " and ", other_name,
              " must be on the same device, but got ", t.device(), " and ", other.device());
}

at::Tensor raw_view(const at::Tensor& t, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  auto view =
      at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(t.storage()),
                                               c10::DispatchKeySet(t.options().computeDispatchKey()), t.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, t.storage_offset() + offset);
  return view;
}

}  // namespace torchops
