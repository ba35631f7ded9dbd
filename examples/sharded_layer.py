"""A linear layer whose input features are sharded over ranks trains to the same loss as the whole layer.

    torchrun --standalone --nproc-per-node 2 examples/sharded_layer.py

It uses NCCL if every rank has a GPU, and Gloo on the CPU if not.
"""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import torchops

cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
dist.init_process_group("nccl" if cuda else "gloo", device_id=device if cuda else None)
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
x = torch.randn(512, 256).to(device)
target = x @ torch.randn(256, 32).to(device) + torch.randn(512, 32).to(device)


def sharded(weight: Tensor) -> Tensor:
    """Each rank multiplies its own features, as views, and so trains only its own part of the weight."""
    features, part = (t.tensor_split(world, dim=1)[rank] for t in (x, weight))
    return torchops.distributed.reduce(torchops.matmul(features, part, transpose_y=True), root=0)


def train(layer: Callable[[Tensor], Tensor]) -> float:
    weight = torch.zeros(32, 256, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=5)
    for _ in range(100):
        optimizer.zero_grad()
        # Every rank runs the backward. The other ranks' losses are of zeros, and count for nothing.
        loss = F.mse_loss(layer(weight), target)
        loss.backward()
        optimizer.step()
    return loss.item()


sharded_loss = train(sharded)
if rank == 0:
    whole_loss = train(lambda weight: F.linear(x, weight))
    print(f"loss over {world} ranks {sharded_loss:.5f}, unsharded {whole_loss:.5f}")
    assert abs(sharded_loss - whole_loss) < 1e-3 * whole_loss
dist.destroy_process_group()
