"""Solves and factorisations, for which Inductor always calls a library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torchops._library import ops
from torchops._rewrites.nodes import (
    Proposal,
    Rewrite,
    hints,
    is_plain,
    spelled,
    value_of,
)


def _solve(
    node: Node, input: Node, B: Node, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Proposal:
    taken = is_plain(input) and is_plain(B) and value_of(input).dtype == value_of(B).dtype
    taken = taken and value_of(B).itemsize > 2 and ops._can_run_on(value_of(B).device)
    reason = "solves are always taken" if taken else "the tensors are not supported"
    return Proposal(
        taken, reason, ops.triangular_solve.default, (input, B, upper, False, unitriangular), {"left": left}
    )


def _factoring(op: Any, most_order: int | None = None) -> Callable[..., Proposal | None]:
    """For an operator of ours that takes torch's arguments as they are."""

    def propose(node: Node, *args: Any, **options: Any) -> Proposal | None:
        tensors = [arg for arg in args if isinstance(arg, Node)]
        if len(tensors) != sum(a.type == torch.TensorType.get() for a in op._schema.arguments) or "out" in options:
            return None
        result = value_of(node)
        if not all(map(is_plain, tensors)) or result.itemsize == 2 or not ops._can_run_on(result.device):
            return Proposal(False, "the tensors are not supported", op, args)
        order = hints(value_of(tensors[0]))[value_of(tensors[0]).dim() - 1]
        # On the CPU, and past our orders, the factorisation would be torch's own.
        gains = op is ops.cholesky_solve.default or (result.is_cuda and (order or 0) <= (most_order or order or 0))
        return Proposal(gains, "torch is slow on such matrices" if gains else "nothing to gain", op, args, options)

    return propose


_MOST_PIVOTED = 32

REWRITES = (
    Rewrite("solve_triangular", (torch.linalg.solve_triangular,), _solve),
    Rewrite("cholesky", (torch.linalg.cholesky,), _factoring(ops.cholesky.default)),
    Rewrite("cholesky", (torch.linalg.cholesky_ex,), _factoring(ops.cholesky_ex.default)),
    Rewrite("cholesky_solve", spelled(torch.cholesky_solve), _factoring(ops.cholesky_solve.default)),
    Rewrite("inv", spelled(torch.inverse, torch.linalg.inv), _factoring(ops.inv.default, _MOST_PIVOTED)),
    Rewrite("inv", (torch.linalg.inv_ex,), _factoring(ops.inv_ex.default, _MOST_PIVOTED)),
    Rewrite("solve", (torch.linalg.solve,), _factoring(ops.solve.default, _MOST_PIVOTED)),
    Rewrite("solve", (torch.linalg.solve_ex,), _factoring(ops.solve_ex.default, _MOST_PIVOTED)),
)
