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
    """`matmul_max` in torch's own operators, which store all the scores."""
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`linear_cross_entropy` in torch's own operators, which store all the logits."""
    logits = F.linear(input, linear_weight, linear_bias).reshape(-1, linear_weight.shape[0])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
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
    """Finds each row's best score in a matrix product, and its column, without storing the scores.

    It computes `(x @ y).masked_fill(~mask, -inf).max(-1)`. For `x` of shape `[..., M, K]` and `y` of shape
    `[..., K, N]`, both results have shape `[..., M]`, and the leading axes broadcast as they do in `torch.matmul`.
    Scores are rounded to the operands' dtype before they are compared, and the first of equal ones wins.

    Args:
        x: The left factor, in a real floating dtype.
        y: The right factor, in the same dtype.
        mask: A bool tensor that broadcasts to the scores `[..., M, N]`. A score counts where it is true. A row in
            which no score counts gives `-inf`, and passes no gradient.

    Returns:
        A named tuple of `values`, which are differentiable, and int64 `indices`.

    Example:
        >>> x = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> y = torch.tensor([[1.0, 5.0, 3.0], [4.0, 6.0, 2.0]])
        >>> values, indices = torchops.matmul_max(x, y, mask=torch.tensor([True, False, True]))
        >>> values, indices
        (tensor([3., 4.]), tensor([2, 0]))
    """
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Computes the cross-entropy loss of a linear layer, and stores only a chunk of the logits at a time.

    With `input` of shape `[..., K]`, `linear_weight` of shape `[C, K]` and `target` of shape `[...]`, it computes::

        logits = logit_scale * linear(input, linear_weight, linear_bias)
        logits = softcap * tanh(logits / softcap)  # unless softcap is None
        loss = cross_entropy(logits, target)  # with the classes along the last axis

    The forward may already work out the gradients, so evaluate under `torch.no_grad()`.

    Args:
        input: The hidden states, in a real floating dtype.
        linear_weight: The layer's weight, with a row for each of the `C` classes.
        target: The class indices, in int64. Probabilities of shape `[..., C]` are taken too, but then all the logits
            are stored.
        linear_bias: The layer's bias, of shape `[C]`.
        weight: A weight for each class, of shape `[C]`.
        reduction: `"mean"`, `"sum"` or `"none"`.
        ignore_index: The target that adds nothing to the loss. `None` stands for -100.
        label_smoothing: The share of each target, from 0 to 1, that is spread evenly over all the classes.
        logit_scale: A finite constant that multiplies the logits, such as the inverse of a temperature.
        softcap: A positive bound that the scaled logits approach smoothly, as in Gemma 2.

    Returns:
        The loss, which is a scalar or, for `reduction="none"`, has shape `[...]`. It is fp32 if `input` has a half
        dtype, and otherwise has `input`'s dtype.

    Example:
        >>> hidden, head = torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.tensor([[2.0, 0.0], [0.0, 2.0], [0.0, 0.0]])
        >>> target = torch.tensor([0, 2])
        >>> torchops.linear_cross_entropy(hidden, head, target, reduction="none")
        tensor([0.2395, 2.2395])
        >>> torchops.linear_cross_entropy(hidden, head, target, logit_scale=0.5, softcap=30.0)
        tensor(1.0514)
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
        logit_scale=logit_scale,
        softcap=softcap,
    )


@register_flop_formula(ops.matmul_max)
def _score_flops(x: Shape, y: Shape, *rest: Any, out_shape: Sequence[Shape], **options: Any) -> int:
    return product_flops(x, out_shape[0]) * y[-1]


@register_flop_formula(ops._adjusted_max)
def _adjusted_score_flops(x: Shape, y: Shape, *rest: Any, out_shape: Sequence[Shape], **options: Any) -> int:
    finds_ties = rest[-1]
    return (1 + finds_ties) * product_flops(x, out_shape[0]) * y[-1]


@register_flop_formula(ops.matmul_max_grad)
def _chosen_row_flops(
    x: Shape, y: Shape, indices: Shape, grad: Shape, output_mask: Sequence[bool] = (True, True), **options: Any
) -> int:
    return sum(output_mask) * product_flops(x, grad)


@register_flop_formula(ops._token_losses)
def _token_loss_flops(x: Shape, weights: Shape, *rest: Any, **options: Any) -> int:
    wanted = rest[6]
    return (1 + wanted[0] + wanted[1]) * product_flops(x, (x[0], weights[0]))
