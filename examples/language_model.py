"""Trains a small GPT-2 from transformers on random tokens, with its own loss and then with `fuse_loss`.

The model's loss stores a logit for every token and word, several times over. The fused one holds only a chunk of
them at a time. The script ends by checking the one against the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from side_by_side import CUDA, DEVICE, check_against, train_both
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import torchops

BATCH, LENGTH, WIDTH, WORDS = (16, 1024, 768, 50257) if CUDA else (8, 256, 64, 5003)


def build(ops: Any) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
    config = GPT2Config(vocab_size=WORDS, n_embd=WIDTH, n_head=WIDTH // 64, n_layer=2, bos_token_id=0, eos_token_id=0)
    model: Any = GPT2LMHeadModel(config)
    model.to(DEVICE).eval()  # no dropout, so that the two can be compared
    if ops is torchops:
        torchops.fuse_loss(model)
    tokens = torch.randint(WORDS, (BATCH, LENGTH), device=DEVICE)

    def loss() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=CUDA):
            return model(tokens, labels=tokens).loss

    return model.parameters(), loss


train_both(build, torch, steps=5, rate=1e-3)
check_against(build, torch, tolerance=2e-2 if CUDA else 1e-4)
