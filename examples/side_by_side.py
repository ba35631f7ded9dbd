"""Trains one model twice from the same seed, with stock PyTorch and with torchops, for the examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops.diagnostics.measure import peak_bytes, wall_seconds

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"

# Given the namespace to call, returns the parameters and a function that computes the loss.
Build = Callable[[Any], tuple[Iterable[Tensor], Callable[[], Tensor]]]


def _train(name: str, namespace: Any, build: Build, steps: int, rate: float, label: str) -> None:
    torch.manual_seed(0)
    parameters, loss = build(namespace)
    optimizer = torch.optim.Adam(parameters, rate)

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    losses = [step() for _ in range(steps)]
    print(
        f"{name:9} {label} {losses[0]:.4f} -> {losses[-1]:.4f}, "
        f"{wall_seconds(step) * 1e3:.2f} ms a step, peak {peak_bytes(step, CUDA) / 2**20:.1f} MiB"
    )


def train_both(build: Build, stock: Any, steps: int, rate: float, label: str = "loss") -> None:
    _train("torch", stock, build, steps, rate, label)
    _train("torchops", torchops, build, steps, rate, label)


def check_against(build: Build, stock: Any, tolerance: float) -> None:
    """Exits with an error unless the first loss and each of its gradients are near stock's, relative to their norms."""

    def results(namespace: Any) -> list[Tensor]:
        torch.manual_seed(0)
        parameters, loss = build(namespace)
        value = loss()
        return [t.detach().double() for t in (value, *torch.autograd.grad(value, list(parameters)))]

    pairs = zip(results(torchops), results(stock), strict=True)
    worst = torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()
    if not worst <= tolerance:
        raise SystemExit(f"torchops differs from torch by {worst:.1e}")
    print(f"torchops agrees with torch to {worst:.1e}")
