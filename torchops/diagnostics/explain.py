"""Shows the plans that a call would run, by making the call on meta tensors while the planners report."""

from __future__ import annotations

import importlib
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._compat import COMPILER_MODULE, around_backward, meta_autocast_as, tree_leaves, tree_map_only
from torchops._library import ops
from torchops.diagnostics.backward import Passes, is_step, module_of
from torchops.diagnostics.closures import variables_restored
from torchops.diagnostics.measure import same_random_state
from torchops.diagnostics.meta_kernels import meta_kernels
from torchops.diagnostics.stand_ins import StandIns, needs_values
from torchops.diagnostics.uncovered import REASON, watching_uncovered

# The routes of the steps that are verdicts on torch's own calls.
_VERDICTS = ("torchops", "stock")
# What `explain` registers with torch holds for the whole process.
_lock = threading.RLock()


@dataclass(frozen=True)
class Step:
    """How one result is computed, or what the switch makes of one of torch's own calls.

    Attributes:
        result: The result's name, such as "out" or "dx". For a call of torch's, the operator and its shapes.
        route: The name of the route that computes it. For a call of torch's, "torchops" or "stock".
        detail: The sizes that the route sees. For a call of torch's, the reason for the verdict.
        copied_bytes: The size of the operands that are copied first.
        scratch_bytes: The temporary memory that the step takes.
        shared_bytes: The shared memory of a block, for the routes that can ask for more than 48 KiB.
    """

    result: str
    route: str
    detail: str
    copied_bytes: int
    scratch_bytes: int
    shared_bytes: int = 0

    def __str__(self) -> str:
        costs = (("copies", self.copied_bytes), ("scratch", self.scratch_bytes))
        memory = "".join(f"; {label} {size:,} bytes" for label, size in costs if size)
        return f"{self.result}: {self.route} ({self.detail}){memory}"


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. `explanation["dx"]` is the step that computes that result.

    Attributes:
        device: The device that the plans are for.
        forward: The steps of the forward pass, in order.
        backward: The steps of the backward pass, in order.
    """

    device: str
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]

    @property
    def steps(self) -> tuple[Step, ...]:
        """The forward steps, and then the backward ones."""
        return self.forward + self.backward

    @property
    def copied_bytes(self) -> int:
        """The size of all the copies, forward and backward."""
        return sum(step.copied_bytes for step in self.steps)

    def __getitem__(self, result: str) -> Step:
        return {step.result: step for step in self.steps}[result]

    def __str__(self) -> str:
        lines = [f"forward   {step}" for step in self.forward]
        lines += [f"backward  {step}" for step in self.backward if step.route != "stock"]
        # They belong to forward calls that are listed already, as the two bmm calls of a matmul's gradient do.
        if left := Counter(step.result.split()[0] for step in self.backward if step.route == "stock"):
            calls = ", ".join(f"{number} {name}" for name, number in left.items())
            lines.append(f"backward  the rest is stock's own: {calls}")
        if verdicts := [step.route for step in self.forward if step.route in _VERDICTS]:
            within = sum(step.route == "torchops" for step in self.backward)
            lines.append(
                f"the switch would take {verdicts.count('torchops')} of {len(verdicts)} calls"
                + (f", and {within} within backward passes" if within else "")
            )
        return "\n".join([f"plan for {self.device}", *(lines or ["no call that torchops would compute or judge"])])


def _resolve(op: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(op):
        return op
    if not isinstance(op, str):
        raise TypeError(
            f"torchops.explain: give an operator, its name, a model or a step, but got a {type(op).__name__}"
        )
    found = getattr(importlib.import_module("torchops"), op, None) or getattr(ops, op, None)
    if not callable(found):
        raise ValueError(f"torchops.explain: there is no operator named {op!r}")
    return found


def _target(device: str | torch.device) -> str:
    """The name of a known GPU, or of a device that is present."""
    known: list[str] = ops._gpu_names()
    name = str(device)
    kind = name.partition(":")[0]
    if kind == "meta" or (kind == "cuda" and not torch.cuda.is_available()):
        return "H100"
    if kind not in ("cpu", "cuda") and name not in known:
        raise ValueError(f"torchops.explain: there are plans for cpu, cuda, {', '.join(known)}, not for {name}")
    return name


@contextmanager
def recording(device: str) -> Iterator[list[Step]]:
    """Yields a list that, when the block ends, holds the steps that operators issued on meta tensors."""
    steps: list[Step] = []
    ops._install_hooks()
    ops._start_recording(device)
    try:
        yield steps
    except (RuntimeError, TypeError) as error:
        if not needs_values(error):
            raise
        raise RuntimeError(
            "torchops.explain computes no values, and this call needs one. Use torchops.compare"
        ) from error
    finally:
        steps.extend(Step(*row) for row in ops._stop_recording())


class _Recorder:
    """Sorts this thread's steps into forward and backward, and adds the calls that torchops does not cover."""

    def __init__(self, target: str) -> None:
        self._target, self._thread = target, threading.get_ident()
        self.forward: list[Step] = []
        self.backward: list[Step] = []
        self.passes = Passes()
        self._current = self.forward

    @contextmanager
    def active(self, stand_ins: StandIns) -> Iterator[None]:
        in_backward = partial(self._in_backward, stand_ins)
        with recording(self._target), around_backward(in_backward), watching_uncovered(self._add_uncovered):
            yield
            self._flush()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._flush()
        try:
            yield
        finally:
            ops._start_recording(self._target)

    def _flush(self) -> None:
        self._current.extend(Step(*row) for row in ops._stop_recording())
        ops._start_recording(self._target)

    def _add_uncovered(self, operator: str, shapes: str, _: bool) -> None:
        if threading.get_ident() == self._thread:
            self._flush()
            self._current.append(Step(f"{operator} {shapes}", "stock", REASON, 0, 0))

    @contextmanager
    def _in_backward(self, stand_ins: StandIns, roots: Any, retain_graph: bool) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            yield
            return
        self.passes.note(roots, retain_graph)
        self._flush()
        outer, self._current = self._current, self.backward
        try:
            # Hooks, custom functions and checkpoints run the user's code here too.
            with stand_ins:
                yield
        finally:
            self._flush()
            self._current = outer


def _record(
    function: Callable[..., Any], args: Any, kwargs: Any, target: str, differentiate_all: bool, has_tensors: bool
) -> _Recorder:
    module, as_step = module_of(function), is_step(function, args, kwargs)
    records_graph = torch.is_grad_enabled() or not as_step
    device_type, recorder = "cpu" if target.startswith("cpu") else "cuda", _Recorder(target)
    stand_ins = StandIns(device_type, not has_tensors, recorder.paused)
    with (
        _lock,
        meta_kernels(device_type == "cuda"),
        meta_autocast_as(device_type),
        torch.inference_mode(False),
        torch.set_grad_enabled(records_graph),
        same_random_state(),
        variables_restored(function, tree_leaves((args, kwargs)), stand_ins.of),
        # Nothing can have been compiled unless the compiler has been imported, which takes seconds.
        torch.compiler.set_stance("force_eager") if COMPILER_MODULE in sys.modules else nullcontext(),
        stand_ins.modules_restored(),
        recorder.active(stand_ins),
    ):
        args, kwargs = tree_map_only(Tensor, lambda tensor: stand_ins.of(tensor, differentiate_all), (args, kwargs))
        if module is not None:
            stand_ins.enter(module)
        with stand_ins:
            results = function(*args, **kwargs)
        flat = tree_leaves(results)
        if outputs := [] if as_step else [flat[i] for i in recorder.passes.remaining(results) if flat[i].is_meta]:
            torch.autograd.backward(outputs, [output.new_empty(output.shape) for output in outputs])
    return recorder


def explain(
    op: str | Callable[..., Any],
    *args: Any,
    device: str | torch.device | None = None,
    quiet: bool = False,
    **kwargs: Any,
) -> Explanation:
    """Shows how torchops would compute a call, a model or a step, without computing it.

    Each operator of torchops gets a line for each of its kernels and copies. Each of torch's own products, reductions
    and calls of linear algebra gets a line that says what the switch would do with it, and why. The code runs once,
    on meta tensors, so it cannot read a floating value, as `loss.item()` does. The checks of `torch.distributions` are
    taken to pass, an optimizer updates nothing, and compiled code is explained as it would run in eager mode.

    A *model* is a module, or any function that is given inputs. Its backward pass is planned too, for a contiguous
    incoming gradient, and for the tensors that require grad, or for all of them if none does. If the result is a dict
    that has a "loss", only that is differentiated. A *step* is a function with no arguments, and is taken as it is.

    Args:
        op: An operator, its name, a model or a step.
        *args: Its inputs, which may be meta tensors.
        device: The device to plan for. It may also be a GPU that is not present: "T4", "A100", "L4", "RTX 4090",
            "H100", "H20", "B200" or "RTX 5090". The default is the device of the first input or parameter. For a step
            it is "cuda" if the program has used the GPU, and otherwise "cpu". Meta tensors, and "cuda" where there is
            no GPU, get an H100's plans.
        quiet: Whether to return the explanation without printing it.
        **kwargs: Its named inputs.

    Returns:
        An `Explanation`, which holds a `Step` for each result and for each verdict.

    Example:
        >>> q = torch.empty(16, 8, 8, 16, 128, dtype=torch.bfloat16, device="meta")
        >>> k = torch.empty(16, 8, 1, 128, 4096, dtype=torch.bfloat16, device="meta")  # shared by 8 heads
        >>> plan = torchops.explain(torchops.matmul, q, k)
        plan for cuda (H100)
        forward   out: blas (batch=128 m=128 n=4096 k=128)
        backward  dx: wgmma (batch=128 m=128 n=4096 k=128)
        backward  dy: wgmma (in the same kernel)
        >>> plan["out"].route, plan.copied_bytes
        ('blas', 0)
    """
    function = _resolve(op)
    module = module_of(function)
    parameters = [] if module is None else list(module.parameters())
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)] + parameters
    if not tensors and isinstance(op, str):
        raise ValueError("torchops.explain: pass the operator's tensors after it")
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        raise ValueError("torchops.explain: run a lazy module once first, so that its parameters have shapes")
    target = _target(device or (tensors[0].device if tensors else "cuda" if torch.cuda.is_initialized() else "cpu"))

    differentiate_all = bool(tensors) and not any(tensor.requires_grad for tensor in tensors)
    try:
        recorder = _record(function, args, kwargs, target, differentiate_all, bool(tensors))
    except RuntimeError as error:
        # Nobody asked for these gradients, so it is no error that torch has none.
        if not (
            differentiate_all
            and re.search("differentia|derivative for|requires grad is|modified by an inplace", str(error))
        ):
            raise
        recorder = _record(function, args, kwargs, target, False, True)

    label = target if target.startswith(("cpu", "cuda")) else f"cuda ({target})"
    explanation = Explanation(label, tuple(recorder.forward), tuple(recorder.backward))
    if not quiet:
        print(explanation)
    return explanation
