"""setuptools' backend, made to build against the user's torch even where the installer isolates the build.

A library that was built against any other torch would not load beside theirs, so the build never fetches one.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import *  # noqa: F403

NO_TORCH = """\
torchops is compiled against your torch, and this build cannot see one.
  If torch is not installed, install it first.
  If it is, pass --no-build-isolation to pip or uv, or --no-isolation to `python -m build`.
  Those need the build tools in your environment: pip install "setuptools>=70.1" ninja"""


def _find_torch() -> None:
    if not importlib.util.find_spec("torch"):
        # pip runs the user's own Python, and hides their packages with variables that -E ignores.
        script = "import json, sys; print(json.dumps(sys.path[1:]))"
        printed = subprocess.check_output([sys.executable, "-E", "-c", script], text=True)
        sys.path += [entry for entry in json.loads(printed.splitlines()[-1]) if entry not in sys.path]
    if not importlib.util.find_spec("torch"):
        raise SystemExit(NO_TORCH)


_find_torch()
# Ninja is there, also in an environment that has not been activated.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    from build_support.toolkit import compiler_wheels

    return compiler_wheels()


get_requires_for_build_editable = get_requires_for_build_wheel
