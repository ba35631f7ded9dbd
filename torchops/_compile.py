"""The compiled level of the switch: rewrites Dynamo's graph on its way to Inductor.

It wraps torch.compile's Inductor back end. A pass in Inductor's config would be displaced by the user's own, is seen by
one thread only on torch 2.16, and runs after the cache is searched on 2.11.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from torchops._library import BUILD
from torchops._log import log_compiled
from torchops._override import selected
from torchops._rewrites import REWRITES
from torchops._rewrites.nodes import Rewrite, is_plain, value_of

_BY_SPELLING: dict[Any, Rewrite] = {spelling: rewrite for rewrite in REWRITES for spelling in rewrite.spellings}


def _open_graphs(module: GraphModule) -> Iterator[GraphModule]:
    """The graph and its checkpointed regions. A selective policy names torch's operators, so its region keeps them."""
    yield module
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        region = module.get_submodule(node.args[0].target)
        if isinstance(region, GraphModule) and "_checkpoint_context_fn" not in region.meta:
            yield from _open_graphs(region)


def _describe(node: Node) -> str:
    shapes = (
        f"[{', '.join(map(str, value_of(operand).shape))}]" for operand in node.all_input_nodes if is_plain(operand)
    )
    return " ".join([str(value_of(node).dtype).removeprefix("torch."), *shapes])


def rewrite_graph(module: GraphModule, operators: Collection[str]) -> None:
    for graph in _open_graphs(module):
        swaps = []
        for node in graph.graph.nodes:
            rewrite = _BY_SPELLING.get(node.target) if node.op in ("call_function", "call_method") else None
            if rewrite is None or rewrite.name not in operators or not is_plain(node):
                continue
            try:
                inspect.signature(rewrite.propose).bind(node, *node.args, **node.kwargs)
            except TypeError:
                continue  # it has `out=` or another option that our operator lacks
            proposal = rewrite.propose(node, *node.args, **node.kwargs)
            if proposal is None:
                continue
            log_compiled(rewrite.name, _describe(node), proposal.taken, proposal.reason)
            if proposal.taken:
                swaps.append((node, proposal))
        for node, proposal in swaps:
            node.op, node.target, node.args, node.kwargs = "call_function", proposal.op, proposal.args, proposal.kwargs
        if swaps:
            graph.recompile()


_inductor = torch._TorchCompileInductorWrapper.__call__


def _compile(backend: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    from torch._inductor import config

    operators = selected()
    if operators:
        with _disable_current_modes():
            rewrite_graph(module, operators)
    # This option's values go into the key of every cache, that of a backward which is compiled later included.
    option = "unsafe_marked_cacheable_functions"
    versions = {**backend.config.get(option, getattr(config, option)), "torchops": f"{BUILD['id']} {operators}"}
    backend = copy.copy(backend)
    backend.config = {**backend.config, option: versions}
    return _inductor(backend, module, *args, **kwargs)


torch._TorchCompileInductorWrapper.__call__ = _compile  # type: ignore[method-assign, assignment]
# A back end of the user's own may hand Inductor calls by name, whose traced backward belongs to this build.
torch.compiler.config.cache_key_tag += f" torchops {BUILD['id']}"
