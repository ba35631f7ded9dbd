"""Which of a wheel's bindings is opened beside each torch."""

import json
import shlex

import pytest

from torchops._library import _find_library


@pytest.fixture
def package(tmp_path):
    package = tmp_path / "my packages" / "torchops"
    for minor, cuda in (("2.11", "13.0"), ("2.16", "13.2")):
        folder = package / "_prebuilt" / f"torch-{minor}"
        folder.mkdir(parents=True)
        (folder / "_build.json").write_text(json.dumps({"torch": f"{minor}.0+cu{cuda.replace('.', '')}", "cuda": cuda}))
    (package / "_prebuilt" / "torchops-1.0.tar.gz").touch()
    return package


@pytest.mark.parametrize(
    ("version", "cuda", "minor"),
    [("2.11.0+cu130", "13.0", "2.11"), ("2.16.0+cu130", "13.0", "2.16"), ("2.16.1", "13.2", "2.16")],
)
def test_a_binding_serves_the_releases_of_its_minor_version(package, version, cuda, minor):
    assert _find_library(package, version, cuda) == package / "_prebuilt" / f"torch-{minor}" / "_C.abi3.so"


@pytest.mark.parametrize(
    ("version", "cuda"),
    [
        ("2.12.0+cu130", "13.0"),
        ("2.1.0+cu130", "13.0"),
        ("2.11.0+cu128", "12.8"),
        ("2.11.0+cpu", None),
        ("2.11.0", None),
        ("2.16.0.dev20261001+cu132", "13.2"),
        ("2.11.0a0+git1234567", "13.0"),
    ],
)
def test_another_torch_gets_the_command_that_builds_for_it(package, version, cuda):
    with pytest.raises(ImportError, match=r"is for torch 2\.11 with CUDA 13, 2\.16 with CUDA 13, but") as refusal:
        _find_library(package, version, cuda)
    command = shlex.split(str(refusal.value).split("for it with: ")[1])
    assert (command[:2], command[-1]) == (["pip", "install"], str(package / "_prebuilt" / "torchops-1.0.tar.gz"))


def test_a_checkout_that_has_not_been_built_says_so(tmp_path):
    with pytest.raises(ImportError, match="make build"):
        _find_library(tmp_path, "2.11.0", None)
