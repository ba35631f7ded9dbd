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
    """Limits the routes that the planners choose from, in every thread, while a `with` block runs.

    A *route* is one way to compute an operator, and docs/architecture.md lists them. Forcing one helps to test it or
    to work round a fault. Run the backward pass inside the block too. The variable `TORCHOPS_ROUTES` sets the choice
    for a whole process.

    Args:
        name: One of these.

            - "auto" takes the fastest route, and is the default. The next three never take the `compact` routes.
            - "reference" takes each family's plain route, which computes the definition.
            - "vendor" makes products use BLAS wherever it can express them.
            - "kernels" makes products use our own kernels wherever they can.
            - A route, such as "solve.panels", is taken wherever its planner accepts the problem, and the rest is as
              under "vendor". A product's route needs no "matmul." before it, as in "mma", "warp", "dmma",
              "shallow" and "gemv", which "kernels" passes over on an H100.
            - A route after a minus sign, such as "-matmul.warp", is as "auto" without that route.
            - "cuda_plans" is as "vendor", and CPU tensors run the product plans that are made for a GPU. It is for
              testing the planner without one.

    Returns:
        A context manager.

    Example:
        >>> x = torch.ones(2, 3, 3)
        >>> with torchops.routes("reference"):
        ...     torchops.explain(torchops.bmm, x, x, quiet=True)["out"].route
        'reference'
    """
    previous = ops._set_routes(name)
    try:
        yield
    finally:
        ops._set_routes(previous)


ops._set_routes(os.environ.get("TORCHOPS_ROUTES") or "auto")
