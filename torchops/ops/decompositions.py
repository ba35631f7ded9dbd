"""Determinants, LU, QR and the matrix exponential of batches of small matrices, with torch's signatures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import deliver, deliver_each

# Torch's stubs lack those of linalg.
_TUPLES: Any = torch.return_types


@declare("decompositions", "torch.linalg.det", "torch.det", "torch.Tensor.det")
def det(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.det`: the determinants `[*]` of matrices `[*, n, n]`, by LU with partial pivoting.

    The gradient is the matrix of cofactors, which is right for a singular matrix too.
    """
    return deliver(ops.det.default(A), out)


@declare("decompositions", "torch.linalg.slogdet", "torch.slogdet", "torch.Tensor.slogdet")
def slogdet(A: Tensor, *, out: Any = None) -> Any:
    """`torch.linalg.slogdet`: `(sign, logabsdet)` of matrices `[*, n, n]`, where `det(A) = sign * exp(logabsdet)`.

    A singular matrix has a sign of 0 and a `logabsdet` of `-inf`.
    """
    return _TUPLES.linalg_slogdet(deliver_each(ops.slogdet.default(A), out))


@declare("decompositions", "torch.logdet", "torch.Tensor.logdet", only="slogdet")
def logdet(input: Tensor) -> Tensor:
    """`torch.logdet`: `log(det(input))` of matrices `[*, n, n]`, which is NaN for a negative real determinant."""
    return deliver(ops.logdet.default(input), None)


@declare("decompositions", "torch.linalg.lu_factor")
def lu_factor(A: Tensor, *, pivot: bool = True, out: Any = None) -> Any:
    """`torch.linalg.lu_factor`: `(LU, pivots)` with `A = P L U`, for matrices `[*, m, n]`.

    `LU` holds both triangles, and `pivots` holds LAPACK's `min(m, n)` row exchanges, counted from 1. It waits for the
    device, to raise if a pivot is zero.
    """
    return _TUPLES.linalg_lu_factor(deliver_each(ops.lu_factor.default(A, pivot=pivot), out))


@declare("decompositions", "torch.linalg.lu_factor_ex", only="lu_factor")
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    """`torch.linalg.lu_factor_ex`: `lu_factor`'s results, and in `info` the first zero pivot of each matrix, or 0."""
    results = ops.lu_factor_ex.default(A, pivot=pivot, check_errors=check_errors)
    return _TUPLES.linalg_lu_factor_ex(deliver_each(results, out))


@declare("decompositions", "torch.linalg.lu_solve")
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False, out: Tensor | None = None
) -> Tensor:
    """`torch.linalg.lu_solve`: the `X` of `A X = B`, from `lu_factor`'s results for `A` of `[*, n, n]`.

    `B` is `[*, n, k]`, and its batch broadcasts with that of `LU`. With `left=False` it solves `X A = B`, and with
    `adjoint=True` it takes `A.mH` for `A`.
    """
    return deliver(ops.lu_solve.default(LU, pivots, B, left=left, adjoint=adjoint), out)


@declare("decompositions", "torch.cholesky_inverse", "torch.Tensor.cholesky_inverse")
def cholesky_inverse(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`torch.cholesky_inverse`: `inv(L @ L.mH)` from lower factors `[*, n, n]`, or `inv(U.mH @ U)` from upper ones."""
    return deliver(ops.cholesky_inverse.default(input, upper), out)


@declare("decompositions", "torch.linalg.qr")
def qr(A: Tensor, mode: str = "reduced", *, out: Any = None) -> Any:
    """`torch.linalg.qr`: `(Q, R)` with `A = Q R`, for matrices `[*, m, n]`, with LAPACK's signs.

    `Q` is `[*, m, k]` and `R` is `[*, k, n]`, where `k` is `min(m, n)`, or `m` if `mode` is "complete". If `mode` is
    "r", `Q` is empty.
    """
    return _TUPLES.linalg_qr(deliver_each(ops.qr.default(A, mode), out))


@declare("decompositions", "torch.linalg.matrix_exp", "torch.matrix_exp", "torch.Tensor.matrix_exp")
def matrix_exp(input: Tensor) -> Tensor:
    """`torch.linalg.matrix_exp`: the sum of `A^k / k!` for matrices `[*, n, n]`.

    Each matrix is scaled by its own norm, so its result does not depend on the rest of the batch. Half types are
    computed in fp32.
    """
    return deliver(ops.matrix_exp.default(input), None)
