"""The switch that limits which routes the planners choose from."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torchops._library import ops


@contextmanager
def routes(name: str) -> Iterator[None]:
    """Limits the planners, in every thread, while the block runs. Run backward inside the block too.

    - "auto": the fastest route; the default, unless TORCHOPS_ROUTES names another.
    - "reference": only the plain route, which computes the definition.
    - "vendor": BLAS wherever it can express the problem.
    - "kernels": torchops' own kernels wherever they can, and for sums the `folded` route.
    - "mma": the products' `mma` route wherever it can, which "kernels" passes over on an H100.
    - "warp", "dmma", "fma", "shallow": the products' route of that name wherever it can, which "kernels" passes over.
    - "cuda_plans": as "vendor", and CPU tensors run the plans made for a GPU, to test those without one.
    """
    previous = ops._set_routes(name)
    try:
        yield
    finally:
        ops._set_routes(previous)


ops._set_routes(os.environ.get("TORCHOPS_ROUTES") or "auto")
