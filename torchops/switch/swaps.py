"""Tries one of our operators in a node's place, on meta tensors, and asks for its verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from torchops._compat import hint, is_overload, storage_of, tree_map_only
from torchops._library import ops
from torchops.diagnostics.stand_ins import meta_tensor
from torchops.ops.declaration import Operator
from torchops.switch.nodes import Effects, is_plain, value_of

# What an operator raises for arguments that it does not take.
_REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)


@dataclass
class Swap:
    """A verdict, and the call that then takes the node's place. Inductor drops the nodes that this leaves unused."""

    taken: bool
    reason: str
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    snapshots: dict[Node, list[int]] = field(default_factory=dict)  # operands to be saved as copies, and their orders

    def apply(self, node: Node) -> None:
        with node.graph.inserting_before(node):
            copies = {t: node.graph.call_function(ops._snapshot.default, (t, o)) for t, o in self.snapshots.items()}
        node.op, node.target = "call_function", self.op
        node.args, node.kwargs = map_arg((self.args, self.kwargs), lambda operand: copies.get(operand, operand))


class Unsuitable(Exception):
    """Says why a node cannot be weighed."""


def _hints(numbers: Any) -> list[int]:
    found = [number for number in map(hint, numbers) if number is not None]
    if len(found) != len(numbers):
        raise Unsuitable("a size depends on the data")
    return found


def _layout(t: Tensor) -> tuple[Any, ...]:
    sizes = _hints(t.shape)
    return t.dtype, sizes, [stride for size, stride in zip(sizes, _hints(t.stride()), strict=True) if size > 1]


class Trial:
    """Stand-ins for the operands of a call that may replace `node`."""

    def __init__(self, node: Node, effects: Effects) -> None:
        self._node, self._effects = node, effects
        # A later `detach_` would hide that the result needed a gradient.
        self.records = value_of(node).requires_grad or effects.may_be_written(node, after=node)
        self._operands: dict[int, tuple[Node, Tensor]] = {}
        self._unshared: list[Tensor] = []

    def stand_in(self, operand: Node, dtype: torch.dtype | None = None) -> Tensor:
        """A meta tensor of the expected layout, after any cast."""
        if not is_plain(operand):
            raise Unsuitable("an argument is computed, sparse, nested or a subclass")
        # Where torch saves a copy, or nothing, we may save the operand.
        if self.records and self._effects.may_be_written(operand, after=self._node):
            raise Unsuitable("an operand is written to")
        value = value_of(operand)
        (offset,) = _hints([value.storage_offset()])
        meta = meta_tensor(_hints(value.shape), _hints(value.stride()), offset, value.dtype)
        meta = (meta.conj() if value.is_conj() else meta).to(dtype or value.dtype).detach()
        if meta.dtype != value.dtype or not self._effects.is_shared(operand):
            self._unshared.append(meta)
        self._operands[storage_of(meta)] = operand, meta
        return meta.requires_grad_(value.requires_grad and self.records)

    def _node_of(self, meta: Tensor) -> Node:
        operand, own = self._operands.get(storage_of(meta), (None, None))
        if operand is None or own is not meta:
            raise Unsuitable("our operator takes other tensors")
        return operand

    def judge(self, op: Any, *args: Any, similar_calls: int = 1, **kwargs: Any) -> Swap:
        """Our operator has to accept the stand-ins, and to lay its result out as the graph expects."""
        expected = value_of(self._node)
        verdict = getattr(torch.ops.torchops_verdicts, op.overloadpacket.__name__)
        try:
            with torch.no_grad():
                result = op(*args, **kwargs)
            taken, reason, kept = verdict(expected.device, similar_calls, self._unshared, *args, **kwargs)
        except _REFUSALS:
            raise Unsuitable("our operator does not take these arguments") from None
        if _layout(result[0] if isinstance(result, tuple) else result) != _layout(expected):
            taken, reason = False, "torch lays its result out otherwise"
        swap = Swap(taken, reason, op, *tree_map_only(Tensor, self._node_of, (args, kwargs)))
        for view, copy in zip(kept[::2], kept[1::2], strict=True):
            operand, meta = self._operands[storage_of(view)]
            steps = {old: new for n, old, new in zip(view.shape, view.stride(), copy.stride(), strict=True) if n > 1}
            swap.snapshots[operand] = sorted(range(meta.dim()), key=lambda d: -steps.get(meta.stride(d), 0))
        return swap


class _Captured(BaseException):
    pass


class _Capture(TorchFunctionMode):
    """Stops a public function at its call of a registered operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_overload(func) and func.namespace == "torchops":
            raise _Captured(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def swap_call(node: Node, effects: Effects, operator: Operator) -> Swap | None:
    """The public function has torch's signature, and so turns the node's arguments into our operator's."""
    if "out" in node.kwargs:
        return None
    trial, dtype = Trial(node, effects), value_of(node).dtype

    def stand_in(operand: Node) -> Tensor:
        is_cast = (
            dtype in (torch.float16, torch.bfloat16) and is_plain(operand) and value_of(operand).is_floating_point()
        )
        return trial.stand_in(operand, dtype if is_cast else None)

    args, kwargs = map_arg((node.args, node.kwargs), stand_in)
    try:
        with _Capture():
            operator.function(*args, **kwargs)
    except _Captured as call:
        op, args, kwargs = call.args
        return trial.judge(op, *args, **kwargs, **operator.switch_options)
    except _REFUSALS:
        pass  # it has an option that our function lacks
    return None
