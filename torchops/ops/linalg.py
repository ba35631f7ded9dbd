"""The solves and factorisations, with the signatures of `torch.linalg` and `torch.cholesky_solve`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import RETURN_TYPES, deliver, deliver_each


@declare(
    "solves",
    "torch.linalg.solve_triangular",
    only="solve_triangular triangular_solve",
    stock=lambda A, B, **options: torch.linalg.solve_triangular(A, B, **options),
)
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Tensor | None = None
) -> Tensor:
    """Solves triangular systems of equations, as `torch.linalg.solve_triangular` does.

    It finds the `X` of `A @ X = B` by substitution. The batch axes `*` broadcast, and a matrix that is shared is never
    expanded. It also takes fp16 and bf16, which it solves in fp32.

    Args:
        A: Matrices `[*, n, n]`, of which only one triangle is read.
        B: Right-hand sides `[*, n, k]`, or `[*, k, n]` if `left` is False.
        upper: Whether to read the upper triangle, and not the lower.
        left: Whether to solve `A @ X = B`, and not `X @ A = B`.
        unitriangular: Whether to take the diagonal as ones, without reading it.
        out: A tensor to copy the result into.

    Returns:
        `X`, of `B`'s shape after the batches have been broadcast.

    Example:
        >>> A = torch.tensor([[2.0, 0.0], [1.0, 1.0]])
        >>> torchops.solve_triangular(A, torch.tensor([[4.0], [5.0]]), upper=False).flatten()
        tensor([2., 3.])
    """
    return deliver(ops.triangular_solve.default(A, B, upper, False, unitriangular, left=left), out)


@declare(
    "solves", "torch.linalg.cholesky", "torch.cholesky", "torch.Tensor.cholesky", switch_options={"check_nan": False}
)
def cholesky(input: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """Factors positive definite matrices, as `torch.linalg.cholesky` does.

    It finds the lower triangular `L` with a positive diagonal for which `input = L @ L.mH`. It waits for the device so
    that it can raise, which `cholesky_ex` does not.

    Args:
        input: Symmetric or Hermitian matrices `[*, n, n]`.
        upper: Whether to return the upper factor `U = L.mH`.
        out: A tensor to copy the result into.

    Returns:
        The factors `[*, n, n]`, with zeros in the other triangle.

    Raises:
        torch.linalg.LinAlgError: If a matrix is not positive definite.

    Example:
        >>> torchops.cholesky(torch.tensor([[4.0, 2.0], [2.0, 10.0]]))
        tensor([[2., 0.],
                [1., 3.]])
    """
    return deliver(ops.cholesky.default(input, upper=upper), out)


@declare("solves", "torch.linalg.cholesky_ex", only="cholesky", switch_options={"check_nan": False})
def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False, out: Any = None) -> Any:
    """Computes `cholesky` and reports failures in a tensor, as `torch.linalg.cholesky_ex` does.

    It finds the `L` of `input = L @ L.mH`. A matrix that fails does not affect the others.

    Args:
        input: Symmetric or Hermitian matrices `[*, n, n]`.
        upper: Whether to return the upper factor `U = L.mH`.
        check_errors: Whether to wait for the device and raise if any `info` is not 0.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(L, info)`. `L` is `[*, n, n]`. `info` is int32 `[*]`, and holds 0, or the order of the first
        leading minor that is not positive definite.

    Example:
        >>> torchops.cholesky_ex(torch.stack([torch.eye(2), torch.ones(2, 2)])).info
        tensor([0, 2], dtype=torch.int32)
    """
    results = ops.cholesky_ex.default(input, upper=upper, check_errors=check_errors)
    return RETURN_TYPES.linalg_cholesky_ex(deliver_each(results, out))


@declare("solves", "torch.cholesky_solve", "torch.Tensor.cholesky_solve")
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Solves systems of equations from their Cholesky factors, as `torch.cholesky_solve` does.

    It finds the `X` of `L @ L.mH @ X = B`. The batch axes `*` broadcast, and a factor that is shared is never expanded.

    Args:
        input: The right-hand sides `B`, of `[*, n, k]`.
        input2: The factors `L`, of `[*, n, n]`.
        upper: Whether the factors are upper ones, `U = L.mH`.
        out: A tensor to copy the result into.

    Returns:
        `X`, of `[*, n, k]`.

    Example:
        >>> L = torchops.cholesky(torch.tensor([[4.0, 2.0], [2.0, 10.0]]))
        >>> torchops.cholesky_solve(torch.tensor([[8.0], [22.0]]), L).flatten()
        tensor([1., 2.])
    """
    return deliver(ops.cholesky_solve.default(input, input2, upper), out)


@declare("solves", "torch.linalg.inv", "torch.inverse", "torch.Tensor.inverse")
def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Inverts matrices, as `torch.linalg.inv` does.

    It finds the `X` of `A @ X = I`, by LU with partial pivoting. It waits for the device so that it can raise, which
    `inv_ex` does not.

    Args:
        A: Square matrices `[*, n, n]`.
        out: A tensor to copy the result into.

    Returns:
        The inverses `[*, n, n]`.

    Raises:
        torch.linalg.LinAlgError: If a matrix is singular.

    Example:
        >>> torchops.inv(torch.tensor([[2.0, 1.0], [1.0, 1.0]]))
        tensor([[ 1., -1.],
                [-1.,  2.]])
    """
    return deliver(ops.inv.default(A), out)


@declare("solves", "torch.linalg.inv_ex", only="inv")
def inv_ex(A: Tensor, *, check_errors: bool = False, out: Any = None) -> Any:
    """Computes `inv` and reports failures in a tensor, as `torch.linalg.inv_ex` does.

    It finds the `X` of `A @ X = I`. A singular matrix does not affect the others.

    Args:
        A: Square matrices `[*, n, n]`.
        check_errors: Whether to wait for the device and raise if any `info` is not 0.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(inverse, info)`. `inverse` is `[*, n, n]`. `info` is int32, and holds for each matrix of `A`
        either 0 or the place of its first zero pivot, counted from 1.

    Example:
        >>> torchops.inv_ex(torch.stack([torch.eye(2), torch.ones(2, 2)])).info
        tensor([0, 2], dtype=torch.int32)
    """
    return RETURN_TYPES.linalg_inv_ex(deliver_each(ops.inv_ex.default(A, check_errors=check_errors), out))


@declare("solves", "torch.linalg.solve")
def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """Solves square systems of equations, as `torch.linalg.solve` does.

    It finds the `X` of `A @ X = B`, by LU with partial pivoting. The batch axes `*` broadcast. It waits for the device
    so that it can raise, which `solve_ex` does not.

    Args:
        A: Square matrices `[*, n, n]`.
        B: Right-hand sides `[*, n, k]`, or `[*, k, n]` if `left` is False. With `left`, it may also be one vector
            `[n]`, or have the shape `A.shape[:-1]` of a vector for each matrix.
        left: Whether to solve `A @ X = B`, and not `X @ A = B`.
        out: A tensor to copy the result into.

    Returns:
        `X`, of `B`'s shape after the batches have been broadcast.

    Raises:
        torch.linalg.LinAlgError: If a matrix is singular.

    Example:
        >>> torchops.solve(torch.tensor([[2.0, 1.0], [1.0, 1.0]]), torch.tensor([4.0, 3.0]))
        tensor([1., 2.])
    """
    return deliver(ops.solve.default(A, B, left=left), out)


@declare("solves", "torch.linalg.solve_ex", only="solve")
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False, out: Any = None) -> Any:
    """Computes `solve` and reports failures in a tensor, as `torch.linalg.solve_ex` does.

    It finds the `X` of `A @ X = B`. A singular matrix does not affect the others.

    Args:
        A: Square matrices `[*, n, n]`.
        B: Right-hand sides, as for `solve`.
        left: Whether to solve `A @ X = B`, and not `X @ A = B`.
        check_errors: Whether to wait for the device and raise if any `info` is not 0.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(result, info)`. `result` is `X`. `info` is int32, and holds for each matrix of `A` either 0 or
        the place of its first zero pivot, counted from 1.

    Example:
        >>> torchops.solve_ex(torch.stack([torch.eye(2), torch.ones(2, 2)]), torch.ones(2, 2, 1)).info
        tensor([0, 2], dtype=torch.int32)
    """
    results = ops.solve_ex.default(A, B, left=left, check_errors=check_errors)
    return RETURN_TYPES.linalg_solve_ex(deliver_each(results, out))
