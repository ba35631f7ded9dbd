"""The switch's rules that only a GPU has. On the CPU, the "cuda_plans" setting applies them."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import long_strides, make, meta
from oracle import with_gradients
from switching import compiled_verdict, operators_run, rerouted, swapped

import torchops

ops, F32 = torch.ops.torchops, torch.float32
# Torch copies both operands of this one.
EQUATION, SHAPES = "bihd,bjhd->bhij", [(16, 64, 6, 128), (16, 96, 6, 128)]


def is_taken(function, *args):
    return torchops.explain(function, *args, quiet=True).forward[0].route == "torchops"


def test_estimates_for_an_h100():
    assert is_taken(
        torch.einsum, "brij,brpj->brpi", meta(256, 1024, 3, 3, dtype=F32), meta(256, 1024, 48, 3, dtype=F32)
    )
    assert is_taken(torch.einsum, "bhij,hg->bgij", meta(32, 16, 384, 384), meta(16, 16))
    assert not is_taken(torch.einsum, "ecd,edf->ecf", meta(16, 1024, 1024), meta(16, 1024, 2048))
    assert not is_taken(torch.einsum, "ij,ij->ij", meta(4096, 4096), meta(4096, 4096))
    assert is_taken(torch.max, meta(128, 128, 32, 180), -1)
    assert not is_taken(torch.max, meta(32, 180), -1)


@settings(max_examples=40)
@given(st.sampled_from(["bik,bkj->bij", "bik,bkj,j->bi", "biik,bkjl->bij", "...ik,...jk"]), st.randoms(), st.data())
def test_the_result_and_the_gradients_lie_as_torchs_do(gpu_rules, equation, random, data):
    extents = {"b": 30000, "i": 2, "j": 3, "k": 4, "l": 2}
    if "->" in equation:
        terms = ["".join(random.sample(term, len(term))) for term in equation.replace("->", ",").split(",")]
        equation = ",".join(terms[:-1]) + "->" + terms[-1]
    layouts = st.sampled_from(["contiguous", "transposed", "reversed"])
    inputs = [
        make([extents[label] for label in term], torch.float64, gpu_rules, data.draw(layouts))
        for term in equation.replace("...", "b").split("->")[0].split(",")
    ]
    function = partial(torch.einsum, equation)
    grad = torch.randn_like(function(*inputs))
    want = with_gradients(function, inputs, grad)
    with torchops.override():
        got = with_gradients(function, inputs, grad)
    torch.testing.assert_close(got, want)
    assert list(map(long_strides, got)) == list(map(long_strides, want))


@pytest.mark.parametrize(
    ("operator", "function", "shapes"),
    [
        ("max", lambda x: x.max(-1).values, [(3, 2**20)]),
        ("min", lambda x: torch.min(x.T, 0, True)[0], [(2**19, 5)]),
        ("logsumexp", lambda x: x.logsumexp((0, 2)), [(3, 4, 5)]),
        ("logsumexp", lambda x: torch.special.logsumexp(x, 1, True), [(3, 4, 5)]),
        ("einsum", partial(torch.einsum, EQUATION), SHAPES),
        ("baddbmm", lambda c, x, y: c.baddbmm(x, y.expand(30000, 5, 6), beta=2), [(4, 6), (30000, 4, 5), (5, 6)]),
    ],
)
def test_calls_are_rerouted_and_agree_with_stock(gpu_rules, operator, function, shapes):
    inputs = [make(shape, device=gpu_rules) for shape in shapes]
    grad = torch.randn_like(function(*inputs))
    want = with_gradients(function, inputs, grad)
    with torchops.override():
        assert operator in rerouted(with_gradients, function, inputs, grad)
        torch.testing.assert_close(with_gradients(function, inputs, grad), want)
    with torchops.override(only="solves"):
        assert not rerouted(with_gradients, function, inputs, grad)


def test_compare_measures_an_einsum(gpu_rules):
    inputs = [make(shape, device=gpu_rules).requires_grad_() for shape in SHAPES]
    report = torchops.compare(lambda: torch.autograd.grad(torch.einsum(EQUATION, inputs).sum(), inputs), repeats=1)
    (row,) = (row for row in report.rows if row.rerouted and row.operator == "einsum")
    assert row.shapes.endswith(EQUATION)
    assert report.difference < 1e-6


def multiply_and_sum(x, y):
    return (x[:, :, None] * y[:, None]).sum(3)


def test_what_a_compiled_multiply_and_sum_becomes(gpu_rules, any_gain):
    x, y = (make((4, 128, 96, 8), F32, gpu_rules).round().requires_grad_() for _ in range(2))
    assert swapped(multiply_and_sum, x, y) == ["_multiply_sum"]
    assert swapped(lambda a, b: torch.sum(torch.mul(a[:, :, None], b[0].half()), dim=(3,), keepdim=True), x, y) == [
        "_multiply_sum"
    ]

    def used_twice(a, b):
        product = a[:, :, None] * b[:, None]
        return product.sum(3), product.amax(3)

    def written_between(a, b):
        a = a + 1
        product = a[:, :, None] * b[:, None]
        a += 1
        return product.sum(3)

    for function in (used_twice, lambda a, b: (a * b).sum(2)):
        assert swapped(function, x, y) == []
    assert swapped(written_between, x.detach(), y.detach()) == []


@pytest.mark.parametrize(
    ("x", "y", "taken"),
    [
        ((8, 256, 1, 24, 64), (8, 1, 256, 24, 64), True),
        ((8, 256, 256, 24, 64), (1, 1, 1, 24, 64), False),  # which is bound by memory either way
        ((1, 32, 1, 24, 64), (1, 1, 32, 24, 64), False),  # which would cost the host more than it saves the GPU
    ],
)
def test_a_multiply_and_sum_is_taken_if_it_is_a_large_matrix_product(x, y, taken):
    factors = (meta(*shape, dtype=F32) for shape in (x, y))
    assert compiled_verdict("_multiply_sum", *factors, [4], False, F32)[0] == taken


def test_a_compiled_multiply_and_sum_keeps_its_precision(gpu_rules, allow_tf32, any_gain):
    allow_tf32()
    torch.compiler.reset()
    inputs = [make((4, 128, 96, 8), F32, gpu_rules) for _ in range(2)]
    grad = torch.randn_like(multiply_and_sum(*inputs))
    compiled = torch.compile(multiply_and_sum, fullgraph=True, dynamic=True)
    with torchops.override(), torch.autocast(gpu_rules, torch.bfloat16):
        got = with_gradients(compiled, inputs, grad)
        assert "_contract" in operators_run(with_gradients, compiled, inputs, grad)
    want = with_gradients(multiply_and_sum, [t.double() for t in inputs], grad.double())
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4, check_dtype=False)
    assert got[0].is_contiguous()


def test_compiled_estimates_for_an_h100():
    def taken(equation, *operands):
        return compiled_verdict("einsum", equation, [t.requires_grad_() for t in operands])[0]

    assert taken("bij,bkj->bik", meta(900000, 3, 3, dtype=F32), meta(900000, 3, 3, dtype=F32))
    # Inductor fuses the copies, which are all that stock loses here.
    assert not taken("bikc,bjkc->bijc", meta(1, 512, 512, 128), meta(1, 512, 512, 128))


def test_compiled_spellings(device, any_gain):
    x, y = (make((90000, 3, 3), device=device) for _ in range(2))
    assert swapped(lambda a, b: torch.einsum("bij,bkj->bik", a, b), x, y) == ["einsum"]
    assert swapped(lambda a, b: torch.einsum("bij,bjk,bkl->bil", [a, b, a]), x, y) == ["einsum"]
    assert swapped(lambda a, b: a.baddbmm(a, batch2=b[0].expand_as(b), alpha=2), x, y) == ["baddbmm"]
