"""Stand-ins that let a model's own code say what its loss is, while its logits are never computed.

The head is given a `HeadInput`, and so returns `DeferredLogits`. These note each view, cast, scale and cap that the
model applies to them, and turn `cross_entropy` into `linear_cross_entropy`. They refuse anything else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops._compat import register_pytree_node, version_of
from torchops._library import ops
from torchops.logits import LogitMap, selects_rows


class Unfusable(NotImplementedError):
    """Says what the model does that the fused loss cannot."""

    # Dynamo cannot trace an exception's own __init__, and would raise an AssertionError that explains nothing.
    def __str__(self) -> str:
        return f"torchops.fuse_loss cannot reproduce this model's loss: {self.args[0]}"


class _UnfusableAttribute(Unfusable, AttributeError):
    """So that `hasattr` works."""


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", function))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _version(tensor: Tensor | None) -> int | None:
    """None where torch keeps no count of writes that can be read."""
    if not isinstance(tensor, Tensor) or torch.compiler.is_compiling() or tensor.is_inference():
        return None
    return version_of(tensor)


class _Memory:
    """Stands for the memory that logits would share with their views."""

    def __init__(self) -> None:
        self.writes = 0


class HeadInput:
    """Hidden states on their way to the head's call of `linear`, which has the parameters as they then are."""

    def __init__(self, hidden: Tensor, copies_head: bool) -> None:
        self.hidden = hidden
        self.copies_head = copies_head  # since its parameters may be freed before the loss is reached

    def to(self, *args: Any, **kwargs: Any) -> HeadInput:
        """accelerate moves a module's arguments to its device."""
        return HeadInput(self.hidden.to(*args, **kwargs), self.copies_head)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> DeferredLogits:
        if func is not F.linear or kwargs:
            raise Unfusable(f"its head calls {_name_of(func)}, and not only linear")
        self, weight, bias = args
        hidden, device = self.hidden, self.hidden.device.type
        is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if is_cast else None

        def kept(t: Tensor) -> Tensor:
            return t.to(dtype or t.dtype, copy=self.copies_head)

        hidden = hidden.to(dtype or hidden.dtype)
        return DeferredLogits(hidden, kept(weight), None if bias is None else kept(bias), hidden.dtype)

    def __getattr__(self, name: str) -> NoReturn:
        raise _UnfusableAttribute(f"its head uses `{name}` of its input")


class DeferredLogits:
    """`map(linear(hidden, weight, bias))`, in `dtype`."""

    __array_priority__ = Tensor.__array_priority__  # so that a NumPy number on the left leaves the product to it

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        map: LogitMap | None = None,
        memory: _Memory | None = None,
    ) -> None:
        self.hidden, self.weight, self.bias, self.dtype = hidden, weight, bias, dtype
        self.map = LogitMap() if map is None else map
        self.memory = _Memory() if memory is None else memory
        self._note_state()

    def _note_state(self) -> None:
        self.records, self.writes = torch.is_grad_enabled(), self.memory.writes
        self.versions = [_version(t) for t in (self.hidden, self.weight, self.bias)]

    def _check_state(self) -> None:
        """The product is put off, so it needs the grad mode and the operands that the head had."""
        if torch.is_grad_enabled() != self.records:
            raise Unfusable(
                "grad mode changes between its head and its loss, as it does in torch.no_grad(), in an "
                "autograd.Function and in a reentrant checkpoint"
            )
        if self.writes != self.memory.writes:
            raise Unfusable(
                "it changes its logits in place, and then uses another view of them. Write z = z / 2, not z /= 2"
            )
        for tensor, before in zip((self.hidden, self.weight, self.bias), self.versions, strict=True):
            if before is not None and _version(tensor) not in (before, None):
                raise Unfusable("it writes to its head's input or parameters before it computes its loss")

    def _view(self, **changes: Any) -> DeferredLogits:
        return self._with(memory=self.memory, **changes)

    def _become(self, result: DeferredLogits) -> DeferredLogits:
        """For an operator that works in place, whose effect every holder of these logits has to see."""
        self.bias, self.map = result.bias, result.map
        self.memory.writes += 1
        self._note_state()
        return self

    def _with(self, **changes: Any) -> DeferredLogits:
        self._check_state()
        own = {"hidden": self.hidden, "weight": self.weight, "bias": self.bias, "dtype": self.dtype, "map": self.map}
        return DeferredLogits(**{**own, **changes})

    def computed(self) -> Tensor:
        self._check_state()
        with torch.autocast(self.device.type, enabled=False):
            logits = F.linear(self.hidden, self.weight, self.bias).to(self.dtype)
        logits = logits if self.map.inner == 1 else logits * self.map.inner
        return logits if self.map.outer is None else logits.tanh() * self.map.outer

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.dim()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> DeferredLogits:
        """Whether torch would copy is not known here, so it counts as a view."""
        return self._view()

    def to(self, *args: Any, **kwargs: Any) -> DeferredLogits:
        empty = self.hidden.new_empty(0, dtype=self.dtype)
        like = empty.to(*args, **kwargs)
        if like is empty:
            return self
        if like.dtype not in (self.dtype, torch.float32):
            raise Unfusable(f"it casts its logits from {self.dtype} to {like.dtype}")
        bias = None if self.bias is None else self.bias.to(like.device)
        moved = {"hidden": self.hidden.to(like.device), "weight": self.weight.to(like.device), "bias": bias}
        return self._with(dtype=like.dtype, **moved)

    def float(self) -> DeferredLogits:
        return self.to(torch.float32)

    def reshape(self, *sizes: Any, **named: Any) -> DeferredLogits:
        sizes = (*sizes, *named.values())
        sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        if sizes and sizes[-1] in (-1, self.shape[-1]):
            hidden = self.hidden.reshape(*sizes[:-1], -1 if sizes[-1] == -1 else self.hidden.shape[-1])
            if hidden.shape[-1] == self.hidden.shape[-1]:
                return self._view(hidden=hidden)
        raise Unfusable(f"it reshapes logits of {tuple(self.shape)} to {sizes}, which mixes tokens with classes")

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> DeferredLogits:
        if end_dim in (-1, self.ndim - 1):
            raise Unfusable("it flattens its logits, which mixes tokens with classes")
        return self._view(hidden=self.hidden.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> DeferredLogits:
        if selects_rows(index, self.ndim):
            return self._view(hidden=self.hidden[index])
        # Some models pad their vocabulary, and cut the padding off.
        if isinstance(index, tuple) and isinstance(classes := index[-1], slice):
            rows = (*index[:-1], slice(None))
            if selects_rows(rows, self.ndim):
                bias = None if self.bias is None else self.bias[classes]
                return self._view(hidden=self.hidden[rows], weight=self.weight[classes], bias=bias)
        raise Unfusable("it indexes the classes of its logits, or indexes its logits by a list")

    def mul(self, other: Any) -> DeferredLogits:
        if not _is_number(other):
            raise Unfusable("it multiplies its logits by something other than a Python number")
        return self._with(map=self.map.times(other))

    def div(self, other: Any, *, rounding_mode: str | None = None) -> DeferredLogits:
        if not _is_number(other) or rounding_mode is not None:
            raise Unfusable("it divides its logits by something other than a Python number, or rounds them")
        return self.mul(1 / other)

    def add(self, other: Any, *, alpha: Any = 1) -> DeferredLogits:
        is_vector = isinstance(other, Tensor) and 0 < other.dim() <= self.ndim and other.numel() == other.shape[-1]
        if not is_vector or alpha != 1 or self.map.inner != 1 or self.map.outer is not None:
            raise Unfusable("it adds something other than a bias to its logits, as an adapter on the head does")
        bias = (other.flatten() if self.bias is None else self.bias + other.flatten()).to(self.weight.dtype)
        return self._with(bias=bias, dtype=torch.promote_types(self.dtype, other.dtype))

    def tanh(self) -> DeferredLogits:
        if self.map.outer is not None:
            raise Unfusable("it applies tanh to its logits twice")
        return self._with(map=self.map.tanh())

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = __radd__ = add

    def __imul__(self, other: Any) -> DeferredLogits:  # type: ignore[misc]
        return self._become(self.mul(other))

    def __itruediv__(self, other: Any) -> DeferredLogits:  # type: ignore[misc]
        return self._become(self.div(other))

    def __iadd__(self, other: Any) -> DeferredLogits:  # type: ignore[misc]
        return self._become(self.add(other))

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Tensor:
        if self.ndim != 2 or size_average is not None or reduce is not None:
            raise Unfusable("it calls cross_entropy with deprecated options, or on logits that are not a matrix")
        self._check_state()
        scale, cap = self.map.scale_and_cap()
        with torch.autocast(self.device.type, enabled=False):
            loss = ops.linear_cross_entropy.default(
                self.hidden,
                self.weight,
                target,
                linear_bias=self.bias,
                weight=weight,
                reduction=reduction,
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                logit_scale=scale,
                softcap=cap,
            )
        # Autocast has torch compute the loss in fp32.
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if name == "add" and len(args) == 2 and isinstance(args[1], DeferredLogits) and not kwargs:
            result = args[1].add(args[0])
            # Dynamo spells both `logits + bias` and `logits += bias` so, and the operand may or may not have changed.
            if torch.compiler.is_compiling():
                args[1].memory.writes += 1
            return result
        if name not in _FUNCTIONS or "out" in (kwargs or {}) or not args or not isinstance(args[0], DeferredLogits):
            raise Unfusable(f"it calls {name} on its logits")
        return getattr(args[0], name)(*args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> NoReturn:
        raise _UnfusableAttribute(f"it uses `{name}` of its logits")


# Those of torch's functions that DeferredLogits has as methods.
_FUNCTIONS = ("cross_entropy", "tanh", "mul", "div", "add", "reshape", "flatten")

# FSDP finds the tensors in a module's result, to learn when that module's backward begins.
register_pytree_node(
    DeferredLogits,
    lambda logits: ([logits.hidden, logits.weight, logits.bias], (logits.dtype, logits.map)),
    lambda tensors, rest: DeferredLogits(*tensors, *rest),
)


class LogitsNotComputed(AttributeError):
    """It is an AttributeError so that `hasattr` works."""


_HOW_TO_GET_THEM = (
    "torchops.fuse_loss did not compute these logits. To get them, call the model without labels or under "
    "torch.no_grad(), or use torchops.fuse_loss(model, keep_logits=True)"
)


def _explain(*args: Any, **kwargs: Any) -> NoReturn:
    raise LogitsNotComputed(_HOW_TO_GET_THEM)


class MissingLogits:
    """What a result holds in the place of logits that were not computed. Any use of it says how to get them."""

    def __repr__(self) -> str:
        return f"<{_HOW_TO_GET_THEM}>"

    __getattr__ = _explain

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _explain()


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*operands: Any) -> NoReturn:
        raise Unfusable(reason)

    return refuse


# Python looks operators up on the class. It would raise a TypeError that explains nothing, or answer `==` by identity.
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv floordiv mod pow rpow matmul rmatmul neg pos abs"
_OPERATORS += " eq ne lt le gt ge getitem setitem len"
for _operator in (f"__{name}__" for name in _OPERATORS.split()):
    setattr(MissingLogits, _operator, _explain)
    setattr(HeadInput, _operator, _refusing(f"its head applies {_operator} to its input"))
    if _operator not in vars(DeferredLogits):
        setattr(DeferredLogits, _operator, _refusing(f"it applies the operator {_operator} to its logits"))
