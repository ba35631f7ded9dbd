"""Compiles csrc against the torch that is importable.

A build from source is one library. A release wheel has the same code in parts: the engine, which needs no torch, and a
binding for each version of torch. `python -m build_support.library PART FOLDER` compiles one part into a folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

from build_support import PORTABLE_ARCHITECTURES, ROOT
from build_support.toolkit import borrowed_folders, choose_toolkit, cuda_major

OLDEST_TORCH = (2, 11)
# The folders of csrc/ops that are too small to be compiled alone, and the unit that each joins.
SHARED_UNITS = {"compat": "runtime", "support": "runtime", "switch": "runtime", "einsum": "products"}
ENGINE = "libtorchops_engine.so"
# Torch opens the library, and Python never imports it, so its name is the same under every Python.
FILE_NAMES = {"_C": "_C.abi3.so", "engine": ENGINE}
# A free-threaded Python has no limited API.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")


def files(*suffixes: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for path in (ROOT / "csrc").rglob("*") if path.suffix in suffixes)


def generated(name: str, text: str) -> Path:
    """A file in the build folder. It is rewritten only if it changes, since its date counts."""
    path = Path("build", name)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def sources(layer: str, cuda: bool) -> list[Path]:
    paths = [path for path in files(".cpp", ".cu") if path.parts[1] == layer]
    return [
        path for path in paths if cuda or not (path.suffix == ".cu" or path.stem in ("cuda", "cublas", "cublas_lt"))
    ]


def torch_units(cuda: bool) -> list[Path]:
    """Torch's headers take longer to compile than a whole family of operators does, so a family is one unit."""
    units: dict[str, str] = defaultdict(str)
    for path in sources("ops", cuda):
        units[SHARED_UNITS.get(path.parts[2], path.parts[2])] += f'#include "{path.relative_to("csrc")}"\n'
    return [generated(f"units/{name}.cpp", text) for name, text in units.items()]


def architecture_flags() -> list[str]:
    """Torch's choice, but sm_90a for sm_90: it runs on the same GPUs, and only it has wgmma."""
    flags = cpp_extension._get_cuda_arch_flags()
    return sorted({re.sub(r"compute_90,code=sm_90$", "compute_90a,code=sm_90a", flag) for flag in flags})


def compiler_variables(toolkit: Path | None) -> dict[str, str]:
    """Torch's build reads its compilers from the environment. With these, ccache serves any copy of the source."""
    launcher = "ccache " if shutil.which("ccache") else ""
    nvcc = os.environ.get("PYTORCH_NVCC") or launcher + shlex.quote(f"{toolkit}/bin/nvcc")
    # Torch takes the C++ compiler for one word.
    script = generated("c++", f'#!/bin/sh\nexec {launcher}{os.environ.get("CXX", "c++")} "$@"\n')
    script.chmod(0o755)
    return {
        "CXX": str(script.resolve()),
        "PYTORCH_NVCC": f"bash {shlex.quote(str(ROOT / 'csrc' / 'strict_nvcc.sh'))} {nvcc}",
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_NOHASHDIR": "1",
    }


def thread_flags() -> list[str]:
    """at::parallel_for is a header, and runs on one thread without these. Both ways use the OpenMP that torch loads."""
    banner = subprocess.check_output([*shlex.split(os.environ.get("CXX", "c++")), "--version"], text=True)
    return ["-include", str(ROOT / "csrc/ops/compat/clang_threads.h")] if "clang" in banner else ["-fopenmp"]


def add_cuda(extension: Extension, toolkit: Path) -> None:
    extension.define_macros.append(("TORCHOPS_CUDA", None))
    extension.include_dirs += cpp_extension.include_paths("cuda", torch_include_dirs=False)
    extension.library_dirs += cpp_extension.library_paths("cuda", torch_include_dirs=False)
    for folder in borrowed_folders(toolkit):
        extension.library_dirs.append(str(folder / "lib"))
        # These come after the toolkit's own headers, which have to match its compiler.
        for arguments in flags(extension).values():
            arguments += ["-isystem", str(folder / "include")]
    # The wheels have each library only under its versioned name.
    extension.libraries += [f":lib{name}.so.{cuda_major()}" for name in ("cublas", "cublasLt", "cudart")]


class Build(cpp_extension.BuildExtension):
    """Builds the whole library, and records beside it what it was built for, which the loader checks."""

    def initialize_options(self) -> None:
        super().initialize_options()
        self.toolkit: Path | None = None

    def get_ext_filename(self, ext_name: str) -> str:
        *package, name = ext_name.split(".")
        return os.path.join(*package, FILE_NAMES[name])

    def describe(self, extension: Extension) -> None:
        """Fills in the sources and the flags, which depend on the toolkit."""
        self.add_torch_layer(extension)
        self.add_engine(extension)

    def add_torch_layer(self, extension: Extension) -> None:
        extension.sources += map(str, torch_units(self.toolkit is not None))
        extension.include_dirs += cpp_extension.include_paths()
        extension.library_dirs += cpp_extension.library_paths()
        extension.libraries += ["c10", "torch_cpu", *(["c10_cuda", "torch_cuda"] if self.toolkit else [])]
        flags(extension)["cxx"] += [*thread_flags(), "-fvisibility=hidden"]

    def add_engine(self, extension: Extension) -> None:
        extension.sources += map(str, sources("strided", self.toolkit is not None))
        flags(extension)["nvcc"] += architecture_flags() if self.toolkit else []

    def build_extensions(self) -> None:
        with mock.patch.dict(os.environ, compiler_variables(self.toolkit)):
            super().build_extensions()

    def run(self) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
            raise SystemExit(
                f"torchops needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, and found {torch.__version__}."
            )
        self.toolkit = choose_toolkit()
        if self.toolkit:
            cpp_extension.CUDA_HOME = str(self.toolkit)
            if not torch.cuda.is_available() and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
                os.environ["TORCH_CUDA_ARCH_LIST"] = PORTABLE_ARCHITECTURES
        (extension,) = self.extensions
        self.describe(extension)
        if self.toolkit:
            add_cuda(extension, self.toolkit)
        # setuptools looks only at the sources' dates, which a change of torch leaves as they were. Ninja sees more.
        self.force = True
        super().run()
        self.record(Path(self.get_ext_fullpath(extension.name)))

    def record(self, *libraries: Path) -> None:
        facts = {
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if self.toolkit else None,
            "architectures": (os.environ.get("TORCH_CUDA_ARCH_LIST") or "the GPUs present") if self.toolkit else None,
            # The id keeps one build's compiled graphs from being served to another.
            "id": hashlib.sha256(b"".join(path.read_bytes() for path in libraries)).hexdigest()[:16],
        }
        libraries[0].with_name("_build.json").write_text(json.dumps(facts))


class BuildEngine(Build):
    """Builds the engine alone, without torch's headers or libraries."""

    def describe(self, extension: Extension) -> None:
        self.add_engine(extension)
        flags(extension)["cxx"] += ["-fno-semantic-interposition"]
        # CUDA 12's first drivers cannot read the smallest format.
        flags(extension)["nvcc"] += ["-Xfatbin=-compress-all", *(["--compress-mode=size"] if cuda_major() > 12 else [])]
        # It exports its own namespace alone, so that its copy of CUB and torch's cannot stand in for each other.
        exports = generated("engine.map", "{ global: _ZN7strided*; _ZNK7strided*; local: *; };\n")
        extension.extra_link_args += [f"-Wl,--version-script={exports},-soname,{ENGINE},-Bsymbolic,--no-undefined"]

    def record(self, *libraries: Path) -> None:
        """The bindings hold the records."""


class BuildBinding(Build):
    """Builds the torch layer alone, for the engine that is in the folder above."""

    def engine(self) -> Path:
        return Path(self.build_lib).parent / ENGINE

    def describe(self, extension: Extension) -> None:
        self.add_torch_layer(extension)
        extension.extra_objects.append(str(self.engine()))
        extension.extra_link_args.append("-Wl,-rpath,$ORIGIN/..")

    def record(self, *libraries: Path) -> None:
        super().record(*libraries, self.engine())


def flags(extension: Any) -> dict[str, list[str]]:
    """Torch's build takes a list for each compiler, where setuptools declares one list."""
    return extension.extra_compile_args


def library(name: str) -> Extension:
    """What every build has in common. The command adds the rest when it runs, so that an sdist needs no toolkit."""
    options: dict[str, Any] = {
        "extra_compile_args": {"cxx": ["-O3", "-g0"], "nvcc": ["-O3"]},
        "extra_link_args": ["-s"],
    }
    return Extension(name, [], [str(ROOT / "csrc")], language="c++", py_limited_api=LIMITED_API, **options)


if __name__ == "__main__":
    part, folder = sys.argv[1:]
    name, command = {"engine": ("engine", BuildEngine), "binding": ("_C", BuildBinding)}[part]
    objects = f"build/temp.{part}-{torch.__version__}"
    setup(
        ext_modules=[library(name)],
        cmdclass={"build_ext": command},
        script_args=["--quiet", "build_ext", "--build-lib", folder, "--build-temp", objects],
    )
