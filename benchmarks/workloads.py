"""What is trained: a model, its data and its hyper-parameters, the same for every contestant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

SEED = 0


@dataclass(frozen=True)
class Workload:
    """A causal language model, trained by AdamW on one micro-batch a rank and step."""

    title: str
    architecture: Callable[[int], nn.Module]  # vocabulary size -> model
    blocks: str  # path of the repeated blocks, for contestants that need a sharding policy
    vocabulary: int
    tokens: int
    lr: float = 1e-4
    clipping: float = 1.0
    sequences: int = 1
    bf16: bool = False  # computes in bf16, and updates fp32 masters

    @property
    def adamw(self) -> dict[str, Any]:
        """Every hyper-parameter is spelled out, since the contestants' defaults differ."""
        return {"lr": self.lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

    def describe(self) -> str:
        precision = "bf16 with fp32 masters" if self.bf16 else "fp32"
        batch = f"{self.sequences} x {self.tokens}" if self.sequences > 1 else self.tokens
        return f"{self.title}, {precision}, AdamW, clipping {self.clipping}, {batch} tokens a rank"

    def model(self, device: str = "cpu") -> nn.Module:
        """An fp32 model, built on the device: the host is slow to draw billions of weights."""
        torch.manual_seed(SEED)
        with torch.device(device):
            model = self.architecture(self.vocabulary).train()
        if self.bf16:  # some contestants round before they take their masters, and some after
            for parameter in model.parameters():
                parameter.data.copy_(parameter.data.bfloat16())
        return model

    def batches(self, rank: int, steps: int) -> list[torch.Tensor]:
        """One (sequences, tokens) batch a step, different on each rank.

        Tokens follow Zipf's law. Uniform ones would leave nothing to learn, and a contestant
        with a wrong update would reach the same loss as the others.
        """
        generator = torch.Generator().manual_seed(SEED + 1 + rank)
        frequencies = 1 / torch.arange(1, self.vocabulary + 1)
        count = steps * self.sequences * self.tokens
        ids = torch.multinomial(frequencies, count, True, generator=generator)
        return list(ids.view(steps, self.sequences, self.tokens))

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


def llama(vocabulary: int, layers: int, width: int, hidden: int, heads: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=min(heads, 8),
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


LLAMA_1B = Workload(
    "Llama 1.2B",
    partial(llama, layers=16, width=2048, hidden=8192, heads=32),
    "model.layers",
    vocabulary=128256,
    tokens=2048,
    lr=2e-5,  # with no warm-up, a higher rate would let rounding drive the losses apart
    sequences=4,
    bf16=True,
)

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
    "llama-1b": LLAMA_1B,
    "llama-1b-short": replace(LLAMA_1B, sequences=1),
    "llama-3b": replace(
        LLAMA_1B,
        title="Llama 3.2B",
        architecture=partial(llama, layers=28, width=3072, hidden=8192, heads=24),
    ),
    "llama-tiny": replace(
        LLAMA_1B,
        title="Llama with 2 layers of width 32",
        architecture=partial(llama, layers=2, width=32, hidden=64, heads=2),
        vocabulary=256,
        tokens=16,
        lr=1e-2,
    ),
}
