"""Chains of calls that become one operator of ours, where nothing else reads what lies between them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from torchops._library import ops
from torchops._rewrites.nodes import (
    BMM,
    MATMUL,
    Proposal,
    Rewrite,
    hints,
    is_plain,
    obstacle,
    spelled,
    stand_in,
    value_of,
    was_written,
)

_MULTIPLY = spelled(torch.mul, operator.mul, torch.multiply, "multiply", "__mul__")
_RESHAPES = ("view", "contiguous", *spelled(torch.reshape), *spelled(torch.flatten))
_CASTS = ("float", "double", "to")
# A smaller intermediate than this stays in a GPU's cache, and is not worth our launches.
_LARGE = 2**24


def _is_link(node: Any, targets: tuple[Any, ...]) -> bool:
    """Whether it is a call of one of these, whose result is read once and never written."""
    return is_plain(node) and node.target in targets and len(node.users) == 1 and value_of(node)._version == 0


def _hindrance(node: Node, operands: Sequence[Any]) -> str | None:
    """The operands are now read where the chain ends, so a write in between would reach them."""
    reason = obstacle(node, operands)
    return "an operand is written to" if reason is None and any(map(was_written, operands)) else reason


def _is_large(node: Node) -> bool:
    return math.prod(size or 0 for size in hints(value_of(node))[: value_of(node).dim()]) >= _LARGE


def _sum_of_product(node: Node, input: Any, dim: Any, keepdim: bool = False) -> Proposal | None:
    """`(x * y).sum(dim)`, where the factors broadcast against each other."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not (_is_link(input, _MULTIPLY) and len(input.args) == 2 and all(map(is_plain, input.args))):
        return None
    if not dims or not all(isinstance(d, int) for d in dims):
        return None
    result, reason, taken = value_of(node), _hindrance(node, input.args), False
    if reason is None:
        x, y = (stand_in(t, result)[(None,) * (value_of(input).dim() - value_of(t).dim())] for t in input.args)
        if x.shape == y.shape:
            return None
        taken, reason = ops._decide_compiled_sum(x, y, dims, result.device)
    return Proposal(taken, reason, ops._multiply_sum.default, (*input.args, dims, keepdim, result.dtype))


def _as_einsum(product: Any) -> tuple[Any, ...] | None:
    """The equation and the two operands of a product."""
    if not _is_link(product, (torch.einsum, F.linear, *MATMUL, *BMM, *spelled(torch.mm))) or product.kwargs:
        return None
    args = tuple(arg for arg in product.args if arg is not None)
    if product.target is not torch.einsum:
        args = ("...k,jk->...j" if product.target is F.linear else "...ik,...kj->...ij", *args)
    elif isinstance(args[-1], list | tuple):
        args = (*args[:-1], *args[-1])
    return args if len(args) == 3 and isinstance(args[0], str) and all(map(is_plain, args[1:])) else None


def _max_of_product(node: Node, input: Any, dim: Any, keepdim: bool = False) -> Proposal | None:
    """A product, perhaps `.masked_fill(hidden, -inf)`, and `.max(dim)`."""
    product, hidden = input, []
    if _is_link(input, spelled(torch.masked_fill)) and input.args[2:] == (-math.inf,):
        product, hidden = input.args[0], [input.args[1]]
    if not isinstance(dim, int) or (found := _as_einsum(product)) is None:
        return None
    equation, *factors = found
    result, reason, taken = value_of(node), _hindrance(node, (*factors, *hidden)), False
    args = (equation, *factors, *(hidden or [None]), dim, keepdim, result.dtype)
    if reason is None:
        mask = stand_in(hidden[0], value_of(hidden[0])) if hidden else None
        routes = _routes(result.device, equation, *(stand_in(t, result) for t in factors), mask, *args[4:])
        if not routes:
            return None
        # Without the fused kernel, the gain is in the backward.
        taken = _is_large(input) and (routes == ["fused"] or result.requires_grad)
        reason = "its scores need not be stored" if taken else "nothing to gain"
    return Proposal(taken, reason, ops._einsum_max.default, args)


def _routes(device: torch.device, *args: Any) -> list[str]:
    """Of `_einsum_max` on meta tensors. There are none if it refuses them."""
    if not ops._can_run_on(device):
        return []
    ops._listen(str(device))
    try:
        ops._einsum_max(*args)
    except (RuntimeError, IndexError):
        ops._stop_listening()
        return []
    return list(ops._stop_listening()[1])


def _keeps_logits(link: Any) -> bool:
    """Whether it is a view that keeps the classes last, or a cast that loses nothing."""
    if not _is_link(link, _RESHAPES + _CASTS) or not link.args or not is_plain(link.args[0]):
        return False
    before, after = value_of(link.args[0]), value_of(link)
    widens = link.target in _CASTS and after.dtype == torch.float32 and before.itemsize == 2
    same_classes = after.dim() > 1 and str(after.shape[-1]) == str(before.shape[-1])
    return same_classes and after.device == before.device and (widens or after.dtype == before.dtype)


def _loss_of_linear(
    node: Node,
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Proposal | None:
    """`linear`, any casts and views, and `cross_entropy` with class indices."""
    layer = input
    while _keeps_logits(layer):
        layer = layer.args[0]
    if not _is_link(layer, (F.linear,)) or layer.kwargs or size_average is not None or reduce is not None:
        return None
    x, matrix, *rest = layer.args
    bias = rest[0] if rest else None
    operands = [t for t in (x, matrix, target, bias, weight) if t is not None]
    if not all(map(is_plain, operands)) or isinstance(ignore_index, Node) or isinstance(label_smoothing, Node):
        return None
    ranks = [value_of(t).dim() for t in (input, matrix, target)], bias is None or value_of(bias).dim() == 1
    if ranks != ([2, 2, 1], True) or value_of(target).dtype != torch.int64 or not ops._can_run_on(value_of(x).device):
        return None
    # The targets and the classes' weights are read where they were.
    reason = _hindrance(node, [t for t in (x, matrix, bias) if t is not None])
    taken = reason is None and _is_large(input) and (reduction != "none" or not value_of(node).requires_grad)
    types = value_of(layer).dtype, value_of(node).dtype
    args = (x, matrix, target, bias, weight, reduction, ignore_index, float(label_smoothing), *types)
    reason = reason or ("its logits need not be stored" if taken else "nothing to gain")
    return Proposal(taken, reason, ops._flat_cross_entropy.default, args)


REWRITES = (
    Rewrite("einsum", spelled(torch.sum), _sum_of_product),
    Rewrite("matmul_max", spelled(torch.max), _max_of_product),
    Rewrite("linear_cross_entropy", (F.cross_entropy,), _loss_of_linear),
)
