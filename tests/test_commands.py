"""The package as a user meets it: importing, the command line and the examples."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchops
from torchops.bench.chart import draw
from torchops.bench.sweep import random_workloads

ROOT = Path(__file__).parents[1]


def python(*arguments, status=0, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def test_importing_leaves_cuda_alone_and_reads_the_routes_switch():
    code = (
        "import torch, torchops; assert not torch.cuda.is_initialized(); torchops.explain('mm', *torch.ones(2, 3, 3))"
    )
    assert "out: reference" in python("-c", code, TORCHOPS_ROUTES="reference")


def test_a_library_built_for_another_torch_is_refused(tmp_path):
    package = shutil.copytree(Path(torchops.__file__).parent, tmp_path / "torchops")
    (package / "_build.json").write_text(json.dumps({"torch": "2.3.4"}))
    message = python("-c", "import torchops", status=1, cwd=tmp_path)
    assert f"built for torch 2.3.4, but torch {torch.__version__} is installed" in message
    assert "pip install --no-build-isolation" in message


def test_info():
    assert f"torch        {torch.__version__}" in python("-m", "torchops", "info")


def test_run_passes_arguments_and_status_and_lists_the_calls(tmp_path):
    (tmp_path / "helper.py").write_text("import torch\nx = torch.ones(3, 1, 4, 4)")
    script = tmp_path / "my script.py"
    script.write_text(
        "import sys\nfrom helper import x\nx @ x.transpose(0, 1), x.sum()\nprint(sys.argv[1:])\nsys.exit(3)"
    )
    output = python("-m", "torchops", "run", script, "--only", "a b", status=3)
    assert "['--only', 'a b']" in output
    assert "torchops  matmul    an operand is broadcast  float32 [3, 1, 4, 4] [1, 3, 4, 4]" in output
    assert "stock     sum       nothing to gain" in output
    assert "rerouted 1 of 2 calls" in output


def test_bench_refuses_an_unknown_name():
    assert "no family or workload is named conv" in python("-m", "torchops", "bench", "conv", status=1)


@pytest.mark.cuda
def test_bench_saves_figures_and_a_chart(tmp_path):
    python(
        "-m",
        "torchops",
        "bench",
        "bmm_bf16",
        "--no-compile",
        "--json",
        tmp_path / "a.json",
        "--chart",
        tmp_path / "a.png",
    )
    assert json.loads((tmp_path / "a.json").read_text())["rows"][0]["correct"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_published_figures_draw(tmp_path):
    draw(json.loads((ROOT / "docs/h100.json").read_text()), tmp_path / "chart.svg")
    assert "<svg" in (tmp_path / "chart.svg").read_text()


def test_every_sweep_problem_has_a_plan():
    for workload in random_workloads(100, seed=0):
        plan = torchops.explain(
            lambda *inputs, w=workload: w.call(torchops, *inputs), *workload.inputs("meta"), quiet=True
        )
        assert plan.backward
        assert "reference" not in {step.route for step in plan.steps}, workload.name


@pytest.mark.parametrize("example", ["point_cloud.py", "gaussian_mixture.py"])
def test_training_examples_learn_alike(example):
    lines = [line for line in python(f"examples/{example}").splitlines() if " -> " in line]
    (start, stock), (_, ours) = (map(float, re.search(r"(\S+) -> ([^,]+)", line).groups()) for line in lines)
    assert stock < 0.95 * start
    assert abs(ours - stock) < 0.05 * (start - stock)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["examples/training_step.py"], "ms a step"),
        (["examples/drop_in.py", "mixture", "late_interaction"], "largest relative difference"),
        (
            [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
                "examples/sharded_layer.py",
            ],
            "loss over 2 ranks",
        ),
    ],
)
def test_examples_that_check_themselves(arguments, expected):
    assert re.search(expected, python(*arguments, GLOO_SOCKET_IFNAME="lo"))


def test_the_readmes_example():
    code = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert "backward  dy" in python("-c", code)
