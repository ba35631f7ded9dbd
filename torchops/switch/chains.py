"""The table of chains of calls that become one operator of ours, and the shortest of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Node

from torchops._library import ops
from torchops.switch.links import both_ways, is_product_link, trial_of
from torchops.switch.loss_chains import GATHER, MEAN, SUM, log_likelihoods, loss_of_linear, total_log_likelihood
from torchops.switch.max_chains import max_of_product
from torchops.switch.nodes import Effects, value_of
from torchops.switch.swaps import Swap, Trial


def _sum_of_product(node: Node, effects: Effects, input: Any, dim: Any, keepdim: bool = False) -> Swap | None:
    """`(x * y).sum(dim)`, where the factors broadcast against each other."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not is_product_link(input):
        return None
    shapes = {str(value_of(t).shape) for t in input.args}
    if not dims or not all(isinstance(d, int) for d in dims) or len(shapes) == 1:
        return None
    trial, dtype = trial_of(input, node, effects), value_of(node).dtype
    return trial.judge(ops._multiply_sum.default, *(trial.stand_in(t, dtype) for t in input.args), dims, keepdim, dtype)


def _older_svd(node: Node, effects: Effects, input: Any, some: bool = True, compute_uv: bool = True) -> Swap | None:
    """`torch.svd`, which is `linalg.svd` and an adjoint."""
    trial = Trial(node, effects)
    return trial.judge(ops._svd_with_v.default, trial.stand_in(input), some) if compute_uv else None


def _older_pinv(node: Node, effects: Effects, input: Any, rcond: Any = 1e-15) -> Swap:
    trial = Trial(node, effects)
    return trial.judge(ops.pinv.default, trial.stand_in(input), rtol=rcond)


class Chain(NamedTuple):
    name: str  # in the switch
    ends: tuple[Any, ...]  # the targets that its last call may have
    judge: Callable[..., Swap | None]  # takes that node, the graph's effects, and then torch's arguments


CHAINS = (
    Chain("einsum", SUM, _sum_of_product),
    Chain("matmul_max", both_ways("max"), partial(max_of_product, ops._einsum_max.default)),
    Chain("matmul_max", both_ways("amax"), partial(max_of_product, ops._einsum_amax.default)),
    Chain("matmul_max", both_ways("argmax"), partial(max_of_product, ops._einsum_argmax.default)),
    Chain("linear_cross_entropy", (F.cross_entropy, F.nll_loss), loss_of_linear),
    Chain("linear_cross_entropy", GATHER, log_likelihoods),
    Chain("linear_cross_entropy", SUM + MEAN, total_log_likelihood),
    Chain("svd", both_ways("svd"), _older_svd),
    Chain("pinv", both_ways("pinverse"), _older_pinv),
)
