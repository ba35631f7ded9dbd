"""What can be proved about the nodes of Dynamo's graph.

Grad mode, autocast and writes are implicit there, and a fake tensor's version counter misses some writes. So a node
counts as pure only if it is known to be, and any other may change a mode or write to whatever it is given.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchops._compat import (
    aten_packet_name,
    checkpointed_region,
    example_of,
    is_fake,
    is_overload,
    schema_of,
    storage_of,
    tree_leaves,
    writes_an_argument,
)

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs matmul and_ or_ xor invert not_ getitem"
_OPERATORS += " eq ne lt le gt ge"
_PURE_FUNCTIONS = {getattr, torch.sym_sum, torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_int}
_PURE_FUNCTIONS |= {math.ceil, math.floor, math.sqrt, *(getattr(operator, name) for name in _OPERATORS.split())}
# Of torch's methods and functions, those that have no ATen operator of the same name.
_PURE_NAMES = {"float", "double", "half", "bfloat16", "long", "int", "bool", "type", "cpu", "cuda"}
_PURE_NAMES |= {"cross_entropy", "normalize", "interpolate"}
_PURE_NAMES |= {f"__{name.rstrip('_')}__" for name in _OPERATORS.split()}
_TORCH_MODULES = {"torch", "torch.functional", "torch.nn.functional"}
_TORCH_MODULES |= {getattr(torch.nn.functional.linear, "__module__", ""), torch.linalg.solve.__module__}


def value_of(node: Node) -> Any:
    """A node's result, or the first of several."""
    value = example_of(node)
    return value[0] if isinstance(value, tuple) and value else value


def is_plain(node: object) -> bool:
    """Whether it is a strided tensor that no subclass or torch.func transform wraps."""
    value = value_of(node) if isinstance(node, Node) else None
    return is_fake(value) and value.layout == torch.strided and not value.is_nested  # type: ignore[union-attr]


def _only_computes(op: Any) -> bool:
    return not writes_an_argument(op) and len(schema_of(op).returns) > 0


@functools.cache
def _is_pure_name(name: str) -> bool:
    """By the schemas of ATen's operator of that name. Its `out=` forms are told apart by the call."""
    if name in _PURE_NAMES or name.startswith("_") or not hasattr(torch.ops.aten, name):
        return name in _PURE_NAMES
    packet = getattr(torch.ops.aten, name)
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return all(_only_computes(op) for op in overloads if not any(a.is_out for a in schema_of(op).arguments))


def is_pure(node: Node) -> bool:
    """Whether it is known to write to no tensor and to leave the modes alone."""
    target: Any = node.target
    if node.op in ("placeholder", "get_attr", "output"):
        return True
    if node.op == "call_module" or node.kwargs.get("out") is not None:
        return False
    if (region := checkpointed_region(node)) is not None:
        return all(map(is_pure, region.graph.nodes))
    if is_overload(target):
        return target.namespace in ("aten", "torchops") and _only_computes(target)
    if node.op == "call_method":
        return _is_pure_name(target)
    # Torch 2.16 spells properties such as `mT` so. A keyword could name an `out` tensor.
    if (name := aten_packet_name(target)) is not None:
        return _is_pure_name(name) and not node.kwargs
    if target in _PURE_FUNCTIONS or getattr(target, "__module__", None) not in _TORCH_MODULES:
        return target in _PURE_FUNCTIONS
    options = inspect.signature(target).bind(*node.args, **node.kwargs).arguments if inspect.isfunction(target) else {}
    return _is_pure_name(target.__name__) and not options.get("inplace") and options.get("max_norm") is None


def storages_of(nodes: Iterable[Node]) -> set[int]:
    values = tree_leaves([example_of(node) for node in nodes])
    return {storage_of(t) for t in values if isinstance(t, Tensor) and is_fake(t) and t.layout == torch.strided}


class Effects:
    """Where in a graph a mode may change or a tensor be written to."""

    def __init__(self, graph: Graph, checkpointed: bool) -> None:
        self.checkpointed = checkpointed
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._unknown = [place for node, place in self._places.items() if not is_pure(node)]
        self._last_write: dict[int, int] = {}
        nodes = list(self._places)
        for place in self._unknown:
            self._last_write |= dict.fromkeys(storages_of(nodes[place].all_input_nodes), place)
        self._outside = storages_of(node for node in nodes if node.op in ("placeholder", "get_attr"))
        self._outside |= storages_of(graph.output_node().all_input_nodes)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: self._places.get(node, len(self._places)))

    def is_pure_between(self, first: Node, last: Node, but_for: Collection[Node] = ()) -> bool:
        unknown = set(self._unknown) - {self._places[node] for node in but_for}
        return not any(self._places[first] < place < self._places[last] for place in unknown)

    def may_be_written(self, tensor: Node, after: Node) -> bool:
        """Through any alias, within the graph."""
        return any(self._last_write.get(storage, -1) > self._places[after] for storage in storages_of([tensor]))

    def is_shared(self, tensor: Node) -> bool:
        """Whether code outside the graph can reach what would be saved. A checkpointed region saves only its inputs."""
        return not self.checkpointed and bool(storages_of([tensor]) & self._outside)
