"""Measures what each route earns: the time that the workloads and a sweep lose without it.

Only problems whose plans change are timed. Without a GPU it gives just how many those are on an H100. A route is
"needed" where only the reference route could take its place.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter, defaultdict
from functools import partial

import torch

import torchops
from torchops._library import ops
from torchops.bench.sweep import random_workloads
from torchops.bench.timing import in_turns
from torchops.bench.workloads import WORKLOADS, Workload
from torchops.diagnostics.measure import Step, table, training_step


def changed_by(workload: Workload, settings: list[str]) -> dict[str, bool]:
    """The settings that change its plan, and whether each leaves a step to the reference route."""

    def plan(setting: str) -> str:
        with torchops.routes(setting):
            return str(torchops.explain(partial(workload.call, torchops), *inputs, device="cuda", quiet=True))

    inputs = workload.inputs("meta")
    usual = plan("auto")
    others = {setting: plan(setting) for setting in settings if setting.split(".")[1] in usual}
    return {setting: ": reference" in other for setting, other in others.items() if other != usual}


def slowdowns(workload: Workload, settings: list[str]) -> list[float]:
    def under(setting: str, step: Step) -> None:
        with torchops.routes(setting):
            step()

    forward, inputs = partial(workload.call, torchops), workload.inputs("cuda")
    step = training_step(forward, inputs, torch.randn_like(forward(*inputs)))
    steps: list[Step] = [partial(under, setting, step) for setting in ("auto", *settings)]
    # Torch's factorisations, which take that route's place, cannot be captured.
    uncaptured = [
        own
        for own, setting in zip(steps[1:], settings, strict=True)
        if setting.startswith(("-factor.staged", "-small."))
    ]
    usual, *others = in_turns(steps, milliseconds=3, uncaptured=uncaptured)
    return [time / usual for time in others]


def ablate(workloads: list[Workload], settings: list[str], timed: bool) -> dict[str, list[str]]:
    """For each setting: the problems changed, the most that a family's geometric mean loses, and the worst loss."""
    losses: dict[str, list[tuple[float, Workload]]] = {setting: [] for setting in settings}
    for workload in workloads:
        changed = changed_by(workload, settings)
        # The reference route can take minutes.
        fast = [setting for setting, falls_back in changed.items() if not falls_back]
        times = dict(zip(fast, slowdowns(workload, fast), strict=True)) if timed and fast else {}
        for setting, falls_back in changed.items():
            losses[setting].append((math.inf if falls_back else times.get(setting, 1), workload))
    sizes = Counter(workload.family for workload in workloads)
    cells = {}
    for setting, found in losses.items():
        logs: dict[str, float] = defaultdict(float)
        for ratio, workload in found:
            logs[workload.family] += math.log(ratio)
        mean = max((math.exp(total / sizes[family]) for family, total in logs.items()), default=1)
        worst = max((ratio for ratio, _ in found), default=1)
        shown = ("needed" if math.isinf(ratio) else f"{ratio - 1:+.1%}" if timed else "" for ratio in (mean, worst))
        cells[setting] = [str(len(found)), *shown]
    return cells


def main() -> None:
    removable = [name[1:] for name in ops._route_settings() if name.startswith("-")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"default: all of {', '.join(removable)}")
    parser.add_argument("--sweep", type=int, default=200, help="random problems a family")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.routes) - set(removable):
        parser.error(f"no route that can be left out is named {', '.join(sorted(unknown))}")
    settings = [f"-{route}" for route in args.routes or removable]
    torch.manual_seed(0)
    published, swept = (
        ablate(workloads, settings, torch.cuda.is_available())
        for workloads in (WORKLOADS, random_workloads(args.sweep, args.seed))
    )
    rows = [[setting[1:], *published[setting], *swept[setting]] for setting in settings]
    print(table(["without", "workloads", "mean", "worst", "sweep", "mean", "worst"], rows))


if __name__ == "__main__":
    main()
