"""Products whose copies would take much memory go in chunks, and still round once."""

from functools import partial

import pytest
import torch
from layouts import LAYOUTS, meta
from oracle import exact, with_gradients

import torchops
from torchops.bench.timing import STOCK
from torchops.bench.workloads import WORKLOADS, affine, contraction, product
from torchops.diagnostics.measure import peak_bytes, training_step

BF16, MIB = torch.bfloat16, 2**20
HUNGRY = [w for w in WORKLOADS if w.name in ("vocab_50257_bf16", "classifier_bf16", "bmm_257_bf16")]


def integers(shape, dtype, device, layout="contiguous"):
    parts = torch.randint(-3, 4, (*shape, 2), device=device).float()
    return LAYOUTS[layout]((torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0]).to(dtype))


@pytest.mark.parametrize(
    ("name", "shapes", "dtype", "layout", "wide"),
    [
        ("matmul", [(2048, 24), (24, 16385)], BF16, "stepped", "dx"),
        ("addmm", [(1027,), (32771, 24), (24, 1027)], torch.float16, "stepped", "dy"),
        ("addmm", [(1, 9), (16, 1100001), (1100001, 9)], BF16, "stepped", "out"),
        ("addmm", [(16, 9), (16, 550001), (550001, 9)], torch.float32, "stepped", None),
        ("baddbmm", [(250, 1, 257), (250, 257, 8), (250, 8, 257)], torch.float32, "stepped", None),
        ("matmul", [(30, 4, 257, 8), (4, 8, 257)], torch.complex64, "stepped", None),
    ],
)
def test_values_are_exact(device, name, shapes, dtype, layout, wide):
    """Sums of small integers are exact in fp32, so any rounding between chunks shows."""
    options = {} if name == "matmul" else {"beta": 2, "alpha": -1}
    ours, stock = (partial(getattr(space, name), **options) for space in (torchops, torch))
    inputs = [integers(shape, dtype, device, layout) for shape in shapes]
    grad = integers(stock(*(t.to("meta") for t in inputs)).shape, dtype, device, layout)
    with torchops.routes("cuda_plans"):
        got = with_gradients(ours, inputs, grad)
        plan = torchops.explain(
            getattr(torch.ops.torchops, f"{name}_grad") if wide != "out" else ours,
            *(t.detach() for t in (inputs if wide == "out" else [*inputs, grad])),
            quiet=True,
        )
    assert max(step.scratch_bytes for step in plan.forward) <= 48 * MIB < sum(s.copied_bytes for s in plan.forward)
    assert [step.result for step in plan.forward if step.route == "copy"] == [f"{wide} sum"] * (wide is not None)
    for result, want in zip(got, with_gradients(stock, [exact(t) for t in inputs], exact(grad)), strict=True):
        assert torch.equal(result.cpu(), want.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_einsums_gradients_share_each_chunk_of_the_incoming_one(device, dtype):
    ours, stock = (partial(space.einsum, "ikc,jkc->ijc") for space in (torchops, torch))
    *inputs, grad = (integers(shape, dtype, device) for shape in ((250, 9, 200), (260, 9, 200), (250, 260, 200)))
    with torchops.routes("cuda_plans"):
        got = with_gradients(ours, inputs, grad)
        plan = torchops.explain(lambda *xs: ours(*xs).contiguous(), *inputs, quiet=True)
    assert plan["dx"].scratch_bytes < grad.nbytes
    assert "reuses packed out_grad" in plan["dy"].detail
    for result, want in zip(got, with_gradients(stock, [exact(t) for t in inputs], exact(grad)), strict=True):
        assert torch.equal(result.cpu(), want.to(dtype))


def test_gradients_that_no_one_axis_suits_are_cut_apart():
    x, y = meta(4096, 1001, 3), meta(4096, 129, 129)
    plan = torchops.explain("einsum", "bca,bde->eadc", x, y, quiet=True)
    assert max(step.scratch_bytes for step in plan.backward) < y.nbytes / 2


@pytest.mark.parametrize("workload", HUNGRY, ids=lambda w: w.name)
def test_scratch_is_a_quarter_of_the_tensors_at_most(workload):
    inputs = workload.inputs("meta")
    plan = torchops.explain(partial(workload.call, torchops), *inputs, quiet=True)
    held = sum(t.nbytes for t in (*inputs, workload.call(STOCK, *inputs)))
    sums = sum(step.scratch_bytes for step in plan.steps if step.route == "copy")
    assert 0 < sums + max(step.scratch_bytes for step in plan.steps if step.route != "copy") <= held / 4


@pytest.mark.cuda
@pytest.mark.parametrize("workload", HUNGRY, ids=lambda w: w.name)
def test_the_peak_is_near_torchs(workload):
    inputs = workload.inputs("cuda")
    grad = torch.randn_like(workload.call(STOCK, *inputs))
    steps = [training_step(partial(workload.call, space), inputs, grad) for space in (torchops, STOCK)]
    with torch.autograd.set_multithreading_enabled(False):
        ours, stock = (min(peak_bytes(step, cuda=True) for _ in range(2)) for step in steps)
    assert ours <= 1.25 * stock


def test_no_sum_is_split_where_torch_forbids_it():
    matmul = torch.backends.cuda.matmul
    x, y = meta(8192, 768), meta(50257, 768).T
    assert "into a sum" in str(torchops.explain("matmul", x, y, quiet=True))
    matmul.allow_bf16_reduced_precision_reduction = (False, False)
    try:
        assert "into a sum" not in str(torchops.explain("matmul", x, y, quiet=True))
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True


def triangle(residues, items=1):
    return contraction("", "bikc,bkjc->bijc", BF16, b=items, i=residues, j=residues, k=residues, c=64)


# With each, how many of the operands torch holds a copy of at its peak.
SIZED = {
    **{f"triangle of {n}": (triangle(n), 1) for n in (200, 300, 500)},
    **{f"two triangles of {n}": (triangle(n, 2), 2) for n in (100, 200, 300)},
    **{f"addmm of {m}": (affine("", m, 300, 1001, BF16), 0) for m in (2000, 12000, 50000)},
    **{f"{b} odd matrices": (product("", (b, 257, 1024), (b, 1024, 257), BF16), 0) for b in (6, 40)},
}


@pytest.mark.parametrize("name", SIZED)
def test_the_planned_peak_is_near_torchs_at_every_size(name):
    workload, copies = SIZED[name]
    inputs = workload.inputs("meta")
    forward = partial(workload.call, torchops)
    out = forward(*inputs)
    # The incoming gradient lies as the result does, as it would after an elementwise operator.
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    plan = torchops.explain(lambda *xs: forward(*xs).permute(order), *inputs, quiet=True)
    held = sum(t.nbytes for t in (*inputs, out))
    saved = sum(step.copied_bytes for step in plan.forward if step.result == "saved")
    for steps, results in ((plan.forward, out.nbytes), (plan.backward, held)):
        sums = sum(step.scratch_bytes for step in steps if step.route == "copy")
        scratch = max(step.scratch_bytes for step in steps if step.route != "copy")
        assert results + saved + sums + scratch <= 1.25 * (held + copies * inputs[-1].nbytes)


@pytest.mark.cuda
@pytest.mark.parametrize("name", SIZED)
def test_the_peak_is_near_torchs_at_every_size(name):
    test_the_peak_is_near_torchs(SIZED[name][0])
