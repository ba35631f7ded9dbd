"""The build finds the user's torch from inside pip's isolation, and stops where it cannot."""

import os
import subprocess
import venv
from pathlib import Path

import pytest
import setuptools
from processes import ROOT

# As pip's does, it takes the environment's packages off the path.
SITECUSTOMIZE = "import sys\nsys.path[:] = [entry for entry in sys.path if not entry.endswith(('-packages', 'shared'))]"


def find_torch(folder, torch_in):
    """Loads the backend in isolation, in an environment that has an empty torch in one place."""
    venv.create(folder / "venv", symlinks=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "shared.pth").write_text(str(folder / "shared"))
    if torch_in:
        package = {"the environment": site, "a folder that it shares": folder / "shared"}[torch_in] / "torch"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
    tools = folder / "tools"
    tools.mkdir()
    (tools / "sitecustomize.py").write_text(SITECUSTOMIZE)
    for name in ("setuptools", "_distutils_hack"):
        (tools / name).symlink_to(Path(setuptools.__file__).parents[1] / name)
    script = (
        "import importlib.util; assert not importlib.util.find_spec('torch')\n"
        "import build_support.backend, torch; print(torch.__file__)"
    )
    environment = {**os.environ, "PYTHONPATH": str(tools), "PYTHONNOUSERSITE": "1"}
    command = [folder / "venv/bin/python", "-c", script]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("torch_in", ["the environment", "a folder that it shares"])
def test_it_builds_against_the_users_torch(tmp_path, torch_in):
    done = find_torch(tmp_path, torch_in)
    assert done.stdout.startswith(str(tmp_path)), done.stderr


def test_it_stops_and_names_the_flag_where_it_sees_no_torch(tmp_path):
    done = find_torch(tmp_path, None)
    assert done.returncode == 1
    assert done.stderr.startswith("torchops is compiled against your torch")
    assert "--no-build-isolation" in done.stderr
