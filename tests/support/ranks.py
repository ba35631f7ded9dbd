"""What each rank runs in test_distributed.py: `python ranks.py CHECK BACKEND RANK WORLD PORT`."""

import math
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from layouts import LAYOUTS, REPEATING
from oracle import with_gradients

from torchops.distributed import reduce

OPS = ["sum", "avg", "max", "min", "prod"]
DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.bool,
]


def single_process(op, stacked):
    if op == "avg":
        return (
            stacked.mean(0) if stacked.is_floating_point() else stacked.sum(0).div(len(stacked), rounding_mode="trunc")
        )
    return getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))(stacked, 0)


def values_and_gradients(device, members, root, group=None):
    """Small integers: they tie, include zeros, and are exact in every dtype."""
    mine, is_root = members.index(dist.get_rank()), dist.get_rank() == root
    layouts = [name for name in LAYOUTS if name not in REPEATING]
    for turn, (op, dtype) in enumerate(
        (op, dtype) for op in OPS for dtype in DTYPES if (op, dtype) != ("avg", torch.bool)
    ):
        torch.manual_seed(turn)
        everyone = torch.randint(-2, 4, (len(members), 5, 6, 7)).to(dtype)
        x = LAYOUTS[layouts[(turn + 3 * mine) % len(layouts)]](everyone[mine].to(device))
        before = x.clone()
        want = single_process(op, everyone.double() if dtype.is_floating_point else everyone.long()).to(dtype)
        torch.testing.assert_close(reduce(x, root, op, group).cpu(), want if is_root else torch.zeros_like(want))
        assert torch.equal(x, before)
        if dtype.is_floating_point:
            grad = torch.randn(7, 6, 5).to(dtype).permute(2, 1, 0)
            _, dx = with_gradients(
                lambda t, op=op: reduce(t, root, op, group), [x], (grad if is_root else grad * math.nan).to(device)
            )
            _, want_dx = with_gradients(lambda t, op=op: single_process(op, t), [everyone.double()], grad.double())
            torch.testing.assert_close(dx.cpu(), want_dx[mine].to(dtype))


def finite_differences(device, rank, world):
    torch.manual_seed(1)
    everyone, direction = torch.randn(2, world, 6, dtype=torch.float64, device=device)
    for op in OPS:
        x = everyone[rank].clone().requires_grad_()
        (dx,) = torch.autograd.grad(reduce(x, 0, op).square().sum(), x, create_graph=True)
        with torch.no_grad():
            ahead, behind = (reduce(x + step * direction[rank], 0, op).square().sum() for step in (1e-6, -1e-6))
            gap = dx @ direction[rank] - (ahead - behind) / 2e-6
        dist.all_reduce(gap)
        assert gap.abs() < 1e-6
        if op != "prod":
            want = torch.autograd.functional.hvp(
                lambda t, op=op: single_process(op, t).square().sum(), everyone, direction
            )[1]
            torch.testing.assert_close(torch.autograd.grad(dx, x, direction[rank])[0], want[rank])


def nans_and_overflow(device, rank, world):
    for dtype in DTYPES[:4]:
        x = torch.full((world + 1,), -math.inf, dtype=dtype, device=device)
        x[rank] = math.nan
        for op in (dist.ReduceOp.MAX, dist.ReduceOp.MIN):
            out, dx = with_gradients(lambda t, op=op: reduce(t, 0, op), [x], torch.ones_like(x))
            assert rank != 0 or (out[:-1].isnan().all() and out[-1] == -math.inf)
            assert dx[:-1].tolist() == [float(i == rank) for i in range(world)]
    out = reduce(torch.full((2,), 60000, dtype=torch.float16, device=device), 0, "avg")
    assert out.tolist() == [60000 if rank == 0 else 0] * 2


def products_at_the_ends_of_the_range(device, rank, world):
    tiny, inf, nan = 1.8e-231, math.inf, math.nan
    columns = [
        [tiny, tiny, 1],
        [1e300, 1e300, 1e-200],
        [inf, 2, -3],
        [nan, 2, 3],
        [inf, 0, 3],
        [5e-324, 1, -1],
        [0, 0, 2],
    ]
    everyone = [[*column, *[1] * world][:world] for column in columns]
    x = torch.tensor([column[rank] for column in everyone], dtype=torch.float64, device=device)
    _, dx = with_gradients(lambda t: reduce(t, 0, "prod"), [x], torch.ones_like(x))
    want = [math.prod(column[:rank] + column[rank + 1 :]) for column in everyone]
    torch.testing.assert_close(dx.cpu(), torch.tensor(want, dtype=torch.float64), rtol=1e-14, atol=0, equal_nan=True)


def groups_made_from_one_options_object(device, rank, world):
    options = dist.ProcessGroupNCCL.Options()
    for ranks, group in [(ranks, dist.new_group(ranks, pg_options=options)) for ranks in ([0, 1], [1], [0])]:
        for root in ranks if rank in ranks else ():
            assert reduce(torch.ones(1, device=device), root, group=group).item() == len(ranks) * (rank == root)


def dtensors(device, rank, world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    import torchops

    mesh = init_device_mesh(device, (world,))
    torch.manual_seed(0)
    x, w = torch.randn(2, 4, 4, device=device)
    want = with_gradients(lambda a, b: (a @ b).amax(1).sum(), [x, w], None)
    sharded = [distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(w, mesh, [Replicate()])]
    for ns in (torchops, torch.ops.torchops):
        got = with_gradients(lambda a, b, ns=ns: ns.sum(ns.amax(ns.matmul(a, b), 1)), sharded, None)
        torch.testing.assert_close([t.full_tensor() for t in got], list(want))
    with torch.inference_mode():
        torch.testing.assert_close(torchops.linear(*sharded).full_tensor(), x @ w.T)


def refusals(device, world):
    x = torch.ones(3, device=device)
    for call, message in [
        (lambda: reduce(x[:0], 0), "is empty"),
        (lambda: reduce(x, world), f"root {world} is not a global rank"),
        (lambda: reduce(x, -1), "root -1"),
        (lambda: reduce(x, 0, "median"), "op must be"),
        (lambda: reduce(x, 0, dist.ReduceOp.BAND), "op must be"),
        (lambda: reduce(x.bool(), 0, "avg"), "bool has no avg"),
        (lambda: reduce(x.cfloat(), 0), "x must be float16"),
        (lambda: torch.ops.torchops.reduce(x, 0, "sum", "nobody"), "no process group named 'nobody'"),
        (lambda: torch.ops.torchops.reduce_grad(None, x, 0, "max", "0"), "needs x"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


def known_answers(device, rank):
    x = torch.tensor([[2.0, 7, 4], [5, 3, 4]], device=device)[rank]
    for op, result, *gradients in [
        ("sum", [7, 10, 8], [1, 1, 1], [1, 1, 1]),
        ("avg", [3.5, 5, 4], [0.5] * 3, [0.5] * 3),
        ("max", [5, 7, 4], [0, 1, 0.5], [1, 0, 0.5]),
        ("min", [2, 3, 4], [1, 0, 0.5], [0, 1, 0.5]),
        ("prod", [10, 21, 16], [5, 3, 4], [2, 7, 4]),
    ]:
        out, dx = with_gradients(lambda t, op=op: reduce(t, 0, op), [x], torch.ones_like(x))
        assert (out.tolist(), dx.tolist()) == (result if rank == 0 else [0] * 3, gradients[rank])


def graph_replay(rank, world):
    x, grad, graph = torch.ones(9, device="cuda"), torch.ones(9, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = [with_gradients(lambda t, op=op: reduce(t, 0, op), [x], grad) for op in OPS]
    x.fill_(rank + 2)
    graph.replay()
    for op, captured in zip(OPS, results, strict=True):
        torch.testing.assert_close(captured, with_gradients(lambda t, op=op: reduce(t, 0, op), [x], grad))


def everything(device, rank, world):
    refusals(device, world)
    values_and_gradients(device, list(range(world)), root=world - 1)
    finite_differences(device, rank, world)
    nans_and_overflow(device, rank, world)
    products_at_the_ends_of_the_range(device, rank, world)
    if world == 2:
        known_answers(device, rank)
        dtensors(device, rank, world)
    if world == 2 and device == "cuda":
        groups_made_from_one_options_object(device, rank, world)
    if device == "cuda":
        graph_replay(rank, world)
    if world > 2:
        members = list(range(1, world, world - 2))
        group = dist.new_group(members)
        if rank in members:
            values_and_gradients(device, members, members[-1], group)
        with pytest.raises(ValueError, match="not a global rank" if rank in members else "not a member"):
            reduce(torch.ones(1), 0, group=group)


def compiled(device, rank, world):
    @torch.compile(fullgraph=True)
    def ignored_off_the_root(x):
        out = reduce(x * 2, 0)
        return out if rank == 0 else x + 1

    x = torch.full((4,), rank + 1.0, device=device)
    assert ignored_off_the_root(x).tolist() == [world * (world + 1) if rank == 0 else rank + 2] * 4
    maximum = torch.compile(lambda t: reduce(t * 2, 0, dist.ReduceOp.MAX).sum(), fullgraph=True)
    assert with_gradients(maximum, [x], None)[1].tolist() == [2 * (rank == world - 1)] * 4


def compiled_autograd(device, rank, world):
    """It runs the backward with the GIL held, which Gloo's threads need whenever they free a tensor."""
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        for _ in range(200):
            x = torch.ones(4, device=device, requires_grad=True)
            reduce(2 * x, 0).sum().backward()
            assert x.grad.tolist() == [2] * 4


def dead_peer(device, rank, world):
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        reduce(torch.ones(3), 0)
    os._exit(0)


def sharded_and_replicated_under_the_override(device, rank, world, compiled=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    import torchops
    from torchops.switch.log import logged

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.weight = torch.nn.Parameter(torch.randn(4, 6, 8, dtype=torch.float64, device=device))

        def forward(self, x):
            return (x @ self.weight).amax(-1).sum()

    batches = torch.randn(world, 9000, 4, 5, 6, generator=torch.Generator().manual_seed(1)).to(device, torch.float64)
    plain = Model()
    (sum(map(plain, batches)) / world).backward()
    for wrap in (
        torch.nn.parallel.DistributedDataParallel,
        lambda m: fully_shard(m, mesh=init_device_mesh(device, (world,))),
    ):
        model = wrap(Model())
        torch.compiler.reset()
        with torchops.override(), logged() as calls:
            (torch.compile(model) if compiled else model)(batches[rank]).backward()
            (grad,) = (p.grad for p in model.parameters())
            torch.testing.assert_close(
                grad.amax(-1).full_tensor() if isinstance(grad, DTensor) else grad.amax(-1), plain.weight.grad.amax(-1)
            )
        torch.testing.assert_close(grad.full_tensor() if isinstance(grad, DTensor) else grad, plain.weight.grad)
        taken = {call.operator for call in calls if call.rerouted and call.compiled == compiled}
        assert taken == ({"matmul"} if compiled else {"matmul", "amax"})


def sharded_and_replicated_and_compiled(device, rank, world):
    sharded_and_replicated_under_the_override(device, rank, world, compiled=True)


if __name__ == "__main__":
    check, backend, *numbers = sys.argv[1:]
    rank, world, port = map(int, numbers)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=180))
    globals()[check]("cuda" if backend == "nccl" else "cpu", rank, world)
    dist.barrier()
    dist.destroy_process_group()
