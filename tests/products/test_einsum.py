"""einsum against torch's, over its whole grammar, and baddbmm's edge cases."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import FLOATING, LAYOUTS, long_strides, make, meta
from oracle import assert_multilinear, with_gradients
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import torchops
from torchops.diagnostics.routes import route_names

ops = torch.ops.torchops


@st.composite
def equations(draw, most_operands=4):
    """An equation and its operands' shapes. Labels may repeat, and any may have size 1 in some operands."""
    sizes = {label: draw(st.sampled_from([1, 2, 2, 3, 3, 5])) for label in "abcdZ"}
    sizes["c"] *= draw(st.integers(0, 15)) > 0
    ellipsis = draw(st.lists(st.integers(1, 3), max_size=2))
    terms, shapes = [], []
    for _ in range(draw(st.integers(1, most_operands))):
        labels = draw(st.lists(st.sampled_from("abcdZ"), max_size=4))
        own = {label: 1 if draw(st.integers(0, 7)) == 0 else size for label, size in sizes.items()}
        shape = [own[label] for label in labels]
        if ellipsis and draw(st.booleans()):
            place = draw(st.integers(0, len(labels)))
            labels.insert(place, "...")
            shape[place:place] = ellipsis[draw(st.integers(0, len(ellipsis))) :]
        terms.append(labels)
        shapes.append(shape)
    used = sorted({label for term in terms for label in term})
    result = draw(st.none() | st.permutations(used).map(lambda order: order[: (len(order) + 1) // 2]))
    return ", ".join(map("".join, terms)) + ("" if result is None else " -> " + "".join(result)), shapes


layouts = st.lists(st.sampled_from(list(LAYOUTS)), min_size=5, max_size=5)


@given(equations(), st.sampled_from([torch.float64, torch.complex128]), layouts)
def test_random_equations(routed_device, problem, dtype, layouts):
    equation, shapes = problem
    operands = [make(shape, dtype, routed_device, layout) for shape, layout in zip(shapes, layouts, strict=False)]
    stock, ours = (partial(space.einsum, equation) for space in (torch, torchops))
    grad = make(stock(*operands).shape, dtype, routed_device, layouts[-1])
    got, want = (with_gradients(function, operands, grad) for function in (ours, stock))
    torch.testing.assert_close(got, want, rtol=1e-11, atol=1e-11)
    for index, operand in enumerate(operands):
        direct = ops.einsum_grad(equation, operands, grad, index)
        torch.testing.assert_close(direct, want[1 + index], rtol=1e-11, atol=1e-11)
        assert direct.numel() == 0 or direct.data_ptr() not in (grad.data_ptr(), operand.data_ptr())


@given(equations())
def test_the_result_has_torchs_strides_and_is_a_view_where_torchs_is(device, problem):
    equation, shapes = problem
    operands = [make(shape, device=device) for shape in shapes]
    got, want = (space.einsum(equation, *operands) for space in (torchops, torch))
    assert long_strides(got) == long_strides(want)
    assert torch._C._is_alias_of(got, operands[0]) == torch._C._is_alias_of(want, operands[0])


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize(
    ("equation", "extents"),
    [
        ("bikc,bjkc->bijc", {"b": 2, "i": 33, "j": 20, "k": 40, "c": 16}),
        ("sic,sjd->ijcd", {"s": 24, "i": 19, "j": 18, "c": 8, "d": 8}),
        ("nkctv,kvw->nctw", {"n": 3, "k": 3, "c": 8, "t": 15, "v": 25, "w": 25}),
        ("aebf,dfce->abcd", dict.fromkeys("abcdef", 7)),
        ("bnkc,bnc->bnk", {"b": 3, "n": 70, "k": 16, "c": 64}),
    ],
)
def test_two_operands_round_once(routed_device, equation, extents, dtype):
    x, y, grad = (
        make([extents[c] for c in term], dtype, routed_device) for term in equation.replace("->", ",").split(",")
    )
    assert_multilinear(partial(torchops.einsum, equation), partial(torch.einsum, equation), [x, y], grad)


def test_labelled_axes_reach_the_engine_without_copying_the_large_operand():
    x, y = meta(64, 3, 64, 150, 25, dtype=torch.float32), meta(3, 25, 25, dtype=torch.float32)
    plan = torchops.explain("einsum", "nkctv,kvw->nctw", x, y, quiet=True)
    assert [step.result for step in plan.steps] == ["out", "dx", "dy"]
    assert plan.copied_bytes < x.nbytes / 1000
    assert "reference" not in {step.route for step in plan.steps}


def test_every_way_to_call_it():
    x, y = torch.randn(2, 3, 4), torch.randn(4, 5)
    want = x @ y
    for args in (
        ("bij,jk->bik", [x, y]),
        (x, [..., 0, 51], y, [51, 2]),
        (x, [7, 0, 1], y, [1, 30], [7, 0, 30]),
    ):
        torch.testing.assert_close(torchops.einsum(*args), want)
    with pytest.raises(ValueError, match="valid range"):
        torchops.einsum(x, [0, 1, 52])


def test_a_path_orders_the_products():
    def flops(path):
        with FlopCounterMode(display=False) as counter:
            torch.testing.assert_close(ops.einsum("ij,jk,k->i", [a, b, v], path=path), want)
        return counter.get_total_flops()

    a, b, v = (torch.randn(shape, dtype=torch.float64) for shape in ((9, 9), (9, 9), (9,)))
    want = a @ b @ v
    assert (flops([0, 1, 0, 1]), flops([2, 1, 0, 1])) == (2 * 9**3 + 2 * 9**2, 4 * 9**2)


def test_it_takes_the_order_that_torch_does():
    operands = [torch.randn(shape, requires_grad=True) for shape in ((30, 30), (30, 30), (30, 2))]

    def flops(einsum):
        with FlopCounterMode(display=False) as counter:
            einsum("ij,jk,kl->il", *operands).sum().backward()
        return counter.get_total_flops()

    assert flops(torchops.einsum) == flops(torch.einsum) == 3 * 2 * 2 * 30 * 30 * 2


@pytest.mark.parametrize("searches", [True, False])
def test_the_gradient_operator_follows_the_forwards_order(searches):
    operands = [torch.randn(20, 20) for _ in range(5)]
    for index in range(5):
        with torch.backends.opt_einsum.flags(enabled=searches), FlopCounterMode(display=False) as counter:
            ops.einsum_grad("ab,bc,cd,de,ef->af", operands, operands[0], index)
        assert counter.get_total_flops() == 4 * 2 * 20**3


@given(
    st.text("ab.,-> 1", max_size=9),
    st.lists(st.lists(st.integers(1, 3), max_size=2), max_size=2),
    st.none() | st.lists(st.integers(-1, 2), max_size=3),
)
def test_any_text_is_computed_or_refused_as_by_torch(equation, shapes, path):
    operands = [torch.randn(shape) for shape in shapes]

    def outcome(einsum):
        try:
            return einsum(equation, operands, path=path)
        except (RuntimeError, IndexError) as error:
            return type(error)

    got, want = outcome(ops.einsum), outcome(torch.ops.aten.einsum)
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want)
    else:
        assert isinstance(got, type)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (4, 2)]),
        ("ii", [(2, 1)]),
        ("i->ii", [(2,)]),
        ("i->j", [(2,)]),
        ("i...j...", [(2, 2)]),
        ("i,j", [(2,)]),
    ],
)
def test_a_refusal_is_torchs(equation, shapes):
    operands = [torch.ones(shape) for shape in shapes]
    messages = set()
    for call in (torch.einsum, torchops.einsum, lambda *args: ops.einsum_grad(*args, operands[0], 0)):
        with pytest.raises(RuntimeError) as refusal:
            call(equation, operands)
        messages.add(str(refusal.value))
    assert len(messages) == 1


def test_the_gradient_operator_checks_its_arguments_and_is_differentiable():
    x, y, grad = (torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((3, 3, 2), (2, 4), (3,)))
    assert torch.autograd.gradcheck(lambda y, grad: ops.einsum_grad("iij,jk->i", [x, y], grad, 0), (y, grad))
    for bad, index, message in ((grad, 2, "names none"), (grad[:2], 0, "shape of the result"), (grad.real, 0, "dtype")):
        with pytest.raises((RuntimeError, IndexError), match=message):
            ops.einsum_grad("iij,jk->i", [x, y], bad, index)


@pytest.mark.parametrize("name", ["einsum", "einsum_grad"])
def test_opcheck(device, name):
    x, y, grad = (make(shape, device=device).requires_grad_() for shape in ((2, 3, 4), (4, 2), (3, 2)))
    args = ("bij,jb->ib", [x, y], *((grad, 1) if name == "einsum_grad" else ()))
    assert set(torch.library.opcheck(getattr(ops, name).default, args).values()) == {"SUCCESS"}


def test_other_types_and_tensors_go_to_torch():
    x = torch.arange(9).view(3, 3)
    assert torch.equal(torchops.einsum("ij,jk", x, x), x @ x)
    assert torchops.einsum("ij,ij->ij", x, x.double()).dtype == torch.float64
    pair = TwoTensor(x.float(), 2.0 * x)
    for out in (torchops.einsum("ij,jk", [pair, pair]), ops.einsum("ij,jk", [pair, pair])):
        assert torch.equal(out.b, 4.0 * (x @ x))
    traced = torch.fx.symbolic_trace(lambda t: torchops.einsum("ij,jk", [t, t]))
    assert torch.equal(traced(x.float()), 1.0 * (x @ x))


def test_baddbmm_at_its_edges(routed_device):
    x, y, flat = (make(shape, torch.float32, routed_device) for shape in ((5, 3, 4), (5, 4, 8), (3, 8)))
    torch.testing.assert_close(torchops.baddbmm(torch.full_like(flat, math.nan), x, y, beta=0), x @ y)
    torch.testing.assert_close(torchops.baddbmm(flat, x[..., :0], y[:, :0], beta=3), 3 * flat.expand(5, 3, 8))
    for addend in (flat, flat[0], flat[:, :1], x @ y):
        assert_multilinear(torchops.baddbmm, torch.baddbmm, [addend, x, y], torch.randn_like(x @ y), added=True)
    with pytest.raises(RuntimeError, match="same batch size"):
        torchops.baddbmm(flat, x, y[:1])


@pytest.mark.cuda
@pytest.mark.parametrize("route", [name for name in route_names() if name.startswith("matmul.")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128], ids=str)
def test_every_epilogue_reads_an_addend_where_it_lies(route, dtype):
    for b, m, k, n in ((31, 8, 4, 8), (3, 150, 72, 197), (9, 49, 36, 72), (1, 3, 5000, 4)):
        inputs = [make(shape, dtype, "cuda") for shape in ((b, m, n), (b, m, k), (b, k, n))]
        ours, stock = (partial(space.baddbmm, beta=0.5, alpha=2) for space in (torchops, torch))
        with torchops.routes(route):
            assert_multilinear(ours, stock, inputs, torch.randn_like(inputs[0]), added=True)
