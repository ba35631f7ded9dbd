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
    """Adds up the elements along some axes, as `torch.sum` does.

    For a matrix and `dim=1`, it computes `out[i] = sum_j input[i, j]`. Its gradient is a broadcast view of the incoming
    gradient, and so takes no memory.

    Args:
        input: A tensor of any shape and strides.
        dim: The axis or axes to reduce. The default is all of them.
        keepdim: Whether the reduced axes stay, with size 1.
        dtype: The type of the result, to which the elements are converted first.
        out: A tensor to copy the result into.
        **names: NumPy's names `axis` and `keepdims`, in the place of `dim` and `keepdim`.

    Returns:
        A tensor of `input`'s shape without the reduced axes.

    Example:
        >>> torchops.sum(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), 1)
        tensor([3., 7.])
    """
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
    """Averages the elements along some axes, as `torch.mean` does.

    It computes `sum(input, dim) / n`, where `n` elements go into each result. Its gradient is dense or a broadcast
    view, whichever the running torch's is.

    Args:
        input: A tensor of any shape and strides.
        dim: The axis or axes to reduce. The default is all of them.
        keepdim: Whether the reduced axes stay, with size 1.
        dtype: The type of the result, to which the elements are converted first.
        out: A tensor to copy the result into.
        **names: NumPy's names `axis` and `keepdims`, in the place of `dim` and `keepdim`.

    Returns:
        A tensor of `input`'s shape without the reduced axes.

    Example:
        >>> torchops.mean(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), 0)
        tensor([2., 3.])
    """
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
    """Adds up the elements that are not NaN along some axes, as `torch.nansum` does.

    It computes `sum(where(isnan(input), 0, input), dim)`. The gradient of a NaN is 0.

    Args:
        input: A tensor of any shape and strides.
        dim: The axis or axes to reduce. The default is all of them.
        keepdim: Whether the reduced axes stay, with size 1.
        dtype: The type of the result, to which the elements are converted first.
        out: A tensor to copy the result into.
        **names: NumPy's names `axis` and `keepdims`, in the place of `dim` and `keepdim`.

    Returns:
        A tensor of `input`'s shape without the reduced axes.

    Example:
        >>> x = torch.tensor([1.0, torch.nan, 3.0], requires_grad=True)
        >>> total = torchops.nansum(x)
        >>> total.item(), torch.autograd.grad(total, x)[0]
        (4.0, tensor([1., 0., 1.]))
    """
    return _total(_nansum, input, dim, keepdim, dtype, out, names)


@declare("reductions", stock=_stock(torch.amax))
def amax(input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None, **names: Any) -> Tensor:
    """Finds the largest element along some axes, as `torch.amax` does.

    For a matrix and `dim=1`, it computes `out[i] = max_j input[i, j]`. Elements that tie share the gradient equally. +0
    and -0 tie, and the result may be either. If any element is NaN, the result is NaN, and so is the gradient of every
    element that went into it.

    Args:
        input: A tensor of any shape and strides.
        dim: The axis or axes to reduce. The default is all of them.
        keepdim: Whether the reduced axes stay, with size 1.
        out: A tensor to copy the result into.
        **names: NumPy's names `axis` and `keepdims`, in the place of `dim` and `keepdim`.

    Returns:
        A tensor of `input`'s shape without the reduced axes.

    Example:
        >>> x = torch.tensor([1.0, 3.0, 3.0], requires_grad=True)
        >>> torch.autograd.grad(torchops.amax(x), x)[0]
        tensor([0.0000, 0.5000, 0.5000])
    """
    return deliver(_reduce(_amax, input, dim, keepdim, names), out)


@declare("reductions", stock=_stock(torch.amin))
def amin(input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None, **names: Any) -> Tensor:
    """Finds the least element along some axes, as `torch.amin` does.

    For a matrix and `dim=1`, it computes `out[i] = min_j input[i, j]`. Elements that tie share the gradient equally. +0
    and -0 tie, and the result may be either. If any element is NaN, the result is NaN, and so is the gradient of every
    element that went into it.

    Args:
        input: A tensor of any shape and strides.
        dim: The axis or axes to reduce. The default is all of them.
        keepdim: Whether the reduced axes stay, with size 1.
        out: A tensor to copy the result into.
        **names: NumPy's names `axis` and `keepdims`, in the place of `dim` and `keepdim`.

    Returns:
        A tensor of `input`'s shape without the reduced axes.

    Example:
        >>> x = torch.tensor([3.0, 1.0, 1.0], requires_grad=True)
        >>> torch.autograd.grad(torchops.amin(x), x)[0]
        tensor([0.0000, 0.5000, 0.5000])
    """
    return deliver(_reduce(_amin, input, dim, keepdim, names), out)


@declare("reductions", stock=torch.logsumexp)
def logsumexp(
    input: Tensor, dim: Dim = None, keepdim: bool = False, *, out: Tensor | None = None, **names: Any
) -> Tensor:
    """Computes the logarithm of a sum of exponentials along some axes, as `torch.logsumexp` does.

    It computes `log(sum(exp(input), dim))`, in a way that does not overflow. On a GPU the forward and the backward each
    make one pass over `input`.

    Args:
        input: A tensor of any shape and strides.
        dim: The axis or axes to reduce, which must be given.
        keepdim: Whether the reduced axes stay, with size 1.
        out: A tensor to copy the result into.
        **names: NumPy's names `axis` and `keepdims`, in the place of `dim` and `keepdim`.

    Returns:
        A tensor of `input`'s shape without the reduced axes.

    Example:
        >>> torchops.logsumexp(torch.tensor([1000.0, 1000.0], dtype=torch.float64), 0)  # 1000 + log(2)
        tensor(1000.6931, dtype=torch.float64)
    """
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
    """Finds the largest element of a tensor, or of each line along one axis, as `torch.max` does.

    `max(input)` is the largest of all the elements, and those that tie share the gradient equally. `max(input, dim)`
    also gives the index of the first of the largest, and that element gets the whole gradient. In both forms a NaN
    wins, and NaNs tie with each other. `max(input, other)` compares two tensors element by element, and is computed by
    torch.

    Args:
        input: A tensor of any shape and strides.
        *args: Nothing, or `dim` and perhaps `keepdim`, or a second tensor.
        out: A tensor to copy the result into. With `dim` it is a pair of them, and torch computes the result.
        **kwargs: The same arguments by name.

    Returns:
        Without `dim`, one tensor. With it, the named tuple `(values, indices)`, each of `input`'s shape without that
        axis.

    Example:
        >>> values, indices = torchops.max(torch.tensor([[1.0, 3.0, 3.0]]), 1)
        >>> values, indices
        (tensor([3.]), tensor([1]))
    """
    if not args and not kwargs:
        return deliver(_max(input), out)
    if out is None and (axis := _axis(*args, **kwargs)) is not None:
        return torch.return_types.max(_indexed_max(input, *axis))
    return torch.max(input, *args, out=out, **kwargs)


@declare("reductions", stock=torch.min)
def min(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Finds the least element of a tensor, or of each line along one axis, as `torch.min` does.

    `min(input)` is the least of all the elements, and those that tie share the gradient equally. `min(input, dim)` also
    gives the index of the first of the least, and that element gets the whole gradient. In both forms a NaN wins, and
    NaNs tie with each other. `min(input, other)` compares two tensors element by element, and is computed by torch.

    Args:
        input: A tensor of any shape and strides.
        *args: Nothing, or `dim` and perhaps `keepdim`, or a second tensor.
        out: A tensor to copy the result into. With `dim` it is a pair of them, and torch computes the result.
        **kwargs: The same arguments by name.

    Returns:
        Without `dim`, one tensor. With it, the named tuple `(values, indices)`, each of `input`'s shape without that
        axis.

    Example:
        >>> values, indices = torchops.min(torch.tensor([[3.0, 1.0, 1.0]]), 1)
        >>> values, indices
        (tensor([1.]), tensor([1]))
    """
    if not args and not kwargs:
        return deliver(_min(input), out)
    if out is None and (axis := _axis(*args, **kwargs)) is not None:
        return torch.return_types.min(_indexed_min(input, *axis))
    return torch.min(input, *args, out=out, **kwargs)
