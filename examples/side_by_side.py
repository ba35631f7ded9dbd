"""Trains one model twice from the same seed, with stock PyTorch and with torchops, for the examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._measure import peak_bytes, wall_seconds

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
