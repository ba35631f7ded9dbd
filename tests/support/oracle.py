"""Comparing with float64 on the CPU, element by element."""

import torch


def exact(t):
    """The same values in double precision, contiguous, with no lazy flags."""
    wide = torch.complex128 if t.is_complex() else torch.float64
    return t.detach().resolve_conj().resolve_neg().to("cpu", wide).contiguous()


def with_gradients(function, inputs, grad):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves)
    return (out.detach(), *torch.autograd.grad(out, leaves, grad))


def assert_rounded(got, want, magnitude, terms, intermediate=0):
    """Allows one rounding to the result's type, and the accumulator's error over a sum of `terms` terms.

    `magnitude` is the sum of the terms' magnitudes. `intermediate` bounds another value that may be rounded too.
    """
    assert got.shape == want.shape
    result = torch.finfo(got.dtype)
    accumulator = min(result.eps, torch.finfo(torch.float32).eps)
    bound = (
        result.eps * (0.5 * want.abs() + intermediate + result.tiny) + (8 + 4 * terms**0.5) * accumulator * magnitude
    )
    excess = (exact(got) - want).abs() - bound
    assert bool((excess <= 0).all()), f"error is over its bound by {excess.max():.3g}, at {excess.argmax()}"


def assert_multilinear(ours, stock, inputs, grad, absolute=None, added=False):
    """Checks a sum of products and its gradients. On magnitudes, the same function bounds the rounding error."""
    before = [t.clone() for t in (*inputs, grad)]
    got = with_gradients(ours, inputs, grad)
    wide = [exact(t) for t in inputs]
    want = with_gradients(stock, wide, exact(grad))
    scale = with_gradients(absolute or stock, [t.abs() for t in wide], exact(grad).abs())
    terms = max(size for t in (*inputs, grad) for size in (1, *t.shape))
    for result, expected, magnitude in zip(got, want, scale, strict=True):
        assert result.dtype == grad.dtype
        # Some cuBLAS kernels round the product before they add to it.
        intermediate = expected.abs() + 2 * wide[0].abs() if added and result is got[0] else 0
        assert_rounded(result, expected, magnitude, terms, intermediate)
    assert all(torch.equal(t, copy) for t, copy in zip((*inputs, grad), before, strict=True))
    return got
