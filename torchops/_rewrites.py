"""The calls in Dynamo's graph that the compiled switch swaps, and when.

Our operators are opaque to Inductor, so a swap must beat the library call that Inductor would be left with. Plain
reductions are not here: it fuses them with their neighbours.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from torchops._library import ops
from torchops._stand_ins import meta_tensor


@dataclass(frozen=True)
class Proposal:
    """A verdict, and the call that then takes the node's place. Inductor drops the nodes that this leaves unused."""

    taken: bool
    reason: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rewrite:
    name: str  # which `only=` takes
    spellings: tuple[Any, ...]  # functions, and the names of Tensor's methods
    propose: Callable[..., Proposal | None]  # takes the node, then torch's arguments; None if a pattern does not match


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def is_plain(node: object) -> bool:
    """Whether it is a strided tensor that no subclass or torch.func transform wraps."""
    value = value_of(node) if isinstance(node, Node) else None
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def _hints(value: Tensor) -> list[Any]:
    """The sizes, strides and offset that are expected. Reading a hint adds no guard."""
    return [n if isinstance(n, int) else n.node.hint for n in (*value.shape, *value.stride(), value.storage_offset())]


def _stand_in(operand: Node, result: Tensor) -> Tensor:
    """A meta tensor of the expected layout, as autocast leaves it."""
    value = value_of(operand)
    numbers = _hints(value)
    sizes, strides = numbers[: value.dim()], numbers[value.dim() : -1]
    stand_in = meta_tensor(sizes, strides, numbers[-1], value.dtype).to(result.dtype)
    return stand_in.requires_grad_(value.requires_grad and result.requires_grad)


def _spelled(function: Any, *others: Any) -> tuple[Any, ...]:
    return function, function.__name__, getattr(Tensor, function.__name__), *others


_MATMUL = _spelled(torch.matmul, torch.linalg.matmul, operator.matmul, operator.imatmul, "__matmul__")
_BMM = _spelled(torch.bmm)
_MULTIPLY = _spelled(torch.mul, operator.mul, torch.multiply, "multiply", "__mul__")
_SOFTMAX = _spelled(torch.softmax, F.softmax)


def _reaches(start: Node, neighbours: Callable[[Node], Iterable[Node]], targets: tuple[Any, ...]) -> list[Node]:
    """The calls of `targets` that only scaling, masking, casts, views and dropout lie between."""
    found, frontier, elements = [], {start}, value_of(start).numel()
    for _ in range(8):
        frontier = {other for node in frontier for other in neighbours(node) if is_plain(other)}
        found += [node for node in frontier if node.target in targets]
        frontier = {n for n in frontier if n.target not in _MATMUL + _BMM and str(value_of(n).numel()) == str(elements)}
    return found


def _is_attention(product: Node) -> bool:
    """Whether it is one of the two products round a softmax, which Inductor may fuse into one kernel."""

    def users(node: Node) -> Iterable[Node]:
        return node.users

    def inputs(node: Node) -> Iterable[Node]:
        return node.all_input_nodes

    if any(_reaches(softmax, users, _MATMUL + _BMM) for softmax in _reaches(product, users, _SOFTMAX)):
        return True
    weights = product.all_input_nodes[0]
    softmaxes = [weights] if weights.target in _SOFTMAX else _reaches(weights, inputs, _SOFTMAX)
    return any(_reaches(softmax, inputs, _MATMUL + _BMM) for softmax in softmaxes)


def _obstacle(node: Node, factors: Sequence[Any], addend: Node | None = None) -> str | None:
    """Why a product cannot be weighed, if it cannot."""
    if not all(map(is_plain, factors)) or not (addend is None or is_plain(addend)):
        return "a tensor is sparse, nested or a subclass"
    result = value_of(node)
    # Torch may save a copy of an operand where we save the operand.
    if result.requires_grad and any(value_of(t).is_inference() or value_of(t)._version for t in factors):
        return "an operand is written to"
    if any(None in _hints(value_of(t)) for t in factors):
        return "a size depends on the data"
    return None


def _judge_product(
    node: Node, x: Node, y: Node, addend: Node | None = None, transpose_y: bool = False
) -> tuple[bool, str]:
    if reason := _obstacle(node, (x, y), addend):
        return False, reason
    result = value_of(node)
    left, right = _stand_in(x, result), _stand_in(y, result)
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
    result, verdict = value_of(node), (False, _obstacle(node, factors))
    if verdict[1] is None:
        verdict = ops._decide_compiled_einsum(equation, [_stand_in(t, result) for t in factors], result.device)
    return Proposal(verdict[0], str(verdict[1]), ops.einsum.default, (equation, factors))


def _sum_of_product(node: Node, input: Any, dim: Any, keepdim: bool = False) -> Proposal | None:
    """`(x * y).sum(dim)`, where the factors broadcast against each other and nothing else reads their product."""
    if not is_plain(input) or input.target not in _MULTIPLY or len(input.users) > 1 or len(input.args) != 2:
        return None
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not dims or not all(isinstance(d, int) for d in dims) or not all(map(is_plain, input.args)):
        return None
    result, reason, taken = value_of(node), _obstacle(node, input.args), False
    # The product is now made where the sum stands, so a write in between would reach it.
    if reason is None and any(value_of(t)._version for t in (input, *input.args)):
        reason = "an operand is written to"
    if reason is None:
        x, y = (_stand_in(t, result)[(None,) * (value_of(input).dim() - value_of(t).dim())] for t in input.args)
        if x.shape == y.shape:
            return None
        taken, reason = ops._decide_compiled_sum(x, y, dims, result.device)
    return Proposal(taken, reason, ops._multiply_sum.default, (*input.args, dims, keepdim, result.dtype))


def _linear(node: Node, input: Node, weight: Node, bias: Node | None = None) -> Proposal:
    verdict = _judge_product(node, input, weight, bias, transpose_y=True)
    if verdict[0] and bias is not None and (value_of(bias).dim(), value_of(weight).dim()) != (1, 2):
        verdict = False, "the bias is not a row"
    return Proposal(*verdict, ops.linear.default, (input, weight, bias))


def _solve(
    node: Node, input: Node, B: Node, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Proposal:
    taken = is_plain(input) and is_plain(B) and value_of(input).dtype == value_of(B).dtype
    taken = taken and value_of(B).itemsize > 2 and ops._can_run_on(value_of(B).device)
    reason = "solves are always taken" if taken else "the tensors are not supported"
    return Proposal(
        taken, reason, ops.triangular_solve.default, (input, B, upper, False, unitriangular), {"left": left}
    )


REWRITES = (
    Rewrite("matmul", _MATMUL, _matmul),
    Rewrite("mm", _spelled(torch.mm), _mm),
    Rewrite("bmm", _BMM, _mm),
    Rewrite("addmm", _spelled(torch.addmm), _addmm),
    Rewrite("baddbmm", _spelled(torch.baddbmm), _baddbmm),
    Rewrite("einsum", (torch.einsum,), _einsum),
    Rewrite("einsum", _spelled(torch.sum), _sum_of_product),
    Rewrite("linear", (F.linear,), _linear),
    Rewrite("solve_triangular", (torch.linalg.solve_triangular,), _solve),
)
