"""eigh, svd, pinv, lstsq and eig: against their definitions, and against torch in float64 on the CPU."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, long_strides, make
from matrices import GRADED_UPWARDS, WIDE, any_layout, awkward, batches, dtypes, eps, keeping, spread
from oracle import exact, with_gradients
from switching import rerouted, swapped
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torchops

linalg = torch.linalg
every_dtype = pytest.mark.parametrize("dtype", WIDE, ids=str)
some = settings(max_examples=50)
orders = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 17, 32, 41, 64])
extra = st.sampled_from([0, 0, 1, 2, 19])


def largest(t):
    """Of each matrix."""
    return t.abs().amax((-2, -1))


def departure(columns):
    """From being orthonormal."""
    return largest(columns.mH @ columns - torch.eye(columns.shape[-1]))


def assert_leading_elements_are_positive(columns):
    """Rounding decides among elements that are nearly as large as each other."""
    nearly_largest = columns.abs() >= 0.999 * columns.abs().amax(-2, keepdim=True)
    assert (nearly_largest & (columns.real > 0) & (columns == columns.real)).any(-2).all()


def assert_as_accurate(measure, ours, lapack, a, multiple=4, allowed=0):
    """In each kind of matrix, the worst is within a multiple of LAPACK's worst, or of the rounding of a short sum."""
    scale = largest(exact(a)).clamp_min(1e-300)[..., None, None]
    sides = [measure(exact(a) / scale, scale, *map(exact, results)) for results in (ours(a), lapack(a.cpu()))]
    for pair in zip(*sides, strict=True):
        got, theirs = (errors.view(len(a) // 8, -1).amax(1) for errors in pair)
        assert (got <= multiple * theirs.clamp_min(2 * max(a.shape[-2:]) ** 0.5 * eps(a.dtype)) + allowed).all()


def eigh_errors(a, scale, values, vectors):
    assert (values.diff() >= 0).all()
    rebuilt = (vectors * (values[..., None, :] / scale)) @ vectors.mH
    return largest(rebuilt - a) / linalg.matrix_norm(a, 2).clamp_min(1), departure(vectors)


def svd_errors(a, scale, u, s, vh):
    assert (s.diff() <= 0).all()
    assert (s >= 0).all()
    k = s.shape[-1]
    rebuilt = (u[..., :k] * (s[..., None, :] / scale)) @ vh[..., :k, :]
    return largest(rebuilt - a) / linalg.matrix_norm(a, 2).clamp_min(1), departure(u), departure(vh.mH)


def eig_errors(a, scale, values, vectors):
    residual = a.to(vectors.dtype) @ vectors - vectors * (values[..., None, :] / scale)
    return largest(residual) / linalg.matrix_norm(a, 2).clamp_min(1), (vectors.norm(dim=-2) - 1).abs()


def check(ours, stock, inputs, grad_layout="contiguous", roundings=40):
    """A function that does not depend on signs, and its gradients, to some roundings of their largest elements."""
    shape, dtype, device = (getattr(ours(*inputs), name) for name in ("shape", "dtype", "device"))
    grad = make(shape, dtype, device, grad_layout if len(shape) > 1 else "contiguous")
    before = [t.clone() for t in inputs]
    want = with_gradients(stock, [exact(t) for t in inputs], exact(grad))
    for result, expected in zip(with_gradients(ours, inputs, grad), want, strict=True):
        bound = roundings * eps(dtype) * max(1, expected.abs().max())
        torch.testing.assert_close(exact(result), expected, rtol=0, atol=bound)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)


def assert_laid_out_alike(ours, stock):
    assert [(t.shape, t.dtype, long_strides(t)) for t in ours] == [(t.shape, t.dtype, long_strides(t)) for t in stock]


def logarithm(values, vectors):
    return (vectors * values.log()[..., None, :]) @ vectors.mH


def rescaled(u, s, vh):
    return (u[..., : s.shape[-1]] * s.log()[..., None, :]) @ vh[..., : s.shape[-1], :]


def moduli(values, vectors):
    return (vectors.abs().square() * (values * values).real[..., None, :]).sum(-1)


# A gradient of the vectors is divided by gaps of 1 / 2n, so its error grows with n.
@some
@given(batches, orders, dtypes, st.sampled_from("LU"), keeping, any_layout)
def test_eigh(tier, batch, n, dtype, uplo, layout, grad_layout):
    unread = torch.full((n, n), math.nan, device=tier).triu(1)
    a = LAYOUTS[layout](spread(batch, n, n, dtype, tier, hermitian=True) + (unread if uplo == "L" else unread.mT))
    functions = [lambda t, space=space: logarithm(*space.eigh(t, uplo)) for space in (torchops, linalg)]
    check(*functions, [a], grad_layout, 40 + 8 * n)
    functions = [lambda t, space=space: space.eigvalsh(t, uplo).log() for space in (torchops, linalg)]
    check(*(lambda t, f=f: f(t).sum(-1) for f in functions), [a], roundings=40 + 2 * n)
    check(*functions, [a], grad_layout, 40 * n)
    assert_laid_out_alike(torchops.eigh(a, uplo), linalg.eigh(a.nan_to_num(), uplo))


@some
@given(batches, orders, extra, st.booleans(), st.booleans(), dtypes, keeping, any_layout)
def test_svd(tier, batch, n, more, tall, full, dtype, layout, grad_layout):
    a = LAYOUTS[layout](spread(batch, *((n + more, n) if tall else (n, n + more)), dtype, tier))
    functions = [lambda t, space=space: rescaled(*space.svd(t, full)) for space in (torchops, linalg)]
    check(*functions, [a], grad_layout, 40 + 8 * n)
    check(torchops.svdvals, linalg.svdvals, [a], grad_layout, 40 * n)
    few = a[:2] if len(batch) == 1 else a
    assert_laid_out_alike(torchops.svd(few, full), linalg.svd(few, full))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (4, 3), (6, 11), (11, 6)], ids=str)
@pytest.mark.parametrize("side", [0, 2])
def test_a_loss_of_one_sides_vectors(tier, dtype, shape, side):
    functions = [lambda t, space=space: space.svd(t, False)[side].abs().square() for space in (torchops, linalg)]
    check(*functions, [spread((5,), *shape, dtype, tier)], roundings=40 * min(shape) ** 2)


@some
@given(batches, orders, extra, st.booleans(), dtypes, keeping, any_layout)
def test_pinv(tier, batch, n, more, tall, dtype, layout, grad_layout):
    a = LAYOUTS[layout](spread(batch, *((n + more, n) if tall else (n, n + more)), dtype, tier))
    # The gradient has three factors of the result.
    check(torchops.pinv, linalg.pinv, [a], grad_layout, 80 + 2 * n)
    assert torchops.pinv(a).is_contiguous()


@pytest.mark.parametrize("n", [4, 10])
@pytest.mark.parametrize(
    "options",
    [{"atol": 1.5}, {"rtol": 0.75}, {"rcond": 0.75}, {"atol": 0.1, "rtol": 0.0}, {"hermitian": True, "atol": 1.5}],
    ids=str,
)
def test_pinvs_tolerances(tier, n, options):
    a = spread((6,), n, n, torch.float64, tier, hermitian=True)
    a = a.tril() if "hermitian" in options else a
    check(partial(torchops.pinv, **options), partial(linalg.pinv, **options), [a], roundings=400)
    each = torch.linspace(0, 2, 6, device=tier, dtype=torch.float64)
    torch.testing.assert_close(torchops.pinv(a, atol=each), linalg.pinv(a, atol=each))
    torch.testing.assert_close(torchops.pinv(a, atol=each[:2, None]), linalg.pinv(a, atol=each[:2, None]))


def test_pinv_of_a_pose_with_a_long_translation(tier):
    pose = torch.eye(4, device=tier).repeat(50, 1, 1)
    pose[:, :3, :3], pose[:, :3, 3] = linalg.qr(torch.randn(50, 3, 3)).Q, 100 * torch.rand(50, 3)
    # Its condition number is the square of the translation.
    torch.testing.assert_close(exact(torchops.pinv(pose)), linalg.inv(exact(pose)), rtol=0, atol=3e4 * 100 * 1.2e-7)


@some
@given(batches, orders, extra, st.booleans(), st.sampled_from([0, 1, 3, 70]), dtypes, any_layout, st.data())
def test_lstsq(tier, batch, n, more, tall, columns, dtype, layout, data):
    m, n = (n + more, n) if tall else (n, n + more)
    of_a, of_b = (data.draw(st.sampled_from([batch, (1,) * len(batch)])) if columns else batch for _ in range(2))
    a = LAYOUTS[data.draw(keeping)](spread(of_a, m, n, dtype, tier))
    b = make((*of_b, m, columns), dtype, tier, layout) if columns else make((*of_b, m), dtype, tier)
    for result in range(1 + (m > n)):
        functions = [lambda *t, f=space.lstsq, i=result: f(*t, driver="gels")[i] for space in (torchops, linalg)]
        check(*functions, [a, b], roundings=80 + 2 * n)
    assert_laid_out_alike(torchops.lstsq(a, b, driver="gels"), linalg.lstsq(a, b, driver="gels"))


@pytest.fixture(params=["kernel", "fallback"])
def lstsq_device(request, own_code):
    with torchops.routes("small.vendor") if request.param == "fallback" else nullcontext():
        yield own_code


@every_dtype
@pytest.mark.parametrize(("m", "n", "rank"), [(3, 3, 2), (3, 3, 0), (12, 5, 3), (5, 12, 4), (40, 20, 1)])
def test_lstsq_of_a_singular_matrix_has_the_least_norm(lstsq_device, dtype, m, n, rank):
    a = torch.randint(-3, 4, (200, m, rank)).double() @ torch.randint(-3, 4, (200, rank, n)).double()
    a[::3] = spread((67,), m, n, torch.float64, "cpu")
    a, b = a.to(lstsq_device, dtype), make((200, m, 2), dtype, lstsq_device)
    inverse = linalg.pinv(exact(a), rtol=1e-10)
    sensitivity = (linalg.matrix_norm(inverse, 2) ** 2 * linalg.matrix_norm(exact(a), 2)) * exact(b).norm(dim=(1, 2))
    error = largest(exact(torchops.lstsq(a, b, driver="gels").solution) - inverse @ exact(b))
    assert (error <= 20 * eps(dtype) * sensitivity).all()


def test_lstsq_keeps_a_column_that_is_merely_small(lstsq_device):
    scales = torch.tensor([1e-8, 1, 1e8], device=lstsq_device)
    a, x = spread((9,), 20, 3, torch.float32, lstsq_device), torch.randn(9, 3, 1, device=lstsq_device)
    torch.testing.assert_close(torchops.lstsq(a * scales, a @ x, driver="gels").solution * scales[:, None], x)


@some
@given(batches, orders.filter(lambda n: n <= 32), dtypes, keeping)
def test_eig(tier, batch, n, dtype, layout):
    """The matrices are near normal ones whose values are spread round the unit circle."""
    basis = linalg.qr(make((*batch, n, n), dtype, "cpu")).Q.to(tier)
    a = basis @ torch.eye(n, dtype=dtype, device=tier).roll(1, 0) @ basis.mH + make((*batch, n, n), dtype, tier) / (
        20 * n
    )
    a = LAYOUTS[layout](a)
    check(*(lambda t, f=space.eig: moduli(*f(t)) for space in (torchops, linalg)), [a], roundings=40 + 8 * n)
    check(*(lambda t, f=space.eigvals: f(t).exp().sum(-1) for space in (torchops, linalg)), [a], roundings=40 + 8 * n)
    few = a[:2] if len(batch) == 1 else a
    assert_laid_out_alike(torchops.eig(few), linalg.eig(few))


@every_dtype
@pytest.mark.parametrize("n", [1, 2, 3, 4, 6, 8, 10, 11, 40])
def test_eigh_of_awkward_matrices(tier, dtype, n):
    a = awkward(n, n, dtype, tier)
    a = a.tril(-1) + a.tril(-1).mH + torch.diag_embed(a.diagonal(0, -2, -1).real)
    assert_as_accurate(eigh_errors, torchops.eigh, linalg.eigh, a)
    if torchops.explain(torchops.eigh, a, quiet=True).forward[0].route != "vendor":
        assert torch.equal(torchops.eigvalsh(a), torchops.eigh(a).eigenvalues)
        assert_leading_elements_are_positive(torchops.eigh(a).eigenvectors)


@every_dtype
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 5), (2, 2), (3, 3), (4, 2), (6, 7), (8, 8), (9, 8), (12, 30), (40, 40)], ids=str
)
def test_svd_of_awkward_matrices(tier, dtype, shape):
    a = awkward(*shape, dtype, tier)
    assert_as_accurate(svd_errors, torchops.svd, linalg.svd, a)
    if torchops.explain(torchops.svd, a, quiet=True).forward[0].route != "vendor":
        assert torch.equal(torchops.svdvals(a), torchops.svd(a).S)
        assert_leading_elements_are_positive(torchops.svd(a, full_matrices=False).Vh.mH)


@every_dtype
@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 12, 32])
def test_eig_of_awkward_matrices(own_code, dtype, n):
    """They include a cyclic permutation, Jordan blocks and companion matrices."""
    a = awkward(n, n, dtype, own_code)
    # Balancing ruins LAPACK's vectors of a matrix that is graded upwards, by amounts that follow no bound.
    allowed = torch.zeros(len(a) // 8).index_fill(0, torch.tensor(GRADED_UPWARDS), 1 / 64)
    assert_as_accurate(eig_errors, torchops.eig, linalg.eig, a, 8, allowed)
    values, vectors = torchops.eig(a)
    # The size of a team, and so the order of its sums, depends on the batch.
    assert torch.equal(torchops.eigvals(a)[16:24], values[16:24])
    assert_leading_elements_are_positive(vectors)
    if not dtype.is_complex:
        first = values.imag > 0
        assert torch.equal(values.imag < 0, first.roll(1, -1))
        assert torch.equal(values[first], values[first.roll(1, -1)].conj())
        assert torch.equal(vectors.mT[first], vectors.mT[first.roll(1, -1)].conj())
        assert (vectors.mT[values.imag == 0].imag == 0).all()


@pytest.mark.parametrize("function", [torchops.eig, torchops.eigvals])
def test_eig_leaves_its_matrices_alone_when_torch_computes_it(device, function):
    a = make((2, 5, 5), torch.float32, device).mT
    before = a.clone()
    with torchops.routes("small.vendor"):
        function(a)
    torch.func.vmap(function)(a)
    assert torch.equal(a, before)


def test_a_gradient_does_not_change_the_values_of_a_badly_scaled_matrix(own_code):
    a = (torch.randn(500, 4, 4) * torch.logspace(-2, 2, 4)[:, None]).to(own_code)
    assert torch.equal(torchops.eigvals(a), torchops.eigvals(a.clone().requires_grad_()))


def test_the_values_of_a_permuted_triangle_are_exact(own_code):
    order = torch.randperm(6)
    a = (torch.ones(6, 6).tril(-1) + 0.3 * torch.eye(6))[order][:, order].to(own_code)
    assert (torchops.eigvals(a) == 0.3).all()


def test_the_roots_of_a_badly_scaled_polynomial(own_code):
    roots = torch.tensor([0, 1e2, 3e2, 1e3, 3e3, 1e4], dtype=torch.float64)
    coefficients = torch.ones(1, dtype=torch.float64)
    for root in roots:
        coefficients = torch.nn.functional.pad(coefficients, (0, 1)) - root * torch.nn.functional.pad(
            coefficients, (1, 0)
        )
    companion = torch.ones(5).diag(-1)
    companion[0] = -coefficients[1:]
    found = torchops.eigvals(companion.to(own_code)).real.sort().values
    torch.testing.assert_close(exact(found), roots, rtol=1e-4, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize(("count", "n"), [(10**6, 2), (10**6, 3), (10**5, 4), (10**5, 7), (10**5, 9), (3000, 33)])
def test_the_worst_of_many_random_matrices(count, n):
    """The bound is a small multiple of the worst that LAPACK gives on such batches, which is 4 sqrt(n) roundings."""
    a = torch.randn(count, n, n, device="cuda")
    h, bound, identity = a + a.mT, 12 * n**0.5 * eps(a.dtype), torch.eye(n, device="cuda")
    values, vectors = (t.double() for t in torchops.eigh(h))
    u, s, vh = (t.double() for t in torchops.svd(a))
    for q in (vectors, u, vh):
        assert largest(q.mT @ q - identity).max() <= bound
    assert (largest((vectors * values[:, None]) @ vectors.mT - h) / values.abs().amax(-1)).max() <= bound
    assert (largest((u * s[:, None]) @ vh - a) / s[:, 0]).max() <= bound
    roots, directions = (t.cdouble() for t in torchops.eig(a))
    assert (largest(a.cdouble() @ directions - directions * roots[:, None]) / s[:, 0]).max() <= 2 * bound


def test_small_singular_values_of_order_three(tier):
    u, v = linalg.qr(torch.randn(2, 500, 3, 3, dtype=torch.float64)).Q
    want = torch.tensor([1, 1e-2, 1e-5], dtype=torch.float64)
    got = torchops.svdvals(((u * want) @ v).to(tier, torch.float32))
    torch.testing.assert_close(exact(got), want.expand(500, 3), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["eigh", "eigvalsh", "svd", "svdvals", "pinv", "eig"])
@pytest.mark.parametrize("n", [3, 10])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_raises_where_torch_does(own_code, name, n, bad):
    a = spread((9,), n, n, torch.float32, own_code, hermitian=True)
    want = getattr(torchops, name)(a)
    a[5, 2, 1] = bad
    try:
        getattr(linalg, name)(a)
    except RuntimeError as error:
        with pytest.raises(type(error), match="element 5" if "element 5" in str(error) else None):
            getattr(torchops, name)(a)
    else:
        for ours, clean in zip(tree_leaves(getattr(torchops, name)(a)), tree_leaves(want), strict=True):
            assert ours[5].isnan().all()
            assert torch.equal(ours[torch.arange(9) != 5], clean[torch.arange(9) != 5])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_eigvals_of_a_matrix_that_is_not_finite(tier, bad):
    """Torch's can crash."""
    a = make((4, 10, 10), torch.float32, tier)
    want = torchops.eigvals(a)
    a[0, 2, 1] = bad
    got = torchops.eigvals(a)
    assert got[0].isnan().all()
    torch.testing.assert_close(got[1:], want[1:])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
@pytest.mark.parametrize("n", [3, 10])
def test_in_a_captured_graph_a_matrix_that_fails_gives_nan(name, n):
    a, graph = spread((9,), n, n, torch.float32, "cuda", hermitian=True), torch.cuda.CUDAGraph()
    want = getattr(torchops, name)(a)
    with torch.cuda.graph(graph):
        got = getattr(torchops, name)(a)
    a[0, 1, 0] = math.nan
    graph.replay()
    for ours, clean in zip(got, want, strict=True):
        assert ours[0].isnan().all()
        assert torch.equal(ours[1:], clean[1:])


@pytest.mark.cuda
def test_eigh_of_many_matrices_takes_no_scratch():
    a = torch.randn(2**17, 3, 3, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    values, vectors = torchops.eigh(a)
    assert torch.cuda.max_memory_allocated() - before <= values.nbytes + vectors.nbytes + a.nbytes // 4
    torch.testing.assert_close(exact(values), linalg.eigvalsh(exact(a)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals", "eigvals"])
@pytest.mark.parametrize("n", [3, 10])
def test_repeated_values_have_a_finite_gradient(tier, name, n):
    a = torch.eye(n, device=tier).mul(2).requires_grad_()
    (gradient,) = torch.autograd.grad(getattr(torchops, name)(a).real.square().sum(), a)
    torch.testing.assert_close(gradient, 2 * a)


@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
@pytest.mark.parametrize("n", [3, 10])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_loss_that_depends_on_a_phase_is_refused(tier, name, n, create_graph):
    a = make((2, n, n), torch.complex128, tier).requires_grad_()
    with pytest.raises(RuntimeError, match=r"specified up to multiplication by e\^"):
        torch.autograd.grad(getattr(torchops, name)(a)[-1].imag.sum(), a, create_graph=create_graph)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (2, 0, 3), (2, 3, 0)], ids=str)
def test_empty_matrices(device, shape):
    a = torch.ones(shape, device=device)
    for name in ("svd", "pinv", *(("eigh", "eig") if shape[1] == shape[2] else ())):
        torch.testing.assert_close(getattr(torchops, name)(a), getattr(linalg, name)(a))


SWITCHED = {
    "eigh": lambda a: logarithm(*linalg.eigh(a @ a.mT)),
    "eigvalsh": lambda a: linalg.eigvalsh(a),
    "svd": lambda a: rescaled(*linalg.svd(a)),
    "torch.svd": lambda a: (lambda u, s, v: rescaled(u, s, v.mH))(*torch.svd(a)),
    "Tensor.svd": lambda a: a.svd(some=False).S,
    "svdvals": lambda a: linalg.svdvals(a),
    "pinv": lambda a: linalg.pinv(a, rtol=1e-3),
    "pinverse": lambda a: torch.pinverse(a),
}
ONLY_EAGER = {
    "matrix_rank": lambda a: linalg.matrix_rank(a)[:, None, None] * a,
    "cond": lambda a: linalg.cond(a),
    "spectral norm": lambda a: linalg.matrix_norm(a, 2),
    "nuclear norm": lambda a: linalg.matrix_norm(a, "nuc"),
    "lstsq": lambda a: linalg.lstsq(a, a.mT, driver="gels").solution,
    "eig": lambda a: moduli(*linalg.eig(a)),
    "eigvals": lambda a: linalg.eigvals(a).exp().sum(-1),
}


@pytest.mark.parametrize("name", SWITCHED | ONLY_EAGER)
def test_the_switch_takes_each_of_torchs_names(gpu_rules, name):
    function = (SWITCHED | ONLY_EAGER)[name]
    a = spread((3000,), 3, 3, torch.float64, gpu_rules).requires_grad_()
    with torchops.override(["vectors", "decompositions"]):
        assert rerouted(function, a)
        grad = torch.randn_like(function(a))
        got = with_gradients(function, [a], grad)
    want = with_gradients(function, [exact(a)], exact(grad))
    torch.testing.assert_close([exact(t) for t in got], list(want), rtol=1e-6, atol=1e-6)
    if name in SWITCHED:
        assert swapped(function, a, only=["vectors", "decompositions"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(20, 3), (3, 3), (3, 20)], ids=str)
def test_the_switch_solves_a_heavily_weighted_system_as_torch_does(gpu_rules, dtype, shape):
    a = spread((3000,), *shape, dtype, gpu_rules)
    a[:, 0] *= 1e7
    a[:, 0, 0] = 1e7
    x = linalg.pinv(exact(a) / exact(a).norm(dim=-1, keepdim=True)) @ make((3000, shape[0], 1), a.dtype, "cpu").to(
        exact(a)
    )
    b = (exact(a) @ x).to(a)
    with torchops.override():
        assert rerouted(lambda: linalg.lstsq(a, b, driver="gels")) == {"linalg_lstsq"}
        got = linalg.lstsq(a.requires_grad_(), b, driver="gels")
    assert got.residuals.requires_grad
    errors = [(exact(t) - x).norm(dim=1).median() for t in (got.solution, linalg.lstsq(a, b, driver="gels").solution)]
    assert errors[0] <= 4 * errors[1]


def test_signs_can_be_kept_as_torch_has_them(device):
    a = spread((3000,), 3, 3, torch.float64, device).requires_grad_()
    with torchops.override(["products", "reductions", "solves", "decompositions", "fused"]):
        assert not rerouted(lambda: (linalg.eigh(a), linalg.svd(a), linalg.eig(a), linalg.eigvals(a)))
        assert rerouted(linalg.svdvals, a)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("switched", ["forward", "backward"])
def test_a_checkpoint_gets_the_same_signs_twice(device, reentrant, switched):
    a = spread((3000,), 3, 3, torch.float64, device, hermitian=True).requires_grad_()
    with torchops.override() if switched == "forward" else nullcontext():
        results = checkpoint(lambda t: tuple(linalg.eigh(t)), a, use_reentrant=reentrant)
    loss = (logarithm(*results) + a.detach().roll(1, 0)).square().sum()
    (want,) = torch.autograd.grad((logarithm(*linalg.eigh(a)) + a.detach().roll(1, 0)).square().sum(), a)
    with torchops.override() if switched == "backward" else nullcontext():
        loss.backward()
    torch.testing.assert_close(a.grad, want)


def test_compare_says_when_signs_may_explain_a_difference(device):
    a = spread((3000,), 3, 3, torch.float64, device).requires_grad_()
    report = torchops.compare(lambda: linalg.svd(a).U, repeats=1, quiet=True)
    assert "signs" in str(report)
    (row,) = (row for row in report.rows if row.rerouted)
    assert max(row.result_difference, row.gradient_difference) < 1e-10
    assert "signs" not in str(torchops.compare(lambda: linalg.svd(a).S, repeats=1, quiet=True))
