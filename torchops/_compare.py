"""Runs a user's step with stock PyTorch and under the override, and reports what changed."""

from __future__ import annotations

import json
import math
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchops._explain import explain
from torchops._library import ops
from torchops._measure import Step, peak_bytes, table, wall_seconds
from torchops._override import Call, Only, logged, override

FORMAT_VERSION = 1
T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """One operator at one shape. Times are of one call, with its backward if it has one.

    A difference is the largest between two elements, over the largest magnitude on stock's side. The measured
    fields are None for a call that stayed with stock.
    """

    operator: str
    shapes: str
    calls: int
    rerouted: bool
    reason: str
    route: str = "stock"
    stock_seconds: float | None = None
    torchops_seconds: float | None = None
    result_difference: float | None = None
    gradient_difference: float | None = None


@dataclass(frozen=True)
class Report:
    """`difference` is over the tensors that the step returns, and None if it returns none."""

    device: str
    torch_version: str
    rows: tuple[Row, ...]
    stock_seconds: float
    torchops_seconds: float
    stock_peak_bytes: int
    torchops_peak_bytes: int
    difference: float | None

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.torchops_seconds

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        fields = json.loads(Path(path).read_text())
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"{path} is not a report of format version {FORMAT_VERSION}: its version is {version}")
        return cls(**{**fields, "rows": tuple(Row(**row) for row in fields["rows"])})

    def __str__(self) -> str:
        def number(value: float | None, scale: float = 1, form: str = ".1e") -> str:
            return "-" if value is None else format(value * scale, form)

        header = ["operator", "shapes", "route", "calls", "stock ms", "torchops ms", "result diff", "grad diff"]
        rows = [
            [
                row.operator,
                row.shapes,
                row.route if row.rerouted else f"stock: {row.reason}",
                row.calls,
                number(row.stock_seconds, 1e3, ".3f"),
                number(row.torchops_seconds, 1e3, ".3f"),
                number(row.result_difference),
                number(row.gradient_difference),
            ]
            for row in self.rows
        ]
        return (
            f"{table(header, rows, text_columns=3)}\n\n"
            f"step on {self.device}: stock {self.stock_seconds * 1e3:.2f} ms, "
            f"torchops {self.torchops_seconds * 1e3:.2f} ms ({self.speedup:.2f}x)\n"
            f"peak memory: stock {self.stock_peak_bytes / 2**20:.1f} MiB, "
            f"torchops {self.torchops_peak_bytes / 2**20:.1f} MiB\n"
            f"largest relative difference in what the step returns: {number(self.difference)}"
        )


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _difference(ours: list[Tensor], stock: list[Tensor]) -> float | None:
    """NaNs and infinities that agree are no difference, and those that do not are an infinite one."""
    if [t.shape for t in ours] != [t.shape for t in stock]:
        return math.inf
    differences = []
    for a, b in zip(ours, stock, strict=True):
        if b.numel():
            wide = torch.promote_types(b.dtype, torch.float32)
            a, b = a.detach().to(b.device, wide), b.detach().to(wide)
            gap = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).max()
            differences.append(float(gap / b.abs().nan_to_num(0, 0).max()) if gap else 0.0)
    return max(differences, default=None)


def _apply(op: Any, *values: Any) -> Tensor:
    """Calls an operator with all of its arguments in order, and returns its first result."""
    parameters = op._schema.arguments
    positional = sum(not parameter.kwarg_only for parameter in parameters)
    named = {p.name: value for p, value in zip(parameters[positional:], values[positional:], strict=True)}
    return _tensors(op(*values[:positional], **named))[0]


def _replay(call: Call, repeats: int) -> Row:
    """Measures one call on its own, on the values that the step gave it."""
    op = getattr(getattr(torch.ops.aten, call.operator), call.overload or "default")
    values = call.arguments
    leaves = [t for t in _tensors(values) if t.requires_grad]

    def step() -> list[Tensor]:
        out = _apply(op, *values)
        return [out, *(torch.autograd.grad(out, leaves, grad) if leaves else ())]

    with override(()):
        grad = torch.randn_like(_apply(op, *values))
        stock_seconds, stock = wall_seconds(step, repeats), step()
    with override():
        seconds, ours = wall_seconds(step, repeats), step()
    name, *adapted = call.replacement
    plan = explain(partial(_apply, getattr(ops, name).default), *adapted, quiet=True)
    route = "/".join(s.route for s in (plan.steps if leaves else plan.forward))
    differences = _difference(ours[:1], stock[:1]), _difference(ours[1:], stock[1:])
    return Row(call.operator, call.shapes, call.calls, True, call.reason, route, stock_seconds, seconds, *differences)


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


def compare(step: Step, *, only: Only = None, repeats: int = 5, quiet: bool = False) -> Report:
    """Runs `step()` several times with stock PyTorch and under `override(only)`, and prints and returns a Report.

    `step` takes no arguments and must do the same work each time: it clears its own gradients, and updates no
    weights and draws no new batch. Every run starts from the same random state. Return the loss and the gradients,
    in any nesting of lists, tuples and dicts, to have them compared.
    """
    if repeats < 1:
        raise ValueError(f"torchops.compare: repeats must be at least 1, but it is {repeats}")
    ours_on = list(only) if only is not None and not isinstance(only, str) else only

    def on_both_sides(measure: Callable[[], T]) -> list[T]:
        results = []
        for selection in ((), ours_on):
            with _same_random_state(), override(selection):
                results.append(measure())
        return results

    with _same_random_state(), override(ours_on), logged(keep_arguments=True) as calls:
        seen = _tensors(step())
    cuda = any(t.is_cuda for t in seen + _tensors([call.arguments for call in calls])) or (
        not seen and torch.cuda.is_initialized()
    )
    del seen
    with _same_random_state(), torch.enable_grad():
        rows = [
            _replay(call, repeats)
            if call.arguments
            else Row(call.operator, call.shapes, call.calls, call.rerouted, call.reason)
            for call in calls
        ]
    calls.clear()
    rows.sort(key=lambda row: (-row.calls * (row.stock_seconds or 0), -row.calls))

    stock, ours = on_both_sides(lambda: [t.detach().to("cpu", copy=True) for t in _tensors(step())])
    stock_peak, peak = on_both_sides(lambda: peak_bytes(step, cuda))
    # The sides take turns, because a GPU slows as it warms.
    rounds = [on_both_sides(lambda: wall_seconds(step, 1)) for _ in range(repeats)]
    stock_seconds, seconds = map(statistics.median, zip(*rounds, strict=True))
    device = torch.cuda.get_device_name() if cuda else "the CPU"
    report = Report(
        device, str(torch.__version__), tuple(rows), stock_seconds, seconds, stock_peak, peak, _difference(ours, stock)
    )
    if not quiet:
        print(report)
    return report
