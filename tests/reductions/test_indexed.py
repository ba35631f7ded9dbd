"""max and min along an axis, with their indices."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import REAL, layout_names, make
from oracle import exact

import torchops

ops = torch.ops.torchops
NAN = math.nan
SHAPES = [(1,), (7, 1), (50, 32), (1100, 4), (70, 180), (5, 1027), (3, 20011), (3, 203, 16), (301, 5, 3), (90, 64, 20)]


def first_extremum(op, x, dim):
    """By the definition: the first NaN, or else the first of the best."""
    x = exact(x)
    best = x.amax(dim, True) if op == "max" else x.amin(dim, True)
    places = torch.arange(x.shape[dim]).view([-1 if d == dim else 1 for d in range(x.dim())])
    return best, places.where((x == best) | x.isnan(), x.shape[dim]).amin(dim, True)


def check(op, x, dim, keepdim, grad_layout="contiguous"):
    x = x.detach().requires_grad_()
    got = getattr(torchops, op)(x, dim, keepdim)
    values, indices = first_extremum(op, x, dim)
    stock = getattr(torch, op)(x, dim, keepdim)
    assert type(got) is type(stock)
    assert [(t.shape, t.dtype, t.requires_grad) for t in got] == [(t.shape, t.dtype, t.requires_grad) for t in stock]
    assert torch.equal(got.indices.cpu().view(indices.shape), indices)
    torch.testing.assert_close(exact(got.values).view(values.shape), values, rtol=0, atol=0, equal_nan=True)
    grad = make(got.values.shape, x.dtype, x.device, grad_layout)
    (dx,) = torch.autograd.grad(got.values, x, grad)
    assert dx.is_contiguous()
    assert torch.equal(exact(dx), torch.zeros(x.shape).double().scatter(dim, indices, exact(grad).view(indices.shape)))


@given(
    st.sampled_from(["max", "min"]),
    st.sampled_from(SHAPES),
    st.sampled_from(REAL),
    layout_names,
    layout_names,
    st.data(),
)
def test_against_the_definition(either_route, op, shape, dtype, layout, grad_layout, data):
    x = make(shape, dtype, either_route, layout)
    if layout not in ("expanded_first", "expanded_last", "overlapping"):
        x.round_()  # many ties
        odd = data.draw(st.sampled_from([None, NAN, math.inf, -math.inf]))
        if odd is not None:
            x.masked_fill_(torch.rand(shape, device=x.device) < data.draw(st.sampled_from([0.02, 1])), odd)
    check(op, x, data.draw(st.integers(0, len(shape) - 1)), data.draw(st.booleans()), grad_layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((2**21 + 77,), 0), ((3, 700001), 1), ((33, 70008), 0), ((70, 30522), 0), ((5, 150001, 3), 2)]
)
def test_large_ones(device, shape, dim, dtype):
    check("max", make(shape, dtype, device), dim, False)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("columns", [5401, 5402])
def test_long_columns_of_odd_lines_scatter_their_gradient(columns, dtype):
    for layout in ("contiguous", "stepped", "expanded_first"):
        check("min", make((3, 130, columns), dtype, "cuda").round(), 1, False, layout)


def test_the_first_tie_and_the_first_nan_win(device):
    x = torch.tensor([[1, 3, 3, 0], [1, NAN, 3, NAN], [1, 1, 1, 1]], device=device, requires_grad=True)
    values, indices = torchops.max(x, 1)
    assert (indices.tolist(), torchops.min(x, dim=-1).indices.tolist()) == ([1, 1, 0], [3, 1, 0])
    (dx,) = torch.autograd.grad(values, x, torch.full_like(values, math.inf))
    assert torch.equal(dx, torch.where(torch.eye(4, device=device)[[1, 1, 0]] == 1, math.inf, 0))


def test_every_way_to_call_it():
    x = torch.randn(3, 4)
    for args, kwargs in (((1, True), {}), ((), {"axis": 0, "keepdims": True}), ((x.flip(0),), {}), ((), {"other": -x})):
        torch.testing.assert_close(torchops.min(x, *args, **kwargs), torch.min(x, *args, **kwargs))
    for other in (x.long(), x > 0, x[0, 0], x[:0]):
        torch.testing.assert_close(torchops.max(other, -1), torch.max(other, -1))
    with pytest.raises(IndexError, match="non-zero size"):
        torchops.max(x[:0], 0)


@pytest.mark.cuda
@pytest.mark.parametrize("length", [5, 64, 300])
def test_an_index_out_of_range_writes_nothing(length):
    indices = torch.tensor([-1, length, 2**32 + 1, -(2**63), 2], device="cuda")
    dx = ops.max_with_indices_grad(torch.ones(5, device="cuda"), indices, [5, length], 1)
    assert dx.nonzero().tolist() == [[4, 2]]


@pytest.mark.cuda
@pytest.mark.large
def test_an_axis_too_long_for_the_kernels():
    x = torch.zeros(2**32, dtype=torch.bfloat16, device="cuda")
    x[2**32 - 5] = 1
    (dx,) = torch.autograd.grad(torchops.max(x.requires_grad_(), 0).values, x)
    assert (dx[2**32 - 5].item(), dx.sum().item()) == (1, 1)
