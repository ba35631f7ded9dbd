"""Sample calls of every operator, which the tests in operators/ all share. A new operator adds its rows here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from layouts import make

from torchops.ops.declaration import OPERATORS


def as_given(function, *inputs):
    return function(*inputs)


@dataclass
class Case:
    """`call` takes our function or torch's twin, and then random tensors of these shapes. It returns one tensor."""

    operator: str
    shapes: list
    call: Callable = as_given
    complex: bool = True
    half: bool = True  # whether torch takes half types

    def ours(self, *inputs):
        return self.call(OPERATORS[self.operator].function, *inputs)

    def stock(self, *inputs):
        return self.call(OPERATORS[self.operator].stock, *inputs)

    def inputs(self, device, dtype=torch.float64, layout="transposed"):
        return [make(shape, dtype, device, layout).requires_grad_() for shape in self.shapes]


def solving(**options):
    return lambda solve, a, b: solve(
        a + 5 * torch.eye(a.shape[-1], device=a.device), b.float() if b.itemsize == 2 else b, **options
    )


def definite(a):
    return a + a.mH + 20 * torch.eye(a.shape[-1], device=a.device, dtype=a.dtype)


def solved_by_lu(function, lu, b):
    pivots = torch.full(lu.shape[:-1], lu.shape[-1], dtype=torch.int32, device=lu.device)
    return function(definite(lu).triu() + lu.tril(-1) / 4, pivots, b, left=False)


def rebuilt(values, vectors):
    return (vectors[..., None, :] * vectors.conj()[..., None, :, :] * values.sin()[..., None, None, :]).sum(-1)


def polar(u, s, vh):
    return (u[..., None] * (vh * s[..., None].sin())[..., None, :, :]).sum(-2)


def weighted_moduli(values, vectors):
    return (vectors.abs() * values.abs()[..., None, :]).sum(-1)


def token_loss(function, x, w, b):
    target = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
    return function(x, w, target, linear_bias=b, ignore_index=1, label_smoothing=0.2, logit_scale=0.5, softcap=3.0)


def scaled(function, *inputs):
    return function(*inputs, beta=0.5, alpha=2)


CASES = {
    "matmul": Case("matmul", [(2, 1, 3, 4), (3, 4, 2)]),
    "matmul_flags": Case("matmul", [(2, 4, 3), (2, 4)], lambda f, x, y: f(x, y, True, True)),
    "matmul_vector": Case("matmul", [(4,), (3, 4, 2)]),
    "matmul_dot": Case("matmul", [(4,), (4,)]),
    "mm": Case("mm", [(3, 4), (4, 2)]),
    "bmm": Case("bmm", [(2, 3, 4), (2, 4, 2)]),
    "addmm": Case("addmm", [(3, 1), (3, 4), (4, 2)], scaled),
    "baddbmm": Case("baddbmm", [(3, 2), (2, 3, 4), (2, 4, 2)], scaled),
    "einsum": Case("einsum", [(2, 3, 4, 2), (1, 2, 4, 2)], lambda f, *t: f("bikc,bjkc->bijc", *t)),
    "einsum_chain": Case("einsum", [(3, 3, 2), (2, 2, 4), (4, 2)], lambda f, *t: f("iij,...jk,kl->...i", *t)),
    "linear": Case("linear", [(2, 3, 4), (5, 4), (5,)]),
    "sum": Case("sum", [(2, 3, 4)], lambda f, x: f(x, (0, 2))),
    "mean": Case("mean", [(2, 3, 4)], lambda f, x: f(x, 1, True)),
    "nansum": Case("nansum", [(2, 3, 4)], lambda f, x: f(x, -1), complex=False),
    "amax": Case("amax", [(2, 3, 4)], lambda f, x: f(x, 1), complex=False),
    "amin_long": Case("amin", [(2, 67)], lambda f, x: f(x, 1), complex=False),
    "max": Case("max", [(3, 4)], complex=False),
    "min_indexed": Case("min", [(2, 3, 4)], lambda f, x: f(x, 1).values, complex=False),
    "logsumexp": Case("logsumexp", [(2, 3, 4)], lambda f, x: f(x, (0, 2))),
    "cholesky": Case("cholesky_ex", [(2, 3, 3)], lambda f, a: f(definite(a), upper=True).L, half=False),
    "cholesky_solve": Case(
        "cholesky_solve", [(2, 1, 3, 3), (2, 3, 2)], lambda f, a, b: f(b, definite(a).tril()), half=False
    ),
    "inv": Case("inv_ex", [(2, 3, 3)], lambda f, a: f(definite(a))[0], half=False),
    "solve_ex": Case("solve_ex", [(2, 1, 3, 3), (2, 2, 3, 4)], lambda f, a, b: f(definite(a), b)[0], half=False),
    "det": Case("det", [(2, 3, 3)], half=False),
    "slogdet": Case("slogdet", [(2, 3, 3)], lambda f, a: torch.mul(*f(a)), half=False),
    "logdet": Case("logdet", [(2, 3, 3)], lambda f, a: f(definite(a)), half=False),
    "lu_factor": Case("lu_factor_ex", [(2, 3, 3)], lambda f, a: f(a).LU, half=False),
    "lu_factor_tall": Case("lu_factor_ex", [(2, 3, 2)], lambda f, a: f(a).LU, half=False),
    "lu_solve": Case("lu_solve", [(2, 1, 3, 3), (2, 2, 3)], solved_by_lu, half=False),
    "cholesky_inverse": Case("cholesky_inverse", [(2, 3, 3)], lambda f, a: f(definite(a).tril() / 20), half=False),
    "qr": Case("qr", [(2, 4, 3)], lambda f, a: torch.cat(f(a), -2), half=False),
    "qr_wide": Case("qr", [(2, 2, 3)], lambda f, a: torch.cat(f(a), -1), half=False),
    "eigh": Case("eigh", [(2, 3, 3)], lambda f, a: rebuilt(*f(a + a.mH)), half=False),
    "eigvalsh": Case("eigvalsh", [(2, 3, 3)], lambda f, a: f(a + a.mH, "U"), half=False),
    "svd": Case("svd", [(2, 4, 3)], lambda f, a: polar(*f(a, False)), half=False),
    "svd_wide": Case("svd", [(2, 2, 3)], lambda f, a: polar(*f(a, False)), half=False),
    "svdvals": Case("svdvals", [(2, 3, 4)], half=False),
    "pinv": Case("pinv", [(2, 4, 3)], half=False),
    "lstsq": Case("lstsq", [(2, 4, 3), (1, 4, 2)], lambda f, a, b: f(a, b, driver="gels")[0], half=False),
    "lstsq_fused": Case(
        "lstsq", [(2, 4, 3), (2, 4)], lambda f, a, b: torch.cat(f(a, b, driver="gels")[:2], -1), half=False
    ),
    # On CUDA, torch's overwrites matrices that are stored by columns.
    "eig": Case("eig", [(2, 3, 3)], lambda f, a: weighted_moduli(*f(a.clone())), half=False),
    "eigvals": Case("eigvals", [(2, 3, 3)], lambda f, a: f(a.clone()).exp().sum(-1).real, half=False),
    "matrix_exp": Case("matrix_exp", [(2, 3, 3)], half=False),
    "matmul_max": Case(
        "matmul_max",
        [(2, 1, 3, 4), (2, 4, 5)],
        lambda f, x, y: f(x, y, mask=y.detach()[:, :1] > -1)[0].clamp_min(-9),
        complex=False,
    ),
    "linear_cross_entropy": Case("linear_cross_entropy", [(2, 3, 4), (5, 4), (5,)], token_loss, complex=False),
    "solve": Case("solve_triangular", [(2, 1, 3, 3), (2, 3, 2)], solving(upper=True)),
    "solve_right_unit": Case(
        "solve_triangular", [(3, 3), (2, 2, 3)], solving(upper=False, left=False, unitriangular=True)
    ),
}

# Operators by their registered names: tensor shapes, then the other arguments.
REGISTERED = {
    "matmul": ([(2, 1, 3, 4), (3, 2, 4)], (False, True)),
    "matmul_grad": ([(2, 1, 3, 4), (3, 4, 2), (2, 3, 3, 2)], ()),
    "bmm": ([(2, 3, 4), (2, 4, 2)], ()),
    "bmm_grad": ([(2, 3, 4), (2, 4, 2), (2, 3, 2)], ()),
    "addmm": ([(2,), (3, 4), (4, 2)], ()),
    "addmm_grad": ([(3, 2), (3, 4), (4, 2), (3, 2)], ()),
    "baddbmm": ([(3, 1), (2, 3, 4), (2, 4, 2)], ()),
    "baddbmm_grad": ([(2,), (2, 3, 4), (2, 4, 2), (2, 3, 2)], ()),
    "_contract": ([(2, 3, 1), (1, 3, 4)], ([2, 1, 4], [1, 2, 2])),
    "linear": ([(2, 3, 4), (5, 4), (5,)], ()),
    "linear_grad": ([(2, 3, 4), (5, 4), (5,), (2, 3, 5)], ()),
    **dict.fromkeys(["sum", "mean", "nansum", "amax", "amin", "max", "min"], ([(2, 70, 4)], ([1],))),
    **dict.fromkeys(["sum_grad", "mean_grad"], ([(2, 4)], ([2, 3, 4], [1]))),
    "triangular_solve": ([(2, 1, 3, 3), (2, 3, 2)], (False, True)),
    "triangular_solve_grad": ([(2, 1, 3, 3), (2, 3, 2), (2, 2, 3, 2), (2, 2, 3, 2)], (False, True, True)),
    **dict.fromkeys(["max_with_indices", "min_with_indices"], ([(2, 70, 4)], (1,))),
    **dict.fromkeys(["logsumexp", "_logsumexp"], ([(2, 70, 4)], ([1],))),
    "logsumexp_grad": ([(2, 3, 4), (2, 4), (2, 4)], ([1],)),
    "_multiply_sum": ([(2, 3, 1, 4), (5, 4)], ([3], False, torch.float32)),
    "cholesky_grad": ([(2, 3, 3), (2, 3, 3)], ()),
    "cholesky_solve": ([(2, 3, 2), (2, 1, 3, 3)], (True,)),
    **dict.fromkeys(["cholesky_solve_grad", "solve_grad"], ([(2, 1, 3, 3), (2, 2, 3, 2), (2, 2, 3, 2)], ())),
    **dict.fromkeys(["inv", "inv_ex"], ([(2, 3, 3)], ())),
    "inv_grad": ([(2, 3, 3), (2, 3, 3)], ()),
    **dict.fromkeys(["solve", "solve_ex"], ([(2, 3, 3), (2, 3)], ())),
    "_solve": ([(2, 1, 3, 3), (2, 3, 2)], (False, False)),
    **dict.fromkeys(
        ["det", "slogdet", "lu_factor", "lu_factor_ex", "cholesky_inverse", "matrix_exp"], ([(2, 3, 3)], ())
    ),
    "det_grad": ([(2, 3, 3), (2,)], ()),
    "slogdet_grad": ([(2, 3, 3), (2,), (2,)], ()),
    "cholesky_inverse_grad": ([(2, 3, 3)] * 3, (True,)),
    "qr": ([(2, 4, 3)], ("reduced",)),
    "qr_grad": ([(2, 4, 3), (2, 3, 3)] * 2, ()),
    "matrix_exp_grad": ([(2, 3, 3)] * 2, ()),
    **dict.fromkeys(["eigh", "eigvalsh", "svd", "svdvals", "pinv", "_pinv", "eigvals"], ([(2, 3, 3)], ())),
    "eigh_grad": ([(2, 3), (2, 3, 3)] * 2, ()),
    "_svd": ([(2, 4, 3)], (False, True, True)),
    "_svd_with_v": ([(2, 3, 4)], (True,)),
    "svd_grad": ([(2, 4, 3), (2, 3), (2, 3, 3)] * 2, ()),
    "pinv_grad": ([(2, 4, 3), (2, 3, 4), (2, 3, 4)], ()),
    "_lstsq": ([(2, 4, 3), (2, 4)], (True,)),
    "lstsq_grad": ([(2, 4, 3), (2, 4, 2), (2, 3, 2)], ()),
    "_snapshot": ([(2, 3, 4)], ([1, 0, 2],)),
    "matmul_max": ([(2, 1, 3, 4), (2, 4, 5)], ()),
    "nansum_grad": ([(2, 3, 4), (2, 4)], ([1],)),
    **dict.fromkeys(["max_grad", "min_grad"], ([(2, 3, 4), (2, 4), (2, 4)], ([1],))),
}
