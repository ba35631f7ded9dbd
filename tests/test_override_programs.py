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
from test_override_cases import Stop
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
