"""Programs that an earlier release exported still load and run. stored/ holds what 236efdd registered and saved.

The schemas of d401c27 are among those, unchanged.
"""

from pathlib import Path

import pytest
import torch

import torchops  # noqa: F401

STORED = Path(__file__).with_name("stored")


class Exported(torch.nn.Module):
    """The stored program is this one, with torchops' functions."""

    def forward(self, a, b):
        solutions = torch.linalg.solve(a, b), torch.linalg.solve(a, b[..., 0]), torch.linalg.solve(a, b.mT, left=False)
        loss = torch.nn.functional.cross_entropy(b[0] @ b[1].T, torch.arange(3))
        return *solutions, torch.einsum("bij,bjk->ik", a, b), torch.linalg.cholesky(a @ a.mT), loss


@pytest.mark.parametrize(
    "line", (STORED / "schemas_236efdd.txt").read_text().splitlines(), ids=lambda s: s.split("(")[0]
)
def test_a_schema_still_takes_its_old_calls(line):
    old = torch._C.parse_schema(line)
    assert getattr(torch.ops.torchops, old.name.removeprefix("torchops::")).default._schema.is_backward_compatible_with(
        old
    )


def test_a_decomposed_export_runs_and_is_differentiable():
    program = torch.export.load(STORED / "decomposed_236efdd.pt2")
    assert all(
        f"torchops.{name}." in str(program.graph) for name in ("_contract", "_solve", "_token_losses", "cholesky_ex")
    )
    a, b = (t.double().requires_grad_() for t in (torch.randn(4, 3, 3) + 5 * torch.eye(3), torch.randn(4, 3, 2)))
    got, want = program.module()(a, b), Exported()(a, b)
    torch.testing.assert_close(got, want)
    # An exported loss has no gradient.
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(t.sin().sum() for t in side[:-1]), (a, b)) for side in (got, want))
    )
