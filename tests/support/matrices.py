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


def eps(dtype):
    return torch.finfo(dtype).eps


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


def spread(batch, m, n, dtype, device, hermitian=False):
    """Its singular values lie between 1 and 2, and are at least 1 / 2k apart, where k is their number."""
    k, wide = min(m, n), torch.promote_types(dtype, torch.float64)
    u, v = (torch.linalg.qr(torch.randn(*batch, rows, k, dtype=wide)).Q for rows in (m, n))
    values = 1 + (torch.arange(k) + torch.rand(*batch, 1, k) / 2) / k
    return ((u * values) @ (u if hermitian else v).mH).to(device, dtype)


GRADED_UPWARDS = [6, 9]  # among the kinds below


def awkward(m, n, dtype, device):
    """One batch of the matrices that iterations are known to go wrong on, in kinds of eight each."""
    wide = torch.promote_types(dtype, torch.float64)
    random = torch.randn(8, m, n, dtype=wide)
    identity, ones, k = torch.eye(m, n, dtype=wide), torch.ones(m, n, dtype=wide), min(m, n)
    rows, columns = (torch.logspace(0, -12, size, dtype=torch.float64) for size in (m, n))
    u, v = (torch.linalg.qr(torch.randn(8, size, k, dtype=wide)).Q for size in (m, n))
    above, below = ones.triu(1) - ones.triu(2), ones.tril(-1) - ones.tril(-2)
    clustered = 1 + torch.finfo(dtype).eps * torch.arange(k, dtype=torch.float64)
    wilkinson = identity * (torch.arange(n) - (n - 1) / 2).abs() + above + below
    companions = below + torch.eye(m, 1) * random
    singles = [0 * ones, ones, 3 * identity, identity.roll(1, 0), identity.flip(0), above, below, wilkinson]
    singles += [identity + above, identity + below, above + below, above - below, ones.triu(), ones.tril()]
    singles += [identity.roll(2, 0), ones - identity]
    batches = [random, random * 1e-30, random * 1e30, random * columns, random * columns.flip(0), companions]
    batches += [rows[:, None] * random * columns, (rows[:, None] * random * columns).flip(1, 2), random.real.round()]
    batches += [random[..., :1] @ random[:, :1], random[..., : (k + 1) // 2] @ random[:, : (k + 1) // 2]]
    batches += [(u * clustered) @ v.mH, (u * columns[:k]) @ v.mH, random * (torch.rand(8, m, n) < 0.3)]
    if m == n:
        batches += [(u * clustered) @ u.mH, (u * columns) @ u.mH, u @ (identity + above) @ u.mH]
    return torch.cat([torch.stack(singles), *batches]).to(device, dtype)
