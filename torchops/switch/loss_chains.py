"""A linear layer, whatever keeps its logits a function of each row, and a loss or a log-probability of them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchops._compat import example_of, set_example
from torchops._library import ops
from torchops.logits import LogitMap, selects_rows
from torchops.switch.links import (
    arguments_of,
    both_ways,
    constant_factor,
    is_link,
    is_lossless_cast,
    is_product_link,
    readers,
    same_sizes,
    trial_of,
)
from torchops.switch.nodes import Effects, is_plain, storages_of, value_of
from torchops.switch.swaps import Swap, Trial, Unsuitable

GATHER, SUM, MEAN = both_ways("gather"), both_ways("sum"), both_ways("mean")
_RESHAPES = both_ways("view", "contiguous", "reshape", "flatten", "squeeze", "unsqueeze")
_TANH = (*both_ways("tanh"), F.tanh)
_LOG_SOFTMAX = (*both_ways("log_softmax"), F.log_softmax)


@dataclass(frozen=True)
class _Logits:
    layer: Node
    map: LogitMap = field(default_factory=LogitMap)
    slices: tuple[Any, ...] = ()  # the indices that select rows, in turn
    is_reshaped: bool = False
    is_normalised: bool = False  # by log_softmax


def _is_reshape(node: Node) -> bool:
    """Whether it keeps the elements and their order. `view` can also change their type."""
    return node.target in _RESHAPES and value_of(node).dtype == value_of(node.args[0]).dtype  # type: ignore[arg-type]


def _is_basic(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, int | slice) for part in parts)


def _normalises_classes(node: Node) -> bool:
    before, after = value_of(node.args[0]), value_of(node)  # type: ignore[arg-type]
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    keeps_precision = after.dtype in (before.dtype, torch.promote_types(before.dtype, torch.float32))
    return node.target in _LOG_SOFTMAX and dim in (-1, after.dim() - 1) and keeps_precision


def _logits_of(node: Any) -> _Logits | None:
    """What a link has of a linear layer's logits, if it has their classes along its last axis."""
    if not is_link(node) or not node.args:
        return None
    if node.target is F.linear:
        return None if node.kwargs else _Logits(node)
    scaled = constant_factor(node)
    operand = scaled[0] if scaled else node.args[0]
    is_known = node.target in (*_RESHAPES, *_TANH, *_LOG_SOFTMAX, operator.getitem)
    if not (scaled or is_known or is_lossless_cast(node)) or (logits := _logits_of(operand)) is None:
        return None
    before, after = value_of(operand), value_of(node)
    if not same_sizes(before.shape[-1:], after.shape[-1:]) or "out" in node.kwargs:
        return None
    if is_lossless_cast(node) or _is_reshape(node):
        return replace(logits, is_reshaped=logits.is_reshaped or not same_sizes(before.shape, after.shape))
    if node.target is operator.getitem:
        index = node.args[1]
        is_slice = not logits.is_reshaped and _is_basic(index) and selects_rows(index, before.dim())
        return replace(logits, slices=(*logits.slices, index)) if is_slice else None
    if logits.is_normalised:
        return None
    if scaled:
        return replace(logits, map=logits.map.times(scaled[1]))
    if node.target in _TANH:
        return replace(logits, map=logits.map.tanh()) if logits.map.outer is None else None
    return replace(logits, is_normalised=True) if _normalises_classes(node) else None


# Takes the trial, and stand-ins for the layer's input, weight and bias. Returns our operator and its arguments up to
# the types.
_Arguments = Callable[[Trial, Tensor, Tensor, Tensor | None], tuple[Any, ...]]


def _judge(node: Node, effects: Effects, logits: _Logits, arguments: _Arguments) -> Swap:
    layer, graph = logits.layer, node.graph
    trial, dtype = trial_of(layer, node, effects), value_of(layer).dtype
    if effects.checkpointed and trial.records:
        raise Unsuitable("a checkpoint would compute its gradients twice")
    x, head, bias = (*layer.args, None)[:3]
    if not is_plain(x):
        raise Unsuitable("the layer's input is sparse, nested or a subclass")
    heads = [storages_of(other.args[1:2]) for other in graph.find_nodes(op="call_function", target=F.linear)]
    # The rows are selected from the layer's input instead.
    rows: list[Any] = [x]
    for index in logits.slices:
        with graph.inserting_before(node):
            rows.append(graph.call_function(operator.getitem, (rows[-1], index)))
        set_example(rows[-1], value_of(rows[-2])[map_arg(index, example_of)])
    swap = None
    try:
        op, *leading = arguments(trial, *(t and trial.stand_in(t, dtype) for t in (rows[-1], head, bias)))  # type: ignore[arg-type]
        trailing = dtype, value_of(node).dtype, *logits.map.scale_and_cap()
        swap = trial.judge(op, *leading, *trailing, similar_calls=heads.count(storages_of(layer.args[1:2])))  # type: ignore[arg-type]
        return swap
    finally:
        for unused in () if swap and swap.taken else reversed(rows[1:]):
            graph.erase_node(unused)


def loss_of_linear(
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
    """`cross_entropy` with class indices, or `nll_loss` after `log_softmax`."""
    logits = _logits_of(input)
    if logits is None or size_average is not None or reduce is not None or not is_plain(target):
        return None
    if value_of(input).dim() != 2 or value_of(target).is_floating_point():
        return None
    if node.target is F.nll_loss and not logits.is_normalised:
        return None

    def arguments(trial: Trial, x: Tensor, head: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        tensors = x, head, trial.stand_in(target), bias, weight and trial.stand_in(weight)
        return ops._flat_cross_entropy.default, *tensors, reduction, ignore_index, label_smoothing

    return _judge(node, effects, logits, arguments)


@dataclass(frozen=True)
class _Terms:
    """Each row's log-probability of its target, times a constant and perhaps times a tensor."""

    logits: _Logits
    targets: Node
    multiplier: float = 1.0
    factors: Any = None


def _gathered(node: Node) -> _Terms | None:
    if (given := arguments_of(node, "input", "dim", "index")) is None:
        return None
    input, dim, index = given
    logits = _logits_of(input)
    if logits is None or not logits.is_normalised or not is_plain(index):
        return None
    sizes = value_of(input).shape
    takes_one_of_each_row = dim in (-1, len(sizes) - 1) and same_sizes(value_of(node).shape, (*sizes[:-1], 1))
    return _Terms(logits, index) if takes_one_of_each_row else None


def _terms_of(node: Any) -> _Terms | None:
    if not is_link(node):
        return None
    if node.target in GATHER:
        return _gathered(node)
    if (scaled := constant_factor(node)) and (terms := _terms_of(scaled[0])):
        return replace(terms, multiplier=terms.multiplier * scaled[1])
    if node.args and is_plain(node.args[0]) and (is_lossless_cast(node) or _is_reshape(node)):
        return _terms_of(node.args[0])
    if not is_product_link(node):
        return None
    first, second = (value_of(t) for t in node.args)
    if not same_sizes(first.shape, second.shape) or first.device != second.device:
        return None
    for own, factors in (node.args, node.args[::-1]):
        keeps_precision = value_of(node).dtype in (value_of(own).dtype, torch.float32)
        if keeps_precision and not value_of(factors).requires_grad and (terms := _terms_of(own)):
            return replace(terms, factors=factors) if terms.factors is None else None
    return None


def _judge_terms(node: Node, effects: Effects, terms: _Terms, reduction: str) -> Swap:
    def arguments(trial: Trial, x: Tensor, head: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        tensors = x, head, trial.stand_in(terms.targets), bias, terms.factors and trial.stand_in(terms.factors)
        return ops._log_likelihood.default, *tensors, reduction, terms.multiplier

    return _judge(node, effects, terms.logits, arguments)


def total_log_likelihood(node: Node, effects: Effects, input: Any) -> Swap | None:
    """The sum or the mean of all the gathered log-probabilities, whose gradient can be worked out in the forward."""
    terms = _terms_of(input)
    return _judge_terms(node, effects, terms, "sum" if node.target in SUM else "mean") if terms else None


def _ends_in_total(node: Node) -> bool:
    while _terms_of(node):
        (node,) = readers(node)
        if node.target in SUM + MEAN:
            return len(node.args) + len(node.kwargs) == 1
    return False


def log_likelihoods(node: Node, effects: Effects, input: Any, dim: Any, index: Any) -> Swap | None:
    """`log_softmax`, and `gather` of one class from each row."""
    terms = _gathered(node)
    return _judge_terms(node, effects, terms, "none") if terms and not _ends_in_total(node) else None
