"""Programs that can tell a careless switch from stock. The right result is stock's in each."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from layouts import make
from processes import fresh
from switching import Stop
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchops
from torchops.switch.log import logged


def assert_as_stock(program):
    """`program` takes the context manager that switches."""
    results = []
    for switch in (torchops.override, nullcontext):
        torch.manual_seed(0)
        results.append(program(switch))
    torch.testing.assert_close(*results)


def test_export_under_the_switch_leaves_later_compiles_and_the_cache_right(tmp_path):
    for scenario in ("export_then_compile", "compile_without_torchops"):
        fresh(scenario, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("setting", ["all", "amax", "afterwards"])
def test_dynamic_shapes(setting):
    fresh("dynamic_shapes", setting)


@pytest.mark.parametrize("key", ["CPU", "Autograd"])
def test_another_library_comes_and_goes(key):
    fresh("another_library", key)


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
def test_another_library_rebuilds_its_kernel_over_ours(key):
    fresh("another_library_rebuilds", key)


def test_no_operator_gains_a_dispatch_key():
    fresh("dispatch_table")


@pytest.mark.parametrize("observer", [nullcontext, lambda: FlopCounterMode(display=False)], ids=["plain", "counted"])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointing_across_the_switch(device, observer, backward_inside):
    def program(switch):
        layer = torch.nn.Linear(64, 64, bias=False, device=device, dtype=torch.float64)
        x, y = make((65536, 64), device=device).requires_grad_(), make((3, 1, 64, 64), device=device).requires_grad_()
        with switch(), observer():
            out = checkpoint(lambda a, b: (layer(a)[:128].view(2, 64, 64) @ b).amax(-1), x, y, use_reentrant=False)
        with switch() if backward_inside else nullcontext():
            return torch.autograd.grad(out.square().sum(), (x, y, layer.weight))

    assert_as_stock(program)


def test_checkpointed_products_still_get_our_kernels(device):
    x, y = (make(shape, torch.float32, device).requires_grad_() for shape in ((50000, 3, 3), (3, 3)))
    with torchops.override(), logged() as calls:
        out = checkpoint(lambda a, b: a.bmm(b.expand_as(a)), x, y, use_reentrant=False)
    assert out.grad_fn.name() == "BmmBackward0"
    assert [(call.operator, call.rerouted) for call in calls] == [("bmm", True)]


def test_a_backward_may_write_to_a_means_gradient(device):
    dense = torch.ones(2, requires_grad=True).mean().grad_fn(torch.ones(())).stride(0) != 0

    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            # A torch that hands over a view needs the clone itself.
            grad = grad if dense else grad.clone()
            grad[ctx.saved_tensors[0] < 0] = 0
            return grad

    x = make((2048, 2048), torch.float32, device).requires_grad_()
    want = (x.detach() >= 0) / x.numel()
    for mean, switch in ((torchops.mean, nullcontext), (torch.mean, torchops.override)):
        with switch():
            assert torch.equal(torch.autograd.grad(mean(Masked.apply(x)), x, create_graph=True)[0], want)
            assert torch.equal(torch.autograd.grad(mean(Masked.apply(x)), x)[0], want)


@pytest.mark.parametrize(
    "function",
    [
        lambda ns, w: ns.amax(w.sqrt()),
        lambda ns, w: ns.nansum(w.sqrt()),
        lambda ns, w: ns.sum(w.sqrt()),
        lambda ns, w: ns.mean(w.sqrt()),
        lambda ns, w: ns.matmul(w.sqrt().expand(2, 3, 3), w.view(1, 3, 1).expand(4, 1, 3, 1)),
        lambda ns, w: getattr(ns, "linalg", ns).solve_triangular((w + 1).diag(), w.sqrt()[:, None], upper=True),
    ],
)
def test_a_missing_gradient_stays_missing(device, function):
    for namespace, switch in ((torchops, nullcontext), (torch, torchops.override)):
        w = torch.zeros(3, device=device, requires_grad=True)
        with switch():
            assert torch.autograd.grad(Stop.apply(function(namespace, w)).sum() + w.sum(), w)[0].tolist() == [1, 1, 1]
            Stop.apply(function(namespace, w)).sum().backward()
        assert w.grad is None


def test_hooks_that_change_what_is_saved(device):
    def lossy():
        return saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float())

    def program(switch):
        x = make((8, 100), torch.float32, device).requires_grad_()
        with switch(), lossy():
            return torch.autograd.grad(x.amax(1).sum(), x)

    assert_as_stock(program)
    x = make((8, 100), torch.float32, device).requires_grad_()
    with lossy(), pytest.raises(RuntimeError, match="must give back integer tensors unchanged"):
        torchops.amax(x, 1).sum().backward()


@pytest.mark.parametrize(
    "unpack", [lambda t: t.double(), lambda t: t[..., :1], lambda t: t.flatten()[:2], lambda t: t.to("meta")]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torchops.amax(x, 1),
        lambda x: torchops.nansum(x, 1),
        lambda x: torchops.matmul(x, x),
        lambda x: torchops.linear(x, x, x[0]),
        lambda x: torchops.solve_triangular(x, x, upper=True),
    ],
)
def test_by_name_what_hooks_give_back_is_checked(device, function, unpack):
    x = make((100, 100), torch.bfloat16, device).requires_grad_()
    with saved_tensors_hooks(lambda t: t, unpack), pytest.raises(RuntimeError, match="torchops"):
        function(x).sum().backward()


@pytest.mark.parametrize(
    "change", [lambda t: t.data.bfloat16(), lambda t: torch.randn_like(t.data)], ids=["cast", "swap"]
)
@pytest.mark.parametrize("which", [0, 1], ids=["x", "y"])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("linear", [(4, 4, 4), (4, 4)]),
        ("linear", [(4, 4), (4, 4)]),
        ("matmul", [(4, 4), (4, 4)]),
        ("matmul", [(4,), (4, 4)]),
        ("matmul", [(4, 4, 4), (4, 4)]),
        ("matmul", [(4, 4), (4, 4, 4)]),
        ("matmul", [(4, 1, 4, 4), (4, 4, 4)]),
        ("bmm", [(4, 4, 4), (4, 4, 4)]),
    ],
)
def test_replacing_data_between_forward_and_backward(device, name, shapes, which, change):
    def gradient(function, switch):
        torch.manual_seed(0)
        operands = [make(shape, torch.float32, device, "heads").requires_grad_() for shape in shapes]
        with switch():
            out = function(*operands)
            operands[which].data = change(operands[which])
            try:
                return torch.autograd.grad(out.square().sum(), operands[1 - which])
            except RuntimeError:
                return "refused"

    stock = getattr(F if name == "linear" else torch, name)
    want = gradient(stock, nullcontext)
    for got in (gradient(stock, torchops.override), gradient(getattr(torchops, name), nullcontext)):
        assert got == want if "refused" in (got, want) else torch.allclose(got[0], want[0], atol=1e-4)


def overwritten(t):
    t.data.mul_(2)


def freed(t):
    t.untyped_storage().resize_(0)


@pytest.mark.parametrize("write", [lambda t: t.detach().zero_(), overwritten, freed], ids=["in place", "data", "freed"])
@pytest.mark.parametrize(
    ("operator", "function", "shapes"),
    [
        ("matmul", lambda q, cache: q @ cache[:, :, :512].mT, [(4, 8, 16, 64), (4, 1, 520, 64)]),
        ("einsum", lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k), [(16, 64, 6, 128), (16, 96, 6, 128)]),
        ("linear", lambda w, h: F.linear(h.transpose(0, 1), w), [(3, 3), (400, 500, 3)]),
        ("matmul", lambda w, p: w @ p, [(4, 4), (50000, 4, 4)]),
    ],
)
def test_a_write_does_not_reach_the_backward_where_stock_saves_a_copy(gpu_rules, operator, function, shapes, write):
    def program(switch):
        x, y = (make(shape, device=gpu_rules).requires_grad_() for shape in shapes)
        written = y.clone()
        with switch(), logged() as calls:
            out = function(x, written)
        assert {call.operator for call in calls if call.rerouted} == (set() if switch is nullcontext else {operator})
        write(written)
        return torch.autograd.grad(out.sin().sum(), (x, y))

    assert_as_stock(program)


def test_a_residual_may_be_added_in_place(gpu_rules):
    def program(switch):
        layer = torch.nn.Linear(3, 3, device=gpu_rules, dtype=torch.float64)
        h = make((400, 500, 3), device=gpu_rules).transpose(0, 1)
        with switch():
            h += layer(h)
        return torch.autograd.grad(h.sin().sum(), layer.weight)

    assert_as_stock(program)


def test_a_saved_copy_is_not_expanded_and_has_a_second_derivative(device):
    def program(switch):
        q, k = (make(shape, device=device).requires_grad_() for shape in ((4, 8, 16, 64), (4, 1, 64, 512)))
        with switch():
            (dq,) = torch.autograd.grad((q @ k.expand(4, 8, 64, 512)).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), (q, k))

    assert_as_stock(program)
    q, k = make((4, 8, 16, 64), device=device).requires_grad_(), make((4, 1, 64, 512), device=device)
    for given in (k, k.expand(4, 8, 64, 512)):
        assert torchops.explain(torch.matmul, q, given, quiet=True)["saved"].copied_bytes == k.nbytes


@pytest.mark.parametrize("wants", [(True, True), (False, True)])
def test_solve_keeps_its_matrices(gpu_rules, wants):
    def program(switch):
        a = (make((50, 4, 4), device=gpu_rules) + 9 * torch.eye(4, device=gpu_rules)).requires_grad_(wants[0])
        b = make((50, 4, 2), device=gpu_rules).requires_grad_()
        with switch():
            x = torch.linalg.solve(a, b)
        overwritten(a)
        return torch.autograd.grad(x.sin().sum(), [t for t in (a, b) if t.requires_grad])

    assert_as_stock(program)


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.linalg.solve(a, b[..., 0]),
        lambda a, b: torch.linalg.solve(a, b.mT, left=False),
        lambda a, b: torch.triangular_solve(b, a)[1],
        lambda a, b: torch.linalg.solve_triangular(a.mH, b, upper=True),
        lambda a, b: torch.linalg.solve_triangular(a.mH, b.mT, upper=True, left=False),
        lambda a, b: torch.linalg.solve_triangular(a[0].mH, b, upper=True),
    ],
)
def test_a_solution_is_no_view_and_lies_as_torchs_does(gpu_rules, function):
    def program(switch):
        a = make((5, 4, 4), torch.complex128, gpu_rules) + 9 * torch.eye(4, device=gpu_rules)
        b = make((5, 4, 2), torch.complex128, gpu_rules).requires_grad_()
        with switch(), logged() as calls:
            x = function(a, b).detach_()
        assert switch is nullcontext or any(call.rerouted for call in calls)
        return x, x.stride()

    assert_as_stock(program)


def test_a_saved_operand_whose_memory_was_freed_is_refused(device):
    h, w = make((30, 20, 8), device=device).transpose(0, 1), make((8, 8), device=device).requires_grad_()
    out = torchops.linear(h, w)
    freed(h)
    with pytest.raises(RuntimeError, match="has been freed"):
        out.sum().backward()


def test_operands_whose_writes_cannot_be_seen():
    def program(switch):
        x, array = make((3, 2, 4, 4)).requires_grad_(), make((2, 4, 4)).numpy()
        with torch.inference_mode():
            frozen = make((2, 4, 4))
        with switch():
            out = x @ torch.from_numpy(array) + x @ frozen
        array[:] = 0
        return torch.autograd.grad(out.sum(), x)

    assert_as_stock(program)


@pytest.mark.parametrize("layout", ["transposed", "heads", "reversed"])
@pytest.mark.parametrize("shapes", [((2, 3, 4, 4), (3, 4, 4)), ((3, 4, 4), (4, 4)), ((4, 4), (3, 4, 4))])
def test_a_gradient_that_stock_makes_contiguous_can_be_viewed(device, shapes, layout):
    def contiguous(switch):
        operands = [make(shape, device=device, layout=layout).requires_grad_() for shape in shapes]
        with switch():
            return [g.is_contiguous() for g in torch.autograd.grad(torch.matmul(*operands).sin().sum(), operands)]

    assert all(
        ours or not stock for ours, stock in zip(contiguous(torchops.override), contiguous(nullcontext), strict=True)
    )


def test_sparse_incoming_gradients(device):
    def program(switch):
        x, y = (make(shape, device=device).requires_grad_() for shape in ((3, 1, 4, 4), (2, 4, 4)))
        with switch():
            loss = x.max().gather(0, x.new_zeros((), dtype=torch.long), sparse_grad=True) + (x @ y).sum()
            return torch.autograd.grad(loss, (x, y))

    assert_as_stock(program)


def test_onnx_export_under_the_switch():
    class Count(torch.nn.Module):
        def forward(self, x):
            return (x > 0).sum(1)

    x = torch.randn(3, 4)
    with torchops.override():
        program = torch.onnx.export(Count().eval(), (x,), dynamo=True, verbose=False)
    assert torch.equal(program(x)[0], Count()(x))
