"""The other libraries that fuse these operators. Each is timed beside us where it is installed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from torchops.bench.workloads import Workload


def _late_interaction(x: Tensor, y: Tensor, mask: Tensor | None = None) -> Any:
    """It returns only each query's sum. A single matrix is cut into queries of 32 rows for it."""
    queries = x.squeeze(1) if x.dim() == 4 else x[: len(x) // 32 * 32].view(-1, 32, x.shape[-1])
    documents = y.mT.reshape(-1, y.shape[-1], y.shape[-2])
    shown = None if mask is None else mask.view(documents.shape[:2])
    return importlib.import_module("late_interaction_kernels").maxsim(queries, documents, d_mask=shown)


def _liger(x: Tensor, weight: Tensor, target: Tensor) -> Any:
    """At its default settings."""
    functional = importlib.import_module("liger_kernel.transformers.functional")
    return functional.liger_fused_linear_cross_entropy(x, weight, target)


_PEERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "matmul_max": ("late_interaction_kernels", _late_interaction),
    "linear_cross_entropy": ("liger_kernel", _liger),
}


def peer_of(workload: Workload) -> Callable[..., Tensor] | None:
    package, forward = _PEERS.get(workload.fuses, ("", None))
    return forward if package and find_spec(package) else None
