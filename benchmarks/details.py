"""What the main benchmark leaves out: the host's cost and the CPU; on a GPU, ties and wide solves."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops.bench import workloads as w
from torchops.bench.timing import STOCK, microseconds
from torchops.diagnostics.measure import training_step, wall_seconds

CPU_WORKLOADS = [
    w.product("matmul plain", (512, 512), (512, 512), w.F32),
    w.product("matmul batched", (64, 128, 64), (64, 64, 128), w.F32),
    w.product("matmul 3x3", (100000, 3, 3), (100000, 3, 3), w.F32),
    w.product("matmul grouped query", (2, 4, 8, 16, 64), (2, 4, 1, 1024, 64), w.F32, w.same, lambda t: t.mT),
    w.product("matmul per-head weights", (64, 8, 16, 128), (8, 128, 128), w.F32),
    w.affine("addmm", 1024, 256, 512, w.F32),
    w.reduction("sum rows", "sum", (2048, 2048), 1, w.F32),
    w.reduction("sum rows, 256 MiB", "sum", (8192, 8192), 1, w.F32),
    w.reduction("sum rows, 1 MiB", "sum", (512, 512), 1, w.F32),
    w.reduction("sum short rows", "sum", (2**20, 4), 1, w.F32),
    w.reduction("sum columns", "sum", (2048, 2048), 0, w.F32),
    w.reduction("mean columns", "mean", (2048, 2048), 0, w.F32),
    w.reduction("nansum rows", "nansum", (2048, 2048), 1, w.F32),
    w.reduction("amax rows", "amax", (2048, 2048), 1, w.F32),
    w.reduction("amax columns", "amax", (2048, 2048), 0, w.F32),
    w.reduction("amin short rows", "amin", (2**20, 4), 1, w.F32),
    w.reduction("max of all", "max", (2048, 2048), None, w.F32),
    w.solve("solve 3x3", (50000, 3, 3), (50000, 3, 1), w.F32),
    w.solve("solve 16x16", (2000, 16, 16), (2000, 16, 16), w.F32),
    w.solve("solve broadcast", (8, 32, 32), (500, 8, 32, 1), w.F32),
    w.solve("solve large", (1024, 1024), (1024, 256), w.F64),
]


def step_of(forward: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    return training_step(forward, inputs, torch.randn_like(forward(*inputs)))


def beside_stock(workload: w.Workload, device: str, repeats: int) -> None:
    """The sides alternate, so that a change in the machine's load falls on both."""
    inputs = workload.inputs(device)
    steps = [step_of(partial(workload.call, namespace), inputs) for namespace in (STOCK, torchops)]
    rounds = [[wall_seconds(step, repeats) for step in steps] for _ in range(7)]
    stock, ours = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    print(f"{workload.name:26} stock {stock:9.0f} us  torchops {ours:9.0f} us  {stock / ours:5.2f}x")


def ties_and_direct_gradients(workload: w.Workload) -> None:
    (x,) = workload.inputs("cuda")
    forward = partial(workload.call, torchops)
    random, after_relu, all_tied = (microseconds(step_of(forward, [t]), 10) for t in (x, x.relu(), torch.zeros_like(x)))
    line = f"{workload.name:26} ties: after ReLU {after_relu / random:.2f}x, all {all_tied / random:.2f}x"
    if workload.name.startswith("amax"):
        dim: Any = workload.call(SimpleNamespace(amax=lambda _, dim: dim), x)
        out = x.amax(dim)
        stock = microseconds(step_of(partial(torch.amax, dim=dim), [x]), 10) - microseconds(partial(x.amax, dim), 10)
        direct = microseconds(partial(torch.ops.torchops.amax_grad, x, out, out, dim), 10)
        line += f"; amax_grad {stock / direct:.1f}x stock"
    print(line)


cuda = torch.cuda.is_available()
beside_stock(w.product("host cost, 8x8", (8, 8), (8, 8), w.F32), "cuda" if cuda else "cpu", repeats=300)
if cuda:
    for workload in w.WORKLOADS:
        if workload.family == "reduce" and workload.name.startswith(("amax", "amin", "max")):
            ties_and_direct_gradients(workload)
    for columns in (262140, 524280, 524281, 1048560, 5242800):
        wide = w.solve("", (16, 8, 8), (16, 8, columns), w.F32)
        time = microseconds(step_of(partial(wide.call, torchops), wide.inputs("cuda")), 10)
        print(f"solve with {columns:7} columns: {1e3 * time / columns:.2f} ns a column")
else:
    for workload in CPU_WORKLOADS:
        beside_stock(workload, "cpu", repeats=3)
