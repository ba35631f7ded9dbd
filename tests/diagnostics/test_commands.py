"""The package as a user meets it: importing, the command line and the examples."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from processes import PACKAGE, ROOT, python

import torchops
from torchops.bench.chart import draw_models, draw_workloads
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
    assert "pip install --force-reinstall --no-cache-dir" in message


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
    command = "-m", "torchops", "run", "--time", "--repeats", "2", "-m", "trainer", "--time", "x"
    output = python(*command, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert output.startswith("".join(f"['--time', 'x'] {on}\n" for on in (False, True, True, False)))
    assert output.count("rerouted 1 of 1 calls") == 1
    assert re.search(r"s with stock, .* s with torchops.*\n.*\d.\d\dx .*\(spread \d.\d\dx to \d+.\d\dx\)", output)
    assert "no call was rerouted" not in output
    assert "there is no module absent" in python("-m", "torchops", "run", "-m", "absent", status=1)


def test_run_claims_no_gain_without_a_rerouted_call(tmp_path):
    (script := tmp_path / "idle.py").write_text("")
    assert "no gain: no call was rerouted" in python("-m", "torchops", "run", "--time", "--repeats", "1", script)


def test_run_covers_threads_and_a_script_that_compares(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import sys, threading, torch, torchops\nx = torch.ones(3, requires_grad=True)\nprint(sys.argv[1:])\n"
        "torchops.compare(x.amin, repeats=1, quiet=True)\nthreading.Timer(0.3, x.amax).start()"
    )
    output = python("-m", "torchops", "run", script, "--", "x")
    assert "['--', 'x']" in output
    assert re.search(r"torchops +amax", output)


LIFELONG = """
import atexit, io, os, pickle, sys, threading, torch

class Config:
    size: int

def finish():
    print("saved", len(pickle.dumps(Config())) > 0, Config.__annotations__, sys.argv)
    torch.ones(3, requires_grad=True).amax()

os.chdir("/")
print(__file__, os.path.exists(__file__), __name__, __package__, type(__builtins__))
atexit.register(finish)
threading.Thread(target=lambda: (threading.main_thread().join(), finish())).start()
sys.stderr = io.StringIO()
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["job/__main__.py"], ["-m", "job"]])
def test_a_program_runs_to_its_exit_as_it_does_under_python(program, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(LIFELONG)
    options = {"status": 3, "cwd": tmp_path, "PYTHONPATH": str(PACKAGE.parent)}
    expected, output = python(*program, "x", **options), python("-m", "torchops", "run", *program, "x", **options)
    assert expected.count("saved True") == 2
    assert output.startswith(expected)
    assert output.endswith("rerouted 2 of 2 calls\n")


def test_a_modules_package_is_part_of_the_program(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text("")
    (tmp_path / "job/__init__.py").write_text(
        "import sys, torch\nprint(sys.argv[1:])\ntorch.ones(3, requires_grad=True).amax()\nimport not_installed"
    )
    output = python(
        "-m", "torchops", "run", "-m", "job.train", "x", status=1, cwd=tmp_path, PYTHONPATH=str(PACKAGE.parent)
    )
    assert output.startswith("['x']")
    assert "No module named 'not_installed'" in output
    assert "rerouted 1 of 1 calls" in output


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


@pytest.mark.parametrize(("draw", "name"), [(draw_workloads, "h100"), (draw_models, "models")])
def test_the_published_figures_draw(tmp_path, draw, name):
    results = json.loads((ROOT / f"docs/{name}.json").read_text())
    draw(results, tmp_path / "chart.svg")
    picture = (tmp_path / "chart.svg").read_text()
    assert all(row["name"] in picture for row in results["rows"])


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
