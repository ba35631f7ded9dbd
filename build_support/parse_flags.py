"""Writes the torch layer's units, and prints the flags, one to a line, with which a tool can parse csrc's C++."""

import sysconfig

from torch.utils import cpp_extension

from build_support.library import torch_units
from build_support.toolkit import borrowed_folders, find_toolkit, remedy

if __name__ == "__main__":
    if not (toolkit := find_toolkit()):
        raise SystemExit(f"torchops: CUDA's headers were not found. {remedy()}")
    torch_units(cuda=True)
    cuda = [home / "include" for home in (toolkit, *borrowed_folders(toolkit))]
    folders = [*cpp_extension.include_paths(), *cuda, sysconfig.get_path("include")]
    print("-DTORCHOPS_CUDA", "-Icsrc", *(f"-isystem{folder}" for folder in folders), sep="\n")
