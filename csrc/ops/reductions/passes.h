// The passes over memory that the reductions are made of, on tensors.
#pragma once

#include <bitset>

#include "ops/support/tensors.h"
#include "strided/reduce/record.h"
#include "strided/reduce/reduction.h"

namespace torchops {

using strided::reduce::Selection;

// Which axes of an input are reduced.
class Dims {
 public:
  // Raises as torch does for a repeated or out-of-range axis. No axes means all of them.
  Dims(const char* op, at::IntArrayRef dim, Sizes sizes, bool keepdim);

  bool has(size_t axis) const { return reduced_[axis]; }
  bool keepdim() const { return keepdim_; }
  Sizes input_sizes() const { return sizes_; }
  at::DimVector list() const;
  SizeVector result_sizes(bool keepdim) const;
  SizeVector result_sizes() const { return result_sizes(keepdim_); }
  c10::SymInt length() const;
  c10::SymInt outputs() const;

  // Requires every reduced axis to have an element, as an extremum does.
  void check_not_empty(const char* op, bool all_axes) const;
  // Requires a tensor to have the result's shape.
  void check_result(const char* op, const char* name, const at::Tensor& t) const;
  // A tensor of the result's shape, with the reduced axes back at size 1.
  at::Tensor unsqueeze(at::Tensor t) const;

 private:
  SizeVector sizes_;
  std::bitset<64> reduced_;
  bool keepdim_;
};

// The tensors of one pass; those that it does not use are undefined. `out` is contiguous.
struct Pass {
  const Dims& dims;
  Sizes layout;  // the strides of dx, which also order a record
  at::Tensor x{}, out{}, record{}, grad{}, dx{};
};

enum class SumKind : uint8_t { sum, mean, nansum };

// Each does nothing if there are no elements, and only records its step for meta tensors.

// x to out, and to the record if there is one.
void run_sum(const Pass& pass, SumKind kind);
// x to the record.
void run_mark_nans(const Pass& pass);
// x to out, and to the record if there is one. With a sign of 0, x and out to the record.
void run_extremum(const Pass& pass, int sign, Selection selection);
// x to out, which may be in the accumulator type.
void run_logsumexp(const Pass& pass);
// x, out and grad to dx. The last two are in the accumulator type.
void run_scaled_softmax(const Pass& pass);
// grad and the record to dx.
void run_backward(const Pass& pass, Selection selection);

// The CPU's loops. Results that they decline are ATen's.
namespace cpu {
using strided::reduce::Buffers;
using strided::reduce::Reduction;
// Writes the result, of x's type, and returns true, if x is contiguous rows or adjacent columns.
bool sum(const Reduction& r, at::ScalarType type, bool mean, const Buffers& buffers);
void mark_nans(const Reduction& r, at::ScalarType type, const Buffers& buffers);
void find_ties(const Reduction& r, at::ScalarType type, Selection selection, const Buffers& buffers);
// Writes the result and any record in one pass, and returns true, if the rows are short.
bool reduce_short_rows(const Reduction& r, at::ScalarType type, int sign, Selection selection, const Buffers& buffers);
void backward(const Reduction& r, at::ScalarType type, Selection selection, const Buffers& buffers);
}  // namespace cpu

}  // namespace torchops
