"""PyTorch operators that work on strides directly. The functions have torch's signatures."""

from torchops import _compile, _flops, distributed  # noqa: F401
from torchops._compare import compare
from torchops._einsum import einsum
from torchops._explain import Explanation, Step, explain
from torchops._fused import linear_cross_entropy, matmul_max
from torchops._linalg import cholesky, cholesky_ex, cholesky_solve, inv, inv_ex, solve, solve_ex
from torchops._override import disable, enable, override
from torchops._products import addmm, baddbmm, bmm, linear, matmul, mm
from torchops._reductions import amax, amin, logsumexp, max, mean, min, nansum, sum
from torchops._report import Report
from torchops._routes import routes
from torchops._solve import solve_triangular

__version__ = "0.1.0"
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
    "cholesky_solve",
    "compare",
    "disable",
    "distributed",
    "einsum",
    "enable",
    "explain",
    "inv",
    "inv_ex",
    "linear",
    "linear_cross_entropy",
    "logsumexp",
    "matmul",
    "matmul_max",
    "max",
    "mean",
    "min",
    "mm",
    "nansum",
    "override",
    "routes",
    "solve",
    "solve_ex",
    "solve_triangular",
    "sum",
]
