"""Eigenvalues, singular values, pseudoinverses and least squares of small matrices, with torch's signatures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchops._library import ops
from torchops.ops.declaration import declare
from torchops.ops.out import deliver, deliver_each

# Torch's stubs lack those of linalg.
_TUPLES: Any = torch.return_types


@declare("vectors", "torch.linalg.eigh")
def eigh(input: Tensor, UPLO: str = "L", *, out: Any = None) -> Any:
    """`torch.linalg.eigh`: `(w, V)` with `A = V @ diag(w) @ V.mH`, for Hermitian matrices `[*, n, n]`.

    It reads the lower triangle, or the upper if `UPLO` is "U". The values `[*, n]` ascend, and the largest element of
    each column of `V` is real and positive. It waits for the device, to raise if a matrix fails.
    """
    return _TUPLES.linalg_eigh(deliver_each(ops.eigh.default(input, UPLO), out))


@declare("decompositions", "torch.linalg.eigvalsh")
def eigvalsh(input: Tensor, UPLO: str = "L", *, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.eigvalsh`: the values of `eigh`. It computes vectors only if a gradient will need them."""
    return deliver(ops.eigvalsh.default(input, UPLO), out)


@declare("vectors", "torch.linalg.svd")
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None, out: Any = None) -> Any:
    """`torch.linalg.svd`: `(U, S, Vh)` with `A = U @ diag(S) @ Vh`, for matrices `[*, m, n]`.

    The `min(m, n)` values descend. `U` and `Vh` are square with `full_matrices`, and otherwise have a vector for each
    value. The largest element of each right vector is real and positive. It waits for the device, to raise if a matrix
    fails. Naming a `driver` sends the call to torch.
    """
    return _TUPLES.linalg_svd(deliver_each(ops.svd.default(A, full_matrices, driver=driver), out))


@declare("decompositions", "torch.linalg.svdvals")
def svdvals(A: Tensor, *, driver: str | None = None, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.svdvals`: the values of `svd`. It computes vectors only if a gradient will need them."""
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
    """`torch.linalg.pinv`: the pseudoinverses `[*, n, m]` of matrices `[*, m, n]`.

    A singular value counts as zero unless it exceeds both `atol`, and `rtol` times the largest. Each is a number, or a
    tensor that broadcasts to the batch. `rtol`, which `rcond` is an older name for, defaults to `max(m, n)` times the
    dtype's epsilon, or to 0 where `atol` is positive. With `hermitian`, only the lower triangle is read.
    """
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("torchops.pinv: give either rcond, or atol and rtol")
    tolerances = {"atol": atol, "rtol": rtol if rcond is None else rcond}
    if not any(isinstance(value, Tensor) for value in tolerances.values()):
        return deliver(ops.pinv.default(input, **tolerances, hermitian=hermitian), out)
    tensors = {name: torch.as_tensor(value) for name, value in tolerances.items() if value is not None}
    return deliver(ops._pinv.default(input, **tensors, hermitian=hermitian), out)


@declare("decompositions", "torch.linalg.lstsq", switch_options={"least_norm": False})
def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None, out: Any = None) -> Any:
    """`torch.linalg.lstsq`: the `solution` X that minimises `|A @ X - B|`, for `A = input` of `[*, m, n]`.

    `B = b` is `[*, m, k]` or `[*, m]`. `residuals` has the sums of squared errors if `m > n`. The driver "gels", the
    only one on a GPU, runs our kernel, which gives the solution of least norm if `A` is singular. As in torch it
    ignores `rcond`, and leaves `rank` and `singular_values` empty. The other drivers are torch's.
    """
    return _TUPLES.linalg_lstsq(deliver_each(ops.lstsq.default(input, b, rcond, driver=driver), out))


@declare("vectors", "torch.linalg.eig")
def eig(input: Tensor, *, out: Any = None) -> Any:
    """`torch.linalg.eig`: complex `(w, V)` with `A @ V = V @ diag(w)`, for matrices `[*, n, n]`.

    The values `[*, n]` are in no particular order. Those of a real matrix are exactly real, or adjacent conjugates.
    Each column of `V` has norm 1, and its largest element is real and positive. It waits for the device, to raise if a
    matrix fails.
    """
    return _TUPLES.linalg_eig(deliver_each(ops.eig.default(input), out))


@declare("vectors", "torch.linalg.eigvals")
def eigvals(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.eigvals`: the values of `eig`. It computes vectors only if a gradient will need them."""
    return deliver(ops.eigvals.default(input), out)
