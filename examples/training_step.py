"""One training step of a grouped-query attention scorer, with stock PyTorch and with torchops.

Eight query heads share each key head, so the keys are broadcast: stock expands them and their gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torchops
from torchops.diagnostics.measure import peak_bytes, wall_seconds

cuda = torch.cuda.is_available()
device, dtype = ("cuda", torch.bfloat16) if cuda else ("cpu", torch.float32)
batch, keys_per_head = (16, 4096) if cuda else (2, 1024)

torch.manual_seed(0)
tokens = torch.randn(batch, 8, 8, 16, 128, device=device, dtype=dtype)
keys = torch.randn(batch, 8, 1, keys_per_head, 128, device=device, dtype=dtype, requires_grad=True)
projection = (torch.randn(8, 8, 128, 128, device=device, dtype=dtype) / 128).requires_grad_()


def step(matmul: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
    scores = matmul(matmul(tokens, projection), keys.mT)
    loss = scores.square().mean()
    return loss.detach(), *torch.autograd.grad(loss, (projection, keys))


print(f"{dtype} on {torch.cuda.get_device_name() if cuda else 'the CPU'}")
torchops.explain(torchops.matmul, tokens.detach().requires_grad_(), keys.mT)
for name, ours, stock in zip(
    ("loss", "projection's gradient", "keys' gradient"), step(torchops.matmul), step(torch.matmul), strict=True
):
    difference = ((ours - stock).float().norm() / stock.float().norm()).item()
    print(f"{name}: differs from torch's by {difference:.1e}")
    assert difference < 8 * torch.finfo(dtype).eps

for label, function in (("torch", torch.matmul), ("torchops", torchops.matmul)):
    run = partial(step, function)
    print(f"{label:9} {wall_seconds(run) * 1e3:8.2f} ms a step, peak {peak_bytes(run, cuda) / 2**20:7.1f} MiB")
