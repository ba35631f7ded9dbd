"""The command line: `python -m torchops info | run | bench`."""

from __future__ import annotations

import argparse
import platform
import runpy
import sys
from collections import Counter
from pathlib import Path

import torch

import torchops
from torchops._library import BUILD, ops
from torchops._measure import table
from torchops._override import Call, logged
from torchops.bench import command as bench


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


def _tally(calls: list[Call], shapes_shown: int = 3) -> str:
    groups: dict[tuple[bool, str, str], Counter[str]] = {}
    for call in calls:
        groups.setdefault((not call.rerouted, call.operator, call.reason), Counter())[call.shapes] += call.calls
    rows = []
    for (stayed, operator, reason), shapes in sorted(groups.items()):
        for text, number in shapes.most_common(shapes_shown):
            rows.append(["stock" if stayed else "torchops", operator, reason, text, number])
        if others := shapes.most_common()[shapes_shown:]:
            rows.append([*rows[-1][:3], f"{len(others)} other shapes", sum(number for _, number in others)])
    rerouted = sum(call.calls for call in calls if call.rerouted)
    summary = f"torchops: rerouted {rerouted} of {sum(call.calls for call in calls)} calls"
    return (
        f"{table(['ran on', 'operator', 'why', 'shapes', 'calls'], rows, text_columns=4)}\n{summary}"
        if rows
        else summary
    )


def _run(args: argparse.Namespace) -> int:
    if not args.script.is_file():
        raise SystemExit(f"torchops run: there is no file {args.script}")
    try:
        switch = torchops.override(args.only.split(",") if args.only else None)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    sys.argv = [str(args.script), *args.arguments]
    sys.path[0] = str(args.script.resolve().parent)
    calls: list[Call] = []
    try:
        with logged() as calls, switch:
            runpy.run_path(str(args.script), run_name="__main__")
    finally:
        print(_tally(calls), file=sys.stderr)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torchops")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print what a bug report needs").set_defaults(command=_info)

    run = commands.add_parser("run", help="run a script under the override, then list what was rerouted")
    run.add_argument("--only", help="families or operators to reroute, separated by commas")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    run.set_defaults(command=_run)

    timing = commands.add_parser("bench", help="time the published workloads on this GPU")
    bench.add_arguments(timing)
    timing.set_defaults(command=bench.run)

    args = parser.parse_args()
    return int(args.command(args))


if __name__ == "__main__":
    raise SystemExit(main())
