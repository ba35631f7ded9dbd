"""torchops.compare and its saved reports."""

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
    assert lines[0].startswith(f"{report.speedup:.2f}x on ")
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


def test_reports_of_every_format_version_open(tmp_path):
    path = Path(__file__).with_name("report_v1.json")
    report = torchops.Report.load(path)
    assert [row.operator for row in report.rows] == [row["operator"] for row in json.loads(path.read_text())["rows"]]
    assert report.rows[0].operator in str(report)
    (tmp_path / "future.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="its version is 99"):
        torchops.Report.load(tmp_path / "future.json")
