"""The reductions, with torch's signatures. Inductor fuses its own, so none is given spellings to swap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import deliver

Dim = int | Sequence[int] | None

_sum, _mean, _nansum = ops.sum.default, ops.mean.default, ops.nansum.default
_amax, _amin, _max, _min = ops.amax.default, ops.amin.default, ops.max.default, ops.min.default
_indexed_max, _indexed_min = ops.max_with_indices.default, ops.min_with_indices.default
_logsumexp = ops.logsumexp.default


def _reduce(op: Any, x: Tensor, dim: Dim, keepdim: bool, numpy_names: dict[str, Any], **options: Any) -> Tensor:
    """torch also takes NumPy's names for `dim` and `keepdim`."""
    if numpy_names:
        dim, keepdim = numpy_names.pop("axis", dim), numpy_names.pop("keepdims", keepdim)
        if numpy_names:
            raise TypeError(f"torchops: unexpected keyword argument {next(iter(numpy_names))!r}")
    return op(
        x,
        () if dim is None else (dim,) if type(dim) is int or not isinstance(dim, Sequence) else dim,
        keepdim,
        **options,
    )


def _stock(function: Any) -> Any:
    """torch takes `keepdim` only after `dim`."""

    def call(input: Tensor, dim: Dim = None, keepdim: bool = False, **options: Any) -> Any:
        if keepdim:
            options["keepdim"] = keepdim
            dim = options.pop("axis", tuple(range(input.dim())) if dim is None else dim)
        return function(input, **options) if dim is None else function(input, dim, **options)

    return call


def _total(
    op: Any, x: Tensor, dim: Dim, keepdim: bool, dtype: torch.dtype | None, out: Tensor | None, names: dict[str, Any]
) -> Tensor:
    if dtype is None and out is not None:
        dtype = out.dtype
    return deliver(_reduce(op, x, dim, keepdim, names, dtype=dtype), out)


@declare("reductions", stock=_stock(torch.sum))
def sum(
    input: Tensor,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **names: Any,
) -> Tensor:
    """`torch.sum`. Its gradient is a broadcast view, and only sizes are saved for it."""
    return _total(_sum, input, dim, keepdim, dtype, out, names)


@declare("reductions", stock=_stock(torch.mean))
def mean(
    input: Tensor,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **names: Any,
) -> Tensor:
    """`torch.mean`. Only sizes are saved for its gradient."""
    return _total(_mean, input, dim, keepdim, dtype, out, names)


@declare("reductions", stock=_stock(torch.nansum))
def nansum(
    input: Tensor,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **names: Any,
) -> Tensor:
    """`torch.nansum`. One bit per element is saved for its gradient."""
    return _total(_nansum, input, dim, keepdim, dtype, out, names)


@declare("reductions", stock=_stock(torch.amax))
def amax(input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None, **names: Any) -> Tensor:
    """`torch.amax`. Elements that tie share the gradient."""
    return deliver(_reduce(_amax, input, dim, keepdim, names), out)


@declare("reductions", stock=_stock(torch.amin))
def amin(input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None, **names: Any) -> Tensor:
    """`torch.amin`. Elements that tie share the gradient."""
    return deliver(_reduce(_amin, input, dim, keepdim, names), out)


@declare("reductions", stock=torch.logsumexp)
def logsumexp(
    input: Tensor, dim: Dim = None, keepdim: bool = False, *, out: Tensor | None = None, **names: Any
) -> Tensor:
    """`torch.logsumexp`, in one pass each way."""
    if dim is None and "axis" not in names:
        raise TypeError("torchops.logsumexp: dim is required")
    return deliver(_reduce(_logsumexp, input, dim, keepdim, names), out)


def _axis(
    dim: Any = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False, **other: Any
) -> tuple[Any, bool] | None:
    """The axis and `keepdim` of max or min, unless the call compares two tensors or names an axis."""
    dim = axis if dim is None else dim
    return (dim, keepdim or keepdims) if isinstance(dim, int | torch.SymInt) and not other else None


@declare("reductions", stock=torch.max)
def max(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """`torch.max`. With a `dim`, the index is that of the first of the largest elements."""
    if not args and not kwargs:
        return deliver(_max(input), out)
    if out is None and (axis := _axis(*args, **kwargs)) is not None:
        return torch.return_types.max(_indexed_max(input, *axis))
    return torch.max(input, *args, out=out, **kwargs)


@declare("reductions", stock=torch.min)
def min(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """`torch.min`. With a `dim`, the index is that of the first of the least elements."""
    if not args and not kwargs:
        return deliver(_min(input), out)
    if out is None and (axis := _axis(*args, **kwargs)) is not None:
        return torch.return_types.min(_indexed_min(input, *axis))
    return torch.min(input, *args, out=out, **kwargs)
