"""Every operator under torch.func and forward-mode AD: the answers are right, and our kernels compute them."""

import itertools
from functools import partial

import pytest
import torch
from layouts import make
from matrices import spread
from samples import CASES, Case, definite, polar
from switching import rerouted
from torch.autograd import forward_ad, gradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import torchops

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class Calls(TorchDispatchMode):
    """Collects the calls that come out beneath all transforms."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.name().partition(".")[0], args))
        return op(*args, **(kwargs or {}))


def is_heavy(name):
    """Whether it is one of the operators of torch's that we stand in for, reductions aside."""
    names = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "cholesky_solve", "cholesky_inverse", "triangular_solve"}
    space, _, own = name.partition("::")
    return space == "aten" and (own in names or ("linalg_" in own and own != "_linalg_check_errors"))


def transforms(f, inputs):
    stacked = [torch.stack([t, 1.5 * t]) for t in inputs]
    everything = tuple(range(len(inputs)))

    def loss(*args):
        return f(*args).sin().sum()

    return {
        "grad": partial(grad(loss, everything), *inputs),
        "jacrev": partial(jacrev(f, everything), *inputs),
        "jacfwd": partial(jacfwd(f, everything), *inputs),
        "hessian": partial(hessian(loss), *inputs),
        "reverse over forward": partial(jacrev(jacfwd(loss)), *inputs),
        "forward over forward": partial(jacfwd(jacfwd(loss)), *inputs),
        "vmap": partial(vmap(f), *stacked),
        "vmap of grad": partial(vmap(grad(loss)), *stacked),
        "grad of vmap": partial(grad(lambda *args: vmap(loss)(*args).sum()), *stacked),
    }


@every_case
def test_each_transform_agrees_with_torchs_autograd(device, case):
    inputs = tuple(t.detach() for t in case.inputs(device))
    scaled = tuple(1.5 * t for t in inputs)

    def loss(*args):
        return case.stock(*args).sin().sum()

    jacobian = torch.autograd.functional.jacobian
    second = torch.autograd.functional.hessian(lambda first: loss(first, *inputs[1:]), inputs[0])
    both = torch.stack([jacobian(loss, point)[0] for point in (inputs, scaled)])
    want = {
        "grad": jacobian(loss, inputs),
        **dict.fromkeys(["jacrev", "jacfwd"], jacobian(case.stock, inputs)),
        **dict.fromkeys(["hessian", "reverse over forward", "forward over forward"], second),
        "vmap": torch.stack([case.stock(*point) for point in (inputs, scaled)]),
        **dict.fromkeys(["vmap of grad", "grad of vmap"], both),
    }
    torch.testing.assert_close({name: run() for name, run in transforms(case.ours, inputs).items()}, want)


@every_case
def test_our_kernels_are_reached(device, case):
    for name, run in transforms(case.ours, [t.detach() for t in case.inputs(device)]).items():
        with Calls() as seen:
            run()
        names = {name for name, _ in seen.calls}
        assert any(name.startswith("torchops::") for name in names), name
        assert not [*filter(is_heavy, names)], name


@every_case
def test_any_operands_may_be_mapped_along_any_axis(device, case):
    """Two maps are nested, and autograd differentiates them from outside."""
    inputs = [t.detach() for t in case.inputs(device)]
    for levels in itertools.product(["", "outer", "inner", "outer inner"], repeat=len(inputs)):
        if len(set(levels)) > 2 or {"outer", "inner"} - set(" ".join(levels).split()):
            continue
        given = []
        for t, level in zip(inputs, levels, strict=True):
            t = torch.stack([t, 1.25 * t, 1.5 * t], -1) if "inner" in level else t
            given.append((torch.stack([t, 1.1 * t], 1) if "outer" in level else t).clone().requires_grad_())
        outer = tuple(1 if "outer" in level else None for level in levels)
        inner = tuple(-1 if "inner" in level else None for level in levels)

        def pick(tensors, axes, index):
            return [t if axis is None else t.select(axis, index) for t, axis in zip(tensors, axes, strict=True)]

        got = vmap(vmap(case.ours, inner), outer)(*given)
        rows = [[case.stock(*pick(pick(given, outer, i), inner, j)) for j in range(3)] for i in range(2)]
        want = torch.stack([torch.stack(row) for row in rows])
        weights = torch.randn_like(want)
        torch.testing.assert_close(*((out, torch.autograd.grad(out, given, weights)) for out in (got, want)))


def first(function, *args, **options):
    return function(*args, **options)[0]


def solved_by_factors(f, a, b, **options):
    return f(*torch.linalg.lu_factor(definite(a)), b, **options)


FLAGS = [False, True]
VARIANTS = [
    *(
        Case(
            "solve_triangular",
            [(3, 3), (2, 3, 3)],
            lambda f, a, b, u=upper, s=left, d=unit: f(definite(a), b, upper=u, left=s, unitriangular=d),
        )
        for upper, left, unit in itertools.product(FLAGS, repeat=3)
    ),
    *(
        Case("lu_solve", [(3, 3), (2, 3, 3)], partial(solved_by_factors, left=left, adjoint=adjoint))
        for left, adjoint in itertools.product(FLAGS, repeat=2)
    ),
    Case("solve_ex", [(2, 3, 3), (2, 3)], first),
    Case("solve_ex", [(3, 3, 3), (3,)], first),
    Case("solve_ex", [(3, 3, 3), (1, 3, 3)], first),
    Case("solve_ex", [(3, 3, 3), (2, 3)], partial(first, left=False)),
    Case("cholesky", [(2, 3, 3)], lambda f, a: f(definite(a))),
    Case("cholesky_solve", [(3, 2), (2, 3, 3)], lambda f, b, a: f(b, definite(a).triu(), upper=True)),
    Case("cholesky_inverse", [(3, 3)], lambda f, a: f(definite(a).triu() / 20, upper=True)),
    Case("lu_factor_ex", [(2, 2, 4)], first),
    Case("svd", [(4, 2)], lambda f, a: polar(*(lambda u, s, vh: (u[:, :2], s, vh))(*f(a)))),
    Case("svd", [(2, 4)], lambda f, a: polar(*(lambda u, s, vh: (u, s, vh[:2]))(*f(a)))),
    Case("pinv", [(2, 2, 4)], lambda f, a: f(a, rtol=1e-9)),
    Case("lstsq", [(2, 2, 4), (2, 2, 3)], partial(first, driver="gels")),
    Case("linear", [(4,), (4,)]),
    Case("addmm", [(2,), (3, 4), (4, 2)], lambda f, *t: f(*t, beta=0) + t[0]),
    Case("sum", [()]),
    Case("mean", [(2, 3)]),
    Case("max", [(2, 3)], lambda f, x: f(x.real, -1, True).values),
]


@pytest.mark.parametrize("case", VARIANTS, ids=lambda case: case.operator)
def test_the_rules_hold_for_each_option(device, case):
    inputs = case.inputs(device, torch.complex128, "contiguous")
    assert gradcheck(case.ours, inputs, check_forward_ad=True, check_backward_ad=False, fast_mode=True)
    for mapped in range(len(inputs)):
        points = [[t * scale if i == mapped else t for i, t in enumerate(inputs)] for scale in (1, 1.25, 1.5)]
        given = [torch.stack(each) if i == mapped else each[0] for i, each in enumerate(zip(*points, strict=True))]
        got = vmap(case.ours, tuple(0 if i == mapped else None for i in range(len(inputs))))(*given)
        torch.testing.assert_close(got, torch.stack([case.stock(*point) for point in points]))


@pytest.mark.parametrize("name", ["amax", "amin", "max", "min", "nansum"])
def test_ties_and_nans_have_the_tangents_that_their_gradients_imply(device, name):
    function = getattr(torchops, name)
    x = torch.tensor([1, 3, 3, 1, 2.0] + [torch.nan] * 2 * (name[0] != "a"), device=device, dtype=torch.float64)
    (want,) = torch.autograd.grad(function(x.requires_grad_()), x)
    torch.testing.assert_close([each(function)(x.detach()) for each in (jacfwd, jacrev)], [want, want])


@pytest.mark.parametrize("shape", [(3, 5), (3, 4, 5), (3, 2, 4, 1)])
def test_a_mask_alone_may_be_mapped(device, shape):
    x, y = make((2, 4, 6), torch.float64, device), make((6, 5), torch.float64, device)
    masks = torch.rand(shape, device=device) < 0.6

    def ours(x, mask):
        return torchops.matmul_max(x, y, mask=mask).values

    def stock(x, mask):
        return (x @ y).masked_fill(~mask, -torch.inf).max(-1).values

    for transform in (lambda f: f, jacfwd, jacrev):
        torch.testing.assert_close(*(vmap(transform(f), (None, 0))(x, masks) for f in (ours, stock)))


def by_minors(m):
    """The determinant as a polynomial, whose derivatives are right at any matrix."""
    others = [[j for j in range(len(m)) if j != i] for i in range(len(m))]
    return m[0, 0] if len(m) == 1 else sum((-1) ** i * m[0, i] * by_minors(m[1:, own]) for i, own in enumerate(others))


def of_any_rank(n, dtype, device):
    """Matrices with these last singular values and ones before them, both rotated and diagonal."""
    last = torch.tensor([[1, 1], [0.5, 0], [1, 0], [0, 0], [0.5, 1e-6], [1, 1e-3], [1e-9, 1e-9], [0.7, 0.3]])
    values = torch.cat([torch.ones(len(last), n), last], 1)[:, -n:].diag_embed().to(device, dtype)
    u, v = torch.linalg.qr(make((2, len(last), n, n), dtype, "cpu")).Q.to(device)
    return torch.cat([u @ values @ v, values, torch.zeros_like(values[:1])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_the_derivatives_of_a_determinant_at_any_rank(device, n, dtype):
    """No derivative is over 1 here, and the inverse may lose a third of the digits, times the order."""
    a = of_any_rank(n, dtype, device)
    bound = 4 * n * torch.finfo(dtype).eps ** (2 / 3)
    for ours in ((grad, jacfwd), (hessian, lambda f: jacrev(jacrev(f)), lambda f: jacfwd(jacfwd(f)))):
        want = vmap(ours[0](by_minors))(a.double())
        for transform in ours:
            torch.testing.assert_close(vmap(transform(torchops.det))(a).double(), want, rtol=0, atol=bound)
    for vectorize in (False, True):
        got = torch.autograd.functional.hessian(torchops.det, a[1], vectorize=vectorize)
        torch.testing.assert_close(got.double(), want[1], rtol=0, atol=bound)


@pytest.mark.parametrize("n", [2, 3, 5])
def test_the_double_backward_of_a_complex_determinant_at_any_rank(device, n):
    a = of_any_rank(n, torch.complex128, device).requires_grad_()
    g, x = make(a.shape[:1], a.dtype, device).requires_grad_(), make(a.shape, a.dtype, device)

    def second(det):
        return torch.autograd.grad(torch.autograd.grad(det(a), a, g, create_graph=True), (a, g), x)

    torch.testing.assert_close(second(torchops.det), second(vmap(by_minors)), rtol=0, atol=1e-9)


def test_the_third_derivative_of_a_determinant(device):
    a = torch.stack([torch.eye(3), torch.arange(1.0, 10).view(3, 3)]).to(device, torch.float64)
    torch.testing.assert_close(*(vmap(jacfwd(hessian(f)))(a) for f in (torchops.det, by_minors)))


def test_the_tangent_of_logsumexp_far_from_zero(device):
    x = torch.tensor([[-1e9] * 4, [1e6, 1e6 + 1, 1e6 - 2, 0]], device=device)
    direction = torch.randn_like(x)
    got = jvp(lambda t: torchops.logsumexp(t, 1), (x,), (direction,))[1]
    torch.testing.assert_close(got, (x.softmax(1) * direction).sum(1))


def test_the_tangent_of_a_mapped_scalars_maximum(device):
    x = torch.randn(3, device=device)
    assert torch.equal(vmap(lambda t: jvp(lambda u: torchops.max(u, -1).values, (t,), (2 * t,))[1])(x), 2 * x)


def test_a_write_to_a_mapped_solution_is_noticed(device):
    a = spread((2,), 3, 3, torch.float32, device).requires_grad_()
    x = vmap(torchops.solve)(a, torch.ones(2, 3, device=device)).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        x.sum().backward()


@pytest.mark.parametrize("scalars", [{"alpha": 0}, {"beta": 0}], ids=str)
def test_a_mapped_term_with_a_factor_of_zero_is_not_read(device, scalars):
    operands = [torch.randn(2, 3, 3, device=device) for _ in range(3)]
    operands[int("alpha" in scalars)][0, 0, 0] = torch.nan
    leaves = [t.requires_grad_() for t in operands]
    results = vmap(partial(torchops.addmm, **scalars))(*leaves), torchops.baddbmm(*leaves, **scalars)
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), leaves)) for out in results))


PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "matmul_max", "linear_cross_entropy"}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.operator not in PRODUCTS])
def test_autocast_leaves_the_derivatives_of_other_operators_alone(device, name):
    inputs = [t.detach().float() for t in CASES[name].inputs(device)]

    def differentiated():
        runs = transforms(CASES[name].ours, inputs)
        return [runs[transform]() for transform in ("vmap of grad", "jacfwd", "hessian")]

    with torch.autocast(device, torch.bfloat16):
        got = differentiated()
    torch.testing.assert_close(got, differentiated())


@pytest.mark.parametrize(
    "function",
    [
        lambda low, x: torchops.einsum("ij,jk,kl->il", x, x, x),
        lambda low, x: torchops.addmm(x, low, x),
        lambda low, x: torchops.matmul_max(low, x).values,
    ],
)
def test_autocast_casts_the_operands_of_a_mapped_product(device, function):
    x = torch.randint(-2, 3, (2, 3, 3), device=device).float()
    with torch.autocast(device, torch.bfloat16):
        want = torch.stack([function(t.bfloat16(), t) for t in x])
        torch.testing.assert_close(vmap(function)(x.bfloat16(), x), want)


@pytest.mark.parametrize("function", [torchops.solve, lambda a, b: torchops.lstsq(a, b, driver="gels").solution])
def test_autocast_widens_the_operands_of_a_mapped_solve_on_the_cpu(function):
    a, b = spread((2,), 3, 3, torch.float32, "cpu").bfloat16(), torch.randn(2, 3, 2)
    with torch.autocast("cpu"):
        got = vmap(function)(a, b)
    torch.testing.assert_close(got, function(a.float(), b))


def test_the_derivatives_of_a_determinant_compile_for_any_order(device):
    a, x = torch.randn(2, 5, 3, 3, dtype=torch.float64, device=device)

    def derivatives(det, a, x):
        return jvp(grad(lambda t: det(t).sum()), (a,), (x,))

    compiled = torch.compile(partial(derivatives, torchops.det), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(a.clone(), x.clone()), derivatives(vmap(by_minors), a, x))


def test_a_dual_tensor_is_differentiated_in_both_modes(device):
    def derivatives(inverse):
        a = spread((2,), 3, 3, torch.float64, device).requires_grad_()
        with forward_ad.dual_level():
            out = inverse(forward_ad.make_dual(a, a.detach().mT))
            (gradient,) = torch.autograd.grad(out.square().sum(), a, retain_graph=True)
            tangent = forward_ad.unpack_dual(out).tangent
            return tangent, forward_ad.unpack_dual(gradient), torch.autograd.grad(tangent.sum(), a)

    results = [(torch.manual_seed(0), derivatives(inverse))[1] for inverse in (torchops.inv, torch.linalg.inv)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["matmul", "solve", "cholesky_solve"])
@pytest.mark.parametrize("shared", [0, 1])
def test_a_shared_operand_is_not_expanded(device, name, shared):
    operands = [spread(() if i == shared else (50,), 4, 4, torch.float32, device) for i in range(2)]
    with Calls() as seen:
        vmap(getattr(torchops, name), tuple(None if i == shared else 0 for i in range(2)))(*operands)
    (args,) = [args for name, args in seen.calls if name.startswith("torchops::")]
    assert [(t.data_ptr(), t.numel()) for t in args[:2]] == [(t.data_ptr(), t.numel()) for t in operands]


@pytest.mark.parametrize("name", ["det", "inv", "cholesky", "qr", "svdvals", "eigh", "pinv", "matrix_exp"])
def test_mapped_vectors_are_no_matrix(device, name):
    with pytest.raises((RuntimeError, IndexError), match=r"at least 2|out of range"):
        vmap(getattr(torchops, name))(torch.eye(3, device=device))


def test_results_that_are_left_out_or_shared_keep_their_shapes(device):
    a, b = spread((5,), 3, 3, torch.float32, device), make((5, 2, 3, 1), torch.float32, device)
    assert vmap(lambda t: torchops.solve_ex(a[0], t).info)(b).shape == (5,)
    assert vmap(lambda t: torchops.qr(t, "r").Q)(a).shape == (5, 0)
    assert vmap(torchops.det)(a[:1]).shape == (1,)


def test_a_mapped_eigvalsh_computes_vectors_only_for_a_gradient(device):
    a = spread((5,), 3, 3, torch.float32, device, hermitian=True)
    for needed in (False, True):
        with Calls() as seen:
            vmap(torchops.eigvalsh)(a.requires_grad_(needed))
        (args,) = [args for name, args in seen.calls if name == "torchops::eigh"]
        assert (args[2:] or (True,)) == (needed,)


def test_compiled_transforms(device):
    a, b = spread((5,), 3, 3, torch.float64, device), make((3,), torch.float64, device)

    def step(space, a, b):
        def loss(a, b):
            return torch.linalg.vector_norm(space.matmul(a, space.solve(a @ a.mT, b))) + space.svdvals(a).sum()

        return vmap(grad(loss), (0, None))(a, b), jvp(lambda t: vmap(loss, (0, None))(t, b), (a,), (a.mT.clone(),))

    compiled = torch.compile(partial(step, torchops), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(a, b), step(torch.linalg, a, b))


SWITCHED = {
    "solve": lambda a: torch.linalg.solve(a, a[0]),
    "det": torch.linalg.det,
    "slogdet": lambda a: torch.linalg.slogdet(a).logabsdet,
    "inv": torch.linalg.inv,
    "svdvals": torch.linalg.svdvals,
}


@pytest.mark.parametrize("name", SWITCHED)
@pytest.mark.parametrize("transform", [lambda f: f, jacrev, jacfwd], ids=["plain", "jacrev", "jacfwd"])
def test_the_switch_takes_a_mapped_call(gpu_rules, name, transform):
    function = vmap(transform(SWITCHED[name]))
    a = spread((3000,), 3, 3, torch.float64, gpu_rules)
    with torchops.override():
        assert any(name.removesuffix("vals") in taken for taken in rerouted(function, a))
        got = function(a)
    # Torch 2.11's own jacfwd of a solve or a determinant is wrong under vmap.
    torch.testing.assert_close(got, vmap((jacrev if transform is jacfwd else transform)(SWITCHED[name]))(a))


def test_a_mapped_solve_keeps_what_torch_keeps(gpu_rules):
    a, b = spread((3000,), 3, 3, torch.float64, gpu_rules), make((3000, 3), torch.float64, gpu_rules).requires_grad_()
    (want,) = torch.autograd.grad(torch.linalg.solve(a, b).sum(), b)
    with torchops.override():
        assert rerouted(vmap(torch.linalg.solve), a, b)
        x = vmap(torch.linalg.solve)(a, b)
    a.data.mul_(2)
    torch.testing.assert_close(torch.autograd.grad(x.sum(), b)[0], want)
