"""What `explain` runs where torch has no kernel for meta tensors, or one that makes other calls than a device's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torchops._compat import SAMPLERS, fused_attention, has_meta_kernel, scoped_library


def _by_columns(like: Tensor, batch: Sequence[int], rows: int, columns: int) -> Tensor:
    return like.new_empty((*batch, columns, rows)).mT


def _geqrf(a: Tensor) -> tuple[Tensor, ...]:
    *batch, m, n = a.shape
    return _by_columns(a, batch, m, n), a.new_empty((*batch, min(m, n)))


def _lstsq(is_cuda: bool, a: Tensor, b: Tensor, rcond: Any = None, *, driver: str | None = None) -> tuple[Tensor, ...]:
    """For matrices of full rank."""
    driver = driver or ("gels" if is_cuda else "gelsy")
    *batch, m, n = a.shape
    sides = b.unsqueeze(-1) if b.shape == a.shape[:-1] else b
    if sides.dim() != a.dim() or sides.shape[-2] != m or b.dtype != a.dtype:
        raise RuntimeError(f"torch.linalg.lstsq: b {list(b.shape)} does not suit a {list(a.shape)}, or its dtype")
    both, columns, real = torch.broadcast_shapes(batch, sides.shape[:-2]), sides.shape[-1], a.dtype.to_real()
    solution = _by_columns(a, both, max(m, n), columns)[..., :n, :]
    return (
        solution if sides is b else solution.squeeze(-1),
        a.new_empty((*both, columns) if m > n and driver != "gelsy" else (0,), dtype=real),
        a.new_empty(both if driver != "gels" else (0,), dtype=torch.int64),
        a.new_empty((*both, min(m, n)) if driver in ("gelsd", "gelss") else (0,), dtype=real),
    )


def _cov(x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    """The products and reductions of torch's own, which also reads values in order to check them."""
    given = [w for w in (fweights, aweights) if w is not None]
    if x.dim() > 2 or any(w.dim() > 1 or w.numel() != torch.atleast_1d(x).shape[-1] for w in given):
        raise RuntimeError("cov(): expected at most two dimensions, and one weight for each observation")
    rows = torch.atleast_2d(x)
    if not given:
        centred = rows - rows.sum(1).unsqueeze(1) / rows.shape[1]
        return (centred.mm(centred.mH) / (rows.shape[1] - correction)).squeeze()
    for w in given:
        w.min()
    weights = reduce(torch.mul, given)
    total = weights.sum()
    centred = rows - (rows * weights).sum(1).unsqueeze(1) / total
    lost = correction * (weights * aweights).sum() / total if aweights is not None and correction else correction
    return (centred.mm((centred * weights).mH) / (total - lost)).squeeze()


def _sample(parameter: Tensor, *_: Any, **__: Any) -> Tensor:
    return parameter.new_empty(parameter.shape)


def _attention(
    is_cuda: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0, *rest: Any, **named: Any
) -> Any:
    """On meta tensors attention is made of products. On a device it is usually one kernel, which the switch leaves."""
    plain = q.dim() == 4 and q.shape[-1] == v.shape[-1] and not (mask is not None and mask.requires_grad)
    suits_gpu = q.itemsize == 2 or (q.dtype == torch.float32 and not named.get("enable_gqa"))
    if plain and (suits_gpu if is_cuda else dropout == 0):
        return fused_attention(q, k, v)
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(q, k, v, mask, dropout, *rest, **named)


@contextmanager
def meta_kernels(is_cuda: bool) -> Iterator[None]:
    with scoped_library("aten", "IMPL") as library:
        library.impl("geqrf", _geqrf, "Meta")
        library.impl("linalg_lstsq", partial(_lstsq, is_cuda), "Meta")
        library.impl("cov", _cov, "AutogradMeta")
        for op in (getattr(torch.ops.aten, name).default for name in SAMPLERS):
            if not has_meta_kernel(op):
                library.impl(op, _sample, "Meta")
        library.impl("scaled_dot_product_attention", partial(_attention, is_cuda), "AutogradMeta")
        yield
