"""Loads the compiled operators, after checking that they were built for this torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from torchops._compat import tag_caches

_REBUILD = "pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir <torchops source>"


def _load(folder: Path) -> dict[str, Any]:
    record, library = folder / "_build.json", folder / "_C.abi3.so"
    if not (record.exists() and library.exists()):
        raise ImportError(
            f"torchops in {folder} has no compiled library. In a checkout, run `make build`; "
            "to use an installed torchops, start Python outside the checkout."
        )
    facts: dict[str, Any] = json.loads(record.read_text())
    if facts["torch"] != str(torch.__version__):
        raise ImportError(
            f"torchops was built for torch {facts['torch']}, but torch {torch.__version__} is installed. "
            f"Rebuild it with: {_REBUILD}"
        )
    torch.ops.load_library(str(library))
    return facts


BUILD = _load(Path(__file__).parent)
ops = torch.ops.torchops
# For the kernels that are written in Python.
fragment = torch.library.Library("torchops", "FRAGMENT")
# A graph that calls an operator by name holds this build's backward, so no other build may get it from a cache.
fragment.impl("_note_tracing", lambda: tag_caches(f"torchops {BUILD['id']}"), "CompositeExplicitAutograd")
MEAN_GRADIENT_IS_DENSE, _ = ops._probe_gradients()
