"""The reductions' values and gradients, against their definitions."""

import gc
import math
import weakref
from itertools import cycle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import DENSE, FLOATING, LAYOUTS, REAL, REDUCTIONS, layout_names, make, meta
from oracle import assert_rounded, exact, with_gradients

import torchops

ops = torch.ops.torchops
NAN, INF = math.nan, math.inf
SUMS, EXTREMA = ["sum", "mean", "nansum"], ["amax", "amin", "max", "min"]


@pytest.fixture(params=["auto", pytest.param("vendor", marks=pytest.mark.cuda)])
def also_without_sum_routes(request):
    """Under "vendor", a sum that would be compact takes the routes that every reduction has."""
    with torchops.routes(request.param):
        yield


def definition(op, x, dim, g):
    """The result, the sum of the terms' magnitudes, and the gradient. The reduced axes are kept."""
    length = x.numel() / max(g.numel(), 1)
    if op in SUMS:
        counted = ~x.isnan() if op == "nansum" else torch.ones_like(x, dtype=torch.bool)
        terms = x.where(counted, 0) / (length if op == "mean" else 1)
        return (
            terms.sum(dim, True),
            terms.abs().sum(dim, True),
            torch.where(counted, g / (length if op == "mean" else 1), 0),
        )
    out = x.amax(dim, True) if op.endswith("max") else x.amin(dim, True)
    ties = (x == out) | (x.isnan() if op in ("max", "min") else False)
    count = ties.sum(dim, True)
    return out, 0, torch.where(ties, g / count, 0).where(count > 0, NAN)


def data(shape, dtype, device, kind):
    x = torch.randn(shape, dtype=dtype)
    if kind == "ties" and not dtype.is_complex:
        x = (2 * x).round().clamp(-2, 2)
    if kind == "nans":
        x[torch.rand(shape) < 0.02] = NAN
    return x.to(device)


def assert_same(got, want, magnitude, terms):
    want = want.reshape(got.shape)
    assert torch.equal(got.isnan().cpu(), want.isnan())
    magnitude = (magnitude + torch.zeros(())).nan_to_num(0).reshape(got.shape) if torch.is_tensor(magnitude) else 0
    assert_rounded(got.masked_fill(got.isnan(), 0), want.masked_fill(want.isnan(), 0), magnitude, terms)


def check(op, x, dim, keepdim=False, grad_layout="contiguous"):
    shape = x.to("meta").sum(dim, keepdim).shape
    grad = make(shape, x.dtype, x.device, grad_layout)
    out, dx = with_gradients(lambda t: getattr(ops, op)(t, dim, keepdim), [x], grad)
    want, magnitude, want_dx = definition(op, exact(x), dim, exact(grad).reshape(x.to("meta").sum(dim, True).shape))
    assert (out.shape, out.dtype, dx.dtype, out.is_contiguous()) == (shape, x.dtype, x.dtype, True)
    for result in (out, getattr(ops, op)(x, dim, keepdim)):
        assert_same(result, want, magnitude, terms=x.numel() / out.numel())
    assert_same(dx, want_dx, want_dx.abs(), terms=0)
    given = {"sum": (grad, x.shape), "mean": (grad, x.shape), "nansum": (x, grad)}.get(op, (x, out, grad))
    torch.testing.assert_close(getattr(ops, f"{op}_grad")(*given, dim, keepdim), dx, rtol=0, atol=0, equal_nan=True)
    return dx


@pytest.mark.parametrize(
    ("op", "dtype"), [(op, dtype) for op in SUMS + EXTREMA for dtype in (FLOATING if op in SUMS else REAL)], ids=str
)
def test_every_problem(either_route, op, dtype):
    names = list(LAYOUTS)
    for turn, (shape, dim) in enumerate(REDUCTIONS):
        for i, kind in enumerate(["random", "ties", "nans"]):
            x = data(shape, dtype, either_route, kind)
            check(op, x, dim)
            check(op, LAYOUTS[names[(3 * turn + i) % len(names)]](x), dim, True, names[(turn + i) % len(names)])


@pytest.mark.cuda
@pytest.mark.parametrize("routes", ["vendor", "kernels"])
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_every_problem_without_the_compact_route(routes, dtype):
    with torchops.routes(routes):
        for op in SUMS:
            test_every_problem("cuda", op, dtype)


@given(
    st.sampled_from(SUMS + EXTREMA),
    st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 8, 13, 16, 66]), st.booleans()), max_size=4).filter(
        lambda axes: math.prod(size for size, _ in axes) < 10**5
    ),
    st.sampled_from(REAL),
    st.sampled_from(["random", "ties", "nans"]),
    layout_names,
    layout_names,
    st.booleans(),
)
def test_random_problems(either_route, op, axes, dtype, kind, layout, grad_layout, keepdim):
    x = LAYOUTS[layout](data([size for size, _ in axes], dtype, either_route, kind))
    check(op, x, [i for i, (_, reduced) in enumerate(axes) if reduced], keepdim, grad_layout)


@pytest.mark.parametrize("length", [49, 180])
@pytest.mark.parametrize("op", ["mean", "nansum", "amax", "min"])
def test_many_odd_rows(device, op, length):
    for kind, layout in (
        ("random", "contiguous"),
        ("ties", "contiguous"),
        ("ties", "misaligned"),
        ("nans", "misaligned"),
    ):
        check(op, LAYOUTS[layout](data((4500, length), torch.bfloat16, device, kind)), [1])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(70001, 24), (17001, 88), (9001, 256), (9001, 333), (9001, 3, 40)], ids=str)
@pytest.mark.parametrize("op", ["mean", "nansum", "amax", "min"])
def test_rows_enough_for_a_lane_to_take_several_rounds(op, shape):
    for kind, dtype, layout in (
        ("nans", torch.bfloat16, "misaligned"),
        ("ties", torch.float32, "contiguous"),
        ("ties", torch.float32, "odd_padded"),
        ("random", torch.float64, "misaligned"),
    ):
        check(op, LAYOUTS[layout](data(shape, dtype, "cuda", kind)), list(range(1, len(shape))))


@pytest.mark.parametrize("shape", [(1601, 70, 3), (431, 33, 13), (90001, 4, 6), (101, 130, 49)], ids=str)
@pytest.mark.parametrize("op", ["mean", "nansum", "amax", "min"])
@pytest.mark.usefixtures("also_without_sum_routes")
def test_many_narrow_columns(device, op, shape):
    for kind, dtype, layout in (
        ("random", torch.float32, "contiguous"),
        ("ties", torch.bfloat16, "contiguous"),
        ("ties", torch.float32, "misaligned"),
        ("nans", torch.bfloat16, "misaligned"),
    ):
        check(op, LAYOUTS[layout](data(shape, dtype, device, kind)), [1])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 4403, 168), [1]),
        ((3, 20011, 36), [1]),
        ((11001, 3, 16), [1]),
        ((41, 6, 43, 200), [0, 2]),
        ((180001, 12), [0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("op", ["mean", "nansum", "amax", "min"])
def test_columns_enough_for_a_thread_to_take_several(op, shape, dim):
    for kind, dtype in (("nans", torch.bfloat16), ("ties", torch.float32), ("random", torch.float64)):
        check(op, data(shape, dtype, "cuda", kind), dim)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dim"), [((24001, 3, 2), [0, 2]), ((3, 16001, 3), [0, 2]), ((1201, 17, 7), [0, 2])], ids=str
)
@pytest.mark.parametrize("op", ["nansum", "amax", "min"])
def test_results_that_span_many_short_lines(op, shape, dim):
    assert torchops.explain(op if op == "nansum" else "amax", meta(*shape), dim, quiet=True)["dx"].route == "columns"
    for layout, kind, dtype in zip(LAYOUTS, cycle(["nans", "ties", "random"]), cycle(REAL)):
        x = LAYOUTS[layout](data(shape, dtype, "cuda", kind))
        check(op, x, dim)
        check(op, x, list(range(x.dim())))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2, 140001), (3, 560003), (2803, 7, 49), (67, 300, 31)], ids=str)
@pytest.mark.parametrize("op", SUMS)
@pytest.mark.usefixtures("also_without_sum_routes")
def test_sums_of_many_columns_that_are_not_vectors(op, shape):
    layouts = ["misaligned", "stepped", "odd_padded", "stepped", "misaligned", "odd_padded"]
    for dtype, layout in zip(FLOATING, layouts, strict=True):
        check(op, LAYOUTS[layout](data(shape, dtype, "cuda", "nans")), [-2], grad_layout=layout)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2, 1100008), 0), ((25001, 3, 12), 1), ((2201, 7, 64), 1), ((1101, 131, 2), 2), ((301, 4, 40, 13), 1)],
    ids=str,
)
@pytest.mark.parametrize("op", SUMS)
@pytest.mark.usefixtures("also_without_sum_routes")
def test_many_sums_of_a_few_bytes(op, shape, dim):
    layouts = ["contiguous", "transposed", "heads", "padded", "contiguous"]
    for layout, dtype in zip(layouts, cycle([torch.bfloat16, torch.float16, torch.float32])):
        check(op, LAYOUTS[layout](data(shape, dtype, "cuda", "nans")), [dim])
    x = data(shape, torch.float16, "cuda", "random")
    want, magnitude, _ = definition(op, exact(x), [dim], exact(x).sum(dim, True))
    assert_same(getattr(ops, op)(x, [dim], dtype=torch.float32), want, magnitude, terms=shape[dim])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(91, 2, 300, 5), (41, 4, 280, 12), (23, 7, 1001, 6)], ids=str)
@pytest.mark.usefixtures("also_without_sum_routes")
def test_short_sums_whose_lines_the_result_interleaves(shape):
    for dtype in FLOATING:
        x = data(shape, dtype, "cuda", "random")
        check("mean", x.mT.contiguous().mT, [1])
    check("sum", data(shape, torch.float64, "cuda", "random"), [1])


@pytest.mark.parametrize("op", SUMS)
def test_sums_over_many_ragged_lines(device, op):
    assert torchops.explain(op, meta(3001, 5, 12), (0, 2), quiet=True)["out"].route == "columns"
    for layout, dtype in zip(LAYOUTS, cycle(FLOATING)):
        check(op, LAYOUTS[layout](data((3001, 5, 12), dtype, device, "nans")), [0, 2])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2, 140001), (3, 3, 50003), (1401, 7, 97)], ids=str)
@pytest.mark.parametrize("op", ["amax", "min"])
def test_extrema_of_many_short_odd_columns(op, shape):
    for dtype, kind, layout in zip(REAL, cycle(["nans", "ties"]), cycle(["contiguous", "stepped", "padded"])):
        check(op, LAYOUTS[layout](data(shape, dtype, "cuda", kind)), [-2], grad_layout=layout)
    x = torch.randint(3, shape, device="cuda")
    out = ops.amax(x, [-2])
    ties = x == out.unsqueeze(-2)
    assert torch.equal(ops.amax_grad(x, out, torch.full_like(out, 420), [-2]), ties * 420 // ties.sum(-2, True))


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [4801, 37501])
@pytest.mark.parametrize("op", ["sum", "amax"])
@pytest.mark.usefixtures("also_without_sum_routes")
def test_long_columns_in_short_padded_lines(op, rows):
    check(op, make((rows, 64, 7), torch.bfloat16, "cuda", "padded"), [0])


CPU_SUMS = [
    ((9001, 5), [1]),
    ((1300, 31), [1]),
    ((310, 173), [1]),
    ((33, 2077), [1]),
    ((3, 100003), [1]),
    ((701, 303), []),
    ((50021, 3), [0]),
    ((3, 20011), [0]),
    ((2, 261, 1100), [1]),
    ((7, 5, 130, 11), [2]),
]


@pytest.mark.parametrize(("shape", "dim"), CPU_SUMS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_cpu_sums_in_tiles_and_pieces(shape, dim, dtype):
    x = data(shape, dtype, "cpu", "random")
    for turn, layout in enumerate(LAYOUTS.values()):
        check(SUMS[turn % 2], layout(x), dim)


@pytest.mark.parametrize(("shape", "dim"), CPU_SUMS, ids=str)
def test_cpu_sums_have_the_same_bits_on_any_number_of_threads(shape, dim):
    x, threads = data(shape, torch.float32, "cpu", "random"), torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(ops.sum(x, dim))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("shape", [(2**24 + 2**20,), (2**22, 3)], ids=str)
def test_a_long_sum_of_equal_terms_does_not_drift(device, shape):
    x = torch.full(shape, 0.1, device=device)
    torch.testing.assert_close(torchops.sum(x, 0).double(), x[0].double() * len(x), rtol=2e-6, atol=0)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("op", ["amax", "nansum"])
def test_the_gradient_has_the_inputs_strides(device, op, layout):
    x = make((3, 1, 70, 6), device=device, layout=layout)
    assert check(op, x, [2]).stride() == x.stride()


@pytest.mark.parametrize(
    ("function", "plain", "with_nans"),
    [
        (torchops.amax, [0, 0.5, 0.5], [NAN] * 4),
        (torchops.max, [0, 0.5, 0.5], [0, 0.5, 0, 0.5]),
        (lambda x: -torchops.amin(-x), [0, 0.5, 0.5], [NAN] * 4),
        (lambda x: -torchops.min(-x), [0, 0.5, 0.5], [0, 0.5, 0, 0.5]),
        (lambda x: torchops.max(x, 0).values, [0, 1, 0], [0, 1, 0, 0]),
        (torchops.nansum, [1, 1, 1], [1, 0, 1, 0]),
    ],
)
def test_known_gradients(device, function, plain, with_nans):
    for values, want in (([1.0, 3, 3], plain), ([1, NAN, 3, NAN], with_nans)):
        x = torch.tensor(values, device=device)
        for got in (with_gradients(function, [x], None)[1], torch.func.grad(function)(x)):
            torch.testing.assert_close(got.cpu(), torch.tensor(want).float(), equal_nan=True)


@pytest.mark.parametrize("repeats", [1, 100])
def test_zeros_of_both_signs_and_infinities_tie(device, repeats):
    x = torch.tensor([[0.0, -0.0, -1], [-INF, -INF, -INF]], device=device).repeat(1, repeats)
    _, dx = with_gradients(lambda t: torchops.amax(t, 1), [x], x.new_full((2,), 6 * repeats))
    assert dx.tolist() == [[3, 3, 0] * repeats, [2, 2, 2] * repeats]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [101, 1000])
def test_runs_of_ties(either_route, dim, length):
    starts = torch.randint(length, (4400, 1))
    x = ((torch.arange(length) >= starts) & (torch.arange(length) <= starts + torch.randint(90, starts.shape))).float()
    check("amax", (x if dim else x.T.contiguous()).to(either_route), [dim])


def test_ties_are_counted_in_integers(device):
    x = torch.ones(2, 70000, dtype=torch.float16, device=device)
    _, dx = with_gradients(lambda t: torchops.amax(t, 1), [x], x.new_ones(2))
    assert torch.equal(dx, torch.full_like(x, 1 / 70000))


@pytest.mark.parametrize("positions", [[0], [2**22 + 4], [77, 78], [76, 77, 78, 79], [5, 2**21, 2**22]])
def test_lengths_whose_positions_are_recorded_coarsely(device, positions):
    x = torch.zeros(2**22 + 5, device=device)
    x[positions] = 1
    assert torch.equal(with_gradients(torchops.max, [x], None)[1], x / len(positions))


def test_an_infinite_gradient_leaves_the_others_at_zero(device):
    x, g = torch.tensor([1, 3, 2.0], device=device), torch.tensor(INF, device=device)
    assert with_gradients(torchops.amax, [x], g)[1].tolist() == [0, INF, 0]
    assert with_gradients(torchops.nansum, [x.where(x != 3, NAN)], g)[1].tolist() == [INF, 0, INF]


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**32 + 9,), (2**31 + 3, 2)])
def test_a_length_past_2_to_the_31(shape):
    x = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    assert torchops.mean(x, 0).eq(1).all()
    torch.testing.assert_close(torchops.sum(x, 0, dtype=torch.float32), x[0].float() * len(x))
    _, dx = with_gradients(lambda t: torchops.amax(t, 0), [x], torch.ones_like(x[0]))
    assert dx.eq(x.new_tensor(1 / len(x))).all()
    x[-1] = NAN
    for function, last, rest in ((ops.max, 1, 0), (ops.nansum, 0, 1)):
        _, dx = with_gradients(lambda t, f=function: f(t, [0]), [x], torch.ones_like(x[0]))
        assert dx[-1].eq(last).all()
        assert dx[:-1].eq(rest).all()


def test_a_recomputable_half_input_keeps_its_gradient_under_compile(device):
    x = make((8, 300), torch.float16, device)
    _, dx = with_gradients(torch.compile(lambda t: torchops.amax(t * 1.1 + 0.3, 1)), [x], x.new_ones(8))
    torch.testing.assert_close(dx.sum(1), x.new_full((8,), 1.1))


@pytest.mark.parametrize(("op", "length"), [("sum", 100), ("mean", 100), ("nansum", 100), ("amax", 64)])
def test_the_input_is_not_kept_alive(op, length):
    x = make((4, length)).requires_grad_() * 2
    storage = weakref.ref(x.untyped_storage())
    out = getattr(torchops, op)(x, 1)
    del x
    gc.collect()
    assert storage() is None
    out.sum().backward()


@pytest.mark.parametrize("op", ["sum_grad", "mean_grad"])
def test_the_gradient_operators_give_a_view_of_a_fresh_tensor(device, op):
    grad = make((4,), device=device)
    dx = getattr(torch.ops.torchops, op)(grad, (4, 100), [1])
    assert (dx.stride(), dx.untyped_storage().nbytes()) == ((1, 0), grad.nbytes)
    assert dx.data_ptr() != grad.data_ptr()


def test_a_sums_backward_copies_nothing(device):
    grad = make((4,), device=device)
    _, dx = with_gradients(lambda t: torchops.sum(t, 1), [make((4, 100), device=device)], grad)
    assert (dx.stride(), dx.data_ptr()) == ((1, 0), grad.data_ptr())


@pytest.mark.parametrize("op", SUMS + EXTREMA)
def test_a_gradient_can_be_saved_and_accumulated(device, op):
    """gradgradcheck misses this, because the gradients that it passes in require gradients themselves."""

    def penalty_gradient(reduce):
        x = make((4, 1), torch.float64, device).requires_grad_()
        (dx,) = torch.autograd.grad(2 * reduce(x * x), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum() + 2 * reduce(x) + 3 * reduce(x), x)[0]

    torch.manual_seed(0)
    got = penalty_gradient(getattr(torchops, op))
    torch.manual_seed(0)
    torch.testing.assert_close(got, penalty_gradient(getattr(torch, op)))


def test_sum_grad_takes_more_axes_than_the_copy_kernels(device):
    grad = make((3,) * 7, device=device)[(slice(2),) * 7]
    dx = ops.sum_grad(grad, [2] * 8, [0])
    assert torch.equal(dx, grad.expand([2] * 8))
    assert not dx.is_inference()


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 301, 333)], ids=str)
def test_sum_grad_copies_any_layout(device, dtype, shape):
    for layout in LAYOUTS:
        grad = make(shape, dtype, device, layout)
        assert torch.equal(ops.sum_grad(grad, [2, *shape], [0]), grad.expand(2, *shape))


@pytest.mark.parametrize("op", SUMS)
@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_dtype_argument(device, op, given, dtype):
    x, grad = make((5, 40), given, device), make((5,), dtype, device)
    got = with_gradients(lambda t: getattr(torchops, op)(t, 1, dtype=dtype), [x], grad)
    want = with_gradients(
        lambda t: getattr(torch, op)(t, 1, dtype=dtype) if op != "nansum" else t.to(dtype).sum(1), [x], grad
    )
    torch.testing.assert_close(got[0], want[0])
    torch.testing.assert_close(
        got[1], want[1], rtol=1e-2 if torch.float16 == dtype or given.itemsize == 2 else 1e-6, atol=1e-7
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(device, dtype):
    x, g = torch.randint(0, 3, (3, 70), device=device).to(dtype), torch.tensor([100, 0, 69], device=device).to(dtype)
    for op in ("sum", "nansum", "amax", "amin"):
        torch.testing.assert_close(getattr(torchops, op)(x, 1), getattr(torch, op)(x, 1))
    torch.testing.assert_close(ops.sum_grad(g, x.shape, [1]), g[:, None].expand(3, 70))
    torch.testing.assert_close(ops.nansum_grad(x, g, [1]), g[:, None].expand(3, 70))
    torch.testing.assert_close(ops.mean_grad(g, x.shape, [1]), (g.long() // 70).to(dtype)[:, None].expand(3, 70))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("op", EXTREMA)
def test_integer_shares_truncate(either_route, dtype, op):
    for shape, dim in REDUCTIONS:
        x = torch.randint(-2, 3, shape, device=either_route).to(dtype) + 2**30
        out = getattr(ops, op)(x, dim, True)
        g = torch.randint_like(out, -(10**6), 10**6)
        want = torch.where(x == out, g.div((x == out).sum(dim, True), rounding_mode="trunc"), 0).to(dtype)
        assert torch.equal(getattr(ops, f"{op}_grad")(x, out, g, dim, True), want)


def test_mean_grad_of_float8(device):
    g = torch.tensor([8.0, -3], device=device).to(torch.float8_e4m3fn)
    dx = ops.mean_grad(g, [2, 4], [1])
    assert (dx.dtype, dx.float().tolist()) == (g.dtype, [[2] * 4, [-0.75] * 4])


@pytest.mark.parametrize("op", [*SUMS, "amax", "amin"])
@pytest.mark.parametrize("dim", [0, 1, (0, 1), (), (1, -1), 2])
def test_empty_inputs_and_bad_axes_follow_torch(device, op, dim):
    x = make((0, 3), device=device)
    try:
        want = with_gradients(lambda t: getattr(torch, op)(t, dim).sum(), [x], None)
    except (RuntimeError, IndexError) as error:
        for t in (x, x.clone().requires_grad_()):
            with pytest.raises(type(error), match=f"torchops.{op}"):
                getattr(torchops, op)(t, dim)
    else:
        got = with_gradients(lambda t: getattr(torchops, op)(t, dim).sum(), [x], None)
        torch.testing.assert_close(got, want, equal_nan=True)


def test_gradient_operators_check_their_arguments():
    x, out = make((3, 4)), make((3,))
    for call, message in [
        (lambda: ops.amax_grad(x, out, out[:2], [1]), r"amax_grad: out_grad \[2\] must have the shape \[3\]"),
        (lambda: ops.min_grad(x, out, out, [0]), r"min_grad: out \[3\] must have the shape \[4\]"),
        (lambda: ops.max_grad(x, out.float(), out, [1]), "same dtype"),
        (lambda: ops.amin_grad(x.short(), out.short(), out.short(), [1]), "must be int32"),
        (lambda: ops.nansum_grad(x, out, [1], True), r"shape \[3, 1\]"),
        (lambda: ops.sum_grad(out, [3, -4], [1]), "negative size"),
        (lambda: ops.mean_grad(out, [5, 4], [1]), r"shape \[5\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_numpy_argument_names():
    x = make((3, 4))
    torch.testing.assert_close(torchops.mean(x, axis=1, keepdims=True), x.mean(1, True))
    with pytest.raises(TypeError, match="axes"):
        torchops.sum(x, axes=1)


@pytest.mark.parametrize(
    ("x", "dim", "route", "detail"),
    [
        (meta(32768, 4096), -1, "rows", "kept=32768 reduced=4096, record of 262144 bytes"),
        (meta(64, 2048, 7, 7), (2, 3), "short_rows", "kept=131072 reduced=49"),
        (meta(256, 28, 28, 512).permute(0, 3, 1, 2), (2, 3), "columns", "kept=256x512 reduced=784"),
        (meta(8192, 8192).T, None, "rows", "partial results"),
        (meta(64, 32, 56, 56), (0, 2, 3), "rows", "kept=32 reduced=64x3136"),
    ],
)
def test_routes(x, dim, route, detail):
    explanation = torchops.explain("amax", x, dim, quiet=True)
    assert [(step.result, step.route) for step in explanation.steps] == [("out", route), ("dx", route)]
    assert detail in explanation["out"].detail
    assert torchops.explain("sum", x, dim, quiet=True)["dx"].route == "view"


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((5, 7, 49), -1),
        ((5, 7, 64), 1),
        ((5, 7, 63), 1),
        ((301, 3), 1),
        ((3, 5, 9, 11), (1, 3)),
        ((70001,), ()),
        ((1, 1), 0),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned", "expanded_last", "negative"])
def test_autograds_gradient_is_a_view_only_where_torchs_is(device, shape, dim, layout, name, dtype):
    x = make(shape, dtype, device)
    grad = make(x.sum(dim).shape, dtype, device, layout)
    got, want = (with_gradients(lambda t, ns=ns: getattr(ns, name)(t, dim), [x], grad)[1] for ns in (torchops, torch))
    torch.testing.assert_close(got, want)
    assert [step for step, size in zip(got.stride(), shape, strict=True) if size > 1] == [
        step for step, size in zip(want.stride(), shape, strict=True) if size > 1
    ]
