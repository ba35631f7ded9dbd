"""Fits a full-covariance Gaussian mixture to handwritten digits by gradient descent.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak). Each component's Cholesky
factor is shared by all 1797 images: stock PyTorch expands it for every one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from side_by_side import CUDA, DEVICE, train_both
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch import Tensor

COMPONENTS, DIMENSIONS = 10, 48 if CUDA else 16
images = torch.tensor(
    PCA(DIMENSIONS, whiten=True, random_state=0).fit_transform(load_digits().data), dtype=torch.float32, device=DEVICE
)


def build(ops: Any) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
    means = images[torch.randperm(len(images))[:COMPONENTS]].clone().requires_grad_()
    below = torch.zeros(COMPONENTS, DIMENSIONS, DIMENSIONS, device=DEVICE, requires_grad=True)
    log_diagonal = torch.zeros(COMPONENTS, DIMENSIONS, device=DEVICE, requires_grad=True)
    logits = torch.zeros(COMPONENTS, device=DEVICE, requires_grad=True)

    def loss() -> Tensor:
        factors = below.tril(-1) + log_diagonal.exp().diag_embed()
        whitened = ops.solve_triangular(factors, (images[:, None] - means)[..., None], upper=False)
        log_density = (
            -0.5 * whitened.square().sum((-2, -1)) - log_diagonal.sum(-1) - DIMENSIONS * math.log(math.tau) / 2
        )
        return -(log_density + logits.log_softmax(0)).logsumexp(-1).mean()

    return [means, below, log_diagonal, logits], loss


train_both(build, torch.linalg, steps=60, rate=3e-2, label="negative log-likelihood")
