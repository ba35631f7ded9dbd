"""The switch that reroutes torch's own operators to torchops."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from typing import Any

from torch.fx import GraphModule

from torchops._compat import wrap_inductor
from torchops._library import ops
from torchops.ops.declaration import OPERATORS
from torchops.switch.compiled import compile_rewritten

Only = str | Iterable[str] | None


_lock = threading.RLock()
_scopes: list[_Scope] = []  # the newest decides
_switch = ops._select.default


class _Scope(ContextDecorator):
    """It may be open several times at once."""

    def __init__(self, names: tuple[str, ...] | None, by_enable: bool = False) -> None:
        self.operators, self.selection = _resolve(names)
        self.by_enable = by_enable

    def __enter__(self) -> None:
        with _lock:
            if self.operators:
                wrap_inductor(_before_inductor)
            _switch(self.selection)
            _scopes.append(self)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            del _scopes[-1 - _scopes[::-1].index(self)]
            _switch(_scopes[-1].selection if _scopes else -1)


@functools.cache
def _resolve(names: tuple[str, ...] | None) -> tuple[tuple[str, ...], int]:
    known: dict[str, list[str]] = {}
    for operator in OPERATORS.values():
        known.setdefault(operator.family, []).extend(operator.only)
    known |= {name: [name] for operator in OPERATORS.values() for name in operator.only}
    for name in names or ():
        if name not in known:
            raise ValueError(f"torchops.override: only= takes {', '.join(known)}; got {name!r}")
    operators = sorted({operator for name in (known if names is None else names) for operator in known[name]})
    return tuple(operators), ops._add_selection(operators)


def _before_inductor(module: GraphModule, compile_under: Callable[[str | None], Any]) -> Any:
    operators = selected()
    return compile_rewritten(module, operators, compile_under) if operators else compile_under(None)


def _listed(only: Only) -> tuple[str, ...] | None:
    return None if only is None else (only,) if isinstance(only, str) else tuple(only)


def selected() -> tuple[str, ...]:
    """The operators that are being rerouted."""
    with _lock:
        return _scopes[-1].operators if _scopes else ()


def override(only: Only = None) -> _Scope:
    """Reroutes torch's own calls to torchops while a block runs, wherever torchops has something to gain.

    This is *the switch*. It acts on every thread of the process, and on what `torch.compile` compiles meanwhile. Blocks
    nest, and the newest open one decides. docs/drop-in.md says which calls it takes and what it promises.

    Args:
        only: The operators to reroute, as one name or several. A name is an operator's, or one of the families
            "products", "reductions", "solves", "decompositions", "vectors" and "fused". The default is all of them, and
            `()` turns the switch off for the block.

    Returns:
        A context manager, which also works as a decorator.

    Raises:
        ValueError: If a name in `only` is unknown.

    Example:
        >>> x = torch.ones(4, 5, requires_grad=True)
        >>> with torchops.override("reductions"):
        ...     y = x.amax(1)
        >>> "torchops" in y.grad_fn.name()
        True
    """
    return _Scope(_listed(only))


def enable(only: Only = None) -> None:
    """Turns the switch on until `disable` is called.

    It is `override` without a block, for the top of a script. A second call replaces the first.

    Args:
        only: The families or operators to reroute, as for `override`.

    Example:
        >>> torchops.enable(["products", "amax"])
        >>> "torchops" in torch.ones(3, requires_grad=True).amax().grad_fn.name()
        True
        >>> torchops.disable()
    """
    scope = _Scope(_listed(only), by_enable=True)
    with _lock:
        disable()
        scope.__enter__()


def disable() -> None:
    """Undoes `enable`.

    It does not affect an open `override` block, and does nothing if `enable` has not been called.

    Example:
        >>> torchops.enable()
        >>> torchops.disable()
        >>> "torchops" in torch.ones(3, requires_grad=True).amax().grad_fn.name()
        False
    """
    with _lock:
        for scope in [scope for scope in _scopes if scope.by_enable]:
            scope.__exit__()
