"""The products, with torch's signatures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import deliver

# Naming the overload saves resolving it on every call.
_matmul, _bmm, _addmm, _linear = ops.matmul.default, ops.bmm.default, ops.addmm.default, ops.linear.default
_baddbmm = ops.baddbmm.default


def _stock_matmul(
    input: Tensor, other: Tensor, transpose_x: bool = False, transpose_y: bool = False, **out: Any
) -> Tensor:
    x, y = (
        t.transpose(-1, -2) if flag and t.dim() > 1 else t for t, flag in ((input, transpose_x), (other, transpose_y))
    )
    return torch.matmul(x, y, **out)


@declare(
    "products",
    "torch.matmul",
    "torch.linalg.matmul",
    "torch.Tensor.matmul",
    "torch.Tensor.__matmul__",
    "operator.matmul",
    "operator.imatmul",
    stock=_stock_matmul,
)
def matmul(
    input: Tensor, other: Tensor, transpose_x: bool = False, transpose_y: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Multiplies matrices, or batches of them, as `torch.matmul` does.

    It computes `out[..., i, j] = sum_k input[..., i, k] * other[..., k, j]`. The batch axes `*` broadcast, and an
    operand that is shared along some of them is never expanded, in the forward or the backward pass.

    Args:
        input: Matrices `[*, m, k]`, or one vector `[k]`.
        other: Matrices `[*, k, n]`, or one vector `[k]`.
        transpose_x: Whether to swap the last two axes of `input` first. It means nothing for a vector.
        transpose_y: The same for `other`.
        out: A tensor to copy the result into.

    Returns:
        The products `[*, m, n]`, without the axis `m` or `n` of an operand that is a vector.

    Example:
        >>> queries, keys = torch.ones(4, 8, 16, 64), torch.ones(4, 1, 100, 64)  # 8 heads share their keys
        >>> torchops.matmul(queries, keys.mT).shape
        torch.Size([4, 8, 16, 100])
    """
    return deliver(_matmul(input, other, transpose_x, transpose_y), out)


@declare("products", "torch.mm", "torch.Tensor.mm")
def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies two matrices, as `torch.mm` does.

    It computes `out[i, j] = sum_k input[i, k] * mat2[k, j]`, with no broadcasting.

    Args:
        input: A matrix `[m, k]`.
        mat2: A matrix `[k, n]`.
        out: A tensor to copy the result into.

    Returns:
        The product `[m, n]`.

    Example:
        >>> torchops.mm(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0], [4.0]]))
        tensor([[11.]])
    """
    if input.dim() != 2 or mat2.dim() != 2:
        raise RuntimeError(f"torchops.mm: input {list(input.shape)} and mat2 {list(mat2.shape)} must be matrices")
    return deliver(_matmul(input, mat2), out)


@declare("products", "torch.bmm", "torch.Tensor.bmm")
def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiplies two batches of matrices, as `torch.bmm` does.

    It computes `out[b] = input[b] @ mat2[b]`, with no broadcasting.

    Args:
        input: Matrices `[b, m, k]`.
        mat2: Matrices `[b, k, n]`.
        out: A tensor to copy the result into.

    Returns:
        The products `[b, m, n]`.

    Example:
        >>> torchops.bmm(torch.ones(1000, 3, 4), torch.ones(1000, 4, 2)).shape
        torch.Size([1000, 3, 2])
    """
    return deliver(_bmm(input, mat2), out)


@declare("products", "torch.addmm", "torch.Tensor.addmm")
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """Adds a tensor to the product of two matrices, as `torch.addmm` does.

    It computes `beta * input + alpha * (mat1 @ mat2)`.

    Args:
        input: A tensor that broadcasts to `[m, n]`.
        mat1: A matrix `[m, k]`.
        mat2: A matrix `[k, n]`.
        beta: The factor of `input`. If it is 0, `input` is not read.
        alpha: The factor of the product. If it is 0, the matrices are not read.
        out: A tensor to copy the result into.

    Returns:
        The sum `[m, n]`.

    Example:
        >>> torchops.addmm(torch.tensor([10.0, 20.0]), torch.ones(1, 3), torch.ones(3, 2), alpha=2)
        tensor([[16., 26.]])
    """
    return deliver(_addmm(input, mat1, mat2, beta=beta, alpha=alpha), out)


@declare("products", "torch.baddbmm", "torch.Tensor.baddbmm")
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """Adds a tensor to the products of two batches of matrices, as `torch.baddbmm` does.

    It computes `beta * input + alpha * (batch1 @ batch2)`.

    Args:
        input: A tensor that broadcasts to `[b, m, n]`.
        batch1: Matrices `[b, m, k]`.
        batch2: Matrices `[b, k, n]`.
        beta: The factor of `input`. If it is 0, `input` is not read.
        alpha: The factor of the product. If it is 0, the matrices are not read.
        out: A tensor to copy the result into.

    Returns:
        The sums `[b, m, n]`.

    Example:
        >>> torchops.baddbmm(torch.ones(1), torch.ones(2, 1, 3), torch.ones(2, 3, 1), beta=0.5).flatten()
        tensor([3.5000, 3.5000])
    """
    return deliver(_baddbmm(input, batch1, batch2, beta=beta, alpha=alpha), out)


@declare("products", "torch.nn.functional.linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Applies a linear layer, as `torch.nn.functional.linear` does.

    It computes `input @ weight.T + bias`.

    Args:
        input: Rows of features `[*, k]`.
        weight: A matrix `[n, k]`, or one vector `[k]`.
        bias: A tensor that is added to each row of the result, usually `[n]`.
        out: A tensor to copy the result into.

    Returns:
        The result `[*, n]`, or `[*]` if `weight` is a vector.

    Example:
        >>> torchops.linear(torch.ones(3), torch.ones(2, 3), torch.tensor([0.0, 1.0]))
        tensor([3., 4.])
    """
    return deliver(_linear(input, weight, bias), out)


# FlopCounterMode passes these shapes in place of tensors.
Shape = Sequence[int]


def product_flops(x: Shape, out: Shape, transpose_x: bool = False) -> int:
    return 2 * math.prod(out) * x[-2 if transpose_x and len(x) > 1 else -1]


@register_flop_formula(ops.matmul)
def _matmul_flops(x: Shape, y: Shape, transpose_x: bool = False, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return product_flops(x, out_shape, transpose_x)


@register_flop_formula([ops.bmm, ops.linear])
def _plain_flops(x: Shape, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return product_flops(x, out_shape)


@register_flop_formula([ops.addmm, ops.baddbmm])
def _addmm_flops(addend: Shape, x: Shape, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return product_flops(x, out_shape)


@register_flop_formula(ops._matmul_grad)
def _gradient_flops(x: Shape | None, y: Shape | None, grad: Shape, x_sizes: Shape, *rest: Any, **options: Any) -> int:
    return sum(operand is not None for operand in (x, y)) * product_flops(x_sizes, grad, transpose_x=rest[3])


@register_flop_formula(ops._affine_grad)
def _affine_gradient_flops(x: Shape, y: Shape, grad: Shape, *rest: Any, **options: Any) -> int:
    return 2 * product_flops(x, grad, transpose_x=rest[2])
