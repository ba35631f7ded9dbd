"""Real builds, of a copy of the project whose C++ is cut down to a few lines."""

import json
import shutil
import sys
import zipfile

import pytest
import torch
from processes import ROOT, python

from build_support.toolkit import find_toolkit

SOURCES = {
    "torchops/__init__.py": '__version__ = "1.2.3"',
    "torchops/__main__.py": """
import ctypes, pathlib, torch
(library,) = pathlib.Path(__file__).parent.rglob("_C.abi3.so")
print("the answer is", ctypes.CDLL(str(library)).answer())
""",
    "csrc/strided/answer.cpp": "namespace strided { int answer() { return 42; } }",
    "csrc/strided/kernel.cu": "__global__ void kernel() {}",
    "csrc/ops/runtime/answer.cpp": """
namespace strided { int answer(); }
extern "C" [[gnu::visibility("default")]] int answer() { return strided::answer(); }
""",
}
# It counts the ranges of a parallel sum.
THREADED = """
#include <ATen/Parallel.h>
extern "C" [[gnu::visibility("default")]] int ranges() {
  return at::parallel_reduce(0, 1000, 1, 0, [](int64_t, int64_t, int) { return 1; }, std::plus<>());
}
extern "C" [[gnu::visibility("default")]] bool rethrows() try {
  at::parallel_for(0, 1000, 1, [](int64_t begin, int64_t) { TORCH_CHECK_VALUE(begin == 0, "a later range"); });
  return false;
} catch (const c10::ValueError&) {
  return true;
}
"""


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "build_support", project / "build_support")
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, project)
    for name, text in SOURCES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    (project / "csrc/ops/compat").mkdir()
    for name in ("csrc/strict_nvcc.sh", "csrc/ops/compat/clang_threads.h"):
        shutil.copy(ROOT / name, project / name)
    return project


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_each_compilers_loops_run_on_torchs_threads(project, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (project / "csrc/ops/runtime/threaded.cpp").write_text(THREADED)
    python("setup.py", "build_ext", "--inplace", cwd=project, CXX=compiler, TORCHOPS_CPU_ONLY="1")
    facts = json.loads((project / "torchops/_build.json").read_text())
    assert (facts["torch"], facts["cuda"]) == (torch.__version__, None)
    script = (
        "import ctypes, torch; torch.set_num_threads(3); library = ctypes.CDLL('torchops/_C.abi3.so')\n"
        "print('ranges', library.ranges(), 'rethrows', library.rethrows() & 1)"
    )
    assert "ranges 3 rethrows 1" in python("-c", script, cwd=project, OMP_NUM_THREADS="8")


def test_a_release_wheel_runs_where_it_is_unpacked_and_requires_no_torch(project, tmp_path):
    pytest.importorskip("auditwheel")
    if torch.version.cuda is None or not find_toolkit():
        pytest.skip("needs nvcc")
    python("-m", "build_support.wheel", sys.executable, cwd=project, TORCH_CUDA_ARCH_LIST="8.0")
    (wheel,) = project.glob(f"dist/torchops-1.2.3+cu{torch.version.cuda.split('.')[0]}-py3-none-manylinux*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    shutil.rmtree(project)
    assert "the answer is 42" in python("-m", "torchops", cwd=site)
    binding = "torch-{}.{}".format(*torch.__version__.split("."))
    assert {str(path.relative_to(site / "torchops/_prebuilt")) for path in site.rglob("*.so*")} == {
        "libtorchops_engine.so",
        f"{binding}/_C.abi3.so",
    }
    assert (site / "torchops/_prebuilt" / binding / "_build.json").exists()
    assert (site / "torchops/_prebuilt/torchops-1.2.3.tar.gz").exists()
    (metadata,) = site.glob("*.dist-info/METADATA")
    assert all("extra ==" in line for line in metadata.read_text().splitlines() if line.startswith("Requires-Dist"))
