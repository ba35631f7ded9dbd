"""The switch that limits which routes the planners choose from."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torchops._library import ops


def route_names() -> list[str]:
    """Every route, as "family.name"."""
    return [name for name in ops._route_settings() if "." in name and not name.startswith("-")]


@contextmanager
def routes(name: str) -> Iterator[None]:
    """Limits the planners, in every thread, while the block runs. Run backward inside the block too.

    - "auto": the fastest route; the default, unless TORCHOPS_ROUTES names another.
    - "reference": only the plain route, which computes the definition.
    - "vendor": BLAS wherever it can express the problem.
    - "kernels": torchops' own kernels wherever they can, in products.
    - a route, such as "solve.panels": that one wherever its planner accepts the problem, and elsewhere as "vendor".
      A product's route needs no "matmul." before it, as in "mma".
    - a route after a minus sign: as "auto", without that one.
    - "cuda_plans": as "vendor", and CPU tensors run the plans made for a GPU, to test those without one.
    """
    previous = ops._set_routes(name)
    try:
        yield
    finally:
        ops._set_routes(previous)


ops._set_routes(os.environ.get("TORCHOPS_ROUTES") or "auto")
