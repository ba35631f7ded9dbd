"""Cholesky, cholesky_solve, inv and solve, against torch in float64 on the CPU."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, long_strides, make, meta
from matrices import WIDE, any_layout, batches, broadcast_pair, check, definite, dtypes, general, keeping, orders
from oracle import exact, with_gradients
from switching import rerouted, swapped

import torchops

ops, linalg = torch.ops.torchops, torch.linalg


@pytest.fixture(params=["auto", "reference", "factor.blocked", "small.block"])
def routed(request, device):
    with torchops.routes("small.loops" if (request.param, device) == ("small.block", "cpu") else request.param):
        yield device


@given(batches, orders, dtypes, st.booleans(), keeping, any_layout)
def test_cholesky(routed, batch, n, dtype, upper, layout, grad_layout):
    a = definite(batch, n, dtype, routed)
    unread = torch.ones(n, n, dtype=torch.bool, device=routed).triu(1)
    a = LAYOUTS[layout](a.masked_fill(unread.T if upper else unread, math.nan))
    check(partial(torchops.cholesky, upper=upper), partial(linalg.cholesky, upper=upper), [a], grad_layout)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize(("batch", "n"), [(1501, 3), (700, 8), (300, 24), (140, 100), (3, 128), (2, 300)])
def test_cholesky_of_many_or_large_matrices(device, batch, n, dtype):
    check(torchops.cholesky, linalg.cholesky, [definite((batch,), n, dtype, device)])


columns = st.sampled_from([1, 1, 2, 7, 40, 150])


@given(batches, orders, columns, dtypes, st.booleans(), keeping, any_layout, any_layout, st.data())
def test_cholesky_solve(routed, batch, n, c, dtype, upper, layout, b_layout, grad_layout, data):
    of_a, of_b = broadcast_pair(data, batch)
    factor = LAYOUTS[layout](linalg.cholesky(definite(of_a, n, dtype, routed), upper=upper))
    b = make((*of_b, n, c), dtype, routed, b_layout)
    check(
        partial(torchops.cholesky_solve, upper=upper),
        partial(torch.cholesky_solve, upper=upper),
        [b, factor],
        grad_layout,
    )


@pytest.mark.parametrize("n", [3, 40])
def test_the_factors_other_triangle_counts_as_it_does_in_torch(device, n):
    factor = general((5,), n, torch.float64, device) / n + torch.eye(n, device=device)
    check(torchops.cholesky_solve, torch.cholesky_solve, [make((5, n, 2), device=device), factor])


@given(batches, orders, dtypes, keeping, any_layout)
def test_inv(routed, batch, n, dtype, layout, grad_layout):
    check(torchops.inv, linalg.inv, [LAYOUTS[layout](general(batch, n, dtype, routed))], grad_layout)


@given(batches, orders, columns, dtypes, st.sampled_from(["left", "right", "vector"]), keeping, any_layout, st.data())
def test_solve(routed, batch, n, c, dtype, form, layout, b_layout, data):
    of_a, of_b = broadcast_pair(data, batch)
    shape = {"left": (*of_b, n, c), "right": (*of_b, c, n), "vector": (*(of_a if of_b else ()), n)}[form]
    a, b = LAYOUTS[layout](general(of_a, n, dtype, routed)), make(shape, dtype, routed, b_layout)
    left = form != "right" or b.shape == a.shape[:-1]
    check(partial(torchops.solve, left=left), partial(linalg.solve, left=left), [a, b], data.draw(any_layout))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize(("batch", "n", "c"), [(1501, 3, 1), (700, 6, 6), (300, 32, 8), (2, 5, 3001)])
def test_many_small_systems(device, batch, n, c, dtype):
    a, b = general((batch,), n, dtype, device), make((batch, n, c), dtype, device)
    check(torchops.solve, linalg.solve, [a, b])
    check(torchops.inv, linalg.inv, [a])
    check(torchops.cholesky_solve, torch.cholesky_solve, [b, linalg.cholesky(definite((batch,), n, dtype, device))])


@pytest.mark.parametrize("n", [3, 12, 40, 200])
@pytest.mark.parametrize("bad", [-1, 0, math.nan])
def test_one_matrix_that_is_not_positive_definite(routed, n, bad):
    a = definite((5,), n, torch.float32, routed)
    good, places = linalg.cholesky(a), [n - 1, n // 2]
    for item, place in zip((1, 3), places, strict=True):
        a[item, place, place] = a[item, -1, -1] = bad
    factor, info = torchops.cholesky_ex(a)
    assert info.tolist() == [0, places[0] + 1, 0, places[1] + 1, 0]
    torch.testing.assert_close(factor[::2], good[::2])
    for raising in (torchops.cholesky, partial(torchops.cholesky_ex, check_errors=True)):
        with pytest.raises(linalg.LinAlgError, match=rf"Batch element 1\).*order {n} is not positive-definite"):
            raising(a)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize(("n", "rank"), [(2, 1), (3, 1), (7, 5), (24, 20), (40, 1)])
def test_a_singular_matrix_of_whole_numbers_is_refused(n, rank, dtype):
    """Its factor is of whole numbers too, so every step is exact."""
    root = torch.randint(-9, 10, (500, n, rank)).tril(-1) + torch.eye(n, rank) * torch.randint(1, 60, (500, 1, rank))
    assert torchops.cholesky_ex((root @ root.mT).to("cuda", dtype)).info.tolist() == [rank + 1] * 500


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("n", [3, 40, 200])
@pytest.mark.parametrize("place", [(0, 0), (-1, -1), (-1, 0)])
@pytest.mark.parametrize("upper", [False, True])
def test_under_the_switch_a_nan_fails_only_where_it_does_in_torch(device, batch, n, place, upper):
    a = definite((batch,), n, torch.float32, device)
    a[0, place[0], place[1]] = a[0, place[1], place[0]] = math.nan
    want = linalg.cholesky_ex(a, upper=upper)
    with torchops.override():
        got = linalg.cholesky_ex(a, upper=upper)
    assert got.info.tolist() == want.info.tolist()
    torch.testing.assert_close(got.L[1:], want.L[1:])


@pytest.mark.parametrize("n", [3, 12, 32])
@pytest.mark.parametrize("left", [True, False])
def test_info_is_of_the_matrix_on_either_side(device, n, left):
    a = general((2,), n, torch.float32, device)
    a[0, 0], a[1, :, 0] = 0, 0
    assert torchops.solve_ex(a, a, left=left).info.tolist() == [n, 1]


def test_what_would_be_handed_back_to_torch_is_not_taken():
    def route(function, *shape):
        return torchops.explain(function, meta(*shape, dtype=torch.float32), quiet=True).forward[0].route

    assert [route(linalg.cholesky_ex, batch, 1024, 1024) for batch in (1, 2, 3)] == ["stock", "stock", "torchops"]
    assert route(linalg.inv_ex, 8, 512, 512) == "stock"


@pytest.mark.parametrize("n", [3, 12, 32, 40])
def test_one_singular_matrix_and_one_of_nans(device, n):
    a, b = general((5,), n, torch.float32, device), make((5, n, 2), torch.float32, device)
    good = linalg.inv(a), linalg.solve(a, b)
    a[1, :, 1], a[3] = 0, math.nan
    for (result, info), want in zip((torchops.inv_ex(a), torchops.solve_ex(a, b)), good, strict=True):
        assert info.tolist()[:3] == [0, 2, 0]
        assert result[3].isnan().all()
        torch.testing.assert_close(result[::2], want[::2])
    for raising in (torchops.inv, partial(torchops.solve, B=b), partial(torchops.solve_ex, B=b, check_errors=True)):
        with pytest.raises(linalg.LinAlgError, match=r"Batch element 1\).*singular"):
            raising(a)


def test_it_pivots_and_forms_no_determinant(device):
    for a in (torch.tensor([[1e-8, 1], [1, 1]]), 1e20 * general((), 3, torch.float32, "cpu")):
        want = linalg.inv(a.double())
        torch.testing.assert_close(exact(torchops.inv(a.to(device))), want, rtol=0, atol=1e-6 * want.abs().max())


@pytest.mark.parametrize("n", [3, 8, 32])
@pytest.mark.parametrize("condition", [1e2, 1e4, 1e6])
def test_the_residual_is_near_torchs(device, n, condition):
    u, v = (linalg.qr(make((200, n, n))).Q for _ in range(2))
    spread = torch.logspace(0, -math.log10(condition), n, dtype=torch.float64)
    a, s = ((u * spread @ right.mT).to(device, torch.float32) for right in (v, u))
    b, identity = a @ make((200, n, 3), torch.float32, device), torch.eye(n)

    def residuals(space):
        factor = exact(space.cholesky(s))
        errors = exact(a) @ exact(space.solve(a, b)) - exact(b), exact(a) @ exact(space.inv(a)) - identity
        return torch.stack([e.norm() for e in (*errors, factor @ factor.mT - exact(s))])

    assert (residuals(torchops) <= 3 * residuals(linalg)).all()


def test_a_shared_factor_is_not_expanded():
    factor, b = meta(8192, 8192, dtype=torch.float64), meta(256, 8192, 1, dtype=torch.float64)
    plan = torchops.explain(torchops.cholesky_solve, b, factor, quiet=True)
    assert plan.forward[0].detail == "batch=1 order=8192 columns=256"
    assert max(step.scratch_bytes for step in plan.steps) <= factor.nbytes


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_ones(device, shape):
    a = make(shape, device=device)
    for name, inputs in (("cholesky_ex", [a]), ("inv_ex", [a]), ("solve_ex", [a, a])):
        torch.testing.assert_close(getattr(torchops, name)(*inputs), getattr(linalg, name)(*inputs))
    b = make((3, 0), device=device)
    for function in (torchops.solve, lambda m, rhs: torchops.cholesky_solve(rhs, m)):
        assert not with_gradients(function, [torch.eye(3).to(b), b], b)[1].any()


SPELLINGS = [
    ("linalg_cholesky_ex", "cholesky", lambda a, b: linalg.cholesky(a, upper=True)),
    ("linalg_cholesky_ex", "cholesky_ex", lambda a, b: linalg.cholesky_ex(a).L),
    *([("cholesky", "cholesky", lambda a, b: torch.cholesky(a))] if "cholesky" in ops._rules()[1] else []),
    ("cholesky_solve", "cholesky_solve", lambda a, b: b.cholesky_solve(a[0].tril())),
    ("linalg_inv_ex", "inv", lambda a, b: torch.inverse(a)),
    ("linalg_inv_ex", "inv_ex", lambda a, b: linalg.inv_ex(a)[0]),
    ("linalg_solve_ex", "solve", lambda a, b: linalg.solve(a, b[..., 0])),
    ("linalg_solve_ex", "solve_ex", lambda a, b: linalg.solve_ex(a, b.mT, left=False).result),
]


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
@pytest.mark.parametrize(("operator", "ours", "function"), SPELLINGS, ids=[row[1] for row in SPELLINGS])
def test_the_switch_takes_them_and_keeps_torchs_layouts(device, operator, ours, function):
    inputs = [definite((7,), 4, torch.float64, device), make((7, 4, 3), device=device)]

    def step():
        leaves = [t.clone().requires_grad_() for t in inputs]
        out = function(*leaves)
        return out, *(g for g in torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True) if g is not None)

    want = step()
    with torchops.override():
        assert operator in rerouted(step)
        got = step()
    torch.testing.assert_close(got, want)
    assert list(map(long_strides, got)) == list(map(long_strides, want))
    assert swapped(function, *(t.requires_grad_() for t in inputs)) == [ours]


@pytest.mark.cuda
def test_distributions_reach_them():
    covariance = definite((50,), 4, torch.float32, "cuda")
    with torchops.override():
        normal = partial(torch.distributions.MultivariateNormal, covariance[:, 0], covariance)
        assert "linalg_cholesky_ex" in rerouted(normal)


@pytest.mark.cuda
@pytest.mark.parametrize("n", [3, 32, 128, 200])
def test_the_ex_forms_never_wait(n):
    a = definite((9,), n, torch.float32, "cuda")
    functions = [lambda t: torchops.cholesky_ex(t).L, lambda t: torchops.cholesky_solve(t, t)]
    functions += [lambda t: torchops.inv_ex(t)[0], lambda t: torchops.solve_ex(t, t)[0]] if n <= 128 else []
    for function in functions:
        want = with_gradients(function, [a], a)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = with_gradients(function, [a], a)
        graph.replay()
        torch.testing.assert_close(got, want, rtol=0, atol=0)
