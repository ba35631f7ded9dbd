// The gradients of a product's maximum. Each result chose one row of y for one row of x, and adds its gradient times
// either row to the other's. The sums go in a fixed order, and their work follows the number of results.
#pragma once

#include "strided/core/layout.h"
#include "strided/core/route.h"

namespace strided::gemm::argmax {

// The results, numbered with the axes that only y moves along innermost, then those of x, then the batch. x has a row
// for each `others` results, and y has `length` rows for each position along the batch and the others. There are fewer
// than 2^31 of each.
struct Choices {
  Axes<3> results;  // in the indices, the incoming gradient and the mask
  int64_t mask_step;
  int64_t others, rows, length;  // `rows` of x in one item of the batch

  int64_t y_rows() const { return count(results) / rows * length; }
};

// The caller runs both routes: `gather` with the kernels below, and `loops` with ATen's indexing.
struct GradientPlan;
using GradientRoute = strided::Route<Choices, GradientPlan, std::nullptr_t>;
struct GradientPlan : Choice<GradientRoute> {};
const std::vector<const GradientRoute*>& gradient_routes();

// For each result: its row of y, or y_rows() if that is masked or out of range; its own number; and its gradient in
// fp32, or fp64 for that type.
struct Entries {
  uint32_t *chosen, *numbers;
  void* weights;
};

void list_entries(const Choices& choices, Dtype dtype, const int64_t* indices, const void* grad, const bool* mask,
                  const Entries& entries, Stream stream);

// Sorts the entries' rows and numbers by row, keeping the order of equal ones. They may change places with the spare
// ones. With no scratch, it only returns how much it needs.
size_t sort_entries(const Choices& choices, Entries& entries, Entries& spare, void* scratch, size_t bytes,
                    Stream stream);

// A sum of more entries than this is shared among threads, which leave a row of scratch for each such piece.
constexpr int kPiece = 128;

struct Rows {
  const void* source;  // its elements are contiguous along a row
  int64_t pitch, width;
  void* sums;        // dense
  void* pieces;      // ceil(results / kPiece) rows in the accumulator type
  uint32_t* starts;  // for dy: y_rows() + 1 of them
};

// dx from the rows of y, and from sorted entries dy from the rows of x.
void sum_rows_of_y(const Choices& choices, Dtype dtype, const Entries& entries, const Rows& rows, Stream stream);
void sum_rows_of_x(const Choices& choices, Dtype dtype, const Entries& entries, const Rows& rows, Stream stream);

}  // namespace strided::gemm::argmax
