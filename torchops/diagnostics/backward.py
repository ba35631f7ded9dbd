"""Which backward passes a user's function runs itself, and which one is left for `compare` or `explain` to add."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from torchops._compat import tree_leaves


def is_step(function: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """A step takes no inputs, and is run as it is. Anything else is a model, which is given a backward pass."""
    return not args and not kwargs and module_of(function) is None


def module_of(function: object) -> nn.Module | None:
    """The module that the function is, or is a method of."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


class _Intermediate(Function):
    @staticmethod
    def forward(_: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return grad


def as_intermediate(leaf: Tensor) -> Tensor:
    """The same memory and gradient, in a tensor that is no leaf and so may be written to."""
    return _Intermediate.apply(leaf)


def graph_of(roots: Iterable[Tensor | GradientEdge]) -> list[Node]:
    """Every autograd node that a backward pass from these could reach, in an order that does not vary."""
    nodes = [get_gradient_edge(root).node if isinstance(root, Tensor) else root.node for root in roots]
    found = dict.fromkeys(nodes)
    while nodes:
        for node, _ in nodes.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                nodes.append(node)
    return list(found)


def leaves_of(roots: Iterable[Tensor | GradientEdge]) -> list[Tensor]:
    """The tensors in whose `.grad` a backward pass from these would accumulate."""
    return [node.variable for node in graph_of(roots) if hasattr(node, "variable")]


def differentiable(roots: Iterable[Tensor | GradientEdge]) -> list[Tensor | GradientEdge]:
    """Torch has its own error for the others."""
    return [root for root in roots if not isinstance(root, Tensor) or root.requires_grad]


@contextmanager
def gradients_set_aside(leaves: list[Tensor]) -> Iterator[None]:
    """The leaves enter the block with no gradients, and have their old ones again after it."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


class Passes:
    """Remembers the parts of the graph that backward passes have freed."""

    def __init__(self) -> None:
        self._freed: set[Node] = set()

    def note(self, roots: Iterable[Tensor | GradientEdge], retain_graph: bool) -> None:
        if not retain_graph:
            self._freed.update(node for node in graph_of(differentiable(roots)) if not hasattr(node, "variable"))

    def remaining(self, results: Any) -> list[int]:
        """The places in `tree_leaves(results)` to differentiate: the "loss" alone, if there is one."""
        loss = results.get("loss") if isinstance(results, Mapping) else None
        return [
            place
            for place, t in enumerate(tree_leaves(results))
            if isinstance(t, Tensor)
            and t.requires_grad
            and (t is loss or not isinstance(loss, Tensor))
            and (not self._freed or self._freed.isdisjoint(graph_of([t])))
        ]
