"""Chains of calls that become one operator of ours.

A chain's operands are then read where it ends, and in that place's modes. So nothing else may read its links, and
every node from its first to its last has to be known to be pure.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from torchops._library import ops
from torchops.ops.declaration import OPERATORS, spelled
from torchops.switch.nodes import Effects, is_plain, storages_of, value_of
from torchops.switch.swaps import Swap, Trial, Unsuitable, swap_call


def _both_ways(*names: str) -> tuple[Any, ...]:
    return spelled(*(f"{owner}.{name}" for name in names for owner in ("torch", "torch.Tensor")))


_MULTIPLY = _both_ways("mul", "multiply", "__mul__") + spelled("operator.mul")
_RESHAPES = _both_ways("view", "contiguous", "reshape", "flatten")
_CASTS = ("float", "double", "to")


def _is_link(node: Any, targets: tuple[Any, ...]) -> bool:
    """Whether it is a call of one of these, whose result is read once."""
    return is_plain(node) and node.target in targets and len(node.users) == 1


def _trial(first: Node, last: Node, effects: Effects) -> Trial:
    if not effects.is_pure_between(first, last):
        raise Unsuitable("a mode may change, or a tensor be written to, within the chain")
    return Trial(last, effects)


def _sum_of_product(node: Node, effects: Effects, input: Any, dim: Any, keepdim: bool = False) -> Swap | None:
    """`(x * y).sum(dim)`, where the factors broadcast against each other."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not (_is_link(input, _MULTIPLY) and len(input.args) == 2 and all(map(is_plain, input.args))):
        return None
    shapes = {str(value_of(t).shape) for t in input.args}
    if not dims or not all(isinstance(d, int) for d in dims) or len(shapes) == 1:
        return None
    trial, dtype = _trial(input, node, effects), value_of(node).dtype
    return trial.judge(ops._multiply_sum.default, *(trial.stand_in(t, dtype) for t in input.args), dims, keepdim, dtype)


def _as_einsum(product: Any) -> tuple[Any, ...] | None:
    """The declaration, the equation and the two operands of a product."""
    names = [
        name for name in ("einsum", "linear", "matmul", "bmm", "mm") if _is_link(product, OPERATORS[name].spellings)
    ]
    if not names or product.kwargs:
        return None
    args = tuple(arg for arg in product.args if arg is not None)
    if names[0] != "einsum":
        args = ("...k,jk->...j" if names[0] == "linear" else "...ik,...kj->...ij", *args)
    elif isinstance(args[-1], list | tuple):
        args = (*args[:-1], *args[-1])
    return (OPERATORS[names[0]], *args) if len(args) == 3 and isinstance(args[0], str) else None


def _max_of_product(node: Node, effects: Effects, input: Any, dim: Any, keepdim: bool = False) -> Swap | None:
    """A product, perhaps `.masked_fill(hidden, -inf)`, and `.max(dim)`."""
    product, hidden = input, None
    if _is_link(input, _both_ways("masked_fill")) and input.args[2:] == (-math.inf,):
        product, hidden = input.args[:2]
    if not isinstance(dim, int) or (found := _as_einsum(product)) is None:
        return None
    operator, equation, x, y = found
    trial, dtype = _trial(product, node, effects), value_of(node).dtype
    operands = trial.stand_in(x, dtype), trial.stand_in(y, dtype), hidden and trial.stand_in(hidden)
    swap = trial.judge(ops._einsum_max.default, equation, *operands, dim, keepdim, dtype)
    if swap.taken and trial.records:
        # We save both factors. Torch saves each only for the other's gradient, and may save a copy.
        unsaved = [t for t, other in ((x, y), (y, x)) if not value_of(other).requires_grad and effects.is_shared(t)]
        alone = swap_call(product, effects, operator)
        swap.snapshots = {t: [] for t in unsaved} | (alone.snapshots if alone else {})
    return swap


def _keeps_logits(link: Any) -> bool:
    """Whether it is a view that keeps the classes last, or a cast that loses nothing."""
    if not _is_link(link, _RESHAPES + _CASTS) or not link.args or not is_plain(link.args[0]):
        return False
    before, after = value_of(link.args[0]), value_of(link)
    widens = link.target in _CASTS and after.dtype == torch.float32 and before.itemsize == 2
    same_classes = after.dim() > 1 and str(after.shape[-1]) == str(before.shape[-1])
    return same_classes and after.device == before.device and (widens or after.dtype == before.dtype)


def _layer_of(logits: Any) -> Node | None:
    while _keeps_logits(logits):
        logits = logits.args[0]
    return logits if _is_link(logits, (F.linear,)) and not logits.kwargs else None


def _loss_of_linear(
    node: Node,
    effects: Effects,
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Swap | None:
    """`linear`, any casts and views, and `cross_entropy` with class indices."""
    layer = _layer_of(input)
    if layer is None or size_average is not None or reduce is not None or not is_plain(target):
        return None
    if value_of(input).dim() != 2 or value_of(target).is_floating_point():
        return None
    trial, dtypes = _trial(layer, node, effects), (value_of(layer).dtype, value_of(node).dtype)
    if effects.checkpointed and trial.records:
        raise Unsuitable("a checkpoint would compute its gradients twice")
    x, head, bias = (t and trial.stand_in(t, dtypes[0]) for t in (*layer.args, None)[:3])  # type: ignore[arg-type]
    losses = node.graph.find_nodes(op="call_function", target=F.cross_entropy)
    layers = [other for loss in losses if (other := _layer_of(loss.args[0] if loss.args else loss.kwargs["input"]))]
    heads = [storages_of(other.args[1:2]) for other in (layer, *layers)]  # type: ignore[arg-type]
    return trial.judge(
        ops._flat_cross_entropy.default,
        *(x, head, trial.stand_in(target), bias, weight and trial.stand_in(weight)),
        *(reduction, ignore_index, label_smoothing, *dtypes),
        similar_calls=heads[1:].count(heads[0]),
    )


# By the target of its last call: a chain's name in the switch, and what takes that node and torch's arguments.
CHAINS: dict[Any, tuple[str, Callable[..., Swap | None]]] = {F.cross_entropy: ("linear_cross_entropy", _loss_of_linear)}
CHAINS.update(dict.fromkeys(_both_ways("sum"), ("einsum", _sum_of_product)))
CHAINS.update(dict.fromkeys(_both_ways("max"), ("matmul_max", _max_of_product)))
