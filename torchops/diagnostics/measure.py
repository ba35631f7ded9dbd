"""Timing and memory measurement, and tables of the results."""

from __future__ import annotations

import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from torchops._compat import MEMORY_EVENT

Step = Callable[[], Any]


def is_differentiable(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


def training_step(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward: returns the result and the gradient of every input that has one."""

    def step() -> tuple[Tensor, ...]:
        leaves = [t.detach().requires_grad_(is_differentiable(t)) for t in inputs]
        out = forward(*leaves)
        return (out.detach(), *torch.autograd.grad(out, list(filter(is_differentiable, leaves)), grad))

    return step


def _finish() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_seconds(step: Step, repeats: int = 5) -> float:
    """The median time of a step, with the work that it leaves on the GPU, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        _finish()
        start = time.perf_counter()
        step()
        _finish()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def profiled(step: Step, cuda: bool, **options: Any) -> profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or it prints an error for finding no GPU
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if cuda else [ProfilerActivity.CPU]
    with profile(activities=activities, acc_events=True, **options) as trace:
        step()
        _finish()
    return trace


def peak_bytes(step: Step, cuda: bool) -> int:
    """The most memory that a step holds in tensors, beyond what was held before it."""
    if cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # The CPU allocator keeps no statistics, but it tells the profiler of every change.
    trace: Any = profiled(step, cuda=False, profile_memory=True)
    changes = [event for event in trace.profiler.kineto_results.events() if event.name() == MEMORY_EVENT]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@contextmanager
def same_random_state() -> Iterator[None]:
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


def table(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Aligned columns: the leading ones to the left, and the rest to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = ["<" if i < text_columns else ">" for i in range(len(header))]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in cells
    )
