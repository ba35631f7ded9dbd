"""Runs a user's step with stock PyTorch and under the override, and reports what changed."""

from __future__ import annotations

import random
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._compat import keystr, schema_of, tree_flatten_with_path, tree_leaves
from torchops.diagnostics.difference import difference, largest_difference
from torchops.diagnostics.explain import explain
from torchops.diagnostics.measure import Step, peak_bytes, wall_seconds
from torchops.diagnostics.profile import break_down
from torchops.diagnostics.report import Report, Row
from torchops.switch.log import Call, logged
from torchops.switch.scopes import Only, override


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _snapshot(step: Step) -> dict[str, Tensor]:
    """Copies of what a step returns, which may be buffers that its next run writes to."""
    leaves, _ = tree_flatten_with_path(step())
    return {f"result{keystr(path)}": leaf.detach().clone() for path, leaf in leaves if isinstance(leaf, Tensor)}


def _apply(op: Any, *values: Any) -> Tensor:
    """Calls an operator with all of its arguments in order, and returns a result that is unique."""
    parameters = schema_of(op).arguments
    positional = sum(not parameter.kwarg_only for parameter in parameters)
    named = {p.name: value for p, value in zip(parameters[positional:], values[positional:], strict=True)}
    results, name = _tensors(op(*values[:positional], **named)), op.overloadpacket.__name__
    if name in ("linalg_eig", "linalg_eigvals"):
        return results[0].abs().sort().values
    return results[1 if name == "_linalg_svd" else 0]


def _replay(call: Call, repeats: int) -> Row:
    """Measures one call on its own, on the values that the step gave it."""
    op = getattr(getattr(torch.ops.aten, call.operator), call.overload or "default")
    # Copies, for a call that writes to an argument.
    values = [v.clone() if schema_of(op).is_mutable and isinstance(v, Tensor) else v for v in call.arguments]
    leaves = [t for t in _tensors(values) if t.requires_grad]

    def step() -> list[Tensor]:
        out = _apply(op, *values)
        return [out, *(torch.autograd.grad(out, leaves, grad) if leaves else ())]

    with override(()):
        grad = torch.randn_like(_apply(op, *values))
        stock_seconds, stock = wall_seconds(step, repeats), step()
    with override():
        seconds, ours = wall_seconds(step, repeats), step()
    plan = explain(partial(_apply, op), *values, quiet=True)
    route = "/".join(s.route for s in (plan.steps if leaves else plan.forward) if s.route not in ("torchops", "stock"))
    differences = largest_difference(ours[:1], stock[:1]), largest_difference(ours[1:], stock[1:])
    return Row(call.operator, call.shapes, call.calls, True, call.reason, route, stock_seconds, seconds, *differences)


def _row(call: Call, repeats: int) -> Row:
    if call.arguments:
        return _replay(call, repeats)
    route = "stock" if not call.rerouted else "compiled" if call.compiled else "torchops"
    return Row(call.operator, call.shapes, call.calls, call.rerouted, call.reason, route)


@contextmanager
def _same_random_state() -> Iterator[None]:
    """Leaves torch's, Python's and NumPy's global generators as it found them."""
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


@dataclass
class _Side:
    """The step with the switch in one position."""

    step: Step
    only: Only
    peak: int = 0
    seconds: list[float] = field(default_factory=list)

    @contextmanager
    def active(self) -> Iterator[None]:
        with _same_random_state(), override(self.only):
            yield

    def snapshot(self) -> dict[str, Tensor]:
        with self.active():
            return _snapshot(self.step)

    def weigh(self, cuda: bool) -> None:
        with self.active():
            self.peak = peak_bytes(self.step, cuda)

    def time(self) -> None:
        with self.active():
            self.seconds.append(wall_seconds(self.step, 1))


def compare(step: Step, *, only: Only = None, repeats: int = 5, quiet: bool = False) -> Report:
    """Runs `step()` several times with stock PyTorch and under `override(only)`, and prints and returns a Report.

    `step` takes no arguments and must do the same work each time: it clears its own gradients, and updates no
    weights and draws no new batch. Every run starts from the same random state. Return the loss and the gradients,
    in any nesting of lists, tuples and dicts, to have them compared.

    If the step calls compiled code, that is compiled anew for each side, and `torch.compiler.reset()` is called last.
    """
    if repeats < 1:
        raise ValueError(f"torchops.compare: repeats must be at least 1, but it is {repeats}")
    stock = _Side(step, ())
    ours = _Side(step, only if only is None or isinstance(only, str) else list(only))
    override(ours.only)  # refuses an unknown name before anything runs

    expected = stock.snapshot()
    with stock.active():
        spent = break_down(step)
    if spent.compiled:
        # What was compiled earlier may have had the switch on. Two runs let CUDA graphs be recorded.
        torch.compiler.reset()
        stock.snapshot()
        expected = stock.snapshot()
        with stock.active():
            spent = break_down(step)
    cuda = spent.cuda or any(t.is_cuda for t in expected.values())
    noise = difference(stock.snapshot(), expected)
    stock.weigh(cuda)
    try:
        if spent.compiled:
            for _ in range(repeats):
                stock.time()
            torch.compiler.reset()
        # A compiled step's buffers are reused, so its calls cannot be kept for replaying.
        with ours.active(), logged(keep_arguments=not spent.compiled) as calls:
            step()
        with _same_random_state(), torch.enable_grad():
            rows = [_row(call, repeats) for call in calls]
        calls.clear()
        found = difference(ours.snapshot(), expected)
        del expected
        ours.weigh(cuda)
        # The sides take turns where they can, because a GPU slows as it warms.
        for side in ([ours] if spent.compiled else [stock, ours]) * repeats:
            side.time()
    finally:
        if spent.compiled:
            torch.compiler.reset()

    stock_seconds = statistics.median(stock.seconds)
    largest = sorted(spent.others.items(), key=lambda item: -item[1])[:4]
    report = Report(
        torch.cuda.get_device_name() if cuda else "the CPU",
        str(torch.__version__),
        tuple(sorted(rows, key=lambda row: (-row.calls * (row.stock_seconds or 0), -row.calls))),
        stock_seconds,
        statistics.median(ours.seconds),
        stock.peak,
        ours.peak,
        found.overall,
        found.worst_tensor,
        found.worst,
        noise.overall,
        spent.covered / spent.total if spent.total else None,
        tuple((name, seconds / spent.total) for name, seconds in largest if seconds >= spent.total / 100),
        min(spent.total / stock_seconds, 1.0) if spent.cuda else None,
        spent.compiled,
    )
    if not quiet:
        print(report)
    return report
