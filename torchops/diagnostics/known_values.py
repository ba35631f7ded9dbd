"""Lets code under `explain` look at its masks and indices, as transformers does to choose a kind of attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._compat import tree_leaves, tree_map_only, version_of
from torchops.diagnostics.measure import is_differentiable

_FACTORIES = (torch.arange, torch.full, torch.ones, torch.tensor, torch.zeros)
# Their results are not a function of their arguments.
_ARBITRARY = ("empty", "rand")

Recipe = Callable[[], Tensor]


class KnownValues:
    """For each integer or bool meta tensor that follows from real ones alone, how to compute it if it is read."""

    def __init__(self) -> None:
        self._recipes: dict[int, tuple[Tensor, int, Recipe]] = {}

    def add(self, meta: Tensor, recipe: Recipe) -> None:
        if not (is_differentiable(meta) or meta.is_inference()):
            self._recipes[id(meta)] = meta, version_of(meta), recipe

    def recipe(self, t: Tensor) -> Recipe | None:
        """None also once the tensor has been written to."""
        if not t.is_meta:
            return t.cpu
        _, version, recipe = self._recipes.get(id(t), (t, 0, None))
        return recipe if recipe and version_of(t) == version else None

    def follow(self, result: object, func: Any, args: Any, kwargs: Any) -> None:
        """Takes note of a call that has been made."""
        if (
            not (isinstance(result, Tensor) and result.is_meta)
            or is_differentiable(result)
            or id(result) in self._recipes
        ):
            return
        recipes = {id(t): self.recipe(t) for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
        is_arbitrary = any(word in getattr(func, "__name__", "") for word in _ARBITRARY)
        if is_arbitrary or not (all(recipes.values()) if recipes else func in _FACTORIES):
            return

        def on_host(leaf: Any) -> Any:
            recipe = recipes.get(id(leaf))
            return recipe() if recipe else "cpu" if str(leaf) == "meta" else leaf

        @functools.cache
        def compute() -> Any:
            real_args, real_kwargs = tree_map_only((Tensor, str, torch.device), on_host, (args, kwargs))
            return func(*real_args, **real_kwargs)

        self.add(result, compute)
