"""What `compare` learns from a function's first run: the step to repeat, and the weights that it changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchops._compat import (
    around_backward,
    held_tensors,
    is_wrapped,
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_map_only,
)
from torchops.diagnostics.backward import (
    Passes,
    as_intermediate,
    differentiable,
    gradients_set_aside,
    is_step,
    leaves_of,
    module_of,
)
from torchops.diagnostics.closures import modules_of
from torchops.diagnostics.measure import Step


def _is_broadcast(t: Tensor) -> bool:
    """Then it cannot be written to."""
    return any(stride == 0 and size > 1 for size, stride in zip(t.shape, t.stride(), strict=True))


def _bits(t: Tensor) -> Tensor:
    return t.cpu().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


@dataclass
class Saved:
    """Tensors, each with a copy on the host of the values that it is to have again."""

    pairs: list[tuple[Tensor, Tensor]]
    # A module may assign a new tensor to a buffer's name.
    buffers: list[tuple[dict[str, Any], str, Tensor | None]] = field(default_factory=list)

    @classmethod
    def of(cls, tensors: list[Tensor]) -> Saved:
        return cls([(t, t.detach().to("cpu", copy=True)) for t in tensors if not _is_broadcast(t)])

    def restore(self) -> None:
        for held, name, buffer in self.buffers:
            held[name] = buffer
        # Through `.data`, so that a graph which the user holds does not take this for a write.
        with torch.inference_mode():
            for tensor, values in self.pairs:
                # A buffer may have been resized, and an input's memory may be mapped for reading only.
                if tensor.shape == values.shape and not torch.equal(_bits(tensor), _bits(values)):
                    tensor.data.copy_(values)


def is_readable(t: Tensor) -> bool:
    """False for a tensor that is sharded, sparse, lazy or wrapped by torch.func, or whose memory has been released."""
    plain = type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and not (t.is_nested or t.is_meta)
    return plain and not t.is_quantized and not is_wrapped(t) and t.untyped_storage().nbytes() > 0


def state_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Saved:
    """A model's inputs and buffers. A step is run as it is."""
    if is_step(function, args, kwargs):
        return Saved([])
    inputs = tree_leaves((args, kwargs))
    held = [held_tensors(module)[1] for module in modules_of(function, inputs)]
    buffers = [(each, name, buffer) for each in held for name, buffer in each.items()]
    tensors = [t for t in (*inputs, *(buffer for *_, buffer in buffers)) if isinstance(t, Tensor)]
    return Saved(Saved.of(list(filter(is_readable, dict.fromkeys(tensors)))).pairs, buffers)


def _fingerprint(t: Tensor) -> str:
    """Version counters miss writes through `.data`, and those of fused optimizers. As text, a NaN equals itself."""
    wide = torch.complex128 if t.is_complex() else torch.float64
    return repr([torch.linalg.vector_norm(t.detach(), 1, dtype=wide).item(), t.detach().sum(dtype=wide).item()])


def _with_backward(forward: Step, results: Any, places: list[int], names: Mapping[Tensor, str]) -> Step:
    """Adds a backward pass from these places of the results, with the same random gradients each time."""
    outputs = [tree_leaves(results)[place] for place in places]
    grads = [torch.randn_like(output) for output in outputs]
    # A reentrant checkpoint hides its parameters from the graph, and works only with `backward`.
    leaves = list(dict.fromkeys([*names, *leaves_of(outputs)]))

    def step() -> dict[str, Any]:
        with gradients_set_aside(leaves):
            results = forward()
            flat = tree_leaves(results)
            torch.autograd.backward([flat[place] for place in places], grads)
            return {"output": results, "grad": {names.get(t, str(i)): t.grad for i, t in enumerate(leaves)}}

    return step


def first_run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Step, Saved]:
    """Returns a step that does the function's whole work, and the weights that it changes, as this run left them."""
    # An input that was computed is cut from its graph, which a backward pass would free.
    cut = {
        t: t.detach().requires_grad_() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and not t.is_leaf
    }
    passes, before = Passes(), dict[Tensor, str]()

    def on_cut_inputs() -> Any:
        fresh = {t: as_intermediate(leaf) for t, leaf in cut.items()}
        new_args, new_kwargs = tree_map_only(Tensor, lambda t: fresh.get(t, t), (args, kwargs))
        return function(*new_args, **new_kwargs)

    @contextmanager
    def watch(roots: Any, retain_graph: bool) -> Iterator[None]:
        passes.note(roots, retain_graph)
        before.update(
            {t: _fingerprint(t) for t in leaves_of(differentiable(roots)) if t not in before and is_readable(t)}
        )
        yield

    step: Step = on_cut_inputs if cut else partial(function, *args, **kwargs)
    with around_backward(watch):
        results = step()
    changed = Saved.of([t for t, mark in before.items() if is_readable(t) and _fingerprint(t) != mark])
    if not is_step(function, args, kwargs) and (places := passes.remaining(results)):
        inputs, _ = tree_flatten_with_path({**dict(enumerate(args)), **kwargs})
        names = {cut.get(t, t): f"input{keystr(path)}" for path, t in inputs if isinstance(t, Tensor)}
        module = module_of(function)
        names |= {t: name for name, t in (() if module is None else module.named_parameters())}
        step = _with_backward(step, results, places, {t: name for t, name in names.items() if t.requires_grad})
    return step, changed
