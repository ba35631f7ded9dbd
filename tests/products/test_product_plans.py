"""The routes that the product planner picks for a GPU, read through explain."""

import itertools
import re

import calibrate
import pytest
import torch
from layouts import FLOATING, make, meta
from oracle import assert_multilinear

import torchops

F32 = torch.float32


def plan(*args, op="matmul"):
    return torchops.explain(op, *args, quiet=True)


def avoids(route, *steps):
    """Whether a fast route other than that one takes every step. Which one is up to the estimates."""
    return all(step.route not in (route, "reference") for step in steps)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (meta(2048, 1024), meta(1024, 512)),
        (meta(1024, 2048).T, meta(512, 1024).T),
        (meta(2048, 1088)[:, 64:], meta(1024, 640)[:, :512]),
        (meta(6, 5, 256, 256).transpose(0, 1), meta(5, 6, 256, 256)),
        (meta(16, 8, 8, 32, 256), meta(16, 8, 1, 4096, 256).mT),
    ],
)
def test_matrices_go_to_blas_as_they_lie(x, y):
    explanation = plan(x, y)
    assert [(step.result, step.route) for step in explanation.steps] == [
        ("out", "blas"),
        ("dx", "blas"),
        ("dy", "blas"),
    ]
    assert explanation.copied_bytes == 0


def test_a_size_one_axis_has_no_stride():
    x = meta(384 * 4096).as_strided((384, 1, 4096), (4096, 1572864, 1))
    assert plan(x, meta(4096, 4096))["out"].detail == "batch=1 m=384 n=4096 k=4096"


def test_a_broadcast_axis_folds_into_m_and_into_its_gradients_k():
    explanation = plan(meta(4096, 256, 1, 100, dtype=F32), meta(256, 100, 100, dtype=F32))
    assert explanation["out"].detail == "batch=256 m=4096 n=100 k=100"
    assert explanation["dy"].detail == "batch=256 m=100 n=100 k=4096"
    assert sum(step.scratch_bytes for step in explanation.steps) == 0


@pytest.mark.parametrize("rows", [3996, 9000])
def test_a_narrow_result_does_not_leave_its_long_sum_to_one_block(rows):
    step = plan(meta(rows, 12, dtype=torch.complex128), meta(12, 12, dtype=torch.complex128))["dy"]
    assert avoids("blas", step) or "partial sums" in step.detail


@pytest.mark.parametrize("routes", ["auto", "vendor", "kernels", "mma", "warp", "dmma"])
def test_the_parts_of_a_split_sum_do_not_grow_with_its_length(routes):
    shapes = [(1, 8, 8), (63, 8, 4), (100, 16, 8), (3, 96, 200)]
    split = 0
    for (items, m, n), k, dtype in itertools.product(shapes, (2**12, 2**18, 2**24), FLOATING):
        for x in (meta(items, m, k, dtype=dtype), meta(m, k, items, dtype=dtype).permute(2, 0, 1)):
            with torchops.routes(routes):
                step = plan(x, meta(items, k, n, dtype=dtype))["out"]
            # A product that goes in chunks has only a part of the results in each.
            if (parts := re.search(r"(\d+) partial sums", step.detail)) and "times" not in step.detail:
                split += 1
                stored = int(parts[1]) * items * m * n * max(dtype.itemsize, 4)
                assert stored <= 16 * 2**20, step
    assert split > 0


def test_an_expanded_operand_folds_too():
    x, y = meta(64, 128, 256).requires_grad_(), meta(256, 256).expand(64, 256, 256)
    assert plan(x, y)["out"].detail == "batch=1 m=8192 n=256 k=256"


def test_a_batch_that_does_not_collapse_uses_pointer_arrays():
    q = meta(32, 128, 24, 64, dtype=F32).transpose(1, 2)
    step = plan(q, q.mT)["out"]
    assert step.detail == "batch=32x24 m=128 n=128 k=64, pointer arrays"
    assert (step.copied_bytes, step.scratch_bytes) == (0, 32 * 24 * 3 * 8)


@pytest.mark.parametrize(("x", "y"), [((10**6, 3, 3), (10**6, 3, 3)), ((8, 3, 10**5), (8, 10**5, 3))])
def test_small_matrices_get_our_kernels(x, y):
    assert avoids("blas", *plan(meta(*x, dtype=F32), meta(*y, dtype=F32)).steps)


def test_the_gradients_of_many_dot_products_get_our_kernels():
    explanation = plan(meta(10**5, 1, 512, dtype=F32), meta(10**5, 512, 1, dtype=F32))
    assert avoids("blas", explanation["dx"], explanation["dy"])
    assert avoids("reference", explanation["out"])
    assert explanation.copied_bytes == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, F32], ids=str)
def test_a_sum_of_a_few_terms_is_not_staged(dtype):
    explanation = plan(meta(10**5, 40, 2, dtype=dtype), meta(10**5, 2, 5, dtype=dtype))
    assert (explanation["out"].route, explanation["out"].scratch_bytes) == ("shallow", 0)


def test_a_single_term_is_not_staged_even_to_transpose_it():
    x = meta(10, 4099, 64, 1).transpose(1, 2)
    assert plan(x, meta(10, 64, 1, 1))["out"].route == "shallow"
    x = meta(2000, 200, 64, 1, dtype=F32).transpose(1, 2)
    assert plan(x, meta(64, 1, 1, dtype=F32))["out"].route == "shallow"


@pytest.mark.parametrize("terms", [3, 7, 8])
def test_a_short_half_sum_into_odd_rows_is_not_left_to_blas(terms):
    assert avoids("blas", plan(meta(250000, terms), meta(terms, 197))["out"])


def test_aligned_matrices_times_vectors_are_read_in_vectors():
    explanation = plan(meta(700, 1, 3001), meta(700, 3001, 128))
    assert ([step.route for step in explanation.steps], explanation.copied_bytes) == (["gemv"] * 3, 0)
    with torchops.routes("gemv"):
        assert plan(meta(700, 1, 3001), meta(700, 3001, 127))["out"].route == "blas"


def test_addends_are_not_left_to_threads_that_would_wait_for_each():
    shapes = (10**6, 8, 8), (10**6, 8, 4), (10**6, 8, 4)
    c, x, y = (meta(*shape, dtype=F32) for shape in shapes)
    assert torchops.explain(torchops.baddbmm, c, x, y.mT, quiet=True)["out"].route == "tiny"


def test_the_kernel_of_dy_sums_the_gradient_of_a_bias():
    for op, shapes in (
        ("addmm", [(333,), (10**5, 201), (201, 333)]),
        ("baddbmm", [(200, 1, 1001), (200, 1001, 128), (200, 128, 1001)]),
    ):
        explanation = plan(*(meta(*shape) for shape in shapes), op=op)
        assert (explanation["dy"].route, explanation["dbias"].detail) == ("wgmma", "in the same kernel")


def test_a_dozen_terms_are_shallow():
    assert plan(meta(10**6, 3, 12), meta(10**6, 12, 1))["out"].route == "shallow"


def test_loads_that_meet_in_a_bank_count_against_the_shallow_route():
    constants = calibrate.constants_of(calibrate.read_profile("hopper"))[None]

    def estimate(matrix_stride):
        x = meta(350000 * matrix_stride).as_strided((350000, 8, 16), (matrix_stride, 1, 8))
        return calibrate.estimates("matmul.shallow", [x, meta(350000, 16, 7)], constants, "H100").item()

    # Matrices that are whole cache lines apart start in one bank. Padding them adds bytes, yet lowers the estimate.
    assert estimate(128) > estimate(136)


def test_a_sum_over_two_axes_does_not_lead_with_a_long_one_that_scatters_its_reads():
    step = plan(meta(10000, 64, 12, 12)[..., :4], meta(1, 64, 4, 7))["dy"]
    assert "k=10000x12" in step.detail


def test_the_shallow_route_leaves_what_it_cannot_do_to_others():
    with torchops.routes("shallow"):
        assert plan(meta(2**15, 2), meta(2, 2**16 - 1))["out"].route == "shallow"
        assert plan(meta(2**15, 2), meta(2, 2**16 + 8))["out"].route == "blas"
        assert plan(meta(500), meta(900, 2), meta(2, 500), op="addmm")["out"].route == "blas"


def test_a_misaligned_half_gradient_is_packed_once_and_only_when_it_pays():
    explanation = plan(meta(8192, 768), meta(50257, 768).T)
    assert (explanation["out"].route, explanation["out"].copied_bytes) == ("wgmma", 0)
    assert "into a sum in fp32, packs out_grad" in explanation["dx"].detail
    assert 1 <= explanation.copied_bytes / (8192 * 50257 * 2) < 1.05
    assert "reuses packed out_grad" in explanation["dy"].detail
    assert plan(meta(8192, 768, dtype=F32), meta(50257, 768, dtype=F32).T).copied_bytes == 0


def test_small_odd_heads_are_not_copied():
    q = meta(2000, 37, 6, 32).transpose(1, 2)
    heads = plan(q, q.mT)
    assert avoids("blas", *heads.steps)
    assert heads.copied_bytes == 0


def test_tiles_run_over_several_axes_of_m_n_and_k():
    explanation = plan(meta(50, 1, 32, 128), meta(1, 200, 180, 128).mT)
    assert ([step.route for step in explanation.steps], explanation.copied_bytes) == (["wgmma"] * 3, 0)
    assert explanation["out"].detail == "batch=1 m=50x32 n=200x180 k=128"
    assert "k=200x180" in explanation["dx"].detail


@pytest.mark.parametrize("columns", [5, 7])
def test_wide_tiles_do_not_run_across_short_lines_of_the_result(columns):
    step = plan(meta(3000, 12), meta(400, columns, 12).mT)["out"]
    assert avoids("wgmma", step) or f"n=400x{columns}" in step.detail


@pytest.mark.parametrize("dtype", [F32, torch.float64, torch.complex64], ids=str)
def test_short_axes_that_blas_cannot_address_are_gathered_where_they_lie(dtype):
    explanation = plan(meta(9000, 1, 10, 10, dtype=dtype), meta(1, 80, 10, 3, dtype=dtype))
    assert avoids("blas", *explanation.steps)
    assert explanation.copied_bytes == 0
    assert "k=9000x10" in explanation["dy"].detail


@pytest.mark.parametrize("dtype", [F32, torch.float64], ids=str)
def test_large_matrices_with_two_batch_axes_are_not_copied(dtype):
    x = meta(25 * 12 * 197 * 512 + 1, dtype=dtype)[1:].view(25, 12, 197, 512)
    explanation = plan(x, meta(1, 512, 12, 256, dtype=dtype).transpose(1, 2))
    # BLAS can take both batch axes in one call only through pointer arrays.
    assert all(avoids("blas", step) or step.detail.endswith("pointer arrays") for step in explanation.steps)
    assert avoids("blas", explanation["dy"])  # its sum spans two axes, so BLAS would need a call for each item
    assert explanation.copied_bytes == 0


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_large_dense_matrices_are_left_to_blas(dtype):
    for side in (2048, 4096, 8192):
        assert {step.route for step in plan(*[meta(side, side, dtype=dtype)] * 2).steps} == {"blas"}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_blas_gets_no_conjugate_that_its_matrix_vector_kernels_refuse(dtype):
    assert avoids("blas", plan(meta(5000, 2500, dtype=dtype), meta(2500, 1, dtype=dtype))["dy"])


def test_gathered_tiles_add_a_bias_unless_their_sum_is_split():
    with torchops.routes("dmma"):
        for (m, k, n), fused in (((900, 37, 70), True), ((70, 37, 900), True), ((70, 9000, 70), False)):
            step = plan(meta(n, dtype=F32), meta(m, k, dtype=F32), meta(k, n, dtype=F32), op="addmm")["out"]
            assert ("bias in the epilogue" in step.detail, "partial sums" in step.detail) == (fused, not fused)


def test_gathered_tiles_leave_a_matrix_of_2_to_the_31_elements_to_others():
    with torchops.routes("dmma"):
        assert plan(meta(2**25 - 1, 1, dtype=F32), meta(1, 64, dtype=F32))["out"].route == "dmma"
        assert plan(meta(2**25, 1, dtype=F32), meta(1, 64, dtype=F32))["out"].route == "blas"


@pytest.mark.parametrize(
    ("op", "operands", "route"),
    [
        ("matmul", [meta(100, 8, 250, 64), meta(100, 8, 64, 201)], "wgmma"),
        ("linear", [meta(64, 9000, 48), meta(128, 48), meta(128)], "wgmma"),
        ("matmul", [meta(64, 10**5, 3, dtype=F32), meta(64, 3, 4, dtype=F32)], "tiny"),
    ],
)
def test_a_memory_bound_backward_takes_one_pass(op, operands, route):
    first, *others = plan(*operands, op=op).backward
    assert first.route == route
    assert [step.detail for step in others] == ["in the same kernel"] * (len(operands) - 1)


def test_a_conjugate_times_a_vector_is_spread_over_the_gpu():
    dy = plan(meta(60000, 200, dtype=torch.complex128), meta(200, dtype=torch.complex128))["dy"]
    assert avoids("blas", dy) or "partial sums" in dy.detail


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_a_batch_of_small_conjugates_times_vectors_avoids_blas(dtype):
    assert avoids("blas", plan(meta(90000, 14, 1, dtype=dtype), meta(90000, 1, 18, dtype=dtype))["dy"])


def test_odd_lines_of_a_large_fp64_product_are_lengthened_where_they_are_packed(device):
    x, y = make((1000, 201), torch.float64, device, "transposed"), make((451, 201, 7), torch.float64, device)
    with torchops.routes("cuda_plans" if device == "cpu" else "vendor"):
        assert any("=202" in step.detail for step in plan(x, y).steps)
        assert not any("=202" in step.detail for step in plan(x, y[:40]).steps)
        assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((451, 1000, 7), torch.float64, device))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_a_small_gradient_is_turned_in_place_of_conjugating_a_large_operand(device, dtype):
    x, y = make((24, 300, 200), dtype, device), make((24, 200, 20), dtype, device, "transposed")
    with torchops.routes("cuda_plans" if device == "cpu" else "vendor"):
        dy = plan(x, y)["dy"]
        assert (dy.route, dy.copied_bytes) == ("blas", y.nbytes)
        assert_multilinear(torchops.matmul, torch.matmul, [x, y], make((24, 300, 20), dtype, device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_small_half_matrices_get_our_kernels(dtype):
    explanation = plan(meta(3000, 12, 4, 12, dtype=dtype).transpose(1, 2), meta(3000, 4, 12, 16, dtype=dtype))
    assert avoids("blas", *explanation.steps)
    assert explanation.copied_bytes == 0


def test_the_warp_route_leaves_offsets_past_2_to_the_31_to_others():
    with torchops.routes("warp"):
        routes = [plan(meta(items, 16, 16), meta(items, 16, 16))["out"].route for items in (2**23 - 8, 2**23 + 8)]
    assert routes == ["warp", "blas"]


def test_interleaved_matrices_are_not_taken_for_one_span():
    x, y = meta(2000, 16, 60, 27, dtype=F32), meta(2000, 1, 27, 4, dtype=F32)
    assert plan(x, y)["dy"].detail == "in the same kernel"
    apart = plan(x.transpose(1, 2), y)["dy"]
    assert (apart.detail[:6], apart.route != "reference") == ("batch=", True)


def test_bias_goes_into_the_epilogue():
    assert "bias in the epilogue" in plan(meta(8, 512, 1024), meta(2048, 1024), meta(2048), op="linear")["out"].detail


def test_a_bias_that_the_epilogue_cannot_take_is_copied_and_priced():
    bias, x, y = meta(16, dtype=F32), meta(10**6, 4, dtype=F32), meta(4, 16, dtype=F32)
    with torchops.routes("tiny"):
        forced = plan(bias, x, y, op="addmm")["out"]
    assert (forced.route, "copies the addend" in forced.detail, forced.copied_bytes) == ("tiny", True, 64 * 10**6)
    assert plan(x, y)["out"].route in ("tiny", "shallow", "gemv")
    assert "bias in the epilogue" in plan(bias, x, y, op="addmm")["out"].detail


def test_only_wanted_gradients_are_planned():
    assert [step.result for step in plan(meta(64, 64), meta(64, 64).requires_grad_()).backward] == ["dy"]


def test_the_switch_forces_the_reference_route_and_is_undone():
    with torchops.routes("reference"):
        assert {step.route for step in plan(meta(512, 512), meta(512, 512)).steps} == {"reference"}
    assert plan(meta(512, 512), meta(512, 512))["out"].route == "blas"
    with pytest.raises(ValueError, match="routes must be"), torchops.routes("fastest"):
        pass


def test_explain_prints_and_takes_real_tensors(capsys):
    explanation = torchops.explain(torchops.matmul, torch.ones(8, 64, 32), torch.ones(32, 48))
    assert capsys.readouterr().out == f"{explanation}\n"
    assert str(explanation).splitlines()[:2] == ["plan for cpu", "forward   out: blas (batch=1 m=512 n=48 k=32)"]
    with pytest.raises(ValueError, match="no operator named"):
        torchops.explain("conv", torch.ones(1))


@pytest.mark.parametrize(
    ("x", "y", "kept"),
    [
        (meta(170003, 24), meta(24, 16), ["y"]),
        (meta(52001, 197), meta(197, 49), ["y"]),
        (meta(49, 64), meta(1700, 64, 197), ["x"]),
        (meta(900, 49, 64), meta(900, 64, 40), []),  # each matrix has its own operands
        (meta(52001, 1001), meta(1001, 49), []),  # more slices than stages
        (meta(52001, 49), meta(49, 1001), []),  # tiles in a row read different columns
    ],
)
def test_an_operand_stays_in_shared_memory_only_if_every_tile_reads_it_whole(x, y, kept):
    with torchops.routes("kernels"):
        step = plan(x, y)["out"]
    assert step.route == "wgmma"
    assert re.findall(r"keeps (\w+)", step.detail) == kept


def test_wgmma_does_not_write_a_large_result_across_its_lines():
    step = plan(meta(19830, 197, 7).mT, meta(197, 12))["dx"]
    assert avoids("wgmma", step)


def test_an_addend_that_lies_as_the_result_does_is_read_in_place():
    x, y = meta(500000, 8, 4, dtype=F32), meta(500000, 4, 8, dtype=F32)
    addend = meta(500000, 8, 8, dtype=F32)
    assert plan(addend, x, y, op="baddbmm")["out"].copied_bytes == 0
    assert plan(addend.mT, x, y, op="baddbmm")["out"].copied_bytes == addend.nbytes
