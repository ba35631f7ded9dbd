"""Learns the sensor noise of many tracked objects at once, by the likelihood that a Kalman filter gives their readings.

Each step factors one small covariance for every track. The script ends by checking torchops against stock PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from side_by_side import CUDA, DEVICE, check_against, train_both
from torch import Tensor

TRACKS, AXES, READINGS, NOISE = 100_000 if CUDA else 500, 3, 6, 0.3
STOCK = SimpleNamespace(matmul=torch.matmul, cholesky_ex=torch.linalg.cholesky_ex, cholesky_solve=torch.cholesky_solve)


def build(ops: Any) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
    """The state is a position and a constant velocity, and only the position is read."""
    identity = torch.eye(2 * AXES, device=DEVICE)
    move = identity + identity.roll(AXES, 1).triu()
    start, velocity = torch.randn(2, TRACKS, AXES, 1, device=DEVICE)
    readings = [start + t * velocity + NOISE * torch.randn_like(start) for t in range(READINGS)]
    log_variance = torch.zeros(TRACKS, AXES, device=DEVICE, requires_grad=True)

    def loss() -> Tensor:
        state, covariance = start.new_zeros(TRACKS, 2 * AXES, 1), identity.expand(TRACKS, -1, -1)
        total = start.new_zeros(())
        for reading in readings:
            surprise, seen = reading - state[:, :AXES], covariance[:, :AXES]
            factor = ops.cholesky_ex(seen[..., :AXES] + log_variance.exp().diag_embed()).L
            weighted, gain = ops.cholesky_solve(surprise, factor), ops.cholesky_solve(seen, factor).mT
            total = total + (surprise * weighted).sum() / 2 + factor.diagonal(0, 1, 2).log().sum()
            state = ops.matmul(move, state + ops.matmul(gain, surprise))
            covariance = ops.matmul(ops.matmul(move, covariance - ops.matmul(gain, seen)), move.T)
        return total / TRACKS

    return [log_variance], loss


train_both(build, STOCK, steps=20, rate=0.1, label="negative log-likelihood")
check_against(build, STOCK, tolerance=1e-4)
