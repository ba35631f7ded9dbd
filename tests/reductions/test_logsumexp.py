"""logsumexp and its gradient, against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import DENSE, LAYOUTS, REAL, REDUCTIONS, layout_names, make
from oracle import assert_rounded, exact, with_gradients

import torchops

ops = torch.ops.torchops
NAN, INF = math.nan, math.inf


def check(x, dim, keepdim, grad_layout="contiguous"):
    dim = dim or list(range(x.dim())) or [0]
    grad = make(x.sum(dim, keepdim).shape, x.dtype, x.device, grad_layout)
    got = with_gradients(lambda t: torchops.logsumexp(t, dim, keepdim), [x], grad)
    want = with_gradients(lambda t: t.logsumexp(dim, keepdim), [exact(x)], exact(grad))
    # The difference from the result is rounded before its exponential is taken.
    largest = 1 + exact(x).abs().max()
    assert_rounded(got[0], want[0], largest, 1)
    assert_rounded(got[1], want[1], largest * want[1].abs(), 1)
    return got


@given(st.sampled_from(REDUCTIONS), st.sampled_from(REAL), layout_names, layout_names, st.booleans(), st.integers(1, 9))
def test_against_float64(either_route, problem, dtype, layout, grad_layout, keepdim, scale):
    shape, dim = problem
    x = LAYOUTS[layout](scale * make(shape, dtype, either_route))
    out, dx = check(x, dim, keepdim, grad_layout)
    assert out.is_contiguous()
    assert layout not in DENSE or dx.stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((2**21 + 77,), 0), ((33, 70008), 0), ((600, 65, 65), 1)])
def test_large_ones(device, shape, dim, dtype):
    check(make(shape, dtype, device), [dim], False)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("length", [3, 64, 5000])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_infinities_and_nans_keep_to_their_rows(device, dtype, length, layout):
    x = make((7, length), dtype, device, layout)
    x[0], x[1, 1], x[2, 2], x[3, 1:], x[4] = -INF, INF, NAN, -INF, 6e4
    x[5, 0], x[5, -1] = INF, -INF
    grad = torch.ones_like(x[:, 0])
    out, dx = with_gradients(lambda t: torchops.logsumexp(t, 1), [x], grad)
    want, want_dx = with_gradients(lambda t: t.logsumexp(1), [exact(x)], exact(grad))
    assert out[:2].tolist() == [-INF, INF]
    torch.testing.assert_close(out.cpu(), want.to(dtype), equal_nan=True)
    torch.testing.assert_close(dx.cpu(), want_dx.to(dtype), equal_nan=True, rtol=1e-2, atol=1e-6)


def test_a_half_types_gradient_does_not_see_the_results_rounding(device):
    x = (torch.randn(8, 64, device=device) + 100).bfloat16()
    _, dx = with_gradients(lambda t: torchops.logsumexp(t, 1), [x], torch.ones_like(x[:, 0]))
    assert (dx.float().sum(1) - 1).abs().max() < 4e-3


def test_what_goes_to_torch():
    for x in (torch.arange(6).view(2, 3), torch.randn(2, 3, dtype=torch.complex64), torch.ones(2, 0)):
        torch.testing.assert_close(torchops.logsumexp(x, axis=1), torch.logsumexp(x, 1))
    with pytest.raises(TypeError, match="dim is required"):
        torchops.logsumexp(torch.ones(2))
