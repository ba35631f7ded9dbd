"""Aligns point clouds and estimates their normals, with and without the switch, and checks that the two agree."""

from __future__ import annotations

import torch
from torch import Tensor

import torchops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOUDS, POINTS = 16384, 16


def best_rotations(source: Tensor, target: Tensor) -> Tensor:
    """Kabsch's method: the rotations R for which `source @ R` is nearest to `target`. Both are centred."""
    u, _, vh = torch.linalg.svd(source.mT @ target)
    turn = torch.linalg.det(u @ vh)[:, None, None]
    return torch.cat([u[..., :2], u[..., 2:] * turn], -1) @ vh


def normals(clouds: Tensor) -> Tensor:
    """The direction in which each centred cloud is thinnest. It may have either sign, so it is turned upwards."""
    thinnest = torch.linalg.eigh(clouds.mT @ clouds).eigenvectors[..., 0]
    return thinnest * thinnest[:, 2:].sign()


def main() -> None:
    torch.manual_seed(0)
    patches = torch.randn(CLOUDS, POINTS, 3, device=DEVICE) * torch.tensor([2, 1, 0.05], device=DEVICE)
    patches = (patches - patches.mean(1, keepdim=True)).requires_grad_()
    axes = torch.randn(CLOUDS, 3, 3, device=DEVICE)
    rotations = torch.linalg.matrix_exp(axes - axes.mT)
    moved = patches.detach() @ rotations

    def step() -> dict[str, Tensor]:
        found, directions = best_rotations(patches, moved), normals(patches)
        (gradient,) = torch.autograd.grad(found.sum() + directions.sum(), patches)
        return {"rotations": found, "normals": directions, "gradient": gradient}

    report = torchops.compare(step)
    with torchops.override():
        results = step()
    torch.testing.assert_close(results["rotations"], rotations, rtol=0, atol=1e-4)
    if report.difference is None or report.difference > 1e-4:
        raise SystemExit("the two sides differ")
    print(f"the normals are {results['normals'][:, 2].acos().rad2deg().mean():.2f} degrees from upright on average")


if __name__ == "__main__":
    main()
