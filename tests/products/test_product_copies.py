"""The copies that pack an operand, which must move every bit whatever the order and alignment of its axes."""

import itertools

import pytest
import torch
from layouts import FLOATING, make

from torchops._library import ops

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", FLOATING[1:], ids=str)
@pytest.mark.parametrize(
    "shape", [(520, 328), (8, 24, 1000), (300, 12, 44), (6, 2, 12002), (5, 24, 40, 32), (4, 6, 8, 10, 80)], ids=str
)
def test_every_order_of_axes(shape, dtype):
    orders = list(itertools.permutations(range(len(shape))))
    layouts = itertools.cycle(["contiguous", "padded", "conjugate", "reversed", "misaligned"])
    for order, layout in zip(orders[:: 1 + len(orders) // 25] * 2, layouts, strict=False):
        x = make(shape, dtype, "cuda", layout)
        copy = ops._snapshot(x, order)
        assert copy.permute(order).is_contiguous()
        assert torch.equal(copy, x), (order, layout)


@pytest.mark.parametrize("dtype", FLOATING[1:5], ids=str)
@pytest.mark.parametrize("columns", [297, 301, 303])
def test_aligned_lines_that_end_within_a_vector(columns, dtype):
    x = make((504, 304), dtype, "cuda")[:, :columns]
    assert torch.equal(ops._snapshot(x, [1, 0]), x)
