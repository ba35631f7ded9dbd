"""The products' values and gradients, over layouts, shapes, dtypes and routes."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layouts import DENSE, FLOATING, LAYOUTS, layout_names, make
from oracle import assert_multilinear, with_gradients
from torch.utils.flop_counter import FlopCounterMode

import torchops

ops = torch.ops.torchops

SHAPES = [
    ((7,), (7,)),
    ((5,), (3, 5, 4)),
    ((3, 4, 5), (5,)),
    ((24, 40), (40, 16)),
    ((37, 67), (67, 35)),
    ((300, 3, 3), (300, 3, 3)),
    ((9, 21, 4, 4), (9, 21, 4, 1)),
    ((70, 16, 16), (70, 16, 16)),
    ((2, 2500, 3), (2, 3, 3)),
    ((3, 3), (2, 3, 2501)),
    ((50, 1, 264), (50, 264, 1)),
    ((6, 45, 1), (6, 1, 70)),
    ((2, 3, 49, 32), (2, 3, 32, 49)),
    ((2, 3, 4, 16, 32), (2, 3, 1, 32, 72)),
    ((6, 3, 16, 32), (3, 32, 32)),
    ((32, 32), (6, 32, 56)),
    ((3, 1, 8, 32), (1, 4, 32, 20)),
    ((2, 16, 4096), (2, 4096, 16)),
]


def check_matmul(x, y, grad_layout="contiguous"):
    grad = make(torch.matmul(x.to("meta"), y.to("meta")).shape, x.dtype, x.device, grad_layout)
    return assert_multilinear(torchops.matmul, torch.matmul, [x, y], grad)


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_every_shape_in_every_layout(routed_device, dtype):
    names = list(LAYOUTS)
    for turn, (a, b) in enumerate(SHAPES):
        check_matmul(make(a, dtype, routed_device), make(b, dtype, routed_device))
        # Each operand meets every layout, and its partners change from shape to shape.
        for i in range(turn % 2, len(names), 2):
            x_layout, y_layout, grad_layout = (names[(i + shift * (turn // 2)) % len(names)] for shift in range(3))
            check_matmul(make(a, dtype, routed_device, x_layout), make(b, dtype, routed_device, y_layout), grad_layout)


@st.composite
def problems(draw):
    m, k, n = (draw(st.sampled_from([0, 1, 1, 2, 3, 4, 5, 8, 8, 16, 17, 33, 64, 72])) for _ in range(3))
    batch = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5]), max_size=4))

    def broadcast():
        return [size if draw(st.integers(0, 2)) else 1 for size in batch][draw(st.integers(0, 1)) :]

    return (*broadcast(), m, k), (*broadcast(), k, n)


@given(problems(), st.sampled_from(FLOATING), layout_names, layout_names, layout_names)
def test_random_problems(routed_device, shapes, dtype, x_layout, y_layout, grad_layout):
    x, y = make(shapes[0], dtype, routed_device, x_layout), make(shapes[1], dtype, routed_device, y_layout)
    check_matmul(x, y, grad_layout)


def test_more_axes_than_any_fast_kernel_indexes(routed_device):
    check_matmul(
        make((2, 1) * 7 + (2, 3), torch.float32, routed_device), make((1, 2) * 7 + (3, 2), torch.float32, routed_device)
    )


@pytest.mark.parametrize(("tx", "ty"), list(itertools.product([False, True], repeat=2)))
def test_transpose_flags(device, tx, ty):
    def stock(x, y):
        return (x.mT if tx and x.dim() > 1 else x) @ (y.mT if ty and y.dim() > 1 else y)

    left, right = (3, 1, 6, 4) if tx else (3, 1, 4, 6), (2, 5, 6) if ty else (2, 6, 5)
    for a, b in itertools.product([left, (6,)], [right, (6,)]):
        x, y = make(a, torch.complex64, device), make(b, torch.complex64, device)
        grad = torch.randn_like(stock(x, y))
        ours = partial(ops.matmul, transpose_x=tx, transpose_y=ty)
        _, *grads = assert_multilinear(ours, stock, [x, y], grad)
        assert all(map(torch.equal, ops.matmul_grad(x, y, grad, tx, ty), grads))


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_addmm(routed_device, dtype):
    scalars = [(1, 1), (0.5, -2), (1, 0.25), *([(1j, 2 - 1j)] if dtype.is_complex else [])]
    layouts = itertools.cycle(LAYOUTS)
    for (m, k, n), (beta, alpha) in itertools.product([(40, 24, 32), (300, 3, 5), (3, 3000, 2), (33, 72, 35)], scalars):
        for shape in [(), (n,), (1, n), (m, 1), (m, n)]:
            for layout in ("contiguous", next(layouts)):
                inputs = [make(s, dtype, routed_device, layout) for s in (shape, (m, k), (k, n))]
                assert_multilinear(
                    partial(torchops.addmm, beta=beta, alpha=alpha),
                    partial(torch.addmm, beta=beta, alpha=alpha),
                    inputs,
                    make((m, n), dtype, routed_device, layout),
                    absolute=partial(torch.addmm, beta=abs(beta), alpha=abs(alpha)),
                    added=True,
                )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear(device, dtype, layout):
    for x, weight, bias in [((5, 24, 32), (40, 32), (40,)), ((32,), (7, 32), (7,)), ((3, 2, 5, 9), (9,), ())]:
        inputs = [make(x, dtype, device, layout), make(weight, dtype, device), make(bias, dtype, device)]
        grad = make(x[:-1] + weight[:-1], dtype, device)
        assert_multilinear(torchops.linear, lambda x, w, b: F.linear(x, w) + b, inputs, grad)
        assert_multilinear(torchops.linear, F.linear, inputs[:2], grad)


@pytest.mark.parametrize("layout", DENSE)
def test_result_is_contiguous_and_gradients_have_their_operands_strides(device, layout):
    x, y = make((3, 1, 4, 6), device=device, layout=layout), make((2, 6, 5), device=device, layout=layout)
    out, dx, dy = check_matmul(x, y)
    assert (out.stride(), dx.stride(), dy.stride()) == ((x @ y).stride(), x.stride(), y.stride())
    operands = [make(shape, device=device, layout=layout) for shape in ((4, 5), (4, 6), (6, 5))]
    grads = ops.addmm_grad(*operands, make((4, 5), device=device))
    assert [t.stride() for t in grads] == [t.stride() for t in operands]


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("sizes", [(4, 3, 5), (0, 3, 5), (4, 0, 5), (4, 3, 0)])
def test_only_the_wanted_gradients_exist(device, mask, sizes):
    m, k, n = sizes
    inputs = [make(shape, device=device) for shape in ((n,), (m, k), (k, n))]
    grad = make((m, n), device=device)
    _, *want = with_gradients(torch.addmm, inputs, grad)
    want = [t if wanted else None for t, wanted in zip(want, mask, strict=True)]
    torch.testing.assert_close(ops.addmm_grad(*inputs, grad, mask), want)
    bias, x, y = inputs
    torch.testing.assert_close(ops.matmul_grad(x, y, grad, output_mask=mask[1:]), want[1:])
    batched = ops.bmm_grad(x[None], y[None], grad[None], mask[1:])
    torch.testing.assert_close([t if t is None else t[0] for t in batched], want[1:])
    dx, dweight, dbias = ops.linear_grad(x, y.T, bias, grad, (*mask[1:], mask[0]))
    torch.testing.assert_close([dbias, dx, dweight if dweight is None else dweight.T], want)
    if any(mask):
        torchops.addmm(*(t.requires_grad_(wanted) for t, wanted in zip(inputs, mask, strict=True))).backward(grad)
        torch.testing.assert_close([t.grad for t in inputs], want)


def test_the_fused_bias_gradient_as_a_compiled_graph_calls_it(device):
    bias, x, y, grad = (
        make(shape, torch.bfloat16, device, "stepped") for shape in ((1001,), (600, 1001), (1001, 1001), (600, 1001))
    )
    with FlopCounterMode(display=False) as counter:
        dx, dy, dbias = ops._affine_grad(x, y, grad, [1001, 1], [1001, 1], False, False, 1)
    assert counter.get_total_flops() == 4 * 600 * 1001**2
    want = with_gradients(torch.addmm, [t.float() for t in (bias, x, y)], grad.float())[1:]
    torch.testing.assert_close([t.float() for t in (dbias, dx, dy)], want, rtol=1e-2, atol=1e-2)


def test_nothing_is_saved_for_an_unwanted_gradient():
    x, y, saved = make((4, 3)).requires_grad_(), make((3, 5)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        torchops.matmul(x, y)
    assert [t.shape for t in saved] == [y.shape]


def test_integers_are_left_to_torch():
    x, y = torch.arange(12).view(3, 4), torch.arange(8).view(4, 2)
    assert torch.equal(torchops.matmul(x, y), x @ y)
    assert torch.equal(torchops.addmm(y[0], x, y, beta=2, alpha=3), torch.addmm(y[0], x, y, beta=2, alpha=3))


def test_out_argument():
    x, y, out = make((4, 3)), make((3, 5)), make(0)
    assert torchops.mm(x, y, out=out) is out
    torch.testing.assert_close(out, x @ y)
    with pytest.raises(RuntimeError, match=r"out must be torch\.float64"):
        torchops.mm(x, y, out=out.float())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torchops.mm(x.requires_grad_(), y, out=out)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (torchops.matmul, [(2, 3), (4, 5)], r"matmul: x \[2, 3\] and y \[4, 5\] cannot be multiplied"),
        (torchops.matmul, [(), (4,)], "at least 1D"),
        (torchops.matmul, [(2, 4, 3), (3, 3, 5)], "do not broadcast"),
        (torchops.mm, [(2, 4, 3), (3, 5)], "must be matrices"),
        (torchops.bmm, [(1, 4, 3), (2, 3, 5)], "same batch size"),
        (torchops.addmm, [(3,), (4, 3), (3, 5)], r"input \[3\] does not broadcast to the result \[4, 5\]"),
        (torchops.addmm, [(4, 5), (1, 3), (3, 5)], "does not broadcast"),
        (partial(torchops.addmm, alpha=1j), [(5,), (4, 3), (3, 5)], "must be real"),
        (torchops.linear, [(4, 3), (2, 5, 3)], "1D or 2D"),
        (ops.matmul_grad, [(4, 3), (3, 5), (5, 4)], r"out_grad \[5, 4\] must have the shape of the result, \[4, 5\]"),
        (ops.bmm_grad, [(4, 3), (3, 5), (4, 5)], "3D"),
        (lambda x, y: torchops.matmul(x, y.float()), [(4, 3), (3, 5)], "same dtype"),
        (lambda x, y: torchops.matmul(x, y.to("meta")), [(4, 3), (3, 5)], "same device"),
    ],
)
def test_bad_input_is_named(device, op, shapes, message):
    with pytest.raises(RuntimeError, match=message):
        op(*(make(shape, device=device) for shape in shapes))
