"""Every operator under torch's machinery: autograd checks, compile, autocast, streams and graphs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from layouts import make
from oracle import with_gradients
from samples import CASES, REGISTERED
from torch.autograd import gradcheck, gradgradcheck

import torchops
from torchops.ops.declaration import OPERATORS

ops = torch.ops.torchops
CAST_ON_THE_CPU = {"cholesky_ex", "cholesky_solve", "cholesky_inverse", "inv_ex", "qr", "lstsq"}
CAST_ON_THE_CPU |= {"eigh", "eigvalsh", "svd", "svdvals", "eig", "eigvals"}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float64, "stepped"), (torch.complex128, "adjoint")], ids=str)
def test_gradcheck(device, case, dtype, layout):
    inputs = case.inputs(device, dtype if case.complex else torch.float64, layout)
    checks = {"check_batched_grad": True, "fast_mode": device == "cuda"}
    # With a conjugate view the batched forward check fails inside torch, for torch.matmul too.
    batched = layout != "adjoint"
    assert gradcheck(case.ours, inputs, check_forward_ad=True, check_batched_forward_grad=batched, **checks)
    assert gradgradcheck(case.ours, inputs, check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(device, name):
    if name in ("sum_grad", "mean_grad") and torch.__version__.startswith("2.12."):
        pytest.skip("this torch cannot differentiate a compiled function whose result is a broadcast view")
    shapes, rest = REGISTERED[name]
    tensors = [make(shape, torch.float32, device, "transposed").requires_grad_() for shape in shapes]
    assert set(torch.library.opcheck(getattr(ops, name).default, (*tensors, *rest)).values()) == {"SUCCESS"}


def test_compile_with_dynamic_shapes(device):
    def everything(side, inputs):
        return [getattr(case, side)(*tensors) for case, tensors in zip(CASES.values(), inputs, strict=True)]

    def step(function, inputs):
        outs = function(inputs)
        return outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), [t for group in inputs for t in group])

    torch.compiler.reset()
    compiled = torch.compile(partial(everything, "ours"), fullgraph=True, dynamic=True)
    for growth, stance in ((1, "default"), (2, "fail_on_recompile")):
        cases = [
            replace(c, shapes=[[n if n == 1 else n * growth for n in shape] for shape in c.shapes])
            for c in CASES.values()
        ]
        inputs = [[t.detach().clone().requires_grad_() for t in case.inputs(device)] for case in cases]
        with torch.compiler.set_stance(stance):
            got = step(compiled, inputs)
        torch.testing.assert_close(got, step(partial(everything, "stock"), inputs))


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, case, dtype, given):
    inputs = case.inputs(device, given)
    is_cast = device == "cpu" and case.operator in CAST_ON_THE_CPU
    if not case.half and given != torch.float32 and not is_cast:
        pytest.skip("torch takes no half types here")
    if case.operator == "pinv":
        pytest.skip("torch lets autocast into the product that it ends with, and we do not")

    def run(f):
        with torch.autocast(device, dtype):
            out = f(*inputs)
        return out, *torch.autograd.grad(out, inputs, torch.ones_like(out))

    torch.testing.assert_close(run(case.ours), run(case.stock), rtol=3e-2, atol=3e-2)


@every_case
def test_inference_mode(device, case):
    inputs = case.inputs(device)
    with torch.inference_mode():
        torch.testing.assert_close(case.ours(*inputs), case.stock(*inputs))
        torch.testing.assert_close(case.ours(*(t.clone() for t in inputs)), case.stock(*inputs))


@pytest.mark.cuda
@every_case
@pytest.mark.parametrize("routes", ["auto", "vendor"])
def test_graph_replay_on_a_side_stream_gives_the_same_bits(case, routes):
    """Capture fails if anything waits for the host or runs on another stream."""
    if routes == "vendor" and OPERATORS[case.operator].family in ("decompositions", "vectors"):
        pytest.skip("torch's own decompositions may wait for the host")
    inputs = [t.detach() for t in case.inputs("cuda", torch.float32)]
    grad = torch.randn_like(case.stock(*inputs))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torchops.routes(routes):
        with torch.cuda.stream(stream):
            with_gradients(case.ours, inputs, grad)
        with torch.cuda.graph(graph, stream=stream):
            captured = with_gradients(case.ours, inputs, grad)
        for t in inputs:
            t.normal_()
        graph.replay()
        torch.testing.assert_close(captured, with_gradients(case.ours, inputs, grad), rtol=0, atol=0)
