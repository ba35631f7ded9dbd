"""Whatever is declared is complete: it has a function, samples, a name in the switch, and a line in the docs."""

import pytest
import torch
from processes import ROOT
from samples import CASES

import torchops
from torchops.ops.declaration import OPERATORS

ops = torch.ops.torchops
REGISTERED = {name[10:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchops::")}
PUBLIC = sorted(name for name in REGISTERED if not name.startswith("_") and not name.startswith("reduce"))
MANUAL = (ROOT / "docs/operators.md").read_text()
# The registered operators whose functions have other names.
FUNCTIONS = {"triangular_solve": "solve_triangular", "max_with_indices": "max", "min_with_indices": "min"}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_function_is_exported_sampled_and_documented(name):
    assert getattr(torchops, name) is OPERATORS[name].function
    assert name in torchops.__all__
    assert OPERATORS[name].function.__doc__
    # The form that raises waits for the host, so its samples are those of the form that does not.
    assert {name, f"{name}_ex"} & {case.operator for case in CASES.values()}
    assert f"`{name}`" in MANUAL


@pytest.mark.parametrize("name", PUBLIC)
def test_a_registered_operator_has_a_function_and_is_documented(name):
    forward = name.removesuffix("_grad")
    assert FUNCTIONS.get(forward, forward) in OPERATORS
    assert f"`{name}(" in MANUAL or f"`{name}`" in MANUAL


def test_the_switch_knows_every_rule_by_a_declared_name():
    declared = {name for operator in OPERATORS.values() if operator.family != "fused" for name in operator.only}
    assert set(ops._rules()[0]) == declared


def test_every_function_that_is_swapped_has_a_verdict():
    swapped = {
        "triangular_solve" if name == "solve_triangular" else name for name, op in OPERATORS.items() if op.spellings
    }
    assert all(hasattr(torch.ops.torchops_verdicts, name) for name in swapped - {"mm"})


@pytest.mark.parametrize("name", ["matmul", "linear", "sum", "inv", "inv_ex"])
def test_out_of_another_size_is_resized_with_torchs_warning(name):
    x = torch.eye(3)
    arguments = (x, x) if name in ("matmul", "linear") else (x, 0) if name == "sum" else (x,)
    want = OPERATORS[name].stock(*arguments)
    out = (torch.empty(7), torch.empty(0, dtype=torch.int32)) if name == "inv_ex" else torch.empty(7)
    with pytest.warns(UserWarning, match="An output with one or more elements was resized") as warned:
        getattr(torchops, name)(*arguments, out=out)
    assert len(warned) == 1
    torch.testing.assert_close(out, tuple(want) if name == "inv_ex" else want)
