from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchops
from torchops.switch.swaps import Trial

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "large: needs tens of gigabytes of GPU memory")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        *(("cpu", name) for name in ("auto", "reference", "cuda_plans")),
        *(
            pytest.param(("cuda", name), marks=pytest.mark.cuda)
            for name in ("auto", "reference", "vendor", "kernels", "mma", "warp", "dmma", "shallow", "gemv")
        ),
    ],
    ids="-".join,
)
def routed_device(request):
    """Each device under each setting of the routes switch."""
    device, name = request.param
    with torchops.routes(name):
        yield device


@pytest.fixture(params=["auto", "reference"])
def either_route(request, device):
    """Each device with the planner's choice and with the reference route."""
    with torchops.routes(request.param):
        yield device


@pytest.fixture
def gpu_rules(device):
    """Each device, with the switch's rules for a GPU."""
    with torchops.routes("cuda_plans") if device == "cpu" else nullcontext():
        yield device


@pytest.fixture
def any_gain(monkeypatch):
    """The compiled switch takes whatever is safe, however little it gains, so small tensors reach our operators."""
    judge = Trial.judge

    def taking(*args, **kwargs):
        swap = judge(*args, **kwargs)
        swap.taken |= swap.reason.startswith(
            ("nothing to gain", "it would take more memory", "torchops has no kernel for this size")
        )
        return swap

    monkeypatch.setattr(Trial, "judge", taking)


@pytest.fixture
def allow_tf32():
    """Call it to allow TF32 for the rest of the test."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    yield lambda: setattr(matmul, "fp32_precision", "tf32")
    matmul.fp32_precision = before


@pytest.fixture(
    params=[
        *(("cpu", name) for name in ("auto", "small.loops", "vendor")),
        *(pytest.param(("cuda", name), marks=pytest.mark.cuda) for name in ("auto", "small.subwarp", "small.block")),
    ],
    ids="-".join,
)
def tier(request):
    """Forcing `loops` runs the code of the GPU's larger tiers on the CPU."""
    with torchops.routes(request.param[1]):
        yield request.param[0]


@pytest.fixture
def own_code(device):
    """Each device, with no order left to LAPACK."""
    with torchops.routes("small.loops" if device == "cpu" else "auto"):
        yield device
