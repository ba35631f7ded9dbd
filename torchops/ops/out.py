"""torch's `out=` argument, for the wrappers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Torch's named tuples of results. Its stubs lack those of linalg.
RETURN_TYPES: Any = torch.return_types


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Returns `result`, or `out` resized and filled with it."""
    if out is None:
        return result
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError("torchops: out= does not support automatic differentiation, but an argument requires grad")
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"torchops: out must be {result.dtype} on {result.device}, but it is {out.dtype} on {out.device}"
        )
    if out.shape != result.shape:
        if out.numel() != 0:
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(out.shape)}, which does not "
                f"match the required output shape {list(result.shape)}. Resize it to zero elements first.",
                stacklevel=4,
            )
        out.resize_(result.shape)
    return out.copy_(result)


def deliver_each(results: Sequence[Tensor], out: Sequence[Tensor] | None) -> Sequence[Tensor]:
    return results if out is None else [deliver(*pair) for pair in zip(results, out, strict=True)]
