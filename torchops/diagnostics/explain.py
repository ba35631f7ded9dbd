"""Shows the plans that a call would run, by making the call on meta tensors while the planners report."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchops._compat import tree_leaves, tree_map_only
from torchops._library import ops
from torchops.diagnostics.stand_ins import StandIns


@dataclass(frozen=True)
class Step:
    """How one result is computed, or, with the route "torchops" or "stock", what the switch makes of a torch call."""

    result: str
    route: str
    detail: str
    copied_bytes: int
    scratch_bytes: int
    shared_bytes: int = 0  # of a block, for the routes that can ask for more than 48 KiB

    def __str__(self) -> str:
        costs = (("copies", self.copied_bytes), ("scratch", self.scratch_bytes))
        memory = "".join(f"; {label} {size:,} bytes" for label, size in costs if size)
        return f"{self.result}: {self.route} ({self.detail}){memory}"


@dataclass(frozen=True)
class Explanation:
    """The steps of one call. `explanation["dx"]` is the step that computes that result."""

    device: str
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.forward + self.backward

    @property
    def copied_bytes(self) -> int:
        return sum(step.copied_bytes for step in self.steps)

    def __getitem__(self, result: str) -> Step:
        return {step.result: step for step in self.steps}[result]

    def __str__(self) -> str:
        lines = [f"forward   {step}" for step in self.forward] + [f"backward  {step}" for step in self.backward]
        return "\n".join([f"plan for {self.device}", *(lines or ["nothing to compute"])])


def _resolve(op: str | Callable[..., Any]) -> Callable[..., Any]:
    if callable(op):
        return op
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
    except RuntimeError as error:
        if "meta tensor" not in str(error).lower():
            raise
        raise RuntimeError(
            "torchops.explain computes no values, and this call needs one. Use torchops.compare"
        ) from error
    finally:
        steps.extend(Step(*row) for row in ops._stop_recording())


def explain(
    op: str | Callable[..., Any],
    *args: Any,
    device: str | torch.device | None = None,
    quiet: bool = False,
    **kwargs: Any,
) -> Explanation:
    """Prints and returns the plans for `op(*args, **kwargs)` and its backward, computing nothing.

    `op` is an operator, its name, a module, or any function. Each of torch's own calls gets a line that says what the
    switch would do with it, and why. The gradients are those of the tensors that require grad, or of all if none
    does, for a contiguous incoming gradient. The plans are for the tensors' device unless `device` names another,
    or one of the GPUs that need not be present: "T4", "A100", "L4", "RTX 4090", "H100", "H20", "B200" or "RTX 5090".
    Meta tensors, and "cuda" where there is no GPU, get an H100's plans.
    """
    function = _resolve(op)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not tensors:
        raise ValueError("torchops.explain: pass the operator's tensors after it")
    target = _target(device or tensors[0].device)

    owner = getattr(function, "__self__", function)
    parameters = list(owner.parameters()) if isinstance(owner, torch.nn.Module) else []
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        raise ValueError("torchops.explain: run a lazy module once first, so that its parameters have shapes")
    differentiate_all = not any(tensor.requires_grad for tensor in (*tensors, *parameters))
    stand_ins = StandIns("cpu" if target.startswith("cpu") else "cuda")
    with torch.inference_mode(False), torch.enable_grad(), stand_ins.modules_restored():
        args, kwargs = tree_map_only(Tensor, lambda tensor: stand_ins.of(tensor, differentiate_all), (args, kwargs))
        if isinstance(owner, torch.nn.Module):
            stand_ins.enter(owner)
        with recording(target) as forward, stand_ins:
            results = function(*args, **kwargs)
        outputs = [t for t in tree_leaves(results) if isinstance(t, Tensor) and t.requires_grad and t.is_meta]
        with recording(target) as backward:
            if outputs:
                torch.autograd.backward(outputs, [output.new_empty(output.shape) for output in outputs])

    label = target if target.startswith(("cpu", "cuda")) else f"cuda ({target})"
    explanation = Explanation(label, tuple(forward), tuple(backward))
    if not quiet:
        print(explanation)
    return explanation
