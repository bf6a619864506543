"""What is trained: a model, its data and its hyper-parameters, the same for every contestant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

SEED = 0


@dataclass(frozen=True)
class Workload:
    """A causal language model in fp32, trained by AdamW on one sequence a rank and step."""

    title: str
    architecture: Callable[[int], nn.Module]  # vocabulary size -> model
    blocks: str  # path of the repeated blocks, for contestants that need a sharding policy
    vocabulary: int
    tokens: int
    lr: float = 1e-4
    clipping: float = 1.0

    @property
    def adamw(self) -> dict[str, Any]:
        """Every hyper-parameter is spelled out, since the contestants' defaults differ."""
        return {"lr": self.lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

    def describe(self) -> str:
        return f"{self.title}, fp32, AdamW, clipping {self.clipping}, {self.tokens} tokens a rank"

    def model(self) -> nn.Module:
        torch.manual_seed(SEED)
        return self.architecture(self.vocabulary).train()

    def batches(self, rank: int, steps: int) -> list[torch.Tensor]:
        """One (1, tokens) batch a step, different on each rank.

        Tokens follow Zipf's law. Uniform ones would leave nothing to learn, and a contestant
        with a wrong update would reach the same loss as the others.
        """
        generator = torch.Generator().manual_seed(SEED + 1 + rank)
        frequencies = 1 / torch.arange(1, self.vocabulary + 1)
        ids = torch.multinomial(frequencies, steps * self.tokens, True, generator=generator)
        return list(ids.view(steps, 1, self.tokens))

    def loss(self, model: Callable[..., Any], batch: torch.Tensor) -> torch.Tensor:
        return model(input_ids=batch, labels=batch).loss


def gpt2(vocabulary: int, **shape: int) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=vocabulary,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
        **shape,
    )
    return GPT2LMHeadModel(config)


WORKLOADS = {
    "gpt2": Workload("GPT-2 124M", gpt2, "transformer.h", vocabulary=50257, tokens=128),
    "skeleton": Workload(
        "GPT-2's 12 layers at width 24",
        partial(gpt2, n_embd=24, n_positions=128),
        "transformer.h",
        vocabulary=256,
        tokens=128,
    ),
    "tiny": Workload(
        "GPT-2 with 2 layers of width 64",
        partial(gpt2, n_layer=2, n_embd=64, n_head=2, n_positions=32),
        "transformer.h",
        vocabulary=256,
        tokens=32,
        lr=1e-3,
    ),
}
