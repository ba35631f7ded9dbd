"""`python -m torchops run`: runs a script or a module under the override."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.util
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torchops.diagnostics.measure import table
from torchops.diagnostics.spread import describe_speedup, spread
from torchops.diagnostics.tally import BACKWARD, INDUCTOR, PROGRAM, Tally
from torchops.switch.log import Call
from torchops.switch.scopes import override

_REPEATS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", help="families or operators to reroute, separated by commas")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--time", action="store_true", help="time it with the switch off and on, several times each")
    mode.add_argument("--off", action="store_true", help="leave the switch off")
    mode.add_argument("--quiet", action="store_true", help="do not count or list the calls")
    parser.add_argument("--repeats", type=int, help=f"how often --time runs each side (default: {_REPEATS})")
    # For --time: the file in which its child leaves the number of calls that it rerouted.
    parser.add_argument("--count-to", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a file, or after -m a module, then its arguments")


def listing(calls: list[tuple[str, Call]], shapes_shown: int = 3) -> str:
    groups: dict[tuple[bool, str, str], Counter[str]] = {}
    for made_by, call in calls:
        if made_by != PROGRAM and not call.rerouted:
            continue
        note = "compiled" if call.compiled else None if made_by == PROGRAM else made_by
        operator = f"{call.operator} ({note})" if note else call.operator
        groups.setdefault((not call.rerouted, operator, call.reason), Counter())[call.shapes] += call.calls
    rows = []
    for (stayed, operator, reason), shapes in sorted(groups.items()):
        for text, number in shapes.most_common(shapes_shown):
            rows.append(["stock" if stayed else "torchops", operator, reason, text, number])
        if others := shapes.most_common()[shapes_shown:]:
            rows.append([*rows[-1][:3], f"{len(others)} other shapes", sum(number for _, number in others)])

    def share(made_by: str, compiled: bool = False) -> str:
        own = [call for by, call in calls if (by, call.compiled) == (made_by, compiled)]
        return f"{sum(call.calls for call in own if call.rerouted)} of {sum(call.calls for call in own)}"

    summary = f"torchops: rerouted {share(PROGRAM)} calls"
    if any(call.compiled for _, call in calls):
        summary += f", and rewrote {share(PROGRAM, compiled=True)} in compiled graphs"
    for made_by, where in ((BACKWARD, "within backward passes"), (INDUCTOR, "library calls of compiled code")):
        if any(by == made_by and call.rerouted for by, call in calls):
            summary += f"; also {share(made_by)} {where}"
    return "\n".join([table(["ran on", "operator", "why", "shapes", "calls"], rows, 4), summary] if rows else [summary])


def _time_both_ways(args: argparse.Namespace) -> int:
    """Each run has a process of its own, so that none inherits another's imports or compiled code."""
    target = [*(["--only", args.only] if args.only else []), *(["-m"] if args.is_module else []), *args.program]
    stock: list[float] = []
    ours: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        count = Path(folder, "count")
        for turn in range(args.repeats or _REPEATS):
            # Counting takes time, so only one run does it. The sides take turns at going first.
            sides = [(stock, ["--off"]), (ours, ["--quiet"] if turn else ["--count-to", str(count)])]
            for seconds, options in sides[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                if status := subprocess.run([sys.executable, "-m", "torchops", "run", *options, *target]).returncode:
                    position = "on" if seconds is ours else "off"
                    print(f"torchops: a run with the switch {position} failed", file=sys.stderr)
                    return status
                seconds.append(time.perf_counter() - start)
        # A program that ends by os._exit leaves no count.
        any_rerouted = not count.exists() or count.read_text() != "0"
    before, after = statistics.median(stock), statistics.median(ours)
    print(
        f"torchops: {before:.1f} s with stock, {after:.1f} s with torchops, start-up included\n"
        f"torchops: {describe_speedup(before / after, spread(stock, ours), any_rerouted)}",
        file=sys.stderr,
    )
    return 0


def _find_module(name: str) -> ModuleSpec:
    """It imports the packages that hold the module. Where one of them fails, that is the program's own error."""
    parent = name.rpartition(".")[0]
    is_findable = all(name.split(".")) and (not parent or _find_module(parent).submodule_search_locations is not None)
    if not (is_findable and (spec := importlib.util.find_spec(name))):
        raise SystemExit(f"torchops run: there is no module {name}")
    return spec


def _execute_module(name: str) -> None:
    spec: Any = _find_module(name)
    if spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
    sys.argv[0] = spec.origin
    _execute_as_main(importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name))


def _execute_file(path: Path) -> None:
    sys.path[0] = str(path.resolve().parent)
    if path.suffix == ".pyc" or zipfile.is_zipfile(path):
        runpy.run_path(str(path), run_name="__main__")
        return
    module = ModuleType("__main__")
    module.__file__ = str(path)
    _execute_as_main(module, compile(path.read_bytes(), path, "exec", dont_inherit=True))


def _execute_as_main(module: ModuleType, code: CodeType) -> None:
    """Unlike runpy, it leaves the module in place, where threads and exit handlers that pickle will look for it."""
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _report(tally: Tally, count_to: Path | None) -> None:
    # The program may have replaced sys.stderr.
    print(listing(tally.calls), file=sys.__stderr__)
    if count_to:
        count_to.write_text(str(sum(call.calls for _, call in tally.calls if call.rerouted)))


def run(args: argparse.Namespace) -> int:
    if not args.program:
        raise SystemExit("torchops run: name a script, or a module after -m")
    if args.repeats is not None and (args.repeats < 1 or not args.time):
        raise SystemExit("torchops run: --repeats goes with --time, and must be at least 1")
    script = args.program[0]
    if args.is_module:
        _find_module(script.partition(".")[0] or script)  # which runs none of the program
    elif not Path(script).is_file():
        raise SystemExit(f"torchops run: there is no file {script}")
    try:
        switch = override(() if args.off else args.only.split(",") if args.only else None)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    if args.time:
        return _time_both_ways(args)
    sys.argv = args.program
    # The program lasts until its threads and exit handlers are done. The handler that is registered first runs last.
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    if not (args.off or args.quiet):
        tally = Tally()
        until_exit.callback(_report, tally, args.count_to)
        until_exit.enter_context(tally.counting())
    until_exit.enter_context(switch)
    if args.is_module:
        _execute_module(script)
    else:
        _execute_file(Path(script).absolute())
    return 0
