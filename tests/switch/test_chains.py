"""When the compiled switch fuses a chain of calls, and when it must not."""

import pytest
import torch
import torch.nn.functional as F
from layouts import make, meta
from oracle import with_gradients
from switching import compiled_verdict, operators_run, swapped
from torch.utils.checkpoint import checkpoint

import torchops

BF16, F32 = torch.bfloat16, torch.float32
CHAINS = {
    "_flat_cross_entropy": (F.linear, lambda z: F.cross_entropy(z, torch.arange(len(z), device=z.device))),
    "_einsum_max": (torch.matmul, lambda z: z.max(-1).values),
    "_multiply_sum": (lambda h, w: h[..., None] * w, lambda z: z.sum(1)),
}
every_chain = pytest.mark.parametrize("chain", CHAINS)


@pytest.fixture
def operands(gpu_rules, any_gain):
    return [make((8, 8), F32, gpu_rules).requires_grad_() for _ in range(2)]


@torch.library.custom_op("tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


unknown.register_fake(torch.empty_like)


@every_chain
@pytest.mark.parametrize(
    ("between", "fuses"),
    [
        (lambda t: F.pad(t.float().mT.softmax(0), (0, 1))[..., 1:].contiguous() * t.shape[0], True),
        (lambda t: F.layer_norm(F.relu(t.detach()), (8,)), True),
        (lambda t: F.relu(t.detach() + 0, inplace=True), False),
        (
            lambda t: F.batch_norm(t, torch.zeros_like(t[0].detach()), torch.ones_like(t[0].detach()), training=True),
            False,
        ),
        (lambda t: F.embedding(t.new_zeros(1).long(), t.detach() + 0, max_norm=1.0), False),
        (lambda t: unknown(t.detach()), False),
        (torch.no_grad()(lambda t: t + 1), False),
    ],
)
def test_only_nodes_that_are_known_to_be_pure_may_lie_within(operands, chain, between, fuses):
    first, second = CHAINS[chain]

    def function(h, w):
        z = first(h, w)
        other = between(w)
        return second(z), other

    assert (chain in swapped(function, *operands)) == fuses


@every_chain
def test_a_frozen_reference_stays_frozen(operands, chain):
    first, second = CHAINS[chain]

    def preference(h, w):
        with torch.no_grad():
            reference = first(h, w)
        return second(reference).sum() - second(first(h, w.detach())).sum()

    torch.compiler.reset()
    with torchops.override():
        got = torch.autograd.grad(torch.compile(preference)(*operands), operands, allow_unused=True)
    assert got[1] is None
    torch.testing.assert_close(got[0], torch.autograd.grad(preference(*operands), operands[0])[0])


def test_a_backward_can_be_kept_in_a_later_step(operands):
    torch.compiler.reset()
    step = torch.compile(lambda x, y: (x[:, :, None] * y.T).sum(1))
    for keep in (False, True, True):
        with torchops.override():
            out = step(*operands)
        got = torch.autograd.grad(out, operands, torch.ones_like(out), retain_graph=keep)
    assert "_contract" in operators_run(step, *operands)
    torch.testing.assert_close(got, with_gradients(lambda x, y: x @ y.T, operands, torch.ones_like(out))[1:])


def test_a_factor_is_never_summed_before_it_is_multiplied(gpu_rules, any_gain):
    x = torch.full((16, 512, 1, 8), 1e4, dtype=torch.float16, device=gpu_rules)
    y = torch.full((1, 512, 16, 1), 1e-4, dtype=torch.float16, device=gpu_rules)
    assert swapped(lambda a, b: (a * b).sum((1, 3)), x, y) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, t: F.cross_entropy(F.linear(x, w, w[0, :1]), t),
        lambda x, w, t: F.cross_entropy(F.linear(x, w), t, reduction="elementwise_mean"),
        lambda x, w, t: F.cross_entropy(F.linear(x, w), t, label_smoothing=-0.5),
        lambda x, w, t: F.cross_entropy(F.linear(x, w, w), t),
        lambda x, w, t: (x.bfloat16()[:, :0] @ w.bfloat16()[:0]).max(-1).values.sum().float(),
    ],
)
@pytest.mark.filterwarnings("ignore:reduction='elementwise_mean'")
def test_whatever_torch_takes_compiles(operands, function):
    target, grad = torch.arange(8, device=operands[0].device), operands[0].new_ones(())
    torch.compiler.reset()
    compiled = torch.compile(function)
    with torchops.override():
        got = with_gradients(lambda *t: compiled(*t, target), operands, grad)
    torch.testing.assert_close(got, with_gradients(lambda *t: function(*t, target), operands, grad))


def test_a_product_that_overwrites_its_factor_is_left_alone(operands):
    def function(x, y):
        own = x.detach()[..., None].repeat(1, 1, 8)
        return torch.mul(own, y.detach(), out=own).sum(1)

    assert swapped(function, *operands) == []


@pytest.mark.parametrize(
    "made", [lambda x: x.to(torch.float64), lambda x: x.double(), lambda x: x.masked_fill(x < 0, 0)]
)
def test_a_checkpoints_input_is_not_taken_for_the_call_that_made_it(operands, made):
    def function(x):
        return checkpoint(lambda s: s.amax(-1), made(x), use_reentrant=False)

    assert swapped(function, operands[0], only="fused") == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x, w).log_softmax(1).gather(axis=1, index=w.argsort()[:, :1]).sum(),
        lambda x, w: torch.gather(x=x, dim=1, index=w.argsort()).mean(),
        lambda x, w: torch.masked_fill(x=x @ w, mask=w < 0, value=0).amax(1),
    ],
)
def test_numpys_names_for_arguments_end_a_chain(operands, function):
    assert swapped(function, *operands, only="fused") == []


def loss_is_fused(tokens, width, classes, pieces=1, frozen=False):
    x, head = meta(tokens, width).requires_grad_(), meta(classes, width).requires_grad_(not frozen)
    arguments = x, head, meta(tokens, dtype=torch.int64), None, None, "mean", -100, 0.0, BF16, F32
    return compiled_verdict("_flat_cross_entropy", *arguments, similar_calls=pieces)[0]


def test_a_loss_is_fused_only_where_it_takes_less_memory():
    assert loss_is_fused(16384, 768, 50257)
    assert loss_is_fused(16384, 2048, 128256)
    assert loss_is_fused(8192, 4096, 128256, frozen=True)
    assert not loss_is_fused(512, 4096, 128256, pieces=8)
    assert not loss_is_fused(512, 2560, 262144)
    assert not loss_is_fused(2**23, 16, 2)
    assert not loss_is_fused(64, 64, 1000)


def test_losses_that_share_a_head_are_counted_together(operands, monkeypatch):
    counts, verdict = [], torch.ops.torchops_verdicts._flat_cross_entropy
    monkeypatch.setattr(
        torch.ops.torchops_verdicts, "_flat_cross_entropy", lambda *a: counts.append(a[1]) or verdict(*a)
    )
    first, second = CHAINS["_flat_cross_entropy"]
    swapped(lambda h, w: sum(second(first(piece, w)) for piece in h.chunk(4)) + second(first(w, h)), *operands)
    assert counts == [4, 4, 4, 4, 1]


def test_a_maximum_is_fused_by_its_estimate():
    def taken(x, y):
        operands = x.requires_grad_(), y.requires_grad_()
        return compiled_verdict("_einsum_max", "ash,bth->abst", *operands, None, -1, False, x.dtype)[0]

    assert taken(meta(128, 32, 128), meta(512, 180, 128))
    assert taken(meta(128, 32, 128, dtype=F32), meta(512, 180, 128, dtype=F32))
    assert not taken(meta(4, 32, 128), meta(4, 180, 128))
