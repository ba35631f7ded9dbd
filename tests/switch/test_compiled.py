"""The switch under torch.compile: what it swaps, what it leaves, and that the compiler works as it did."""

import operator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layouts import make, meta
from oracle import with_gradients
from processes import fresh
from switching import compiled_verdict, operators_run, swapped
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchops
from torchops.switch.log import logged

# Large enough to be worth a swap on a GPU, and broadcast, which is worth one on the CPU.
SHAPES = [(300, 1, 3, 3), (200, 3, 3)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def operands(device, dtype=torch.float64):
    return [make(shape, dtype, device) for shape in SHAPES]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (operator.matmul, "matmul"),
        (lambda x, y: x.matmul(y), "matmul"),
        (lambda x, y: torch.matmul(input=x, other=y), "matmul"),
        (lambda x, y: torch.linalg.matmul(x, y), "matmul"),
        (lambda x, y: torch.bmm(x[0].expand(60000, 3, 3), y.repeat(300, 1, 1)), "bmm"),
        (
            lambda x, y: torch.linalg.solve_triangular(x, y, upper=True, left=False, unitriangular=True),
            "triangular_solve",
        ),
    ],
)
def test_spellings(device, function, name):
    assert swapped(lambda x, y: function(x, y), *operands(device)) == [name]


def test_what_is_left_to_inductor(device):
    x, y = operands(device)
    dense = make((512, 512), device=device)
    assert swapped(lambda t: F.linear(t @ t, t, t[0]).amax(1).sum(), dense) == []
    assert swapped(lambda t: F.linear(t.view(8, 64, 512).transpose(0, 1), t), dense.clone().requires_grad_()) == []
    assert swapped(lambda a, b: torch.matmul(a, b, out=a.new_empty(300, 200, 3, 3)), x, y) == []
    assert swapped(lambda a, b: torch.vmap(lambda t: t @ b)(a[None]), x, y) == []
    assert swapped(lambda a, b: a @ b, x, y, only="solves") == []


def test_estimates_for_an_h100():
    def taken(x, y, transpose_y=False):
        return compiled_verdict("linear" if transpose_y else "matmul", x.requires_grad_(), y.requires_grad_())[0]

    assert taken(meta(1196, 299, 32), meta(1196, 299, 32).mT)
    assert not taken(meta(8, 1024, 768), meta(50257, 768), True)
    assert taken(meta(100000, 4, 4, dtype=torch.float32), meta(100000, 4, 1, dtype=torch.float32))
    assert not taken(meta(8, 1024, 768), meta(3072, 768), True)
    assert not taken(meta(64, 512, 1024).transpose(0, 1), meta(1024, 1024))


@pytest.mark.cuda
def test_attention_is_left_for_inductor_to_fuse():
    q, k, v = make((3, 4096, 49, 32), torch.float32, "cuda")
    with logged() as calls:
        assert (
            swapped(
                lambda q, k, v: (q[..., :3, :3] @ k[..., :3, :3].mT / 4).softmax(-1) @ v[..., :3, :3],
                *(t.repeat(16, 1, 1) for t in (q, k, v)),
            )
            == []
        )
    assert {call.reason for call in calls if call.compiled} == {"Inductor fuses attention"}


def test_checkpointed_regions(device):
    x, y = (t.requires_grad_() for t in operands(device))
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])

    def function(a, b, **options):
        return checkpoint(lambda c, d: (c @ d).sin(), a, b, use_reentrant=False, **options)

    assert swapped(function, x, y) == ["matmul"]
    with torchops.override(), logged() as calls:
        grad = torch.randn_like(x @ y)
        for wrapped in (function, partial(function, context_fn=policy)):
            got = with_gradients(torch.compile(wrapped, fullgraph=True), [x, y], grad)
            torch.testing.assert_close(got, with_gradients(lambda a, b: (a @ b).sin(), [x, y], grad))
    assert [call.calls for call in calls if call.compiled] == [1]


def test_an_operand_that_is_written_later_is_left_alone(device):
    def function(x, y):
        h = x.expand(300, 200, 3, 3).mul(1).transpose(0, 1)
        h += h @ y[:, None]
        return h

    inputs, grad = operands(device), make((200, 300, 3, 3), device=device)
    with torchops.override():
        got = with_gradients(torch.compile(function, fullgraph=True), inputs, grad)
    torch.testing.assert_close(got, with_gradients(function, inputs, grad))


def test_a_function_keeps_what_it_was_compiled_with(device):
    inputs = operands(device)
    before, during = torch.compile(lambda x, y: x @ y), torch.compile(lambda x, y: x.matmul(y))
    before(*inputs)
    with torchops.override(), ThreadPoolExecutor(1) as pool:
        pool.submit(during, *inputs).result()
    assert operators_run(during, *inputs) == {"matmul"}
    with torchops.override("matmul"), torch.compiler.set_stance("fail_on_recompile"):
        assert operators_run(before, *inputs) == set()


def test_dynamic_shapes_autocast_and_the_users_own_passes(device):
    passes = []

    def function(x, y):
        with torch.autocast(device, torch.bfloat16):
            return x @ y.mT

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    config = torch._inductor.config.patch(
        pre_grad_custom_pass=lambda graph: passes.append(str(graph)), force_disable_caches=True
    )
    with torchops.override(), config, logged() as calls:
        for size in (300, 301, 50, 7):
            inputs = [torch.randint(-2, 3, shape, device=device).float() for shape in ((size, 1, 3, 4), (200, 5, 4))]
            grad = torch.randint(-1, 2, (size, 200, 3, 5), device=device).bfloat16()
            got = with_gradients(compiled, inputs, grad)
            want = with_gradients(lambda x, y: x @ y.mT, inputs, grad.float())
            assert all(torch.equal(a.bfloat16(), b.bfloat16()) for a, b in zip(got, want, strict=True))
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)
    assert [call.rerouted for call in calls if call.compiled] == [True]
    assert len(passes) == 1


@pytest.mark.cuda
def test_reduce_overhead():
    compiled = torch.compile(lambda x, y: (x @ y).sin(), mode="reduce-overhead")
    with torchops.override(), logged() as calls:
        for _ in range(4):
            inputs, grad = operands("cuda"), make((300, 200, 3, 3), device="cuda")
            torch.compiler.cudagraph_mark_step_begin()
            got = [t.clone() for t in with_gradients(compiled, inputs, grad)]
            torch.testing.assert_close(got, with_gradients(lambda x, y: (x @ y).sin(), inputs, grad))
    assert [call.rerouted for call in calls if call.compiled] == [True]
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_a_stock_graph(strict):
    class Product(torch.nn.Module):
        def forward(self, x, y):
            return (x @ y).amax(-1)

    with torchops.override():
        program = torch.export.export(Product(), tuple(operands("cpu")), strict=strict)
        assert "torchops" not in str(program.graph) + str(program.run_decompositions().graph)


def test_caches_are_kept_apart(tmp_path):
    cases = ["a:off:torch", "a:on:torch", "a:amax:torch", "b:on:torch", "a:off:torchops", "b:off:torchops"]
    output = fresh("cache_outcomes", *cases, cases[1], cases[-1], TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert output.startswith("miss " * len(cases) + "hit hit")
