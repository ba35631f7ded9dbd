"""`python -m torchops run`: runs a script or a module under the override."""

from __future__ import annotations

import argparse
import importlib.util
import runpy
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from torchops.diagnostics.measure import table
from torchops.switch.log import Call, logged
from torchops.switch.scopes import override


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", help="families or operators to reroute, separated by commas")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--time", action="store_true", help="run it twice, with the switch off and on, and time both")
    mode.add_argument("--off", action="store_true", help="leave the switch off")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a file, or after -m a module, then its arguments")


def _tally(calls: list[Call], shapes_shown: int = 3) -> str:
    groups: dict[tuple[bool, str, str], Counter[str]] = {}
    for call in calls:
        operator = f"{call.operator} (compiled)" if call.compiled else call.operator
        groups.setdefault((not call.rerouted, operator, call.reason), Counter())[call.shapes] += call.calls
    rows = []
    for (stayed, operator, reason), shapes in sorted(groups.items()):
        for text, number in shapes.most_common(shapes_shown):
            rows.append(["stock" if stayed else "torchops", operator, reason, text, number])
        if others := shapes.most_common()[shapes_shown:]:
            rows.append([*rows[-1][:3], f"{len(others)} other shapes", sum(number for _, number in others)])

    def share(compiled: bool) -> str:
        own = [call for call in calls if call.compiled == compiled]
        return f"{sum(call.calls for call in own if call.rerouted)} of {sum(call.calls for call in own)}"

    summary = f"torchops: rerouted {share(False)} calls"
    if any(call.compiled for call in calls):
        summary += f", and rewrote {share(True)} in compiled graphs"
    return "\n".join([table(["ran on", "operator", "why", "shapes", "calls"], rows, 4), summary] if rows else [summary])


def _time_both_ways(args: argparse.Namespace) -> int:
    """Each side has a process of its own, so that neither inherits the other's imports or compiled code."""
    target = [*(["-m"] if args.is_module else []), *args.program]
    seconds: list[float] = []
    for options in (["--off"], ["--only", args.only] if args.only else []):
        start = time.perf_counter()
        if status := subprocess.run([sys.executable, "-m", "torchops", "run", *options, *target]).returncode:
            print(f"torchops: the run with the switch {'on' if seconds else 'off'} failed", file=sys.stderr)
            return status
        seconds.append(time.perf_counter() - start)
    stock, ours = seconds
    print(
        f"torchops: {stock:.1f} s with stock, {ours:.1f} s with torchops ({stock / ours:.2f}x), start-up included",
        file=sys.stderr,
    )
    return 0


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _execute(script: str, is_module: bool) -> None:
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
    finally:
        # As at the interpreter's exit: the program's threads are part of it.
        threading._shutdown()  # type: ignore[attr-defined]


def run(args: argparse.Namespace) -> int:
    if not args.program:
        raise SystemExit("torchops run: name a script, or a module after -m")
    script = args.program[0]
    if not (_is_module(script) if args.is_module else Path(script).is_file()):
        raise SystemExit(f"torchops run: there is no {'module' if args.is_module else 'file'} {script}")
    try:
        switch = override(() if args.off else args.only.split(",") if args.only else None)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    if args.time:
        return _time_both_ways(args)
    sys.argv = args.program
    calls: list[Call] = []
    try:
        with logged() as calls, switch:
            _execute(script, args.is_module)
    finally:
        if not args.off:
            print(_tally(calls), file=sys.stderr)
    return 0
