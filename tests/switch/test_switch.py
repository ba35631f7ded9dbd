"""The switch: what it takes, what it leaves, and that it comes off cleanly."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from functorch.compile import make_boxed_func
from layouts import LAYOUTS, make, meta
from oracle import with_gradients
from switching import rerouted
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import torchops

BROADCAST = [(3, 1, 4, 5), (2, 5, 6)]


def is_on():
    return "torchops" in make(3).requires_grad_().amax().grad_fn.name()


def well_posed(a):
    return a + 9 * torch.eye(a.shape[-1], device=a.device)


@pytest.mark.parametrize(
    ("operator", "function", "shapes"),
    [
        ("matmul", lambda x, y: x @ y, BROADCAST),
        ("bmm", lambda x, y: x.bmm(y.expand(30000, 5, 6)), [(30000, 4, 5), (5, 6)]),
        ("linear", lambda x, w, b: F.linear(x.transpose(0, 1), w.detach(), b) + w[0], [(400, 500, 3), (3, 3), (3,)]),
        ("amax", lambda x: x.amax(1), [(3, 4)]),
        ("amin", lambda x: torch.amin(x, (0, 1), keepdim=True), [(3, 4)]),
        ("max", lambda x: x.max(), [(3, 4)]),
        ("min", torch.min, [(3, 4)]),
        ("nansum", lambda x: x.nansum(), [(3, 4)]),
        (
            "linalg_solve_triangular",
            lambda a, b: torch.linalg.solve_triangular(well_posed(a), b, upper=False, left=False),
            [(4, 4), (3, 2, 4)],
        ),
        (
            "triangular_solve",
            lambda a, b: torch.cat(tuple(torch.triangular_solve(b, well_posed(a), transpose=True)), -1),
            [(4, 4), (3, 4, 2)],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
def test_calls_are_rerouted_and_agree_with_stock(device, operator, function, shapes):
    inputs = [make(shape, device=device) for shape in shapes]
    grad = torch.randn_like(function(*inputs))
    want = with_gradients(function, inputs, grad)
    with torchops.override():
        assert operator in rerouted(with_gradients, function, inputs, grad)
        torch.testing.assert_close(with_gradients(function, inputs, grad), want)


def test_what_stays_with_stock(device):
    x, y = (make(shape, device=device).requires_grad_() for shape in BROADCAST)
    plain = make((256, 256), device=device)
    calls = [
        lambda: plain @ plain,
        lambda: F.linear(plain.view(2, 128, 256), plain),
        lambda: plain.amax(1),
        lambda: x.cpu().long() @ y.cpu().long(),
        lambda: torch.mm(plain, plain, out=x.new_empty(0)),
        lambda: plain.to_sparse() @ plain,
        lambda: TwoTensor(plain, plain).requires_grad_().amax(1),
        lambda: torch.func.grad(lambda t: t.amax())(x.detach()),
        lambda: torch.nested.nested_tensor([plain, plain[:3]], layout=torch.jagged).shape,
    ]
    with torchops.override():
        assert [rerouted(call) for call in calls] == [set()] * len(calls)
        with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
            plain @ plain[:3]


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_stay_with_stock():
    with torchops.override():
        assert (make((3, 3)).refine_names("a", "b") @ make((2, 3, 2))).names == (None, "a", None)


def test_it_nests_and_is_undone_after_an_exception():
    operands = [make(shape) for shape in BROADCAST]

    @torchops.override()
    def fail():
        with torchops.override(only="products"):
            assert (is_on(), rerouted(torch.matmul, *operands)) == (False, {"matmul"})
        with torchops.override(only=["amax"]):
            assert (is_on(), rerouted(torch.matmul, *operands)) == (True, set())
        assert is_on()
        raise KeyError

    for _ in range(2):
        with pytest.raises(KeyError):
            fail()
        assert not is_on()


def test_enable_and_disable():
    torchops.enable()
    torchops.enable()
    assert is_on()
    with torchops.override():
        torchops.disable()
        assert is_on()
    assert not is_on()
    with pytest.raises(ValueError, match="only= takes"):
        torchops.enable(only="conv")


def test_other_threads_see_it_and_survive_toggling(device):
    inputs, stop, results = [make(shape, device=device) for shape in BROADCAST], threading.Event(), []

    def step():
        return with_gradients(lambda x, y: (x @ y).amax(), inputs, None)

    def work():
        while not stop.is_set():
            results.append(step())

    with ThreadPoolExecutor(2) as pool:
        with torchops.override():
            assert pool.submit(is_on).result()
        workers = [pool.submit(work) for _ in range(2)]
        for _ in range(300):
            with torchops.override():
                step()
        stop.set()
        for worker in workers:
            worker.result()
    torch.testing.assert_close(results[::7], [step()] * len(results[::7]))


def test_inference_mode_and_autocast(device):
    x, y = (make(shape, torch.float32, device) for shape in BROADCAST)
    for mode in (torch.inference_mode, lambda: torch.autocast(device, torch.bfloat16)):
        with mode():
            a, b = x.clone(), y.clone()
            want = a @ b
            with torchops.override():
                assert rerouted(torch.matmul, a, b) == {"matmul"}
                torch.testing.assert_close(a @ b, want)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned", "padded"])
def test_products_that_write_to_an_argument(dtype, layout):
    def integers(*shape):
        return torch.randint(-3, 4, shape, device="cuda").to(dtype)

    x, y, addend = integers(70000, 5, 3), integers(70000, 3, 6), integers(70000, 5, 6)
    calls = {
        "bmm": lambda out: torch.bmm(x, y, out=out),
        "baddbmm": lambda out: torch.baddbmm(addend[0], x, y, beta=2, alpha=-1, out=out),
        "baddbmm_": lambda out: out.baddbmm_(x, y, beta=2),
    }
    for name, call in calls.items():
        want, out = call(addend.clone()), LAYOUTS[layout](addend.clone())
        with torchops.override():
            assert rerouted(call, out) == ({name} if layout in ("contiguous", "transposed") else set())
        assert torch.equal(out, want)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["sum", "mean", "nansum"])
@pytest.mark.parametrize("dim", [0, -1, (0, 2), ()])
def test_large_reductions_are_rerouted_and_agree_with_stock(name, dim):
    x = make((65, 300, 128), device="cuda", layout="transposed")

    def function(t):
        return getattr(t, name)(dim)

    grad = torch.randn_like(function(x))
    want = with_gradients(function, [x], grad)
    with torchops.override():
        assert rerouted(function, x) == {name}
        torch.testing.assert_close(with_gradients(function, [x], grad), want)
        with torch.inference_mode():
            assert rerouted(function, x.clone()) == {name}
        with pytest.raises(RuntimeError, match=r"^dim 0 appears multiple times"):
            getattr(x, name)((0, 0))


@pytest.mark.parametrize(
    ("function", "operands", "route"),
    [
        (lambda x: x.sum(0), [meta(89401, 128)], "torchops"),
        (lambda x: x.sum(0), [meta(16384, 768)], "torchops"),
        (lambda x: x.mT.sum(-2), [meta(64, 65536, 32, dtype=torch.float32)], "torchops"),
        (torch.no_grad()(lambda x: x.amax(-1)), [meta(65536, 64)], "torchops"),
        (torch.no_grad()(lambda x: x.amax(0)), [meta(65536, 64)], "stock"),
        (lambda x: x.mean(-1), [meta(8, 1, 2048)], "stock"),
        (torch.no_grad()(torch.matmul), [meta(32, 32, 1, 2049), meta(32, 32, 2049, 64)], "torchops"),
        (torch.matmul, [meta(32, 32, 1, 2049), meta(32, 32, 2049, 64)], "torchops"),
        (F.linear, [meta(8, 1024, 768), meta(50257, 768)], "torchops"),
        (F.linear, [meta(8, 1024, 768), meta(3072, 768)], "stock"),
        (torch.no_grad()(F.linear), [meta(8, 1, 2048), meta(512, 2048)], "stock"),
    ],
)
def test_verdicts_for_an_h100(function, operands, route):
    assert torchops.explain(function, *operands, quiet=True).forward[0].route == route


def test_explain_shows_what_the_switch_would_do():
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.keys = torch.nn.Linear(5, 5), torch.randn(2, 5, 6)

        def forward(self, x):
            self.last = self.layer(x)
            return (self.last @ self.keys).amax(-1)

    model, x = Scorer(), torch.randn(3, 1, 4, 5)
    plan = torchops.explain(model, x, quiet=True)
    assert [str(step) for step in plan.forward if step.route in ("stock", "torchops")] == [
        "linear float32 [3, 1, 4, 5] [5, 5] [5]: stock (nothing to gain)",
        "matmul float32 [3, 1, 4, 5] [2, 5, 6]: torchops (an operand is broadcast)",
        "amax float32 [3, 2, 4, 6] dim=-1: torchops (its gradient takes one pass)",
    ]
    assert [step.result.split()[0] for step in plan.backward] == ["dx", "dx", "mm", "sum"]
    assert not hasattr(model, "last")
    assert not is_on()
    by_name = torchops.explain("matmul", x, model.keys, quiet=True)
    for function in (torch.matmul, lambda a, b: a @ b):
        _, *saved = (steps := torchops.explain(function, x, model.keys, quiet=True).steps)[:3]
        assert [step.copied_bytes for step in saved] == [x.nbytes, model.keys.nbytes]
        assert steps[3:] == by_name.steps


@pytest.mark.parametrize("spelling", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
def test_explain_leaves_a_module_as_it_was(spelling, reentrant):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = torch.nn.BatchNorm1d(5), torch.nn.utils.weight_norm(torch.nn.Linear(5, 5))
            self.seen = []

        def forward(self, x):
            self.seen.append(x)
            return torch.utils.checkpoint.checkpoint(self.layer, self.norm(x), use_reentrant=reentrant)

    model = Stateful()
    before = {name: t.clone() for name, t in model.state_dict().items()}
    plan = torchops.explain(spelling(model), torch.randn(4, 5), quiet=True)
    assert plan.forward[0].result.startswith("linear float32 [4, 5]")
    assert [step.result.split()[0] for step in plan.backward].count("mm") == 2
    torch.testing.assert_close(model.state_dict(), before)
    assert (model.seen, model.layer.weight.is_meta, [p.grad for p in model.parameters()]) == ([], False, [None] * 5)


def test_explain_follows_autocast_and_says_when_it_cannot_go_on():
    with torch.autocast("cpu", torch.bfloat16):
        assert "linear bfloat16" in str(torchops.explain(torch.nn.Linear(5, 5), torch.randn(4, 5), quiet=True))
    with pytest.raises(RuntimeError, match="computes no values"):
        torchops.explain(lambda x: x.sum().item(), torch.randn(4))


def test_other_compile_back_ends_see_stock_operators():
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    inputs = [make(shape) for shape in BROADCAST]
    with torchops.override():
        got = with_gradients(
            torch.compile(lambda x, y: (x @ y).amax(), backend=aot_autograd(fw_compiler=keep)), inputs, None
        )
    torch.testing.assert_close(got, with_gradients(lambda x, y: (x @ y).amax(), inputs, None))
    assert ["torchops" in code for code in graphs] == [False, False]


def test_flops_are_counted_like_stocks():
    def flops(function, shapes, switch=None):
        with switch or nullcontext(), FlopCounterMode(display=False) as counter:
            function(*(make(shape).requires_grad_() for shape in shapes)).sum().backward()
        return counter.get_total_flops()

    assert (
        flops(torch.matmul, BROADCAST, torchops.override())
        == flops(torchops.matmul, BROADCAST)
        == 3 * 2 * 6 * 4 * 5 * 6
    )
    assert flops(lambda x, y: torchops.matmul(x, y, True), [(5, 4), (5, 6)]) == 3 * 2 * 4 * 5 * 6
    for ours, stock, shapes in [
        (torchops.bmm, torch.bmm, [(2, 3, 4), (2, 4, 5)]),
        (torchops.addmm, torch.addmm, [(5,), (3, 4), (4, 5)]),
        (torchops.linear, F.linear, [(2, 3, 4), (5, 4)]),
    ]:
        assert flops(ours, shapes) == flops(stock, shapes) > 0


def test_an_exported_program_reloads():
    class Model(torch.nn.Module):
        def forward(self, x, y):
            scores = torchops.matmul(x, y)
            solved = torchops.solve_triangular(well_posed(y[0, :4, :4]), scores, upper=True)
            return torchops.mean(torchops.amax(solved, -1), (1, 2))

    x, y = (make(shape) for shape in BROADCAST)
    saved = io.BytesIO()
    torch.export.save(
        torch.export.export(Model(), (x, y), dynamic_shapes=({0: torch.export.Dim("batch")}, None)), saved
    )
    saved.seek(0)
    program = torch.export.load(saved)
    assert "torchops.amax" in str(program.graph)
    torch.testing.assert_close(program.module()(x.repeat(2, 1, 1, 1), y), Model()(x, y).repeat(2))
