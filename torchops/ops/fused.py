"""Products that are reduced as they are made, and never stored whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.products import Shape, product_flops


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


@declare("fused", stock=stock_matmul_max)
def matmul_max(x: Tensor, y: Tensor, *, mask: Tensor | None = None) -> Any:
    """`(x @ y).masked_fill(~mask, -inf).max(-1)`: each row's best score and its column, with no scores stored."""
    if x.dim() == 1 or y.dim() == 1:
        return stock_matmul_max(x, y, mask=mask)
    return torch.return_types.max(ops.matmul_max.default(x, y, mask=mask))


@declare("fused", stock=stock_linear_cross_entropy)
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


@register_flop_formula(ops.matmul_max)
def _score_flops(x: Shape, y: Shape, *rest: Any, out_shape: Sequence[Shape], **options: Any) -> int:
    return product_flops(x, out_shape[0]) * y[-1]


@register_flop_formula(ops.matmul_max_grad)
def _chosen_row_flops(
    x: Shape, y: Shape, indices: Shape, grad: Shape, output_mask: Sequence[bool] = (True, True), **options: Any
) -> int:
    return sum(output_mask) * product_flops(x, grad)


@register_flop_formula(ops._token_losses)
def _token_loss_flops(x: Shape, weights: Shape, *rest: Any, **options: Any) -> int:
    wanted = rest[-1]
    return (1 + wanted[0] + wanted[1]) * product_flops(x, (x[0], weights[0]))
