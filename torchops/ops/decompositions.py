"""Determinants, LU, QR and the matrix exponential of batches of small matrices, with torch's signatures."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import RETURN_TYPES, deliver, deliver_each


@declare("decompositions", "torch.linalg.det", "torch.det", "torch.Tensor.det")
def det(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes determinants, as `torch.linalg.det` does.

    A determinant is the product of the pivots of an LU factorisation, negated for each exchange of rows. Its gradient
    is the matrix of cofactors, which is right for a singular matrix too.

    Args:
        A: Square matrices `[*, n, n]`.
        out: A tensor to copy the result into.

    Returns:
        The determinants `[*]`.

    Example:
        >>> torchops.det(torch.tensor([[2.0, 1.0], [4.0, 5.0]]))
        tensor(6.)
    """
    return deliver(ops.det.default(A), out)


@declare("decompositions", "torch.linalg.slogdet", "torch.slogdet", "torch.Tensor.slogdet")
def slogdet(A: Tensor, *, out: Any = None) -> Any:
    """Computes the signs and logarithms of determinants, as `torch.linalg.slogdet` does.

    They satisfy `det(A) = sign * exp(logabsdet)`. A singular matrix has a sign of 0 and a `logabsdet` of `-inf`.

    Args:
        A: Square matrices `[*, n, n]`.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(sign, logabsdet)`, each of `[*]`. `logabsdet` is real, and the sign of a complex matrix is a
        complex number of modulus 1.

    Example:
        >>> sign, logabsdet = torchops.slogdet(torch.tensor([[0.0, 1.0], [2.0, 0.0]]))
        >>> sign, logabsdet
        (tensor(-1.), tensor(0.6931))
    """
    return RETURN_TYPES.linalg_slogdet(deliver_each(ops.slogdet.default(A), out))


@declare("decompositions", "torch.logdet", "torch.Tensor.logdet", only="slogdet")
def logdet(input: Tensor) -> Tensor:
    """Computes the logarithms of determinants, as `torch.logdet` does.

    It computes `log(det(input))`, which is `-inf` for a singular matrix, and NaN for a negative real determinant.

    Args:
        input: Square matrices `[*, n, n]`.

    Returns:
        The logarithms `[*]`.

    Example:
        >>> torchops.logdet(2 * torch.eye(3))
        tensor(2.0794)
    """
    return deliver(ops.logdet.default(input), None)


@declare("decompositions", "torch.linalg.lu_factor")
def lu_factor(A: Tensor, *, pivot: bool = True, out: Any = None) -> Any:
    """Computes LU factorisations with partial pivoting, as `torch.linalg.lu_factor` does.

    It finds `A = P @ L @ U`, where `P` permutes the rows, `L` is lower triangular with ones on its diagonal, and `U` is
    upper triangular. It waits for the device so that it can raise, which `lu_factor_ex` does not.

    Args:
        A: Matrices `[*, m, n]`.
        pivot: Whether to exchange rows. With False, torch computes the result.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(LU, pivots)`. `LU` is `[*, m, n]`, with `U` on and above its diagonal and `L` below it.
        `pivots` is int32 `[*, min(m, n)]`, and names the row that each step exchanged with its own, counted from 1.

    Raises:
        RuntimeError: If a pivot is zero.

    Example:
        >>> LU, pivots = torchops.lu_factor(torch.tensor([[2.0, 1.0], [4.0, 6.0]]))
        >>> LU.tolist(), pivots.tolist()
        ([[4.0, 6.0], [0.5, -2.0]], [2, 2])
    """
    return RETURN_TYPES.linalg_lu_factor(deliver_each(ops.lu_factor.default(A, pivot=pivot), out))


@declare("decompositions", "torch.linalg.lu_factor_ex", only="lu_factor")
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    """Computes `lu_factor` and reports failures in a tensor, as `torch.linalg.lu_factor_ex` does.

    It finds `A = P @ L @ U`. A singular matrix does not affect the others.

    Args:
        A: Matrices `[*, m, n]`.
        pivot: Whether to exchange rows. With False, torch computes the result.
        check_errors: Whether to wait for the device and raise if any `info` is not 0.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(LU, pivots, info)`, of which the first two are as for `lu_factor`. `info` is int32, and holds
        for each matrix of `A` either 0 or the place of its first zero pivot, counted from 1.

    Example:
        >>> torchops.lu_factor_ex(torch.ones(2, 2)).info
        tensor(2, dtype=torch.int32)
    """
    results = ops.lu_factor_ex.default(A, pivot=pivot, check_errors=check_errors)
    return RETURN_TYPES.linalg_lu_factor_ex(deliver_each(results, out))


@declare("decompositions", "torch.linalg.lu_solve")
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False, out: Tensor | None = None
) -> Tensor:
    """Solves systems of equations from their LU factorisations, as `torch.linalg.lu_solve` does.

    It finds the `X` of `A @ X = B`, given what `lu_factor` returned for `A`. The batch axes `*` of `LU` and `B`
    broadcast.

    Args:
        LU: The factors `[*, n, n]`.
        pivots: The row exchanges, int32 `[*, n]`.
        B: Right-hand sides `[*, n, k]`, or `[*, k, n]` if `left` is False.
        left: Whether to solve `A @ X = B`, and not `X @ A = B`.
        adjoint: Whether to take `A.mH` in the place of `A`.
        out: A tensor to copy the result into.

    Returns:
        `X`, of `B`'s shape after the batches have been broadcast.

    Example:
        >>> LU, pivots = torchops.lu_factor(torch.tensor([[2.0, 1.0], [4.0, 6.0]]))
        >>> torchops.lu_solve(LU, pivots, torch.tensor([[4.0], [16.0]])).flatten()
        tensor([1., 2.])
    """
    return deliver(ops.lu_solve.default(LU, pivots, B, left=left, adjoint=adjoint), out)


@declare("decompositions", "torch.cholesky_inverse", "torch.Tensor.cholesky_inverse")
def cholesky_inverse(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Inverts matrices from their Cholesky factors, as `torch.cholesky_inverse` does.

    It computes `inv(L @ L.mH)`.

    Args:
        input: The factors `L`, of `[*, n, n]`.
        upper: Whether the factors are upper ones, `U = L.mH`.
        out: A tensor to copy the result into.

    Returns:
        The inverses `[*, n, n]`.

    Example:
        >>> torchops.cholesky_inverse(torch.tensor([[1.0, 0.0], [1.0, 1.0]]))
        tensor([[ 2., -1.],
                [-1.,  1.]])
    """
    return deliver(ops.cholesky_inverse.default(input, upper), out)


@declare("decompositions", "torch.linalg.qr")
def qr(A: Tensor, mode: str = "reduced", *, out: Any = None) -> Any:
    """Computes QR factorisations, as `torch.linalg.qr` does.

    It finds `A = Q @ R`, where the columns of `Q` are orthonormal and `R` is upper triangular. The signs are those that
    LAPACK chooses, so the factors are torch's.

    Args:
        A: Matrices `[*, m, n]`.
        mode: "reduced" for `k = min(m, n)`, "complete" for `k = m`, or "r" for the reduced `R` and an empty `Q`.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(Q, R)`, of `[*, m, k]` and `[*, k, n]`.

    Example:
        >>> Q, R = torchops.qr(torch.tensor([[3.0], [4.0]]))
        >>> Q.flatten()
        tensor([-0.6000, -0.8000])
        >>> round(R.item(), 4)
        -5.0
    """
    return RETURN_TYPES.linalg_qr(deliver_each(ops.qr.default(A, mode), out))


@declare("decompositions", "torch.linalg.matrix_exp", "torch.matrix_exp", "torch.Tensor.matrix_exp")
def matrix_exp(input: Tensor) -> Tensor:
    """Computes matrix exponentials, as `torch.linalg.matrix_exp` does.

    It computes `I + A + A @ A / 2! + A @ A @ A / 3! + ...` by scaling and squaring. Each matrix is scaled by its own
    norm, so its result does not depend on the rest of the batch. Half types are computed in fp32.

    Args:
        input: The square matrices `A`, of `[*, n, n]`.

    Returns:
        The exponentials `[*, n, n]`.

    Example:
        >>> torchops.matrix_exp(torch.tensor([[0.0, -1.0], [1.0, 0.0]]))  # a rotation by one radian
        tensor([[ 0.5403, -0.8415],
                [ 0.8415,  0.5403]])
    """
    return deliver(ops.matrix_exp.default(input), None)
