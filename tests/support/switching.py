"""Finding out what the switch did with a program."""

import torch

import torchops
from torchops.diagnostics.explain import recording
from torchops.switch.compiled import rewrite_graph
from torchops.switch.log import logged
from torchops.switch.scopes import selected


def rerouted(function, *args):
    with logged() as calls:
        function(*args)
    return {call.operator for call in calls if call.rerouted}


def swapped(function, *inputs, only=None):
    """Our operators in the graph that Inductor would be given, other than snapshots."""
    names = []

    def backend(graph, _):
        rewrite_graph(graph, selected())
        regions = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        names.extend(str(node.target) for region in regions for node in region.graph.nodes)
        return graph

    torch.compiler.reset()
    with torchops.override(only):
        got = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(got, function(*inputs))
    return [name.split(".")[1] for name in names if name.startswith("torchops.") and "_snapshot" not in name]


def operators_run(function, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as trace:
        function(*inputs)
    return {event.name.removeprefix("torchops::") for event in trace.events() if event.name.startswith("torchops::")}


def compiled_verdict(name, *args, gpu="H100", similar_calls=1, **kwargs):
    """Whether the compiled switch would take an operator on these meta tensors, and why."""
    with recording(gpu):
        return getattr(torch.ops.torchops_verdicts, name)(torch.device("meta"), similar_calls, [], *args, **kwargs)[:2]


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None
