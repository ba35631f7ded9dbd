"""matmul_max against the product and maximum that it stands for. Small integers make every score exact."""

import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, REAL, layout_names, meta
from oracle import exact, with_gradients
from switching import operators_run, swapped

import torchops
from torchops.diagnostics.measure import peak_bytes
from torchops.ops.fused import stock_matmul_max

ops = torch.ops.torchops
BF16, INF = torch.bfloat16, math.inf
SHAPES = [
    ((5, 8), (8, 1)),
    ((1, 3), (3, 7)),
    ((150, 64), (64, 500)),
    ((9, 1, 32, 128), (1, 5, 128, 180)),
    ((3, 1, 20, 72), (7, 72, 65)),
    ((4, 130, 24), (4, 24, 64)),
    ((2, 3, 1, 17, 16), (2, 1, 4, 16, 193)),
    ((300, 37), (3, 37, 50)),
    ((140, 16), (2, 16, 256)),
    ((3, 1, 8), (300, 1, 8, 9)),
]


def integers(shape, dtype, device, layout="contiguous"):
    return LAYOUTS[layout](torch.randint(-2, 3, shape, device=device).to(dtype))


def check(x, y, mask=None, grad_layout="contiguous"):
    """The scores are rounded to their type before they are compared."""
    wide = [exact(x), exact(y)]
    scores = (wide[0] @ wide[1]).to(x.dtype)
    values, indices = (scores if mask is None else scores.masked_fill(~mask.cpu(), -INF)).max(-1)
    got = torchops.matmul_max(x, y, mask=mask)
    assert torch.equal(got.indices.cpu(), indices)
    assert torch.equal(got.values.cpu(), values)

    def chosen(left, right):
        product = left @ right
        return (product if mask is None else product * mask.cpu()).gather(-1, indices[..., None])[..., 0]

    grad = integers(values.shape, x.dtype, x.device, grad_layout)
    _, *gradients = with_gradients(lambda *t: torchops.matmul_max(*t, mask=mask)[0], [x, y], grad)
    for gradient, want in zip(gradients, with_gradients(chosen, wide, exact(grad))[1:], strict=True):
        assert torch.equal(gradient.cpu(), want.to(x.dtype))


usual = st.sampled_from(["contiguous", "transposed"]) | layout_names


@given(st.sampled_from(SHAPES), st.sampled_from([BF16, *REAL]), usual, usual, layout_names, st.data())
def test_against_the_definition(either_route, shapes, dtype, x_layout, y_layout, grad_layout, data):
    x, y = (
        integers(shape, dtype, either_route, layout) for shape, layout in zip(shapes, (x_layout, y_layout), strict=True)
    )
    whole = (x.to("meta") @ y.to("meta")).shape
    of_columns = (*y.shape[:-2], 1, y.shape[-1])
    shape = data.draw(st.sampled_from([None, of_columns, of_columns, whole[-1:], (*whole[:-1], 1), whole]))
    share = data.draw(st.sampled_from([0.02, 0.7]))
    mask = shape and LAYOUTS[data.draw(usual)](torch.rand(shape, device=either_route) < share)
    check(x, y, mask, grad_layout)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((40000, 16), (16, 1000)),
        ((300, 72), (72, 140001)),
        ((130, 1, 32, 128), (1, 40, 128, 700)),
        ((100, 200), (300, 200, 500)),
        ((16890, 8), (8, 65400)),
        ((16890, 8), (8, 66000)),
    ],
    ids=str,
)
def test_a_block_takes_several_tiles_of_a_row(shapes, layout):
    x, y = (integers(shape, BF16, "cuda", layout) for shape in shapes)
    # The last column wins some rows, and ties with an earlier one in others.
    y[..., -1] *= 2
    for mask in (None, torch.rand((*y.shape[:-2], 1, y.shape[-1]), device="cuda") < 0.5):
        torch.testing.assert_close(
            torchops.matmul_max(x, y, mask=mask), stock_matmul_max(x, y, mask=mask), rtol=0, atol=0
        )


@pytest.mark.cuda
def test_the_first_nan_of_several_tiles_wins():
    x, y = torch.ones(132 * 128, 8, dtype=BF16, device="cuda"), integers((8, 1000), BF16, "cuda")
    y[0, [3, 500]], y[0, [301, 309, 900]] = INF, math.nan
    values, indices = torchops.matmul_max(x, y)
    assert values.isnan().all()
    assert (indices == 301).all()


@pytest.mark.cuda
def test_many_rows_that_each_choose_in_many_documents():
    check(integers((1030, 512), BF16, "cuda"), integers((270, 512, 3), BF16, "cuda"))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_first_of_scores_that_round_alike_wins(device, dtype):
    x, y = integers((70, 32), dtype, device), integers((32, 400), dtype, device)
    x[:, 0], y[0] = 64, 64
    check(x, y)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_padding_never_wins_and_a_hidden_row_passes_nothing(device, dtype):
    x, y = 1 + integers((40, 16), dtype, device).abs(), -1 - integers((3, 16, 70), dtype, device).abs()
    y[..., 50:] = 0
    mask = torch.arange(70, device=device) < torch.tensor([50, 1, 0], device=device).view(3, 1, 1)
    check(x, y, mask)
    values, _, dy = with_gradients(lambda *t: torchops.matmul_max(*t, mask=mask)[0], [x, y], x.new_full((3, 40), INF))
    assert (values[:2] < 0).all()
    assert (values[2] == -INF).all()
    assert not dy[2].any()


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_nan_infinity_and_signed_zero(device, dtype):
    x, y = torch.zeros(9, 8, dtype=dtype, device=device), torch.zeros(4, 8, 304, dtype=dtype, device=device)
    x[:, 0] = 1
    y[0, 0, [5, 75, 299]], y[0, 0, 3] = math.nan, INF
    y[1, 0, [200, 299]], y[2, 0], y[3, 0, :100] = INF, -INF, -0.0
    values, indices = torchops.matmul_max(x, y)
    assert indices[:, 8].tolist() == [5, 200, 0, 0]
    torch.testing.assert_close(values[:, 8], values.new_tensor([math.nan, INF, -INF, 0]), equal_nan=True)


def test_many_rows_that_choose_one_column(device):
    x, y = 1 + integers((9001, 16), BF16, device).abs(), integers((2, 16, 40), BF16, device)
    y[0, :, 7] = 4
    check(x, y)
    x, grad = torch.rand_like(x), torch.randn(2, 9001, device=device).to(BF16)
    first, second = (with_gradients(lambda *t: torchops.matmul_max(*t)[0], [x, y], grad) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_other_types_go_in_chunks(device):
    x, y = integers((3, 4000, 8), torch.float32, device), integers((8, 4001), torch.float32, device)
    check(x[:1], y)
    assert peak_bytes(partial(torchops.matmul_max, x, y), device == "cuda") < 3 * 4000 * 4001 * 4 / 4


@pytest.mark.parametrize("masked", [False, True])
def test_chunks_of_columns_keep_the_first_best(either_route, masked):
    x, y = integers((2, 2100, 2), torch.float64, either_route), integers((2, 2, 3100), torch.float64, either_route)
    y[0, :, -1] = 3
    check(x, y, (torch.arange(3100, device=either_route) > 1500) if masked else None)
    y[1, 0, [1700, 3000]] = math.nan
    assert (torchops.matmul_max(x, y).indices[1] == 1700).all()


@pytest.mark.parametrize(
    "shapes", [((256, 128), (128, 2**22)), ((2**22, 128), (128, 256)), ((64, 4096, 128), (64, 128, 4096))]
)
def test_a_chunk_has_many_rows_and_many_columns(shapes):
    plan = torchops.explain(torchops.matmul_max, *(meta(*shape, dtype=torch.float32) for shape in shapes), quiet=True)
    sides = re.findall(r" m=(\d+) n=(\d+) k=128", str(plan))
    assert sides
    assert min(int(side) for pair in sides for side in pair) >= 256


def test_half_types_are_fused_on_an_h100():
    mask = meta(1, 256, 1, 180, dtype=torch.bool)
    plan = torchops.explain(
        partial(torchops.matmul_max, mask=mask), meta(128, 1, 32, 128), meta(1, 256, 180, 128).mT, quiet=True
    )
    assert [step.route for step in plan.steps] == ["fused", "gather", "gather"]


def test_edges_and_refusals(device):
    x, y = torch.randn(2, 3, 4, device=device), torch.randn(4, 5, device=device)
    for left, right in ((x[0, 0], y), (x, y[:, 0]), (x[:0], y), (x[..., :0], y[:0])):
        grad = torch.randn_like(stock_matmul_max(left, right)[0])
        got, want = (
            with_gradients(lambda *t, f=f: f(*t)[0], [left, right], grad)
            for f in (torchops.matmul_max, stock_matmul_max)
        )
        torch.testing.assert_close(got, want)
    for right, mask, message in (
        (y[:, :0], None, "columns"),
        (y, y > 0, "does not broadcast"),
        (y, y[0], "must be bool"),
    ):
        with pytest.raises((RuntimeError, IndexError), match=message):
            torchops.matmul_max(x, right, mask=mask)


def late_interaction(queries, documents, padding):
    scores = torch.einsum("ash,bth->abst", queries, documents).masked_fill(padding[None, :, None], -INF)
    return scores.max(-1).values


@pytest.fixture
def texts(device, any_gain):
    queries, documents = (integers(shape, BF16, device).requires_grad_() for shape in ((4, 6, 16), (5, 9, 16)))
    return queries, documents, torch.rand(5, 9, device=device) < 0.3


@pytest.mark.parametrize(
    ("function", "taken"),
    [
        (late_interaction, True),
        (lambda q, d, _: tuple(torch.max(q[:, None] @ d.mT, dim=2, keepdim=True)), True),
        (lambda q, d, _: torch.nn.functional.linear(q, d[0]).max(0)[1] + q.sum(), True),
        (lambda q, d, _: (q @ d[:4].mT).max(0)[0], False),
        (lambda q, d, p: (q[:, None] @ d.mT).masked_fill(p[:, None], -9).max(-1)[0], True),
        (lambda q, d, _: torch.einsum("ash,btg->abst", q, d).max(-1)[0], False),
        (lambda q, d, _: ((s := q[:, None] @ d.mT).max(-1)[0], s), False),
    ],
)
def test_which_compiled_chains_become_it(texts, function, taken):
    assert ("_einsum_max" in swapped(function, *texts)) == taken


def test_a_compiled_chain_gives_stocks_gradients(texts):
    queries, documents, padding = texts
    grad = integers((4, 5, 6), BF16, padding.device)
    torch.compiler.reset()
    eager, compiled = (
        partial(f, padding=padding) for f in (late_interaction, torch.compile(late_interaction, dynamic=True))
    )
    with torchops.override():
        got = with_gradients(compiled, [queries, documents], grad)
        assert {"matmul_max", "matmul_max_grad"} <= operators_run(with_gradients, compiled, [queries, documents], grad)
    torch.testing.assert_close(got, with_gradients(eager, [queries, documents], grad), rtol=0, atol=0)
