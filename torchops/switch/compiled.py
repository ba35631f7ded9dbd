"""The compiled level of the switch: rewrites Dynamo's graph on its way to Inductor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

from torch.fx import GraphModule, Node

from torchops._compat import (
    checkpointed_region,
    has_selective_policy,
    no_dispatch_modes,
    no_donated_buffers,
    tag_caches,
)
from torchops._library import BUILD, ops
from torchops.ops.declaration import OPERATORS
from torchops.switch.attention import is_attention
from torchops.switch.chains import CHAINS
from torchops.switch.log import log_compiled
from torchops.switch.nodes import Effects, is_plain, value_of
from torchops.switch.swaps import Swap, Unsuitable, swap_call


def _describe(node: Node) -> str:
    shapes = (
        f"[{', '.join(map(str, value_of(operand).shape))}]" for operand in node.all_input_nodes if is_plain(operand)
    )
    return " ".join([str(value_of(node).dtype).removeprefix("torch."), *shapes])


def _judge(node: Node, effects: Effects, selected: Collection[str]) -> Swap | None:
    operator = next((operator for operator in OPERATORS.values() if node.target in operator.spellings), None)
    chain = next((chain for chain in CHAINS if node.target in chain.ends and _binds(chain.judge, node)), None)
    name = operator.only[0] if operator else chain.name if chain else ""
    if name not in selected or not is_plain(node):
        return None
    try:
        if operator is not None:
            swap = swap_call(node, effects, operator)
        else:
            swap = chain.judge(node, effects, *node.args, **node.kwargs) if chain else None
    except Unsuitable as error:
        swap = Swap(False, str(error))
    if swap is not None:
        swap = Swap(False, "Inductor fuses attention") if swap.taken and is_attention(node) else swap
        log_compiled(name, _describe(node), swap.taken, swap.reason)
    return swap


def _binds(judge: Callable[..., Any], node: Node) -> bool:
    """False if the call has `out=`, or another option that the chain lacks."""
    try:
        inspect.signature(judge).bind(node, None, *node.args, **node.kwargs)
    except TypeError:
        return False
    return True


def rewrite_graph(module: GraphModule, selected: Collection[str], checkpointed: bool = False) -> list[Swap]:
    """Returns the swaps that it made, those in checkpointed regions included."""
    calls = [node for node in module.graph.nodes if node.op in ("call_function", "call_method")]
    effects = Effects(module.graph, checkpointed)
    swaps = {node: swap for node in calls if (swap := _judge(node, effects, selected)) and swap.taken}
    for node, swap in swaps.items():
        swap.apply(node)
    if swaps:
        module.recompile()
    # A selective policy names torch's operators, so its region keeps them.
    regions = [region for node in calls if (region := checkpointed_region(node)) and not has_selective_policy(region)]
    return [*swaps.values(), *(swap for region in regions for swap in rewrite_graph(region, selected, True))]


def compile_rewritten(module: GraphModule, selected: Collection[str], compile_under: Callable[[str], Any]) -> Any:
    with no_dispatch_modes():
        swaps = rewrite_graph(module, selected)
    tag_caches(f"torchops {BUILD['id']}")
    # This chain saves copies where Inductor may save only the graph's inputs, which it could not have overwritten.
    saves_more = any(swap.op is ops._multiply_sum.default for swap in swaps)
    with no_donated_buffers() if saves_more else nullcontext():
        return compile_under(f"{BUILD['id']} {selected}")
