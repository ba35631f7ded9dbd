"""Notices the linear algebra that torchops has no operator for. The switch has no hook there, and so never sees it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from torchops._compat import TRACED_TYPES, is_composite, is_tracing, scoped_library, watch_calls
from torchops._library import ops

REASON = "torchops has no such operator"
# Torch's operators that the switch can take.
COVERED = {overload.partition(".")[0] for overload in ops._rules()[1]}

# It is given the operator's name, the text of its shapes, and whether they are those of meta tensors.
Listener = Callable[[str, str, bool], None]

_lock = threading.Lock()
_listeners: list[Listener] = []
_registered = ExitStack()


@functools.cache
def _uncovered() -> dict[Any, str]:
    """The operators of torch.linalg with kernels of their own, and their relatives. A norm is not linear algebra."""
    names = {f"linalg_{name}" for name in dir(torch.linalg) if name[0] != "_" and name != "vector_norm"}
    names |= {"geqrf", "ormqr", "_cdist_forward", "_pdist_forward"}
    packets: dict[str, Any] = {name: getattr(torch.ops.aten, name, None) for name in sorted(names - COVERED)}
    return {p.default: name for name, p in packets.items() if hasattr(p, "default") and not is_composite(p.default)}


def _shapes(tensors: list[Tensor]) -> str:
    """As the switch's log gives them."""
    shapes = (str(list(t.shape)) for t in tensors if not t.is_nested)
    return " ".join([str(tensors[0].dtype).removeprefix("torch."), *shapes])


def _notice(op: Any, args: tuple[Any, ...]) -> None:
    tensors = [value for value in args if isinstance(value, Tensor)]
    # A tracer runs an operator that has no meta kernel on zeros.
    if not is_tracing() and not any(isinstance(t, TRACED_TYPES) for t in tensors):
        for listener in tuple(_listeners):
            listener(_uncovered()[op], _shapes(tensors), tensors[0].is_meta)


@contextmanager
def watching_uncovered(listener: Listener) -> Iterator[None]:
    """Tells the listener of each such call in any thread."""
    with _lock:
        if not _listeners:
            library = _registered.enter_context(scoped_library("aten", "IMPL"))
            for op in _uncovered():
                watch_calls(library, op, _notice)
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _registered.close()
