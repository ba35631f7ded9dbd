"""Tells FlopCounterMode what the products cost. It passes shapes in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from torchops._library import ops

Shape = Sequence[int]


def _product(x: Shape, out: Shape, transpose_x: bool = False) -> int:
    return 2 * math.prod(out) * x[-2 if transpose_x and len(x) > 1 else -1]


@register_flop_formula(ops.matmul)
def _matmul(x: Shape, y: Shape, transpose_x: bool = False, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return _product(x, out_shape, transpose_x)


@register_flop_formula([ops.bmm, ops.linear])
def _plain(x: Shape, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return _product(x, out_shape)


@register_flop_formula([ops.addmm, ops.baddbmm])
def _addmm(addend: Shape, x: Shape, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return _product(x, out_shape)


@register_flop_formula(ops._contract)
def _contraction(x: Shape, y: Shape, *rest: Any, out_shape: Shape, **options: Any) -> int:
    return 2 * math.prod(torch.broadcast_shapes(x, y, out_shape))


@register_flop_formula(ops._contract_grad)
def _contraction_gradients(x: Shape, y: Shape, grad: Shape, *rest: Any, **options: Any) -> int:
    return 4 * math.prod(torch.broadcast_shapes(x, y, grad))


@register_flop_formula(ops._matmul_grad)
def _gradients(x: Shape | None, y: Shape | None, grad: Shape, x_sizes: Shape, *rest: Any, **options: Any) -> int:
    transpose_x = rest[3]
    return sum(operand is not None for operand in (x, y)) * _product(x_sizes, grad, transpose_x)


@register_flop_formula(ops._affine_grad)
def _affine_gradients(x: Shape, y: Shape, grad: Shape, *rest: Any, **options: Any) -> int:
    transpose_x = rest[2]
    return 2 * _product(x, grad, transpose_x)


@register_flop_formula(ops.matmul_max)
def _scores(x: Shape, y: Shape, *rest: Any, out_shape: Sequence[Shape], **options: Any) -> int:
    return _product(x, out_shape[0]) * y[-1]


@register_flop_formula(ops.matmul_max_grad)
def _chosen_rows(
    x: Shape, y: Shape, indices: Shape, grad: Shape, output_mask: Sequence[bool] = (True, True), **options: Any
) -> int:
    return sum(output_mask) * _product(x, grad)


@register_flop_formula(ops._token_losses)
def _token_losses(x: Shape, weights: Shape, *rest: Any, **options: Any) -> int:
    wanted = rest[-1]
    return (1 + wanted[0] + wanted[1]) * _product(x, (x[0], weights[0]))
