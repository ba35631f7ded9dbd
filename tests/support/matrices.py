"""Matrices for the tests of factorisations, and the check that those tests share."""

import torch
from hypothesis import strategies as st
from layouts import LAYOUTS, REPEATING, long_strides, make
from oracle import exact, with_gradients

WIDE = [torch.float32, torch.float64, torch.complex64, torch.complex128]
ORDERS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 32, 33, 50, 70]
BATCHES = [(), (1,), (3,), (2, 5), (41,)]

dtypes, orders, batches = map(st.sampled_from, (WIDE, ORDERS, BATCHES))
keeping = st.sampled_from([name for name in LAYOUTS if name not in REPEATING])
any_layout = st.sampled_from(list(LAYOUTS))


def definite(batch, n, dtype, device):
    a = make((*batch, n, n), dtype, device) / (8 * n**0.5)
    return a + a.mH + torch.eye(n, device=device)


def general(batch, n, dtype, device):
    """Well conditioned, but only with pivoting."""
    a = make((*batch, n, n), dtype, device) / (8 * n**0.5) + torch.eye(n, device=device)
    return a[..., torch.randperm(n), :]


def check(ours, stock, inputs, grad_layout="contiguous", roundings=40):
    """Every element, to a few roundings of the largest. The result lies as torch's does."""
    theirs = stock(*inputs)
    grad = make(theirs.shape, theirs.dtype, theirs.device, grad_layout)
    before = [t.clone() for t in inputs]
    got = with_gradients(ours, inputs, grad)
    want = with_gradients(stock, [exact(t) for t in inputs], exact(grad))
    assert long_strides(got[0]) == long_strides(theirs)
    for result, expected in zip(got, want, strict=True):
        assert result.dtype == theirs.dtype
        bound = roundings * torch.finfo(result.dtype).eps * max(1, expected.abs().max())
        torch.testing.assert_close(exact(result), expected, rtol=0, atol=bound)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)


def broadcast_pair(data, batch):
    kinds = st.sampled_from([batch, batch, batch[1:], (1,) * len(batch), batch[:1] + (1,) * len(batch[1:])])
    return data.draw(kinds), data.draw(kinds)
