"""What a rewrite is, and what it can learn of the nodes in Dynamo's graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from torchops._stand_ins import meta_tensor


@dataclass(frozen=True)
class Proposal:
    """A verdict, and the call that then takes the node's place. Inductor drops the nodes that this leaves unused."""

    taken: bool
    reason: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rewrite:
    name: str  # which `only=` takes
    spellings: tuple[Any, ...]  # functions, and the names of Tensor's methods
    propose: Callable[..., Proposal | None]  # takes the node, then torch's arguments; None if a pattern does not match


def value_of(node: Node) -> Any:
    """A node's result, or the first of several."""
    value = node.meta.get("example_value")
    return value[0] if isinstance(value, tuple) and value else value


def is_plain(node: object) -> bool:
    """Whether it is a strided tensor that no subclass or torch.func transform wraps."""
    value = value_of(node) if isinstance(node, Node) else None
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def hints(value: Tensor) -> list[Any]:
    """The sizes, strides and offset that are expected. Reading a hint adds no guard."""
    return [n if isinstance(n, int) else n.node.hint for n in (*value.shape, *value.stride(), value.storage_offset())]


def stand_in(operand: Node, result: Tensor) -> Tensor:
    """A meta tensor of the expected layout, as autocast leaves it."""
    value = value_of(operand)
    numbers = hints(value)
    sizes, strides = numbers[: value.dim()], numbers[value.dim() : -1]
    meta = meta_tensor(sizes, strides, numbers[-1], value.dtype).to(result.dtype)
    return meta.requires_grad_(value.requires_grad and result.requires_grad)


def spelled(function: Any, *others: Any) -> tuple[Any, ...]:
    return function, function.__name__, getattr(Tensor, function.__name__), *others


MATMUL = spelled(torch.matmul, torch.linalg.matmul, operator.matmul, operator.imatmul, "__matmul__")
BMM = spelled(torch.bmm)


def was_written(operand: Node) -> bool:
    """An inference tensor has no version counter, so it may have been."""
    return bool(value_of(operand).is_inference() or value_of(operand)._version)


def obstacle(node: Node, factors: Sequence[Any], addend: Node | None = None) -> str | None:
    """Why a product cannot be weighed, if it cannot."""
    if not all(map(is_plain, factors)) or not (addend is None or is_plain(addend)):
        return "a tensor is sparse, nested or a subclass"
    result = value_of(node)
    # Torch may save a copy of an operand where we save the operand.
    if result.requires_grad and any(map(was_written, factors)):
        return "an operand is written to"
    if any(None in hints(value_of(t)) for t in factors):
        return "a size depends on the data"
    return None
