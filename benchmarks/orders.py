"""Times torch's factorisations at every order from 1 to 128, with the switch and without it, and draws the result.

Each figure is the wall time of an eager forward and backward in fp32, so it includes the host's.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, linalg

import torchops

ORDERS = range(1, 129)
CALLS: dict[str, Callable[[Tensor], Tensor]] = {
    "cholesky_ex": lambda a: linalg.cholesky_ex(a).L,
    "inv_ex": lambda a: linalg.inv_ex(a).inverse,
    "solve_ex": lambda a: linalg.solve_ex(a, a.detach()[..., :1]).result,
    "slogdet": lambda a: linalg.slogdet(a).logabsdet,
    "lu_factor_ex": lambda a: linalg.lu_factor_ex(a).LU,
    "cholesky_inverse": torch.cholesky_inverse,
    "qr": lambda a: linalg.qr(a).Q,
    "matrix_exp": linalg.matrix_exp,
}
# Torch's qr loops over the batch, and its matrix_exp has a backward of twice the order.
BATCHES = dict.fromkeys(CALLS, (1, 512)) | {"qr": (1, 8), "matrix_exp": (1, 64)}


def microseconds(call: Callable[[Tensor], Tensor], a: Tensor, switched: bool) -> float:
    """The least of several steps, or the second of two if they are long."""
    times: list[float] = []
    with torchops.override() if switched else nullcontext():
        while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 500):
            torch.cuda.synchronize()
            start = time.perf_counter()
            out = call(a)
            torch.autograd.grad(out, a, out.detach())
            torch.cuda.synchronize()
            times.append(1e6 * (time.perf_counter() - start))
    return round(min(times), 1)


def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    torch.autograd.set_multithreading_enabled(False)
    times: dict[str, dict[str, list[float]]] = {name: {} for name in CALLS}
    for n in ORDERS:
        noise = torch.randn(512, n, n, device="cuda") / (8 * n**0.5)
        matrices = noise + noise.mT + torch.eye(n, device="cuda")
        for name, call in CALLS.items():
            for batch in BATCHES[name]:
                a = matrices[:batch].requires_grad_()
                for side in ("torch", "torchops"):
                    times[name].setdefault(f"{side}, {batch}", []).append(microseconds(call, a, side == "torchops"))
    return {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "microseconds": times}


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 7.5), layout="constrained")
    for axes, (name, lines) in zip(figure.subplots(2, 4).flat, results["microseconds"].items(), strict=True):
        for label, times in lines.items():
            side, batch = label.split(", ")
            style = {"color": "#d95f02" if side == "torchops" else "#888888", "linestyle": ":" if batch == "1" else "-"}
            axes.semilogy(ORDERS[: len(times)], times, label=f"{side}, batch {batch}", **style)
        axes.set(title=name, xlabel="order", ylabel="microseconds", xticks=[1, 32, 64, 96, 128])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=7, frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    figure.suptitle(f"Eager forward plus backward in fp32, on {results['device']} with torch {results['torch']}")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "draw"])
    parser.add_argument("file", type=Path, help="the times, as JSON. The chart goes beside it")
    args = parser.parse_args()
    if args.action == "measure":
        args.file.write_text(json.dumps(measure()) + "\n")
    else:
        draw(json.loads(args.file.read_text()), args.file.with_suffix(".png"))


if __name__ == "__main__":
    main()
