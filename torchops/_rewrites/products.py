"""Products that the estimates say we do faster than the library call that Inductor would be left with."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from torchops._library import ops
from torchops._rewrites.nodes import (
    BMM,
    MATMUL,
    Proposal,
    Rewrite,
    is_plain,
    obstacle,
    spelled,
    stand_in,
    value_of,
)

_SOFTMAX = spelled(torch.softmax, F.softmax)


def _reaches(start: Node, neighbours: Callable[[Node], Iterable[Node]], targets: tuple[Any, ...]) -> list[Node]:
    """The calls of `targets` that only scaling, masking, casts, views and dropout lie between."""
    found, frontier, elements = [], {start}, value_of(start).numel()
    for _ in range(8):
        frontier = {other for node in frontier for other in neighbours(node) if is_plain(other)}
        found += [node for node in frontier if node.target in targets]
        frontier = {n for n in frontier if n.target not in MATMUL + BMM and str(value_of(n).numel()) == str(elements)}
    return found


def _is_attention(product: Node) -> bool:
    """Whether it is one of the two products round a softmax, which Inductor may fuse into one kernel."""

    def users(node: Node) -> Iterable[Node]:
        return node.users

    def inputs(node: Node) -> Iterable[Node]:
        return node.all_input_nodes

    if any(_reaches(softmax, users, MATMUL + BMM) for softmax in _reaches(product, users, _SOFTMAX)):
        return True
    weights = product.all_input_nodes[0]
    softmaxes = [weights] if weights.target in _SOFTMAX else _reaches(weights, inputs, _SOFTMAX)
    return any(_reaches(softmax, inputs, MATMUL + BMM) for softmax in softmaxes)


def _judge_product(
    node: Node, x: Node, y: Node, addend: Node | None = None, transpose_y: bool = False
) -> tuple[bool, str]:
    if reason := obstacle(node, (x, y), addend):
        return False, reason
    result = value_of(node)
    left, right = stand_in(x, result), stand_in(y, result)
    taken, reason = ops._decide_compiled(left, right, transpose_y, result.device)
    if taken and left.dim() > 2 and left.shape[:-2] == right.shape[:-2] and _is_attention(node):
        return False, "Inductor fuses attention"
    return taken, reason


def _matmul(node: Node, input: Node, other: Node) -> Proposal:
    return Proposal(*_judge_product(node, input, other), ops.matmul.default, (input, other))


def _mm(node: Node, input: Node, mat2: Node) -> Proposal:
    return _matmul(node, input, mat2)


def _addmm(node: Node, input: Node, mat1: Node, mat2: Node, *, beta: Any = 1, alpha: Any = 1) -> Proposal:
    verdict = _judge_product(node, mat1, mat2, input)
    if isinstance(beta, Node) or isinstance(alpha, Node):
        verdict = False, "a scale is computed"
    return Proposal(*verdict, ops.addmm.default, (input, mat1, mat2), {"beta": beta, "alpha": alpha})


def _baddbmm(node: Node, input: Node, batch1: Node, batch2: Node, *, beta: Any = 1, alpha: Any = 1) -> Proposal:
    return replace(_addmm(node, input, batch1, batch2, beta=beta, alpha=alpha), op=ops.baddbmm.default)


def _einsum(node: Node, equation: Any, *operands: Any) -> Proposal | None:
    if not isinstance(equation, str):
        return None
    factors = list(operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands)
    result, verdict = value_of(node), (False, obstacle(node, factors))
    if verdict[1] is None:
        verdict = ops._decide_compiled_einsum(equation, [stand_in(t, result) for t in factors], result.device)
    return Proposal(verdict[0], str(verdict[1]), ops.einsum.default, (equation, factors))


def _linear(node: Node, input: Node, weight: Node, bias: Node | None = None) -> Proposal:
    verdict = _judge_product(node, input, weight, bias, transpose_y=True)
    if verdict[0] and bias is not None and (value_of(bias).dim(), value_of(weight).dim()) != (1, 2):
        verdict = False, "the bias is not a row"
    return Proposal(*verdict, ops.linear.default, (input, weight, bias))


REWRITES = (
    Rewrite("matmul", MATMUL, _matmul),
    Rewrite("mm", spelled(torch.mm), _mm),
    Rewrite("bmm", BMM, _mm),
    Rewrite("addmm", spelled(torch.addmm), _addmm),
    Rewrite("baddbmm", spelled(torch.baddbmm), _baddbmm),
    Rewrite("einsum", (torch.einsum,), _einsum),
    Rewrite("linear", (F.linear,), _linear),
)
