"""Differentiable collectives on torch.distributed's process groups."""

from __future__ import annotations

import operator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchops._compat import global_ranks, keep_in_compiled_graphs
from torchops._library import fragment, ops

_reduce = ops.reduce.default


def _rank_in_group(group_name: Any, global_rank: int) -> int:
    """-1 for a rank that is not a member."""
    ranks = global_ranks(group_name)
    return ranks.index(global_rank) if global_rank in ranks else -1


fragment.impl("_rank_in_group", _rank_in_group, "CompositeExplicitAutograd")
# Without an effect, torch.compile drops a call whose result is unused, and the other ranks then wait for ever.
for _name in ("torchops::reduce", "torchops::reduce_grad"):
    keep_in_compiled_graphs(fragment, _name)

_OPS = (
    ("sum", dist.ReduceOp.SUM),
    ("avg", dist.ReduceOp.AVG),
    ("max", dist.ReduceOp.MAX),
    ("min", dist.ReduceOp.MIN),
    ("prod", dist.ReduceOp.PRODUCT),
)


def _name_of(op: str | dist.ReduceOp | dist.ReduceOp.RedOpType) -> str:
    if isinstance(op, str):
        return op
    # torch.compile can trace only the first of these comparisons.
    for same in (operator.is_, operator.eq):
        for name, known in _OPS:
            if same(op, known):
                return name
    raise ValueError(f"torchops.reduce: op must be sum, avg, max, min or prod, but got {op}")


def reduce(
    x: Tensor,
    root: int,
    op: str | dist.ReduceOp | dist.ReduceOp.RedOpType = "sum",
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Reduces a tensor over the ranks of a process group onto one of them, differentiably.

    For "sum", the root gets `x_0 + x_1 + ...`, where `x_i` is the tensor of rank `i`. Every rank of the group must make
    the call with the same shape, dtype, `root` and `op`. If one of them runs its backward then all must, although only
    the root's incoming gradient counts.

    Args:
        x: This rank's tensor, of any shape and strides. It is not written to. Its dtype is fp16, bf16, fp32, fp64,
            int8, uint8, int32, int64 or bool.
        root: The rank that gets the result. It is a global rank, also in a subgroup.
        op: "sum", "avg", "max", "min" or "prod", or the matching `torch.distributed.ReduceOp`.
        group: The process group. The default is that of all ranks.

    Returns:
        A new tensor of `x`'s shape, which holds the reduction on the root and zeros on the other ranks.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> torchops.distributed.reduce(x, root=0).square().sum().backward()  # on every rank
        >>> x.grad
        tensor([2., 4.])
        >>> dist.destroy_process_group()
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "torchops.reduce: there is no process group; call torch.distributed.init_process_group first"
        )
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("torchops.reduce: this rank is not a member of the group")
    return _reduce(x, root, _name_of(op), group.group_name)
