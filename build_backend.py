"""setuptools' backend, made to build against the user's torch even where pip isolates the build.

Isolation would fetch the newest torch, and the library built against it would not load beside any other.
"""

from __future__ import annotations

import importlib.util
import site
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import *  # noqa: F403

# Isolation hides the environment's packages from sys.path, but sysconfig still knows where they are.
sys.path.append(sysconfig.get_path("platlib"))
if sys.prefix == sys.base_prefix:
    sys.path.append(site.getusersitepackages())


def _requirements(config_settings: Any = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11", "numpy"]


get_requires_for_build_wheel = _requirements
get_requires_for_build_sdist = _requirements
get_requires_for_build_editable = _requirements
