"""linear_cross_entropy against the layer and loss that it stands for, in float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, REAL, layout_names, make, meta
from oracle import exact, with_gradients
from processes import python
from switching import operators_run, swapped
from torch.utils.flop_counter import FlopCounterMode

import torchops
from torchops.diagnostics.measure import peak_bytes
from torchops.ops.fused import stock_linear_cross_entropy as stock

ops = torch.ops.torchops
BF16 = torch.bfloat16


def bound(function, target, **options):
    return lambda x, w, b=None: function(x, w, target, linear_bias=b, **options)


def eighths(shape, dtype, device, layout="contiguous"):
    """Their logits are exact in every type, so only our own rounding is left."""
    return LAYOUTS[layout](torch.randint(-2, 3, shape, device=device).to(dtype) / 2)


def check(inputs, target, scale=1, weight=None, **options):
    dtype = inputs[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    grad = scale * (1 + torch.rand(target.shape if options.get("reduction") == "none" else (), device=target.device))
    got = with_gradients(bound(torchops.linear_cross_entropy, target, weight=weight, **options), inputs, grad.to(wide))
    reference = bound(stock, target.cpu(), weight=None if weight is None else exact(weight), **options)
    want = with_gradients(reference, [exact(t) for t in inputs], exact(grad))
    assert [t.dtype for t in got] == [wide] + [dtype] * len(inputs)
    # Where dx's sum cancels, the rounding of its largest term is left: the target's, which the bias's gradient shows.
    x, w, b = (*map(exact, inputs), torch.zeros(len(inputs[1]), dtype=torch.float64))[:3]
    lone_row = target.numel() == 1
    term = (
        with_gradients(reference, [x, w, b], exact(grad))[3].abs().max().item() * w.abs().max().item()
        if lone_row
        else 0
    )
    theirs = with_gradients(bound(stock, target, weight=weight, **options), inputs, grad.to(wide))
    for result, expected, peer in zip(got, want, theirs, strict=True):
        # The logits' gradient is rounded to the operands' type, as without fusion, and each sum once.
        roundings = 2 if result.itemsize == 2 else 100
        size = expected.nan_to_num().abs().max().item() if expected.numel() else 0
        size = max(size, term) if result is got[1] else size
        error = roundings * torch.finfo(result.dtype).eps * max(size, 1e-2 if result.itemsize > 2 else 1e-4)
        # How far a long sum in a wider type errs depends on the CPU's vector width, for torch as for us.
        if result.itemsize > 2 and expected.numel():
            error += 2 * (exact(peer) - expected).nan_to_num().abs().max().item()
        torch.testing.assert_close(exact(result), expected, rtol=0, atol=error, equal_nan=True)
    return got


@settings(max_examples=200)
@given(
    st.sampled_from([(), (1,), (37,), (3, 50), (2, 3, 100)]),
    st.sampled_from([2, 7, 64, 131, 1000]),
    st.sampled_from(REAL),
    st.tuples(layout_names, layout_names, st.none() | layout_names),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([None, 1]),
    st.sampled_from([0, 0, 0.1, 1]),
    st.booleans(),
    st.sampled_from([{}, {}, {"logit_scale": -0.3}, {"softcap": 2.0}, {"logit_scale": 5.0, "softcap": 30.0}]),
)
def test_against_float64(either_route, leading, classes, dtype, layouts, reduction, ignored, smoothing, weighted, map):
    torch.manual_seed(0)
    shapes = (*leading, 16), (classes, 16), (classes,)
    layouts = [name and name.replace("expanded_first", "contiguous") for name in layouts]
    inputs = [eighths(shape, dtype, either_route, name) for shape, name in zip(shapes, layouts, strict=True) if name]
    target = torch.randint(classes, leading, device=either_route)
    target.view(-1)[1::5] = -100 if ignored is None else ignored
    target.view(-1)[0] = 0
    weight = 3 * torch.rand(classes, device=either_route) + 0.1 if weighted else None
    check(inputs, target, weight=weight, reduction=reduction, ignore_index=ignored, label_smoothing=smoothing, **map)


@pytest.mark.parametrize(("dtype", "softcap"), [(BF16, None), (torch.float32, None), (BF16, 1.5)], ids=str)
def test_a_row_too_long_for_shared_memory(device, dtype, softcap):
    inputs = [eighths(shape, dtype, device) for shape in ((5, 8), (130001, 8))]
    check(inputs, torch.tensor([0, 130000, 70000, -100, 9], device=device), softcap=softcap)


def test_the_definition_of_scale_and_cap(either_route):
    """An infinite logit stays at the cap, and passes no gradient."""
    x, w = torch.ones(40, 1, device=either_route), torch.tensor([[2.0], [-1.0], [0.0]], device=either_route)
    bias, target = x.new_tensor([0, 0, torch.inf]), torch.zeros(40, device=either_route).long()
    loss, _, _, db = with_gradients(
        bound(torchops.linear_cross_entropy, target, logit_scale=0.5, softcap=3.0), [x, w, bias], x.new_ones(())
    )
    logits = [3 * math.tanh(1 / 3), 3 * math.tanh(-0.5 / 3), 3]
    assert loss.item() == pytest.approx(math.log(sum(map(math.exp, logits))) - logits[0], rel=1e-6)
    assert db[2] == 0


def test_a_large_scale_does_not_overflow_fp16(device):
    inputs = [eighths(shape, torch.float16, device) / 8 for shape in ((70, 16), (50, 16))]
    check(inputs, torch.arange(70, device=device) % 50, logit_scale=100.0)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_capped_loss_is_differentiable_twice(rows):
    inputs = [make(shape).requires_grad_() for shape in ((rows, 6), (5, 6), (5,))]
    function = bound(torchops.linear_cross_entropy, torch.arange(rows) % 5, logit_scale=-2.0, softcap=1.5)
    first, second = (torch.autograd.grad(function(*inputs), inputs, create_graph=keep) for keep in (False, True))
    torch.testing.assert_close(first, second)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    torch.testing.assert_close(torch.func.grad(function, (0, 1, 2))(*inputs), first)


def test_a_vectorised_jacobian_keeps_its_graph():
    x, w, target = make((2, 3, 6)).requires_grad_(), make((5, 6)), torch.arange(6).view(2, 3) % 5
    function = partial(torchops.linear_cross_entropy, linear_weight=w, target=target, reduction="none")
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(function, x, create_graph=True, vectorize=True), jacobian(function, x))


def test_each_rows_loss_with_a_frozen_head(either_route):
    x, w = (make(shape, device=either_route) for shape in ((2, 20, 8), (30, 8)))
    target, grad = torch.randint(30, (2, 20), device=either_route), make((2, 20), device=either_route)
    target[0, 3], grad[0, 3] = -100, torch.inf
    got, want = (
        with_gradients(lambda t, f=f: f(t, w, target, reduction="none", logit_scale=2.0), [x], grad)
        for f in (torchops.linear_cross_entropy, stock)
    )
    torch.testing.assert_close(got, want)


def test_the_weights_gradient_is_summed_in_fp32_over_the_chunks(device):
    """Every row adds 1/2 or -1/2 to it. In bf16, a sum of 256 would take no more."""
    rows = 3 * 2**23 if device == "cuda" else 40001
    x, w = torch.ones(rows, 1, dtype=BF16, device=device), torch.zeros(2, 1, dtype=BF16, device=device)
    target = torch.zeros(rows, dtype=torch.int64, device=device)
    target[rows // 2 + 3 :] = 1
    _, _, dw = with_gradients(
        bound(torchops.linear_cross_entropy, target, reduction="sum"), [x, w], x.new_ones(()).float()
    )
    assert dw.flatten().tolist() == [rows / 2 - rows // 2 - 3, rows // 2 + 3 - rows / 2]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_fp16_gradient_underflows_before_it_is_scaled(device, reduction):
    """The last class has a probability of 1e-8, which fp16 cannot hold."""
    x = torch.ones(600, 1, dtype=torch.float16, device=device)
    w, target = x.new_tensor([[0], [0], [-17.75]]), torch.arange(600, device=device) % 2
    scale = 65536 if reduction == "mean" else 65536 / 600
    grad = torch.full(() if reduction == "mean" else (600,), scale, device=device)
    _, _, dw = with_gradients(bound(torchops.linear_cross_entropy, target, reduction=reduction), [x, w], grad.float())
    assert dw[2].item() == pytest.approx(65536 * w[2].double().exp().item() / 2, rel=2e-3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 4])
def test_every_target_ignored(device, reduction, rows):
    inputs = [make(shape, torch.float32, device) for shape in ((rows, 8), (5, 8), (5,))]
    check(inputs, torch.full((rows,), -100, device=device), reduction=reduction)


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_a_target_out_of_range(bad):
    with pytest.raises(IndexError, match="out of bounds"):
        torchops.linear_cross_entropy(torch.ones(2, 3), torch.ones(5, 3), torch.tensor([0, bad]))


@pytest.mark.cuda
def test_a_target_out_of_range_on_a_gpu():
    ones = "torch.ones(5, 3).cuda()"
    call = f"torchops.linear_cross_entropy({ones}, {ones}, torch.full((5,), 2**40).cuda()).item()"
    assert "out of bounds" in python("-c", f"import torch, torchops; {call}", status=1)


def test_only_the_products_that_are_needed(device):
    x, w, target = make((6, 4), device=device), make((10, 4), device=device), torch.arange(6, device=device)

    def products(wanted, reduction="mean"):
        with FlopCounterMode(display=False) as counter:
            loss = torchops.linear_cross_entropy(
                x.requires_grad_(wanted[0]), w.requires_grad_(wanted[1]), target, reduction=reduction
            )
            if loss.requires_grad:
                loss.sum().backward()
        return counter.get_total_flops() / (2 * 6 * 4 * 10)

    assert [products(wanted) for wanted in ((True, True), (True, False), (False, True))] == [3, 2, 2]
    assert products((True, True), "none") == 4
    assert products((True, False), "none") == 2
    with torch.no_grad():
        assert products((True, True)) == 1


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("case", ["bytes", "infinite", "weightless", "one bias", "negative smoothing"])
def test_what_torch_accepts_or_makes_nan(either_route, rows, case):
    x, w, b = (make(shape, device=either_route) for shape in ((rows, 16), (30, 16), (30,)))
    target, options = torch.arange(rows, device=either_route) % 3, {"ignore_index": 1}
    if case == "bytes":
        target = target.byte()
    if case == "infinite":
        b[7], options = torch.inf, {}
    if case == "weightless":
        options["weight"] = (torch.arange(30, device=either_route) > 5).double()
    if case == "negative smoothing":
        options["label_smoothing"] = -0.5
    inputs = [x, w, b[:1] if case == "one bias" else b]
    got, want = (
        with_gradients(bound(f, target, **options), inputs, x.new_ones(()))
        for f in (torchops.linear_cross_entropy, stock)
    )
    assert want[0].isnan() == (case in ("infinite", "weightless"))
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize(("rows", "width", "classes"), [(16, 256, 4096), (2**16, 16, 2), (2**16, 2, 3)])
def test_few_rows_or_classes_take_no_more_memory_than_torch(device, rows, width, classes):
    inputs, target = [make((n, width), BF16, device) for n in (rows, classes)], torch.zeros(rows, device=device).long()
    peaks = []
    for function in (torchops.linear_cross_entropy, stock):
        step = partial(with_gradients, bound(function, target), inputs, torch.ones((), device=device))
        # Autograd's own thread may still hold the last step's gradients, and the first call allocates a workspace.
        with torch.autograd.set_multithreading_enabled(False):
            step()
            peaks.append(peak_bytes(step, device == "cuda"))
    ours, theirs = peaks
    assert ours <= 1.25 * theirs


def test_the_reference_route_is_atens():
    with torchops.routes("reference"):
        plan = torchops.explain(
            torchops.linear_cross_entropy, meta(512, 64), meta(999, 64), meta(512, dtype=torch.int64), quiet=True
        )
    assert plan["loss"].route == "loops"


def test_tied_weights_a_second_backward_and_the_gradient_operator(device):
    table, tokens = make((11, 6), device=device).requires_grad_(), torch.arange(9, device=device)
    losses = [f(table[tokens], table, tokens + 1) for f in (torchops.linear_cross_entropy, stock)]
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(3 * loss, table, retain_graph=True) for loss in losses))
    x, w, grad = table.detach()[tokens], table.detach(), table.new_tensor(2)
    want = with_gradients(bound(stock, tokens), [x, w], grad)[1:]
    torch.testing.assert_close(ops.linear_cross_entropy_grad(x, w, tokens, grad)[:2], want)


def test_an_odd_vocabulary_is_not_copied():
    x, w, target = meta(16384, 768), meta(50257, 768), meta(16384, dtype=torch.int64)
    plan = torchops.explain(torchops.linear_cross_entropy, x, w, target, quiet=True)
    assert plan.copied_bytes < w.nbytes / 10
    assert max(step.scratch_bytes for step in plan.steps) < 16384 * 50257 * 2 / 3.9


def test_probabilities_go_to_torch_and_bad_input_is_named():
    x, w, target = make((2, 3, 4)), make((5, 4)), torch.zeros(2, 3, dtype=torch.int64)
    soft = make((2, 3, 5)).softmax(-1)
    torch.testing.assert_close(torchops.linear_cross_entropy(x, w, soft), F.cross_entropy((x @ w.T).mT, soft.mT))
    for arguments, options, message in (
        ((x, w, target[0]), {}, "leading axes"),
        ((x, w.T, target), {}, "must be as long"),
        ((x, w, target.int()), {}, "target must be 6 of Long"),
        ((x, w, target), {"reduction": "all"}, "'mean', 'sum' or 'none'"),
        ((x, w, target), {"label_smoothing": 2}, "between 0 and 1"),
        ((x, w, target), {"weight": w[0]}, "weight must be 5"),
        ((x, w, target), {"softcap": 0.0}, "softcap must be None, or positive"),
        ((x, w, target), {"logit_scale": math.inf}, "logit_scale must be finite"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=message):
            torchops.linear_cross_entropy(*arguments, **options)


def head(x, w, target):
    return F.cross_entropy(F.linear(x, w).float().view(-1, len(w)), target.flatten(), label_smoothing=0.1)


@pytest.fixture
def batch(device, any_gain):
    x, w = (eighths(shape, torch.float32, device).requires_grad_() for shape in ((3, 8, 16), (24, 16)))
    return x, w, torch.randint(24, (3, 8), device=device)


@pytest.mark.parametrize(
    ("function", "taken"),
    [
        (head, True),
        (
            lambda x, w, t: F.cross_entropy(F.linear(x[0], w, w[:, 0]), t[0], w.detach()[:, 1].abs(), reduction="sum"),
            True,
        ),
        (lambda x, w, t: F.cross_entropy(F.linear(x, w).half().float().flatten(0, 1), t.flatten()), False),
        (lambda x, w, t: F.cross_entropy(F.linear(x, w).view(-1, 48), t.flatten()[:12]), False),
        (lambda x, w, t: F.cross_entropy(F.linear(x, w).mT, t), False),
        (lambda x, w, t: (F.cross_entropy(logits := F.linear(x[0], w), t[0]), logits), False),
    ],
)
def test_which_compiled_chains_become_it(batch, function, taken):
    assert ("_flat_cross_entropy" in swapped(function, *batch)) == taken


@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiled_chain_gives_stocks_gradients(batch, autocast):
    *inputs, target = batch
    torch.compiler.reset()
    eager, compiled = (partial(f, target=target) for f in (head, torch.compile(head, dynamic=True, fullgraph=True)))
    grad = torch.ones((), device=target.device)
    with torch.autocast(target.device.type, BF16, enabled=autocast):
        want = with_gradients(eager, inputs, grad)
        with torchops.override():
            got = with_gradients(compiled, inputs, grad)
            assert "_token_losses" in operators_run(with_gradients, compiled, inputs, grad)
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3 if autocast else 1e-6)
