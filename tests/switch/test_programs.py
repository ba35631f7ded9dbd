"""Small random programs give stock's results and gradients, wherever the switch is on and whatever else is going on.

Every extent is the same, so that mixing two tensors up cannot hide behind a shape error.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from switching import Stop
from torch._dynamo.backends.debugging import aot_eager_decomp_partition
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchops

N = 4

# Each takes h [N, N, N] and w [N, N], and returns the next h. Products of small integers are exact in every dtype
# and order, so the two sides pick the same maxima.
LAYERS = {
    "linear": lambda h, w: F.linear(h.transpose(0, 1), w, w[0]),
    "matmul": lambda h, w: (h[:, None] @ torch.stack([w, w.T]))[:, 1],
    "left": lambda h, w: w @ h,
    "bmm": lambda h, w: h.bmm(w.expand(N, N, N)),
    "addmm": lambda h, w: h + torch.addmm(w, h[0], w.T),
    "amax": lambda h, w: h * (h + w).amax(-1),
    "min": lambda h, w: h + (h * w).min(),
    "einsum": lambda h, w: torch.einsum("jbi,kj->bki", h, w),
    "nansum": lambda h, w: h + (h * w).nansum(1),
    "mean": lambda h, w: h + (h * w).mean(0) * N,
    "solve": lambda h, w: torch.linalg.solve_triangular(w, h.to(w.dtype), upper=False, unitriangular=True),
    "stopped": lambda h, w: h + Stop.apply((h @ w).amax(0)),
}


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default, torch.ops.aten.mm.default])
WRAPPERS = {
    "none": lambda f, *args: f(*args),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}
CONTEXTS = {
    "widening hooks": lambda device: saved_tensors_hooks(lambda t: (t.double(), t.dtype), lambda p: p[0].to(p[1])),
    "offloading": lambda device: save_on_cpu(),
    "mode": lambda device: Passing(),
    "counter": lambda device: FlopCounterMode(display=False),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "no_grad": lambda device: torch.no_grad(),
}


@dataclass
class Layer:
    name: str
    wrapper: str
    contexts: list
    switched: bool
    frozen: bool


@dataclass
class Program:
    seed: int
    layers: list
    frozen_input: bool
    inference: bool
    backward_switched: bool
    backward_on_a_thread: bool
    twice: bool

    def forward(self, h, weights, switch, device):
        for layer, w in zip(self.layers, weights, strict=True):
            with switch() if layer.switched else nullcontext(), ExitStack() as stack:
                for name in layer.contexts:
                    stack.enter_context(CONTEXTS[name](device))
                h = WRAPPERS[layer.wrapper](LAYERS[layer.name], h, w).float()
            # Back to small integers, with a gradient of one.
            h = h + (h.detach().remainder(3) - 1 - h.detach())
        return h

    def backward(self, out, leaves, switch):
        with switch() if self.backward_switched else nullcontext():
            twice = self.twice and all(layer.wrapper in ("none", "checkpoint") for layer in self.layers)
            loss = (out * out.detach().flip(0)).sum()
            if twice:
                firsts = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
                loss = loss + sum((g * g.detach().sign().flip(0) / N).sum() for g in firsts if g is not None)
            loss.backward()

    def run(self, switch, device):
        generator = torch.Generator().manual_seed(self.seed)

        def integers(shape, frozen):
            return torch.randint(-1, 2, shape, generator=generator).to(device, torch.float32).requires_grad_(not frozen)

        tensors = [integers((N, N, N), self.frozen_input), *(integers((N, N), layer.frozen) for layer in self.layers)]
        with torch.inference_mode(self.inference):
            out = self.forward(tensors[0], tensors[1:], switch, device)
        if out.requires_grad:
            backward = partial(self.backward, out, [t for t in tensors if t.requires_grad], switch)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(backward).result() if self.backward_on_a_thread else backward()
        return [out.detach(), *(t.grad for t in tensors)]


rarely = st.sampled_from([False, False, False, True])
layers = st.builds(
    Layer,
    st.sampled_from(list(LAYERS)),
    st.sampled_from(list(WRAPPERS)),
    st.lists(st.sampled_from(list(CONTEXTS)), max_size=2, unique=True),
    rarely.map(lambda off: not off),
    rarely,
)
programs = st.builds(
    Program, st.integers(0, 99), st.lists(layers, min_size=1, max_size=3), rarely, rarely, *[st.booleans()] * 3
)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=600)
@given(program=programs)
def test_a_program_cannot_tell(device, program):
    try:
        want = program.run(nullcontext, device)
    except RuntimeError:
        reject()  # torch itself refuses some combinations
    got = program.run(torchops.override, device)
    assert [t is None for t in got] == [t is None for t in want]
    # Only a share among ties is inexact, and under autocast it is rounded to bf16.
    share = 2e-2 if any("autocast" in layer.contexts for layer in program.layers) else 1e-5
    for ours, stock in zip(got, want, strict=True):
        if stock is not None:
            torch.testing.assert_close(ours, stock, rtol=0, atol=share * max(1, stock.abs().max()))


def ones(like, last):
    return torch.ones(N, N, last, device=like.device)


# Each is a program in two halves. The first takes h and w, both [N, N, N], and the second takes its result.
HALVES = {
    "loss": (lambda h, w: F.linear(h.flatten(0, 1), w[0]), lambda z: F.cross_entropy(z, z.new_ones(len(z)).long())),
    "shifted, capped loss": (
        lambda h, w: F.linear(h, w[0])[:, :-1] / 30,
        lambda z: F.cross_entropy(z.tanh().flatten(0, 1) * 30, z.new_ones(N * (N - 1)).long()),
    ),
    "log-probabilities": (lambda h, w: F.linear(h, w[0]).log_softmax(-1), lambda z: z.gather(-1, ones(z, 1).long())),
    "total log-probability": (
        lambda h, w: F.linear(h, w[0]).log_softmax(-1).gather(-1, ones(h, 1).long()) * (h[..., :1] > 0),
        torch.sum,
    ),
    "masked max": (lambda h, w: (h @ w[0]) * (w[1, 0] > 0), lambda z: z.max(-1).values),
    "weighted max": (lambda h, w: (h @ w[0]) * w[1, 0].detach(), lambda z: z.max(-1).values),
    "filled max": (lambda h, w: torch.where(w[1, 0] > 0, h @ w[0], -99), lambda z: z.max(-1).values),
    "biased amax": (lambda h, w: (h @ w[0]).add_(w[1, 0]), lambda z: z.amax(-1)),
    "argmax": (lambda h, w: F.linear(h, w[0], w[1, 0]), lambda z: z.argmax(-1)),
    "max": (lambda h, w: h @ w[0], lambda z: z.max(-1).values),
    "broadcast max": (lambda h, w: h[:, None] @ w, lambda z: z.max(-1).values),
    "einsum max": (lambda h, w: torch.einsum("iak,jbk->abij", h, w), lambda z: z.max(-1).values),
    "sum": (lambda h, w: h[..., None] * w[0], lambda z: z.sum(2)),
    "broadcast": (lambda h, w: h[:, None] @ w, torch.sin),
    "linear": (lambda h, w: F.linear(h.transpose(0, 1), w[0]), torch.sin),
    "einsum": (lambda h, w: torch.einsum("iak,bkj->abij", h.mT, w), torch.sin),
    "solve": (lambda h, w: torch.linalg.solve(w, h), torch.sin),
}


def replace_data(t, alias):
    t.data = 2 * t.data


def set_item(t, alias):
    t.detach()[0] = 1


# Each takes the tensor to write to, and another input that shares its memory.
WRITES = {
    "nothing": lambda t, alias: t.cos(),
    "in place": lambda t, alias: t.detach().mul_(2),
    "without grad": lambda t, alias: torch.no_grad()(torch.Tensor.mul_)(t, 2),
    "foreach": lambda t, alias: torch._foreach_mul_([t.detach()], 2.0),
    "data": lambda t, alias: t.data.mul_(2),
    "new data": replace_data,
    "item": set_item,
    "alias": lambda t, alias: alias.mul_(2),
    "out": lambda t, alias: torch.neg(t.detach(), out=t.detach()),
    "inplace option": lambda t, alias: F.hardtanh(t.detach(), -0.5, 0.5, True),
}
MODES = {"same": lambda device: nullcontext(), "no_grad": CONTEXTS["no_grad"], "autocast": CONTEXTS["autocast"]}


@dataclass
class Interrupted:
    halves: str
    modes: tuple  # of each half
    writes: tuple  # between the halves, after them, and after the forward
    written: int
    wanted: tuple

    def run(self, switch, device, compiled, writes_last=True):
        generator = torch.Generator().manual_seed(0)
        h, w = (torch.randint(-2, 3, (N, N, N), generator=generator).float() for _ in range(2))
        inputs = [
            t.to(device).requires_grad_(yes) for t, yes in zip((h, w + 9 * torch.eye(N)), self.wanted, strict=True)
        ]
        (first, second), modes = HALVES[self.halves], [MODES[name] for name in self.modes]
        between, after, last = (WRITES[name] for name in self.writes)
        written = self.written

        def forward(h, w, alias):
            with modes[0](device):
                z = first(h, w)
            between((h, w)[written], alias)
            with modes[1](device):
                out = second(z)
            after((h, w)[written], alias)
            return out.float()

        alias = inputs[written].detach()
        torch.compiler.reset()
        with switch():
            out = (torch.compile(forward) if compiled else forward)(*inputs, alias)
        if writes_last:
            last(inputs[written], alias)
        if out.requires_grad:
            (out * torch.arange(out.numel(), device=device).view(out.shape).remainder(3).add(1)).sum().backward()
        return [out.detach(), *(t.grad for t in inputs)]


def seldom(choices):
    """The first of them about half of the time."""
    return st.sampled_from([next(iter(choices))] * len(choices) + list(choices))


interrupted = st.builds(
    Interrupted,
    st.sampled_from(list(HALVES)),
    st.tuples(seldom(MODES), seldom(MODES)),
    st.tuples(*[seldom(WRITES)] * 3),
    st.integers(0, 1),
    st.sampled_from([(True, True), (True, False), (False, True)]),
)


@pytest.fixture
def without_code_generation(monkeypatch):
    """Inductor's tracing and partitioning decide what a write reaches. Its kernels do not, and are slow to compile."""
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: aot_eager_decomp_partition(graph, inputs)
    )


def agree(got, want, share):
    if got is None or want is None:
        return got is want
    return torch.allclose(got, want, rtol=0, atol=share * max(1, want.abs().max().item()))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@settings(max_examples=300)
@given(program=interrupted)
def test_modes_and_writes_cannot_tell(gpu_rules, any_gain, without_code_generation, compiled, program):
    try:
        right = [program.run(nullcontext, gpu_rules, compiled)]
    except (RuntimeError, AssertionError):
        reject()  # torch itself refuses many writes
    # A compiled graph may have no need of an operand that torch's backward reads again, after it has been spoiled.
    if compiled and program.writes[2] != "nothing":
        right.append(program.run(nullcontext, gpu_rules, compiled, writes_last=False))
    share = 2e-2 if "autocast" in program.modes else 1e-5
    for got, *wanted in zip(program.run(torchops.override, gpu_rules, compiled), *right, strict=True):
        assert any(agree(got, want, share) for want in wanted)
