"""PyTorch operators that work on strides directly, so that a broadcast operand is never expanded.

The functions have torch's signatures, and each is differentiable. `override` sends torch's own calls to them, and
`explain` and `compare` show what that does for a program.

In a shape such as `[*, m, n]`, the star stands for any number of batch axes. `A.mH` is the conjugate transpose, which
for a real matrix is the transpose. The examples assume `import torch, torchops`. docs/operators.md has what holds for
all the operators: their dtypes, the sizes that our kernels take, and the differences from torch.
"""

from torchops import distributed
from torchops.diagnostics.compare import compare
from torchops.diagnostics.explain import Explanation, Step, explain
from torchops.diagnostics.report import Report
from torchops.diagnostics.routes import routes
from torchops.fuse.model import fuse_loss
from torchops.ops.decompositions import (
    cholesky_inverse,
    det,
    logdet,
    lu_factor,
    lu_factor_ex,
    lu_solve,
    matrix_exp,
    qr,
    slogdet,
)
from torchops.ops.einsum import einsum
from torchops.ops.fused import linear_cross_entropy, matmul_max
from torchops.ops.linalg import cholesky, cholesky_ex, cholesky_solve, inv, inv_ex, solve, solve_ex, solve_triangular
from torchops.ops.products import addmm, baddbmm, bmm, linear, matmul, mm
from torchops.ops.reductions import amax, amin, logsumexp, max, mean, min, nansum, sum
from torchops.ops.spectral import eig, eigh, eigvals, eigvalsh, lstsq, pinv, svd, svdvals
from torchops.switch.scopes import disable, enable, override

__version__ = "0.2.0"
__all__ = [
    "Explanation",
    "Report",
    "Step",
    "addmm",
    "amax",
    "amin",
    "baddbmm",
    "bmm",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_solve",
    "compare",
    "det",
    "disable",
    "distributed",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "einsum",
    "enable",
    "explain",
    "fuse_loss",
    "inv",
    "inv_ex",
    "linear",
    "linear_cross_entropy",
    "logdet",
    "logsumexp",
    "lstsq",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matmul_max",
    "matrix_exp",
    "max",
    "mean",
    "min",
    "mm",
    "nansum",
    "override",
    "pinv",
    "qr",
    "routes",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "sum",
    "svd",
    "svdvals",
]
