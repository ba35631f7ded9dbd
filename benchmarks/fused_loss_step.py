"""Times a training step of Qwen2 0.5B, with random weights in bf16, before and after `torchops.fuse_loss`.

A step is the forward and the backward. Its memory is the peak of all that is allocated, the weights included.
Needs a GPU, transformers and, for --lora, peft.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

import torchops
from torchops.diagnostics.measure import table, wall_seconds


def build(layers: int, lora: bool) -> Any:
    sizes: dict[str, Any] = {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    }
    config = Qwen2Config(
        vocab_size=151936, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False, **sizes
    )
    with torch.device("cuda"):
        model: Any = Qwen2ForCausalLM(config)
    model.to(torch.bfloat16)
    if lora:
        from peft import LoraConfig, get_peft_model

        model.gradient_checkpointing_enable()
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model.train()


def measure(model: Any, tokens: torch.Tensor, repeats: int) -> tuple[float, int, float, torch.Tensor]:
    """A step's seconds, peak bytes, loss and gradients."""

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    step()
    seconds = wall_seconds(step, repeats)
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    loss = step().item()
    peak = torch.cuda.max_memory_allocated()
    return seconds, peak, loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--lora", action="store_true", help="train LoRA adapters, with gradient checkpointing")
    parser.add_argument("--compile", action="store_true", help="compile the model on both sides")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = build(args.layers, args.lora)
    tokens = torch.randint(model.config.vocab_size, (args.batch, args.length), device="cuda")
    stock = measure(torch.compile(model) if args.compile else model, tokens, args.repeats)
    torch.compiler.reset()
    torchops.fuse_loss(model)
    fused = measure(torch.compile(model) if args.compile else model, tokens, args.repeats)

    sides = {"stock": stock, "fuse_loss": fused}
    rows = [(name, f"{1e3 * s:.1f}", f"{peak / 1e9:.2f}", f"{loss:.4f}") for name, (s, peak, loss, _) in sides.items()]
    print(table(("", "ms", "peak GB", "loss"), rows))
    difference = (fused[3].float() - stock[3].float()).norm() / stock[3].float().norm()
    print(f"{stock[0] / fused[0]:.2f}x as fast in {fused[1] / stock[1]:.0%} of the memory")
    print(f"The gradients differ by {difference:.1e} of their norm")


if __name__ == "__main__":
    main()
