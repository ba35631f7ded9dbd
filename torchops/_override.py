"""The switch that reroutes torch's own operators to torchops."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from contextlib import ContextDecorator

from torchops._library import ops

_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum")
_REDUCTIONS = ("sum", "mean", "nansum", "amax", "amin", "max", "min", "logsumexp")
_SOLVES = ("solve_triangular", "triangular_solve", "cholesky", "cholesky_solve", "inv", "solve")
_FUSED = ("matmul_max", "linear_cross_entropy")
_NAMES: dict[str, tuple[str, ...]] = {
    "products": _PRODUCTS,
    "reductions": _REDUCTIONS,
    "solves": _SOLVES,
    "fused": _FUSED,
    **{name: (name,) for name in (*_PRODUCTS, *_REDUCTIONS, *_SOLVES, *_FUSED)},
}

Only = str | Iterable[str] | None


_lock = threading.RLock()
_scopes: list[_Scope] = []  # the newest decides
_switch = ops._override.default


class _Scope(ContextDecorator):
    """It may be open several times at once."""

    def __init__(self, names: tuple[str, ...] | None, by_enable: bool = False) -> None:
        self.operators, self.bits = _resolve(names)
        self.by_enable = by_enable

    def __enter__(self) -> None:
        with _lock:
            _switch(self.bits)
            _scopes.append(self)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            del _scopes[-1 - _scopes[::-1].index(self)]
            _switch(_scopes[-1].bits if _scopes else 0)


@functools.cache
def _resolve(names: tuple[str, ...] | None) -> tuple[tuple[str, ...], int]:
    for name in names or ():
        if name not in _NAMES:
            raise ValueError(f"torchops.override: only= takes {', '.join(_NAMES)}; got {name!r}")
    operators = sorted({operator for name in (_NAMES if names is None else names) for operator in _NAMES[name]})
    return tuple(operators), ops._bits_of(operators)


def _listed(only: Only) -> tuple[str, ...] | None:
    return None if only is None else (only,) if isinstance(only, str) else tuple(only)


def selected() -> tuple[str, ...]:
    """The operators that are being rerouted."""
    with _lock:
        return _scopes[-1].operators if _scopes else ()


def override(only: Only = None) -> _Scope:
    """Reroutes torch's products, reductions, solves and factorisations, wherever torchops has something to gain.

    Use it as `with torchops.override():` or `@torchops.override()`. It acts on every thread of the process, and on
    what `torch.compile` compiles meanwhile. `only` names operators, or the families "products", "reductions",
    "solves" and "fused"; `only=()` switches it off for a block.
    """
    return _Scope(_listed(only))


def enable(only: Only = None) -> None:
    """Switches the override on until `disable()`."""
    scope = _Scope(_listed(only), by_enable=True)
    with _lock:
        disable()
        scope.__enter__()


def disable() -> None:
    """Undoes `enable()`. An open `with override()` block is unaffected."""
    with _lock:
        for scope in [scope for scope in _scopes if scope.by_enable]:
            scope.__exit__()
