"""Chooses the CUDA toolkit to compile with: the machine's if it suits torch, and otherwise NVIDIA's compiler wheels."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch
from torch.utils import cpp_extension

# The first with cudaGetDriverEntryPointByVersion.
OLDEST_NVCC = (12, 5)
# The wheels of earlier versions hold ptxas, but not nvcc.
FIRST_MAJOR_IN_WHEELS = 13


def cuda_major() -> int:
    assert torch.version.cuda is not None
    return int(torch.version.cuda.split(".")[0])


def reason_for_cpu_only() -> str | None:
    if os.environ.get("TORCHOPS_CPU_ONLY") == "1":
        return "TORCHOPS_CPU_ONLY is set"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support"
    return None


def suits_torch(home: Path) -> bool:
    nvcc = home / "bin" / "nvcc"
    if not nvcc.exists():
        return False
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return release is not None and int(release[1]) == cuda_major() and tuple(map(int, release.groups())) >= OLDEST_NVCC


def wheel_folders() -> list[Path]:
    """Where NVIDIA's wheels unpack. An isolated build has two: its own for the compiler, and torch's for cuBLAS."""
    folders = (Path(entry, "nvidia", f"cu{cuda_major()}").absolute() for entry in sys.path)
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def machine_toolkit() -> Path | None:
    home = cpp_extension.CUDA_HOME
    return Path(home) if home and suits_torch(Path(home)) else None


def find_toolkit() -> Path | None:
    # CCCL is a wheel apart, which nvcc's does not require.
    complete = (folder for folder in wheel_folders() if (folder / "include" / "cccl").is_dir())
    return machine_toolkit() or next(filter(suits_torch, complete), None)


def borrowed_folders(toolkit: Path) -> list[Path]:
    """A toolkit that is only a compiler takes cuBLAS and the other libraries from the wheels that came with torch."""
    is_whole = (toolkit / "include" / "cublas_v2.h").exists()
    return [] if is_whole else [folder for folder in wheel_folders() if folder != toolkit]


def compiler_wheels() -> list[str]:
    """What to install so that there is a toolkit."""
    if reason_for_cpu_only() or cuda_major() < FIRST_MAJOR_IN_WHEELS or find_toolkit():
        return []
    # Torch pins this package, and another version of it would replace the CUDA runtime that torch uses.
    installed = [package.version for package in metadata.distributions(name="cuda-toolkit")]
    version = installed[0] if installed else f"{torch.version.cuda}.*"
    return [f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={version}"]


def choose_toolkit() -> Path | None:
    """None means a build for the CPU alone. Whoever has a GPU, or names an architecture, must ask for one of those."""
    reason = reason_for_cpu_only()
    if reason is None:
        if toolkit := find_toolkit():
            return toolkit
        reason = f"there is no nvcc that suits torch {torch.__version__}"
        if torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST"):
            raise SystemExit(f"torchops: {reason}. {remedy()}\nTo build for the CPU alone, set TORCHOPS_CPU_ONLY=1.")
    print(f"torchops: building for the CPU only, because {reason}", file=sys.stderr)
    return None


def remedy() -> str:
    if wheels := compiler_wheels():
        return f"Install NVIDIA's compiler, and try again:\n    pip install {shlex.join(wheels)}"
    oldest = ".".join(map(str, OLDEST_NVCC))
    return f"Install a CUDA {cuda_major()} toolkit, {oldest} or newer, and set CUDA_HOME to its folder."


if __name__ == "__main__":
    print(*compiler_wheels())
