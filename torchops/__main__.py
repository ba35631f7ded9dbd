"""The command line: `python -m torchops info | run | bench`."""

from __future__ import annotations

import argparse
import platform
from pathlib import Path

import torch

import torchops
from torchops._library import BUILD, ops
from torchops.bench import command as bench
from torchops.diagnostics import run as runner


def _info(_: argparse.Namespace) -> int:
    routes = ops._set_routes("auto")
    ops._set_routes(routes)
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    matmul = torch.backends.cuda.matmul
    facts = {
        "torchops": f"{torchops.__version__} in {Path(torchops.__file__).parent}",
        "built for": f"CUDA {BUILD['cuda']}, architectures {BUILD['architectures']}"
        if BUILD["cuda"]
        else "the CPU only",
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
        "GPUs": ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus) or "none",
        "fp32 matmul": matmul.fp32_precision,
        "routes": routes,
    }
    print("\n".join(f"{name:12} {value}" for name, value in facts.items()))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torchops")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print what a bug report needs").set_defaults(command=_info)

    run = commands.add_parser("run", help="run a script under the override, then list what was rerouted")
    runner.add_arguments(run)
    run.set_defaults(command=runner.run)

    timing = commands.add_parser("bench", help="time the published workloads on this GPU")
    bench.add_arguments(timing)
    timing.set_defaults(command=bench.run)

    args = parser.parse_args()
    return int(args.command(args))


if __name__ == "__main__":
    raise SystemExit(main())
