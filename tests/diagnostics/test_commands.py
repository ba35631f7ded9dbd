"""The package as a user meets it: importing, the command line and the examples."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from processes import ROOT, python

import torchops
from torchops.bench.chart import draw
from torchops.bench.sweep import random_workloads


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


def test_run_takes_a_module_and_times_it_both_ways(tmp_path):
    (tmp_path / "trainer.py").write_text(
        "import sys, torch\nprint(sys.argv[1:], 'torchops' in torch.ones(3, requires_grad=True).amax().grad_fn.name())"
    )
    output = python(
        "-m", "torchops", "run", "--time", "-m", "trainer", "--time", "x", cwd=tmp_path, PYTHONPATH=str(ROOT)
    )
    assert output.startswith("['--time', 'x'] False\n['--time', 'x'] True\n")
    assert re.search(r"s with stock, .* s with torchops \(\d.\d\dx\)", output)
    assert "there is no module absent" in python("-m", "torchops", "run", "-m", "absent", status=1)


def test_run_covers_threads_and_a_script_that_compares(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import sys, threading, torch, torchops\nx = torch.ones(3, requires_grad=True)\nprint(sys.argv[1:])\n"
        "torchops.compare(x.amin, repeats=1, quiet=True)\nthreading.Timer(0.3, x.amax).start()"
    )
    output = python("-m", "torchops", "run", script, "--", "x")
    assert "['--', 'x']" in output
    assert re.search(r"torchops +amax", output)


def test_run_lists_compiled_rewrites(tmp_path):
    script = tmp_path / "compiled.py"
    script.write_text("import torch\nx = torch.ones(300, 1, 4, 4)\ntorch.compile(lambda t: t @ t.transpose(0, 1))(x)")
    output = python("-m", "torchops", "run", script)
    assert re.search(r"torchops +matmul \(compiled\) +an operand is broadcast +float32 \[300, 1, 4, 4\]", output)
    assert "rewrote 1 of 1 in compiled graphs" in output


def test_bench_refuses_an_unknown_name():
    assert "no family or workload is named conv" in python("-m", "torchops", "bench", "conv", status=1)
    assert "no model is named conv" in python("-m", "torchops", "bench", "--models", "conv", status=1)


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


@pytest.mark.cuda
def test_bench_times_a_model(tmp_path):
    python("-m", "torchops", "bench", "--models", "skinning", "--no-compile", "--json", tmp_path / "a.json")
    (row,) = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert row["eager_ours_difference"] < 1e-5
    assert min(row["eager"], row["eager_ours"]) > 0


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
        (["examples/kalman_filter.py"], "agrees with torch"),
        (["examples/late_interaction.py"], "agrees with torch"),
        (["examples/alignment.py"], "degrees from upright"),
        (["examples/drop_in.py", "mixture", "late_interaction"], "relative difference in what the step returns"),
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


def test_the_language_model_example():
    pytest.importorskip("transformers")
    assert "agrees with torch" in python("examples/language_model.py")
