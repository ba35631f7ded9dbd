"""torchops.compare and its saved reports."""

import copy
import dataclasses
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layouts import make

import torchops
from torchops.diagnostics.spread import spread


def test_a_step_is_run_both_ways_from_one_random_state(device, tmp_path, capsys):
    q, d = (make(shape, torch.float32, device).requires_grad_() for shape in ((8, 1, 16, 32), (1, 24, 40, 32)))

    def step():
        noisy = F.dropout(q) * random.random() * np.random.rand()
        loss = sum((noisy @ d.mT).amax(-1).sum() for _ in range(2))
        return {"loss": loss, "grads": torch.autograd.grad(loss, (q, d))}

    state = torch.get_rng_state()
    report = torchops.compare(step, repeats=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert report.difference < 1e-5
    assert report.torchops_peak_bytes < report.stock_peak_bytes
    rows = {row.operator: row for row in report.rows}
    assert (rows["matmul"].calls, rows["matmul"].shapes) == (2, "float32 [8, 1, 16, 32] [1, 24, 32, 40]")
    assert rows["matmul"].route == "copy/copy/" + "/".join(
        s.route for s in torchops.explain("matmul", q, d.mT, quiet=True).steps
    )
    assert max(rows["matmul"].result_difference, rows["amax"].gradient_difference) < 1e-5
    assert (rows["sum"].rerouted, rows["sum"].reason, rows["sum"].stock_seconds) == (False, "nothing to gain", None)
    assert capsys.readouterr().out == f"{report}\n"

    report.save(tmp_path / "report.json")
    assert torchops.Report.load(tmp_path / "report.json") == report


def test_the_verdict_comes_first_and_a_tiny_tensor_does_not_sway_it(device):
    x, y = (make(shape, torch.float32, device).requires_grad_() for shape in ((8, 1, 16, 32), (24, 32, 40)))

    def step():
        scores = x @ y
        loss = scores.softmax(-1).amax(-1).sum()
        dx, dy, dscores = torch.autograd.grad(loss, (x, y, scores))
        return {"grads": [dx, dy], "all rounding error": dscores.sum(-1) * torch.arange(16, device=device)}

    report = torchops.compare(step, repeats=1, quiet=True)
    assert report.difference < 1e-4
    assert report.stock_difference == 0
    assert 0 < report.covered_share < 1
    assert any("softmax" in name for name, _ in report.uncovered)
    assert (report.gpu_busy_share is None) == (device == "cpu")
    lines = str(report).splitlines()
    assert lines[0] == f"{report.speedup:.2f}x, with no spread to judge it by"
    assert re.fullmatch(r"left with stock: \d+ sum \(nothing to gain\)", lines[-1])


def test_the_difference_is_over_all_tensors_and_names_the_worst():
    def step():
        on = "torchops" in torch.ones(2, requires_grad=True).amax().grad_fn.name()
        return {"big": torch.tensor([3.0, 4 + 0.05 * on]), "tiny": [torch.tensor(1e-8 * (1 + on))]}

    report = torchops.compare(step, repeats=1, quiet=True)
    assert (report.difference, report.worst_difference) == pytest.approx((0.01, 0.01), rel=1e-4)
    assert report.worst_tensor == "result['big']"


def test_a_compiled_step_is_compiled_for_each_side(device):
    x, y = (make(shape, torch.float32, device).requires_grad_() for shape in ((300, 1, 3, 3), (200, 3, 3)))
    loss = torch.compile(lambda: (x @ y).square().sum())
    with torchops.override():
        loss()
    report = torchops.compare(lambda: torch.autograd.grad(loss(), (x, y)), repeats=1, quiet=True)
    assert report.compiled
    assert report.difference < 1e-5
    assert [(row.operator, row.route) for row in report.rows if row.rerouted] == [("matmul", "compiled")]
    assert report.torchops_peak_bytes < report.stock_peak_bytes


def test_a_real_difference_shows():
    x = torch.ones(2, 70000, dtype=torch.float16, requires_grad=True)
    report = torchops.compare(lambda: torch.autograd.grad(x.amax(1).sum(), x), repeats=1, quiet=True)
    assert report.difference == report.rows[0].gradient_difference == float("inf")


@pytest.mark.parametrize("version", [1, 2])
def test_reports_of_every_format_version_open_whole(version, tmp_path):
    path = Path(__file__).with_name(f"report_v{version}.json")
    stored, report = json.loads(path.read_text()), torchops.Report.load(path)
    report.save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    assert (stored.pop("format_version"), again["format_version"]) == (version, 3)
    for old, new in zip(stored.pop("rows"), again["rows"], strict=True):
        assert old.items() <= new.items()
    assert stored.items() <= again.items()
    assert report.rows[0].operator in str(report)
    assert "no spread" in str(report)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 99}', "its version is 99"),
        ('{"format_version": 2}', "does not have the fields"),
        ('{"format_version": 3, "rows": [{}]}', "does not have the fields"),
    ],
)
def test_another_file_is_refused(text, message, tmp_path):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        torchops.Report.load(tmp_path / "other.json")


@pytest.mark.parametrize(
    ("stock", "ours", "rerouted", "headline"),
    [
        ((4, 5, 6), (1, 2, 2), True, "a gain: 2.50x as fast as stock (spread 2.00x to 6.00x)"),
        ((1, 2, 2), (4, 5, 5), True, "a loss: 0.40x as fast as stock (spread 0.20x to 0.50x)"),
        ((4, 5, 6), (3, 4, 5), True, "no clear gain: 1.25x is within the noise (spread 0.80x to 2.00x)"),
        ((4, 5, 6), (1, 2, 2), False, "no gain: no call was rerouted, so the measured 2.50x is noise"),
    ],
)
def test_a_gain_is_claimed_only_beyond_the_spread(stock, ours, rerouted, headline):
    old = torchops.Report.load(Path(__file__).with_name("report_v2.json"))
    rows = tuple(row for row in old.rows if rerouted or not row.rerouted)
    times = {"stock_times": stock, "torchops_times": ours, "stock_seconds": stock[1], "torchops_seconds": ours[1]}
    assert str(dataclasses.replace(old, rows=rows, **times)).startswith(headline)


@pytest.mark.parametrize("repeats", [5, 8, 20])
def test_the_spread_seldom_misses_the_true_speedup(repeats):
    """It is a 99% interval, so 25 misses in 1000 are over four standard deviations too many."""
    times = np.random.default_rng(0).lognormal(sigma=0.3, size=(1000, 2, repeats)).tolist()
    bounds = [spread([2 * t for t in stock], ours) for stock, ours in times]
    assert sum(not low <= 2 <= high for low, high in bounds) < 25


def test_one_slow_run_among_many_hides_no_gain():
    assert spread([2.0] * 15, [1.0] * 14 + [50.0]) == (2, 2)


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.keys = torch.nn.BatchNorm1d(16), torch.nn.Parameter(torch.randn(6, 16, 10))

    def forward(self, x, scale=1.0):
        return (self.norm(x).view(4, 1, -1, 16) @ self.keys).amax(-1) * scale


@pytest.mark.parametrize("spelling", [lambda m: m, lambda m: m.forward, lambda m: lambda x, scale: m(x, scale)])
def test_a_model_is_given_a_backward_and_keeps_its_gradients(spelling, device):
    model, x = Scorer().to(device), torch.randn(32, 16, device=device, requires_grad=True)
    model.keys.grad = grad = torch.ones_like(model.keys)
    report = torchops.compare(spelling(model), x.sin(), scale=2.0, repeats=2, quiet=True)
    assert report.difference < 1e-5
    assert (report.stock_difference, len(report.stock_times), len(report.torchops_times)) == (0, 2, 2)
    assert next(row for row in report.rows if row.operator == "amax").gradient_difference < 1e-5
    assert model.keys.grad is grad
    assert (grad.unique().tolist(), model.norm.weight.grad, x.grad) == ([1], None, None)


def test_a_models_gradients_are_compared_and_its_buffers_left_alone():
    class Skewed(Scorer):
        def forward(self, x):
            on = "torchops" in torch.ones(2, requires_grad=True).amax().grad_fn.name()
            nothing = (self.keys - self.keys.detach()).sum()
            return {"loss": super().forward(x).mean() + on * nothing, "not trained": x.floor_divide(2)}

    model = Skewed()
    model.register_buffer("broadcast", torch.ones(1).expand(3))
    report = torchops.compare(model, torch.randn(32, 16, requires_grad=True), repeats=1, quiet=True)
    assert report.worst_tensor == "result['grad']['keys']"
    assert report.difference > 0.1
    assert model.norm.num_batches_tracked == 0


def test_a_function_of_inputs_may_run_its_own_backward():
    def step(x):
        loss = x.amax(1).square().sum()
        return loss, torch.autograd.grad(loss, x)

    assert torchops.compare(step, torch.randn(4, 5, requires_grad=True), repeats=1, quiet=True).difference == 0


@pytest.mark.parametrize(
    ("result", "why"),
    [(None, "the step returns nothing"), ([object()], "compare cannot look inside the object that the step returns")],
)
def test_it_says_why_no_answer_was_checked(result, why):
    report = torchops.compare(lambda: result, repeats=1, quiet=True)
    assert (report.difference, report.unchecked) == (None, why)
    assert f"no answer was checked, because {why}" in str(report)


@pytest.mark.parametrize("convert", [torch.Tensor.item, torch.Tensor.numpy])
def test_numbers_and_arrays_are_compared(convert):
    def step():
        return convert(torch.tensor(2.0 + ("torchops" in torch.ones(2, requires_grad=True).amax().grad_fn.name())))

    assert torchops.compare(step, repeats=1, quiet=True).difference == 0.5


@pytest.mark.parametrize("through_data", [False, True])
def test_a_step_that_trains_is_noticed_and_still_compared(through_data, device):
    model, x = Scorer().to(device), torch.randn(32, 16, device=device)
    optimizer = torch.optim.SGD([model.keys], 0.5, fused=True)

    def step():
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        model.keys.data.sub_(model.keys.grad, alpha=0.5) if through_data else optimizer.step()
        return loss

    once = model.keys.detach() - 0.5 * torch.autograd.grad(model(x).square().mean(), model.keys)[0]
    report = torchops.compare(step, repeats=1, quiet=True)
    assert (report.changed_weights, report.stock_difference) == (1, 0)
    assert report.difference < 1e-5
    assert "the step changes its own weights" in str(report)
    torch.testing.assert_close(model.keys.detach(), once)


def test_a_step_that_drifts_is_not_held_against_torchops():
    x = torch.ones(3, requires_grad=True)
    report = torchops.compare(lambda: (x.amax().backward(), x.grad), repeats=1, quiet=True)
    assert report.changed_weights == 0
    assert "two runs of stock disagree" in str(report)


def test_each_of_the_programs_calls_counts_once():
    x = torch.randn(5, 8, 8, requires_grad=True)
    report = torchops.compare(lambda t: torch.linalg.lu(t @ t).U, x, only="products", repeats=1, quiet=True)
    assert str(report).endswith(
        "left with stock: 1 linalg_lu (torchops has no such operator); 1 matmul (nothing to gain)"
    )
    assert sum(row.calls for row in report.rows if (row.operator, row.made_by) == ("bmm", "backward")) == 2


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.func.hessian, lambda f: torch.vmap(torch.func.grad(f))],
    ids=["grad", "hessian", "vmap"],
)
def test_a_function_that_torch_func_differentiates(transform):
    function = transform(lambda a: torch.linalg.det(a).square().sum())
    report = torchops.compare(function, torch.randn(2, 3, 3), repeats=1, quiet=True)
    assert report.difference < 1e-5
    assert any(row.rerouted for row in report.rows)


def test_the_row_of_a_log_determinant_is_not_about_its_sign():
    a = (torch.randn(50, 3, 3) + 5 * torch.eye(3)).requires_grad_()
    (row,) = [row for row in torchops.compare(torch.logdet, a, repeats=1, quiet=True).rows if row.rerouted]
    assert 0 < row.result_difference < 1e-5
    assert row.gradient_difference < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_row_is_measured_on_the_values_that_the_call_was_given(dtype):
    x = torch.randn(500, 5, 5, dtype=dtype)
    definite = x @ x.mT + torch.eye(5)

    def step():
        workspace = definite.clone()
        inverse = torch.linalg.inv(workspace[77:, 1:4, 1:4])
        workspace.zero_()
        return inverse

    (row,) = [row for row in torchops.compare(step, repeats=1, quiet=True).rows if row.rerouted]
    assert 0 < row.result_difference < 100 * torch.finfo(dtype).eps


class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.layer = torch.nn.utils.spectral_norm(torch.nn.Linear(8, 8))

    def forward(self, x):
        self.mean = self.mean + x.detach().mean(0)
        return self.layer(F.leaky_relu(x, inplace=True) - self.mean)


@pytest.mark.parametrize("spelling", [lambda m: [m], lambda m: [lambda x: m(x)], lambda m: [lambda net, x: net(x), m]])
@pytest.mark.parametrize("is_computed", [False, True])
def test_each_run_of_a_model_starts_from_its_inputs_and_buffers(spelling, is_computed, device):
    model, x = Centred().to(device), 2 * torch.randn(5, 8, device=device, requires_grad=is_computed)
    before = copy.deepcopy([model.state_dict(), x.detach()])
    report = torchops.compare(*spelling(model), x, repeats=1, quiet=True)
    assert report.stock_difference == 0
    assert report.difference < 1e-5
    torch.testing.assert_close([model.state_dict(), x], before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_input_that_is_mapped_for_reading_is_not_written_to(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.0, np.nan]))
    x = torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert torchops.compare(torch.nansum, x, repeats=1, quiet=True).difference == 0


@pytest.mark.parametrize("mode", ["r", "complete"])
def test_a_call_that_torch_cannot_differentiate_is_measured_without_its_gradient(mode):
    a = torch.randn(6, 4, 3, requires_grad=True)
    (row,) = torchops.compare(lambda: torch.linalg.qr(a, mode).R, repeats=1, quiet=True).rows
    assert 0 < row.result_difference < 1e-5
    assert row.gradient_difference is None
