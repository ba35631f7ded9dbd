"""PyTorch's own samples and error inputs, for each operator: directly, and under the override."""

import warnings
from contextlib import nullcontext
from operator import itemgetter

import pytest
import torch
from hypothesis import settings
from layouts import FLOATING
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import torchops
from torchops.ops.declaration import OPERATORS

# Importing torch's test internals replaces the profile that conftest.py loaded.
settings.load_profile("seeded")


def legacy_solve(b, a, upper=True, transpose=False, unitriangular=False):
    return torch.ops.torchops.triangular_solve(a, b, upper, transpose, unitriangular)


# By the names that torch gives its tests.
DIRECT = {
    **{f"{space}{name}": op.function for name, op in OPERATORS.items() for space in ("", "linalg.", "nn.functional.")},
    "einsum": lambda operands, equation: torchops.einsum(equation, operands),
    "triangular_solve": legacy_solve,
    "lu_solve": lambda b, lu, pivots: torchops.lu_solve(lu, pivots, b),
    "qr": lambda a, some=True: torchops.qr(a, "reduced" if some else "complete"),
    "cholesky": lambda a, upper=False: torchops.cholesky(a, upper=upper),
    "svd": lambda a, some=True, compute_uv=True: torchops.svd(a, not some),
}
# Torch 2.16 has a function of this name, with other options and result types.
del DIRECT["nn.functional.linear_cross_entropy"]
# These variants are other functions than their names say.
INFOS = [info for info in op_db if info.name in DIRECT and info.variant_test_name not in ("binary", "singular")]
# What is compared in the place of a first result that has several right values.
UNIQUE = {
    **dict.fromkeys(["svd", "linalg.svd"], lambda results: results[1]),
    **dict.fromkeys(["linalg.eig", "linalg.eigvals"], lambda results: results[0].abs().sort().values),
}


def results(name, function, sample, wide=False):
    """The first result and those of its gradients that are not None. With `wide`, half types are computed in fp32."""

    def leaf(t):
        return (t.float() if wide and t.itemsize == 2 else t).detach().requires_grad_(t.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        out = UNIQUE.get(name, itemgetter(0))(tree_leaves(function(*args, **kwargs)))
        leaves = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.requires_grad]
        grad = torch.arange(out.numel(), device=out.device).view(out.shape) % 5 - 2
        grads = torch.autograd.grad(out, leaves, grad.to(out.dtype), allow_unused=True) if out.requires_grad else ()
        return out, *(g for g in grads if g is not None)


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_samples(device, info, dtype):
    if dtype not in info.supported_dtypes(device):
        pytest.skip("torch does not support this dtype")
    if info.name.startswith("linalg.lu_factor") and dtype.is_complex and device == "cuda":
        pytest.skip("torch chooses other complex pivots than LAPACK does")
    differentiable = dtype in info.supported_backward_dtypes(device)
    samples = list(info.sample_inputs(device, dtype, requires_grad=differentiable))
    for sample in samples + [s.noncontiguous() for s in samples]:
        stock, want = results(info.name, info.op, sample), results(info.name, info.op, sample, wide=True)
        with torchops.override():
            switched = results(info.name, info.op, sample)
        for got in (switched, results(info.name, DIRECT[info.name], sample)):
            assert stock[0]._is_view() or not got[0]._is_view()
            assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in stock]
            for ours, theirs, truth in zip(got, stock, want, strict=True):
                # Within a few roundings of the largest element, or no further from the truth than torch is.
                ulps = (2 if dtype.itemsize == 2 else 64) * max(torch.finfo(t).eps for t in (dtype, ours.dtype))
                # In single precision the truth is torch's own, and this gradient cubes the result's condition.
                ulps *= 4 if info.name == "linalg.pinv" else 1
                spans = [t.abs().nan_to_num(0, 0).max().item() if t.numel() else 0 for t in (truth, theirs - truth)]
                # An exponential can be too large for fp16.
                rounded = truth.to(ours.dtype).to(truth.dtype)
                torch.testing.assert_close(
                    ours.to(truth.dtype),
                    rounded.where(rounded.isinf(), truth),
                    rtol=0,
                    atol=ulps * max(spans[0], 1) + spans[1],
                    equal_nan=True,
                )


@pytest.mark.parametrize("info", [info for info in INFOS if info.error_inputs_func], ids=lambda info: info.full_name)
def test_error_inputs(device, info):
    for case in info.error_inputs(device):
        sample = case.sample_input
        for function, switch, message in (
            (info.op, torchops.override(), case.error_regex),
            (DIRECT[info.name], nullcontext(), None),
        ):
            with switch, pytest.raises(case.error_type, match=message or None):
                function(sample.input, *sample.args, **sample.kwargs)
