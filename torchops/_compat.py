"""Every private name of torch's that the Python side uses. tests/test_compat.py fails where one changes its meaning."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

__all__ = ["keystr", "tree_flatten_with_path", "tree_leaves", "tree_map_only"]

# The tensors that tracers put in the place of plain ones.
TRACED_TYPES = (FakeTensor, FunctionalTensor)
# How the profiler names a compiled region and an allocation, and marks an autograd node's event.
COMPILED_REGION, MEMORY_EVENT, BACKWARD_SCOPE = "Torch-Compiled Region", "[memory]", 1

no_dispatch_modes = _disable_current_modes
no_function_modes = torch._C.DisableTorchFunction


def schema_of(op: Any) -> Any:
    return op._schema


def is_overload(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def aten_packet_name(target: object) -> str | None:
    """Of `torch.ops.aten.<name>`, where no overload has been chosen."""
    if not isinstance(target, torch._ops.OpOverloadPacket) or not target._qualified_op_name.startswith("aten::"):
        return None
    return str(target.__name__)


def writes_an_argument(op: Any) -> bool:
    """It also knows those that do so without declaring it, such as batch_norm."""
    return bool(torch._C._SchemaInfo(op._schema).is_mutable())


def storage_of(tensor: Tensor) -> int:
    """The same for tensors that share memory, fake and meta ones included."""
    return int(tensor.untyped_storage()._cdata)


def negated_view(tensor: Tensor) -> Tensor:
    return tensor._neg_view()


def held_tensors(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def global_ranks(group_name: Any) -> list[int]:
    return dist.get_process_group_ranks(dist.distributed_c10d._resolve_process_group(group_name))


def keep_in_compiled_graphs(library: torch.library.Library, name: str) -> None:
    library._register_effectful_op(name, torch._library.effects.EffectType.ORDERED)


def hint(size: int | torch.SymInt) -> int | None:
    """The size that is expected, or None if it depends on the data. Reading it adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def example_of(node: Node) -> Any:
    """What a node of Dynamo's graph gave on fake tensors, as later in-place calls have left it."""
    return node.meta.get("example_value")


def is_fake(value: object) -> bool:
    """False for one that a subclass or a torch.func transform wraps."""
    return type(value) is FakeTensor


def checkpointed_region(node: Node) -> GraphModule | None:
    if node.target is not torch.ops.higher_order.tag_activation_checkpoint:
        return None
    return node.graph.owning_module.get_submodule(node.args[0].target)  # type: ignore[union-attr]


def has_selective_policy(region: GraphModule) -> bool:
    return "_checkpoint_context_fn" in region.meta


def tag_caches(tag: str) -> None:
    """Adds to the key of every compiler cache. From torch 2.16 that lasts only for this thread."""
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += f" {tag}"


# Takes Dynamo's graph, and a function that has Inductor compile it under a cache key.
BeforeInductor = Callable[[GraphModule, Callable[[str | None], Any]], Any]


@functools.cache
def wrap_inductor(before: BeforeInductor) -> None:
    """Wraps torch.compile's Inductor back end.

    A pass in Inductor's config would be displaced by the user's own, is seen by one thread only on torch 2.16, and
    runs after the cache is searched on 2.11.
    """
    inductor = torch._TorchCompileInductorWrapper.__call__

    def call(backend: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        def compile_under(key: str | None) -> Any:
            from torch._inductor import config

            # This option's values go into every cache's key, that of a backward which is compiled later included.
            option, keyed = "unsafe_marked_cacheable_functions", copy.copy(backend)
            versions = {**backend.config.get(option, getattr(config, option)), "torchops": key}
            keyed.config = {**backend.config, option: versions}
            return inductor(backend if key is None else keyed, module, *args, **kwargs)

        return before(module, compile_under)

    torch._TorchCompileInductorWrapper.__call__ = call  # type: ignore[method-assign, assignment]


@contextmanager
def no_donated_buffers() -> Iterator[None]:
    """A backward that is compiled meanwhile leaves its saved tensors intact, and so can be run twice.

    Torch's own option for that would have to stay off whenever the backward runs.
    """
    with mock.patch("torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs", return_value=[]):
        yield
