"""The tensor maps by which the wgmma kernels load aligned operands."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from gpu import usable_capability
from layouts import make
from oracle import assert_multilinear

import torchops

CSRC = next(folder / "csrc" for folder in Path(__file__).parents if (folder / "csrc").is_dir())


def test_every_small_layout_gets_a_valid_map_or_none(tmp_path):
    program = tmp_path / "tensor_maps"
    source = Path(__file__).with_name("tensor_maps.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-I", CSRC, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    three_axes, four_axes, no_map = map(int, result.stdout.split())
    assert min(three_axes, four_axes, no_map) > 1000


def stored(shape, strides):
    """Small integers at these strides, whose products are exact. The gaps hold NaN, so a stray read shows."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.full((reach,), torch.nan, dtype=torch.bfloat16, device="cuda")
    offsets = torch.arange(reach, device="cuda").as_strided(shape, strides).unique()
    storage[offsets] = torch.randint(-1, 2, offsets.shape, device="cuda").to(storage.dtype)
    return storage.as_strided(shape, strides)


# The strides of a 3 x 4 batch of matrices of 190 x 120, whose last blocks are only partly filled.
STRIDES = {
    "one matrix": (0, 0, 120, 1),
    "outer axes": (4 * 190 * 120, 190 * 120, 120, 1),
    "outer axes with gaps": (9 * 200 * 128, 2 * 200 * 128, 128, 1),
    "inner axes": (4 * 120, 120, 12 * 120, 1),
    "inner and outer axes": (190 * 4 * 120, 120, 4 * 120, 1),
    "heads of a packed projection": (190 * 12 * 128, 128, 12 * 128, 1),
    "outer axes, by columns": (4 * 120 * 192, 120 * 192, 1, 192),
    "inner and outer axes, by columns": (120 * 4 * 192, 192, 1, 4 * 192),
    "no map: an outer stride is not whole lines": (4 * (190 * 120 + 8), 190 * 120 + 8, 120, 1),
    "no map: an inner stride does not divide the pitch": (190 * 488, 120, 488, 1),
    "no map: matrices overlap": (64 * 120, 16 * 120, 120, 1),
    "no map: lines overlap": (4 * 4096, 4096, 16, 1),
}


@pytest.mark.cuda
@pytest.mark.parametrize("layout", STRIDES)
def test_each_shape_of_map_loads_either_factor(layout):
    x = stored((3, 4, 190, 120), STRIDES[layout])
    # Without its batch axes in the other factor, they become more of M or N.
    for batch in [(3, 4), (3, 1), (1, 4), ()]:
        y = torch.randint(-1, 2, (*batch, 120, 136), device="cuda").to(x.dtype)
        expected = x.double() @ y.double()
        with torchops.routes("matmul.wgmma"):
            if usable_capability() == (9, 0):
                assert torchops.explain("matmul", x, y, quiet=True)["out"].route == "wgmma"
            assert torch.equal(torchops.matmul(x, y).double(), expected)
            assert torch.equal(torchops.matmul(y.mT, x.mT).double(), expected.mT)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["outer axes", "inner and outer axes"])
def test_the_sum_of_a_gradient_spans_the_axes_of_a_map(layout):
    x, y = stored((3, 4, 190, 120), STRIDES[layout]), make((120, 328), torch.bfloat16, "cuda")
    with torchops.routes("matmul.wgmma"):
        assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((3, 4, 190, 328), x.dtype, "cuda", "heads"))


def ragged_product():
    """A product whose left factor TMA loads, with a result that cuBLAS would write misaligned."""
    x, y = make((64, 1024, 128), torch.bfloat16, "cuda"), make((64, 128, 1001), torch.bfloat16, "cuda")
    if usable_capability() == (9, 0):
        assert torchops.explain("matmul", x, y, quiet=True)["out"].route == "wgmma"
    return x, y


@pytest.mark.cuda
def test_a_product_leaves_a_green_context_current():
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not green_contexts.SUPPORTED or usable_capability() != (9, 0):
        pytest.skip("needs green contexts and Hopper")
    x, y = ragged_product()
    expected = torchops.matmul(x, y)
    context = green_contexts.GreenContext.create(num_sms=32, device_id=torch.cuda.current_device())
    context.set_context()
    try:
        out = torchops.matmul(x, y)
        torch.cuda.synchronize()
    finally:
        context.pop_context()  # raises if another context is current
    assert torch.equal(out, expected)


@pytest.mark.cuda
def test_a_product_is_the_first_cuda_call_of_a_thread():
    x, y = ragged_product()
    expected = torchops.matmul(x, y)
    # The allocator keeps this block, so the thread reaches the tensor map without calling cudaMalloc.
    torch.empty_like(expected)
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(torchops.matmul, x, y).result()
    assert torch.equal(out, expected)
