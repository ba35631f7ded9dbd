"""The product kernels on problems with several tiles, splits and jobs to a block, which small shapes never reach."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu import usable_capability
from layouts import FLOATING, GATHERED_TILES, LAYOUTS, REAL, make
from oracle import assert_multilinear, with_gradients

import torchops

pytestmark = pytest.mark.cuda
HALF = [torch.bfloat16, torch.float16]
LAYOUT_NAMES = ["contiguous", "transposed", "heads", "odd_padded", "misaligned", "padded", "rotated"]


def check(shapes, dtypes, routes, expected, one_pass):
    """Runs a product in a seeded mix of layouts, after asserting the routes of the plain one."""
    out = torch.matmul(*(torch.empty(shape, device="meta") for shape in shapes)).shape
    mixes = [(name,) * 3 for name in LAYOUT_NAMES[:2]]
    mixes += [
        [LAYOUT_NAMES[(i + step * shift) % 7] for shift in range(3)]
        for i, step in zip(range(7), itertools.cycle([1, 2, 3]))
    ]
    with torchops.routes(routes):
        for turn, (mix, dtype) in enumerate(zip(mixes, itertools.cycle(dtypes))):
            x, y, grad = (make(shape, dtype, "cuda", name) for shape, name in zip((*shapes, out), mix, strict=True))
            if turn == 0 and usable_capability() == (9, 0):
                steps = torchops.explain("matmul", x, y, quiet=True).steps
                assert [step.route for step in steps] == [expected] * 3
                assert ("in the same kernel" in steps[-1].detail) == one_pass
            assert_multilinear(torchops.matmul, torch.matmul, [x, y], grad)


@pytest.mark.parametrize("routes", ["kernels", "mma"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((520, 328), (328, 776)),
        ((150, 130, 200), (150, 200, 134)),
        ((2, 5, 197, 131), (2, 5, 131, 259)),
        ((9, 1, 32, 128), (1, 11, 128, 180)),
        ((5, 1, 21, 136), (1, 7, 136, 49)),
        ((30, 2, 64, 192), (2, 192, 256)),
        ((200, 136), (24, 136, 392)),
        ((130, 9000), (9000, 140)),
        ((7, 3, 150, 300), (7, 3, 300, 197)),
    ],
    ids=str,
)
def test_tiles(shapes, routes):
    check(shapes, HALF, routes, "wgmma" if routes == "kernels" else "mma", one_pass=False)


@pytest.mark.parametrize("routes", ["kernels", "mma"])
@pytest.mark.parametrize(
    ("shapes", "small"),
    [
        (((170003, 24), (24, 16)), "y"),
        (((90001, 100), (100, 120)), "y"),
        (((40, 1301, 136), (136, 72)), "y"),
        (((52001, 197), (197, 49)), "y"),
        (((49, 64), (1700, 64, 197)), "x"),
    ],
    ids=str,
)
def test_a_small_operand_that_every_tile_reads(shapes, small, routes):
    with torchops.routes(routes):
        for layout, dtype in zip(LAYOUT_NAMES, itertools.cycle(HALF)):
            x, y = (make(shape, dtype, "cuda", layout) for shape in shapes)
            if (layout, routes, usable_capability()) == ("contiguous", "kernels", (9, 0)):
                assert f"keeps {small}" in torchops.explain("matmul", x, y, quiet=True)["out"].detail
            assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((x @ y).shape, dtype, "cuda"))


@pytest.mark.parametrize("dtype", FLOATING[2:], ids=str)
@pytest.mark.parametrize("shapes", GATHERED_TILES, ids=str)
def test_gathered_tiles(shapes, dtype):
    check(shapes, [dtype], "dmma", "dmma", one_pass=False)
    with torchops.routes("dmma"):
        x, y = make(shapes[0], dtype, "cuda", "adjoint"), make(shapes[1], dtype, "cuda", "conjugate")
        out = (x @ y).shape
        assert_multilinear(torchops.matmul, torch.matmul, [x, y], make(out, dtype, "cuda", "conjugate"))


@pytest.mark.parametrize("dtype", FLOATING[2:], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [((9, 7, 52, 36), (9, 7, 36, 44)), ((9, 7, 52, 36), (1, 7, 36, 44)), ((331, 101, 4, 8), (331, 101, 8, 4))],
    ids=str,
)
def test_an_odd_number_of_pointers(shapes, dtype):
    x, y = make(shapes[0], dtype, "cuda", "heads"), make(shapes[1], dtype, "cuda", "adjoint")
    with torchops.routes("vendor"):
        assert "pointer arrays" in torchops.explain("matmul", x, y, quiet=True)["out"].detail
        assert_multilinear(torchops.matmul, torch.matmul, [x, y], torch.randn_like(x @ y))


@pytest.mark.parametrize("dtype", FLOATING[2:], ids=str)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(2100, 136, 1900), (333, 37, 1001), (150, 5000, 70), (900, 9, 3), (3, 9, 900), (700, 5, 1)]
)
def test_an_addend_in_gathered_tiles(m, k, n, dtype):
    with torchops.routes("dmma"):
        for beta, addend, layout in ((0, (m, n), "contiguous"), (0.5, (m, n), "transposed"), (1, (n,), "contiguous")):
            inputs = [make(shape, dtype, "cuda", layout) for shape in (addend, (m, k), (k, n))]
            ours, stock = (partial(space.addmm, beta=beta, alpha=0.25) for space in (torchops, torch))
            assert_multilinear(ours, stock, inputs, make((m, n), dtype, "cuda"), added=True)


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((30011, 3, 2), (30011, 2, 5)),
        ((4133, 1, 1), (4133, 1, 1)),
        ((4501, 3), (3, 67)),
        ((5, 61, 1), (5, 1, 4203)),
        ((3, 7, 9, 4), (3, 7, 4, 11)),
    ],
    ids=str,
)
def test_runs_of_short_sums(shapes, dtype):
    check(shapes, [dtype], "shallow", "shallow", one_pass=False)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((37, 1, 2049), (37, 2049, 64)),
        ((3001, 13, 72), (3001, 72, 1)),
        ((5, 3, 1, 301), (5, 3, 301, 2056)),
        ((1203, 1, 8), (1203, 8, 1)),
        ((2, 4133, 1), (2, 1, 24)),
        ((7, 1040), (1040, 1)),
        ((901, 8, 16), (901, 16, 8)),
    ],
    ids=str,
)
def test_lines_that_are_moved_in_vectors(shapes, dtype):
    with torchops.routes("gemv"):
        assert torchops.explain("matmul", *(make(s, dtype, "cuda") for s in shapes), quiet=True)["out"].route == "gemv"
        for layout in ("contiguous", "transposed", "heads", "padded", "rotated", "expanded_first"):
            x, y = (make(shape, dtype, "cuda", layout) for shape in shapes)
            assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((x @ y).shape, dtype, "cuda"))


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(7, 4, 8), (1, 301, 16), (13, 24, 1)])
def test_an_addend_beside_lines_that_are_moved_in_vectors(m, k, n, dtype):
    ours, stock = (partial(space.baddbmm, beta=0.5, alpha=0.25) for space in (torchops, torch))
    with torchops.routes("gemv"):
        for addend in ((501, m, n), (n,)):
            inputs = [make(shape, dtype, "cuda") for shape in (addend, (501, m, k), (501, k, n))]
            assert torchops.explain(ours, *inputs, quiet=True)["out"].route == "gemv"
            assert_multilinear(ours, stock, inputs, make((501, m, n), dtype, "cuda"), added=True)


@pytest.mark.parametrize(
    ("items", "m", "k", "n"),
    [(1, 20001, 147, 250), (1, 9000, 500, 331), (1, 30000, 250, 36), (1, 16000, 40, 1003), (150, 197, 64, 509)],
)
def test_the_kernel_of_dy_sums_the_gradient_of_a_bias(items, m, k, n):
    """Small integers keep every sum exact."""
    batch, name = ((items,), "baddbmm") if items > 1 else ((), "addmm")
    ours, stock = (partial(getattr(space, name), alpha=2) for space in (torchops, torch))
    summed = 0
    for dtype, (y_layout, g_layout) in zip(itertools.cycle(HALF), itertools.product(LAYOUT_NAMES[:2], repeat=2)):
        bias, x, y, grad = (
            torch.randint(-1, 2, shape, device="cuda").to(dtype)
            for shape in ((items, 1, n) if batch else (n,), (*batch, m, k), (*batch, k, n), (*batch, m, n))
        )
        inputs = [bias, x, LAYOUTS[y_layout](y)]
        with torchops.routes("matmul.wgmma"):
            summed += torchops.explain(ours, *inputs, quiet=True)["dbias"].route == "wgmma"
            got = with_gradients(ours, inputs, LAYOUTS[g_layout](grad))
        want = with_gradients(stock, [t.double() for t in inputs], grad.double())
        torch.testing.assert_close(got, [t.to(dtype) for t in want], rtol=0, atol=0)
    assert summed or usable_capability() != (9, 0)


@pytest.mark.parametrize("dtype", [*HALF, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((9001, 12, 16), (9001, 16, 12)),
        ((301, 4, 7, 9), (301, 4, 9, 5)),
        ((700, 3, 32, 24), (700, 3, 24, 4)),
        ((1200, 49, 2), (1200, 2, 62)),
        ((1, 3, 36, 20), (801, 3, 20, 52)),
        ((5, 1, 9, 11, 6), (1, 37, 1, 6, 2)),
        ((2, 5, 7001), (2, 7001, 18)),
    ],
    ids=str,
)
def test_a_warp_to_a_tile(shapes, dtype):
    check(shapes, [dtype], "warp", "warp", one_pass=False)


@pytest.mark.parametrize(
    "shapes",
    [
        ((12, 12, 197, 64), (12, 12, 64, 197)),
        ((300, 4, 49, 32), (300, 4, 32, 49)),
        ((450, 100, 60), (450, 60, 70)),
        ((40001, 64), (64, 64)),
        ((5, 333, 49), (5, 49, 35)),
        ((2, 128, 128), (2, 128, 4100)),
        ((37, 3, 45, 250), (3, 250, 30)),
    ],
    ids=str,
)
def test_one_pass_on_the_tensor_cores(shapes):
    check(shapes, HALF, "kernels", "wgmma", one_pass=True)


@pytest.mark.parametrize(
    "shapes",
    [((901, 75, 3), (901, 3, 6)), ((3, 70001, 3), (3, 3, 4)), ((2500, 2, 7, 12), (2, 12, 9)), ((6, 5), (900, 5, 130))],
    ids=str,
)
def test_one_pass_over_small_matrices(shapes):
    check(shapes, [torch.float32, torch.float64], "kernels", "tiny", one_pass=True)


@pytest.mark.parametrize("routes", ["auto", "kernels", "mma", "warp"])
@pytest.mark.parametrize(("m", "k", "n"), [(20001, 64, 64), (3000, 40, 201), (100, 70, 99), (300, 200, 333)])
def test_bias_and_addend(routes, m, k, n):
    layouts = itertools.cycle(LAYOUTS)
    with torchops.routes(routes):
        for dtype, layout in itertools.product(HALF, ["contiguous", "transposed"]):
            inputs = [
                make((n,), dtype, "cuda"),
                make((3, m // 3, k), dtype, "cuda", next(layouts)),
                make((n, k), dtype, "cuda"),
            ]
            grad = make((3, m // 3, n), dtype, "cuda", layout)
            assert_multilinear(
                lambda b, x, w: torchops.linear(x, w, b), lambda b, x, w: F.linear(x, w, b), inputs, grad, added=True
            )
            for shape, beta in (((n,), 1), ((m, n), 0.5)):
                inputs = [make(s, dtype, "cuda", layout) for s in (shape, (m, k), (k, n))]
                ours, stock = (partial(space.addmm, beta=beta, alpha=0.25) for space in (torchops, torch))
                assert_multilinear(ours, stock, inputs, make((m, n), dtype, "cuda", layout), added=True)


@pytest.mark.parametrize(("rows", "k", "n"), [(200000, 64, 64), (4096, 1001, 1001)])
def test_a_compiled_linear_has_eagers_gradients(rows, k, n):
    inputs = [make(shape, torch.bfloat16, "cuda") for shape in ((rows, k), (n, k), (n,))]
    grad = make((rows, n), torch.bfloat16, "cuda")
    torch.compiler.reset()
    compiled = torch.compile(torchops.linear, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, with_gradients(compiled, inputs, grad), with_gradients(torchops.linear, inputs, grad)))


@pytest.mark.parametrize(
    "shapes",
    [
        ((12, 3, 200), (1, 200, 30)),
        ((5, 4, 9, 7), (1, 1, 7, 3)),
        ((3, 1, 5, 17), (1, 4, 17, 6)),
        ((3, 2011), (2011, 2)),
    ],
    ids=str,
)
def test_a_small_backward_is_one_launch(shapes):
    for layout, dtype in zip(LAYOUTS, itertools.cycle(FLOATING)):
        x, y = (make(shape, dtype, "cuda", layout) for shape in shapes)
        if layout == "heads":
            assert "in the same launch" in torchops.explain("matmul", x, y, quiet=True)["dy"].detail
        assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((x @ y).shape, dtype, "cuda", layout))


@pytest.mark.parametrize(
    "shapes",
    [((1, 200, 32), (301, 32, 8)), ((1301, 1, 7, 2), (1, 16, 2, 3)), ((901, 4, 12, 28), (4, 28, 12))],
    ids=str,
)
def test_packing_large_operands_with_short_lines(shapes):
    copied = 0
    with torchops.routes("vendor"):
        for layout, dtype in zip(LAYOUTS, itertools.cycle(FLOATING)):
            x, y = (make(shape, dtype, "cuda", layout) for shape in shapes)
            copied += torchops.explain("matmul", x, y, quiet=True).copied_bytes
            assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((x @ y).shape, dtype, "cuda", layout))
    assert copied > 2**20


@pytest.mark.parametrize("shapes", [((9001, 12, 8), (9001, 8, 11)), ((1, 13, 5), (9001, 5, 8))], ids=str)
def test_small_matrices_enough_for_a_thread_to_take_a_tile(shapes):
    with torchops.routes("kernels"):
        for layout, dtype in zip(LAYOUTS, itertools.cycle([torch.complex128, torch.float32, torch.float64])):
            x, y = (make(shape, dtype, "cuda", layout) for shape in shapes)
            assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((x @ y).shape, dtype, "cuda", layout))


def test_kernels_that_start_early_wait_for_their_inputs():
    """Each step reads the last one's result, and reuses the memory of the one before."""
    start, weight, grad = make((40, 24), device="cuda"), make((24, 24), device="cuda") / 5, make((40,), device="cuda")

    def chain(pause):
        x = start
        for _ in range(50):
            x = pause(torchops.matmul(x, weight))
            top = pause(torchops.amax(x, 1))
            dx = pause(torch.ops.torchops.amax_grad(x, top, grad, [1]))
            shift = pause(torch.ops.torchops.sum_grad(pause(torchops.mean(dx, 0)), x.shape, [0]))
            x = pause(torchops.addmm(shift, x, weight))
        return x

    want = chain(lambda t: (torch.cuda.synchronize(), t)[1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda t: t)
    graph.replay()
    assert want.isfinite().all()
    assert torch.equal(got, want)


@pytest.mark.parametrize("routes", ["auto", "vendor", "kernels", "mma", "warp", "dmma", "matmul.tiny"])
@pytest.mark.parametrize(("items", "m", "k", "n"), [(37, 197, 64, 197), (5, 300, 70, 264), (900, 5, 4, 3)])
def test_each_item_adds_a_row_of_its_own(routes, items, m, k, n):
    for dtype, layout in itertools.product([*HALF, torch.float32], ["contiguous", "padded", "stepped", "misaligned"]):
        inputs = [
            make((items, 1, n), dtype, "cuda", layout),
            *(make((items, *s), dtype, "cuda") for s in ((m, k), (k, n))),
        ]
        with torchops.routes(routes):
            assert_multilinear(torchops.baddbmm, torch.baddbmm, inputs, make((items, m, n), dtype, "cuda"), added=True)


@pytest.mark.parametrize(
    ("rows", "terms", "columns"), [*itertools.product([20001, 20004], [147, 250, 500, 256], [64, 147, 331])]
)
def test_odd_extents_with_several_tiles_to_a_block(rows, terms, columns):
    """Small integers keep every sum exact. The small factor is packed where that pays."""
    for dtype, (x_layout, y_layout) in zip(itertools.cycle(HALF), itertools.product(LAYOUT_NAMES[:2], repeat=2)):
        x, y, grad = (
            torch.randint(-1, 2, shape, device="cuda").to(dtype)
            for shape in ((rows, terms), (terms, columns), (rows, columns))
        )
        operands = [LAYOUTS[x_layout](x), LAYOUTS[y_layout](y)]
        with torchops.routes("matmul.wgmma"):
            got = with_gradients(torchops.matmul, operands, grad)
        want = with_gradients(torch.matmul, [t.double() for t in operands], grad.double())
        torch.testing.assert_close(got, [t.to(dtype) for t in want], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(256, 256, 128), (296, 304, 96), (264, 520, 80), (203, 301, 40)], ids=str)
def test_large_operands_whose_batch_is_innermost_are_packed(shape, dtype):
    m, k, items = shape
    x, y = (torch.randint(-1, 2, (*s, items), device="cuda").to(dtype).permute(2, 0, 1) for s in ((m, k), (k, m)))
    grad = torch.randint(-1, 2, (items, m, m), device="cuda").to(dtype)
    with torchops.routes("vendor"):
        assert torchops.explain("matmul", x, y, quiet=True)["out"].copied_bytes > 0
        got = with_gradients(torchops.matmul, [x, y], grad)
    want = with_gradients(torch.matmul, [x.double(), y.double()], grad.double())
    torch.testing.assert_close(got, [t.to(dtype) for t in want], rtol=0, atol=0)
