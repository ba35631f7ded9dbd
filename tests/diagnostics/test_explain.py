"""torchops.explain on whole programs. The plans themselves are tested with their operators."""

import copy
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from processes import python
from torch import distributions, linalg, nn
from torch.utils.checkpoint import checkpoint

import torchops
from torchops.switch.log import logged


def verdicts(function, *args, **options):
    steps = torchops.explain(function, *args, quiet=True, **options).forward
    return [(step.result.split()[0], step.route, step.detail) for step in steps if step.route in ("stock", "torchops")]


def layouts(results):
    return [(t.shape, t.dtype, t.stride() if t.numel() else None) for t in results]


@pytest.mark.parametrize("driver", [None, "gels", "gelsd", "gelss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_lstsq_and_geqrf_that_stay_with_stock_have_torchs_shapes(driver, dtype):
    def solve(a, b):
        return layouts([*linalg.lstsq(a, b, driver=driver), *torch.geqrf(a)])

    def check(a, b, expected):
        assert solve(a, b) == expected

    for (m, n), batch, sides in itertools.product([(7, 5), (5, 7), (5, 5)], [(), (3,)], [(), (2,)]):
        a, b = torch.randn(*batch, m, n, dtype=dtype), torch.randn(*batch, m, *sides, dtype=dtype)
        assert verdicts(check, a, b, solve(a, b))[0][:2] == ("linalg_lstsq", "stock")


def test_a_declined_lstsq_has_a_backward():
    a, b = torch.empty(2, 300, 200, device="meta"), torch.empty(2, 300, 4, device="meta")
    plan = torchops.explain(lambda a, b: linalg.lstsq(a, b).solution, a, b, quiet=True)
    assert plan.forward[0].route == "stock"
    assert any(step.result.startswith("linalg_pinv") for step in plan.backward)


@pytest.mark.parametrize(
    "function", [linalg.ldl_factor, lambda a: linalg.pinv(a, rtol=a[0, 0]), lambda a: a.mul_(2).sum()]
)
def test_a_gradient_that_torch_lacks_is_an_error_only_if_it_was_asked_for(function):
    a = torch.eye(3)
    assert verdicts(function, a)
    with pytest.raises(RuntimeError):
        verdicts(function, a.requires_grad_())


TOO_LARGE = "torchops has no kernel for this size on this device"
NAMES = "inv det slogdet lu_factor qr matrix_exp eigh eigvalsh svd svdvals pinv eig eigvals"


@pytest.mark.parametrize(
    ("function", "shape", "device", "reason"),
    [
        *((getattr(linalg, name), (8, 200, 200), "H100", TOO_LARGE) for name in NAMES.split()),
        (lambda a: linalg.solve(a, a), (8, 5, 5), "cpu", TOO_LARGE),
        (linalg.cholesky, (2048, 2048), "H100", TOO_LARGE),
        (linalg.eigh, (200, 200), "H100", TOO_LARGE),
        (linalg.eigh, (100, 100), "H100", "at this size the switch needs four matrices or more"),
        (linalg.lu_factor, (8, 5, 3), "H100", "torchops has no kernel for the gradient of a rectangle"),
        (lambda a: linalg.lu_factor(a, pivot=False), (8, 3, 3), "H100", "torchops has no kernel without pivoting"),
        (lambda a: linalg.lstsq(a, a, driver="gels"), (8, 3, 3), "cpu", "the switch takes it only on a GPU"),
    ],
)
def test_a_limit_is_given_as_the_reason(function, shape, device, reason):
    assert verdicts(function, torch.empty(shape, device="meta"), device=device)[0][1:] == ("stock", reason)


def test_a_matmul_is_printed_and_counted_once():
    x = torch.randn(5, 8, 8)
    assert str(torchops.explain(torch.matmul, x, x.clone(), quiet=True)).splitlines()[1:] == [
        "forward   matmul float32 [5, 8, 8] [5, 8, 8]: stock (nothing to gain)",
        "backward  the rest is stock's own: 2 bmm",
        "the switch would take 0 of 1 calls",
    ]


@pytest.mark.parametrize("validate", [None, True])
def test_a_distribution_is_explained_with_its_validation(validate, monkeypatch):
    # That is the default, until anything is compiled.
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)

    def log_prob(mean, covariance, x):
        return distributions.MultivariateNormal(mean, covariance, validate_args=validate).log_prob(x)

    found = verdicts(log_prob, torch.zeros(50, 3), torch.eye(3).repeat(50, 1, 1), torch.ones(50, 3), device="H100")
    assert [name for name, route, _ in found if route == "torchops"] == [
        "linalg_cholesky_ex",  # which checks that the matrices are positive definite
        "linalg_cholesky_ex",
        "linalg_solve_triangular",
    ]


def test_the_programs_own_tests_of_values_are_not_guessed():
    with pytest.raises(RuntimeError, match="computes no values"):
        torchops.explain(lambda x: x if (x > 0).all() else -x, torch.ones(3))


def test_a_mask_can_be_read_until_it_is_written_to():
    def model(x, mask):
        kept = mask.to(x.device) & (torch.arange(4, device=x.device) > 0)
        return x[: int(kept.sum())].amax()

    def overwritten(x, mask):
        mask[0] = x[0] > 0
        return bool(mask.all())

    x, mask = torch.ones(4), torch.tensor([True, True, False, True])
    plan = torchops.explain(model, x, mask, quiet=True)
    assert [step.result for step in plan.forward[:2]] == ["sum bool [4]", "amax float32 [2]"]
    with pytest.raises(RuntimeError, match="computes no values"):
        torchops.explain(overwritten, x, mask)


@pytest.mark.parametrize(("shape", "products"), [((2, 4, 16, 8), 0), ((2, 2, 4, 16, 8), 2)])
def test_attention_has_products_only_where_the_device_would(shape, products, device):
    q = torch.randn(shape, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as trace:
        F.scaled_dot_product_attention(q, q, q)
    assert sum(event.name == "aten::matmul" for event in trace.events()) == products
    assert len(verdicts(F.scaled_dot_product_attention, q, q, q)) == products


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.nn.Parameter(torch.randn(6, 16, 10))

    def forward(self, x):
        return (x @ self.keys).amax(-1).sum()


def test_a_step_has_the_plan_of_its_model_and_changes_nothing(device):
    model, x, losses, last = Scorer().to(device), torch.randn(4, 1, 8, 16, device=device), [], None
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step():
        nonlocal last
        optimizer.zero_grad()
        last = model(x.to(device))
        last.backward()
        optimizer.step()
        schedule.step()
        losses.append(last)
        return last

    def state():
        return [model.state_dict(), model.keys.grad, optimizer.state_dict(), schedule.last_epoch, len(losses)]

    for _ in range(2):
        before, kept = copy.deepcopy(state()), last
        plan = torchops.explain(step, device=device, quiet=True)
        assert plan == torchops.explain(model, x, device=device, quiet=True)
        assert plan.backward
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        assert last is kept
        step()


def test_a_step_computes_nothing_and_gets_no_backward_that_it_lacks():
    x = torch.empty(()).expand(1 << 20, 1 << 20).requires_grad_()
    plan = torchops.explain(lambda: x @ x, device="H100", quiet=True)
    assert (plan.forward[0].result.split()[0], plan.backward) == ("matmul", ())


def test_a_real_tensor_gets_no_gradient_through_a_custom_function():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, t: 2 * t)

    w = torch.ones(3, requires_grad=True)
    assert torchops.explain(lambda: Twice.apply(w).amax().backward(), device="cpu", quiet=True).backward
    assert w.grad is None


def test_a_transformers_model_with_a_mask_is_trained_on_its_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)),
        torch.randint(50, (2, 8)),
    )
    batch = {"input_ids": ids, "labels": ids, "attention_mask": ids > 5}
    plan = torchops.explain(model, **batch, quiet=True)
    assert sum(step.result.startswith("linear") for step in plan.forward) == 8
    assert plan.backward == torchops.explain(lambda: model(**batch).loss.backward(), device="cpu", quiet=True).backward


def results(function, *args, **options):
    steps = torchops.explain(function, *args, quiet=True, **options).forward
    return [step.result for step in steps if step.route in ("stock", "torchops")]


COUNTS, WEIGHTS = torch.arange(1, 10), torch.linspace(1, 2, 9)


@pytest.mark.parametrize("shape", [(9,), (3, 9)])
@pytest.mark.parametrize(
    "function",
    [
        torch.corrcoef,
        torch.cov,
        lambda x: torch.cov(x, fweights=COUNTS),
        lambda x: torch.cov(x, aweights=WEIGHTS, correction=0),
        lambda x: x.cov(fweights=COUNTS, aweights=WEIGHTS),
    ],
)
def test_a_covariance_makes_the_calls_of_torchs_own(function, shape):
    def check(t):
        assert layouts([function(t)]) == expected

    x = torch.randn(shape)
    with logged() as calls, torchops.override():
        expected = layouts([function(x)])
    listed = results(check, x)
    assert {" ".join(line.split()[:2]) for line in listed} == {f"{c.operator} {c.shapes.split()[0]}" for c in calls}
    assert listed[-1] == next(f"mm {call.shapes}" for call in calls if call.operator == "mm")


@pytest.mark.parametrize(
    "sample",
    [
        lambda a: distributions.Gamma(a, a).rsample(),
        lambda a: distributions.Dirichlet(a).rsample(),
        lambda a: distributions.Binomial(5, logits=a).sample(),
    ],
)
def test_a_sample_has_its_shape(sample):
    a = torch.ones(4, 3, requires_grad=True)
    assert results(lambda t: sample(t).amax(), a)[-1] == "amax float32 [4, 3]"


@pytest.mark.parametrize(("target", "dtype"), [("cpu", "bfloat16"), ("H100", "float16")])
@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_for_a_tensors_device_is_that_of_the_target(target, dtype, reentrant):
    layer = nn.Linear(3, 3)

    def model(x):
        assert not torch.is_autocast_enabled(x.device.type)
        with torch.autocast(x.device.type):
            assert torch.get_autocast_dtype(x.device.type) == getattr(torch, dtype)
            y = checkpoint(layer, x, use_reentrant=reentrant)
            with torch.autocast(device_type=x.device.type, enabled=False):
                return y + x @ x

    x = torch.randn(3, 3, requires_grad=True)
    for call in ([model, x], [lambda: model(x).backward(x)]):
        plan = torchops.explain(*call, device=target, quiet=True)
        assert [step.result.split()[:2] for step in plan.forward] == [["linear", dtype], ["matmul", "float32"]]
        assert any(step.result.startswith(f"mm {dtype}") for step in plan.backward)
    assert not torch.amp.is_autocast_available("meta")


def test_a_compiler_that_is_imported_meanwhile_knows_torchs_own_autocast_functions():
    code = """
import sys, torch, torchops
assert "torch._dynamo" not in sys.modules
torchops.explain(lambda: __import__("torch._dynamo"))
print(torch.compile(lambda x: x.to(torch.get_autocast_dtype("cpu")), backend="eager", fullgraph=True)(torch.ones(1)))
"""
    assert "bfloat16" in python("-c", code)


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.schedule, self.losses = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5), []

    def step(self, x):
        self.optimizer.zero_grad()
        self.optimizer.param_groups[0]["lr"] *= random.random()
        self.model.train()
        self.losses.append(self.model(x + torch.randn(5, 4)).square().mean())
        self.losses[-1].backward()
        self.optimizer.step()
        self.schedule.step()
        self.model.eval().double().float()


@pytest.mark.parametrize(
    "spelling",
    [
        lambda trainer, x: [trainer.step, x],
        lambda trainer, x: [lambda: trainer.step(x)],
        lambda trainer, x: [Trainer.step, trainer, x],
        lambda trainer, x: (lambda helper: [lambda: helper(x)])(lambda batch: trainer.step(batch)),
    ],
)
def test_training_state_is_left_as_it_was(spelling):
    trainer, x = Trainer(), torch.randn(5, 4)
    trainer.step(x)
    trainer.model.train()

    def state():
        return [
            [trainer.model.state_dict(), [p.grad for p in trainer.model.parameters()]],
            [module.training for module in trainer.model.modules()],
            [trainer.optimizer.state_dict(), trainer.schedule.last_epoch, len(trainer.losses)],
            [torch.get_rng_state(), random.getstate()],
        ]

    before = copy.deepcopy(state())
    assert torchops.explain(*spelling(trainer, x), quiet=True).backward
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: torch.neg(t, out=t),
        lambda t: F.relu(t, inplace=True),
        lambda t: setattr(t, "data", 2 * t),
        lambda t: t.__ior__(8),
        lambda t: torch._foreach_neg_([t]),
        lambda t: torch.ops.aten.mul_.Tensor(t, t),
    ],
)
def test_a_real_tensor_is_not_written_to(write):
    t = torch.tensor([-1, 2])
    torchops.explain(lambda x: write(t), torch.ones(2), quiet=True)
    assert t.tolist() == [-1, 2]


@pytest.mark.parametrize(
    "update",
    [
        lambda x, state: F.batch_norm(x, *state, training=True),
        lambda x, state: F.instance_norm(x, *state),
        lambda x, state: torch.native_batch_norm(x, None, None, *state, True, 0.1, 1e-5),
        lambda x, state: F.embedding(torch.tensor([0, 1]), state, max_norm=0.5),
    ],
)
def test_a_function_whose_name_hides_its_write_changes_nothing(update):
    x, state = torch.randn(4, 3, 5), torch.ones(2, 3)
    torchops.explain(lambda _: update(x, state), torch.ones(2), quiet=True)
    assert state.eq(1).all()


def test_a_value_from_before_a_write_is_not_read():
    def model(x):
        lengths = torch.zeros(2, dtype=torch.int64)
        lengths[0] = 3
        return x[: int(lengths.sum())]

    with pytest.raises(RuntimeError, match="computes no values"):
        torchops.explain(model, torch.ones(4))


def test_a_weight_that_a_function_reaches_by_itself_is_planned_for_and_gets_no_gradient():
    w = torch.ones(3, 3, requires_grad=True)
    weights = SimpleNamespace(w=w)
    plan = torchops.explain(lambda x: weights.w.amax().backward(), torch.ones(3), quiet=True)
    assert plan["dx"] in plan.backward
    assert w.grad is None


def test_an_iterator_is_not_set_back_behind_its_source():
    class Batches:
        def __init__(self):
            self.source, self.drawn = itertools.count(), 0

        def __iter__(self):
            return self

        def __next__(self):
            assert next(self.source) == self.drawn
            self.drawn += 1

    batches = Batches()
    torchops.explain(lambda: next(batches), quiet=True)
    next(batches)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_a_scripted_module_is_left_as_it_was():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    before = copy.deepcopy(model.state_dict())
    assert torchops.explain(model, torch.randn(5, 4), quiet=True).backward
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_torch_func_takes_real_tensors_and_a_module_gets_its_own_back():
    model, x = nn.Linear(4, 2), torch.randn(5, 3, 4)
    hidden, weight = SimpleNamespace(within=SimpleNamespace(model=model)), model.weight
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    gradient = torch.func.grad(lambda p, t: torch.func.functional_call(hidden.within.model, p, t).amax())
    per_sample = torch.vmap(gradient, in_dims=(None, 0))
    with logged() as calls, torchops.override():
        per_sample(parameters, x)
    expected = [f"{call.operator} {call.shapes}" for call in calls if call.operator in ("addmm", "amax")]
    assert results(lambda: per_sample(parameters, x)) == expected
    assert results(lambda p: per_sample(p, x), parameters) == results(per_sample, parameters, x)
    assert model.weight is weight


def test_an_input_that_was_computed_may_be_written_to():
    x = 2 * torch.ones(3, requires_grad=True)
    assert torchops.explain(lambda t: t.relu_().amax(), x, quiet=True).backward


def test_a_write_spoils_only_a_gradient_that_was_asked_for():
    assert results(lambda x: x.exp().add_(1).amax(), torch.ones(3)) == ["amax float32 [3]"]


@pytest.mark.parametrize(
    "select",
    [
        lambda x, n: x[n > 0],
        lambda x, n: x[torch.where(n)[0]],
        lambda x, n: F.one_hot(n).float(),
        lambda x, n: x[: int(torch.tensor(2, device=x.device))],
    ],
)
def test_known_indices_give_a_result_its_shape(select):
    x, n = torch.ones(3, 5), torch.tensor([3, 0, 1])
    assert results(lambda *inputs: select(*inputs).amax(), x, n)[-1] == f"amax float32 {list(select(x, n).shape)}"


@pytest.mark.parametrize("read", [lambda x: x[x > 0], lambda x: x.detach().numpy(), lambda x: f"{x.sum():.2f}"])
def test_every_way_to_need_a_value_gets_one_message(read):
    with pytest.raises(RuntimeError, match="computes no values"):
        torchops.explain(read, torch.ones(3))


def test_code_may_name_a_gpu_that_is_not_present():
    ids = torch.arange(3)

    def step():
        return torch.eye(3, device="cuda")[ids.to("cuda")][ids.cuda()].amax()

    assert results(step, device="H100") == ["amax float32 [3, 3]"]


def test_what_cannot_be_explained_is_refused_in_plain_words():
    with pytest.raises(ValueError, match="cannot follow sparse"):
        torchops.explain(torch.matmul, torch.eye(3).to_sparse(), torch.eye(3))
    with pytest.raises(TypeError, match="but got a Tensor"):
        torchops.explain(torch.eye(3))
