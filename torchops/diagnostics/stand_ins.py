"""Runs a user's function on meta tensors, and leaves its real tensors and modules as they were."""

from __future__ import annotations

import copy
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from torchops._compat import (
    held_tensors,
    is_wrapped,
    negated_view,
    no_function_modes,
    no_transforms,
    tree_leaves,
    tree_map_only,
    unwrapped,
    version_of,
    wrapped_like,
)
from torchops.diagnostics.backward import as_intermediate
from torchops.diagnostics.known_values import KnownValues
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
# They give Python a tensor's values, which a real tensor can still do.
_READS = {"__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "item", "tolist", "numpy"}
# They can need the values of a mask or of indices, mostly for the shape of their result.
_READS_INDICES = {
    "__getitem__",
    "argwhere",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "one_hot",
    "unique",
    "where",
}
# As in `add_`, `add_.Tensor`, `_foreach_add_`, `__ior__` and `x.grad = None`.
_WRITES = re.compile(
    r".*[^_]_(\.\w+)?|__(i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)|set|setitem)__"
)
# Their names do not say that they write to the running statistics.
_UPDATES_STATISTICS = re.compile("batch_norm|instance_norm|moving_avg")
# What torch.distributions finds when it validates arguments that are valid.
_VALID = {"_is_all_true": True, "all": True, "any": False}


def _writes(name: str, kwargs: Any) -> bool:
    """An embedding with a `max_norm` rescales its weights."""
    has_target = kwargs.get("out") is not None or kwargs.get("inplace") or kwargs.get("max_norm") is not None
    return bool(has_target or _WRITES.fullmatch(name) or _UPDATES_STATISTICS.search(name))


def _is_cast(name: str) -> bool:
    operator = OPERATORS.get(name.removesuffix(".default"))
    return name in _AUTOCAST or (operator is not None and operator.family in ("products", "fused"))


def _asks_for_an_absent_gpu(func: Any, args: Any, kwargs: Any) -> bool:
    places = [kwargs.get("device"), *(args[1:2] if func is Tensor.to else ())]
    names_one = any(isinstance(place, str | torch.device) and str(place).startswith("cuda") for place in places)
    return (names_one or func is Tensor.cuda) and not torch.cuda.is_available()


def needs_values(error: Exception) -> bool:
    """Whether torch raised it because a meta tensor has none."""
    return bool(re.search(r"(?i)meta (device type )?tensor|data-independent|passed to Tensor.__format__", str(error)))


def _as_meta(option: object) -> object:
    return option if isinstance(option, bool) else "meta"


def _caller() -> str:
    """The module whose call reached the mode."""
    frame: Any = inspect.currentframe()
    return str(frame.f_back.f_back.f_globals.get("__name__"))


def meta_tensor(sizes: Any, strides: Any, offset: int, dtype: torch.dtype) -> Tensor:
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(offset + reach + 1, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


class StandIns(TorchFunctionMode):
    """Gives each real tensor one meta tensor of its layout, also those that a function reaches by itself.

    A real tensor is replaced where it meets a meta tensor, requires grad or is written to. A step has no inputs that
    could be meta tensors, so there every floating tensor is replaced as soon as it is used.
    """

    def __init__(self, device_type: str, is_step: bool, unrecorded: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._is_step, self._unrecorded = is_step, unrecorded
        self._known = KnownValues()
        self._validation: tuple[Tensor | None, bool] = None, True
        self._device_type = device_type
        self._made: dict[int, tuple[Tensor, Tensor]] = {}
        self._entered: dict[nn.Module | torch.optim.Optimizer, dict[str, Any]] = {}
        self._replaced: list[tuple[Any, Any, str, Tensor]] = []

    def of(self, tensor: Tensor, differentiate: bool = False) -> Tensor:
        if id(tensor) not in self._made:
            with no_function_modes():
                is_plain = not is_wrapped(tensor)
                view = (
                    self._make(tensor, differentiate) if is_plain else wrapped_like(tensor, self.of(unwrapped(tensor)))
                )
            self._made[id(tensor)] = self._made[id(view)] = tensor, view
        return self._made[id(tensor)][1]

    @no_transforms()
    def _make(self, tensor: Tensor, differentiate: bool) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise ValueError("torchops.explain cannot follow sparse or nested tensors. Use torchops.compare")
        view = meta_tensor(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)
        view = view.conj() if tensor.is_conj() else view
        view = negated_view(view) if tensor.is_neg() else view
        view = view.detach().requires_grad_(tensor.requires_grad or (differentiate and is_differentiable(tensor)))
        if not tensor.is_meta:
            self._known.add(view, tensor.cpu)
        with torch.enable_grad():
            return view if tensor.is_leaf else as_intermediate(view)

    def _is_operand(self, t: Tensor) -> bool:
        """Checkpointing keeps its inputs in the graph of an empty tensor, which has to stay itself."""
        _, stand_in = self._made.get(id(t), (t, t))
        return t.numel() > 0 and (stand_in.requires_grad or (self._is_step and is_differentiable(t) and t.dim() > 0))

    def _is_outdated(self, t: Tensor) -> bool:
        """Whether its stand-in has taken a write."""
        _, stand_in = self._made.get(id(t), (t, t))
        return stand_in is not t and not stand_in.is_inference() and version_of(stand_in) > 0

    def _if_known(self, t: Tensor) -> Tensor:
        recipe = self._known.recipe(t)
        return recipe() if recipe else t

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if name not in _READS_INDICES or not needs_values(error):
                raise
        with self._unrecorded():
            args, kwargs = tree_map_only(Tensor, self._if_known, (args, kwargs))
            return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name == "__bool__" and args[0] is self._validation[0] and _caller().startswith("torch.distributions."):
            return self._validation[1]
        if name in _READS and args[0].is_meta and (recipe := self._known.recipe(args[0])):
            with self._unrecorded():
                return func(recipe(), *args[1:], **kwargs)
        is_used = any(self._is_outdated(t) or (name not in _READS and self._is_operand(t)) for t in tensors)
        is_moved = _asks_for_an_absent_gpu(func, args, kwargs)
        if not (_writes(name, kwargs) or is_used or is_moved or any(t.is_meta for t in tensors)):
            result = func(*args, **kwargs)
            self._known.follow(result, func, args, kwargs)
            return result
        args, kwargs = tree_map_only(Tensor, lambda t: t if t.is_meta else self.of(t), (args, kwargs))
        if _is_cast(name) and torch.is_autocast_enabled(self._device_type):
            args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs))
        # All stand-ins are on one device, wherever the program would move them.
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0]
        if func is Tensor.to:
            args, kwargs = tree_map_only((str, int, torch.device), _as_meta, (args, kwargs))
        elif is_moved:
            kwargs["device"] = "meta"
        result = self._call(func, name, args, kwargs)
        self._known.follow(result, func, args, kwargs)
        if name in _VALID:
            self._validation = result, _VALID[name]
        return result

    def _cast(self, tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype(self._device_type)) if eligible else tensor

    def enter(self, root: nn.Module) -> None:
        """Gives a module, and those within it, attributes of their own until `modules_restored` ends."""
        for module in root.modules():
            if module in self._entered:
                continue
            state, originals = vars(module), held_tensors(module)
            self._entered[module] = dict(state)
            state.update({name: copy.copy(value) for name, value in state.items() if isinstance(value, dict | list)})
            # A scripted module keeps its tensors outside its attributes, so there these two are the same.
            for original, held in zip(originals, held_tensors(module), strict=True):
                for name, tensor in held.items():
                    if tensor is not None:
                        self._replaced.append((original, held, name, tensor))
                        held[name] = self.of(tensor)

    @contextmanager
    def modules_restored(self) -> Iterator[None]:
        """A module may keep what it computes, and checkpointing runs it again in the backward.

        An optimizer would keep meta tensors as its state, so it is left with no parameters to update.
        """
        thread = threading.get_ident()

        def before_forward(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self.enter(module)

        def before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if threading.get_ident() == thread and optimizer not in self._entered:
                self._entered[optimizer] = dict(vars(optimizer))
                optimizer.param_groups = [{**group, "params": []} for group in optimizer.param_groups]

        try:
            with (
                nn.modules.module.register_module_forward_pre_hook(before_forward),
                register_optimizer_step_pre_hook(before_update),
            ):
                yield
        finally:
            for original, held, name, tensor in reversed(self._replaced):
                # If the module was entered within `functional_call`, that has since given it its own tensor back.
                now = dict(held.items()).get(name)
                is_own = now is not None and not now.is_meta and (tensor.is_meta or isinstance(now, nn.Parameter))
                original[name] = now if is_own else tensor
            for module, state in self._entered.items():
                vars(module).clear()
                vars(module).update(state)
