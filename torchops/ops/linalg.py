"""The solves and factorisations, with the signatures of `torch.linalg` and `torch.cholesky_solve`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import deliver, deliver_each

# Torch's stubs lack those of linalg.
_TUPLES: Any = torch.return_types


@declare(
    "solves",
    "torch.linalg.solve_triangular",
    only="solve_triangular triangular_solve",
    stock=lambda A, B, **options: torch.linalg.solve_triangular(A, B, **options),
)
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Tensor | None = None
) -> Tensor:
    """`torch.linalg.solve_triangular`. It also takes fp16 and bf16, which it solves in fp32."""
    return deliver(ops.triangular_solve.default(A, B, upper, False, unitriangular, left=left), out)


@declare(
    "solves", "torch.linalg.cholesky", "torch.cholesky", "torch.Tensor.cholesky", switch_options={"check_nan": False}
)
def cholesky(input: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.cholesky`. It waits for the device, to raise if a matrix is not positive definite."""
    return deliver(ops.cholesky.default(input, upper=upper), out)


@declare("solves", "torch.linalg.cholesky_ex", only="cholesky", switch_options={"check_nan": False})
def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.cholesky_ex`: the factor `L`, and LAPACK's `info` for each matrix."""
    results = ops.cholesky_ex.default(input, upper=upper, check_errors=check_errors)
    return _TUPLES.linalg_cholesky_ex(deliver_each(results, out))


@declare("solves", "torch.cholesky_solve", "torch.Tensor.cholesky_solve")
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`torch.cholesky_solve`: `input` is the right-hand side, and `input2` the factor, which is never expanded."""
    return deliver(ops.cholesky_solve.default(input, input2, upper), out)


@declare("solves", "torch.linalg.inv", "torch.inverse", "torch.Tensor.inverse")
def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.inv`. It waits for the device, to raise if a matrix is singular."""
    return deliver(ops.inv.default(A), out)


@declare("solves", "torch.linalg.inv_ex", only="inv")
def inv_ex(A: Tensor, *, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.inv_ex`: the `inverse`, and LAPACK's `info` for each matrix."""
    return _TUPLES.linalg_inv_ex(deliver_each(ops.inv_ex.default(A, check_errors=check_errors), out))


@declare("solves", "torch.linalg.solve")
def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.solve`. It waits for the device, to raise if a matrix is singular."""
    return deliver(ops.solve.default(A, B, left=left), out)


@declare("solves", "torch.linalg.solve_ex", only="solve")
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.solve_ex`: the `result`, and LAPACK's `info` for each matrix."""
    results = ops.solve_ex.default(A, B, left=left, check_errors=check_errors)
    return _TUPLES.linalg_solve_ex(deliver_each(results, out))
