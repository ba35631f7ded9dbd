"""Runs a user's function on meta tensors, and leaves its real tensors and modules as they were."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchops._compat import held_tensors, negated_view, no_function_modes, tree_leaves, tree_map_only
from torchops.diagnostics.measure import is_differentiable
from torchops.ops.declaration import OPERATORS

# Autocast passes meta tensors by, so the casts that bear on products are made here.
_AUTOCAST = {
    "__matmul__",
    "mv",
    "conv1d",
    "conv2d",
    "conv3d",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
}


def _is_cast(name: str) -> bool:
    operator = OPERATORS.get(name.removesuffix(".default"))
    return name in _AUTOCAST or (operator is not None and operator.family in ("products", "fused"))


def meta_tensor(sizes: Any, strides: Any, offset: int, dtype: torch.dtype) -> Tensor:
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(offset + reach + 1, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


class StandIns(TorchFunctionMode):
    """Gives each real tensor one meta tensor of its layout, also those that a function reaches by itself."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        self._entered: dict[nn.Module, dict[str, Any]] = {}

    def of(self, tensor: Tensor, differentiate: bool = False) -> Tensor:
        if id(tensor) not in self._made:
            with no_function_modes():
                view = meta_tensor(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)
                view = view.conj() if tensor.is_conj() else view
                view = negated_view(view) if tensor.is_neg() else view
                view = view.detach().requires_grad_(
                    tensor.requires_grad or (differentiate and is_differentiable(tensor))
                )
            self._made[id(tensor)] = self._made[id(view)] = tensor, view
        return self._made[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = name.startswith(("__iadd", "__isub", "__imul", "__setitem")) or (name.endswith("_") and name[0] != "_")
        if writes or any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, lambda t: t if t.is_meta else self.of(t), (args, kwargs))
            if _is_cast(name) and torch.is_autocast_enabled(self._device_type):
                args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _cast(self, tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype(self._device_type)) if eligible else tensor

    def enter(self, root: nn.Module) -> None:
        """Gives a module, and those within it, attributes of their own until `modules_restored` ends."""
        for module in root.modules():
            if module in self._entered or isinstance(module, torch.jit.ScriptModule):
                continue
            state = vars(module)
            self._entered[module] = dict(state)
            state.update({name: copy.copy(value) for name, value in state.items() if isinstance(value, dict | list)})
            for held in held_tensors(module):
                held.update({name: self.of(t) for name, t in held.items() if t is not None})

    @contextmanager
    def modules_restored(self) -> Iterator[None]:
        """A module may keep what it computes, and checkpointing runs it again in the backward."""
        thread = threading.get_ident()

        def before_forward(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self.enter(module)

        try:
            with nn.modules.module.register_module_forward_pre_hook(before_forward):
                yield
        finally:
            for module, state in self._entered.items():
                vars(module).clear()
                vars(module).update(state)
