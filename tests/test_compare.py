"""torchops.compare and its saved reports."""

import json
import random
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
    assert rows["matmul"].route == "/".join(s.route for s in torchops.explain("matmul", q, d.mT, quiet=True).steps)
    assert max(rows["matmul"].result_difference, rows["amax"].gradient_difference) < 1e-5
    assert (rows["sum"].rerouted, rows["sum"].reason, rows["sum"].stock_seconds) == (False, "nothing to gain", None)
    assert capsys.readouterr().out == f"{report}\n"

    report.save(tmp_path / "report.json")
    assert torchops.Report.load(tmp_path / "report.json") == report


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
