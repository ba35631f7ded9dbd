"""Running Python in a fresh process."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The one under test, which may be installed outside the checkout.
PACKAGE = Path(find_spec("torchops").origin).parent


def python(*arguments, status=0, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def fresh(scenario, *arguments, **environment):
    """Runs one function of scenarios.py."""
    return python(Path(__file__).with_name("scenarios.py"), scenario, *arguments, **environment)
