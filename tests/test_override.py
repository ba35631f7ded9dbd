"""The switch: what it takes, what it leaves, and that it comes off cleanly."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from layouts import make
from oracle import with_gradients
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchops
from torchops._override import logged

BROADCAST = [(3, 1, 4, 5), (2, 5, 6)]


def rerouted(function, *args):
    with logged() as calls:
        function(*args)
    return {call.operator for call in calls if call.rerouted}


def is_on():
    return "torchops" in make(3).requires_grad_().amax().grad_fn.name()


def well_posed(a):
    return a + 9 * torch.eye(a.shape[-1], device=a.device)


@pytest.mark.parametrize(
    ("operator", "function", "shapes"),
    [
        ("matmul", lambda x, y: x @ y, BROADCAST),
        ("bmm", lambda x, y: x.bmm(y.expand(3, 5, 6)), [(3, 4, 5), (5, 6)]),
        ("linear", lambda x, w, b: F.linear(x.transpose(0, 1), w, b), [(3, 4, 5), (6, 5), (6,)]),
        ("amax", lambda x: x.amax(1), [(3, 4)]),
        ("amin", lambda x: torch.amin(x, (0, 1), keepdim=True), [(3, 4)]),
        ("max", lambda x: x.max(), [(3, 4)]),
        ("min", torch.min, [(3, 4)]),
        ("nansum", lambda x: x.nansum(), [(3, 4)]),
        ("mean", lambda x: x.expand(2**20, 3, 4).mean(), [(3, 4)]),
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
        lambda: torch.matmul(x.detach(), y.detach(), out=x.new_empty(0)),
        lambda: plain.to_sparse() @ plain,
        lambda: TwoTensor(plain, plain).requires_grad_().amax(1),
        lambda: torch.func.grad(lambda t: (t @ y).amax())(x),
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


def test_it_nests_and_is_undone_exactly_after_an_exception(monkeypatch):
    # The test runner has threads of its own, and with those the kernels stay registered.
    monkeypatch.setattr("threading.active_count", lambda: 1)
    torchops.disable()
    before = [torch._C._dispatch_dump(f"aten::{name}") for name in ("matmul", "amax")]
    assert "hooks.cpp" not in "".join(before)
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
    assert [torch._C._dispatch_dump(f"aten::{name}") for name in ("matmul", "amax")] == before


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


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    def gradients(switch, wrap):
        torch.manual_seed(0)
        x, y = (make(shape, device=device).requires_grad_() for shape in BROADCAST)
        with switch:
            wrap(lambda a, b: (a @ b).tanh().amax(-1), x, y).sum().backward()
        return x.grad, y.grad

    got = gradients(torchops.override(), lambda *args: checkpoint(*args, use_reentrant=reentrant))
    torch.testing.assert_close(got, gradients(nullcontext(), lambda f, *args: f(*args)))


def test_compile_traces_stock_operators():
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
