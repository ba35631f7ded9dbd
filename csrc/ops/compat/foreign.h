// What tells a tensor that is plain memory from one that is not.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchops {

// Whether a call on this tensor belongs to torch's own operator: it is sparse or nested, a subclass with a dispatch of
// its own such as DTensor, or being traced for ONNX.
bool is_foreign(const at::Tensor& t);

// Whether it is strided memory that nothing wraps or traces. A meta tensor may stand for such a one.
bool is_plain(const at::Tensor& t);

bool has_names(const at::Tensor& t);

// Whether a checkpoint may be running this call, or repeating it: saved-tensor hooks are active, or this is within an
// autograd Function's forward or a backward pass.
bool may_be_recomputed();

// To be called by a Meta kernel. Graphs that are traced through this build must not be served to another from a cache.
void note_tracing();

}  // namespace torchops
