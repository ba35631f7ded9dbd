"""Fits the constants of the products' estimates to a GPU.

`measure` forces each route that is a contender on seeded random products, and saves their times. `fit` needs no GPU.
It moves the profile's constants, which must be those that were built, by least squares on the logarithm of estimate
over time. Each is pulled back towards where it stood, so one that no measurement bears on stays there. The result goes
to the file of the GPU's architecture in csrc/strided/profiles.
"""

from __future__ import annotations

import argparse
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchops
from torchops._library import ops
from torchops.bench.sweep import random_workloads
from torchops.bench.timing import in_turns
from torchops.bench.workloads import Workload
from torchops.diagnostics.explain import recording
from torchops.diagnostics.routes import route_names

PROFILES = Path(__file__).parents[1] / "csrc/strided/profiles"
VALUE = re.compile(r"(?<== )-?\d[\d.e+-]*")
NOT_FITTED = "// The rest is not fitted."
# Standard deviations, in logarithms: of an estimate about the time, and of a constant about where it stood.
SCATTER, DRIFT = 0.15, 0.1


def architecture_of(gpu: str) -> str:
    with recording(gpu):
        name: str = ops._architecture()
    return name


def read_profile(architecture: str, folder: Path = PROFILES) -> str:
    """The source of an architecture's profile. One that has none yet starts from Hopper's, as its planners do."""
    path = folder / f"{architecture}.cpp"
    if path.exists():
        return path.read_text()
    return (folder / "hopper.cpp").read_text().replace("Architecture::hopper", f"Architecture::{architecture}")


def constants_of(profile: str) -> Tensor:
    return torch.tensor([float(value) for value in VALUE.findall(profile.partition(NOT_FITTED)[0])], dtype=torch.double)


def with_constants(profile: str, constants: Tensor) -> str:
    fitted, marker, rest = profile.partition(NOT_FITTED)
    values = iter(constants.tolist())
    return VALUE.sub(lambda _: f"{next(values):.3g}", fitted) + marker + rest


def write_profile(architecture: str, constants: Tensor, folder: Path = PROFILES) -> Path:
    path = folder / f"{architecture}.cpp"
    path.write_text(with_constants(read_profile(architecture, folder), constants))
    return path


def products(count: int, seed: int) -> list[Workload]:
    return random_workloads(count, seed)[:count]


def is_backward(route: str) -> bool:
    return route.startswith("matmul_grad.")


def estimates(route: str, operands: list[Tensor], trials: Tensor, gpu: str) -> Tensor:
    with torchops.routes(route), recording(gpu):
        times: Tensor = ops._estimates(*operands, is_backward(route), trials)
    return times


def contenders(operands: list[Tensor], constants: Tensor, gpu: str) -> list[str]:
    routes = [name for name in route_names() if name.startswith("matmul") and not name.endswith("reference")]
    found = {route: estimates(route, operands, constants[None], gpu).item() for route in routes}
    best = min((time for route, time in found.items() if time > 0 and not is_backward(route)), default=0)
    return [route for route, time in found.items() if 0 < time <= best * (6 if is_backward(route) else 3)]


def _run(route: str, x: Tensor, y: Tensor, grad: Tensor) -> None:
    with torchops.routes(route):
        torch.ops.torchops.matmul_grad(x, y, grad) if is_backward(route) else torchops.matmul(x, y)


def measure(count: int, seed: int, constants: Tensor, gpu: str) -> dict[str, Any]:
    times = []
    for product in products(count, seed):
        routes = contenders(product.inputs("meta"), constants, gpu)
        x, y = product.inputs("cuda")
        steps = [partial(_run, route, x, y, grad) for grad in [torchops.matmul(x, y)] for route in routes]
        times.append(dict(zip(routes, in_turns(steps, milliseconds=0) if steps else [], strict=True)))
    return {"gpu": torch.cuda.get_device_name(), "seed": seed, "microseconds": times}


@dataclass(frozen=True)
class Sample:
    problem: int
    route: str
    operands: list[Tensor]
    microseconds: float


def samples_of(measured: dict[str, Any]) -> list[Sample]:
    problems = products(len(measured["microseconds"]), measured["seed"])
    return [
        Sample(i, route, problems[i].inputs("meta"), time)
        for i, times in enumerate(measured["microseconds"])
        for route, time in times.items()
    ]


def fit(samples: list[Sample], start: Tensor, gpu: str, rounds: int = 3) -> Tensor:
    """Gauss-Newton steps under Huber's loss. The last unknown is the time that every measurement adds to its step."""
    step, size = 0.05, len(start)
    nudges = torch.cat([torch.zeros(1, size), step * torch.eye(size)]).double()
    measured = torch.tensor([sample.microseconds for sample in samples], dtype=torch.double)
    pull = torch.tensor([(SCATTER / DRIFT) ** 2] * size + [1e-3], dtype=torch.double)
    unknowns = torch.zeros(size + 1, dtype=torch.double)
    for _ in range(rounds):
        trials = start * (unknowns[:-1] + nudges).exp()
        times = torch.stack([estimates(s.route, s.operands, trials, gpu) for s in samples]) + unknowns[-1]
        errors = (times / measured[:, None]).log()
        slopes = torch.cat([(errors[:, 1:] - errors[:, :1]) / step, 1 / times[:, :1]], 1).nan_to_num()
        error = errors[:, 0].nan_to_num()
        weighted = slopes.mT * (SCATTER / error.abs()).clamp(max=1)
        unknowns -= torch.linalg.solve(weighted @ slopes + pull.diag(), weighted @ error + pull * unknowns)
    return start * unknowns[:-1].exp()


def regret(samples: list[Sample], constants: Tensor, gpu: str) -> float:
    """The geometric mean of the time of the route with the least estimate, over that of the fastest."""
    rivals = defaultdict(list)
    for s in samples:
        if not is_backward(s.route):
            estimate = estimates(s.route, s.operands, constants[None], gpu).nan_to_num(math.inf).item()
            rivals[s.problem].append((estimate, s.microseconds))
    losses = [math.log(min(pairs)[1] / min(time for _, time in pairs)) for pairs in rivals.values()]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["measure", "fit"])
    parser.add_argument("times", type=Path, help="the JSON file that measure writes and fit reads")
    parser.add_argument("--products", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--gpu", default="H100", help="the GPU that is measured, as explain names it")
    args = parser.parse_args()
    architecture = architecture_of(args.gpu)
    start = constants_of(read_profile(architecture))
    if args.command == "measure":
        if not torch.cuda.is_available():
            parser.error("measure needs a GPU")
        args.times.write_text(json.dumps(measure(args.products, args.seed, start, args.gpu)))
        return
    samples = samples_of(json.loads(args.times.read_text()))
    fitted = fit([s for s in samples if s.problem % 4], start, args.gpu)
    held_out = [s for s in samples if s.problem % 4 == 0]
    before, after = (regret(held_out, constants, args.gpu) for constants in (start, fitted))
    path = write_profile(architecture, fitted)
    print(f"{len(samples):,} times. On a quarter that was held out, choices lose {before - 1:.2%} to the best route")
    print(f"with the old constants and {after - 1:.2%} with the new. Rebuild to use {path}.")


if __name__ == "__main__":
    main()
