"""Kinds of fault that matrix libraries have had, each with its known answer."""

import pytest
import torch
from gpu import usable_capability
from layouts import FLOATING, make
from oracle import assert_multilinear, exact, with_gradients

import torchops

NAN = float("nan")


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_a_zero_scalar_hides_its_operand(routed_device, dtype):
    bias, x, y, grad = (make(shape, dtype, routed_device) for shape in ((40, 24), (40, 32), (32, 24), (40, 24)))
    out, dbias, _, _ = with_gradients(lambda *t: torchops.addmm(*t, beta=0), [bias * NAN, x, y], grad)
    assert torch.equal(out, torchops.matmul(x, y))
    assert not dbias.any()
    assert torch.equal(torchops.addmm(bias, x * NAN, y, beta=2, alpha=0), 2 * bias)


def test_an_unused_gradient_adds_nothing_to_a_second_derivative(device):
    x, y, grad = (make(shape, device=device).requires_grad_() for shape in ((3, 4), (4, 5), (3, 5)))
    infinite = y * float("inf")
    _, dy = torch.autograd.grad(torchops.matmul(x, infinite), [x, infinite], grad, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dy.sum(), grad)[0], x @ torch.ones_like(y))


def test_an_empty_sum(device):
    x, y = make((3, 2, 0), device=device), make((3, 0, 3), device=device)
    out, dx, dy = with_gradients(torchops.matmul, [x, y], make((3, 2, 3), device=device))
    assert torch.equal(out, out.new_zeros(3, 2, 3))
    assert (dx.shape, dy.shape) == (x.shape, y.shape)
    bias = make(3, device=device)
    assert torch.equal(torchops.addmm(bias, x[0], y[0], beta=0.5), 0.5 * bias.expand(2, 3))
    shared = make((4, 5), device=device)
    _, _, dy = with_gradients(torchops.matmul, [make((0, 3, 4), device=device), shared], make((0, 3, 5), device=device))
    assert torch.equal(dy, torch.zeros_like(shared))


@pytest.mark.parametrize(
    "consume", [torch.sum, lambda t: torch.cat([t, 2 * t], -1).sin().sum(), lambda t: t.mT.contiguous().cos().sum()]
)
def test_strided_incoming_gradients(routed_device, consume):
    inputs = [make((3, 2, 40, 24), device=routed_device), make((2, 24, 36), device=routed_device)]
    got, want = (
        with_gradients(lambda x, y, f=f: consume(f(x, y)), inputs, None) for f in (torchops.matmul, torch.matmul)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.cuda
@pytest.mark.parametrize("routes", ["auto", "vendor"])
def test_a_batch_past_65535(routes):
    x, y = make((65536, 8, 64), torch.float16, "cuda"), make((65536, 64, 8), torch.float16, "cuda")
    with torchops.routes(routes):
        torch.testing.assert_close(torchops.bmm(x, y).double(), x.double() @ y.double(), rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("routes", ["auto", "vendor", "shallow", "reference"])
def test_offsets_past_2_to_the_31(routes):
    x, y = make((8209, 512, 1), torch.float16, "cuda"), make((8209, 1, 512), torch.float16, "cuda")
    with torchops.routes(routes):
        out = torchops.matmul(x, y)
        assert torch.equal(out, x * y)
        dx, dy = torch.ops.torchops.matmul_grad(x, y, out)
    torch.testing.assert_close(exact(dx[-2:]), exact(out[-2:]) @ exact(y[-2:]).mT, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(exact(dy[-2:]), exact(x[-2:]).mT @ exact(out[-2:]), rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.large
def test_a_run_reaches_offsets_just_under_4_gib():
    x, y = make((2**15, 1), torch.float16, "cuda"), make((1, 2**16 - 1), torch.float16, "cuda")
    with torchops.routes("shallow"):
        assert torchops.explain("matmul", x, y, quiet=True)["out"].route == "shallow"
        assert torch.equal(torchops.matmul(x, y), x * y)


@pytest.mark.cuda
@pytest.mark.large
def test_a_warp_reaches_offsets_just_under_2_to_the_31():
    x, y = make((2**23 - 8, 16, 1), torch.float16, "cuda"), make((2**23 - 8, 1, 16), torch.float16, "cuda")
    with torchops.routes("warp"):
        assert torchops.explain("matmul", x, y, quiet=True)["out"].route == "warp"
        assert torch.equal(torchops.matmul(x, y), x * y)


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize(("batch", "rows"), [(1, 2**25 - 1), (8209, 4096)], ids=["in a matrix", "past them in a batch"])
def test_a_gathered_tile_reaches_offsets_of_31_bits(batch, rows):
    if usable_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")
    x, y = make((batch, rows, 1), torch.float32, "cuda"), make((batch, 1, 64), torch.float32, "cuda")
    with torchops.routes("dmma"):
        assert {step.route for step in torchops.explain("matmul", x, y, quiet=True).steps} == {"dmma"}
        out = torchops.matmul(x, y)
        assert torch.equal(out, x * y)
        dx, _ = torch.ops.torchops.matmul_grad(x, y, out)
    torch.testing.assert_close(dx, x * y.square().sum(-1, keepdim=True))


@pytest.mark.cuda
@pytest.mark.large
def test_a_broadcast_operand_is_not_expanded():
    x, y = make((4096, 256, 1, 100), torch.float32, "cuda"), make((256, 100, 100), torch.float32, "cuda")
    grad = torch.randn_like(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = with_gradients(torchops.matmul, [x, y], grad)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * sum(t.nbytes for t in results)
    torch.testing.assert_close(
        exact(results[2][-1]), exact(x[:, -1, 0]).T @ exact(grad[:, -1, 0]), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1027, 515), (515, 2051)),
        ((8, 12, 197, 64), (8, 12, 64, 197)),
        ((128, 128), (64, 128, 392)),
        ((16, 1, 32, 64), (1, 32, 64, 180)),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "heads", "misaligned"])
def test_sizes_at_which_packing_and_partial_sums_pay(device, a, b, layout):
    x, y = make(a, torch.bfloat16, device, layout), make(b, torch.bfloat16, device, layout)
    grad = make((x.to("meta") @ y.to("meta")).shape, torch.bfloat16, device)
    for routes in ("auto", "vendor") if device == "cuda" else ("cuda_plans",):
        with torchops.routes(routes):
            assert_multilinear(torchops.matmul, torch.matmul, [x, y], grad)
