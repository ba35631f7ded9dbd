"""TF32 is used where torch allows it for a product, and nowhere else."""

import itertools
from functools import partial

import pytest
import torch
from layouts import GATHERED_TILES, LAYOUTS, make, meta
from oracle import exact, with_gradients

import torchops

SINGLE = [torch.float32, torch.complex64]


def integers(shape, dtype, layout):
    """TF32 holds these exactly, and fp32 their sums."""
    parts = torch.randint(-8, 9, (*shape, 2), device="cuda").float()
    return LAYOUTS[layout](torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0])


@pytest.mark.cuda
def test_tf32_is_used_only_when_allowed(allow_tf32):
    bias, x, y = (make(shape, torch.float32, "cuda") for shape in ((512,), (512, 512), (512, 512)))

    def errors():
        pairs = [
            (torchops.matmul(x, y), exact(x) @ exact(y)),
            (torchops.addmm(bias, x, y), exact(x) @ exact(y) + exact(bias)),
        ]
        return [(exact(got) - want).norm() / want.norm() for got, want in pairs]

    assert max(errors()) < 2e-6
    allow_tf32()
    assert min(errors()) > 1e-5


@pytest.mark.parametrize("dtype", [*SINGLE, torch.float64, torch.complex128], ids=str)
def test_plans_say_when_they_round(dtype, allow_tf32):
    def rounds():
        with torchops.routes("dmma"):
            steps = torchops.explain("matmul", *[meta(9, 70, 70, dtype=dtype)] * 2, quiet=True).steps
        return {"in TF32" in step.detail for step in steps}

    assert rounds() == {False}
    allow_tf32()
    assert rounds() == {dtype in SINGLE}


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", SINGLE, ids=str)
@pytest.mark.parametrize("shapes", GATHERED_TILES, ids=str)
def test_gathered_tiles_of_small_integers_are_exact(shapes, dtype, allow_tf32):
    allow_tf32()
    out = torch.matmul(*(meta(*shape) for shape in shapes)).shape
    names = ["contiguous", "contiguous", "contiguous", "adjoint", "conjugate", "heads", "odd_padded", "stepped"]
    with torchops.routes("dmma"):
        for first in range(len(names)):
            mix = itertools.islice(itertools.cycle(names), first, None)
            x, y, grad = (integers(shape, dtype, name) for shape, name in zip((*shapes, out), mix, strict=False))
            got = with_gradients(torchops.matmul, [x, y], grad)
            want = with_gradients(torch.matmul, [exact(x), exact(y)], exact(grad))
            assert all(torch.equal(exact(ours), theirs) for ours, theirs in zip(got, want, strict=True))


@pytest.mark.cuda
def test_factors_are_rounded_to_nearest(allow_tf32):
    allow_tf32()
    x, eye = make((300, 200), torch.float32, "cuda"), torch.eye(200, device="cuda")
    with torchops.routes("dmma"):
        for got in (torchops.matmul(x, eye), torchops.matmul(eye, x.T).T):
            assert ((got - x).abs() <= 2**-11 * x.abs()).all()


@pytest.mark.cuda
@pytest.mark.parametrize("routes", ["auto", "vendor", "dmma"])
@pytest.mark.parametrize("dtype", SINGLE, ids=str)
@pytest.mark.parametrize(("batch", "n", "columns"), [(40, 100, 70), (2, 700, 1200)])
def test_a_solve_and_its_gradients_ignore_the_setting(batch, n, columns, dtype, routes, allow_tf32):
    a = make((batch, n, n), dtype, "cuda") / n + torch.eye(n, device="cuda")
    b, grad = (make((batch, n, columns), dtype, "cuda") for _ in range(2))
    solve = partial(torchops.solve_triangular, upper=False)
    with torchops.routes(routes):
        before = with_gradients(solve, [a, b], grad)
        allow_tf32()
        torch.testing.assert_close(with_gradients(solve, [a, b], grad), before, rtol=0, atol=0)
