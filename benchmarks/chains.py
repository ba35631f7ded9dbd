"""Times each spelling of the fused chains, compiled with the switch off and on: the forward, and any backward.

Needs a GPU. Name some spellings to run only those.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from torchops.diagnostics.measure import peak_bytes, table, wall_seconds
from torchops.switch.log import logged


def random(*shape: int) -> Tensor:
    return (torch.randn(shape, device="cuda") / shape[-1] ** 0.5).bfloat16().requires_grad_()


def texts() -> tuple[Tensor, ...]:
    """128 queries of 32 words, 512 documents of up to 180, which of their words count, and a bias for each word."""
    shown = torch.arange(180, device="cuda") < torch.randint(60, 181, (512, 1, 1), device="cuda")
    return random(128, 32, 128), random(512, 180, 128), shown, random(512, 1, 180)


def tokens() -> tuple[Tensor, ...]:
    """16 sequences of 1024 hidden states, a head of 50,257 classes, the targets, and which of them count."""
    targets = torch.randint(50257, (16, 1024), device="cuda")
    return random(16, 1024, 768), random(50257, 768), targets, targets % 4 > 0


def scores(q: Tensor, d: Tensor) -> Tensor:
    return torch.einsum("ash,bth->abst", q, d)


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().reshape(-1, logits.size(-1)), targets.reshape(-1))


def picked(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, targets.unsqueeze(-1)).squeeze(-1)


SPELLINGS: dict[str, tuple[Callable[[], tuple[Tensor, ...]], Callable[..., Tensor]]] = {
    "minus_inf": (texts, lambda q, d, m, b: scores(q, d).masked_fill(~m, -torch.inf).max(-1).values),
    "minus_9999": (texts, lambda q, d, m, b: torch.where(m, scores(q, d), -9999).max(-1).values),
    "times_mask": (texts, lambda q, d, m, b: (scores(q, d) * m).max(-1).values),
    "times_fp32_mask": (texts, lambda q, d, m, b: (scores(q, d) * m.float()).max(-1).values),
    "bias": (texts, lambda q, d, m, b: (scores(q, d) + b).max(-1).values),
    "amax": (texts, lambda q, d, m, b: (scores(q, d) * m).amax(-1)),
    "argmax": (texts, lambda q, d, m, b: scores(q, d).argmax(-1)),
    "shifted": (tokens, lambda x, w, t, m: loss(F.linear(x, w)[:, :-1] / 0.7, t[:, 1:])),
    "capped": (tokens, lambda x, w, t, m: loss(torch.tanh(F.linear(x, w) / 30) * 30, t)),
    "gathered_total": (tokens, lambda x, w, t, m: (picked(F.linear(x, w), t) * m).sum()),
    "gathered": (tokens, lambda x, w, t, m: (picked(F.linear(x, w), t) * m).sum(1)),
    "gathered_frozen": (tokens, lambda x, w, t, m: (picked(F.linear(x, w.detach()), t) * m).sum(1)),
}


def compiled_step(
    function: Callable[..., Tensor], inputs: tuple[Tensor, ...], switch: AbstractContextManager[Any]
) -> Any:
    torch.compiler.reset()
    compiled, leaves = torch.compile(function), [t for t in inputs if t.requires_grad]

    def step() -> None:
        out = compiled(*inputs)
        if out.requires_grad:
            torch.autograd.grad(out, leaves, torch.ones_like(out), allow_unused=True)

    with switch:
        step()
    return step


def measure(name: str, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> tuple[str, ...]:
    sides = []
    with logged() as calls:
        for switch in (nullcontext(), torchops.override("fused")):
            step = compiled_step(function, inputs, switch)
            sides.append((wall_seconds(step, 30), peak_bytes(step, cuda=True)))
    (stock, stock_bytes), (ours, our_bytes) = sides
    verdict = "; ".join(call.reason for call in calls if call.compiled)
    times = f"{1e3 * stock:.2f}", f"{1e3 * ours:.2f}", f"{stock / ours:.2f}x"
    return name, verdict, *times, str(stock_bytes >> 20), str(our_bytes >> 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="spelling", help=", ".join(SPELLINGS))
    names = parser.parse_args().names or list(SPELLINGS)
    if unknown := set(names) - set(SPELLINGS):
        parser.error(f"there is no spelling {', '.join(sorted(unknown))}")
    rows = [measure(name, SPELLINGS[name][1], SPELLINGS[name][0]()) for name in names]
    print(table(("spelling", "verdict", "Inductor ms", "ours ms", "gain", "Inductor MiB", "our MiB"), rows, 2))


if __name__ == "__main__":
    main()
