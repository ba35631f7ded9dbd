"""Replacing `torch.` by `torchops.` is the whole edit, whatever the tensors are and whoever traces the model."""

import io
from functools import partial

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchops

ops = torch.ops.torchops


class Model(torch.nn.Module):
    def __init__(self, namespace):
        super().__init__()
        torch.manual_seed(0)
        self.ns, self.w = namespace, torch.nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        ns, w = self.ns, self.w
        h = getattr(ns, "linear", F.linear)(ns.bmm(ns.matmul(x, w), x), w, w[0])
        square = ns.addmm(w, ns.amax(h, 0), ns.amin(h, 1)) if ns is ops else ns.mm(ns.amax(h, 0), ns.amin(h, 1))
        return ns.sum(square, 1) + ns.mean(h) + ns.max(h) - ns.min(h) + ns.mean(h, (0, 1)) + ns.sum(h)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_operands(device, convert, mode):
    x, y = torch.randn(2, 4, 4, device=device)
    with mode():
        sparse = convert(x)
        torch.testing.assert_close(torchops.matmul(sparse, y), x @ y)
        torch.testing.assert_close(torchops.mm(sparse, y), x @ y)
        torch.testing.assert_close(torchops.addmm(y, sparse, y, alpha=2), y + 2 * x @ y)
        torch.testing.assert_close(torchops.sum(sparse), x.sum())
    torch.testing.assert_close(ops.matmul(convert(x), y), x @ y)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_operands(layout):
    parts, w = [torch.randn(2, 4), torch.randn(3, 4)], torch.randn(5, 4)
    nested = torch.nested.nested_tensor(parts, layout=layout)
    for linear in (torchops.linear, ops.linear):
        torch.testing.assert_close(linear(nested, w).unbind(), [part @ w.T for part in parts])
    torch.testing.assert_close(torchops.sum(nested, -1, True).unbind(), [part.sum(-1, True) for part in parts])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("namespace", [torchops, ops], ids=["functions", "operators"])
def test_a_subclass_with_its_own_dispatch(namespace, compiled):
    seen = []

    def function(t):
        return namespace.amax(namespace.matmul(t, t), 1)

    def keep(graph, inputs):
        seen.append(graph.code)
        return graph

    x, y = torch.randn(3, 3), torch.randn(3, 3)
    backend = aot_autograd(fw_compiler=keep)
    out = (torch.compile(function, backend=backend, fullgraph=True) if compiled else function)(TwoTensor(x, y))
    torch.testing.assert_close((out.a, out.b), ((x @ x).amax(1), (y @ y).amax(1)))
    assert ["torchops" in code for code in seen] == [False] * compiled


def test_our_own_signatures_hold_for_a_subclass():
    x = torch.eye(2)
    pair = TwoTensor(x, 2 * x)
    assert torchops.sum(pair, keepdim=True).b.tolist() == [[4]]
    assert torchops.solve_triangular(A=pair, B=pair, upper=True).b.tolist() == x.tolist()


def test_each_function_compiles_whole_by_itself():
    x = torch.randn(3, 3)
    calls = {name: [x] for name in ("sum", "mean", "nansum", "amax", "amin", "max", "min")}
    calls |= {"matmul": [x, x], "mm": [x, x], "linear": [x, x], "addmm": [x, x, x]}
    for name, args in calls.items():
        function = getattr(torchops, name)
        assert torch.equal(torch.compile(function, fullgraph=True, backend="eager")(*args), function(*args))


def test_a_subclass_of_plain_memory_keeps_our_operator():
    class Tagged(torch.Tensor):
        pass

    x = torch.full((2, 2), 1j).as_subclass(Tagged)
    assert torchops.nansum(x) == 4j  # which torch refuses


@pytest.mark.parametrize("namespace", [torchops, ops], ids=["functions", "operators"])
def test_symbolic_trace(namespace):
    model, x = Model(namespace), torch.randn(4, 4, 4)
    traced = torch.fx.symbolic_trace(model)
    assert "torchops" in traced.code
    assert torch.equal(traced(x), model(x))


@pytest.mark.parametrize(("namespace", "dynamo"), [(torchops, True), (ops, True), (torchops, False)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_export(namespace, dynamo):
    model, x = Model(namespace).eval(), torch.randn(4, 4, 4)
    file = io.BytesIO()
    program = torch.onnx.export(model, (x,), None if dynamo else file, input_names=["x"], dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString() if dynamo else file.getvalue())
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x), rtol=1e-4, atol=1e-3)


def test_a_selective_checkpoint_policy_names_our_operators():
    def flops(saved):
        x = torch.randn(4, 4, requires_grad=True)
        policy = partial(create_selective_checkpoint_contexts, saved)
        with FlopCounterMode(display=False) as counter:
            out = checkpoint(
                lambda t: torchops.amax(torchops.matmul(t, t).sin(), 1), x, use_reentrant=False, context_fn=policy
            )
            out.sum().backward()
        return counter.get_total_flops() // (2 * 4**3)

    assert (flops([ops.matmul.default, ops._reduce_with_record.default]), flops([torch.ops.aten.mm.default])) == (3, 4)
