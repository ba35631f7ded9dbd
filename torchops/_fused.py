"""Products that are reduced as they are made, and never stored whole."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._foreign import or_torch
from torchops._library import ops


def stock_matmul_max(x: Tensor, y: Tensor, *, mask: Tensor | None = None) -> Any:
    scores = x @ y
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).max(-1)


def stock_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    logits = F.linear(input, linear_weight, linear_bias).reshape(-1, linear_weight.shape[0])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(
        logits,
        target.reshape_as(logits) if target.is_floating_point() else target.flatten(),
        None if weight is None else weight.to(logits.dtype),
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(input.shape[:-1]) if reduction == "none" else loss


@or_torch(stock_matmul_max)
def matmul_max(x: Tensor, y: Tensor, *, mask: Tensor | None = None) -> Any:
    """`(x @ y).masked_fill(~mask, -inf).max(-1)`: each row's best score and its column, with no scores stored."""
    if x.dim() == 1 or y.dim() == 1:
        return stock_matmul_max(x, y, mask=mask)
    return torch.return_types.max(ops.matmul_max.default(x, y, mask=mask))


@or_torch(stock_linear_cross_entropy)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, with only a chunk of the logits stored.

    `target` has input's leading axes. `ignore_index=None` ignores -100. The loss of a half type is fp32.
    """
    return ops.linear_cross_entropy.default(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
