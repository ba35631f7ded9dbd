"""PyTorch operators that work on strides directly. The functions have torch's signatures."""

from torchops import distributed
from torchops.diagnostics.compare import compare
from torchops.diagnostics.explain import Explanation, Step, explain
from torchops.diagnostics.report import Report
from torchops.diagnostics.routes import routes
from torchops.ops.einsum import einsum
from torchops.ops.fused import linear_cross_entropy, matmul_max
from torchops.ops.linalg import cholesky, cholesky_ex, cholesky_solve, inv, inv_ex, solve, solve_ex, solve_triangular
from torchops.ops.products import addmm, baddbmm, bmm, linear, matmul, mm
from torchops.ops.reductions import amax, amin, logsumexp, max, mean, min, nansum, sum
from torchops.switch.scopes import disable, enable, override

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
