"""Calls that cuBLAS gets wrong are right by name and under the switch. The data are integers, so every sum is exact."""

import random

import pytest
import torch
import torch.nn.functional as F
from layouts import meta
from oracle import with_gradients

import torchops

HALVES = [torch.float16, torch.bfloat16]
# (m, n, k) at which cuBLAS 13.1 leaves terms out on an H100, in some layout.
DROPPING = [
    (32, 8, 43656),
    (64, 16, 43664),
    (64, 64, 43656),
    (96, 128, 5378),
    (8, 16, 94112),
    (768, 128, 66888),
    (1, 128, 257720),
]


def integers(*shape, dtype):
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def exact_product(x, y):
    return (x.double() @ y.double()).to(x.dtype)


def switch_verdict(function, *operands):
    step = torchops.explain(function, *operands, quiet=True).forward[0]
    return step.route, step.detail


@pytest.mark.cuda
@pytest.mark.parametrize("routes", ["auto", "vendor"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_long_sums_lose_no_term(dtype, routes):
    rng = random.Random(0)
    # Each of these lengths would lose terms at some number of splits.
    lengths = [splits * 64 * rng.randint(20, 40) + 8 for splits in range(9, 130, 2)]
    drawn = [(rng.choice([8, 32, 64, 200]), rng.choice([8, 16, 96]), k) for k in lengths]
    with torchops.routes(routes):
        for m, n, k in DROPPING + drawn:
            x, y, bias = (
                integers(m, k, dtype=dtype),
                integers(k, n, dtype=dtype),
                torch.zeros(n, device="cuda", dtype=dtype),
            )
            want = exact_product(x, y)
            for a in (x, x.T.contiguous().T):
                for b in (y, y.T.contiguous().T):
                    assert torch.equal(torchops.matmul(a, b), want), (m, n, k)
                    assert torch.equal(torchops.addmm(bias, a, b), want), (m, n, k)
            assert torch.equal(torchops.bmm(x.expand(2, m, k), torch.stack([y, y])), want.expand(2, m, n))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), DROPPING)
def test_the_switch_repairs_stock(m, n, k, dtype):
    x, y = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype)
    want = exact_product(x, y)
    zeros = torch.zeros_like(want)
    with torchops.override():
        results = [
            x @ y,
            torch.mm(x, y, out=x.new_empty(0)),
            torch.addmm(zeros[0], x, y),
            torch.addmm(zeros, x, y, out=torch.empty_like(want)),
            zeros.clone().addmm_(x, y),
            torch.bmm(x[None], y[None])[0],
            torch.baddbmm(zeros, x[None], y[None])[0],
            torch.einsum("mk,kn->mn", x, y),
            with_gradients(lambda w: F.linear(y, w), [zeros], x.T)[1],
        ]
        with torch.inference_mode():
            results.append(x @ y)
        assert [torch.equal(result, want) for result in results] == [True] * len(results)
        assert torch.equal(torch.mv(y.T, x[0]), want[0])


def test_the_switch_takes_only_lengths_that_can_lose_terms():
    assert switch_verdict(torch.mm, meta(512, 43656), meta(43656, 512)) == ("torchops", "cuBLAS may get it wrong")
    assert switch_verdict(torch.mm, meta(512, 43648), meta(43648, 512)) == ("stock", "nothing to gain")


def test_no_plan_gives_blas_an_offset_that_overflows():
    def spaced(rows, columns, row_stride, dtype):
        return meta(rows * row_stride, dtype=dtype).as_strided((rows, columns), (row_stride, 1))

    with torchops.routes("vendor"):
        for x, y, packs in [
            (spaced(16, 1024, 2**30 + 4096, torch.bfloat16), meta(1024, 4096), True),
            (spaced(70000, 1024, 50264, torch.bfloat16), meta(1024, 4096), False),
            (meta(4, 17, dtype=torch.float64), spaced(17, 1, 142_606_320, torch.float64), True),
        ]:
            assert ("packs" in torchops.explain("matmul", x, y, quiet=True)["out"].detail) == packs
            assert (switch_verdict(torch.mm, x, y)[1] == "cuBLAS may get it wrong") == packs


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("routes", ["auto", "vendor"])
@pytest.mark.parametrize(
    ("dtype", "lines", "line", "distance", "other"),
    [
        (torch.bfloat16, 16, 1024, 2**30 + 4096, 4096),
        (torch.bfloat16, 16, 1024, 2**29 - 4096, 4096),
        (torch.float64, 17, 1, 142_606_320, 4),
        (torch.float32, 5000, 1, 472_536, 1024),
    ],
)
def test_lines_that_lie_far_apart(dtype, lines, line, distance, other, routes):
    dense = integers(lines, line, dtype=dtype)
    far = dense.new_empty((lines - 1) * distance + line).as_strided(dense.shape, (distance, 1)).copy_(dense)
    cases = [
        (lambda ns, t, u: ns.matmul(t, u), (line, other), (lines, other)),
        (lambda ns, t, u: ns.matmul(u, t), (other, lines), (other, line)),
        (lambda ns, t, u: ns.addmm(u.new_zeros(lines), u, t.T), (other, line), (other, lines)),
    ]
    for function, shape, result in cases:
        u, grad = integers(*shape, dtype=dtype), integers(*result, dtype=dtype)
        want = with_gradients(lambda t, u, f=function: f(torch, t, u), [dense.double(), u.double()], grad.double())
        with torchops.routes(routes), torchops.override():
            for namespace in (torchops, torch):
                got = with_gradients(lambda t, u, f=function, ns=namespace: f(ns, t, u), [far, u], grad)
                assert all(torch.equal(ours, exact.to(dtype)) for ours, exact in zip(got, want, strict=True))
    del far, got
    torch.cuda.empty_cache()


@pytest.fixture
def forbid_split_k():
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = (False, False)
    yield
    matmul.allow_bf16_reduced_precision_reduction = True


def test_plans_obey_the_flag_that_forbids_split_k(forbid_split_k):
    def splits(dtype, *shapes):
        plan = torchops.explain("matmul", *(meta(*shape, dtype=dtype) for shape in shapes), quiet=True)
        return any("partial sums" in step.detail and " 1 partial" not in step.detail for step in plan.steps)

    for shapes in [((3, 100001), (100001, 5)), ((1048576, 64), (64, 64)), ((512, 512), (128, 512, 784))]:
        assert (splits(torch.float16, *shapes), splits(torch.bfloat16, *shapes)) == (True, False)


@pytest.mark.cuda
def test_without_split_k_cublas_launches_no_reduction(forbid_split_k):
    def kernels(dtype):
        x, y = integers(128, 65536, dtype=dtype), integers(65536, 128, dtype=dtype)
        with torchops.routes("vendor"), torch.profiler.profile() as trace:
            results = torchops.matmul(x, y), torchops.addmm(x.new_zeros(128), x, y)
            torch.cuda.synchronize()
        assert all(torch.equal(result, exact_product(x, y)) for result in results)
        return any("splitkreduce" in event.name.lower() for event in trace.events())

    assert (kernels(torch.float16), kernels(torch.bfloat16)) == (True, False)
