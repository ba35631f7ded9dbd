"""The factorisations, with the signatures of `torch.linalg` and `torch.cholesky_solve`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._foreign import or_torch
from torchops._library import ops
from torchops._out import deliver

ops._factor_gradient_is_triangular()  # asks torch now, where it cannot be mistaken for a call of the program's

# Torch's stubs lack those of linalg.
_TUPLES: Any = torch.return_types


def _delivered(results: tuple[Tensor, Tensor], out: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    return results if out is None else (deliver(results[0], out[0]), deliver(results[1], out[1]))


@or_torch(torch.linalg.cholesky)
def cholesky(input: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.cholesky`. It waits for the device, to raise if a matrix is not positive definite."""
    return deliver(ops.cholesky.default(input, upper=upper), out)


@or_torch(torch.linalg.cholesky_ex)
def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.cholesky_ex`: the factor `L`, and LAPACK's `info` for each matrix."""
    results = ops.cholesky_ex.default(input, upper=upper, check_errors=check_errors)
    return _TUPLES.linalg_cholesky_ex(_delivered(results, out))


@or_torch(torch.cholesky_solve)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`torch.cholesky_solve`: `input` is the right-hand side, and `input2` the factor, which is never expanded."""
    return deliver(ops.cholesky_solve.default(input, input2, upper), out)


@or_torch(torch.linalg.inv)
def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.inv`. It waits for the device, to raise if a matrix is singular."""
    return deliver(ops.inv.default(A), out)


@or_torch(torch.linalg.inv_ex)
def inv_ex(A: Tensor, *, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.inv_ex`: the `inverse`, and LAPACK's `info` for each matrix."""
    return _TUPLES.linalg_inv_ex(_delivered(ops.inv_ex.default(A, check_errors=check_errors), out))


@or_torch(torch.linalg.solve)
def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.solve`. It waits for the device, to raise if a matrix is singular."""
    return deliver(ops.solve.default(A, B, left=left), out)


@or_torch(torch.linalg.solve_ex)
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.solve_ex`: the `result`, and LAPACK's `info` for each matrix."""
    results = ops.solve_ex.default(A, B, left=left, check_errors=check_errors)
    return _TUPLES.linalg_solve_ex(_delivered(results, out))
