"""The operators that a compiled product, its adjustments and a maximum become, against those calls themselves.

Small integers make every score and gradient exact, and make many scores tie.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, layout_names, meta
from switching import compiled_verdict

ops = torch.ops.torchops
BF16, F16, F32, INF = torch.bfloat16, torch.float16, torch.float32, math.inf
EQUATION = "ash,bth->abst"
STEPS = {
    "mul": lambda scores, operand, constant: scores * operand,
    "add": lambda scores, operand, constant: scores + operand,
    "sub": lambda scores, operand, constant: scores - operand,
    "scale": lambda scores, operand, constant: scores * constant,
    "where": lambda scores, operand, constant: torch.where(operand, scores, constant),
    "masked_fill": lambda scores, operand, constant: scores.masked_fill(operand, constant),
}
# The axes of the scores that an operand moves along.
AXES = ["bt", "bt", "t", "as", "abs", "abt", "b", "", "abst"]


def integers(shape, dtype, device):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def step_of(name, axes, constant, sizes, dtype, device, layout="contiguous"):
    shape = [size if axis in axes else 1 for axis, size in zip("abst", sizes, strict=True)]
    if name == "scale":
        return name, None, -0.5
    if name in ("where", "masked_fill"):
        return name, LAYOUTS[layout](torch.rand(shape, device=device) < 0.6), constant
    return name, LAYOUTS[layout](integers(shape, dtype, device)).requires_grad_(name != "mul"), 0.0


def ours(reduction, x, y, steps, result):
    names, operands, constants = ([step[i] for step in steps] for i in range(3))
    adjustments = " ".join(names), constants, [t for t in operands if t is not None]
    return getattr(ops, f"_einsum_{reduction}")(EQUATION, x, y, None, -1, False, x.dtype, None, *adjustments, result)


def stock(reduction, x, y, steps, result):
    scores = torch.einsum(EQUATION, x, y).to(result)
    for name, operand, constant in steps:
        scores = STEPS[name](scores, operand, constant)
    return getattr(scores, reduction)(-1)


def check(reduction, x, y, steps, result):
    got, want = (f(reduction, x, y, steps, result) for f in (ours, stock))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    if reduction == "argmax":
        return
    got, want = (t[0] if reduction == "max" else t for t in (got, want))
    leaves = [t for t in (x, y, *(step[1] for step in steps)) if t is not None and t.requires_grad]
    grad = integers(want.shape, result, x.device)
    for own, expected in zip(*(torch.autograd.grad(t, leaves, grad) for t in (got, want)), strict=True):
        # Either side rounds a long sum once, and may add up the inexact shares of ties in any order.
        size = max(expected.nan_to_num().abs().max().item(), 4)
        roundings = 2 if expected.itemsize == 2 else 32
        error = roundings * torch.finfo(expected.dtype).eps * size
        torch.testing.assert_close(own, expected, rtol=0, atol=error, equal_nan=True)


steps = st.tuples(
    st.sampled_from(list(STEPS)), st.sampled_from(AXES), st.sampled_from([-INF, -9984.0, 0.0, 3.0]), layout_names
)


@settings(max_examples=200)
@given(
    st.sampled_from(["max", "amax", "argmax"]),
    st.sampled_from([(3, 2, 5, 1), (2, 3, 7, 33), (5, 3, 32, 180), (1, 1, 130, 500), (3, 2, 9, 65), (2, 2, 70, 128)]),
    st.sampled_from([(BF16, BF16), (BF16, F32), (F16, F16), (F16, F32), (F32, F32), (torch.float64,) * 2]),
    st.lists(steps, max_size=5),
)
def test_against_torchs_own_calls(either_route, reduction, sizes, dtypes, steps):
    torch.manual_seed(0)
    (a, b, s, t), (dtype, result) = sizes, dtypes
    x, y = (integers((*shape, 8), dtype, either_route).requires_grad_() for shape in ((a, s), (b, t)))
    made = [step_of(name, axes, c, sizes, result, either_route, layout) for name, axes, c, layout in steps]
    check(reduction, x, y, made, result)


@pytest.mark.parametrize("reduction", ["max", "amax"])
@pytest.mark.parametrize("result", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1500, 6001), *(pytest.param(s, marks=pytest.mark.cuda) for s in ((1, 1, 300, 140001), (300, 2, 64, 1000)))],
    ids=str,
)
def test_rows_that_span_several_chunks_or_blocks(device, reduction, result, sizes):
    a, b, s, t = sizes
    x, y = (integers((*shape, 8), BF16, device).requires_grad_() for shape in ((a, s), (b, t)))
    chosen = (("mul", "bt"), ("sub", "as"), ("where", "bt"))
    check(reduction, x, y, [step_of(name, axes, -9984.0, sizes, result, device) for name, axes in chosen], result)


@pytest.mark.parametrize("reduction", ["max", "amax", "argmax"])
@pytest.mark.parametrize("result", [BF16, F32], ids=str)
def test_zero_times_infinity_is_nan_and_the_first_nan_wins(device, reduction, result):
    x, y = torch.ones(1, 9, 8, dtype=BF16, device=device), integers((3, 300, 8), BF16, device)
    factors, terms = (torch.full((3, 1, 300), value, dtype=result, device=device) for value in (1, 0))
    terms[0, 0, [70, 200]], factors[0, 0, [70, 200]], terms[1, 0, 250], terms[2] = INF, 0, INF, -INF
    got, want = (f(reduction, x, y, [("add", terms, 0.0), ("mul", factors, 0.0)], result) for f in (ours, stock))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert reduction != "argmax" or got[0, :, 0].tolist() == [70, 250, 0]


def test_ties_share_the_gradient_with_hidden_scores_and_nan_spreads(device):
    x, y = torch.ones(1, 1, 8, dtype=BF16, device=device), torch.zeros(3, 4, 8, dtype=BF16, device=device)
    y[0, :2, 0], y[1, :, 0], y[2, 1, 0] = 2, -1, math.nan
    hidden = torch.tensor([False, False, False, True], device=device)
    values = ours("amax", x, y.requires_grad_(), [("masked_fill", hidden, -1.0)], BF16)
    (dy,) = torch.autograd.grad(values, y, torch.ones_like(values))
    want = [[0.5, 0.5, 0, 0], [0.25, 0.25, 0.25, 0], [math.nan, math.nan, math.nan, 0]]
    torch.testing.assert_close(dy[..., 0], dy.new_tensor(want), equal_nan=True)


def test_a_linear_layers_bias_is_added_before_the_scores_are_rounded(device):
    """The products are 1024 and 1025, which bf16 cannot tell apart."""
    x = torch.tensor([[32, 1]], dtype=BF16, device=device)
    w, bias = x.new_tensor([[32, 0], [32, 1]]), x.new_tensor([-1024, -1024])
    values, indices = ops._einsum_max("...k,jk->...j", x, w, None, -1, False, BF16, bias)
    assert (values.item(), indices.item()) == (1, 1)


def test_each_is_taken_by_its_estimate():
    def taken(reduction, steps, *operands, queries=128, documents=512, trains=True):
        x, y = (meta(*shape).requires_grad_(trains) for shape in ((queries, 32, 128), (documents, 180, 128)))
        arguments = EQUATION, x, y, None, -1, False, BF16, None, steps, [0.0] * len(operands), list(operands)
        return compiled_verdict(f"_einsum_{reduction}", *arguments, operands[-1].dtype if steps == "add" else BF16)[0]

    mask = meta(512, 1, 180, dtype=torch.bool)
    for reduction in ("max", "amax", "argmax"):
        for steps in ("mul", "where"):
            assert taken(reduction, steps, mask, trains=False)
            # Finding the ties takes a second pass, and their gradient is multiplied densely on both sides.
            assert taken(reduction, steps, mask) == (reduction != "amax")
        assert not taken(reduction, "where", mask[:4], queries=4, documents=4)
        assert not taken(reduction, "add", meta(128, 512, 32, 180))
    assert taken("max", "add", meta(512, 1, 180, dtype=F32))
    assert not taken("max", "mul", meta(512, 1, 180).requires_grad_())


def test_bad_arguments_are_named(device):
    x, y, term = (integers(shape, BF16, device) for shape in ((3, 8), (8, 5), (5,)))
    for arguments, message in (
        (([1], [0.0], [term[:4]], BF16), "does not broadcast"),
        (([1], [0.0], [term.float()], BF16), "must be BFloat16"),
        (([3], [0.0], [term], BF16), "must be bool"),
        (([4], [0.0], [term], BF16), "no kind of adjustment"),
        (([1], [], [term], BF16), "needs a constant"),
        (([1, 0], [0.0, 0.0], [term], BF16), "need an operand"),
        (([], [], [], F16), "cannot be compared"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ops._adjusted_max(x, y, *arguments, True)
    for arguments, message in (
        ((None, "pow", [0.0], [term]), "no adjustment"),
        ((None, "add add", [0.0, 0.0], [term]), "lacks its constant or its operand"),
        ((None, "add", [0.0], [term[None, None]]), "more axes"),
        ((None, "mul", [0.0], [term.clone().requires_grad_()]), "has no gradient"),
        ((term,), "only a linear layer"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ops._einsum_amax("ik,kj->ij", x, y, None, 1, False, BF16, *arguments)
