"""`fuse_loss`, which wraps a model's forward and hooks its output head."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from torchops._compat import count_forward_hooks, has_backward_hooks, last_forward_pre_hook, place_forward_pre_hook_last
from torchops.fuse.deferred import DeferredLogits, HeadInput, MissingLogits, Unfusable

Model = TypeVar("Model", bound=nn.Module)


class _Call:
    """The innermost call of a fused model. Dynamo can follow only plain values here."""

    def __init__(self) -> None:
        self.has_labels = self.copies_head = self.reached_head = False


class _Thread(threading.local):
    """Torch 2.16's Dynamo loses writes to a thread-local object at a graph break, so they go to an object within."""

    def __init__(self) -> None:
        self.call = _Call()


_thread = _Thread()


def _is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "reshard")


def _refuse_hooks(module: nn.Module) -> None:
    """A hook may ask whether it has been given a tensor, and pass over a stand-in unnoticed. FSDP's own is harmless."""
    if count_forward_hooks(module) > (1 if _is_sharded(module) else 0):
        raise Unfusable("a forward hook on its head, or on a module round it, needs the logits")
    if torch.is_grad_enabled() and has_backward_hooks(module):
        raise Unfusable("a backward hook on its head, or on a module round it, needs the logits' gradient")


def _defer(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = _thread.call
    if not call.has_labels or len(args) != 1:
        return None
    _refuse_hooks(head)
    if last_forward_pre_hook(head) is not _defer:
        raise Unfusable("its head has been given a forward pre-hook since. Call fuse_loss again")
    call.reached_head = True
    return (HeadInput(args[0], call.copies_head),)


def _layers_of(head: nn.Module | None) -> list[nn.Module]:
    """The head, or the copies of it that PEFT's `modules_to_save` chooses among."""
    if head is None:
        raise Unfusable("it has no output head, since get_output_embeddings() returns None")
    layers = [head.original_module, *head.modules_to_save.values()] if hasattr(head, "modules_to_save") else [head]  # type: ignore[operator]
    for layer in layers:
        if type(layer).forward is not nn.Linear.forward:  # type: ignore[union-attr]
            kind = f"{type(layer).__module__}.{type(layer).__qualname__}"
            raise Unfusable(f"its output head is a {kind}, and not a plain torch.nn.Linear")
    return layers  # type: ignore[return-value]


def _modules_along(model: nn.Module, path: tuple[str, ...]) -> list[nn.Module]:
    modules = [model]
    for name in path:
        modules.append(getattr(modules[-1], name))
    return modules[1:]


def _with_logits(result: Any, computes: bool) -> Any:
    """A model that is built round another, as BLIP-2 is, returns that one's result within its own."""
    if isinstance(result, DeferredLogits):
        return result.computed() if computes else MissingLogits()
    if isinstance(result, dict | list):
        for key, value in list(result.items() if isinstance(result, dict) else enumerate(result)):
            if (finished := _with_logits(value, computes)) is not value:
                result[key] = finished
    elif isinstance(result, tuple):
        values = [_with_logits(value, computes) for value in result]
        if any(new is not old for new, old in zip(values, result, strict=True)):
            return getattr(type(result), "_make", tuple)(values)
    return result


def _fused_forward(signature: inspect.Signature) -> Callable[..., Any]:
    """`signature` is that of the class's forward."""
    positional = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    place = positional.index("labels") if "labels" in positional else None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if place is not None and len(args) > place else kwargs.get("labels")
        to_head = _modules_along(self, self.torchops_head_path)
        if labels is not None:
            for module in to_head:
                _refuse_hooks(module)
        call = _thread.call
        outer = call.has_labels, call.copies_head, call.reached_head
        call.has_labels, call.reached_head = labels is not None, False
        # FSDP may then free the head's parameters before the model's forward ends.
        call.copies_head = any(_is_sharded(module) for module in to_head)
        try:
            result = self.torchops_forward(*args, **kwargs)
            reached_head = call.reached_head
        finally:
            call.has_labels, call.copies_head, call.reached_head = outer
        if labels is None:
            return result
        if not reached_head:
            raise Unfusable(
                "it was given labels, but did not call its output head. If the head has been replaced, as "
                "resize_token_embeddings may do, call fuse_loss again"
            )
        return _with_logits(result, self.torchops_keeps_logits or not torch.is_grad_enabled())

    # Trainer and generate choose their arguments by it.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def fuse_loss(model: Model, *, keep_logits: bool = False) -> Model:
    """Makes a transformers model compute its loss without storing its logits.

    When the model is called with `labels`, its output head and its loss become one call of `linear_cross_entropy`.
    The logits, of shape `[batch, tokens, vocabulary]`, then exist only a chunk at a time. The model's own code and its
    `loss_function` still say what the loss is, with any shift, scale, soft cap or `num_items_in_batch`. Without
    `labels` the model is as before.

    Args:
        model: A `transformers.PreTrainedModel` whose output head is a `torch.nn.Linear`, or a wrapper of one, such as
            a PEFT model. It is changed in place.
        keep_logits: Whether a call with `labels` also computes the logits while gradients are being recorded. If not,
            the result's `logits` raise an error when they are used. Under `torch.no_grad()` they are always computed.

    Returns:
        The same model.

    Raises:
        TypeError: If it is not a transformers model.
        NotImplementedError: With the reason, if the fused loss cannot reproduce the model's. What the model does with
            its logits is seen only when it runs, so the first call with `labels` may raise this too.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2)).eval()
        >>> tokens = torch.randint(1000, (2, 32))
        >>> before = model(tokens, labels=tokens).loss
        >>> model = torchops.fuse_loss(model)
        >>> torch.allclose(model(tokens, labels=tokens).loss, before)
        True
    """
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    base: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if base is None:
        raise TypeError(f"torchops.fuse_loss takes a transformers model, and {type(model).__name__} holds none")
    head = base.get_output_embeddings()
    layers = _layers_of(head)
    signature = inspect.signature(type(base).forward)
    if "labels" not in signature.parameters:
        raise Unfusable("its forward takes no labels")

    for layer in layers:
        place_forward_pre_hook_last(layer, _defer)
    base.torchops_head_path = next(tuple(name.split(".")) for name, module in base.named_modules() if module is head)
    base.torchops_keeps_logits = keep_logits
    # Hooks on the model would not do, since PEFT calls its forward directly. Unpickling puts the class's forward back,
    # as does the removal of accelerate's hooks.
    own = MethodType(type(base).forward, base)
    if base.forward in (own, getattr(base, "torchops_forward", base.forward)):
        base.torchops_forward = base.forward
        base.forward = MethodType(_fused_forward(signature), base)
    return model
