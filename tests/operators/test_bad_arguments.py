"""Every registered operator refuses, or computes, whatever it is given. A crash or a hang here fails the run."""

import pytest
import torch
from samples import REGISTERED
from torch import Tensor

from torchops.diagnostics.explain import recording

ops = torch.ops.torchops


def good_calls(device):
    def t(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device).to(dtype)

    x = t(2, 70)
    out, record = ops._reduce_with_record(x, [1], False, 1, [70, 1], 16, None)
    short = ops._reduce_with_record(t(2, 5), [1], False, 3, [5, 1], 2, None)[1]
    bits = ops._reduce_with_record(x, [1], False, 0, [70, 1], 18, None)[1]
    half, pivots = torch.bfloat16, torch.full((2, 3), 3, dtype=torch.int32, device=device)
    # On a GPU, a target out of range ends the CUDA context, as it does in torch.
    tokens = [t(3, 4), t(5, 4), torch.ones(3, device=device).long()]
    token_calls = [
        ("linear_cross_entropy", tokens),
        ("linear_cross_entropy_grad", [*tokens, t()]),
        ("_token_losses", [*tokens, t(5), t(5), t(3), -100, 0.1, [True] * 3, 2.0, 3.0]),
        ("_log_likelihood", [*tokens, t(5), t(3), "sum", -1.0, torch.float32, torch.float32, 2.0, 3.0]),
        ("_flat_cross_entropy", [*tokens, t(5), t(5), "sum", -100, 0.1, torch.float32, torch.float32]),
    ]
    return [
        *((name, [*(t(*shape) for shape in shapes), *rest]) for name, (shapes, rest) in REGISTERED.items()),
        ("_matmul_grad", [t(2, 3, 4), t(4, 5), t(2, 3, 5), [2, 3, 4], [12, 4, 1], [4, 5], [5, 1], False, False, 1]),
        ("_matmul_grad", [None, t(4), t(3), [3, 4], [4, 1], [4], [1], False, False, 1]),
        (
            "_affine_grad",
            [*(t(*shape, dtype=half) for shape in ((3, 4), (4, 5), (3, 5))), [4, 1], [5, 1], False, False, 1],
        ),
        ("_contract_grad", [t(2, 3, 1), t(1, 3, 4), t(2, 1, 4), [3, 1, 1], [12, 4, 1], False]),
        ("_reduce_with_record", [x, [1], False, 1, [70, 1], 16, None]),
        ("_reduce_with_record", [x, [1], False, 0, [70, 1], 18, torch.float32]),
        ("_record", [x, out, [1], False, 1, [70, 1], 16]),
        ("_record", [x, None, [1], False, 0, [70, 1], 18]),
        ("_spread", [t(2), record, x, out, [2, 70], [70, 1], [1], False, 1]),
        ("_spread", [t(2), short, None, None, [2, 5], [5, 1], [1], False, 3]),
        ("_spread", [t(2), bits, None, None, [2, 70], [70, 1], [1], False, 0]),
        (
            "_triangular_solve_grad",
            [t(2, 3, 3), t(2, 3, 4), t(2, 3, 4), [3, 4], [4, 1], True, True, False, False, True],
        ),
        *((name, [torch.eye(3, device=device).repeat(2, 1, 1)]) for name in ("cholesky", "cholesky_ex", "logdet")),
        ("eig", [t(2, 3, 3)]),
        ("_eig", [t(2, 3, 3), True, False]),
        ("eig_grad", [t(*shape, dtype=torch.complex64) for shape in ((2, 3), (2, 3, 3))] + [None, None]),
        ("lstsq", [t(2, 4, 3), t(2, 4, 2)]),
        ("lu_factor_grad", [t(2, 3, 3), pivots, t(2, 3, 3)]),
        ("lu_solve", [t(2, 3, 3), pivots, t(2, 3, 4)]),
        ("lu_solve_grad", [t(2, 3, 3), pivots, t(2, 3, 4), t(2, 3, 4)]),
        ("matmul_max_grad", [t(3, 4), t(2, 4, 5), torch.ones(2, 3, device=device).long(), t(2, 3)]),
        *(token_calls if device == "cpu" else ()),
        ("max_with_indices_grad", [t(2), torch.tensor([69, 3], device=device), [2, 70], 1, False]),
    ]


def spoiled(value):
    if isinstance(value, Tensor):
        value = torch.atleast_1d(value)
        noise = torch.randint(256, value.shape, device=value.device).to(value.dtype)
        odd = value.new_zeros(value.numel() + 1)[1:].view(value.shape)
        shapes = [
            value[:0],
            value[:1],
            value[..., :1],
            value[None],
            value[0],
            value.sum(),
            value.flatten(),
            value.repeat_interleave(3, -1),
        ]
        types = [torch.float16, torch.float64, torch.complex64, torch.int32, torch.int8, torch.bool]
        elsewhere = [value.to("meta"), *([value.cpu()] if value.is_cuda else [])]
        return [None, noise, torch.full_like(value, 255), odd, *shapes, *map(value.to, types), *elsewhere]
    if isinstance(value, list):
        changed = [[*value[:i], n, *value[i + 1 :]] for i in range(len(value)) for n in (-9, -1, 0, 1, 1000, 2**62)]
        return [[], value[1:], value[::-1], [*value, 1], value * 40, *changed]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [-1, 0, 1, 2, 4, 5, 2**62, 1j]
    return [torch.float16, torch.int64, torch.complex64, torch.ones(2)]


def test_every_operator_that_takes_tensors_is_listed():
    names = {name.removeprefix("torchops::") for name in torch._C._dispatch_get_all_op_names() if "torchops::" in name}
    listed = {name for name, _ in good_calls("cpu")}
    # These have tests of their own, or share a kernel with one that is listed.
    elsewhere = {
        "reduce",
        "reduce_grad",
        "amax_grad",
        "amin_grad",
        "_is_foreign",
        "_unwrap",
        "einsum",
        "einsum_grad",
        "_einsum_path",
        "_einsum_max",
        "_einsum_amax",
        "_einsum_argmax",
        "_adjusted_max",
        "_estimates",
        "min_with_indices_grad",
    }
    assert {name for name in names - elsewhere if "Tensor" in str(getattr(ops, name).default._schema)} == listed


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("recorded", [False, True])
def test_each_argument_spoiled_in_turn(device, recorded):
    for name, arguments in good_calls(device):
        op, refusals = getattr(ops, name), 0
        op(*arguments)
        for place, value in enumerate(arguments):
            for bad in spoiled(value):
                call = [*arguments[:place], bad, *arguments[place + 1 :]]
                if recorded:
                    call = [
                        v.detach().requires_grad_(v.is_floating_point()) if isinstance(v, Tensor) else v for v in call
                    ]
                try:
                    op(*call)
                except (RuntimeError, IndexError, TypeError, ValueError) as error:
                    refusals += 1
                    assert "INTERNAL ASSERT" not in str(error), (name, place)  # noqa: PT017
        assert refusals > 0, name
        if device == "cuda":
            torch.cuda.synchronize()


def test_each_argument_of_a_verdict_spoiled_in_turn():
    def on_meta(value):
        return value.to("meta") if isinstance(value, Tensor) else value

    queries = [(getattr(torch.ops.torchops_verdicts, name, None), given) for name, given in good_calls("cpu")]
    for query, arguments in ((query, arguments) for query, arguments in queries if query is not None):
        for place, value in enumerate(arguments):
            for bad in spoiled(value):
                call = map(on_meta, [*arguments[:place], bad, *arguments[place + 1 :]])
                try:
                    with recording("H100"):
                        query(torch.device("meta"), 1, [], *call)
                except (RuntimeError, IndexError, TypeError, ValueError) as error:
                    assert "INTERNAL ASSERT" not in str(error), (query, place)  # noqa: PT017


@pytest.mark.parametrize(
    ("place", "bad", "message"),
    [
        (4, [12, 4, 2], "not the strides of a dense tensor"),
        (3, [2, 3, 5], "dx_strides"),
        (0, torch.ones(2, 2, 4), "x .* must have the shape of the forward's operand"),
        (2, torch.ones(2, 3, 6), "out_grad .* must have the shape of the result"),
        (1, torch.ones(4, 5).double(), "must have the same dtype"),
    ],
)
def test_a_refusal_names_the_argument(place, bad, message):
    arguments = next(arguments for name, arguments in good_calls("cpu") if name == "_matmul_grad")
    with pytest.raises(RuntimeError, match=message):
        ops._matmul_grad(*arguments[:place], bad, *arguments[place + 1 :])
