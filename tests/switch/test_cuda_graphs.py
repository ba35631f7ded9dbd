"""With the switch on, mode="reduce-overhead" captures steps in which torch's own operators would wait for the host."""

import pytest
import torch
from matrices import spread
from torch.profiler import ProfilerActivity, profile

import torchops

linalg = torch.linalg


def kalman_update(p, h):
    factor = linalg.cholesky_ex(h @ p @ h.mT).L
    return torch.cholesky_solve(h @ p, factor).square().sum() + linalg.solve_triangular(factor, h, upper=False).sum()


def decompositions(p, h):
    u, s, vh = linalg.svd(h, full_matrices=False)
    values, vectors = linalg.eigh(p)
    spectra = ((u * s[:, None].log()) @ vh).sum() + ((vectors * values[:, None].log()) @ vectors.mT).sum()
    return spectra + linalg.pinv(h).sum() + linalg.slogdet(p).logabsdet.sum() + linalg.qr(p).R.square().sum()


@pytest.mark.cuda
@pytest.mark.parametrize("loss", [kalman_update, decompositions])
def test_both_passes_are_replayed(loss):
    torch.compiler.reset()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)

    def step(function, inputs):
        value = function(*inputs)
        return [t.clone() for t in (value, *torch.autograd.grad(value, inputs))]

    for _ in range(4):
        inputs = [
            spread((4096,), 6, 6, torch.float64, "cuda", hermitian=True).requires_grad_(),
            spread((4096,), 3, 6, torch.float64, "cuda").requires_grad_(),
        ]
        with torchops.override(), profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            got = step(compiled, inputs)
        torch.testing.assert_close(got, step(loss, inputs))
    calls = [event.name for event in trace.events()]
    assert calls.count("cudaGraphLaunch") == 2
    assert "cudaStreamSynchronize" not in calls
