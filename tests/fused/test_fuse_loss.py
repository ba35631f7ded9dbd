"""A model with a fused loss against a copy of it that was left alone."""

import copy
import inspect
import pickle
import threading
from functools import partial

import language_models
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import hooks
from language_models import MODELS, WORDS, batch, step, tiny
from processes import python
from switching import operators_run
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from torchops.diagnostics.measure import peak_bytes

BF16 = torch.bfloat16


def pair(name, device="cpu", **options):
    stock = tiny(name, device)
    return torchops.fuse_loss(copy.deepcopy(stock), **options), stock


def is_fused(model, inputs):
    return "_token_losses" in operators_run(step, model, inputs)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_are_the_models_own(device, name):
    (fused, stock), inputs = pair(name, device), batch(device)
    assert_close(step(fused, inputs), step(stock, inputs))
    assert is_fused(fused, inputs)


@pytest.mark.parametrize("name", ["gemma2", "bert"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_errs_no_more_than_the_model(device, name, autocast):
    (fused, stock), inputs = pair(name, device), batch(device, rows=16)
    exact = step(copy.deepcopy(stock.to(BF16)).float(), inputs)
    errors, dtypes = [], []
    for model in (fused, stock):
        with torch.autocast(device, BF16, enabled=autocast):
            loss, gradients = step(model.to(BF16).to(torch.float32 if autocast else BF16), inputs)
        assert_close(loss.float(), exact[0], rtol=2**-7, atol=0)
        errors.append(sum((got - want).square().sum() for got, want in zip(gradients, exact[1], strict=True)).sqrt())
        dtypes.append(loss.dtype)
    assert errors[0] <= 1.5 * errors[1]
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize(
    "options",
    [
        lambda inputs: {"num_items_in_batch": torch.tensor(77)},
        lambda inputs: {"shift_labels": inputs["input_ids"].flip(0)},
        lambda inputs: {"ignore_index": 5, "labels": inputs["input_ids"] % 7},
        lambda inputs: {"logits_to_keep": 4, "labels": inputs["labels"][:, -4:]},
    ],
)
def test_the_loss_functions_options(options):
    (fused, stock), inputs = pair("llama"), batch()
    inputs |= options(inputs)
    assert_close(step(fused, inputs), step(stock, inputs))


def smoothed(logits, labels, vocab_size, **options):
    kept = labels[:, 1:] != -100
    return F.cross_entropy(logits[..., :-1, :-3][kept] / 0.7, labels[:, 1:][kept] % 100, label_smoothing=0.1)


def test_a_loss_function_of_the_users_own():
    models, inputs = pair("gemma2"), batch()
    for model in models:
        model.loss_function = smoothed
    assert_close(*(step(model, inputs) for model in models))


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    "function",
    [
        lambda z, t: loss(torch.linspace(0, 3, WORDS) + z, t),
        lambda z, t: loss(np.float64(2) * z, t) / len(z),
        lambda z, t: loss(torch.reshape(z.contiguous(memory_format=torch.contiguous_format), shape=(1, -1, WORDS)), t),
    ],
)
def test_other_spellings_of_the_same_steps(function):
    stock, inputs = with_loss(function), batch()
    assert_close(step(torchops.fuse_loss(copy.deepcopy(stock)), inputs), step(stock, inputs))


def adjust_in_place(logits):
    logits = logits.float()
    logits *= 3
    logits /= 2


def add_in_place(logits):
    logits += torch.linspace(0, 3, WORDS)


def pair_that_first(change):
    def changed_loss(logits, labels):
        change(logits)
        return loss(logits, labels)

    stock = with_loss(changed_loss)
    return torchops.fuse_loss(copy.deepcopy(stock)), stock


def test_a_bias_that_is_added_in_place_is_never_lost():
    (fused, stock), inputs = pair_that_first(add_in_place), batch()
    assert_close(step(fused, inputs), step(stock, inputs))
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match=r"cannot reproduce this model's loss: .*in place"):
        torch.compile(fused, backend="eager")(**inputs)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_change_in_place_reaches_every_holder_of_the_logits(compiles):
    (fused, stock), inputs = pair_that_first(adjust_in_place), batch()
    torch.compiler.reset()
    fused = torch.compile(fused, backend="aot_eager", fullgraph=True, disable=not compiles)
    assert_close(step(fused, inputs), step(stock, inputs))
    with torch.no_grad():
        assert_close(fused(**inputs).logits, stock(**inputs).logits)


def test_it_takes_far_less_memory(device):
    models, inputs = pair("qwen2", device), batch(device, rows=2048 if device == "cuda" else 256)
    for model in models:
        model.resize_token_embeddings(8192, mean_resizing=False)
    torchops.fuse_loss(models[0])
    ours, theirs = (peak_bytes(partial(step, model, inputs), device == "cuda") for model in models)
    assert ours < theirs / 3


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "bert"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cuda)])
def test_it_compiles(name, backend):
    """The graph breaks where GPT-2 logs a warning, and at the CrossEntropyLoss that BERT's forward builds."""
    device = "cuda" if backend == "inductor" else "cpu"
    (fused, stock), inputs = pair(name, device), batch(device)
    torch.compiler.reset()
    compiled = torch.compile(fused, backend=backend, fullgraph=name == "gemma2")
    assert_close(step(compiled, inputs), step(stock, inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert is_fused(compiled, inputs)
    with pytest.raises(AttributeError, match="without labels"):
        compiled(**inputs).logits.sum()
    with torch.no_grad():
        assert_close(compiled(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)


def test_without_labels_it_is_as_before():
    (fused, stock), tokens = pair("gpt2"), batch()["input_ids"]
    assert torch.equal(fused(tokens).logits, stock(tokens).logits)
    assert torch.equal(*(model.eval().generate(tokens, max_new_tokens=3) for model in (fused, stock)))
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert list(fused.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize(
    "use",
    [
        *(lambda z: z.shape, lambda z: z[0], lambda z: 2 * z, lambda z: z == 0),
        *(list, len, abs, partial(torch.argmax, dim=-1), torch.ones(1).add),
    ],
)
def test_logits_that_were_not_computed_say_how_to_get_them(use):
    fused, inputs = pair("llama")[0], batch()
    for logits in (fused(**inputs).logits, fused(**inputs, return_dict=False)[1]):
        with pytest.raises(AttributeError, match=r"without labels or under torch.no_grad\(\).*keep_logits"):
            use(logits)


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_logits_are_given_without_grad_or_on_request(name):
    (fused, stock), inputs = pair(name), batch()
    with torch.no_grad():
        assert_close(fused(**inputs)[:2], stock(**inputs)[:2])
    torchops.fuse_loss(fused, keep_logits=True)
    for model in (fused, stock):
        result = model(**inputs)
        (result.loss + result.logits.square().mean()).backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (fused, stock)))


def test_the_logits_of_an_inner_model_are_given_too():
    small = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {"vision_config": small | {"image_size": 8, "patch_size": 4}, "qformer_config": small}
    config = transformers.Blip2Config(
        **parts, text_config=tiny("llama").config, num_query_tokens=2, image_token_index=1
    )
    stock = transformers.Blip2ForConditionalGeneration(config).eval()
    fused, inputs = torchops.fuse_loss(copy.deepcopy(stock)), batch() | {"pixel_values": torch.randn(3, 3, 8, 8)}
    inputs["input_ids"][:, :2] = 1
    with torch.no_grad():
        assert_close(*(model(**inputs).language_model_outputs.logits for model in (fused, stock)))
        assert_close(*(model(**inputs, return_dict=False)[-1][0] for model in (fused, stock)))


def test_it_fuses_again_once_accelerates_hook_is_gone():
    model = torchops.fuse_loss(hooks.add_hook_to_module(tiny("llama"), hooks.AlignDevicesHook()))
    hooks.remove_hook_from_module(model)
    assert is_fused(torchops.fuse_loss(model), batch())


def test_labels_by_position():
    (fused, stock), inputs = pair("llama"), batch()
    arguments = inputs["input_ids"], None, None, None, None, inputs["labels"]
    assert_close(fused(*arguments).loss, stock(*arguments).loss)
    assert "_token_losses" in operators_run(fused, *arguments)


def test_a_copy_trains_its_own_weights():
    (fused, stock), inputs = pair("llama"), batch()
    for twin in (copy.deepcopy(fused), torchops.fuse_loss(pickle.loads(pickle.dumps(fused)))):
        assert_close(step(twin, inputs), step(stock, inputs))
        assert is_fused(twin, inputs)
    assert all(p.grad is None for p in fused.parameters())


def test_another_thread_gets_its_logits_meanwhile():
    (fused, stock), inputs, seen = pair("llama"), batch(), []
    hidden = torch.randn(2, 16)

    def meanwhile(*unused):
        thread = threading.Thread(target=lambda: seen.append(fused.lm_head(hidden)))
        thread.start()
        thread.join()

    fused.model.register_forward_hook(meanwhile)
    fused(**inputs)
    assert_close(seen, [stock.lm_head(hidden)])


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_lora_with_checkpointing(device, fuses_first, saved):
    def adapted(model):
        torch.manual_seed(1)
        model.gradient_checkpointing_enable()
        options = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": saved, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    stock, inputs = tiny("llama", device), batch(device, rows=8)
    fused = copy.deepcopy(stock)
    fused = adapted(torchops.fuse_loss(fused)) if fuses_first else torchops.fuse_loss(adapted(fused))
    assert_close(step(fused, inputs), step(adapted(stock), inputs))
    assert is_fused(fused, inputs)


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_accumulates_gradients_and_evaluates(device, tmp_path, bf16):
    inputs = batch(rows=16)
    data = [{"input_ids": ids, "labels": labels, "unused": 0} for ids, labels in zip(*inputs.values(), strict=True)]
    sides = []
    for model in pair("qwen2"):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            bf16=bf16,
            use_cpu=device == "cpu",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        loss = trainer.train().training_loss
        predicted = trainer.predict(data)
        sides.append((loss, model.state_dict(), predicted.metrics["test_loss"], predicted.predictions))
        sides[-1] += ("_token_losses" in operators_run(step, model, batch(device)),)
    assert [side[-1] for side in sides] == [True, False]
    # In bf16 the logits, which reach 4, differ by a few roundings.
    assert_close(sides[0][:-1], sides[1][:-1], rtol=0, atol=2**-3 if bf16 else 1e-4)


def test_two_ranks_of_ddp_and_fsdp2(tmp_path):
    python(language_models.__file__, tmp_path / "store", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


def with_loss(function):
    model = tiny("llama")
    model.loss_function = lambda logits, labels, **options: function(logits, labels)
    return model


def with_lora_on_the_head(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))


def with_another_head(model):
    model.set_output_embeddings(torch.nn.Linear(16, WORDS))
    return model


def with_a_backward_hook(model, name, kind):
    getattr(model.get_submodule(name), f"register_full_backward_{kind}")(lambda *_: None)
    return torchops.fuse_loss(model)


def with_a_wrapped_head(model, change):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: forward(change(hidden))
    return model


def double_a_tensor(module, args, result=None):
    value = args[0] if result is None else result
    return 2 * value if isinstance(value, torch.Tensor) else None


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("name", "path"), [("llama", "lm_head"), ("bert", "cls")])
def test_a_forward_hook_is_never_passed_over(name, path, compiles):
    (fused, stock), inputs = pair(name), batch()
    for model in (fused, stock):
        model.get_submodule(path).register_forward_hook(double_a_tensor)
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match="a forward hook on its head"):
        torch.compile(fused, backend="eager", disable=not compiles)(**inputs)
    assert_close(fused(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_later_pre_hook_counts_once_the_loss_is_fused_again(compiles):
    (fused, stock), inputs = pair("llama"), batch()
    for model in (fused, stock):
        model.lm_head.register_forward_pre_hook(double_a_tensor)
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match="Call fuse_loss again"):
        torch.compile(fused, backend="eager", disable=not compiles)(**inputs)
    torch.compiler.reset()
    fused = torch.compile(torchops.fuse_loss(fused), backend="eager", fullgraph=True, disable=not compiles)
    assert_close(step(fused, inputs), step(stock, inputs))


def with_a_later_write(model):
    """Torch needs no input for a frozen head's backward, and so allows the write."""
    hidden = []
    model.lm_head.requires_grad_(False)
    model.model.norm.register_forward_hook(lambda module, args, out: hidden.append(out))
    model.loss_function = lambda logits, labels, **options: (hidden.pop().mul_(2), loss(logits, labels))[1]
    return model


def scaled_through_a_view(logits, labels):
    view = logits[:, :-1]
    view *= 2
    return loss(logits, labels)


def against_a_frozen_reference(logits, labels):
    with torch.no_grad():
        reference = logits * 3
    return loss(logits, labels) - loss(reference, labels)


def test_a_reentrant_checkpoint_round_the_head_is_refused():
    """The stand-in is no tensor, so the checkpoint would pass no gradient to the layers before it."""
    model = torchops.fuse_loss(tiny("bert"))
    model.cls.forward = partial(checkpoint, model.cls.forward, use_reentrant=True)
    with pytest.raises(NotImplementedError, match="grad mode changes"):
        model(**batch())


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: transformers.LlamaForSequenceClassification(tiny("llama").config), "no output head"),
        (lambda: with_lora_on_the_head(tiny("llama")), r"head is a peft\..*Linear, and not a plain"),
    ],
)
def test_a_model_is_refused_at_once_for_its_head(build, reason):
    model = build()
    with pytest.raises(NotImplementedError, match=reason):
        torchops.fuse_loss(model)
    assert all("forward" not in vars(module) for module in model.modules())
    with pytest.raises(TypeError, match="takes a transformers model"):
        torchops.fuse_loss(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z.logsumexp(-1).mean())), "uses `logsumexp`"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: F.softmax(z, -1))), "softmax"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: t[..., None] * z)), "calls mul"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z * t[..., None])), "other than a Python number"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z == 0)), "__eq__"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: torch.div(z, 2, rounding_mode="floor"))), "rounds them"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z.add(torch.ones(WORDS), alpha=2))), "other than a bias"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: torch.tanh(z, out=torch.ones(0)))), "calls tanh"),
        (lambda: torchops.fuse_loss(with_loss(scaled_through_a_view)), "in place"),
        (lambda: torchops.fuse_loss(with_loss(against_a_frozen_reference)), "grad mode changes"),
        (lambda: torchops.fuse_loss(with_loss(torch.no_grad()(loss))), "grad mode changes"),
        (lambda: with_a_later_write(torchops.fuse_loss(tiny("llama"))), "writes to its head's input"),
        (lambda: with_a_wrapped_head(torchops.fuse_loss(tiny("llama")), lambda x: x * 2), "head applies __mul__"),
        (
            lambda: with_a_backward_hook(tiny("llama"), "lm_head", "hook"),
            "backward hook",
        ),
        (lambda: with_a_backward_hook(tiny("bert"), "cls", "pre_hook"), "backward hook"),
        (lambda: with_a_wrapped_head(torchops.fuse_loss(tiny("llama")), lambda x: x.float()), "head uses `float`"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z**2)), "__pow__"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z.view(3, -1))), "mixes tokens with classes"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z[:, :, 0])), "indexes the classes"),
        (lambda: torchops.fuse_loss(with_loss(lambda z, t: z.to(BF16))), "casts its logits"),
        (lambda: with_lora_on_the_head(torchops.fuse_loss(tiny("llama"))), "adapter on the head"),
        (lambda: with_another_head(torchops.fuse_loss(tiny("llama"))), "call fuse_loss again"),
    ],
)
def test_a_model_is_refused_at_its_first_loss_for_what_it_does(build, reason):
    model, inputs = build(), batch()
    with pytest.raises(NotImplementedError, match=f"cannot reproduce this model's loss: .*({reason})"):
        model(**inputs)
    assert model(inputs["input_ids"]).logits.shape == (3, 12, WORDS)
