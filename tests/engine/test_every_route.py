"""Each route in the engine's lists is reached, gives right values, and can be left out."""

from itertools import islice

import pytest
import torch
from every_route import cases, check, takes
from gpu import usable_capability
from processes import PACKAGE, ROOT, python

import torchops
from torchops.diagnostics.routes import route_names

ON_THE_CPU = ["matmul.blas", "matmul.reference", "reduce.loops", "solve.vendor", "solve.blocked", "solve_grad.product"]
ON_THE_CPU += ["factor.blocked", "factor.vendor", "matmul_max.chunks", "matmul_max_grad.loops", "loss.loops"]
ON_THE_CPU += ["factor.staged", "small.loops", "small.vendor"]
ON_A_GPU = [route for route in route_names() if route not in ("reduce.loops", "solve.vendor", "small.loops")]
LEAVABLE = [name[1:] for name in torch.ops.torchops._route_settings() if name.startswith("-")]


@pytest.mark.parametrize("route", ON_A_GPU)
def test_the_problems_reach_it(route):
    assert len(list(islice(cases(route, "H100"), 10))) == 10


@pytest.mark.cuda
@pytest.mark.parametrize("route", ON_A_GPU)
def test_its_values_on_a_gpu(route):
    chosen = list(islice(cases(route, "cuda"), 60))
    if not chosen and usable_capability() != (9, 0):
        pytest.skip("this GPU does not have the route")
    assert chosen
    for case, _ in chosen:
        check(route, case, "cuda")


@pytest.mark.parametrize("route", ON_THE_CPU)
def test_its_values_on_the_cpu(route):
    small = (case for case, _ in cases(route, "cpu") if sum(t.numel() for t in case.inputs("meta")) < 100_000)
    chosen = list(islice(small, 12))
    assert chosen
    for case in chosen:
        check(route, case, "cpu")


def test_the_check_sees_one_wrong_element(monkeypatch):
    def off_by_one(x, y):
        out = torch.matmul(x, y)
        return out + (torch.arange(out.numel()) == 5).view(out.shape)

    monkeypatch.setattr(torchops, "matmul", off_by_one)
    case = next(case for case, _ in cases("matmul.blas", "cpu") if "float32" in case.name and "@" in case.name)
    with pytest.raises(AssertionError, match="wrong in result 0"):
        check("matmul.blas", case, "cpu")


@pytest.mark.parametrize("route", LEAVABLE)
def test_it_can_be_left_out(route):
    for case, _ in islice(cases(route, "H100"), 10):
        with torchops.routes(f"-{route}"):
            plan = torchops.explain(lambda *xs, case=case: case.call(torchops, *xs), *case.inputs("meta"), quiet=True)
        assert plan.steps
        assert not takes(route, plan), case.name


def test_the_ablation_finds_the_workloads_that_a_route_takes():
    output = python("benchmarks/ablate.py", "reduce.rows", "--sweep", 3, CUDA_VISIBLE_DEVICES="")
    assert int(output.split("reduce.rows")[1].split()[0]) >= 3


def test_two_builds_are_timed_in_turn():
    output = python(
        "benchmarks/compare_builds.py", PACKAGE.parent, PACKAGE.parent, "solve", "--sweep", 1, "--rounds", 2
    )
    assert output.count(" us -> ") == 1
    assert "solve: geometric mean" in output
    assert "holds no built" in python("benchmarks/compare_builds.py", PACKAGE.parent, ROOT / "docs", status=2)
