"""The links of a chain of calls.

A chain's operands are read where it ends, and in that place's modes. So nothing else may read its links, and every node
from its first to its last has to be known to be pure.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from torchops.ops.declaration import spelled
from torchops.switch.nodes import Effects, is_plain, value_of
from torchops.switch.swaps import Trial, Unsuitable


def both_ways(*names: str) -> tuple[Any, ...]:
    """As functions of torch and as methods."""
    return spelled(*(f"{owner}.{name}" for name in names for owner in ("torch", "torch.Tensor")))


MULTIPLY = both_ways("mul", "multiply", "__mul__") + spelled("operator.mul")
DIVIDE = both_ways("div", "divide", "true_divide") + spelled("operator.truediv")
NEGATE = both_ways("neg", "negative") + spelled("operator.neg")
CASTS = ("float", "double", "to")


def readers(node: Node) -> list[Node]:
    """The nodes that read its values, and not only its sizes."""
    return [
        user
        for user in node.users
        if user.target not in ("size", "dim", "numel") and not (user.target is getattr and user.args[1] == "shape")
    ]


def is_plain_call(node: Any) -> bool:
    """Its target alone does not tell, since a checkpoint's input is named after the method that made it."""
    return is_plain(node) and node.op in ("call_function", "call_method")


def is_link(node: Any) -> bool:
    """Whether it is a call whose result is read once."""
    return is_plain_call(node) and len(readers(node)) == 1


def is_product_link(node: Any) -> bool:
    """Whether it is a link that multiplies two tensors, element by element, into a new one."""
    is_product = is_link(node) and node.target in MULTIPLY and not node.kwargs
    return is_product and len(node.args) == 2 and all(map(is_plain, node.args))


def arguments_of(node: Node, *names: str) -> list[Any] | None:
    """None unless it is given just these, by place or by these names. Torch also takes NumPy's names, as in `axis=`."""
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return [given[name] for name in names] if given.keys() == set(names) else None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def same_sizes(first: Any, second: Any) -> bool:
    """Symbolic sizes are compared as they are written, which adds no guard."""
    return list(map(str, first)) == list(map(str, second))


def constant_factor(node: Any) -> tuple[Any, float] | None:
    """If it multiplies one operand by a finite constant: those two."""
    found = None
    if node.target in NEGATE and len(node.args) == 1:
        found = node.args[0], -1.0
    elif node.target in MULTIPLY and len(node.args) == 2:
        found = next(((t, c) for t, c in (node.args, node.args[::-1]) if is_number(c)), None)
    elif node.target in DIVIDE and len(node.args) == 2 and is_number(node.args[1]) and node.args[1] != 0:
        found = node.args[0], 1 / node.args[1]
    return (found[0], float(found[1])) if found and not node.kwargs and math.isfinite(found[1]) else None


def is_lossless_cast(node: Node) -> bool:
    """Whether it keeps its operand's type, or widens a half type to fp32."""
    if node.target not in CASTS or not is_plain(node.args[0]):
        return False
    before, after = value_of(node.args[0]), value_of(node)  # type: ignore[arg-type]
    widens = after.dtype == torch.float32 and before.dtype in (torch.float16, torch.bfloat16)
    return after.device == before.device and (widens or after.dtype == before.dtype)


def trial_of(first: Node, last: Node, effects: Effects, own_writes: Collection[Node] = ()) -> Trial:
    """`own_writes` are links that write in place, to nothing but an earlier link."""
    if not effects.is_pure_between(first, last, own_writes):
        raise Unsuitable("a mode may change, or a tensor be written to, within the chain")
    return Trial(last, effects)
