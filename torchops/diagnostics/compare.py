"""Runs a user's step with stock PyTorch and under the override, and reports what changed."""

from __future__ import annotations

import numbers
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._compat import is_wrapped, keystr, schema_of, tree_flatten_with_path, tree_leaves, tree_map_only
from torchops.diagnostics.difference import difference, largest_difference
from torchops.diagnostics.explain import explain
from torchops.diagnostics.first_run import Saved, first_run, state_of
from torchops.diagnostics.measure import Step, peak_bytes, same_random_state, wall_seconds
from torchops.diagnostics.profile import break_down
from torchops.diagnostics.report import Report, Row
from torchops.diagnostics.tally import Tally
from torchops.switch.log import Call
from torchops.switch.scopes import Only, override


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _copy_of(leaf: Any) -> Tensor | None:
    """A step may return buffers that its next run writes to."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biufc":
        return torch.from_numpy(leaf.copy())
    if isinstance(leaf, numbers.Real):
        return torch.tensor(float(leaf), dtype=torch.float64, device="cpu")
    return None


def _snapshot(step: Step) -> tuple[dict[str, Tensor], str | None]:
    """Copies of the tensors, arrays and numbers that a step returns, and if there are none, why."""
    leaves, _ = tree_flatten_with_path(step())
    copies = {f"result{keystr(path)}": copy for path, leaf in leaves if (copy := _copy_of(leaf)) is not None}
    kinds = sorted({type(leaf).__name__ for _, leaf in leaves if leaf is not None})
    why = f"compare cannot look inside the {' or '.join(kinds)} that the step returns"
    return copies, None if copies else why if kinds else "the step returns nothing"


def _apply(op: Any, *values: Any) -> Tensor:
    """Calls an operator with all of its arguments in order, and returns a result that is unique."""
    parameters = schema_of(op).arguments
    positional = sum(not parameter.kwarg_only for parameter in parameters)
    named = {p.name: value for p, value in zip(parameters[positional:], values[positional:], strict=True)}
    results, name = _tensors(op(*values[:positional], **named)), op.overloadpacket.__name__
    if name in ("linalg_eig", "linalg_eigvals"):
        return results[0].abs().sort().values
    # These give singular vectors or a sign first, and qr may give an empty Q.
    is_second = name.endswith(("svd", "slogdet")) or (name == "linalg_qr" and results[0].numel() == 0)
    return results[1 if is_second else 0]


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
        try:
            step()
        except RuntimeError:  # Torch has no gradient for some forms, such as qr's mode "r".
            leaves.clear()
        stock_seconds, stock = wall_seconds(step, repeats), step()
    with override():
        seconds, ours = wall_seconds(step, repeats), step()
    plan = explain(
        partial(_apply, op), *(values if leaves else tree_map_only(Tensor, Tensor.detach, values)), quiet=True
    )
    route = "/".join(s.route for s in (plan.steps if leaves else plan.forward) if s.route not in ("torchops", "stock"))
    differences = largest_difference(ours[:1], stock[:1]), largest_difference(ours[1:], stock[1:])
    return Row(call.operator, call.shapes, call.calls, True, call.reason, route, stock_seconds, seconds, *differences)


def _row(made_by: str, call: Call, repeats: int) -> Row:
    # A tensor that torch.func has wrapped means nothing outside its transform.
    if call.arguments and not any(map(is_wrapped, _tensors(call.arguments))):
        return replace(_replay(call, repeats), made_by=made_by)
    route = "stock" if not call.rerouted else "compiled" if call.compiled else "torchops"
    return Row(call.operator, call.shapes, call.calls, call.rerouted, call.reason, route, made_by=made_by)


@dataclass
class _Side:
    """The step with the switch in one position."""

    step: Step
    only: Only
    state: Saved
    weights: Saved
    peak: int = 0
    seconds: list[float] = field(default_factory=list)

    @contextmanager
    def active(self) -> Iterator[None]:
        self.state.restore()
        self.weights.restore()
        with same_random_state(), override(self.only):
            yield

    def snapshot(self) -> tuple[dict[str, Tensor], str | None]:
        with self.active():
            return _snapshot(self.step)

    def weigh(self, cuda: bool) -> None:
        with self.active():
            self.peak = peak_bytes(self.step, cuda)

    def time(self) -> None:
        with self.active():
            self.seconds.append(wall_seconds(self.step, 1))


def _measure(stock: _Side, ours: _Side, repeats: int) -> Report:
    step = stock.step
    expected, unchecked = stock.snapshot()
    with stock.active():
        spent = break_down(step)
    if spent.compiled:
        # What was compiled earlier may have had the switch on. Two runs let CUDA graphs be recorded.
        torch.compiler.reset()
        stock.snapshot()
        expected, _ = stock.snapshot()
        with stock.active():
            spent = break_down(step)
    cuda = spent.cuda or any(t.is_cuda for t in expected.values())
    noise = difference(stock.snapshot()[0], expected)
    stock.weigh(cuda)
    try:
        if spent.compiled:
            for _ in range(repeats):
                stock.time()
            torch.compiler.reset()
        # A compiled step's buffers are reused, so its calls cannot be kept for replaying.
        tally = Tally(keep_arguments=not spent.compiled)
        with ours.active(), tally.counting():
            step()
        with same_random_state(), torch.enable_grad():
            rows = [_row(made_by, call, repeats) for made_by, call in tally.calls]
        del tally
        found = difference(ours.snapshot()[0], expected)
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
    return Report(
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
        tuple(stock.seconds),
        tuple(ours.seconds),
        unchecked,
        len(stock.weights.pairs),
    )


def compare(
    step: Callable[..., Any], *args: Any, only: Only = None, repeats: int = 5, quiet: bool = False, **kwargs: Any
) -> Report:
    """Runs a step or a model several times with stock PyTorch and under the switch, and reports what changed.

    A *step* is a function with no arguments, such as one iteration of training, and is run as it is. It has to do the
    same work each time: it clears its own gradients and draws no new batch. The tensors, arrays and numbers that it
    returns are compared, in any nesting of lists, tuples and dicts. If it changes the weights that it differentiates,
    as an optimizer does, they are put back before each run and left as the first run made them.

    A *model* is a module, or any function that is given inputs. It is run forward and backward, and its results and
    the gradients of all tensors that require grad are compared. If the result is a dict that has a "loss", only that
    is differentiated. Its inputs, and the buffers of the modules that it is given or names, are put back before each
    run and afterwards, and the gradients are left as they were. A function that runs its own backward pass gets no
    other, so it has to clear its gradients and to return them, as a step does.

    Every run starts from the same random state. If compiled code is called, it is compiled anew for each side, and
    `torch.compiler.reset()` is called last.

    Args:
        step: The step or the model. It is run about `4 * repeats + 8` times.
        *args: The model's inputs.
        only: The families or operators to reroute, as for `override`.
        repeats: How often each side is timed. More repeats narrow the spread.
        quiet: Whether to return the report without printing it.
        **kwargs: The model's named inputs.

    Returns:
        A `Report` of the times, the peak memory, the differences and every call that was rerouted.

    Example:
        >>> def best_scores(queries, keys):
        ...     return (queries @ keys).amax(-1)
        >>> queries, keys = torch.randn(8, 1, 16, 32, requires_grad=True), torch.randn(24, 32, 40)
        >>> report = torchops.compare(best_scores, queries, keys, quiet=True)
        >>> sorted(row.operator for row in report.rows if row.rerouted)
        ['amax', 'matmul']
        >>> report.difference < 1e-5
        True
    """
    if not callable(step):
        raise TypeError(f"torchops.compare: give a step, or a model and its inputs, but got a {type(step).__name__}")
    if repeats < 1:
        raise ValueError(f"torchops.compare: repeats must be at least 1, but it is {repeats}")
    only = only if only is None or isinstance(only, str) else list(only)
    override(only)  # refuses an unknown name before anything runs

    state, weights = state_of(step, args, kwargs), Saved([])
    try:
        with same_random_state(), override(()):
            whole, weights = first_run(step, args, kwargs)
        report = _measure(_Side(whole, (), state, weights), _Side(whole, only, state, weights), repeats)
    finally:
        state.restore()
        weights.restore()
    if not quiet:
        print(report)
    return report
