"""Counts a program's calls for `run` and `compare`, and tells them from the calls that are made on their behalf."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchops._compat import around_backward, tree_leaves
from torchops.diagnostics.uncovered import REASON, watching_uncovered
from torchops.switch.log import Call, logged

# Who made a call. A matmul that stays with stock is one call of the program's, and two more of its backward pass.
PROGRAM, BACKWARD, INDUCTOR = "program", "backward", "Inductor"
# Past this many distinct calls, new shapes are counted together.
_CAPACITY = 4096

_lock = threading.RLock()
_tallies: list[Tally] = []  # only the newest counts


class Tally:
    def __init__(self, keep_arguments: bool = False) -> None:
        self._keep_arguments = keep_arguments
        self._calls: dict[tuple[Any, ...], tuple[str, Call]] = {}
        self._forward: list[Call] = []
        self._backward: list[Call] = []
        self._passes = 0  # that are running, in any thread
        self._backward_log = ExitStack()

    @property
    def calls(self) -> list[tuple[str, Call]]:
        """Each distinct call, after who made it. Inductor's products are known by their `out=`."""
        compiles = any(call.compiled for _, call in self._calls.values())
        return [(INDUCTOR if compiles and call.overload == "out" else by, call) for by, call in self._calls.values()]

    @contextmanager
    def counting(self) -> Iterator[None]:
        _tallies.append(self)
        try:
            with (
                logged(self._keep_arguments) as self._forward,
                around_backward(self._in_backward),
                watching_uncovered(self._add_uncovered),
            ):
                yield
        finally:
            _tallies.remove(self)
            self._drain(PROGRAM, self._forward)

    @contextmanager
    def _in_backward(self, *_: Any) -> Iterator[None]:
        if _tallies[-1:] != [self]:
            yield
            return
        with _lock:
            self._passes += 1
            if self._passes == 1:
                self._backward = self._backward_log.enter_context(logged(self._keep_arguments))
                self._drain(PROGRAM, self._forward)
        try:
            yield
        finally:
            with _lock:
                self._passes -= 1
                if self._passes == 0:
                    self._backward_log.close()
                    self._drain(BACKWARD, self._backward)

    def _add_uncovered(self, operator: str, shapes: str, is_meta: bool) -> None:
        if not is_meta and _tallies[-1:] == [self]:
            self._drain(BACKWARD if self._passes else PROGRAM, [Call(operator, "", shapes, False, REASON, 1)])

    def _drain(self, by: str, calls: list[Call]) -> None:
        with _lock:
            for call in calls:
                kind = by, call.operator, call.overload, call.rerouted, call.reason, call.compiled
                leaves = tree_leaves(call.arguments) if call.arguments else ()
                layouts = [(v.stride(), v.requires_grad) if isinstance(v, Tensor) else v for v in leaves]
                key = (*kind, call.shapes, *layouts)
                if key not in self._calls and len(self._calls) >= _CAPACITY:
                    key, call = kind, replace(call, shapes="other shapes", arguments=())
                _, earlier = self._calls.get(key, (by, None))
                self._calls[key] = by, replace(earlier, calls=earlier.calls + call.calls) if earlier else call
            calls.clear()
