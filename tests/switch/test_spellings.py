"""The ways in which a maximum of scores or a loss of logits is written, and those that only look like one."""

import math

import pytest
import torch
import torch.nn.functional as F
from switching import swapped
from torch._dynamo.backends.debugging import aot_eager_decomp_partition

import torchops
from torchops.switch.compiled import rewrite_graph
from torchops.switch.scopes import selected

BF16, INF = torch.bfloat16, math.inf


def results(function, inputs):
    """The result and the gradients."""
    out = function(*inputs)
    if not out.requires_grad:
        return [out]
    grad = torch.arange(out.numel(), device=out.device).view(out.shape).remainder(3).add(1).to(out.dtype)
    return [out, *torch.autograd.grad(out, [t for t in inputs if t.requires_grad], grad, allow_unused=True)]


def check_fused(name, function, inputs, **options):
    """It becomes that operator, whose traced forward and backward agree with torch's."""
    targets = []

    def backend(graph, examples):
        rewrite_graph(graph, selected())
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return aot_eager_decomp_partition(graph, examples)

    torch.compiler.reset()
    with torchops.override("fused"):
        got = results(torch.compile(function, backend=backend, fullgraph=True, **options), inputs)
    assert [target for target in targets if target.startswith("torchops._") and "snapshot" not in target] == [
        f"torchops.{name}.default"
    ]
    torch.testing.assert_close(got, results(function, inputs))


def scores(q, d):
    return torch.einsum("ash,bth->abst", q, d)


def filled_in_place(q, d, shown, bias):
    s = q[:, None] @ d.mT
    s.masked_fill_(~shown, -9999)
    return s.max(-1).values


def updated_in_place(q, d, shown, bias):
    s = scores(q, d)
    s *= shown
    s += bias
    return s.div_(2).amax(-1)


def filled_too_late(q, d, shown, bias):
    s = scores(q, d)
    doubled = 2 * s
    s.masked_fill_(~shown, 9)
    return doubled.max(-1).values


def read_after_the_fill(q, d, shown, bias):
    s = scores(q, d)
    return s.masked_fill_(~shown, -9).max(-1).values + s.sum()


def mask_written_in_between(q, d, shown, bias):
    own = shown.clone()
    s = scores(q, d).masked_fill_(own, -9)
    own.logical_not_()
    return s.max(-1).values


MAXIMA = {
    "times a mask": ("max", lambda q, d, m, b: (scores(q, d) * m).max(-1).values),
    "times two masks": ("max", lambda q, d, m, b: (m.long() * scores(q, d) * (q[:, None, :, :1] > 0)).max(-1)[0]),
    "times an expanded mask": ("max", lambda q, d, m, b: ((s := scores(q, d)) * m.expand(s.shape)).max(-1)[0]),
    "-9999": ("max", lambda q, d, m, b: scores(q, d).masked_fill(~m, -9999).max(3)[0]),
    "finfo.min": (
        "max",
        lambda q, d, m, b: scores(q, d).masked_fill(m == 0, value=torch.finfo(q.dtype).min).max(-1)[0],
    ),
    "where": ("max", lambda q, d, m, b: torch.where(m, scores(q, d), -1e4).max(-1)[0]),
    "where not": ("max", lambda q, d, m, b: torch.where(m, -INF, scores(q, d)).max(-1)[1]),
    "where as a method": ("max", lambda q, d, m, b: scores(q, d).where(m, 0.0).max(-1, keepdim=True)[0]),
    "a bias": ("max", lambda q, d, m, b: (scores(q, d) / 2 + b).max(-1)[0]),
    "a bias along another axis": ("max", lambda q, d, m, b: (scores(q, d) - b).max(2)[0]),
    "in place": ("max", filled_in_place),
    "linear": ("max", lambda q, d, m, b: F.linear(q, d[0], b).max(-1)[0]),
    "linear, over the rows": ("max", lambda q, d, m, b: F.linear(q, d[0], b).max(1)[0]),
    "amax": ("amax", lambda q, d, m, b: (q[:, None] @ d.mT).amax(-1)),
    "amax of a masked product": ("amax", lambda q, d, m, b: torch.amax(scores(q, d) * m, (2,), keepdim=True)),
    "amax of linear": ("amax", lambda q, d, m, b: F.linear(q, d[0], b).amax(-1)),
    "amax in place": ("amax", updated_in_place),
    "argmax": ("argmax", lambda q, d, m, b: (q[0] @ d[0].T).argmax(dim=-1)),
    "nearest centre": ("argmax", lambda q, d, m, b: torch.argmax(-(b - 2 * q @ d[0].T), -1, keepdim=True)),
}
NO_MAXIMA = {
    "a learned factor": lambda q, d, m, b: (scores(q, d) * b).max(-1)[0],
    "squared": lambda q, d, m, b: ((s := scores(q, d)) * s).max(-1)[0],
    "a tensor as the filler": lambda q, d, m, b: torch.where(m, scores(q, d), b).max(-1)[0],
    "a bias with alpha": lambda q, d, m, b: torch.add(scores(q, d), b, alpha=2).max(-1)[0],
    "a mask that enlarges": lambda q, d, m, b: (scores(q, d[:1]) * m).max(-1)[0],
    "rounding division": lambda q, d, m, b: torch.div(scores(q, d), 2, rounding_mode="floor").max(-1)[0],
    "a narrowing cast": lambda q, d, m, b: scores(q, d).to(BF16).max(-1)[0],
    "two axes": lambda q, d, m, b: scores(q, d).amax((2, 3)),
    "all axes": lambda q, d, m, b: scores(q, d).argmax(),
    "filled too late": filled_too_late,
    "read after the fill": read_after_the_fill,
    "mask written in between": mask_written_in_between,
}


@pytest.fixture
def texts(gpu_rules, any_gain):
    """Queries, documents, which words of those count, and a bias for each word. No word of the last document counts."""
    q, d, bias = (torch.randint(-2, 3, s, device=gpu_rules).float() for s in ((4, 6, 8), (5, 9, 8), (9,)))
    shown = torch.arange(9, device=gpu_rules) < torch.tensor([9, 5, 3, 1, 0], device=gpu_rules).view(5, 1, 1)
    return q.requires_grad_(), d.requires_grad_(), shown, bias.requires_grad_()


@pytest.mark.parametrize("spelling", MAXIMA)
def test_a_maximum_is_fused_with_its_own_semantics(texts, spelling):
    reduction, function = MAXIMA[spelling]
    check_fused(f"_einsum_{reduction}", function, texts)


@pytest.mark.parametrize("spelling", NO_MAXIMA)
def test_what_is_no_maximum_of_adjusted_scores(texts, spelling):
    assert swapped(NO_MAXIMA[spelling], *texts, only="fused") == []


def test_a_filler_is_rounded_to_the_type_that_it_fills(texts):
    def function(q, d, m, b):
        return (scores(q.to(BF16), d.to(BF16)).masked_fill(~m, -9999) + b).max(-1).values

    check_fused("_einsum_max", function, texts)
    assert function(*texts)[0, -1, 0] == -9984 + texts[-1].max()


def shifted(x, w, t, m):
    logits = F.linear(x, w).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), t[..., 1:].reshape(-1))


def loss(logits, t):
    return F.cross_entropy(logits.flatten(0, 1), t.flatten())


def picked(logits, t):
    return logits.log_softmax(-1).gather(-1, t.unsqueeze(-1)).squeeze(-1)


def capped(logits):
    return torch.tanh(logits / 3.0) * 3.0


CROSS_ENTROPY, LIKELIHOOD = "_flat_cross_entropy", "_log_likelihood"
LOSSES = {
    "shifted": (CROSS_ENTROPY, shifted),
    "sliced twice": (CROSS_ENTROPY, lambda x, w, t, m: F.cross_entropy(F.linear(x, w)[:, 1::2][-1], t[-1, 1::2])),
    "scaled": (CROSS_ENTROPY, lambda x, w, t, m: loss(0.25 * F.linear(x, w, w[:, 0]) / 0.1, t)),
    "capped": (CROSS_ENTROPY, lambda x, w, t, m: loss(capped(F.linear(x, w))[:, :-1], t[:, 1:])),
    "tanh with other constants": (CROSS_ENTROPY, lambda x, w, t, m: loss(-(F.linear(x, w) * 0.3).tanh() * 5, t)),
    "nll_loss": (CROSS_ENTROPY, lambda x, w, t, m: F.nll_loss(F.log_softmax(F.linear(x[0], w), dim=1), t[0])),
    "gathered": (LIKELIHOOD, lambda x, w, t, m: picked(F.linear(x, w), t)),
    "gathered, with a frozen head": (LIKELIHOOD, lambda x, w, t, m: picked(F.linear(x, w.detach()) / 2, t) * m),
    "by sequence": (
        LIKELIHOOD,
        lambda x, w, t, m: (picked(capped(F.linear(x, w))[:, :-1], t[:, 1:]) * m[:, 1:]).sum(1),
    ),
    "by keyword": (
        LIKELIHOOD,
        lambda x, w, t, m: torch.gather(torch.log_softmax(F.linear(x, w), 2)[:, 1:], dim=2, index=t[:, 1:, None]),
    ),
    "their mean": (LIKELIHOOD, lambda x, w, t, m: -picked(F.linear(x, w), t).mean()),
    "their masked sum": (LIKELIHOOD, lambda x, w, t, m: (-picked(F.linear(x, w, w[:, 0]), t) * m).sum() / m.sum()),
    "their weighted mean": (LIKELIHOOD, lambda x, w, t, m: torch.mean((t - 9.5) * picked(capped(F.linear(x, w)), t))),
}
NO_LOSSES = {
    "some classes": lambda x, w, t, m: loss(F.linear(x, w)[..., :-1], t % 3),
    "every other class": lambda x, w, t, m: loss(F.linear(x, w)[:, :, ::2], t % 3),
    "a learned scale": lambda x, w, t, m: loss(F.linear(x, w) * w[0, 0], t),
    "two caps": lambda x, w, t, m: loss(capped(capped(F.linear(x, w))), t),
    "a reciprocal": lambda x, w, t, m: loss(torch.div(2, F.linear(x + 0.01, w).exp()), t),
    "nll_loss of logits": lambda x, w, t, m: F.nll_loss(F.linear(x[0], w), t[0]),
    "scaled after log_softmax": lambda x, w, t, m: (2 * F.linear(x, w).log_softmax(-1)).gather(-1, t[..., None]),
    "log_softmax of tokens": lambda x, w, t, m: F.linear(x, w).log_softmax(1).gather(-1, t[..., None]),
    "gathered logits": lambda x, w, t, m: F.linear(x, w).gather(-1, t[..., None]),
    "two classes of each row": lambda x, w, t, m: F.linear(x, w).log_softmax(-1).gather(-1, torch.stack([t, t], -1)),
    "a class of some rows": lambda x, w, t, m: F.linear(x, w).log_softmax(-1).gather(-1, t[:, 1:, None]),
}


@pytest.fixture
def tokens(gpu_rules, any_gain):
    """Hidden states, a head, targets, and which tokens count."""
    x, w = (torch.randint(-2, 3, s, device=gpu_rules).div(2).requires_grad_() for s in ((3, 8, 16), (24, 16)))
    return x, w, torch.randint(24, (3, 8), device=gpu_rules), torch.rand(3, 8, device=gpu_rules) < 0.7


@pytest.mark.parametrize("spelling", LOSSES)
def test_a_loss_is_fused_with_its_own_semantics(tokens, spelling):
    check_fused(*LOSSES[spelling], tokens)


@pytest.mark.parametrize("spelling", NO_LOSSES)
def test_what_is_no_loss_of_a_linear_layer(tokens, spelling):
    assert swapped(NO_LOSSES[spelling], *tokens, only="fused") == []


def test_a_learned_factor_keeps_its_gradient(tokens):
    check_fused(LIKELIHOOD, lambda x, w, t, m: (picked(F.linear(x, w), t) * x[..., 0]).sum(), tokens)


def test_gather_ignores_no_index():
    x, index = torch.ones(2, 3), torch.tensor([[0], [-100]])
    with pytest.raises(IndexError, match="out of bounds"):
        torch.ops.torchops._log_likelihood(x, x, index, None, None, "sum", 1, x.dtype, x.dtype, 1, None)


@pytest.mark.parametrize("spelling", ["shifted", "by sequence", "their masked sum"])
def test_a_loss_of_dynamic_sizes(tokens, spelling):
    check_fused(*LOSSES[spelling], tokens, dynamic=True)


@pytest.mark.parametrize("spelling", ["times two masks", "linear", "amax in place"])
def test_inductor_stores_no_scores_in_the_forward(texts, spelling):
    function = MAXIMA[spelling][1]
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    with torchops.override("fused"):
        torch.testing.assert_close(results(compiled, texts), results(function, texts))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as trace:
        compiled(*texts)
    called = {event.name for event in trace.events() if event.cpu_parent and "::" not in event.cpu_parent.name}
    assert "torchops::_adjusted_max" in called
    assert not called & {"aten::mm", "aten::bmm", "aten::addmm"}
