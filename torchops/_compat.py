"""Every private name of torch's that the Python side uses. tests/test_compat.py fails where one changes its meaning."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import keystr, register_pytree_node, tree_flatten_with_path, tree_leaves, tree_map_only

__all__ = ["keystr", "register_pytree_node", "tree_flatten_with_path", "tree_leaves", "tree_map_only"]

# The tensors that tracers put in the place of plain ones.
TRACED_TYPES = (FakeTensor, FunctionalTensor)
# How the profiler names a compiled region and an allocation, and marks an autograd node's event.
COMPILED_REGION, MEMORY_EVENT, BACKWARD_SCOPE = "Torch-Compiled Region", "[memory]", 1
COMPILER_MODULE = "torch._dynamo"
# The operators behind the samples of Gamma, Dirichlet, Binomial and their relatives, and behind their gradients.
SAMPLERS = ("_standard_gamma", "_standard_gamma_grad", "_sample_dirichlet", "_dirichlet_grad", "binomial")

no_dispatch_modes = _disable_current_modes
no_function_modes = torch._C.DisableTorchFunction
no_transforms = temporarily_clear_interpreter_stack
scoped_library = torch.library._scoped_library
unwrapped = torch._C._functorch.get_unwrapped


def transform_level() -> int:
    """How many torch.func transforms are at work on the call that is being dispatched."""
    return torch._C._functorch.maybe_current_level() or 0


def is_wrapped(tensor: Tensor) -> bool:
    """Whether it belongs to a torch.func transform."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def wrapped_like(tensor: Tensor, inner: Tensor) -> Tensor:
    """Wraps `inner` for the same torch.func transform as `tensor`, in the place of what that wraps."""
    functorch = torch._C._functorch
    level = functorch.maybe_get_level(tensor)
    if functorch.is_batchedtensor(tensor):
        return functorch._add_batch_dim(inner, functorch.maybe_get_bdim(tensor), level)
    return functorch._wrap_for_grad(inner, level)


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


def version_of(tensor: Tensor) -> int:
    return int(tensor._version)


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One differentiable operator, with no products within it, which also takes meta tensors."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]


def negated_view(tensor: Tensor) -> Tensor:
    return tensor._neg_view()


def _hide_from_dynamo(function: Callable[..., Any], callees: bool) -> None:
    """Within a compiled function, Dynamo would otherwise try to compile it. This does not import the compiler."""
    frames = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


@contextmanager
def around_backward(enclose: Callable[[Any, bool], AbstractContextManager[Any]]) -> Iterator[None]:
    """Runs each backward pass, of any thread, within `enclose(roots, retain_graph)`."""
    run = torch.autograd._engine_run_backward

    def unseen(function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def enclosed(roots: Any, grads: Any, retain_graph: bool, *args: Any, **kwargs: Any) -> Any:
        block = unseen(enclose, roots, retain_graph)
        unseen(block.__enter__)
        try:
            return run(roots, grads, retain_graph, *args, **kwargs)
        finally:
            unseen(block.__exit__, None, None, None)

    _hide_from_dynamo(unseen, callees=True)
    _hide_from_dynamo(enclosed, callees=False)
    with mock.patch.object(torch.autograd, "_engine_run_backward", enclosed):
        yield


def is_tracing() -> bool:
    """Whether this thread is compiling or exporting."""
    return torch._guards.TracingContext.try_get() is not None


def is_composite(op: Any) -> bool:
    """Whether it only calls other operators."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def has_meta_kernel(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta))


class _WithMetaAs:
    """It equals the function that it wraps, since Dynamo may be imported meanwhile, and keeps tables of functions."""

    def __init__(self, function: Callable[..., Any], device_type: str) -> None:
        self._function, self._device_type = function, device_type
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(str, lambda name: self._device_type if name == "meta" else name, (args, kwargs))
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)


@contextmanager
def meta_autocast_as(device_type: str) -> Iterator[None]:
    """Autocast refuses the meta device. Meanwhile, what is asked or set for it is asked or set for this one."""
    names = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")
    with ExitStack() as patches:
        for owner, name in [*((torch, name) for name in names), (torch._C, "_is_autocast_available")]:
            patches.enter_context(mock.patch.object(owner, name, _WithMetaAs(getattr(owner, name), device_type)))
        yield


def watch_calls(library: torch.library.Library, op: Any, notice: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """Calls `notice(op, args)` before the operator's kernel, on any device and also in inference mode."""
    key = torch._C.DispatchKey.BackendSelect

    def before(keys: Any, *args: Any, **kwargs: Any) -> Any:
        notice(op, args)
        return op.redispatch(keys.remove(key), *args, **kwargs)

    _hide_from_dynamo(before, callees=True)
    library.impl(op, before, key.name, with_keyset=True)


def held_tensors(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def has_backward_hooks(module: nn.Module) -> bool:
    return len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


def count_forward_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks)


def last_forward_pre_hook(module: nn.Module) -> Any:
    return list(module._forward_pre_hooks.values())[-1]


def place_forward_pre_hook_last(module: nn.Module, hook: Any) -> None:
    """Registers it, unless it is there already."""
    hooks = module._forward_pre_hooks
    key = next((key for key, other in hooks.items() if other is hook), None)
    hooks.move_to_end(module.register_forward_pre_hook(hook).id if key is None else key)  # type: ignore[attr-defined]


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


def set_example(node: Node, value: Any) -> None:
    node.meta["example_value"] = value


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
