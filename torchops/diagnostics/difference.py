"""How far apart two runs' tensors are. The arithmetic stays on their device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Elements that are widened at once, which bounds the scratch.
_CHUNK = 1 << 24


def _gaps(ours: Tensor, stock: Tensor) -> tuple[Tensor, Tensor]:
    """Magnitudes of the differences and of stock's values. NaNs and infinities that agree are no difference."""
    wide = torch.promote_types(stock.dtype, torch.float32) if stock.itemsize > 2 else torch.float32
    a, b = ours.detach().to(stock.device, wide), stock.detach().to(wide)
    gaps = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
    return gaps, b.abs().nan_to_num(0, 0)


def _measure(ours: Tensor, stock: Tensor, order: float) -> tuple[float, float]:
    """The norms of the difference and of stock's tensor."""
    if ours.is_nested and stock.is_nested:
        ours, stock = (torch.cat([part.flatten() for part in t.unbind()]) for t in (ours, stock))
    if ours.shape != stock.shape:
        return math.inf, 0.0
    if stock.numel() == 0:
        return 0.0, 0.0
    pieces = zip(*(t.to_dense().reshape(-1).split(_CHUNK) for t in (ours, stock)), strict=True)
    norms = [
        torch.stack([torch.linalg.vector_norm(t, order, dtype=torch.float64) for t in _gaps(*pair)]) for pair in pieces
    ]
    gap, size = torch.linalg.vector_norm(torch.stack(norms), order, dim=0).tolist()
    return gap, size


def _ratio(gap: float, size: float) -> float:
    return gap / size if size else math.inf if gap else 0.0


def largest_difference(ours: Sequence[Tensor], stock: Sequence[Tensor]) -> float | None:
    """The largest between two elements of a tensor, over that tensor's largest magnitude on stock's side."""
    return max((_ratio(*_measure(a, b, math.inf)) for a, b in zip(ours, stock, strict=True)), default=None)


@dataclass(frozen=True)
class Difference:
    overall: float | None = None
    worst_tensor: str | None = None
    worst: float | None = None


def difference(ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]) -> Difference:
    """Over all the tensors together, so that a tiny one, which is all rounding error, counts for as little as it is."""
    if unmatched := sorted(ours.keys() ^ stock.keys()):
        return Difference(math.inf, unmatched[0], math.inf)
    if not stock:
        return Difference()
    norms = {name: _measure(ours[name], stock[name], 2) for name in stock}
    overall = _ratio(*(math.hypot(*column) for column in zip(*norms.values(), strict=True)))
    worst = max(norms, key=lambda name: norms[name][0])
    return Difference(overall, worst, _ratio(*norms[worst])) if overall else Difference(overall)
