"""TF32 is used where torch allows it for a product, and nowhere else."""

import itertools
from functools import partial

import pytest
import torch
from layouts import GATHERED_TILES, LAYOUTS, make, meta
from oracle import exact, with_gradients
from processes import fresh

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


@pytest.mark.cuda
def test_the_environment_can_forbid_it():
    fresh("tf32_forbidden_by_the_environment", NVIDIA_TF32_OVERRIDE="0")


@pytest.mark.cuda
@pytest.mark.parametrize("routes", ["auto", "vendor", "dmma"])
def test_it_is_not_used_where_torch_would_not(routes, allow_tf32):
    allow_tf32()

    def rounds(matmul, x, y):
        want = x.double() @ y.double()
        return bool((matmul(x, y) - want).norm() > 1e-5 * want.norm())

    batches = [((), ()), ((500,), (500,)), ((20, 1), (30,)), ((), (500,))]
    for (left, right), m, n, k in itertools.product(batches, (1, 4, 16, 49), (1, 4, 16, 49), (1, 8, 24, 64, 200)):
        x, y = make((*left, m, k), torch.float32, "cuda"), make((*right, k, n), torch.float32, "cuda")
        with torchops.routes(routes):
            assert rounds(torch.matmul, x, y) or not rounds(torchops.matmul, x, y), (x.shape, y.shape)


@pytest.mark.cuda
def test_a_solves_recorded_backward_ignores_the_setting(allow_tf32):
    allow_tf32()
    a = make((40, 100, 100), torch.float32, "cuda") / 100 + torch.eye(100, device="cuda")
    b, grad = make((2, 40, 100, 70), torch.float32, "cuda")
    out = torchops.solve_triangular(a.requires_grad_(), b, upper=False)
    (da,) = torch.autograd.grad(out, a, grad, create_graph=True)
    want = with_gradients(partial(torch.linalg.solve_triangular, upper=False), [exact(a), exact(b)], exact(grad))[1]
    assert (exact(da) - want).norm() < 1e-5 * want.norm()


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
