"""The triangular solve: backward error, gradients, known cases and routes."""

import itertools
import math
import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import DENSE, FLOATING, LAYOUTS, REPEATING, layout_names, make, meta
from oracle import assert_rounded, exact, with_gradients

import torchops

ops = torch.ops.torchops
VARIANTS = [
    dict(zip(("upper", "transpose", "unitriangular", "left"), flags, strict=True))
    for flags in itertools.product([False, True], repeat=4)
]
LOWER = {"upper": False, "transpose": False, "unitriangular": False, "left": True}

# The batch of a, the batch of b, the order and the columns.
PROBLEMS = [
    ((), (), 1, 1),
    ((700,), (700,), 3, 1),
    ((45,), (45,), 8, 8),
    ((19,), (19,), 16, 16),
    ((9,), (9,), 13, 3),
    ((9,), (9,), 32, 1),
    ((3,), (3,), 27, 20),
    ((140,), (140,), 27, 5),
    ((2200,), (2200,), 9, 5),
    ((4300,), (4300,), 9, 5),
    ((37,), (37,), 32, 8),
    ((7,), (7,), 16, 7),
    ((530,), (530,), 17, 9),
    ((100,), (100,), 35, 3),
    ((5,), (5,), 8, 1300),
    ((3,), (3,), 3, 140),
    ((50,), (50,), 3, 140),
    ((4,), (300, 4), 16, 1),
    ((), (5, 3), 6, 4),
    ((3, 1), (7,), 12, 2),
    ((3,), (), 20, 2),
    ((2,), (2,), 64, 135),
    ((), (6,), 50, 5),
    ((2,), (2,), 131, 1),
    ((2,), (7, 2), 3, 200),
    ((), (21,), 70, 19),
    ((), (), 150, 1000),
    ((3,), (333, 3), 6, 1),
    ((2,), (9, 2), 27, 31),
    ((), (1100,), 13, 1),
    ((37,), (37,), 7, 230),
]


def triangle(a, upper, unit):
    strict = a.triu(1) if upper else a.tril(-1)
    return strict + (torch.eye(a.shape[-1]) if unit else a.diagonal(0, -2, -1).diag_embed())


def factor(batch, n, dtype, variant):
    """Well conditioned, with NaN wherever the solve must not look."""
    a = torch.randn((*batch, n, n), dtype=dtype) / max(n, 2) + 2 * torch.eye(n, dtype=dtype)
    unread = torch.ones(n, n, dtype=torch.bool).tril(0 if variant["unitriangular"] else -1)
    return a.masked_fill(unread if variant["upper"] else unread.T, math.nan)


def definition(a, b, upper, transpose, unitriangular, left):
    matrix = triangle(a, upper, unitriangular)
    return torch.linalg.solve_triangular(matrix.mT if transpose else matrix, b, upper=upper != transpose, left=left)


def check(batch_a, batch_b, n, columns, dtype, device, variant, layouts=("contiguous",) * 3):
    a = factor(batch_a, n, dtype, variant).to(device)
    keeps_triangle = layouts[0] not in REPEATING or (layouts[0] == "expanded_first" and batch_a)
    a = LAYOUTS[layouts[0]](a) if keeps_triangle else a
    sides = (n, columns) if variant["left"] else (columns, n)
    b = make((*batch_b, *sides), dtype, device, layouts[1])
    grad = make((*torch.broadcast_shapes(batch_a, batch_b), *sides), dtype, device, layouts[2])
    got = with_gradients(partial(ops.triangular_solve, **variant), [a, b], grad)
    want = with_gradients(partial(definition, **variant), [exact(a), exact(b)], exact(grad))
    # The comparison matrix, with its off-diagonal negated, bounds the error of substitution element by element.
    comparison = 2 * exact(a).abs() * torch.eye(n) - exact(a).abs()
    scale = with_gradients(partial(definition, **variant), [comparison, exact(b).abs()], exact(grad).abs())
    for i, (result, expected, magnitude) in enumerate(zip(got, want, scale, strict=True)):
        assert result.dtype == dtype
        # da is made from the solution as it was rounded.
        rounded = magnitude.abs() if i == 1 else 0
        assert_rounded(result, expected, magnitude.abs(), terms=max(n, grad.numel() // max(n, 1)), intermediate=rounded)
    for mask in ([True, False], [False, True]):
        alone = ops.triangular_solve_grad(a, b, got[0], grad, output_mask=mask, **variant)
        assert [t is not None for t in alone] == mask
        i = mask.index(True)
        assert_rounded(alone[i], want[i + 1], scale[i + 1].abs(), terms=grad.numel(), intermediate=scale[i + 1].abs())
    return a, b, *got


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_every_problem_in_every_variant(either_route, dtype):
    layouts = itertools.cycle(LAYOUTS)
    for turn, problem in enumerate(PROBLEMS):
        check(*problem, dtype, either_route, LOWER)
        for variant in VARIANTS[turn % 3 :: 3]:
            check(*problem, dtype, either_route, variant, [next(layouts) for _ in range(3)])


@given(
    st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.booleans()), max_size=3),
    st.sampled_from([0, 1, 2, 4, 5, 9, 16, 17, 32, 33, 70]),
    st.sampled_from([0, 1, 2, 4, 5, 16, 33, 150]),
    st.sampled_from(FLOATING),
    st.sampled_from(VARIANTS),
    st.tuples(layout_names, layout_names, layout_names),
)
def test_random_problems(either_route, batch, n, columns, dtype, variant, layouts):
    batch_a, batch_b = (tuple(axis[0] if axis[side] else 1 for axis in batch) for side in (1, 2))
    check(batch_a, batch_b, n, columns, dtype, either_route, variant, layouts)


@pytest.mark.parametrize(
    "problem",
    [((2,), (2,), 600, 600), ((), (), 2100, 40), ((3,), (3,), 500, 1), ((), (), 1100, 1), ((33,), (33,), 133, 500)],
    ids=str,
)
@pytest.mark.parametrize(
    ("dtype", "variant"), [(torch.float32, 1), (torch.float64, 10), (torch.complex64, 13)], ids=str
)
def test_large_orders(device, problem, dtype, variant):
    if device == "cpu" and (problem[2] > 2000) != (dtype == torch.float32):
        problem = (*problem[:2], 90, problem[3])
    for layout in ("contiguous", "adjoint", "conjugate") if dtype.is_complex else ("contiguous",):
        check(*problem, dtype, device, VARIANTS[variant], [layout] * 3)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_systems_that_several_blocks_share(dtype):
    layouts = itertools.cycle(LAYOUTS)
    with torchops.routes("solve.trsv"):
        problems = [((), (), n, 1) for n in (1, 7, 64, 523)]
        problems += [((3,), (3,), 256, 1), ((), (2,), 129, 3), ((2, 1), (3,), 300, 2)]
        for problem, variant in zip(itertools.cycle(problems), VARIANTS):
            check(*problem, dtype, "cuda", variant, [next(layouts) for _ in range(3)])


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
def test_systems_in_tiles(dtype):
    layouts = itertools.cycle(LAYOUTS)
    problems = [((70,), (70,), 21, 9), ((3,), (3,), 36, 72), ((2, 1), (3,), 12, 33), ((5,), (), 9, 300), ((), (), 1, 1)]
    with torchops.routes("solve.tiles"):
        for problem, variant in itertools.product(problems, VARIANTS):
            check(*problem, dtype, "cuda", variant, [next(layouts) for _ in range(3)])


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("upper", [False, True])
def test_one_vector_in_more_blocks_than_run_at_once(upper):
    a = torch.randint(-1, 2, (40001, 40001), dtype=torch.int8, device="cuda").float()
    a = (a.triu_() if upper else a.tril_()).fill_diagonal_(2)
    x = torch.randint(-2, 3, (40001, 1), device="cuda").float()
    assert torch.equal(torchops.solve_triangular(a, a @ x, upper=upper), x)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("left", [True, False])
def test_strides_are_torchs_and_the_operands(device, layout, left):
    a, b, out, da, db = check((2, 3), (2, 3), 5, 4, torch.float32, device, {**LOWER, "left": left}, [layout] * 3)
    assert out.stride() == torch.linalg.solve_triangular(a, b, upper=False, left=left).stride()
    assert (da.stride(), db.stride()) == (a.stride(), b.stride())


def backward_error(a, b):
    x = torchops.solve_triangular(a, b, upper=False).double()
    return ((a.double() @ x - b).abs() / (a.double().abs() @ x.abs() + b.abs()).clamp_min(1e-300)).max()


@pytest.mark.parametrize(("n", "columns"), [(8, 8), (32, 1), (32, 32), (64, 128), (300, 2), (700, 1200)])
def test_backward_error_on_ill_conditioned_factors(device, n, columns, allow_tf32):
    allow_tf32()
    points = torch.linspace(0, 1, n, dtype=torch.float64)
    smooth = torch.linalg.cholesky((-((points[:, None] - points) ** 2)).exp() + 1e-10 * torch.eye(n))
    for a in (smooth, torch.ones(n, n).tril()):
        assert backward_error(a.float().to(device), make((n, columns), torch.float32, device)) < (4 + n**0.5) * 2**-23


@pytest.mark.cuda
@pytest.mark.parametrize(("batch", "n", "columns"), [(2, 2, 524281), (16, 8, 600000), (2, 40, 5242810)])
def test_more_columns_than_a_grid_dimension_holds(batch, n, columns):
    a = factor((batch,), n, torch.float32, LOWER).nan_to_num(0).cuda()
    assert backward_error(a, make((batch, n, columns), torch.float32, "cuda")) < 1e-6


@pytest.mark.parametrize(("n", "columns"), [(3, 1), (20, 1), (40, 9)])
def test_a_zero_on_the_diagonal_spoils_only_its_own_system(device, n, columns):
    a = factor((5,), n, torch.float32, LOWER).to(device)
    a[2, 1, 1] = 0
    x = torchops.solve_triangular(a, make((5, n, columns), torch.float32, device), upper=False)
    assert x.isfinite().flatten(1).all(1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3,), (3, 1)], "at least 2 dimensions"),
        ([(3, 4), (4, 1)], "square"),
        ([(3, 3), (4, 1)], r"a \[3, 3\] and b \[4, 1\] have incompatible shapes"),
        ([(2, 3, 3), (4, 3, 1)], "do not broadcast"),
        ([(3, 3), (3, 1), (3, 1), (3, 2)], r"out_grad \[3, 2\] must have the shape of the solution"),
    ],
)
def test_bad_input_is_named(shapes, message):
    with pytest.raises(RuntimeError, match=message):
        (ops.triangular_solve if len(shapes) == 2 else ops.triangular_solve_grad)(*map(make, shapes))


@pytest.mark.parametrize(
    ("a", "b", "routes", "detail"),
    [
        ((10**6, 3, 3), (10**6, 3, 1), "threads threads threads", "batch=1000000 order=3 columns=1"),
        ((10**4, 32, 32), (10**4, 32, 1), "lanes lanes lanes", "batch=10000 order=32 columns=1"),
        ((10**4, 28, 28), (10**4, 28, 8), "lanes lanes lanes", "batch=10000 order=28 columns=8"),
        ((10**4, 24, 24), (10**4, 24, 8), "tiles tiles tiles", "batch=10000 order=24 columns=8"),
        ((4, 24, 24), (4, 24, 8), "panels panels outer", "batch=4 order=24 columns=8"),
        ((10**5, 9, 9), (10**5, 9, 8), "threads threads threads", "batch=100000 order=9 columns=8"),
        ((600, 600), (600, 1), "trsv trsv outer", "batch=1 order=600 columns=1"),
        ((64, 512, 512), (64, 512, 1), "trsv trsv outer", "batch=64 order=512 columns=1"),
        ((640, 512, 512), (640, 512, 1), "panels panels outer", "batch=640 order=512 columns=1"),
        ((10**5, 20, 20), (10**5, 20, 5), "threads threads threads", "batch=100000 order=20 columns=5"),
        ((256, 256), (512, 256, 1), "panels panels product", "batch=1 order=256 columns=512"),
        ((16, 8, 8), (16, 8, 10**6), "threads grid_stride grid_stride", "batch=16 order=8 columns=1000000"),
        ((8, 20, 20), (10**5, 8, 20, 1), "subwarp subwarp subwarp", "batch=8 order=20 columns=100000"),
        ((2, 24, 24), (2, 24, 100), "panels panels product", "batch=2 order=24 columns=100"),
        ((4096, 4096), (4096, 4096), "blocked blocked product", "batch=1 order=4096 columns=4096"),
    ],
)
def test_routes(a, b, routes, detail):
    plan = torchops.explain(
        "solve_triangular", meta(*a, dtype=torch.float32), meta(*b, dtype=torch.float32), upper=False, quiet=True
    )
    # A rule says whether dA is a matrix product. Which fast route then takes it is up to the estimates.
    steps = [plan[result] for result in ("out", "db", "da")]
    assert ["product" if " k=" in step.detail else step.route for step in steps] == routes.split()
    assert all(step.route != "reference" for step in plan.steps)
    assert (plan["out"].detail, plan.copied_bytes) == (detail, 0)


def test_a_large_dense_matrix_gradient_is_left_to_blas():
    a = meta(4096, 4096, dtype=torch.float32)
    steps = torchops.explain("solve_triangular", a, a, upper=False, quiet=True).steps
    assert {step.route for step in steps if step.result == "da"} == {"blas"}


@pytest.mark.parametrize("upper", [False, True])
def test_a_blocked_solve_explains_its_blocks_and_products(upper):
    a, b = meta(3000, 3000, dtype=torch.float32), meta(3000, 5000, dtype=torch.float32)
    whole, *parts = torchops.explain("solve_triangular", a, b, upper=upper, quiet=True).forward

    def total(result, *extents):
        found = [
            dict(re.findall(r"(\w+)=(\d+)", s.detail), times=re.search(r"(\d+) times|$", s.detail)[1] or 1)
            for s in parts
            if s.result == result
        ]
        return sum(math.prod(int(step[name]) for name in ("times", *extents)) for step in found)

    assert whole.route == "blocked"
    assert total("out block", "order") == 3000
    # The blocks on the diagonal, and the products' blocks with their mirror images, tile the matrix.
    assert total("out block", "order", "order") + 2 * total("out update", "m", "k") == 3000**2


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("batch", "n", "columns", "layout"),
    [
        ((), 16, 16, "contiguous"),
        ((300,), 3, 2, "contiguous"),
        ((300,), 16, 16, "contiguous"),
        ((300,), 24, 1, "contiguous"),
        ((2,), 6, 2000, "contiguous"),
        ((2,), 16, 200, "transposed"),
        ((3,), 70, 1, "contiguous"),
        ((3,), 70, 40, "contiguous"),
        ((), 600, 1, "contiguous"),
        ((2,), 200, 3, "contiguous"),
    ],
)
def test_a_subnormal_diagonal(either_route, batch, n, columns, layout, dtype, upper):
    """Every other equation is scaled down by a power of two, until its diagonal's reciprocal overflows."""
    tiny = torch.finfo(dtype).tiny / 16
    scales = torch.tensor([tiny, 1], dtype=dtype, device=either_route).repeat(n)[:n, None]
    ones = torch.ones(n, n, dtype=dtype, device=either_route)
    chain = ones.triu().tril(1) if upper else ones.tril().triu(-1)
    a, b = (scales * chain).repeat(*batch, 1, 1), (scales * chain.sum(1, True)).repeat(*batch, 1, columns)
    grad = (tiny * chain.sum(0)[:, None]).repeat(*batch, 1, columns)
    x = torchops.solve_triangular(a, LAYOUTS[layout](b), upper=upper)
    torch.testing.assert_close(x, torch.ones_like(x))
    solve = partial(torchops.solve_triangular, upper=upper)
    db = with_gradients(solve, [(tiny * chain).repeat(*batch, 1, 1), LAYOUTS[layout](b)], LAYOUTS[layout](grad))[2]
    torch.testing.assert_close(db, torch.ones_like(db))
