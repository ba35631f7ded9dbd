"""The routes of plain sums. Small positive integers add exactly, so one element too many or too few shows."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, REAL, layout_names, meta
from oracle import with_gradients

import torchops


def check(x, dim):
    wide = torch.promote_types(x.dtype, torch.float32)
    assert torch.equal(torchops.sum(x, dim, dtype=wide).long(), x.long().sum(dim))


def integers(shape, dtype, device):
    return torch.randint(1, 8, shape, device=device).to(dtype)


def route_of(x, dim):
    return torchops.explain("sum", x, dim, quiet=True)["out"].route


@pytest.fixture(params=["auto", "vendor", "kernels"])
def any_route(request, device):
    with torchops.routes(request.param):
        yield device


@pytest.mark.parametrize("rows", [13, 63, 65, 511, 2048, 2049, 100003])
@pytest.mark.parametrize(("batch", "columns"), [(1, 2), (1, 4), (3, 7), (5, 24)])
def test_each_narrow_row_is_taken_once(any_route, batch, columns, rows):
    for dtype in REAL:
        x = integers((batch, rows, columns), dtype, any_route)
        for layout in ("contiguous", "misaligned", "stepped", "padded"):
            check(LAYOUTS[layout](x), [1])


@given(
    st.integers(1, 3),
    st.integers(1, 300) | st.integers(300, 5000),
    st.integers(1, 20) | st.sampled_from([62, 63, 64, 124, 125, 126, 248, 249, 250, 499, 1001]),
    st.sampled_from(REAL),
    layout_names,
    st.sampled_from([[1], [0, 1], [2], [0, 2], [0, 1, 2]]),
)
def test_random_sums(any_route, batch, rows, columns, dtype, layout, dim):
    rows = min(rows, 300000 // columns)
    check(LAYOUTS[layout](integers((batch, rows, columns), dtype, any_route)), dim)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("columns", [3, 197, 1001])
def test_columns_are_kept_apart_from_their_neighbours(columns, dtype):
    for offset in range(8):
        storage = torch.full((301, columns + 9), math.nan, dtype=dtype, device="cuda")
        x = storage[:, offset : offset + columns].copy_(integers((301, columns), dtype, "cuda"))
        x[(0, 300), (0, columns - 1)] = math.nan
        with torchops.routes("kernels"):
            assert route_of(x, 0) == "columns"
            for op in ("sum", "nansum"):
                got, want = (
                    getattr(ns, op)(x, 0, dtype=torch.promote_types(dtype, torch.float32)) for ns in (torchops, torch)
                )
                torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("shape", [(61, 4, 100, 24), (230, 4, 100, 24), (5, 3, 197, 197), (3, 2, 4099, 13)], ids=str)
def test_short_sums_whose_result_is_transposed(device, shape, dtype):
    check(LAYOUTS["transposed"](integers(shape, dtype, device)), [1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1301, 37, 3), (3, 251, 17, 12), (131, 2, 509, 2)], ids=str)
def test_short_rows_that_lie_across_the_result(device, shape, dtype):
    x = integers(shape, dtype, device).transpose(0, -2).contiguous().transpose(0, -2)
    for view in (x, x.transpose(-3, -2), x[..., 1:]):
        check(view, [-1])


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((800001, 3), 1), ((6001, 7, 51), 1), ((17001, 32, 4), 1)], ids=str)
def test_many_short_sums_with_gaps_or_in_one_bank(device, shape, dim, dtype):
    for layout in ("contiguous", "stepped", "padded"):
        check(LAYOUTS[layout](integers(shape, dtype, device)), [dim])


@pytest.mark.cuda
@pytest.mark.large
def test_columns_past_2_to_the_31_elements():
    x = torch.zeros(2**31 // 3 + 1001, 3, dtype=torch.bfloat16, device="cuda")
    x[-1000:] = integers((1000, 3), x.dtype, "cuda")
    assert route_of(x, 0) == "columns"
    assert torch.equal(torchops.sum(x, 0, dtype=torch.float32), x[-1000:].float().sum(0))


@pytest.mark.parametrize(
    ("x", "dim", "route"),
    [
        (meta(2048), 0, "compact"),
        (meta(100, 49, 64), 1, "compact"),
        (meta(400000, 12, 24)[..., ::2], 2, "compact"),
        (meta(10**7, 11, dtype=torch.float32)[:, :3], 1, "compact"),
        (meta(10**6, 32, 2, dtype=torch.float32), 1, "compact"),
        (meta(64, 10**5, 7, dtype=torch.float64).transpose(0, 1), 2, "compact"),
        (meta(10**5, 64, 7, dtype=torch.float64), 2, "short_rows"),
        (meta(10**6), 0, "rows"),
        (meta(10**7, 3), 0, "columns"),
        (meta(4096, 50257), 0, "columns"),
        (meta(10**6, 256), 0, "columns"),
        (meta(10**7, 1000)[:, :3], 0, "columns"),
        (meta(10**7).unfold(0, 5, 1), 0, "columns"),
        (meta(64, 2**26)[:, :7], 0, "columns"),
    ],
)
def test_choice_of_route(x, dim, route):
    assert route_of(x, dim) == route


@pytest.mark.parametrize(
    ("shape", "dim", "layout", "route"),
    [
        ((1301, 37, 3), 2, "heads", "compact"),
        ((100, 49, 64), 1, "padded", "compact"),
        ((800001, 3), 0, "contiguous", "columns"),
        ((4501, 7), 1, "contiguous", "short_rows"),
    ],
)
def test_a_nansum_keeps_its_record_on_these_routes(device, shape, dim, layout, route):
    x = integers(shape, torch.float32, device)
    x = LAYOUTS[layout](x.masked_fill(x == 3, math.nan))
    assert torchops.explain("nansum", x, dim, device="meta", quiet=True)["out"].route == route
    grad = torch.randn_like(x.sum(dim))
    got, want = (with_gradients(partial(space.nansum, dim=dim), [x], grad) for space in (torchops, torch))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
