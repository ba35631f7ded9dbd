"""Builds the operator library against the torch that is importable."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"
# The folders of csrc/ops that are too small to be compiled alone, and the unit that each joins.
SHARED_UNITS = {"compat": "runtime", "support": "runtime", "switch": "runtime", "einsum": "products"}


def reason_for_no_cuda() -> str | None:
    if os.environ.get("TORCHOPS_CPU_ONLY") == "1":
        return "TORCHOPS_CPU_ONLY is set"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support"
    if cpp_extension.CUDA_HOME is None or not Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists():
        return "nvcc was not found (set CUDA_HOME)"
    return None


NO_CUDA = reason_for_no_cuda()


def files(*suffixes: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for path in (ROOT / "csrc").rglob("*") if path.suffix in suffixes)


def architecture_flags() -> list[str]:
    """Torch's choice, but sm_90a for sm_90: it runs on the same GPUs, and only it has wgmma."""
    flags = cpp_extension._get_cuda_arch_flags()
    return sorted({re.sub(r"compute_90,code=sm_90$", "compute_90a,code=sm_90a", flag) for flag in flags})


def generated(name: str, text: str) -> Path:
    """A file in the build folder. It is rewritten only if it changes, since its date counts."""
    path = Path("build", name)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def translation_units() -> list[Path]:
    """Torch's headers take longer to compile than a whole family of operators does, so a family is one unit."""
    units: dict[str, str] = defaultdict(str)
    engine = []
    for path in files(".cpp", ".cu"):
        if NO_CUDA and (path.suffix == ".cu" or path.stem in ("cuda", "cublas", "cublas_lt")):
            continue
        if path.parts[1] == "ops":
            units[SHARED_UNITS.get(path.parts[2], path.parts[2])] += f'#include "{path.relative_to("csrc")}"\n'
        else:
            engine.append(path)
    return [*(generated(f"units/{name}.cpp", text) for name, text in units.items()), *engine]


def compiler_variables() -> dict[str, str]:
    """Torch's build reads its compilers from the environment. With these, ccache serves any copy of the source."""
    launcher = "ccache " if shutil.which("ccache") else ""
    nvcc = os.environ.get("PYTORCH_NVCC") or launcher + shlex.quote(f"{cpp_extension.CUDA_HOME}/bin/nvcc")
    # Torch takes the C++ compiler for one word.
    script = generated("c++", f'#!/bin/sh\nexec {launcher}{os.environ.get("CXX", "c++")} "$@"\n')
    script.chmod(0o755)
    return {
        "CXX": str(script.resolve()),
        "PYTORCH_NVCC": f"bash {shlex.quote(str(ROOT / 'csrc' / 'strict_nvcc.sh'))} {nvcc}",
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_NOHASHDIR": "1",
    }


def library() -> Extension:
    if NO_CUDA:
        print(f"torchops: building for the CPU only, because {NO_CUDA}", file=sys.stderr)
    elif not torch.cuda.is_available() and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    extension = cpp_extension.CppExtension if NO_CUDA else cpp_extension.CUDAExtension
    return extension(
        "torchops._C",
        [str(path) for path in translation_units()],
        depends=[str(path) for path in files(".h", ".cuh", ".cpp")],
        include_dirs=[str(ROOT / "csrc")],
        define_macros=[] if NO_CUDA else [("TORCHOPS_CUDA", None)],
        libraries=[] if NO_CUDA else ["cublas", "cublasLt"],
        # at::parallel_for is a header, and runs on one thread without OpenMP.
        extra_compile_args={
            "cxx": ["-O3", "-g0", "-fopenmp", "-fvisibility=hidden"],
            "nvcc": ["-O3", *([] if NO_CUDA else architecture_flags())],
        },
        extra_link_args=["-s"],
        py_limited_api=True,
    )


class Build(cpp_extension.BuildExtension):
    """Records beside the library what it was built for, which the loader checks before opening it."""

    def build_extensions(self) -> None:
        with mock.patch.dict(os.environ, compiler_variables()):
            super().build_extensions()

    def run(self) -> None:
        facts = {
            "torch": str(torch.__version__),
            "cuda": None if NO_CUDA else torch.version.cuda,
            "architectures": None if NO_CUDA else os.environ.get("TORCH_CUDA_ARCH_LIST") or "the GPUs present",
        }
        built = Path(self.get_ext_fullpath("torchops._C"))
        record = built.with_name("_build.json")
        # setuptools looks only at the sources' dates, which a change of torch leaves as they were.
        self.force = self.force or not record.exists() or not facts.items() <= json.loads(record.read_text()).items()
        super().run()
        # The id keeps one build's compiled graphs from being served to another.
        record.write_text(json.dumps({**facts, "id": hashlib.sha256(built.read_bytes()).hexdigest()[:16]}))


setup(
    ext_modules=[library()],
    cmdclass={"build_ext": Build},
    # The library only works with the torch that it was built against.
    install_requires=[f"torch=={torch.__version__.split('+')[0]}"],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
