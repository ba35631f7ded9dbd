"""Finds the state that a user's function reaches, and puts it back, since `explain` would leave meta tensors in it."""

from __future__ import annotations

import inspect
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS = (list, dict, OrderedDict, defaultdict)
_TRAINING_STATE = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
# An iterator's attributes may have to agree with its workers, as a DataLoader's do.
_LEFT_ALONE = (Tensor, ModuleType, type, Iterator)


def _names(code: CodeType) -> set[str]:
    """The globals that it may use, also in its comprehensions and inner functions."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _variables(function: FunctionType) -> list[Any]:
    values = [function.__globals__.get(name) for name in sorted(_names(function.__code__))]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            values.append(cell.cell_contents)
    return values


def _named(root: Callable[..., Any], inputs: Iterable[Any]) -> tuple[list[FunctionType], list[Any]]:
    """The function and those of its file that it names, and then the inputs and the values that they all name."""
    functions: list[FunctionType] = []
    found: dict[int, Any] = {}
    pending = [*inputs, root]
    while pending:
        if id(value := pending.pop()) in found:
            continue
        found[id(value)] = value
        if isinstance(value, partial):
            pending += [*value.args, *value.keywords.values(), value.func]
        elif inspect.ismethod(value):
            pending += [value.__self__, value.__func__]
        elif inspect.isfunction(value) and hasattr(value, "__wrapped__"):
            pending.append(value.__wrapped__)
        elif inspect.isfunction(value) and (not functions or value.__globals__ is functions[0].__globals__):
            functions.append(value)
            pending += _variables(value)
    return functions, list(found.values())


def _within(named: list[Any]) -> list[Any]:
    """These values' attributes, and the containers and the training state within them, to any depth."""
    found: dict[int, Any] = {}
    pending = [*named, *(vars(v) for v in named if not isinstance(v, _LEFT_ALONE) and hasattr(v, "__dict__"))]
    while pending:
        if id(value := pending.pop()) in found:
            continue
        if type(value) in (*_CONTAINERS, tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, _TRAINING_STATE):
            pending.append(vars(value))
        else:
            continue
        found[id(value)] = value
    return list(found.values())


def modules_of(function: Callable[..., Any], inputs: Iterable[Any]) -> list[nn.Module]:
    """The modules that a function is, is given or names, and those within them."""
    roots = [value for value in _within(_named(function, inputs)[1]) if isinstance(value, nn.Module)]
    return list({id(module): module for root in roots for module in root.modules()}.values())


def _refill(container: Any, contents: Any) -> None:
    """One that is unchanged is not touched, since another thread may be reading it."""
    now, before = ([*c, *c.values()] if isinstance(c, dict) else c for c in (container, contents))
    if len(now) != len(before) or any(map(operator.is_not, now, before)):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)


@contextmanager
def variables_restored(
    root: Callable[..., Any], inputs: Iterable[Any], stand_in: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Restores each variable that the function names, and the state within its value and within the inputs.

    Meanwhile a variable that requires grad holds its stand-in, since `autograd.Function.apply` would take it as it is.
    """

    def swapped(value: Any) -> Any:
        return stand_in(value) if isinstance(value, Tensor) and value.requires_grad else value

    functions, named = _named(root, inputs)
    with ExitStack() as undo:
        for value in _within(named):
            if type(value) in _CONTAINERS:
                undo.callback(_refill, value, value.copy())
        for function in functions:
            scope, names = function.__globals__, _names(function.__code__)
            for name in names - scope.keys():
                undo.callback(scope.pop, name, None)
            known = {name: scope[name] for name in names & scope.keys()}
            undo.callback(scope.update, known)
            scope.update({name: swapped(value) for name, value in known.items()})
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # the cell is empty
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    cell.cell_contents = swapped(cell.cell_contents)
        yield
