"""Times whole training steps of unmodified models: eager and compiled, each with the switch off and on."""

from __future__ import annotations

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType

from torchops.bench.models import EAGER_ONLY, MODELS
from torchops.diagnostics.difference import difference
from torchops.diagnostics.measure import Step, profiled, wall_seconds
from torchops.switch.scopes import override

MODES = ("eager", "compiled")


def _step(loss: Callable[[], Tensor], leaves: list[Tensor], switch: Callable[[], Any]) -> dict[str, Tensor]:
    """The gradients, or the result if there are none. The block is entered in every step, as a user's loop would."""
    with switch():
        value = loss()
        grads = torch.autograd.grad(value, leaves, allow_unused=True) if leaves else [value]
    return {str(place): grad for place, grad in enumerate(grads) if grad is not None}


def _sides(name: str, compiled: bool, graphs: bool) -> dict[str, Step]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        loss, leaves = MODELS[name]()
    sides = {"eager": partial(_step, loss, leaves, nullcontext), "eager_ours": partial(_step, loss, leaves, override)}
    if compiled and name not in EAGER_ONLY:
        # An option at its default value gives the second its own entries in Dynamo's cache.
        sides["compiled"] = partial(_step, torch.compile(loss), leaves, nullcontext)
        sides["compiled_ours"] = partial(_step, torch.compile(loss, options={"debug": False}), leaves, override)
        if graphs:
            sides["graphs_ours"] = partial(_step, torch.compile(loss, mode="reduce-overhead"), leaves, override)
    return dict(sides)


def _busy_milliseconds(step: Step) -> float:
    """The time for which a step keeps the GPU at work."""
    events = profiled(step, cuda=True).profiler.kineto_results.events()  # type: ignore[union-attr]
    work = [event for event in events if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()]
    return float(sum(event.duration_ns() for event in work)) / 1e6


def _in_turns(sides: dict[str, Step], seconds: float = 3) -> dict[str, float]:
    """Median milliseconds. The order is reversed in every other round."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    start = time.perf_counter()
    while len(times["eager"]) < 5 or time.perf_counter() - start < seconds:
        for side in list(sides)[:: 1 if len(times["eager"]) % 2 else -1]:
            times[side].append(1e3 * wall_seconds(sides[side], 1))
    return {side: statistics.median(values) for side, values in times.items()}


def _measure(name: str, compiled: bool, graphs: bool, warm: Any, alone: Any) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name}
    try:
        sides = _sides(name, compiled, graphs)
        expected = sides["eager"]()
        row |= {f"{side}_difference": difference(step(), expected).overall for side, step in sides.items()}
        del expected
    except ModuleNotFoundError as error:
        row["skipped"] = f"it needs {error.name}"
    except Exception:
        row["failure"] = traceback.format_exc()
    torch.cuda.empty_cache()
    warm.wait()
    if "eager_difference" in row:
        with alone:
            row |= _in_turns(sides)
            row |= {f"{side}_gpu": _busy_milliseconds(step) for side, step in sides.items()}
            torch.cuda.empty_cache()
    return row


def measure_models(names: Sequence[str], compiled: bool, graphs: bool, jobs: int) -> Iterator[dict[str, Any]]:
    """Each model has its own process. `jobs` of them compile at once, and then each has the machine alone."""
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(names), jobs):
        group = names[first : first + jobs]
        with context.Manager() as manager, context.Pool(len(group)) as pool:
            shared = manager.Barrier(len(group)), manager.Lock()
            yield from pool.starmap(_measure, [(name, compiled, graphs, *shared) for name in group], chunksize=1)


def gain(row: dict[str, Any], mode: str, clock: str = "") -> float:
    """In wall time, or with the clock "_gpu" in the GPU's."""
    return float(row[mode + clock] / row[f"{mode}_ours{clock}"])


def describe(row: dict[str, Any]) -> str:
    cells = [
        f"{mode} {row[mode]:6.2f} ms {gain(row, mode):5.2f}x, GPU {gain(row, mode, '_gpu'):5.2f}x"
        f" (differs by {row[f'{mode}_ours_difference']:.0e})"
        for mode in MODES
        if mode in row
    ]
    if "graphs_ours" in row:
        cells.append(f"with CUDA graphs {row['compiled'] / row['graphs_ours']:5.2f}x")
    problem = row.get("failure") or f"skipped: {row.get('skipped')}"
    return f"{row['name']:20} {'   '.join(cells) or problem}"
