"""The catalogue of layouts. Each entry stores a tensor's shape another way; most keep its values."""

import torch
from hypothesis import strategies as st

REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATING = [*REAL, torch.complex64, torch.complex128]


def _stored(t, order=None, pad=0, step=1, offset=0):
    """Lays the axes out in `order`, outermost first. The gaps hold NaN, so a stray read shows."""
    order = list(range(t.dim())) if order is None else order
    strides, reach = [0] * t.dim(), step
    for position, axis in enumerate(reversed(order)):
        strides[axis] = reach
        reach = reach * max(t.shape[axis], 1) + (pad if position == 0 else 0)
    poison = float("nan") if t.is_floating_point() or t.is_complex() else 1
    storage = torch.full((reach + offset,), poison, dtype=t.dtype, device=t.device)
    return storage.as_strided(t.shape, strides, offset).copy_(t)


def _swapped(t, a, b):
    order = list(range(t.dim()))
    if t.dim() >= max(-a, -b):
        order[a], order[b] = order[b], order[a]
    return _stored(t, order)


def _odd_unit_strides(t):
    t = t.contiguous()
    return t.as_strided(t.shape, [12347 if size == 1 else step for size, step in zip(t.shape, t.stride(), strict=True)])


def _expanded(t, axis):
    return t.narrow(axis, 0, 1).expand(t.shape) if t.dim() and t.numel() else t


def _overlapping(t):
    return t.contiguous().as_strided(t.shape, [1] * t.dim()) if t.numel() else t


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "transposed": lambda t: _swapped(t, -1, -2),
    "heads": lambda t: _swapped(t, -2, -3),
    "reversed": lambda t: _stored(t, list(range(t.dim()))[::-1]),
    "rotated": lambda t: _stored(t, [*range(1, t.dim()), 0][: t.dim()]),
    "padded": lambda t: _stored(t, pad=8),
    "odd_padded": lambda t: _stored(t, pad=3),
    "stepped": lambda t: _stored(t, step=2),
    "misaligned": lambda t: _stored(t, offset=1),
    "odd_unit_strides": _odd_unit_strides,
    "conjugate": lambda t: t.conj().resolve_conj().conj(),
    "adjoint": lambda t: _swapped(t.conj(), -1, -2).conj(),
    "negative": lambda t: t if t.dtype == torch.bool else t.neg()._neg_view(),
    "expanded_first": lambda t: _expanded(t, 0),
    "expanded_last": lambda t: _expanded(t, -1),
    "overlapping": _overlapping,
}
# These repeat some of the values.
REPEATING = {"expanded_first", "expanded_last", "overlapping"}
DENSE = ["contiguous", "transposed", "heads", "reversed", "rotated", "misaligned", "odd_unit_strides"]
# Products that reach each of the dmma route's tiles.
GATHERED_TILES = [
    ((32, 250, 136), (32, 136, 252)),
    ((130, 100, 52), (130, 52, 60)),
    ((500, 60, 52), (500, 52, 56)),
    ((9, 3, 49, 37), (1, 3, 37, 101)),
    ((5, 1, 9, 11, 6), (1, 37, 1, 6, 2)),
    ((500, 60, 24), (500, 24, 12)),
    ((300, 20, 32), (300, 32, 28)),
    ((2, 21, 7001), (2, 7001, 18)),
]

# Shapes and axes that reach each kind of reduction.
REDUCTIONS = [
    ((), []),
    ((7, 1), [1]),
    ((50, 32), [1]),
    ((1100, 4), [1]),
    ((300, 3, 7), [1, 2]),
    ((9, 64), [-1]),
    ((70, 180), [1]),
    ((5, 1024), [1]),
    ((5, 1027), [1]),
    ((3, 20011), []),
    ((2, 32, 24), [1]),
    ((3, 203, 16), [1]),
    ((4100, 8), [0]),
    ((3000, 3), [0]),
    ((70, 37), [0]),
    ((6, 3, 40), [0, 2]),
    ((3, 900, 101), [1]),
    ((150, 2500), [1]),
    ((5, 3, 7, 9), [0, 2, 3]),
    ((9, 3, 11, 8), [0, 2]),
    ((301, 5, 3), [1]),
    ((41, 19, 12), [1]),
    ((2, 700, 36), [1]),
    ((2,) * 9, [0, 2, 4, 6, 8]),
]


layout_names = st.sampled_from(list(LAYOUTS))


def make(shape, dtype=torch.float64, device="cpu", layout="contiguous"):
    return LAYOUTS[layout](torch.randn(shape, dtype=dtype, device=device))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def long_strides(t):
    return [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1 and t.numel()]
