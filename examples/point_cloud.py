"""A small PointNet that tells spheres, cubes, cylinders and cones apart, max-pooling over their points."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from side_by_side import CUDA, DEVICE, train_both
from torch import Tensor, nn

CLOUDS, POINTS, FEATURES = (128, 2048, 512) if CUDA else (32, 256, 128)


def shapes() -> tuple[Tensor, Tensor]:
    """Noisy points on each surface, randomly stretched."""
    points = torch.randn(CLOUDS, POINTS, 3, device=DEVICE)
    ring, height = F.normalize(points[..., :2], dim=-1), 2 * torch.rand_like(points[..., 2:]) - 1
    surfaces = [
        F.normalize(points, dim=-1),
        F.normalize(points, p=torch.inf, dim=-1),
        torch.cat([ring, height], -1),
        torch.cat([ring * (1 - height) / 2, height], -1),
    ]
    labels = torch.randint(len(surfaces), (CLOUDS,), device=DEVICE)
    clouds = torch.stack(surfaces)[labels, torch.arange(CLOUDS, device=DEVICE)]
    return clouds * (0.8 + 0.4 * torch.rand(CLOUDS, 1, 3, device=DEVICE)) + 0.02 * torch.randn_like(clouds), labels


def build(ops: Any) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
    encoder = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, FEATURES)).to(DEVICE)
    head = nn.Sequential(nn.ReLU(), nn.Linear(FEATURES, 4)).to(DEVICE)

    def loss() -> Tensor:
        clouds, labels = shapes()
        return F.cross_entropy(head(ops.amax(encoder(clouds), dim=1)), labels)

    return [*encoder.parameters(), *head.parameters()], loss


train_both(build, torch, steps=100, rate=5e-3)
