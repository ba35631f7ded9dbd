"""`python -m torchops bench`: runs workloads, prints each row as it comes, and saves the figures."""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
from pathlib import Path
from typing import Any

import torch

from torchops.bench import steps
from torchops.bench.models import MODELS
from torchops.bench.sweep import random_workloads
from torchops.bench.timing import Ceilings, measure
from torchops.bench.workloads import WORKLOADS

FORMAT_VERSION = 1
COLUMNS = ("floor", "eager", "compile", "einsum", "peer", "ours", "eager_mb", "ours_mb")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("only", nargs="*", help="a family such as matmul, a workload or a model; default: all")
    parser.add_argument("--models", action="store_true", help="time whole steps of unmodified models under the switch")
    parser.add_argument("--jobs", type=int, default=1, help="models that compile at once, sharing the GPU's memory")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes most of the time")
    parser.add_argument("--graphs", action="store_true", help="time the switch with mode='reduce-overhead' too")
    parser.add_argument("--sweep", type=int, metavar="N", help="time N random problems a family instead")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--chart", type=Path, help="draw them here, as PNG, SVG or PDF (needs matplotlib)")


def _summarise(rows: list[dict[str, Any]]) -> None:
    for family in dict.fromkeys(row["family"] for row in rows):
        for base in ("eager", "compile", "einsum", "peer", "floor"):
            if ratios := [row[base] / row["ours"] for row in rows if row["family"] == family and base in row]:
                mean, slower = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
                losses = "" if base == "floor" else f", {slower} of {len(ratios)} under 0.9"
                print(f"{family}: {base}/ours geomean {mean:.2f}, least {min(ratios):.2f}{losses}")
    print(f"{sum(not row['correct'] for row in rows)} of {len(rows)} wrong")


def _run_models(args: argparse.Namespace) -> int:
    device = torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}; stock's time for a step, and the switch's gain")
    rows = []
    for row in steps.measure_models(args.only or list(MODELS), not args.no_compile, args.graphs, args.jobs):
        rows.append(row)
        print(steps.describe(row), flush=True)
        _save(rows, args.json)
    for mode in steps.MODES:
        if gains := [steps.gain(row, mode) for row in rows if mode in row]:
            print(f"{mode}: median {statistics.median(gains):.2f}x, least {min(gains):.2f}x")
    if args.chart:
        from torchops.bench.chart import draw_models

        draw_models(_save(rows, None), args.chart)
    return int(any("failure" in row for row in rows))


def _save(rows: list[dict[str, Any]], path: Path | None) -> dict[str, Any]:
    device = torch.cuda.get_device_name()
    results = {"format_version": FORMAT_VERSION, "device": device, "torch": str(torch.__version__), "rows": rows}
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")
    return results


def run(args: argparse.Namespace) -> int:
    workloads = random_workloads(args.sweep, args.seed) if args.sweep else WORKLOADS
    known = {label for workload in workloads for label in (workload.family, workload.name)}
    if unknown := [name for name in args.only if name not in (MODELS if args.models else known)]:
        kind = "model" if args.models else "family or workload"
        raise SystemExit(f"torchops bench: no {kind} is named {', '.join(unknown)}")
    if args.jobs < 1 or (args.models and args.sweep):
        raise SystemExit("torchops bench: --jobs must be at least 1, and --models does not take --sweep")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise SystemExit("torchops bench: --chart needs matplotlib")
    for path in (args.json, args.chart):
        if path and not path.parent.is_dir():
            raise SystemExit(f"torchops bench: there is no folder {path.parent}")
    if not torch.cuda.is_available():
        raise SystemExit("torchops bench: it needs a CUDA GPU, and torch sees none")
    if args.models:
        return _run_models(args)

    chosen = [w for w in workloads if not args.only or w.family in args.only or w.name in args.only]
    ceilings = Ceilings.measure()
    device = torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}, memory {ceilings.bandwidth / 1e6:.2f} TB/s; microseconds and MiB")
    print(" " * 9, *(f"{column:>9}" for column in COLUMNS))
    rows: list[dict[str, Any]] = []
    for number, workload in enumerate(chosen, 1):
        row = measure(workload, ceilings, not (args.no_compile or args.sweep), milliseconds=3 if args.sweep else 60)
        rows.append(row)
        cells = (f"{row[column]:9.0f}" if column in row else f"{'-':>9}" for column in COLUMNS)
        verdict = "" if row["correct"] else f" WRONG by {row['error']:.1e}"
        print(f"{number:4}/{len(chosen):<4}", *cells, f" {workload.name}{verdict}", flush=True)
        _save(rows, args.json)
    _summarise(rows)
    if args.chart:
        from torchops.bench.chart import draw_workloads

        draw_workloads(_save(rows, None), args.chart)
    return 0 if all(row["correct"] for row in rows) else 1
