"""Eigenvalues, singular values, pseudoinverses and least squares of small matrices, with torch's signatures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import RETURN_TYPES, deliver, deliver_each


@declare("vectors", "torch.linalg.eigh")
def eigh(input: Tensor, UPLO: str = "L", *, out: Any = None) -> Any:
    """Computes the eigenvalues and eigenvectors of Hermitian matrices, as `torch.linalg.eigh` does.

    It finds `input = V @ diag(w) @ V.mH`, where the columns of `V` are orthonormal. An eigenvector is defined only up
    to its sign, or in a complex type its phase. Our kernels make the largest element of each one real and positive, so
    the signs may differ from torch's.

    Args:
        input: Symmetric or Hermitian matrices `[*, n, n]`.
        UPLO: "L" to read the lower triangle, or "U" to read the upper.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(eigenvalues, eigenvectors)`. The values `w` are real `[*, n]`, and ascend. `V` is `[*, n, n]`.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> w, V = torchops.eigh(torch.tensor([[34.0, 12.0], [12.0, 41.0]]))
        >>> w.round()
        tensor([25., 50.])
        >>> V
        tensor([[ 0.8000,  0.6000],
                [-0.6000,  0.8000]])
    """
    return RETURN_TYPES.linalg_eigh(deliver_each(ops.eigh.default(input, UPLO), out))


@declare("decompositions", "torch.linalg.eigvalsh")
def eigvalsh(input: Tensor, UPLO: str = "L", *, out: Tensor | None = None) -> Tensor:
    """Computes the eigenvalues of Hermitian matrices, as `torch.linalg.eigvalsh` does.

    They are the `w` of `input = V @ diag(w) @ V.mH`. It computes the vectors only if a gradient will need them.

    Args:
        input: Symmetric or Hermitian matrices `[*, n, n]`.
        UPLO: "L" to read the lower triangle, or "U" to read the upper.
        out: A tensor to copy the result into.

    Returns:
        The real values `[*, n]`, in ascending order.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> torchops.eigvalsh(torch.tensor([[1.0, 0.5], [0.5, 1.0]]))
        tensor([0.5000, 1.5000])
    """
    return deliver(ops.eigvalsh.default(input, UPLO), out)


@declare("vectors", "torch.linalg.svd")
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None, out: Any = None) -> Any:
    """Computes singular value decompositions, as `torch.linalg.svd` does.

    It finds `A = U @ diag(S) @ Vh`, where the columns of `U` and the rows of `Vh` are orthonormal. A pair of singular
    vectors is defined only up to its sign, or in a complex type its phase. Our kernels make the largest element of each
    right vector real and positive, so the signs may differ from torch's.

    Args:
        A: Matrices `[*, m, n]`.
        full_matrices: Whether to extend `U` and `Vh` to square matrices.
        driver: The name of one of cuSOLVER's methods. Giving one sends the call to torch.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(U, S, Vh)`. With `k = min(m, n)`, the values `S` are real `[*, k]`, and descend. `U` is
        `[*, m, k]` and `Vh` is `[*, k, n]`, or with `full_matrices` they are `[*, m, m]` and `[*, n, n]`.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> U, S, Vh = torchops.svd(torch.tensor([[-1.5, -2.0]]), full_matrices=False)
        >>> U.round(), S, Vh
        (tensor([[-1.]]), tensor([2.5000]), tensor([[0.6000, 0.8000]]))
    """
    return RETURN_TYPES.linalg_svd(deliver_each(ops.svd.default(A, full_matrices, driver=driver), out))


@declare("decompositions", "torch.linalg.svdvals")
def svdvals(A: Tensor, *, driver: str | None = None, out: Tensor | None = None) -> Tensor:
    """Computes singular values, as `torch.linalg.svdvals` does.

    They are the `S` of `A = U @ diag(S) @ Vh`. It computes the vectors only if a gradient will need them.

    Args:
        A: Matrices `[*, m, n]`.
        driver: The name of one of cuSOLVER's methods. Giving one sends the call to torch.
        out: A tensor to copy the result into.

    Returns:
        The real values `[*, min(m, n)]`, in descending order.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> torchops.svdvals(torch.tensor([[0.0, -0.5], [2.5, 0.0]]))
        tensor([2.5000, 0.5000])
    """
    return deliver(ops.svdvals.default(A, driver=driver), out)


@declare("decompositions", "torch.linalg.pinv")
def pinv(
    input: Tensor,
    rcond: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes pseudoinverses, as `torch.linalg.pinv` does.

    From `input = U @ diag(S) @ Vh` it computes `Vh.mH @ diag(1 / S) @ U.mH`. A singular value is left out unless it
    exceeds both `atol`, and `rtol` times the largest one. Each tolerance is a number, or a tensor that broadcasts with
    the batch.

    Args:
        input: Matrices `[*, m, n]`.
        rcond: An older name for `rtol`, which cannot be given together with `atol` or `rtol`.
        hermitian: Whether the matrices are Hermitian. Then only the lower triangle is read.
        atol: The absolute tolerance. The default is 0.
        rtol: The relative tolerance. The default is `max(m, n)` times the dtype's epsilon, or 0 where `atol` is
            positive.
        out: A tensor to copy the result into.

    Returns:
        The pseudoinverses `[*, n, m]`.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> torchops.pinv(torch.tensor([[3.0], [4.0]]))
        tensor([[0.1200, 0.1600]])
    """
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("torchops.pinv: give either rcond, or atol and rtol")
    tolerances = {"atol": atol, "rtol": rtol if rcond is None else rcond}
    if not any(isinstance(value, Tensor) for value in tolerances.values()):
        return deliver(ops.pinv.default(input, **tolerances, hermitian=hermitian), out)
    tensors = {
        name: value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        for name, value in tolerances.items()
        if value is not None
    }
    batch = torch.broadcast_shapes(input.shape[:-2], *(t.shape for t in tensors.values()))
    return deliver(ops._pinv.default(input.expand(batch + input.shape[-2:]), **tensors, hermitian=hermitian), out)


@declare("decompositions", "torch.linalg.lstsq", switch_options={"least_norm": False})
def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None, out: Any = None) -> Any:
    """Solves least-squares problems, as `torch.linalg.lstsq` does.

    It finds the `X` that minimises the norm of `A @ X - B`. Our kernel serves the driver "gels", which is the only one
    on a GPU, and does not wait for the device. The other drivers are torch's, and so is the default on the CPU.

    With "gels", a singular matrix gets the solution of least norm, `pinv(A, rtol=4 * epsilon) @ B`. A matrix counts
    as singular if its condition number exceeds `1 / (4 * epsilon)` once its columns, or a wide matrix's rows,
    have been scaled alike. The gradient is that of `pinv(A) @ B`, as torch's is.

    Args:
        input: The matrices `A`, of `[*, m, n]`.
        b: The right-hand sides `B`, of `[*, m, k]` with a batch that broadcasts, or a vector `[*, m]` for each matrix.
        rcond: The relative size below which a singular value counts as zero. As in torch, "gels" ignores it.
        driver: The name of LAPACK's method: "gels", or on the CPU also "gelsy", "gelsd" or "gelss".
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(solution, residuals, rank, singular_values)`. `solution` is `[*, n, k]` or `[*, n]`. With
        "gels", `residuals` has the sum of squared errors of each right-hand side if `m > n`, and the rest are empty.

    Example:
        >>> A = torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])  # fits a line to three points
        >>> torchops.lstsq(A, torch.tensor([1.0, 2.0, 4.0]), driver="gels").solution
        tensor([0.8333, 1.5000])
    """
    return RETURN_TYPES.linalg_lstsq(deliver_each(ops.lstsq.default(input, b, rcond, driver=driver), out))


@declare("vectors", "torch.linalg.eig")
def eig(input: Tensor, *, out: Any = None) -> Any:
    """Computes the eigenvalues and eigenvectors of square matrices, as `torch.linalg.eig` does.

    It finds `input @ V = V @ diag(w)`. The values are in no particular order, which may differ from torch's. Those of a
    real matrix are exactly real, or are adjacent conjugates. Each column of `V` has norm 1, and our kernels make its
    largest element real and positive.

    Each matrix is balanced first, which keeps the roots of a badly scaled polynomial accurate. If that leaves a vector
    with a residual of about 1% of the matrix, the matrix is factored again without scaling. Its values may then differ
    from those of `eigvals`, in their order and by rounding errors of the largest.

    Args:
        input: Square matrices `[*, n, n]`.
        out: A tuple of tensors to copy the results into.

    Returns:
        The named tuple `(eigenvalues, eigenvectors)`, of `[*, n]` and `[*, n, n]`. Both are complex.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> A = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> w, V = torchops.eig(A)
        >>> torch.allclose(A.to(V.dtype) @ V, V * w, atol=1e-6)
        True
    """
    return RETURN_TYPES.linalg_eig(deliver_each(ops.eig.default(input), out))


@declare("vectors", "torch.linalg.eigvals")
def eigvals(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the eigenvalues of square matrices, as `torch.linalg.eigvals` does.

    They are the `w` of `input @ V = V @ diag(w)`. It computes the vectors only if a gradient will need them.

    Args:
        input: Square matrices `[*, n, n]`.
        out: A tensor to copy the result into.

    Returns:
        The complex values `[*, n]`, in no particular order.

    Raises:
        torch.linalg.LinAlgError: If a matrix does not converge. The call waits for the device to find out.

    Example:
        >>> torchops.eigvals(torch.tensor([[0.0, -0.5], [0.5, 0.0]])).imag.sort().values
        tensor([-0.5000,  0.5000])
    """
    return deliver(ops.eigvals.default(input), out)
