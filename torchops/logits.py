"""What may be done to a linear layer's logits before a fused loss. The compiled switch and `fuse_loss` both ask."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class LogitMap(NamedTuple):
    """The function `inner * z` of a logit, or `outer * tanh(inner * z)` if `outer` is not None."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> LogitMap:
        if self.outer is None:
            return LogitMap(self.inner * factor, None)
        return LogitMap(self.inner, self.outer * factor)

    def tanh(self) -> LogitMap:
        """Only for a map that has none yet."""
        return LogitMap(self.inner, 1.0)

    def scale_and_cap(self) -> tuple[float, float | None]:
        """`linear_cross_entropy`'s `logit_scale` and `softcap`. Since tanh is odd, the scale takes the sign."""
        if self.outer is None:
            return self.inner, None
        return self.inner * self.outer, (abs(self.outer) if self.outer != 0 else None)


def selects_rows(index: Any, rank: int) -> bool:
    """Whether `logits[index]` leaves the last axis whole and last, so that the layer's input can be indexed instead."""
    parts = index if isinstance(index, tuple) else (index,)
    axes = 0
    for part in parts:
        if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
            axes += part.dim()
        elif isinstance(part, list | bool):
            return False
        elif part is not None and part is not ...:
            axes += 1
    last = parts[-1] if parts else ...
    if isinstance(last, slice) and last.start is None and last.stop is None and last.step is None:
        return True
    return axes < rank and not any(part is ... for part in parts[:-1])
