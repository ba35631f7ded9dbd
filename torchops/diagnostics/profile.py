"""Where a step's time goes, by torch's profiler."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from torchops._compat import BACKWARD_SCOPE, COMPILED_REGION
from torchops.diagnostics.measure import Step, profiled
from torchops.diagnostics.uncovered import COVERED

_COVERED = {f"aten::{name}" for name in COVERED}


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


def _lineage(event: Any) -> list[Any]:
    return [event, *(_lineage(event.cpu_parent) if event.cpu_parent is not None else ())]


def _is_covered(event: Any, makers: dict[tuple[int, int], Any]) -> bool:
    """An autograd node is covered if the operator that made it is."""
    if event.scope == BACKWARD_SCOPE:
        maker = makers.get((event.fwd_thread, event.sequence_nr))
        return maker is not None and any(_is_covered(ancestor, {}) for ancestor in _lineage(maker))
    # With a second tensor, max and min are other operators.
    compares = event.name in ("aten::max", "aten::min") and len(event.input_shapes) == 2
    return (event.name in _COVERED and not compares) or event.name.startswith("torchops::")


def break_down(step: Step) -> Breakdown:
    events = profiled(step, torch.cuda.is_initialized(), record_shapes=True).events()
    cuda = any(event.kernels for event in events)
    # An operator is given the number of the next node, so that node's maker is the last one to have it.
    forward = [e for e in events if e.sequence_nr >= 0 and not e.fwd_thread]
    makers = {(e.thread, e.sequence_nr): e for e in sorted(forward, key=lambda e: e.time_range.start)}
    covered, compiled = 0.0, False
    others: dict[str, float] = defaultdict(float)
    for event in events:
        compiled |= event.name.startswith(COMPILED_REGION)
        microseconds = sum(kernel.duration for kernel in event.kernels) if cuda else event.self_cpu_time_total
        lineage = _lineage(event)
        operators = [ancestor.name for ancestor in lineage if "::" in ancestor.name and " " not in ancestor.name]
        if any(_is_covered(ancestor, makers) for ancestor in lineage):
            covered += microseconds / 1e6
        elif operators:
            others[operators[-1].removeprefix("aten::")] += microseconds / 1e6
        elif any("Compiled" in ancestor.name for ancestor in lineage):
            others["compiled kernels"] += microseconds / 1e6
        elif cuda:
            others[event.name] += microseconds / 1e6
    return Breakdown(covered, {name: seconds for name, seconds in others.items() if seconds}, compiled, cuda)
