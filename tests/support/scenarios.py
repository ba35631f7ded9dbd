"""Programs whose outcome depends on what their process did before: `python scenarios.py NAME [ARGUMENTS]`."""

import os
import signal
import sys
import threading

import torch
from torch._dynamo.utils import counters


def assert_compiled_step_is_right():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(5, 5), torch.randn(5, 5, 5, requires_grad=True)
    leaves = [x, *layer.parameters()]
    got, want = (torch.autograd.grad(f(x).square().sum(), leaves) for f in (torch.compile(layer), layer))
    torch.testing.assert_close(got, want)


def export_then_compile():
    import torchops

    with torchops.override():
        program = torch.export.export(torch.nn.Linear(5, 6), (torch.randn(2, 3, 5),))
    assert "torchops" not in str(program.graph)
    assert_compiled_step_is_right()


def fork_after_import():
    import torchops

    torchops.enable()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int(torch.ones(2**20).sum() != 2**20))
    assert os.waitpid(child, 0)[1] == 0


def compile_without_torchops():
    assert_compiled_step_is_right()
    assert "torchops" not in sys.modules


def dynamic_shapes(setting):
    import torchops

    if setting == "afterwards":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        with torchops.override():
            pass
    else:
        torchops.enable(None if setting == "all" else setting)
    w = torch.randn(4, 4)

    class Product(torch.nn.Module):
        def forward(self, x):
            return x @ w

    def graphs(function, sizes):
        torch.compiler.reset()
        before = counters["stats"]["unique_graphs"]
        for size in sizes:
            x = torch.randn(size, 3, 4)
            torch.testing.assert_close(function(x), x @ w)
        return counters["stats"]["unique_graphs"] - before

    assert graphs(torch.compile(Product()), (5, 6, 7, 8)) == 2
    assert graphs(torch.compile(Product(), dynamic=True), (5, 6, 7, 8)) == 1
    program = torch.export.export(Product(), (torch.randn(5, 3, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert graphs(program.module(), (2, 9)) == 0
    x, keep = torch.randn(6, 3, 4), torch.arange(6) % 2 == 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(torch.compile(lambda: x[keep] @ w, fullgraph=True)(), x[keep] @ w)


def another_library(key):
    import torchops

    x = torch.eye(2)
    other = torch.library.Library("aten", "IMPL")
    other.impl("mm", lambda a, b: torch.full((2, 2), 7.0), key)
    with torchops.override():
        assert (x @ x).sum() == 28
        other._destroy()
        assert torch.equal(x @ x, x)
    assert torch.equal(x @ x, x)


def another_library_rebuilds(key):
    """Each time, the other library keeps whatever was on top as the kernel that it passes calls on to."""
    import torchops

    x, calls = torch.eye(2).repeat(3, 1, 1), []

    def register():
        below, library = torch.library.get_kernel("aten::bmm", key), torch.library.Library("aten", "IMPL")
        library.impl("bmm", lambda keys, *args: calls.append(1) or below.call_boxed(keys, *args), key, with_keyset=True)
        return library

    other = register()
    with torchops.override():
        assert torch.equal(x.bmm(x), x)
    for switched in ((), None, ()):
        other._destroy()
        other = register()
        with torchops.override(switched):
            assert torch.equal(x.bmm(x), x)
    assert len(calls) == 4


def import_alone():
    compile_with_inductor = torch._TorchCompileInductorWrapper.__call__
    import torchops

    torchops.explain(torchops.matmul, torch.ones(2, 2), torch.ones(2, 2), quiet=True)
    with torchops.override(()):
        assert torch._TorchCompileInductorWrapper.__call__ is compile_with_inductor
    assert torch.compiler.config.cache_key_tag == ""
    assert "torch._inductor.compile_fx" not in sys.modules


def without_an_operator():
    del torch.cholesky, torch.inverse
    import torchops

    x, y = torch.ones(3, 1, 4, 4), torch.ones(2, 4, 4, requires_grad=True)
    with torchops.override():
        assert "torchops" in (x @ y).grad_fn.name()


def dispatch_table():
    import torchops

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]

    def keys():
        lines = {name: torch._C._dispatch_dump(name).splitlines() for name in names}
        return {name: {line.split(":")[0] for line in dump if "(inactive)" not in line} for name, dump in lines.items()}

    before = keys()
    with torchops.override():
        assert "the torchops switch" in torch._C._dispatch_dump("aten::matmul")
        assert keys() == before


def cache_outcomes(*cases):
    """For each of `BUILD:SWITCH:CALLED`, compiles a training step and prints whether a cache served any of it."""
    import torchops

    x, y = torch.randn(3, 1, 4, 4, requires_grad=True), torch.randn(2, 4, 4, requires_grad=True)
    for case in cases:
        torchops._library.BUILD["id"], switch, called = case.split(":")
        torch.compiler.config.cache_key_tag = ""
        matmul = {"torch": torch.matmul, "torchops": torchops.matmul}[called]
        torch.compiler.reset()
        counters.clear()
        with torchops.override({"on": None, "off": ()}.get(switch, switch)):
            out = torch.compile(lambda a, b, matmul=matmul: matmul(a, b))(x, y)
        torch.autograd.grad(out, (x, y), torch.ones_like(out))
        hits = counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"]
        print("hit" if hits else "miss", end=" ")


def tf32_forbidden_by_the_environment():
    import torchops

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    x, y = torch.randn(500, 49, 32, device="cuda"), torch.randn(500, 32, 49, device="cuda")
    want = x.double() @ y.double()
    for routes in ("auto", "dmma", "vendor"):
        with torchops.routes(routes):
            assert (torchops.matmul(x, y) - want).norm() < 1e-6 * want.norm()


def fake_process_group():
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from torchops.distributed import reduce

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    x = torch.tensor([2.0, 7, 4], requires_grad=True)
    for group in (None, dist.new_group([1, 3])):
        assert reduce(x, 1, group=group).tolist() == [2, 7, 4]
        assert reduce(x, 3, group=group).tolist() == [0, 0, 0]
    assert torch.autograd.grad(reduce(x, 1).sum(), x)[0].tolist() == [1, 1, 1]
    for _ in range(20):
        torch.full((3,), 7.0)  # which the next allocation may get
        assert torch.autograd.grad(reduce(x, 3).sum(), x)[0].tolist() == [0, 0, 0]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
