"""Times one workload on a GPU beside eager PyTorch, torch.compile, einsum and the hardware's floor."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops.bench.peers import peer_of
from torchops.bench.workloads import Workload
from torchops.diagnostics.measure import Step, is_differentiable, peak_bytes, training_step
from torchops.ops.declaration import OPERATORS

# Today's workaround for a broadcast product: einsum folds the broadcast axes where matmul expands them.
EINSUM = SimpleNamespace(matmul=partial(torch.einsum, "...mk,...kn->...mn"))


def _best_scores(x: Tensor, y: Tensor, *, mask: Tensor | None = None) -> Any:
    scores = EINSUM.matmul(x, y)
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).max(-1)


STOCK = SimpleNamespace(**{name: operator.stock for name, operator in OPERATORS.items()} | {"matmul_max": _best_scores})
TOLERANCE = {
    torch.bfloat16: 1e-2,
    torch.float16: 2e-3,
    torch.float32: 2e-5,
    torch.float64: 1e-12,
    torch.complex64: 2e-5,
    torch.complex128: 1e-12,
}


# One stream for every capture, because cuBLAS keeps a workspace for each stream that it meets.
_capture_stream = cache(torch.cuda.Stream)


def _capture(step: Step) -> torch.cuda.CUDAGraph:
    stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        graph.capture_begin()
        step()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


def in_turns(steps: Sequence[Step], milliseconds: float, uncaptured: Sequence[Step] = ()) -> list[float]:
    """Each step's median GPU time in microseconds, replayed in turn from CUDA graphs with the L2 cache flushed."""
    torch.cuda.empty_cache()  # or the memory of earlier graphs is never given back
    graphs = [step if step in uncaptured else _capture(step).replay for step in steps]
    flush = torch.empty(2**26, dtype=torch.int32, device="cuda")

    def replay(times: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(times * len(graphs))]
        for (start, end), graph in zip(events, cycle(graphs)):
            flush.zero_()
            start.record()
            graph()
            end.record()
        torch.cuda.synchronize()
        elapsed = [start.elapsed_time(end) for start, end in events]
        return [statistics.median(elapsed[i :: len(graphs)]) for i in range(len(graphs))]

    flush_milliseconds = 0.1
    return [1e3 * time for time in replay(max(7, int(milliseconds / (max(replay(3)) + flush_milliseconds))))]


def microseconds(step: Step, milliseconds: float = 60) -> float:
    return in_turns([step], milliseconds)[0]


@dataclass(frozen=True)
class Ceilings:
    """Measured bytes per microsecond, and flops per microsecond by dtype."""

    bandwidth: float
    rates: dict[torch.dtype, float]

    @classmethod
    def measure(cls) -> Ceilings:
        source = torch.randn(2**28, device="cuda")
        bandwidth = 2 * source.nbytes / microseconds(partial(torch.neg, source, out=torch.empty_like(source)))
        squares = (torch.randn(4096, 4096, device="cuda", dtype=dtype) for dtype in TOLERANCE)
        return cls(bandwidth, {a.dtype: 2 * 4096**3 / microseconds(partial(torch.mm, a, a)) for a in squares})


def _widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.to(torch.promote_types(t.dtype, torch.float64)) if is_differentiable(t) else t for t in tensors]


def _error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest of any tensor, relative to its norm."""
    # The gradient of a long fp16 mean is below that type's normal range, where only an absolute error means anything.
    tiny = torch.finfo(results[0].dtype).tiny
    pairs = zip(results, expected, strict=True)
    errors = [(got - want).norm() / want.norm().clamp_min(tiny * want.numel() ** 0.5) for got, want in pairs]
    return float(torch.stack(errors).max())


def measure(workload: Workload, ceilings: Ceilings, compiled: bool, milliseconds: float = 60) -> dict[str, Any]:
    """One row: microseconds and peak MiB for each side, after checking our values against float64."""
    torch.manual_seed(0)
    inputs = workload.inputs("cuda")
    stock, ours = partial(workload.call, STOCK), partial(workload.call, torchops)
    grad = torch.randn_like(stock(*inputs))
    moved, flops = workload.cost(inputs, grad)
    floor = max(moved / ceilings.bandwidth, flops / ceilings.rates[inputs[0].dtype])

    steps = {"eager": training_step(stock, inputs, grad), "ours": training_step(ours, inputs, grad)}
    if workload.family == "matmul" and len({t.shape[:-2] for t in inputs}) > 1:
        steps["einsum"] = training_step(partial(workload.call, EINSUM), inputs, grad)
    if peer := peer_of(workload):
        steps["peer"] = training_step(peer, inputs, torch.randn_like(peer(*inputs)))
    if compiled and workload.compiles:
        torch.compiler.reset()
        steps["compile"] = training_step(torch.compile(stock, dynamic=False), inputs, grad)
    expected = training_step(stock, _widened(inputs), *_widened([grad]))()
    error, bound = _error(steps["ours"](), expected), TOLERANCE[inputs[0].dtype]
    if workload.family == "spectral":  # whose vectors are as sensitive as their values are close
        bound = max(bound, 4 * _error(steps["eager"](), expected))
    del expected
    row: dict[str, Any] = {"family": workload.family, "name": workload.name, "floor": floor, "error": error}
    row["correct"] = error <= bound
    # A busy GPU soon lowers its clock, so the sides take turns, one step each. Liger and some of torch's factorisations
    # cannot be captured, but they take over a millisecond, so their launches matter little.
    uncaptured = [
        step
        for side, step in steps.items()
        if (workload.family in ("factor", "general", "spectral") and side != "ours")
        or (side, workload.fuses) == ("peer", "linear_cross_entropy")
    ]
    row.update(zip(steps, in_turns(list(steps.values()), milliseconds, uncaptured), strict=True))
    # Autograd's own thread can let go of one side's gradients only after the next side has begun.
    with torch.autograd.set_multithreading_enabled(False):
        for side, step in steps.items():
            row[f"{side}_mb"] = peak_bytes(step, cuda=True) / 2**20
    return row
