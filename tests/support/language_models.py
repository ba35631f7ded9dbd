"""Tiny transformers models with random weights. As a script, it is one rank of a distributed step of them."""

import copy
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchops

WORDS = 131
_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_BART = {"d_model": 16, "dropout": 0, "init_std": 0.3, "decoder_start_token_id": 0, "forced_eos_token_id": None}
_BART |= {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
# The name of a class, and its configuration.
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 8, "final_logit_softcapping": 1.5}),
    "granite": ("GraniteForCausalLM", _DECODER | {"logits_scaling": 3.0}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    ),
    "bert": ("BertForMaskedLM", _BERT),
    "bert decoder": ("BertLMHeadModel", _BERT | {"is_decoder": True}),
    "bart": ("BartForConditionalGeneration", _BART),
}


def tiny(name, device="cpu"):
    """Its weights are large enough for a cap to matter, and its biases are not zero."""
    kind, options = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    model = kind(kind.config_class(vocab_size=WORDS, initializer_range=0.3, **special, **options))
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_()
    return model.to(device).train()


def batch(device="cpu", rows=3):
    tokens = torch.randint(3, WORDS, (rows, 12), device=device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape, device=device) < 0.3, -100)}


def step(model, inputs):
    """The loss, and the gradient of each parameter that has one."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), [p.grad for p in model.parameters() if p.requires_grad]


def _sharded(model, apart, **options):
    for modules in apart(model):
        fully_shard(modules, **options)
    return fully_shard(model, **options)


def _with_norm(model):
    """As accelerate shards a model."""
    return [model.model.layers[0], [model.model.norm, model.model.embed_tokens, model.lm_head]]


PARALLEL = [
    ("qwen2", DistributedDataParallel),
    ("bert", lambda model: DistributedDataParallel(model, find_unused_parameters=True)),
    ("gemma2", lambda model: _sharded(model, lambda m: m.model.layers, reshard_after_forward=True)),
    ("llama", lambda model: _sharded(model, lambda m: [m.lm_head], reshard_after_forward=True)),
    ("qwen2", lambda model: _sharded(model, _with_norm, reshard_after_forward=False)),
]


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for name, parallel in PARALLEL:
        torch.manual_seed(0)
        stock = tiny(name)
        fused_first, fused_last = torchops.fuse_loss(copy.deepcopy(stock)), copy.deepcopy(stock)
        models = [parallel(stock), parallel(fused_first), torchops.fuse_loss(parallel(fused_last))]
        torch.manual_seed(rank)
        for inputs in (batch(), batch()):
            want, *others = (step(model, inputs) for model in models)
            for loss, gradients in others:
                local = [[getattr(g, "to_local", g.clone)() for g in side] for side in (gradients, want[1])]
                torch.testing.assert_close((loss, local[0]), (want[0], local[1]))
        with torch.no_grad():
            torch.testing.assert_close(*(model(**inputs).logits for model in models[:2]))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
