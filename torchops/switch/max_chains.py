"""A product, any adjustments of its scores, and `max`, `amax` or `argmax` along one axis."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchops.ops.declaration import OPERATORS, spelled
from torchops.switch.links import (
    MULTIPLY,
    arguments_of,
    both_ways,
    constant_factor,
    is_lossless_cast,
    is_number,
    is_plain_call,
    readers,
    trial_of,
)
from torchops.switch.nodes import Effects, is_plain, value_of
from torchops.switch.swaps import Swap, swap_call

_ADD = both_ways("add") + spelled("operator.add")
_SUBTRACT = both_ways("sub", "subtract") + spelled("operator.sub")
_MASKED_FILL, _WHERE = both_ways("masked_fill"), both_ways("where")
# For each call that writes to its first argument, one that returns the same.
_IN_PLACE: dict[Any, Any] = {f"{name}_": name for name in ("mul", "div", "add", "sub", "neg", "masked_fill")}
_IN_PLACE |= zip(
    spelled("operator.imul", "operator.itruediv", "operator.iadd", "operator.isub"),
    ("mul", "div", "add", "sub"),
    strict=True,
)
# Either argument of a link may hold the scores, so the search for their product has to stop somewhere.
_MOST_LINKS = 8


class _Step(NamedTuple):
    """One adjustment, as `_einsum_max` takes it."""

    name: str
    operand: Any = None
    constant: float = 0.0


class _Chain(NamedTuple):
    product: Node
    steps: tuple[_Step, ...] = ()
    writes: tuple[Node, ...] = ()


class _Call(NamedTuple):
    """A node as the call that would return its result in a new tensor."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _fill(name: str, mask: Any, value: Any, dtype: torch.dtype) -> list[_Step] | None:
    """The value is rounded to the scores' type. Torch refuses one that overflows it."""
    if not is_number(value) or (math.isfinite(value) and abs(value) > torch.finfo(dtype).max):
        return None
    return [_Step(name, mask, torch.tensor(value, dtype=dtype, device="cpu").item())]


def _readings(node: Node) -> Iterator[tuple[Any, list[_Step] | None]]:
    """The ways to read a node as adjustments of one of its arguments."""
    call = _Call(_IN_PLACE.get(node.target, node.target), node.args, node.kwargs)
    target, args, dtype = call.target, call.args, value_of(node).dtype
    if is_lossless_cast(node):
        yield args[0], []
    elif scaled := constant_factor(call):
        yield scaled[0], [_Step("scale", None, scaled[1])]
    elif target in _MASKED_FILL and (given := arguments_of(node, "input", "mask", "value")):
        filled, mask, value = given
        yield filled, _fill("masked_fill", mask, value, dtype)
    elif target in _WHERE and len(args) == 3 and not call.kwargs:
        mask, chosen, other = args if target is torch.where else (args[1], args[0], args[2])
        yield chosen, _fill("where", mask, other, dtype)
        yield other, _fill("masked_fill", mask, chosen, dtype)
    elif target in MULTIPLY + _ADD + _SUBTRACT and len(args) == 2 and not call.kwargs:
        name = "mul" if target in MULTIPLY else "add" if target in _ADD else "sub"
        yield args[0], [_Step(name, args[1])]
        if node.target not in _IN_PLACE:
            yield (
                args[1],
                [_Step("scale", None, -1.0), _Step("add", args[0])] if name == "sub" else [_Step(name, args[0])],
            )


def _suits(step: _Step, scores: Any, result: torch.Tensor) -> bool:
    """Whether its operand is another tensor on the scores' device, which torch too would cast to their type."""
    if step.name == "scale":
        return True
    if step.operand is scores or not is_plain(step.operand):
        return False
    value = value_of(step.operand)
    return value.device == result.device and torch.result_type(value, result) == result.dtype


def _adjustments(node: Node) -> Iterator[tuple[Any, tuple[_Step, ...]]]:
    if not is_plain(node) or not value_of(node).is_floating_point():
        return
    for scores, steps in _readings(node):
        if steps is not None and all(_suits(step, scores, value_of(node)) for step in steps):
            yield scores, tuple(steps)


def _as_einsum(product: Node) -> tuple[Any, ...] | None:
    """The declaration, the equation, the two factors and any bias of a product."""
    names = [
        name for name in ("einsum", "linear", "matmul", "bmm", "mm") if product.target in OPERATORS[name].spellings
    ]
    if not names or product.kwargs:
        return None
    args: tuple[Any, ...] = product.args
    if names[0] == "linear":
        args = ("...k,jk->...j", *args, None)[:4]
    elif names[0] != "einsum":
        args = ("...ik,...kj->...ij", *args, None)
    else:
        args = (*args[:-1], *args[-1], None) if isinstance(args[-1], list | tuple) else (*args, None)
    return (OPERATORS[names[0]], *args) if len(args) == 4 and isinstance(args[0], str) else None


def _chain_to(scores: Any, reader: Node, effects: Effects, links: int = _MOST_LINKS) -> _Chain | None:
    """Follows the scores back to their product. Besides `reader`, only earlier adjustments in place may touch them."""
    if not is_plain_call(scores) or links == 0:
        return None
    writes = effects.in_order(user for user in readers(scores) if user is not reader)
    later: list[_Step] = []
    for write in writes:
        if write.target not in _IN_PLACE or write.users or effects.in_order([write, reader])[0] is reader:
            return None
        if (own := next((steps for written, steps in _adjustments(write) if written is scores), None)) is None:
            return None
        later += own
    if _as_einsum(scores):
        return _Chain(scores, tuple(later), tuple(writes))
    for earlier, steps in _adjustments(scores):
        if chain := _chain_to(earlier, scores, effects, links - 1):
            in_place = (scores,) if scores.target in _IN_PLACE else ()
            return _Chain(chain.product, (*chain.steps, *steps, *later), (*chain.writes, *in_place, *writes))
    return None


def max_of_product(op: Any, node: Node, effects: Effects, input: Any, dim: Any, keepdim: bool = False) -> Swap | None:
    """`op` is our operator for the node's reduction."""
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if not isinstance(dim, int) or (chain := _chain_to(input, node, effects)) is None:
        return None
    operator, equation, x, y, bias = _as_einsum(chain.product)  # type: ignore[misc]
    trial, dtype = trial_of(chain.product, node, effects, chain.writes), value_of(chain.product).dtype
    swap = trial.judge(
        op,
        *(equation, trial.stand_in(x, dtype), trial.stand_in(y, dtype), None, dim, keepdim, dtype),
        bias and trial.stand_in(bias, dtype),
        " ".join(step.name for step in chain.steps),
        [step.constant for step in chain.steps],
        [trial.stand_in(step.operand) for step in chain.steps if step.name != "scale"],
        value_of(input).dtype,
    )
    if swap.taken and trial.records:
        # We save both factors. Torch saves each only for the other's gradient, and may save a copy.
        unsaved = [t for t, other in ((x, y), (y, x)) if not value_of(other).requires_grad and effects.is_shared(t)]
        alone = swap_call(chain.product, effects, operator)
        swap.snapshots = {t: [] for t in unsaved} | (alone.snapshots if alone else {})
    return swap
