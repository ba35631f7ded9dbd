"""Finds the two products round a softmax, which Inductor may fuse into one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch.fx import Node

from torchops.ops.declaration import OPERATORS, spelled
from torchops.switch.nodes import is_plain, value_of

_SOFTMAX = spelled("torch.softmax", "torch.Tensor.softmax", "torch.nn.functional.softmax")
_USERS, _INPUTS = attrgetter("users"), attrgetter("all_input_nodes")


def _products() -> tuple[Any, ...]:
    return OPERATORS["matmul"].spellings + OPERATORS["bmm"].spellings


def _reaches(start: Node, neighbours: Callable[[Node], Iterable[Node]], targets: tuple[Any, ...]) -> list[Node]:
    """The calls of `targets` that only scaling, masking, casts, views and dropout lie between."""
    found, frontier, elements = [], {start}, value_of(start).numel()
    for _ in range(8):
        frontier = {other for node in frontier for other in neighbours(node) if is_plain(other)}
        found += [node for node in frontier if node.target in targets]
        frontier = {n for n in frontier if n.target not in _products() and str(value_of(n).numel()) == str(elements)}
    return found


def is_attention(node: Node) -> bool:
    batches = {str(value_of(t).shape[:-2]) for t in node.all_input_nodes}
    if node.target not in _products() or value_of(node).dim() <= 2 or len(batches) != 1:
        return False
    if any(_reaches(softmax, _USERS, _products()) for softmax in _reaches(node, _USERS, _SOFTMAX)):
        return True
    weights = node.all_input_nodes[0]
    softmaxes = [weights] if weights.target in _SOFTMAX else _reaches(weights, _INPUTS, _SOFTMAX)
    return any(_reaches(softmax, _INPUTS, _products()) for softmax in softmaxes)
