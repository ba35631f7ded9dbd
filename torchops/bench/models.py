"""Models as their users write them, with random weights. Each builder returns a loss and what to differentiate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import Tensor, nn

Model = tuple[Callable[[], Tensor], list[Tensor]]
BF16 = torch.bfloat16
autocast = partial(torch.autocast, "cuda", BF16)


def language_model(model: Any, batch: int, length: int) -> Model:
    ids = torch.randint(model.config.vocab_size, (batch, length))

    def loss() -> Tensor:
        with autocast():
            return model(ids, labels=ids).loss

    return loss, list(model.eval().parameters())


def gpt2() -> Model:
    from transformers import GPT2Config, GPT2LMHeadModel

    return language_model(GPT2LMHeadModel(GPT2Config(n_layer=4, use_cache=False)), 8, 1024)


def bert() -> Model:
    from transformers import BertConfig, BertForMaskedLM

    return language_model(BertForMaskedLM(BertConfig(num_hidden_layers=4)), 32, 509)


def small_llama(layers: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)).to(BF16)


def llama() -> Model:
    """A control: dense and aligned throughout."""
    return language_model(small_llama(2), 4, 1024)


def llama_decode() -> Model:
    """A control: one token a step, bound by the host."""
    from transformers import DynamicCache

    model = small_llama(8).eval()
    cache, ids = DynamicCache(config=model.config), torch.randint(1000, (8, 1))
    for layer in range(8):
        cache.update(*torch.randn(2, 8, 8, 512, 64, dtype=BF16), layer)

    @torch.no_grad()
    def logits() -> Tensor:
        out = model(ids, past_key_values=cache, use_cache=True).logits
        cache.crop(-1)
        return out

    return logits, []


def window_attention() -> Model:
    """Many small, unaligned products, whose copies the compiler fuses."""
    x, qkv, bias = torch.randn(4096, 49, 128), nn.Linear(128, 384), torch.randn(4, 49, 49, requires_grad=True)

    def loss() -> Tensor:
        with autocast():
            q, k, v = qkv(x).reshape(-1, 49, 3, 4, 32).permute(2, 0, 3, 1, 4).unbind(0)
            mixed = ((q * 0.2) @ k.mT + bias).softmax(-1) @ v
            return mixed.transpose(1, 2).flatten(2).float().square().mean()

    return loss, [*qkv.parameters(), bias]


def late_interaction() -> Model:
    queries, documents = (
        F.normalize(torch.randn(s), dim=-1).to(BF16).requires_grad_() for s in ((128, 32, 128), (512, 180, 128))
    )
    padding, target = torch.arange(180) >= torch.randint(60, 181, (512, 1)), torch.arange(128)

    def loss() -> Tensor:
        scores = torch.einsum("ash,bth->abst", queries, documents).masked_fill(padding[None, :, None], -torch.inf)
        return F.cross_entropy(scores.max(-1).values.float().sum(-1), target)

    return loss, [queries, documents]


def protein_block() -> Model:
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    block = EsmFoldTriangularSelfAttentionBlock(TrunkConfig())
    for weight in block.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.02)
    sequence, pairs, mask = torch.randn(1, 299, 1024), torch.randn(1, 299, 299, 128), torch.ones(1, 299)

    def loss() -> Tensor:
        with autocast():
            first, second = block(sequence, pairs, mask=mask)
            return first.float().square().mean() + second.float().square().mean()

    return loss, list(block.parameters())


def state_space_chunks() -> Model:
    """Products spelled as a broadcast multiply and a sum, as the portable Mamba-2 has them."""
    b, c = (torch.randn(2, 4, 256, 24, 64, requires_grad=True) for _ in range(2))
    x, decay = torch.randn(2, 4, 256, 24, 32, requires_grad=True), torch.rand(2, 4, 256, 256, 24)

    def loss() -> Tensor:
        scores = (c[:, :, :, None] * b[:, :, None]).sum(-1) * decay
        return (scores[..., None] * x[:, :, None]).sum(3).square().mean()

    return loss, [b, c, x]


def skinning() -> Model:
    joints, weights = torch.randn(512, 24, 4, 4, requires_grad=True), torch.rand(6890, 24)
    vertices = torch.randn(512, 6890, 4, 1, requires_grad=True)
    return lambda: ((weights @ joints.flatten(2)).view(-1, 6890, 4, 4) @ vertices).square().mean(), [joints, vertices]


def kalman_filter() -> Model:
    tracks, n, m = 131072, 8, 4
    move, observe = (
        (0.9 * torch.eye(n) + 0.03 * torch.randn(n, n)).requires_grad_(),
        torch.randn(m, n, requires_grad=True),
    )
    q, r = (torch.zeros(tracks, size, requires_grad=True) for size in (n, m))
    readings, identity = torch.randn(4, tracks, m, 1), torch.eye(n)

    def loss() -> Tensor:
        x, p, total = readings.new_zeros(tracks, n, 1), identity.expand(tracks, n, n), readings.new_zeros(())
        for y in readings:
            x, p = move @ x, move @ p @ move.T + q.exp().diag_embed()
            surprise, seen = y - observe @ x, observe @ p
            factor = torch.linalg.cholesky_ex(seen @ observe.T + r.exp().diag_embed()).L
            gain = torch.cholesky_solve(seen, factor).mT
            x, p = x + gain @ surprise, p - gain @ seen
            whitened = torch.linalg.solve_triangular(factor, surprise, upper=False)
            total = total + whitened.square().sum((1, 2)) / 2 + factor.diagonal(0, 1, 2).log().sum(-1)
        return total.mean()

    return loss, [move, observe, q, r]


def gaussian_mixture() -> Model:
    logits, loc, root = (
        t.requires_grad_() for t in (torch.zeros(64), torch.randn(64, 32), 0.1 * torch.randn(64, 32, 32))
    )
    x, identity = torch.randn(65536, 32), torch.eye(32)

    def loss() -> Tensor:
        parts = D.MultivariateNormal(loc, root @ root.mT + identity, validate_args=False)
        return -(parts.log_prob(x[:, None]) + logits.log_softmax(0)).logsumexp(-1).mean()

    return loss, [logits, loc, root]


def gaussian_processes() -> Model:
    import gpytorch

    batch = torch.Size([512])
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(batch_shape=batch), batch_shape=batch)
    noise = gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch)
    x, y = torch.randn(512, 256, 4), torch.randn(512, 256)

    def loss() -> Tensor:
        return -noise(gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), kernel(x))).log_prob(y).mean()

    return loss, [*kernel.parameters(), *noise.parameters()]


def rigid_alignment() -> Model:
    """Kabsch's loss, as structure prediction and point-cloud registration have it."""
    x = torch.randn(65536, 32, 3, requires_grad=True)
    y = x.detach().roll(1, -1) * torch.tensor([1.0, 2.0, 3.0]) + 0.1 * torch.randn_like(x)

    def loss() -> Tensor:
        p, q = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
        u, _, vh = torch.linalg.svd(p.mT @ q)
        flip = F.pad(torch.linalg.det(u @ vh)[:, None, None], (2, 0), value=1.0)
        return (p @ (u * flip) @ vh - q).square().mean()

    return loss, [x]


def elastic_particles() -> Model:
    """The stress of a differentiable material-point simulation."""
    identity, velocity, offsets = torch.eye(3), torch.randn(262144, 3, 3), torch.randn(262144, 27, 3)
    strain = (torch.tensor([0.7, 1.0, 1.3]).diag() + 0.04 * torch.randn(262144, 3, 3)).requires_grad_()

    def loss() -> Tensor:
        u, s, vh = torch.linalg.svd((identity + 1e-3 * velocity) @ strain)
        elastic = u @ s.clamp(0.8, 1.2).diag_embed() @ vh
        volume = torch.linalg.det(elastic)[:, None, None]
        stress = 2 * (elastic - u @ vh) @ elastic.mT + volume * (volume - 1) * identity
        return (offsets @ (stress + velocity).mT).square().mean()

    return loss, [strain]


def covariance_network() -> Model:
    """Two layers on symmetric positive-definite matrices, as EEG classifiers have them."""
    signals, first, second = (
        torch.randn(1024, 64, 256),
        *(torch.randn(s).div(8).requires_grad_() for s in ((64, 40), (40, 20))),
    )
    covariances = signals @ signals.mT / 256

    def on_spectrum(f: Callable[[Tensor], Tensor], a: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(a)
        return (vectors * f(values)[:, None]) @ vectors.mT

    def loss() -> Tensor:
        hidden = on_spectrum(F.softplus, first.T @ covariances @ first)
        return on_spectrum(torch.log, second.T @ hidden @ second).square().mean()

    return loss, [first, second]


def residual_flow() -> Model:
    """Exact log-determinants of Jacobians that torch.func works out."""
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(4))
    data = torch.randn(32768, 16)

    def loss() -> Tensor:
        x, total = data, 0
        for block in blocks:
            jacobian, x = torch.func.vmap(torch.func.jacrev(lambda v, f=block: (v + f(v),) * 2, has_aux=True))(x)
            total = total + torch.linalg.slogdet(jacobian).logabsdet
        return (x.square().sum(1) / 2 - total).mean()

    return loss, list(blocks.parameters())


def mapped_kalman() -> Model:
    """An extended Kalman update, written for one track and mapped over all of them."""
    states, readings, prior = 3 + torch.rand(262144, 6), torch.randn(262144, 3), torch.eye(6).repeat(262144, 1, 1)
    noise = torch.eye(3).requires_grad_()

    def observe(x: Tensor) -> Tensor:
        return torch.stack([x[:3].norm(), torch.atan2(x[1], x[0]), x[2]])

    def update(x: Tensor, p: Tensor, y: Tensor) -> Tensor:
        h = torch.func.jacrev(observe)(x)
        gain = torch.linalg.solve(h @ p @ h.T + noise, h @ p).T
        return (x + gain @ (y - observe(x))).square().sum() + (p - gain @ h @ p).square().sum()

    return lambda: torch.func.vmap(update)(states, prior, readings).mean(), [noise]


MODELS = {
    build.__name__: build
    for build in (
        *(gpt2, bert, llama, llama_decode, window_attention, late_interaction, protein_block),
        *(state_space_chunks, skinning, kalman_filter, gaussian_mixture, gaussian_processes),
        *(rigid_alignment, elastic_particles, covariance_network, residual_flow, mapped_kalman),
    )
}
EAGER_ONLY = {"llama_decode", "gaussian_processes"}  # a growing cache, and lazy operators that break the graph
