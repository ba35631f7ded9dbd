"""A tally of the calls that the switch judged, eager and compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torchops._library import ops


@dataclass(frozen=True)
class Call:
    """The calls of one torch operator with the same shapes, strides and options."""

    operator: str
    overload: str
    shapes: str
    rerouted: bool
    reason: str
    calls: int
    arguments: tuple[Any, ...] = ()  # of the first call, if it was rerouted and they were asked for
    compiled: bool = False  # then `calls` counts places in compiled graphs, and not runs


@dataclass
class _Log:
    keep_arguments: bool
    calls: list[Call] = field(default_factory=list)
    compiled: Counter[tuple[str, str, bool, str]] = field(default_factory=Counter)

    def open(self) -> None:
        ops._open_log(self.keep_arguments)

    def close(self) -> None:
        self.calls.extend(Call(*row) for row in ops._close_log())


# Only the newest is written to.
_logs: list[_Log] = []


def log_compiled(operator: str, shapes: str, rerouted: bool, reason: str) -> None:
    if _logs:
        _logs[-1].compiled[operator, shapes, rerouted, reason] += 1


@contextmanager
def logged(keep_arguments: bool = False) -> Iterator[list[Call]]:
    """Yields a list that, when the block ends, holds the calls that the override judged."""
    log = _Log(keep_arguments)
    if _logs:
        _logs[-1].close()
    _logs.append(log)
    log.open()
    try:
        yield log.calls
    finally:
        _logs.pop().close()
        if _logs:
            _logs[-1].open()
        for (operator, shapes, rerouted, reason), places in log.compiled.items():
            log.calls.append(Call(operator, "", shapes, rerouted, reason, places, compiled=True))
