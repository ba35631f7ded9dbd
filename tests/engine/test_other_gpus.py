"""Plans for GPUs that are not present fit them and make sense."""

from functools import partial

import pytest
import torch
from gpu import usable_capability
from layouts import FLOATING, meta

import torchops
from torchops.bench.sweep import random_workloads
from torchops.bench.workloads import WORKLOADS

# The most shared memory for a block, in KiB, from the CUDA programming guide's table of compute capabilities.
SHARED = {"T4": 64, "A100": 163, "L4": 99, "RTX 4090": 99, "H100": 227, "H20": 227, "B200": 227, "RTX 5090": 99}
SLOW_FP64 = ["T4", "L4", "RTX 4090", "H20", "RTX 5090"]


def plan(gpu, *operands, op="matmul"):
    return torchops.explain(op, *operands, device=gpu, quiet=True)


def test_every_known_gpu_is_tested():
    assert sorted(torch.ops.torchops._gpu_names()) == sorted(SHARED)


@pytest.mark.parametrize("gpu", SHARED)
def test_every_plan_fits_the_device(gpu):
    most_shared = 0
    for workload in [*WORKLOADS, *random_workloads(80, 5)]:
        inputs = workload.inputs("meta")
        steps = plan(gpu, *inputs, op=partial(workload.call, torchops)).steps
        routes = {step.route for step in steps}
        missing = {"reference"} | ({"mma", "warp"} if gpu == "T4" else set())
        if gpu not in ("H100", "H20"):
            missing.add("wgmma")
        if gpu != "H100":
            missing |= {"dmma", "warp"} if inputs[0].itemsize > 2 else set()
        assert not routes & missing, workload.name
        moved = sum(t.numel() * t.itemsize for t in (*inputs, workload.call(torchops, *inputs)))
        assert max(step.scratch_bytes for step in steps) <= 8 * moved + 2**26, workload.name
        most_shared = max(most_shared, *(step.shared_bytes for step in steps))
    assert 48 * 1024 < most_shared <= SHARED[gpu] * 1024


@pytest.mark.parametrize("gpu", SHARED)
def test_the_plain_cases_keep_their_routes(gpu):
    for dtype in FLOATING:
        dense = plan(gpu, *[meta(2048, 2048, dtype=dtype)] * 2)
        assert ({step.route for step in dense.steps}, dense.copied_bytes) == ({"blas"}, 0)
    rotations = plan(gpu, *[meta(10**6, 3, 3, dtype=torch.float32)] * 2)
    assert not {step.route for step in rotations.steps} & {"blas", "reference"}


@pytest.mark.parametrize("gpu", SLOW_FP64)
def test_slow_fp64_is_not_taken_from_torch_to_save_a_copy(gpu):
    x, y = meta(64, 512, 8, 512, dtype=torch.float64).transpose(1, 2), meta(64, 8, 512, 512, dtype=torch.float64)
    verdicts = [
        plan(name, x[..., :128, :], y, op=torch.no_grad()(torch.matmul)).forward[0].route for name in ("H100", gpu)
    ]
    assert verdicts == ["torchops", "stock"]


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"RTX 4090.*not for GTX 1080"):
        plan("GTX 1080", meta(4, 4), meta(4, 4))
    assert str(plan("L4", meta(4, 4), meta(4, 4))).startswith("plan for cuda (L4)")


@pytest.mark.cuda
def test_an_h100_describes_itself_as_its_published_figures_do():
    if torch.cuda.get_device_name() != "NVIDIA H100 80GB HBM3" or usable_capability() != (9, 0):
        pytest.skip("needs an H100 SXM, and a build for it")
    for workload in [*WORKLOADS, *random_workloads(100, 5)]:
        own, known = (
            plan(gpu, *workload.inputs("meta"), op=partial(workload.call, torchops)) for gpu in ("cuda", "H100")
        )
        assert own.steps == known.steps, workload.name
