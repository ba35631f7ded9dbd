"""Makes a release wheel: the engine once, a binding for each version of torch, and the source for any other.

The wheel runs wherever glibc is as new as it is here, so make it in a manylinux container. It needs the packages in
requirements-wheel.txt.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel

from build_support import PORTABLE_ARCHITECTURES, ROOT

# Torch has loaded these by the time that it opens ours.
FROM_TORCH = ["libc10*", "libtorch_*", "libcublas*", "libcudart*", "libgomp*"]


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """The bindings call four functions of Python's, which every version has, with or without the GIL."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def words_from(*command: str | Path) -> list[str]:
    return subprocess.check_output(command, cwd=ROOT, text=True).split()


@contextmanager
def python_with(torch: str) -> Iterator[Path]:
    """An environment takes gigabytes, so one that is made here lasts only until its binding is built."""
    if not re.fullmatch(r"\d+\.\d+", torch):
        yield Path(torch).absolute()
        return
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder, "bin", "python")
        install = [str(python), "-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-compile"]
        run(*install, f"torch=={torch}.*", "numpy", "setuptools>=70.1")
        if compiler := words_from(python, "-m", "build_support.toolkit"):
            run(*install, *compiler)
        yield python


def stage_source(python: Path, work: Path) -> Path:
    """Unpacks an sdist, which has no stray file of the checkout's, and puts a copy of it in the package."""
    run(python, "setup.py", "--quiet", "sdist", "--dist-dir", work)
    (sdist,) = work.glob("*.tar.gz")
    shutil.unpack_archive(sdist, work)
    tree = work / sdist.name.removesuffix(".tar.gz")
    (tree / "torchops" / "_prebuilt").mkdir()
    shutil.copy(sdist, tree / "torchops" / "_prebuilt")
    return tree


def stage(torches: list[str], work: Path) -> tuple[Path, str]:
    """Returns a tree whose package has everything compiled, and its major version of CUDA."""
    tree, wheel_cuda = work, ""
    for torch in torches:
        with python_with(torch) as python:
            version, cuda = words_from(python, "-c", "import torch; print(torch.__version__, torch.version.cuda)")
            cuda = cuda.split(".")[0]
            if cuda == "None" or wheel_cuda not in ("", cuda):
                raise SystemExit(
                    f"Every torch of a wheel must be a build for one major CUDA version: {version} is not."
                )
            if not wheel_cuda:
                tree, wheel_cuda = stage_source(python, work), cuda
                run(python, "-m", "build_support.library", "engine", tree / "torchops" / "_prebuilt")
            binding = tree / "torchops" / "_prebuilt" / "torch-{}.{}".format(*version.split("."))
            run(python, "-m", "build_support.library", "binding", binding)
            run(python, "-B", "-m", "torchops", "info", cwd=tree)
    return tree, wheel_cuda


def pack(tree: Path, cuda: str, out: Path) -> None:
    os.chdir(tree)
    setup(
        distclass=BinaryDistribution,
        cmdclass={"bdist_wheel": WheelForAnyPython},
        script_args=["--quiet", "egg_info", f"--tag-build=+cu{cuda}", "bdist_wheel"],
    )
    os.chdir(ROOT)
    # It names the oldest manylinux that has every symbol which the libraries use.
    excluded = [f"--exclude={pattern}" for pattern in FROM_TORCH]
    run(sys.executable, "-m", "auditwheel", "repair", *excluded, "--wheel-dir", out, *tree.glob("dist/*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m build_support.wheel", description=__doc__)
    parser.add_argument(
        "torches",
        nargs="+",
        metavar="TORCH",
        help="a minor version to fetch, such as 2.11, or the path of a Python that has torch; oldest first",
    )
    parser.add_argument("--out", type=Path, default=Path("dist"), help="the folder for the wheel (default: dist)")
    args = parser.parse_args()
    out = args.out.absolute()
    # With architectures named, a missing compiler stops the build, and this machine's GPUs play no part.
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", PORTABLE_ARCHITECTURES)
    os.environ.pop("TORCHOPS_CPU_ONLY", None)
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    with tempfile.TemporaryDirectory() as work:
        pack(*stage(args.torches, Path(work)), out)


if __name__ == "__main__":
    main()
