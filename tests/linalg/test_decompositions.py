"""det, slogdet, LU, cholesky_inverse, qr and matrix_exp, against torch in float64 on the CPU."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, long_strides, make, meta
from matrices import (
    WIDE,
    any_layout,
    batches,
    broadcast_pair,
    check,
    definite,
    dtypes,
    eps,
    general,
    keeping,
    orders,
    spread,
)
from oracle import exact, with_gradients
from switching import rerouted, swapped

import torchops

linalg = torch.linalg
every_dtype = pytest.mark.parametrize("dtype", WIDE, ids=str)
some = settings(max_examples=60)
extra = st.sampled_from([0, 0, 1, 2, 19])


def det_roundings(n):
    """The relative errors of n pivots add up, and each has been rounded up to n times, in no one direction."""
    return max(40, n)


def rectangle(batch, m, n, dtype, device):
    """Its diagonal is large and of either sign, so rounding changes no pivot and no reflection."""
    signs = torch.randint(2, (*batch, 1, n), device=device) * 2 - 1
    return make((*batch, m, n), dtype, device) / (8 * max(m, n) ** 0.5) + torch.eye(m, n, device=device) * signs


@some
@given(batches, orders, dtypes, keeping, any_layout)
def test_determinants(tier, batch, n, dtype, layout, grad_layout):
    a = LAYOUTS[layout](general(batch, n, dtype, tier))
    grad_layout = grad_layout if len(batch) > 1 else "contiguous"

    def polar(space, t):
        sign, logabsdet = space.slogdet(t)
        return sign * (2 + logabsdet)

    check(torchops.det, linalg.det, [a], grad_layout, det_roundings(n))
    check(partial(polar, torchops), partial(polar, linalg), [a], grad_layout, det_roundings(n))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_logdet(device, dtype):
    a = make((20, 3, 3), dtype, device)
    torch.testing.assert_close(torchops.logdet(a), torch.logdet(a), equal_nan=True)
    check(torchops.logdet, torch.logdet, [definite((5,), 6, dtype, device)])


@some
@given(batches, orders, extra, st.booleans(), dtypes, keeping, any_layout)
def test_lu_factor(tier, batch, n, more, tall, dtype, layout, grad_layout):
    m, n = (n + more, n) if tall else (n, n + more)
    a = LAYOUTS[layout](rectangle(batch, m, n, dtype, tier)[..., torch.randperm(m), :])
    check(lambda t: torchops.lu_factor(t).LU, lambda t: linalg.lu_factor(t).LU, [a], grad_layout)
    torch.testing.assert_close(torchops.lu_factor_ex(a)[1:], linalg.lu_factor_ex(exact(a))[1:], check_device=False)


@every_dtype
@pytest.mark.parametrize("n", [2, 3, 6, 13, 40, 100])
def test_the_first_of_equal_pivots_wins_and_no_multiplier_exceeds_one(own_code, n, dtype):
    a = torch.randint(-2, 3, (50, n, n)).to(own_code, dtype)
    lu, pivots, _ = torchops.lu_factor_ex(a)
    assert torch.equal(pivots[:, 0].long(), a[..., 0].abs().argmax(-1) + 1)
    assert lu.tril(-1).abs().max() <= 1
    p, lower, upper = torch.lu_unpack(exact(lu), pivots.cpu())
    assert ((p @ lower @ upper - exact(a)).abs() <= n * eps(dtype) * (p.abs() @ lower.abs() @ upper.abs())).all()


@some
@given(batches, orders, st.sampled_from([1, 2, 7, 150]), dtypes, st.booleans(), st.booleans(), any_layout, st.data())
def test_lu_solve(tier, batch, n, c, dtype, left, adjoint, layout, data):
    of_a, of_b = broadcast_pair(data, batch)
    lu, pivots = linalg.lu_factor(general(of_a, n, dtype, tier))
    b = make((*of_b, n, c) if left else (*of_b, c, n), dtype, tier, layout)

    def solve(space, factors, sides):
        return space.lu_solve(factors, pivots.to(sides.device), sides, left=left, adjoint=adjoint)

    check(partial(solve, torchops), partial(solve, linalg), [LAYOUTS[data.draw(keeping)](lu), b], data.draw(any_layout))


@every_dtype
@pytest.mark.parametrize("shape", [(8, 300, 6), (8, 6, 300)])
def test_lu_factor_of_long_matrices(own_code, shape, dtype):
    a = rectangle(shape[:1], *shape[1:], dtype, own_code)[:, torch.randperm(shape[1])]
    check(lambda t: torchops.lu_factor(t).LU, lambda t: linalg.lu_factor(t.cpu()).LU.to(t.device), [a])


@pytest.mark.parametrize("n", [3, 12])
@pytest.mark.parametrize("pivot", [0, -5, 13, 2**31 - 1])
def test_a_pivot_that_names_no_row(device, n, pivot):
    lu, pivots = linalg.lu_factor(general((3,), n, torch.float32, device))
    want = linalg.lu_solve(lu, pivots, lu)
    pivots[1] = pivot
    if device == "cpu":
        with pytest.raises(RuntimeError, match="Pivots given to lu_solve"):
            torchops.lu_solve(lu, pivots, lu)
    else:
        torch.testing.assert_close(torchops.lu_solve(lu, pivots, lu)[::2], want[::2])


@some
@given(batches, orders, dtypes, st.booleans(), keeping, any_layout)
def test_cholesky_inverse(tier, batch, n, dtype, upper, layout, grad_layout):
    # The other triangle counts in torch's gradient.
    factor = LAYOUTS[layout](definite(batch, n, dtype, tier))
    functions = (partial(space.cholesky_inverse, upper=upper) for space in (torchops, torch))
    check(*functions, [factor], grad_layout)


@pytest.mark.parametrize("batch", [1, 4])
def test_cholesky_inverse_of_a_singular_factor_raises_where_torch_does(device, batch):
    factor = definite((batch,), 5, torch.float32, device).tril()
    factor[-1, 2, 2] = 0

    def outcome(space):
        try:
            return space.cholesky_inverse(factor).isfinite().all(-1).all(-1).tolist()
        except linalg.LinAlgError as error:
            return str(error)

    assert outcome(torchops) == outcome(torch)


@some
@given(batches, orders, extra, st.booleans(), dtypes, keeping, any_layout, st.sampled_from(["Q", "R", "both"]))
def test_qr(tier, batch, n, more, tall, dtype, layout, grad_layout, used):
    m, n = (n + more, n) if tall else (n, n + more)

    def factors(space, t):
        q, r = space.qr(t)
        return q if used == "Q" else r if used == "R" else q.contiguous() @ (r * r).contiguous()

    a = LAYOUTS[layout](rectangle(batch, m, n, dtype, tier))
    check(partial(factors, torchops), partial(factors, linalg), [a], grad_layout)


@every_dtype
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
@pytest.mark.parametrize("shape", [(3, 2), (2, 2, 3), (2, 9, 4), (5, 20), (8, 300, 5), (2, 3, 0), (2, 0, 3), (0, 3, 3)])
def test_qr_has_torchs_shapes_and_strides(own_code, shape, mode, dtype):
    a = rectangle(shape[:-2], *shape[-2:], dtype, own_code)
    got, want = torchops.qr(a, mode), linalg.qr(a.cpu(), mode)
    torch.testing.assert_close(got, want, check_device=False)
    assert [t.stride() for t in got] == [t.stride() for t in want]


@pytest.mark.parametrize(("mode", "message"), [("r", "depends on Q"), ("complete", "not differentiable")])
def test_qr_has_no_gradient_where_torch_has_none(device, mode, message):
    r = torchops.qr(make((4, 3), device=device).requires_grad_(), mode).R
    with pytest.raises(RuntimeError, match=message):
        r.sum().backward()


def awkward(m, n, dtype):
    """Zero, rank one, a multiple of the identity, tiny, huge, and columns or rows graded over twelve orders."""
    a = make((m, n), dtype)
    by_columns, by_rows = torch.logspace(0, -12, n), torch.logspace(0, -30, m)[:, None]
    kinds = [0 * a, a[:, :1] * a[:1], 3 * torch.eye(m, n), 1e-30 * a, 1e30 * a, a * by_columns, a * by_rows]
    return torch.stack([kind.to(dtype) for kind in kinds])


@every_dtype
@pytest.mark.parametrize(("m", "n"), [(2, 2), (3, 3), (4, 3), (6, 6), (8, 9), (64, 16), (50, 50)])
def test_awkward_matrices_are_rebuilt_column_by_column(own_code, m, n, dtype):
    a = awkward(m, n, dtype)
    bound = (8 + 2 * m**0.5) * eps(dtype) * 2
    q, r = map(exact, torchops.qr(a.to(own_code), "complete"))
    assert (q.mH @ q - torch.eye(m)).abs().max() <= bound
    assert ((q @ r - exact(a)).norm(dim=-2) <= bound * exact(a).norm(dim=-2)).all()
    lu, pivots, _ = torchops.lu_factor_ex(a.to(own_code))
    p, lower, upper = torch.lu_unpack(exact(lu), pivots.cpu())
    assert ((p @ lower @ upper - exact(a)).norm(dim=-2) <= bound * (lower.abs() @ upper.abs()).norm(dim=-2)).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("n", [3, 7, 12, 40])
@pytest.mark.parametrize("name", ["det", "slogdet", "lu_factor_ex", "qr", "matrix_exp", "inv_ex", "cholesky_inverse"])
def test_one_matrix_that_is_not_finite_spoils_no_other(own_code, name, n, bad):
    def results(a):
        outs = getattr(torchops, name)(a.requires_grad_())
        outs = [t for t in ([outs] if torch.is_tensor(outs) else outs) if t.is_floating_point()]
        return *outs, *torch.autograd.grad(outs, a, [torch.ones_like(t) for t in outs])

    good = definite((9,), n, torch.float32, own_code)
    a = good.clone()
    a[1::2, -1, 0] = bad
    got = results(a)
    torch.testing.assert_close([t[::2] for t in got], [t[::2] for t in results(good)], rtol=0, atol=0)
    assert bad == math.inf or any(t[1].isnan().any() for t in got)


@every_dtype
@pytest.mark.parametrize("n", [2, 3, 4, 7, 12, 40])
def test_the_determinant_of_a_singular_matrix(own_code, n, dtype):
    a = torch.randint(1, 50, (4, n, n)).to(own_code, dtype)
    a[0], a[1, :, -1] = 0, 0
    a[3] = torch.finfo(dtype).max ** 0.75 * torch.eye(n).to(a) * (torch.arange(n, device=own_code) != n - 1)
    # The quotients of a matrix of rank one are exact if its largest row is a power of two times the others.
    a[2] = 2 ** (torch.arange(n, device=own_code)[:, None] % 5) * a[2, :1]
    sign, logabsdet = torchops.slogdet(a)
    assert torchops.det(a).tolist() == sign.tolist() == [0] * 4
    assert logabsdet.tolist() == [-math.inf] * 4


@pytest.mark.parametrize("n", [3, 12, 64])
@pytest.mark.parametrize("scale", [1e-25, 1e25, 2.0**-135])
def test_slogdet_is_finite_where_the_determinant_is_not(own_code, n, scale):
    a = (general((5,), n, torch.float64, own_code) * scale).float()
    sign, logabsdet = torchops.slogdet(a)
    want = linalg.slogdet(exact(a))
    assert sign.tolist() == want.sign.tolist()
    # A subnormal number here has 14 bits.
    torch.testing.assert_close(
        exact(logabsdet), want.logabsdet, rtol=4 * eps(torch.float32), atol=n * 2.0**-149 / scale * n
    )
    det, gradient = with_gradients(torchops.det, [a], torch.ones_like(sign))
    assert det.tolist() == want.sign.mul(0 if scale < 1 else math.inf).tolist()
    assert scale > 1 or not gradient.any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_a_singular_determinant(tier, create_graph):
    a = torch.tensor([[1.0, 2], [2, 4]], device=tier, requires_grad=True)
    (gradient,) = torch.autograd.grad(torchops.det(a), a, create_graph=create_graph)
    torch.testing.assert_close(gradient.cpu(), torch.tensor([[4.0, -2], [-2, 1]]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [1, 3, 4, 6, 11])
def test_the_gradient_of_det_is_the_cofactors_at_any_rank(tier, n, dtype):
    a = make((6, n, n), dtype, tier)
    # One zero pivot at each end, every pivot zero at rank n - 1, and rank n - 2, among regular matrices.
    a[0, :, 0], a[1, :, -1], a[3], a[4, :, :2] = 0, 0, a[3].triu(1), 0
    others = [torch.arange(n) != i for i in range(n)]
    minors = torch.stack([linalg.det(exact(a)[:, i][:, :, j]) for i in others for j in others], -1).view(6, n, n)
    want = (minors * (-1) ** (torch.arange(n) + torch.arange(n)[:, None])).conj()
    got = exact(with_gradients(torchops.det, [a], torch.ones_like(a[:, 0, 0]))[1])
    assert ((got - want).abs() <= 1e-11 * want.abs().amax((1, 2), True).clamp_min(1)).all()


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.parametrize("n", [3, 5, 12])
def test_the_gradient_of_det_where_only_rounding_keeps_it_from_zero(own_code, n, falls_back, layout):
    u, v = linalg.qr(make((2, 50, n, n), torch.float64, "cpu")).Q
    a = LAYOUTS[layout]((u[..., 1:] @ v[..., 1:].mT).to(own_code))
    with torchops.routes("small.vendor") if falls_back else nullcontext():
        got = with_gradients(torchops.det, [a], torch.ones_like(a[:, 0, 0]))[1]
    want = linalg.det(u @ v)[:, None, None] * u[..., :1] @ v[..., :1].mT
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=20 * n * eps(torch.float64))


def taylor_series(a):
    """The definition, for norms up to about 3. Torch's own gradient errs by more than we do in float64."""
    total = identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    for k in range(30, 0, -1):
        total = identity + a @ total / k
    return total.contiguous()


@some
@given(batches, st.sampled_from([1, 2, 3, 4, 5, 9, 16, 17, 32]), dtypes, keeping, any_layout)
def test_matrix_exp(tier, batch, n, dtype, layout, grad_layout):
    a = LAYOUTS[layout](make((*batch, n, n), dtype, tier) / (2 * n**0.5))
    check(torchops.matrix_exp, taylor_series, [a], grad_layout)


@every_dtype
@pytest.mark.parametrize("n", [2, 3, 4, 7, 16, 32])
def test_matrix_exp_scales_each_matrix_by_its_own_norm(own_code, n, dtype):
    """Skew matrices, whose exponential is as well conditioned as their norm allows, and known from their spectrum."""
    norms = torch.logspace(-8, 2, 21, dtype=torch.float64)[:, None, None]
    s = exact(make((21, n, n), dtype))
    a = ((s - s.mH) / linalg.matrix_norm(s - s.mH, 1, keepdim=True) * norms).to(own_code, dtype)
    w, v = linalg.eigh(1j * exact(a))
    want = (v * (-1j * w[:, None]).exp()) @ v.mH
    got = torchops.matrix_exp(a)
    assert ((exact(got) - want).abs() <= (4 * eps(dtype) + 4 * n * eps(torch.float64)) * (1 + norms)).all()
    assert torch.equal(got[3:5], torchops.matrix_exp(torch.cat([a[3:5]] * 11)[:21])[:2])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_gradient_of_matrix_exp_is_linear_in_the_incoming_one(own_code, scale):
    a, g = make((2, 3, 5, 5), torch.float32, own_code)
    small, large = (with_gradients(torchops.matrix_exp, [a], g * factor)[1] / factor for factor in (1, scale))
    torch.testing.assert_close(large, small, rtol=0, atol=40 * eps(torch.float32) * small.abs().max())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_matrix_exp_of_half_types_is_rounded_once(device, dtype):
    a, g = make((2, 7, 4, 4), dtype, device)
    want = with_gradients(torchops.matrix_exp, [a.float()], g.float())
    torch.testing.assert_close(with_gradients(torchops.matrix_exp, [a], g), [t.to(dtype) for t in want], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("n", [3, 8, 32, 100])
@pytest.mark.parametrize("condition", [1e2, 1e4, 8e6])
def test_errors_are_near_lapacks_at_any_condition(own_code, n, condition, dtype):
    count = 200 if n < 100 else 20
    u, v = (linalg.qr(exact(make((count, n, n), dtype))).Q for _ in range(2))
    a = (u * torch.logspace(0, -math.log10(condition), n, dtype=torch.float64) @ v.mH).to(dtype)
    wide = exact(a)

    def errors(space, t):
        q, r = map(exact, space.qr(t))
        inverse, solution = exact(space.inv_ex(t)[0]), exact(space.solve_ex(t, t[..., :2])[0])
        residuals = [
            q @ r - wide,
            q.mH @ q - torch.eye(n),
            (wide @ inverse - torch.eye(n)) / inverse.norm(dim=(1, 2), keepdim=True),
            (wide @ solution - wide[..., :2]) / solution.norm(dim=(1, 2), keepdim=True),
            exact(space.slogdet(t)[1]) - linalg.slogdet(wide)[1],
        ]
        return torch.stack([e.reshape(count, -1).norm(dim=1).nanmedian() for e in residuals])

    assert (errors(torchops, a.to(own_code)) <= 3 * errors(linalg, a)).all()


@every_dtype
@pytest.mark.parametrize(("batch", "n"), [(1501, 2), (1500, 3), (700, 6), (500, 12), (300, 20), (3, 110), (2, 128)])
def test_many_or_large_matrices(device, batch, n, dtype):
    a, b = general((batch,), n, dtype, device), make((batch, n, 3), dtype, device)
    check(torchops.det, linalg.det, [a], roundings=det_roundings(n))
    check(torchops.inv, linalg.inv, [a])
    check(torchops.solve, linalg.solve, [a, b])
    check(lambda t: torchops.lu_factor(t).LU, lambda t: linalg.lu_factor(t).LU, [a])
    check(
        lambda t: torchops.qr(t).Q,
        lambda t: linalg.qr(t.cpu()).Q.to(t.device),
        [rectangle((batch,), n, n, dtype, device)],
    )


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
@pytest.mark.parametrize("name", ["det", "slogdet", "lu_factor_ex", "matrix_exp"])
def test_empty_ones(device, name, shape):
    a = make(shape, device=device)
    torch.testing.assert_close(getattr(torchops, name)(a), getattr(linalg, name)(a))


def test_a_batch_of_many_axes_that_do_not_collapse(device):
    for axes in (4, 7):
        a = general((3,) * axes, 3, torch.float64, device)[(slice(2),) * axes]
        check(torchops.det, linalg.det, [a])


def test_a_zero_pivot_raises_as_in_torch(device):
    a = general((3,), 5, torch.float32, device)
    a[1, :, 2] = 0
    assert torchops.lu_factor_ex(a).info.tolist() == [0, 3, 0]
    for raising in (torchops.lu_factor, partial(torchops.lu_factor_ex, check_errors=True)):
        with pytest.raises(RuntimeError, match=r"Batch element 1\): U\[3,3\] is zero"):
            raising(a)


@pytest.mark.parametrize("gpu", ["H100", "T4", "RTX 4090"])
def test_every_order_has_a_kernel_that_fits(gpu):
    tiers = []
    for n in range(1, 129 if gpu == "H100" else 81):
        plan = torchops.explain(torchops.slogdet, meta(10000, n, n, dtype=torch.float32), device=gpu, quiet=True)
        assert len(plan.steps) == 2
        assert all(step.scratch_bytes == step.copied_bytes == 0 for step in plan.steps)
        tiers.append(plan.forward[0].route)
    assert tiers == ["thread"] * 8 + ["subwarp"] * tiers.count("subwarp") + ["block"] * tiers.count("block")


def solved_by_lu(a):
    return linalg.lu_solve(a, torch.arange(1, 5, device=a.device).int().expand(7, 4).contiguous(), a.mT)


SPELLINGS = {
    "linalg.det": ("linalg_det", "det", linalg.det),
    "Tensor.det": ("linalg_det", "det", lambda a: a.det()),
    "slogdet": ("linalg_slogdet", "slogdet", lambda a: torch.slogdet(a).logabsdet),
    "logdet": ("linalg_slogdet", "logdet", torch.logdet),
    "lu_factor": ("linalg_lu_factor_ex", "lu_factor", lambda a: linalg.lu_factor(a).LU),
    "lu_factor_ex": ("linalg_lu_factor_ex", "lu_factor_ex", lambda a: linalg.lu_factor_ex(a).LU),
    "lu_solve": ("linalg_lu_solve", "lu_solve", solved_by_lu),
    "cholesky_inverse": ("cholesky_inverse", "cholesky_inverse", lambda a: a.cholesky_inverse(upper=True)),
    "qr": ("linalg_qr", "qr", lambda a: linalg.qr(a).Q),
    "matrix_exp": ("linalg_matrix_exp", "matrix_exp", torch.matrix_exp),
}


@pytest.mark.parametrize(("operator", "ours", "function"), SPELLINGS.values(), ids=SPELLINGS)
def test_the_switch_takes_them(device, operator, ours, function):
    a = definite((7,), 4, torch.float64, device)

    def step():
        out = function(leaf := a.clone().requires_grad_())
        return out, *torch.autograd.grad(out.sin().sum(), leaf)

    want = step()
    with torchops.override():
        assert operator in rerouted(step)
        got = step()
    torch.testing.assert_close(got, want)
    assert long_strides(got[0]) == long_strides(want[0])
    assert swapped(lambda t: function(t), a.requires_grad_()) == [ours]


@pytest.mark.parametrize("function", [linalg.det, lambda a: linalg.slogdet(a)[1]], ids=["det", "slogdet"])
def test_under_the_switch_a_later_write_does_not_reach_the_backward(device, function):
    def gradient(switch):
        leaf = a.clone().requires_grad_()
        with switch:
            out = function(leaf)
        leaf.data.mul_(2)
        return torch.autograd.grad(out.sum(), leaf)

    a = general((7,), 4, torch.float64, device)
    torch.testing.assert_close(gradient(torchops.override()), gradient(nullcontext()))


@pytest.mark.parametrize("function", [linalg.det, linalg.qr, linalg.matrix_exp, linalg.lu_factor_ex])
def test_the_switch_leaves_large_matrices_alone(function):
    assert torchops.explain(function, meta(8, 200, 200, dtype=torch.float32), quiet=True).forward[0].route == "stock"


@pytest.mark.parametrize("n", [3, 20, 140])
def test_lu_solve_with_a_new_last_batch_axis(device, n):
    """Torch reads such factors at the wrong addresses."""
    a, b = spread((3,), n, n, torch.float64, device), make((2, n, 2), torch.float64, device)
    factors = [t[:, None] for t in torch.linalg.lu_factor(a)]
    with torchops.override():
        switched = torch.linalg.lu_solve(*factors, b)
    torch.testing.assert_close([torchops.lu_solve(*factors, b), switched], [a.inverse()[:, None] @ b] * 2)
