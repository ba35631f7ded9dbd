"""The table of public operators, which the switch, the diagnostics, the benchmarks and the shared tests read."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torchops._compat import TRACED_TYPES, transform_level, unwrapped
from torchops._library import fragment

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    stock: Callable[..., Any]  # torch's twin, with the same signature
    family: str
    only: tuple[str, ...]  # the names under which the switch selects it
    spellings: tuple[Any, ...]  # the targets in a compiled graph that it may replace
    switch_options: Mapping[str, Any]  # which make its registered operator behave exactly as torch's


OPERATORS: dict[str, Operator] = {}


def spelled(*names: str) -> tuple[Any, ...]:
    """What Dynamo's graph may call for names such as "torch.mm" and "torch.Tensor.mm". This torch may lack some."""
    targets = []
    for name in names:
        owner, _, attribute = name.rpartition(".")
        if (target := getattr(pkgutil.resolve_name(owner), attribute, None)) is not None:
            targets += [target, attribute] if owner == "torch.Tensor" else [target]
    return tuple(targets)


def _is_foreign(value: object) -> bool:
    """Whether our kernels cannot take it: a tensor that is not plain memory, or one that is traced for ONNX."""
    if not isinstance(value, Tensor):
        return isinstance(value, Proxy)
    if value.layout is not torch.strided or value.is_nested:
        return True
    kind = type(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        return False
    if kind in TRACED_TYPES:
        return bool(torch.onnx.is_in_onnx_export())
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


# The registered operators ask this about a tensor that Python dispatches.
fragment.impl("_is_foreign", _is_foreign, "CompositeExplicitAutograd")
# And these under torch.func.
fragment.impl("_transform_level", transform_level, "CompositeExplicitAutograd")
fragment.impl("_unwrap", unwrapped, "CompositeExplicitAutograd")


def declare(
    family: str,
    *spellings: str,
    stock: Callable[..., Any] | None = None,
    only: str | None = None,
    switch_options: Mapping[str, Any] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Enters a function in the table, and makes it call torch's twin on foreign arguments.

    The compiled switch swaps `spellings` for the one registered operator that the function calls. The twin is the
    first of them unless `stock` is given. `only` lists its names in the switch, if they are not its own name.
    `torch.fx` records the function as one call.
    """
    targets = spelled(*spellings)

    def twin(*args: Any, **kwargs: Any) -> Any:
        return (stock or targets[0])(*args, **kwargs)

    def decorate(ours: Callable[P, R]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            values = (*args, *kwargs.values())
            if not any(map(_is_foreign, values)) and not (torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()):
                return ours(*args, **kwargs)
            if proxies := [value for value in values if isinstance(value, Proxy)]:
                return handle_torch_function(call, proxies, *args, **kwargs)
            return twin(*args, **kwargs)

        # Dynamo keeps its compiled code, and counts recompilations, by code object.
        call.__code__ = call.__code__.replace(co_name=ours.__name__)
        names = tuple((only or ours.__name__).split())
        OPERATORS[ours.__name__] = Operator(call, twin, family, names, targets, switch_options or {})
        return functools.wraps(ours)(call)

    return decorate
