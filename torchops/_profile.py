"""Where a step's time goes, by torch's profiler."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from torchops._measure import Step, profiled

# Torch's operators that the switch can take, and the autograd nodes of those whose backward is made of other ones.
_COVERED = {
    *(f"aten::{name}" for name in ("matmul", "linear", "mm", "bmm", "addmm", "baddbmm", "einsum")),
    *(f"aten::{name}" for name in ("sum", "mean", "nansum", "amax", "amin", "logsumexp")),
    *(f"aten::{name}" for name in ("linalg_solve_triangular", "triangular_solve", "cholesky_solve")),
    *(f"aten::linalg_{name}_ex" for name in ("cholesky", "inv", "solve")),
    *(f"{name}Backward0" for name in ("Amax", "Amin", "Max", "Min", "Nansum", "Mean", "Logsumexp")),
    *(f"{name}Backward0" for name in ("LinalgSolveTriangular", "TriangularSolve", "CholeskySolve")),
    *(f"Linalg{name}ExBackward0" for name in ("Cholesky", "Inv", "Solve")),
    *("MaxBackward1", "MinBackward1", "MeanBackward1"),
}


@dataclass(frozen=True)
class Breakdown:
    """Seconds in kernels on a GPU, and otherwise in operators."""

    covered: float
    others: dict[str, float]
    compiled: bool
    cuda: bool

    @property
    def total(self) -> float:
        return self.covered + sum(self.others.values())


def _is_covered(event: Any) -> bool:
    # With a second tensor, max and min are other operators.
    reduces = event.name in ("aten::max", "aten::min") and len(event.input_shapes) != 2
    return reduces or event.name in _COVERED or event.name.startswith("torchops::")


def break_down(step: Step) -> Breakdown:
    events = profiled(step, torch.cuda.is_initialized(), record_shapes=True).events()
    cuda = any(event.kernels for event in events)
    covered, compiled = 0.0, False
    others: dict[str, float] = defaultdict(float)
    for event in events:
        compiled |= event.name.startswith("Torch-Compiled Region")
        microseconds = sum(kernel.duration for kernel in event.kernels) if cuda else event.self_cpu_time_total
        lineage = [event]
        while lineage[-1].cpu_parent is not None:
            lineage.append(lineage[-1].cpu_parent)
        operators = [ancestor.name for ancestor in lineage if "::" in ancestor.name and " " not in ancestor.name]
        if any(map(_is_covered, lineage)):
            covered += microseconds / 1e6
        elif operators:
            others[operators[-1].removeprefix("aten::")] += microseconds / 1e6
        elif any("Compiled" in ancestor.name for ancestor in lineage):
            others["compiled kernels"] += microseconds / 1e6
        elif cuda:
            others[event.name] += microseconds / 1e6
    return Breakdown(covered, {name: seconds for name, seconds in others.items() if seconds}, compiled, cuda)
