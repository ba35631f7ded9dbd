"""Times two builds of torchops in turn, so that a change in the machine's clock or load falls on both.

Each build is a folder that holds a built `torchops` package, and has a process of its own.
With no GPU it times the CPU.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch


def _use(folder: str) -> None:
    sys.path.insert(0, folder)


@cache
def _workloads(sweep: int | None, seed: int) -> dict[str, Any]:
    from torchops.bench.sweep import random_workloads
    from torchops.bench.workloads import WORKLOADS

    return {workload.name: workload for workload in (random_workloads(sweep, seed) if sweep else WORKLOADS)}


def _families(sweep: int | None, seed: int) -> dict[str, str]:
    return {name: workload.family for name, workload in _workloads(sweep, seed).items()}


@lru_cache(maxsize=1)
def _step(name: str, sweep: int | None, seed: int) -> Callable[[], Any]:
    import torchops
    from torchops.diagnostics.measure import training_step

    torch.manual_seed(0)
    workload = _workloads(sweep, seed)[name]
    forward, inputs = partial(workload.call, torchops), workload.inputs("cuda" if torch.cuda.is_available() else "cpu")
    return training_step(forward, inputs, torch.randn_like(forward(*inputs)))


def _microseconds(name: str, sweep: int | None, seed: int) -> float:
    from torchops.bench.timing import microseconds
    from torchops.diagnostics.measure import wall_seconds

    step = _step(name, sweep, seed)
    return microseconds(step, 3) if torch.cuda.is_available() else 1e6 * wall_seconds(step, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("only", nargs="*", help="families or workloads; default: all")
    parser.add_argument("--sweep", type=int, metavar="N", help="time N random problems a family instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4, help="the order is reversed in every other one")
    args = parser.parse_args()
    for folder in (args.old, args.new):
        if not (folder / "torchops" / "_build.json").exists():
            parser.error(f"{folder} holds no built torchops package")
    process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), _use)
    ratios = defaultdict(list)
    with process((str(args.old),)) as old, process((str(args.new),)) as new:
        before, after = (future.result() for future in [b.submit(_families, args.sweep, args.seed) for b in (old, new)])
        if unknown := set(args.only) - {*after, *after.values()}:
            parser.error(f"no family or workload is named {', '.join(sorted(unknown))}")
        for name, family in after.items():
            if name not in before or (args.only and not {name, family} & set(args.only)):
                continue
            times: dict[ProcessPoolExecutor, list[float]] = {old: [], new: []}
            for turn in range(args.rounds):
                for build in (old, new) if turn % 2 else (new, old):
                    times[build].append(build.submit(_microseconds, name, args.sweep, args.seed).result())
            first, second = map(statistics.median, times.values())
            ratios[family].append(second / first)
            print(f"{first:9.1f} us -> {second:9.1f} us {second / first - 1:+7.1%}  {name}", flush=True)
    for family, values in ratios.items():
        print(f"{family}: geometric mean {statistics.geometric_mean(values) - 1:+.1%}, worst {max(values) - 1:+.1%}")


if __name__ == "__main__":
    main()
