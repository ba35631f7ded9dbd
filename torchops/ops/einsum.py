"""`einsum`, with torch's signature."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import torch
import torch.backends.opt_einsum
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torchops._compat import hint
from torchops._library import fragment, ops
from torchops.ops.declaration import declare
from torchops.ops.products import Shape

_einsum = ops.einsum.default
_LABELS = string.ascii_uppercase + string.ascii_lowercase
_BACKEND: Any = torch.backends.opt_einsum
_UNKNOWN_SIZE = 1024  # for one that depends on the data


def _term(sublist: Sequence[Any]) -> str:
    if any(label is not ... and not 0 <= label < len(_LABELS) for label in sublist):
        raise ValueError(f"torchops.einsum: a subscript in {sublist} is not within the valid range [0, {len(_LABELS)})")
    return "".join("..." if label is ... else _LABELS[label] for label in sublist)


@functools.lru_cache(1024)
def _search(equation: str, shapes: tuple[tuple[int, ...], ...], strategy: str) -> list[int]:
    pairs, _ = _BACKEND.get_opt_einsum().contract_path(equation, *shapes, shapes=True, optimize=strategy)
    return [index for pair in pairs for index in pair]


def _expected(size: int | torch.SymInt) -> int:
    """Any order is right at every size, so a symbol's hint will do, and reading that adds no guard."""
    expected = hint(size)
    return _UNKNOWN_SIZE if expected is None else expected


def _path(equation: str, operands: Sequence[Tensor]) -> list[int]:
    """The order of the products that torch would take. Empty for left to right."""
    if not (_BACKEND.enabled and _BACKEND.is_available()):
        return []
    return _search(equation, tuple(tuple(map(_expected, t.shape)) for t in operands), _BACKEND.strategy)


fragment.impl("_einsum_path", _path, "CompositeExplicitAutograd")


@declare("products", "torch.einsum")
def einsum(*args: Any) -> Tensor:
    """Multiplies tensors and sums over the axes that an equation names, as `torch.einsum` does.

    The equation gives each axis a letter. `"bik,bkj->bij"` means `out[b, i, j] = sum_k x[b, i, k] * y[b, k, j]`: a
    letter that the result lacks is summed over. `...` stands for any further axes, and an axis of size 1 broadcasts.
    Three operands or more are multiplied in pairs, in the order that `torch.einsum` would take.

    Args:
        *args: An equation and then the operands, or an equation and a list of them. In torch's other form, each operand
            is followed by a list of integers that label its axes, and a last list may label the result's.

    Returns:
        A tensor with an axis for each letter after `->`. Without an arrow, those are the letters that appear once, in
        alphabetical order.

    Example:
        >>> queries, documents = torch.ones(2, 5, 16), torch.ones(30, 7, 16)
        >>> torchops.einsum("qid,pjd->qpij", queries, documents).shape
        torch.Size([2, 30, 5, 7])
    """
    if len(args) < 2:
        raise ValueError("torchops.einsum: give an equation and its operands, or an operand and its subscripts")
    if isinstance(args[0], Tensor):
        result = f"->{_term(args[-1])}" if len(args) % 2 else ""
        return einsum(",".join(map(_term, args[1::2])) + result, *args[:-1:2])
    equation, *operands = args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        return einsum(equation, *operands[0])
    return _einsum(equation, operands)


@register_flop_formula(ops._contract)
def _contraction_flops(x: Shape, y: Shape, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return 2 * math.prod(torch.broadcast_shapes(x, y, out_shape))


@register_flop_formula(ops._contract_grad)
def _gradient_flops(x: Shape, y: Shape, grad: Shape, *rest: Any, **options: Any) -> int:
    return 4 * math.prod(torch.broadcast_shapes(x, y, grad))
