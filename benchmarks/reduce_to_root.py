"""Our forward beside a clone plus dist.reduce, from 4 KiB to 256 MiB of fp32.

torchrun --standalone --nproc-per-node N benchmarks/reduce_to_root.py
"""

from __future__ import annotations

import os
import statistics
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import torchops
from torchops.diagnostics.measure import Step, wall_seconds

cuda = torch.cuda.is_available()
if cuda:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if cuda else "gloo")


def stock(x: Tensor, op: dist.ReduceOp.RedOpType) -> None:
    dist.reduce(x.clone(), 0, op)


def seconds(step: Step, repeats: int) -> float:
    dist.barrier()
    return wall_seconds(step, repeats)


for name, op in (("sum", dist.ReduceOp.SUM), ("max", dist.ReduceOp.MAX)):
    for power in range(12, 29, 4):
        x = torch.randn(2**power // 4, device="cuda" if cuda else "cpu")
        sides = (partial(stock, x, op), partial(torchops.distributed.reduce, x, 0, name))
        rounds = [[seconds(side, 50 if power < 24 else 3) for side in sides] for _ in range(3)]
        theirs, ours = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
        if dist.get_rank() == 0:
            times = f"clone + dist.reduce {theirs:9.0f} us  torchops {ours:9.0f} us"
            print(f"{name} {2**power // 1024:7} KiB  {times}  {ours / theirs:.2f}x")
dist.destroy_process_group()
