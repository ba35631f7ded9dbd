"""Every operator under torch's machinery: autograd checks, torch.func, compile, autocast, streams and graphs."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layouts import make
from oracle import with_gradients
from torch.autograd import gradcheck, gradgradcheck

import torchops
from torchops._fused import stock_linear_cross_entropy, stock_matmul_max

ops = torch.ops.torchops


@dataclass
class Case:
    ours: object
    stock: object
    shapes: list
    complex: bool = True

    def inputs(self, device, dtype=torch.float64, layout="transposed"):
        return [make(shape, dtype, device, layout).requires_grad_() for shape in self.shapes]


def solving(solve, **options):
    return lambda a, b: solve(
        a + 5 * torch.eye(a.shape[-1], device=a.device), b.float() if b.itemsize == 2 else b, **options
    )


def definite(function):
    return lambda a, *rest: function(a + a.mH + 20 * torch.eye(a.shape[-1], device=a.device, dtype=a.dtype), *rest)


def token_loss(function):
    def loss(x, w, b):
        target = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        return function(x, w, target, linear_bias=b, ignore_index=1, label_smoothing=0.2)

    return loss


CASES = {
    "matmul": Case(torchops.matmul, torch.matmul, [(2, 1, 3, 4), (3, 4, 2)]),
    "matmul_flags": Case(lambda x, y: ops.matmul(x, y, True, True), lambda x, y: x.mT @ y.mT, [(2, 4, 3), (2, 4)]),
    "matmul_vector": Case(torchops.matmul, torch.matmul, [(4,), (3, 4, 2)]),
    "matmul_dot": Case(torchops.matmul, torch.matmul, [(4,), (4,)]),
    "bmm": Case(torchops.bmm, torch.bmm, [(2, 3, 4), (2, 4, 2)]),
    "addmm": Case(
        partial(torchops.addmm, beta=0.5, alpha=2), partial(torch.addmm, beta=0.5, alpha=2), [(3, 1), (3, 4), (4, 2)]
    ),
    "baddbmm": Case(
        partial(torchops.baddbmm, beta=0.5, alpha=2),
        partial(torch.baddbmm, beta=0.5, alpha=2),
        [(3, 2), (2, 3, 4), (2, 4, 2)],
    ),
    "einsum": Case(
        partial(torchops.einsum, "bikc,bjkc->bijc"),
        partial(torch.einsum, "bikc,bjkc->bijc"),
        [(2, 3, 4, 2), (1, 2, 4, 2)],
    ),
    "einsum_chain": Case(
        partial(torchops.einsum, "iij,...jk,kl->...i"),
        partial(torch.einsum, "iij,...jk,kl->...i"),
        [(3, 3, 2), (2, 2, 4), (4, 2)],
    ),
    "linear": Case(torchops.linear, F.linear, [(2, 3, 4), (5, 4), (5,)]),
    "sum": Case(lambda x: torchops.sum(x, (0, 2)), lambda x: x.sum((0, 2)), [(2, 3, 4)]),
    "mean": Case(lambda x: torchops.mean(x, 1, True), lambda x: x.mean(1, True), [(2, 3, 4)]),
    "nansum": Case(lambda x: torchops.nansum(x, -1), lambda x: x.nansum(-1), [(2, 3, 4)], complex=False),
    "amax": Case(lambda x: torchops.amax(x, 1), lambda x: x.amax(1), [(2, 3, 4)], complex=False),
    "amin_long": Case(lambda x: torchops.amin(x, 1), lambda x: x.amin(1), [(2, 67)], complex=False),
    "max": Case(torchops.max, torch.max, [(3, 4)], complex=False),
    "min_indexed": Case(lambda x: torchops.min(x, 1).values, lambda x: x.min(1).values, [(2, 3, 4)], complex=False),
    "logsumexp": Case(lambda x: torchops.logsumexp(x, (0, 2)), lambda x: x.logsumexp((0, 2)), [(2, 3, 4)]),
    "cholesky": Case(
        *(definite(lambda a, s=s: s.cholesky_ex(a, upper=True).L) for s in (torchops, torch.linalg)), [(2, 3, 3)]
    ),
    "cholesky_solve": Case(
        *(definite(lambda a, b, s=s: s.cholesky_solve(b, a.tril())) for s in (torchops, torch)),
        [(2, 1, 3, 3), (2, 3, 2)],
    ),
    "inv": Case(*(definite(lambda a, s=s: s.inv_ex(a)[0]) for s in (torchops, torch.linalg)), [(2, 3, 3)]),
    "solve_ex": Case(
        *(definite(lambda a, b, s=s: s.solve_ex(a, b)[0]) for s in (torchops, torch.linalg)),
        [(2, 1, 3, 3), (2, 2, 3, 4)],
    ),
    "matmul_max": Case(
        *(
            lambda x, y, f=f: f(x, y, mask=y.detach()[:, :1] > -1)[0].clamp_min(-9)
            for f in (torchops.matmul_max, stock_matmul_max)
        ),
        [(2, 1, 3, 4), (2, 4, 5)],
        complex=False,
    ),
    "linear_cross_entropy": Case(
        *map(token_loss, (torchops.linear_cross_entropy, stock_linear_cross_entropy)),
        [(2, 3, 4), (5, 4), (5,)],
        complex=False,
    ),
    "solve": Case(
        solving(torchops.solve_triangular, upper=True),
        solving(torch.linalg.solve_triangular, upper=True),
        [(2, 1, 3, 3), (2, 3, 2)],
    ),
    "solve_right_unit": Case(
        solving(torchops.solve_triangular, upper=False, left=False, unitriangular=True),
        solving(torch.linalg.solve_triangular, upper=False, left=False, unitriangular=True),
        [(3, 3), (2, 2, 3)],
    ),
}
FACTORING = [CASES[name] for name in ("cholesky", "cholesky_solve", "inv", "solve_ex")]
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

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
    "matmul_max": ([(2, 1, 3, 4), (2, 4, 5)], ()),
    "nansum_grad": ([(2, 3, 4), (2, 4)], ([1],)),
    **dict.fromkeys(["max_grad", "min_grad"], ([(2, 3, 4), (2, 4), (2, 4)], ([1],))),
}


@every_case
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float64, "stepped"), (torch.complex128, "adjoint")], ids=str)
def test_gradcheck(device, case, dtype, layout):
    inputs = case.inputs(device, dtype if case.complex else torch.float64, layout)
    checks = {"check_batched_grad": True, "fast_mode": device == "cuda"}
    # With a conjugate view the batched forward check fails inside torch, for torch.matmul too.
    assert gradcheck(case.ours, inputs, check_forward_ad=True, check_batched_forward_grad=layout != "adjoint", **checks)
    assert gradgradcheck(case.ours, inputs, check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(device, name):
    shapes, rest = REGISTERED[name]
    tensors = [make(shape, torch.float32, device, "transposed").requires_grad_() for shape in shapes]
    assert set(torch.library.opcheck(getattr(ops, name).default, (*tensors, *rest)).values()) == {"SUCCESS"}


@every_case
def test_torch_func(device, case):
    inputs = [t.detach() for t in case.inputs(device)]
    stacked = [torch.stack([t, 1.5 * t]) for t in inputs]
    everything = tuple(range(len(inputs)))

    def transformed(f):
        def loss(*args):
            return f(*args).sin().sum()

        return [
            torch.func.grad(loss, everything)(*inputs),
            torch.func.jacrev(f, everything)(*inputs),
            torch.func.jacfwd(f, everything)(*inputs),
            torch.func.hessian(loss)(*inputs),
            torch.func.vmap(f)(*stacked),
            torch.func.vmap(torch.func.grad(loss))(*stacked),
        ]

    torch.testing.assert_close(transformed(case.ours), transformed(case.stock))


def test_compile_with_dynamic_shapes(device):
    def everything(side, inputs):
        return [getattr(case, side)(*tensors) for case, tensors in zip(CASES.values(), inputs, strict=True)]

    def step(function, inputs):
        outs = function(inputs)
        return outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), [t for group in inputs for t in group])

    torch.compiler.reset()
    compiled = torch.compile(partial(everything, "ours"), fullgraph=True, dynamic=True)
    for growth, stance in ((1, "default"), (2, "fail_on_recompile")):
        cases = [
            Case(None, None, [[n if n == 1 else n * growth for n in shape] for shape in c.shapes])
            for c in CASES.values()
        ]
        inputs = [[t.detach().clone().requires_grad_() for t in case.inputs(device)] for case in cases]
        with torch.compiler.set_stance(stance):
            got = step(compiled, inputs)
        torch.testing.assert_close(got, step(partial(everything, "stock"), inputs))


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, case, dtype, given):
    inputs = case.inputs(device, given)
    if case in FACTORING and given != torch.float32 and (device == "cuda" or case is CASES["solve_ex"]):
        pytest.skip("torch takes no half types here")

    def run(f):
        with torch.autocast(device, dtype):
            out = f(*inputs)
        return out, *torch.autograd.grad(out, inputs, torch.ones_like(out))

    torch.testing.assert_close(run(case.ours), run(case.stock), rtol=3e-2, atol=3e-2)


@every_case
def test_inference_mode(device, case):
    inputs = case.inputs(device)
    with torch.inference_mode():
        torch.testing.assert_close(case.ours(*inputs), case.stock(*inputs))
        torch.testing.assert_close(case.ours(*(t.clone() for t in inputs)), case.stock(*inputs))


@pytest.mark.cuda
@every_case
@pytest.mark.parametrize("routes", ["auto", "vendor"])
def test_graph_replay_on_a_side_stream_gives_the_same_bits(case, routes):
    """Capture fails if anything waits for the host or runs on another stream."""
    inputs = [t.detach() for t in case.inputs("cuda", torch.float32)]
    grad = torch.randn_like(case.stock(*inputs))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torchops.routes(routes):
        with torch.cuda.stream(stream):
            with_gradients(case.ours, inputs, grad)
        with torch.cuda.graph(graph, stream=stream):
            captured = with_gradients(case.ours, inputs, grad)
        for t in inputs:
            t.normal_()
        graph.replay()
        torch.testing.assert_close(captured, with_gradients(case.ours, inputs, grad), rtol=0, atol=0)
