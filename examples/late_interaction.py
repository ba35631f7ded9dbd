"""Trains a late-interaction retriever on synthetic text, in which a query is some of its document's words.

Every query is scored against every document of the batch, word against word. `matmul_max` keeps only each query
word's best match, so those scores are never stored. The script ends by checking torchops against stock PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from side_by_side import CUDA, DEVICE, check_against, train_both
from torch import Tensor

BATCH, QUERY, DOCUMENT, WIDTH, WORDS = (256, 32, 180, 128, 30000) if CUDA else (32, 8, 60, 32, 2000)
DTYPE = torch.bfloat16 if CUDA else torch.float32
STOCK = SimpleNamespace(matmul_max=lambda x, y, mask: (x @ y).masked_fill(~mask, -torch.inf).max(-1))


def build(ops: Any) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
    documents = torch.randint(WORDS, (BATCH, DOCUMENT), device=DEVICE)
    is_word = torch.arange(DOCUMENT, device=DEVICE) < torch.randint(QUERY, DOCUMENT + 1, (BATCH, 1), device=DEVICE)
    queries, answers = documents[:, :QUERY], torch.arange(BATCH, device=DEVICE)
    tables = [torch.randn(WORDS, WIDTH, device=DEVICE, requires_grad=True) for _ in range(2)]

    def loss() -> Tensor:
        q, d = (
            F.normalize(F.embedding(*pair), dim=-1).to(DTYPE) for pair in zip((queries, documents), tables, strict=True)
        )
        best, _ = ops.matmul_max(q[:, None], d.mT, mask=is_word[:, None])
        return F.cross_entropy(best.float().sum(-1), answers)

    return tables, loss


train_both(build, STOCK, steps=20, rate=0.1)
check_against(build, STOCK, tolerance=2e-2 if CUDA else 1e-4)
