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
    """`torch.matmul`. The flags swap the last two axes of an operand, and mean nothing for a vector."""
    return deliver(_matmul(input, other, transpose_x, transpose_y), out)


@declare("products", "torch.mm", "torch.Tensor.mm")
def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.mm`."""
    if input.dim() != 2 or mat2.dim() != 2:
        raise RuntimeError(f"torchops.mm: input {list(input.shape)} and mat2 {list(mat2.shape)} must be matrices")
    return deliver(_matmul(input, mat2), out)


@declare("products", "torch.bmm", "torch.Tensor.bmm")
def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.bmm`."""
    return deliver(_bmm(input, mat2), out)


@declare("products", "torch.addmm", "torch.Tensor.addmm")
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.addmm`. `input` is not read if `beta` is 0, nor the matrices if `alpha` is."""
    return deliver(_addmm(input, mat1, mat2, beta=beta, alpha=alpha), out)


@declare("products", "torch.baddbmm", "torch.Tensor.baddbmm")
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.baddbmm`. It reads its operands as `addmm` does."""
    return deliver(_baddbmm(input, batch1, batch2, beta=beta, alpha=alpha), out)


@declare("products", "torch.nn.functional.linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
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
