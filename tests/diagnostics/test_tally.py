"""What `run` and `compare` count as a program's calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import linalg

import torchops
from torchops.diagnostics.run import listing
from torchops.diagnostics.tally import Tally
from torchops.diagnostics.uncovered import REASON


def count(program):
    tally = Tally()
    with tally.counting(), torchops.override():
        program()
    return tally


def counts(tally, made_by):
    return {call.operator: call.calls for by, call in tally.calls if by == made_by}


def test_a_matmul_is_not_counted_again_in_its_backward(device):
    x = torch.randn(5, 8, 8, device=device, requires_grad=True)
    tally = count(lambda: [(x @ x).backward(x.detach()) for _ in range(3)])
    assert (counts(tally, "program"), counts(tally, "backward")) == ({"matmul": 3}, {"bmm": 6})
    assert "bmm" not in listing(tally.calls)
    assert listing(tally.calls).endswith("rerouted 0 of 3 calls")


def test_what_is_rerouted_in_stocks_backward_is_listed_apart():
    x = torch.randn(5, 8, 8, requires_grad=True)
    text = listing(count(lambda: (x @ x).backward(torch.ones(()).expand_as(x))).calls)
    assert "torchops  bmm (backward)" in text
    assert text.endswith("rerouted 0 of 1 calls; also 2 of 2 within backward passes")


@pytest.mark.cuda
def test_a_compiled_matmul_is_not_counted_again_as_inductors_call():
    x = torch.randn(8, 512, 512, device="cuda")
    text = listing(count(lambda: torch.compile(lambda t: t @ t)(x)).calls)
    assert "bmm" not in text
    assert text.endswith("rerouted 0 of 0 calls, and rewrote 0 of 1 in compiled graphs")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (linalg.lu, "linalg_lu"),
        (linalg.ldl_factor, "linalg_ldl_factor_ex"),
        (torch.geqrf, "geqrf"),
        (lambda a: torch.orgqr(a, a[:, 0]), "linalg_householder_product"),
        (lambda a: torch.cross(a, a.mT, dim=-1), "linalg_cross"),
        (lambda a: torch.cdist(a, a, 1), "_cdist_forward"),
    ],
)
def test_linear_algebra_that_is_not_covered_is_listed(function, name, device):
    a, results = torch.randn(4, 3, 3, device=device), []

    def program():
        with ThreadPoolExecutor(1) as pool:
            results.extend([pool.submit(function, a).result(), torch.inference_mode()(function)(a)])

    ((_, call),) = count(program).calls
    assert (call.operator, call.reason, call.calls) == (name, REASON, 2)
    assert call.shapes.startswith("float32 [4, 3, 3]")
    torch.testing.assert_close(results, [function(a)] * 2, rtol=0, atol=0)
    (step,) = torchops.explain(function, a, quiet=True).forward
    assert str(step) == f"{name} {call.shapes}: stock ({REASON})"


def test_counting_leaves_nothing_behind_when_the_backward_raises():
    before = torch.autograd._engine_run_backward, torch._C._dispatch_dump("aten::geqrf")
    with pytest.raises(RuntimeError, match="does not require grad"):
        count(torch.ones(()).backward)
    assert (torch.autograd._engine_run_backward, torch._C._dispatch_dump("aten::geqrf")) == before


def test_the_compiler_neither_sees_the_counting_nor_is_counted():
    x = torch.randn(3, 3, requires_grad=True)

    def step():
        (x.sin() + torch.geqrf(x.detach())[0]).backward(x.detach())

    def frames():
        torch.compiler.reset()
        before = torch._dynamo.utils.counters["frames"]["total"]
        torch.compile(step, backend="eager")()
        return torch._dynamo.utils.counters["frames"]["total"] - before

    frames()
    seen = []
    assert counts(count(lambda: seen.append(frames())), "program") == {"geqrf": 1}
    assert seen == [frames()]


def test_a_long_run_of_new_shapes_stays_small(monkeypatch):
    monkeypatch.setattr("torchops.diagnostics.tally._CAPACITY", 4)
    tally = count(lambda: [torch.ones(n, requires_grad=True).amax().backward() for n in range(1, 11)])
    assert [call.calls for _, call in tally.calls] == [1, 1, 1, 1, 6]
