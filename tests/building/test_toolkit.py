"""Which CUDA toolkit a build takes, and what it says when there is none."""

import sys

import pytest
import torch
from torch.utils import cpp_extension

from build_support import toolkit

WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"


def make_toolkit(home, release, headers=("cccl", "cublas_v2.h")):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.88'\n")
    nvcc.chmod(0o755)
    for header in headers:
        (home / "include" / header).mkdir(parents=True)
    return home


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it to describe a machine, whose toolkit is in `cuda` and whose packages are in `build` and `site`."""

    def describe(cuda="13.0", nvcc=None, gpu=True):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", nvcc and str(make_toolkit(tmp_path / "cuda", nvcc)))
        standard = [entry for entry in sys.path if "-packages" not in entry]
        monkeypatch.setattr(sys, "path", [str(tmp_path / "build"), str(tmp_path / "site"), *standard])

    monkeypatch.delenv("TORCHOPS_CPU_ONLY", raising=False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return describe


@pytest.mark.parametrize(("cuda", "nvcc"), [("13.0", "13.0"), ("13.2", "13.0"), ("12.8", "12.5"), ("12.6", "12.10")])
def test_the_machines_toolkit_comes_first(machine, tmp_path, cuda, nvcc):
    machine(cuda, nvcc)
    make_toolkit(tmp_path / "site/nvidia/cu13", "13.0")
    assert toolkit.choose_toolkit() == tmp_path / "cuda"
    assert toolkit.borrowed_folders(tmp_path / "cuda") == []
    assert toolkit.compiler_wheels() == []


@pytest.mark.parametrize("nvcc", [None, "12.8", "14.0"])
def test_without_a_matching_nvcc_the_wheels_are_asked_for_and_then_used(machine, tmp_path, nvcc):
    machine("13.2", nvcc)
    assert toolkit.compiler_wheels() == [f"{WHEELS}==13.2.*"]
    compiler = make_toolkit(tmp_path / "build/nvidia/cu13", "13.2", headers=["cccl"])
    (tmp_path / "site/nvidia/cu13").mkdir(parents=True)
    assert toolkit.choose_toolkit() == compiler
    assert toolkit.borrowed_folders(compiler) == [tmp_path / "site/nvidia/cu13"]


def test_the_wheels_have_the_version_that_torch_pinned(machine, tmp_path):
    machine()
    record = tmp_path / "site/cuda_toolkit-13.0.2.dist-info/METADATA"
    record.parent.mkdir(parents=True)
    record.write_text("Name: cuda-toolkit\nVersion: 13.0.2\n")
    assert toolkit.compiler_wheels() == [f"{WHEELS}==13.0.2"]


def test_the_wheel_of_nvcc_is_not_enough(machine, tmp_path):
    machine()
    make_toolkit(tmp_path / "site/nvidia/cu13", "13.0", headers=["cublas_v2.h"])
    assert toolkit.compiler_wheels() == [f"{WHEELS}==13.0.*"]


@pytest.mark.parametrize("wanted_by", ["a GPU", "an architecture"])
@pytest.mark.parametrize(
    ("cuda", "nvcc", "remedy"),
    [
        ("13.0", None, f"pip install '{WHEELS}==13.0.*'"),
        ("12.8", "13.0", "Install a CUDA 12 toolkit"),
        ("12.8", "12.4", "12.5 or newer"),
    ],
)
def test_cuda_is_never_left_out_unasked(machine, monkeypatch, wanted_by, cuda, nvcc, remedy):
    machine(cuda, nvcc, gpu=wanted_by == "a GPU")
    if wanted_by == "an architecture":
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    with pytest.raises(SystemExit, match="TORCHOPS_CPU_ONLY=1") as stop:
        toolkit.choose_toolkit()
    assert remedy in str(stop.value)
    monkeypatch.setenv("TORCHOPS_CPU_ONLY", "1")
    assert (toolkit.choose_toolkit(), toolkit.compiler_wheels()) == (None, [])


@pytest.mark.parametrize(("cuda", "reason"), [(None, "has no CUDA support"), ("12.8", "there is no nvcc")])
def test_without_a_gpu_a_build_for_the_cpu_says_why(machine, capsys, cuda, reason):
    machine(cuda, gpu=False)
    assert (toolkit.choose_toolkit(), toolkit.compiler_wheels()) == (None, [])
    assert reason in capsys.readouterr().err
