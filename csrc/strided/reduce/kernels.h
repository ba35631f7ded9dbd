// The CUDA passes of a reduction. All of these only enqueue work on the stream.
#pragma once

#include "strided/launch.h"
#include "strided/reduce/plan.h"
#include "strided/reduce/record.h"

namespace strided::reduce {

// x to out, and to the NaN record if the plan marks.
void sum(const Reduction& r, const Plan& plan, const SumOptions& options, const Buffers& buffers, cudaStream_t stream);

// The same for the routes that only a sum with no record has.
void sum_compact(const Reduction& r, const Plan& plan, const SumOptions& options, const Buffers& buffers,
                 cudaStream_t stream);
void sum_folded(const Reduction& r, const Plan& plan, const SumOptions& options, const Buffers& buffers,
                cudaStream_t stream);
void sum_columns(const Reduction& r, const Plan& plan, const SumOptions& options, const Buffers& buffers,
                 cudaStream_t stream);

// x to the NaN record.
void mark_nans(const Reduction& r, const Buffers& buffers, cudaStream_t stream);

// x to out, and to the tie record if there is one. `sign` is 1 for a maximum and -1 for a minimum. With 0, out is
// given, and only the record is written.
void extremum(const Reduction& r, const Plan& plan, int sign, Selection selection, const Buffers& buffers,
              cudaStream_t stream);

// grad and record to dx. An extremum past kMaskLength elements also needs x and out.
void spread(const Reduction& r, const Plan& plan, Selection selection, const Buffers& buffers, cudaStream_t stream);

// The same, for a plan that goes across.
void spread_across(const Reduction& r, Selection selection, const Buffers& buffers, cudaStream_t stream);

// flip_key over a contiguous array, which may be in place.
template <class Key>
void flip_keys(const Key* from, Key* to, int64_t elements, int nan_sign, cudaStream_t stream);

}  // namespace strided::reduce
