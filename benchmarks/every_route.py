"""Forces each route in turn on awkward shapes and layouts, and checks every element against float64.

It is quick enough to run under compute-sanitizer.
"""

from __future__ import annotations

import argparse
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

import torchops
import torchops.distributed
from torchops.bench import workloads as w
from torchops.bench.sweep import LAYOUTS
from torchops.bench.timing import STOCK, TOLERANCE
from torchops.diagnostics.explain import Explanation
from torchops.diagnostics.measure import is_differentiable, training_step
from torchops.diagnostics.routes import route_names

PRODUCTS = [
    ((301, 3, 3), (301, 3, 3)),
    ((2, 2501, 3), (2, 3, 4)),
    ((9, 1, 264), (9, 264, 1)),
    ((1, 197), (197, 35)),
    ((5, 1, 301), (5, 301, 72)),
    ((1301, 1, 7, 2), (1, 16, 2, 3)),
    ((2, 3, 49, 36), (2, 3, 36, 70)),
    ((9, 3, 40, 130), (3, 130, 136)),
    ((3, 1, 32, 136), (1, 3, 136, 180)),
    ((2, 150, 72), (2, 72, 197)),
    ((140, 2, 130, 49), (140, 2, 49, 40)),
    ((1027, 515), (515, 1029)),
]
GATHERED = [((32, 250, 136), (32, 136, 252)), ((130, 100, 52), (130, 52, 60)), ((500, 60, 24), (500, 24, 12))]
REDUCTIONS = [
    ((1100, 4), 1),
    ((4501, 49), 1),
    ((4500, 180), 1),
    ((9, 64), 1),
    ((3, 20011), 1),
    ((4100, 8), 0),
    ((70, 37), 0),
    ((1301, 5), 0),
    ((5, 3, 63), (0, 2)),
    ((301, 5, 3), 1),
    ((1501, 70, 3), 1),
    ((3, 5, 13, 24), (0, 2)),
]
# Large enough for a thread to take several columns, or several rounds of a row.
WIDE_REDUCTIONS = [
    ((5, 11999, 36), 1),
    ((263001, 8), 0),
    ((41, 6, 43, 200), (0, 2)),
    ((11001, 3, 16), 1),
    ((3, 210001), 0),
    ((2, 300008), 0),
    ((15001, 3, 12), 1),
    ((24001, 3, 2), (0, 2)),
    ((9001, 333), 1),
    ((2, 131, 8102), 1),
    ((3, 40001, 7), 1),
]
SOLVES = [
    ((701, 3, 3), (701, 3, 1)),
    ((19, 16, 16), (19, 16, 16)),
    ((2200, 9, 9), (2200, 9, 5)),
    ((1100, 21, 21), (1100, 21, 9)),
    ((2, 27, 27), (2, 27, 700)),
    ((10, 27, 27), (10, 27, 700)),
    ((13, 7, 7), (13, 7, 701)),
    ((2, 7, 7), (2, 7, 1301)),
    ((9, 13, 13), (9, 13, 3)),
    ((9, 13, 13), (9, 13, 7)),
    ((70, 27, 27), (70, 27, 6)),
    ((9, 32, 32), (9, 32, 1)),
    ((2, 131, 131), (2, 131, 1)),
    ((70, 70), (17, 70, 21)),
    ((3, 13, 13), (333, 3, 13, 1)),
    ((2, 27, 27), (201, 2, 27, 1)),
    ((601, 601), (601, 1)),
    ((3, 201, 201), (3, 201, 2)),
    ((300, 300), (300, 1100)),
]
FACTORED = [(701, 3), (301, 7), (19, 16), (290, 27), (9, 40), (3, 100), (2, 150)]
SCORED = [((9, 1, 32, 64), (1, 5, 180, 64)), ((150, 72), (3, 500, 72)), ((70, 16), (40001, 16))]
LOSSES = [(300, 64, 1000), (70, 40, 131), (513, 8, 9), (40, 16, 70001)]
WIDE = [w.F32, w.F64, torch.complex64, torch.complex128]


def _problems(family: str) -> Iterator[w.Workload]:
    if family == "matmul":
        for dtype in (w.BF16, torch.float16, *WIDE):
            yield from (w.product(f"{dtype} {a} @ {b}", a, b, dtype) for a, b in PRODUCTS + GATHERED)
            yield from (w.affine(f"{dtype} addmm {sizes}", *sizes, dtype) for sizes in ((3001, 40, 72), (333, 37, 101)))
            for b, m, k, n in ((301, 8, 4, 8), (5, 150, 72, 197), (9, 49, 36, 72)):
                yield w.batched_affine(f"{dtype} baddbmm {b, m, k, n}", (b, m, n), b, m, k, n, dtype)
            yield w.product(f"{dtype} many rows", (36001, 136), (136, 72), dtype)
    if family == "reduce":
        operators, dtypes = ("amax", "nansum", "mean", "sum"), (w.BF16, w.F32, w.F64)
        for (shape, dim), op, dtype in itertools.product(REDUCTIONS + WIDE_REDUCTIONS, operators, dtypes):
            yield w.reduction(f"{dtype} {op} {shape} over {dim}", op, shape, dim, dtype)
    if family == "solve":
        yield from (w.solve(f"{dtype} {a} \\ {b}", a, b, dtype) for (a, b), dtype in itertools.product(SOLVES, WIDE))
    if family == "matmul_max":
        for (x, y), dtype in itertools.product(SCORED, (w.BF16, torch.float16, w.F32)):
            yield w.best_match(f"{dtype} best of {x} and {y}", x, y, dtype=dtype)
    if family == "loss":
        # In a half type, the rounding of the logits would outweigh a wrong element.
        yield from (w.token_loss(f"{t} loss of {n}", *n, t) for n, t in itertools.product(LOSSES, (w.F32, w.F64)))
    if family == "factor":
        for (batch, n), dtype in itertools.product(FACTORED, WIDE):
            yield w.cholesky(f"cholesky {dtype} {batch} of order {n}", batch, n, dtype)
    if family == "small":
        for (batch, n), dtype in itertools.product(FACTORED, WIDE):
            name = f"{dtype} {batch} of order {n}"
            yield w.cholesky(f"cholesky {name}", batch, n, dtype)
            for op in ("det", "slogdet", "qr", "matrix_exp"):
                yield w.decomposition(f"{op} {name}", op, (min(batch, 70), n + 5 * (op == "qr" and n > 3), n), dtype)
            # The values crowd together as the order grows, and vectors in single precision then miss the bound.
            has_exact_vectors = n <= 3 or dtype.to_real() == w.F64
            for op in ("pinv", "eigvalsh", "eigh", "svd", "eigvals") if has_exact_vectors and n <= 40 else ("pinv",):
                yield w.spectral(f"{op} {name}", op, (min(batch, 70), n + 2 * (op == "pinv"), n), dtype)
            yield w.cholesky_solve(f"cholesky_solve {name}", (batch, n, n), (batch, n, 9), dtype)
            yield from (w.pivoted(f"{columns} columns {name}", batch, n, dtype, columns) for columns in (0, 5))


def _laid_out(problem: w.Workload, layout: str) -> w.Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        # Whole numbers give an extremum many ties.
        given = [t.round() if problem.family == "reduce" else t for t in problem.inputs(device)]
        return [LAYOUTS[layout](t) if is_differentiable(t) else t for t in given]

    return replace(problem, name=f"{problem.name} {layout}", inputs=inputs)


def takes(route: str, plan: Explanation) -> bool:
    family, name = route.split(".")
    fused = any(step.detail == "in the same kernel" for step in plan.steps)
    if family == "matmul_grad":
        return fused and plan["dy"].route == name
    if family == "solve_grad":
        return not fused and (" k=" in plan["da"].detail if name == "product" else plan["da"].route == name)
    if route == "matmul_max.chunks":  # whose steps are products and reductions
        return plan.forward[0].route != "fused"
    if route == "factor.staged":  # whose steps are the small family's
        return plan.forward[0].route in ("thread", "subwarp", "block", "loops")
    if route == "factor.blocked":  # whose steps include solves, which have a route of that name too
        return any(step.route == name and "columns=" not in step.detail for step in plan.steps)
    steps = plan.forward if fused and family == "matmul" else plan.steps
    return any(step.route == name and step.result != "dbias" for step in steps)


def cases(route: str, device: str) -> Iterator[tuple[w.Workload, Explanation]]:
    """The problems that the route takes when it is forced, in a seeded order, with their plans."""
    problems = list(itertools.product(_problems(route.split(".")[0].removesuffix("_grad")), LAYOUTS))
    random.Random(0).shuffle(problems)
    for case in itertools.starmap(_laid_out, problems):
        with torchops.routes(route):
            plan = torchops.explain(partial(case.call, torchops), *case.inputs("meta"), device=device, quiet=True)
        if takes(route, plan):
            yield case, plan


def check(route: str, case: w.Workload, device: str, tolerance: float | None = None) -> None:
    inputs = case.inputs(device)
    wide = [t.to(torch.promote_types(t.dtype, w.F64)) if is_differentiable(t) else t for t in inputs]
    out, dtype = case.call(STOCK, *wide), inputs[0].dtype
    grad = torch.randn_like(out).to(dtype if out.is_complex() else dtype.to_real())
    expected = training_step(partial(case.call, STOCK), wide, grad.to(out.dtype))()
    with torchops.routes(route):
        results = training_step(partial(case.call, torchops), inputs, grad)()
    for place, (got, want) in enumerate(zip(results, expected, strict=True)):
        # A sum's error follows the size of its terms, for which the results' mean size stands.
        bound = 2 * (tolerance or TOLERANCE[grad.dtype]) * (want.abs() + want.abs().square().mean().sqrt())
        if not ((got - want).abs() <= bound).all():
            raise AssertionError(f"{route} is wrong in result {place} of {case.name}")


def _check_the_rest() -> None:
    """The kernels that no route's name reaches."""
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for (a, b), dtype in itertools.product(GATHERED + PRODUCTS[5:9], (w.F32, torch.complex64)):
        check("matmul.dmma", w.product(f"TF32 {dtype} {a} @ {b}", a, b, dtype), "cuda", tolerance=2e-3)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for dtype in (w.BF16, w.F32, w.F64):
        x = torch.randn(1003, dtype=dtype, device="cuda")
        torch.testing.assert_close(torchops.distributed.reduce(x, 0, "max"), x, rtol=0, atol=0)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"default: all of {', '.join(route_names())}")
    parser.add_argument("--each", type=int, default=40, help="the most problems for a route")
    parser.add_argument(
        "--no-half-blas", action="store_true", help="for racecheck, under which cuBLAS's own half kernels crash"
    )
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for route in args.routes or route_names():
        allowed = (
            case
            for case, plan in cases(route, device)
            if not args.no_half_blas or case.inputs("meta")[0].itemsize > 2 or "blas" not in str(plan)
        )
        chosen = list(itertools.islice(allowed, args.each))
        for case in chosen:
            check(route, case, device)
        print(f"{route}: {len(chosen)} right on {device}", flush=True)
    if device == "cuda" and not args.routes:
        _check_the_rest()


if __name__ == "__main__":
    main()
