"""Loads the compiled operators that were built for this torch.

A build from source is one library, for exactly the torch that it was built with. A release wheel has a folder in
`_prebuilt` for each minor version of torch. Either way, `_build.json` beside a library says what it was built for.
"""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import Any

import torch

from torchops._compat import tag_caches

_REBUILD = "pip install --force-reinstall --no-cache-dir"


def _read_record(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "_build.json").read_text())


def _series(version: str, cuda: str | None) -> str | None:
    """What the releases that share a binding have in common. A nightly or a vendor's build shares with none."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+cu\d+)?", version)
    return f"{release[1]} with CUDA {cuda.split('.')[0]}" if release and cuda else None


def _find_binding(prebuilt: Path, version: str, cuda: str | None) -> Path:
    records = {path.parent: _read_record(path.parent) for path in sorted(prebuilt.glob("*/_build.json"))}
    bindings = {
        series: folder for folder, facts in records.items() if (series := _series(facts["torch"], facts["cuda"]))
    }
    if (series := _series(version, cuda)) in bindings:
        return bindings[series]
    (source,) = prebuilt.glob("*.tar.gz")
    raise ImportError(
        f"This wheel of torchops is for torch {', '.join(bindings)}, but torch {version} is installed"
        f"{f', with CUDA {cuda}' if cuda else ''}. Build torchops for it with: {_REBUILD} {shlex.quote(str(source))}"
    )


def _find_library(package: Path, version: str, cuda: str | None) -> Path:
    if (package / "_build.json").exists():
        if (built_for := _read_record(package)["torch"]) != version:
            raise ImportError(
                f"torchops was built for torch {built_for}, but torch {version} is installed. "
                f"Rebuild it with: {_REBUILD} <torchops source>"
            )
    elif (package / "_prebuilt").is_dir():
        return _find_binding(package / "_prebuilt", version, cuda) / "_C.abi3.so"
    if not all((package / name).exists() for name in ("_build.json", "_C.abi3.so")):
        raise ImportError(
            f"torchops in {package} has no compiled library. In a checkout, run `make build`; "
            "to use an installed torchops, start Python outside the checkout."
        )
    return package / "_C.abi3.so"


_LIBRARY = _find_library(Path(__file__).parent, str(torch.__version__), torch.version.cuda)
torch.ops.load_library(str(_LIBRARY))
BUILD = _read_record(_LIBRARY.parent)
ops = torch.ops.torchops
# For the kernels that are written in Python.
fragment = torch.library.Library("torchops", "FRAGMENT")
# A graph that calls an operator by name holds this build's backward, so no other build may get it from a cache.
fragment.impl("_note_tracing", lambda: tag_caches(f"torchops {BUILD['id']}"), "CompositeExplicitAutograd")
MEAN_GRADIENT_IS_DENSE = ops._probe_gradients()[0]
