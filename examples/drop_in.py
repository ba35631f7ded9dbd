"""Unmodified third-party code under `torchops.compare`. The models are built from their configs, with no download.

python examples/drop_in.py mixture late_interaction      # need only torch
python examples/drop_in.py gpt2 vit gaussian_processes   # need transformers, timm and gpytorch
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, distributions

import torchops

CUDA = torch.cuda.is_available()
Model = tuple[Iterable[Tensor], Callable[[], Tensor]]


def gpt2() -> Model:
    """The head is 50257 wide, which misaligns every row of its result."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    tokens = torch.randint(50257, (16, 1024) if CUDA else (1, 64))
    return model.parameters(), torch.autocast(tokens.device.type, torch.bfloat16)(
        lambda: model(tokens, labels=tokens).loss
    )


def mixture() -> Model:
    batch = (65536 if CUDA else 2048, 8)
    logits, means = torch.randn(batch, requires_grad=True), torch.randn(*batch, 6, requires_grad=True)
    factors = (0.1 * torch.randn(*batch, 6, 6).tril() + torch.eye(6)).requires_grad_()
    points = torch.randn(batch[0], 1, 6)

    def loss() -> Tensor:
        components = distributions.MultivariateNormal(means, scale_tril=factors, validate_args=False)
        return -(components.log_prob(points) + logits.log_softmax(-1)).logsumexp(-1).mean()

    return [logits, means, factors], loss


def late_interaction() -> Model:
    queries, documents, dtype = (64, 256, torch.bfloat16) if CUDA else (8, 32, torch.float32)
    q = torch.randn(queries, 1, 32, 128, dtype=dtype, requires_grad=True)
    d = torch.randn(1, documents, 180, 128, dtype=dtype, requires_grad=True)
    return [q, d], lambda: (q @ d.mT).amax(-1).sum(-1).mean()


def vit() -> Model:
    import timm

    model = timm.create_model("vit_base_patch16_224")
    images = torch.randn(128 if CUDA else 1, 3, 224, 224)
    return model.parameters(), torch.autocast(images.device.type, torch.bfloat16)(
        lambda: model(images).logsumexp(-1).mean()
    )


def gaussian_processes() -> Model:
    import gpytorch

    batch = torch.Size([256 if CUDA else 8])
    x = torch.randn(*batch, 256, 4)
    y = x.sum(-1).sin()

    class Regression(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
            self.mean = gpytorch.means.ConstantMean(batch_shape=batch)
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(batch_shape=batch), batch_shape=batch)

        def forward(self, inputs: Tensor) -> distributions.Distribution:
            return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))

    model = Regression()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return model.parameters(), lambda: -likelihood(model(x), y).mean()


def report(build: Callable[[], Model]) -> None:
    print(f"\n== {build.__name__}")
    torch.manual_seed(0)
    with torch.device("cuda" if CUDA else "cpu"):
        parameters, loss = build()
    leaves = list(parameters)

    def step() -> tuple[Tensor, ...]:
        value = loss()
        return value, *torch.autograd.grad(value, leaves)

    torchops.compare(step, repeats=15 if CUDA else 3)


MODELS = {build.__name__: build for build in (gpt2, mixture, late_interaction, vit, gaussian_processes)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("models", nargs="+", choices=list(MODELS))
for name in parser.parse_args().models:
    report(MODELS[name])
