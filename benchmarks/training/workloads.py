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
    """A causal language model, trained by AdamW."""

    title: str
    architecture: Callable[[int], nn.Module]  # vocabulary size -> model
    blocks: str  # path of the repeated blocks, for contestants that need a sharding policy
    vocabulary: int
    tokens: int
    lr: float = 1e-4
    clipping: float = 1.0
    sequences: int = 1
    bf16: bool = False  # computes in bf16, and updates fp32 masters
    accumulation: int = 1  # micro-batches a step
    checkpointing: bool = False  # recomputes each block in backward
    max_gathered: float = 1.0  # holding at most this share of the weights counts as releasing them
    packages: tuple[str, ...] = ()  # what the model needs beyond Transformers
    split_experts: bool = False  # contestants that can split its experts across the ranks do so
    split_tokens: bool = False  # all ranks have one batch, whose tokens the engines split

    @property
    def adamw(self) -> dict[str, Any]:
        """Every hyper-parameter is spelled out, since the contestants' defaults differ."""
        return {"lr": self.lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

    def describe(self) -> str:
        precision = "bf16 with fp32 masters" if self.bf16 else "fp32"
        batch = f"{self.sequences} x {self.tokens}" if self.sequences > 1 else self.tokens
        if self.accumulation > 1:
            batch = f"{self.accumulation} micro-batches of {batch}"
        tokens = f"{batch} tokens {'for all ranks together' if self.split_tokens else 'a rank'}"
        return f"{self.title}, {precision}, AdamW, clipping {self.clipping}, {tokens}"

    def model(self, device: str = "cpu") -> nn.Module:
        """Build it in fp32 on the device, since the host is slow to fill billions of weights."""
        torch.manual_seed(SEED)
        with torch.device(device):
            model = self.architecture(self.vocabulary).train()
        if self.bf16:  # Some contestants round before they copy their masters, and some after.
            for parameter in model.parameters():
                parameter.data.copy_(parameter.data.bfloat16())
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def batches(self, rank: int, steps: int) -> list[torch.Tensor]:
        """One batch a step, with the sequences of all its micro-batches.

        Each rank has its own, unless the tokens are to be split. Tokens follow Zipf's law. Uniform
        ones would leave nothing to learn, and a contestant with a wrong update would reach the
        same loss as the others.
        """
        generator = torch.Generator().manual_seed(SEED + 1 + (0 if self.split_tokens else rank))
        frequencies = 1 / torch.arange(1, self.vocabulary + 1)
        count = steps * self.accumulation * self.sequences * self.tokens
        ids = torch.multinomial(frequencies, count, True, generator=generator)
        return list(ids.view(steps, -1, self.tokens))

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


def llama(
    vocabulary: int, layers: int, width: int, hidden: int, heads: int, key_heads: int = 8
) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=min(heads, key_heads),
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def with_lora(vocabulary: int, base: Callable[[int], nn.Module]) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(base(vocabulary), LoraConfig(r=16, target_modules="all-linear"))


def in_4_bits(vocabulary: int, base: Callable[[int], nn.Module]) -> nn.Module:
    """Quantize all linear layers but the head as QLoRA does: to NF4, with quantized scales.

    The packed bytes pose as the dtype of the other weights. DeepSpeed needs that, since it casts
    every parameter and gathers them side by side. To the others it makes no difference.
    """
    from bitsandbytes.nn import Linear4bit, Params4bit

    model: Any = base(vocabulary)
    settings: dict[str, Any] = {"quant_type": "nf4", "quant_storage": model.dtype}
    for name in [name for name, m in model.model.named_modules() if isinstance(m, nn.Linear)]:
        weight = model.model.get_submodule(name).weight.detach()
        layer = Linear4bit(*weight.shape[::-1], False, model.dtype, **settings, device="meta")
        layer.weight = Params4bit(weight, **settings, module=layer).to(weight.device)
        model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # by which PEFT chooses its layers
    return model


def mixtral(vocabulary: int, layers: int, width: int, hidden: int, heads: int) -> nn.Module:
    """Eight experts, each a quarter as wide as the dense model's FFN. A token takes two."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden // 4,
        num_attention_heads=heads,
        num_key_value_heads=min(heads, 8),
        num_local_experts=8,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return MixtralForCausalLM(config)


def sparse_mixtral(vocabulary: int, layers: int, width: int, hidden: int, heads: int) -> nn.Module:
    """Sixteen experts, of which a token takes two."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_local_experts=16,
        num_experts_per_tok=2,
        use_cache=False,
    )
    return MixtralForCausalLM(config)


def mixture(divisor: int, layers: int) -> Workload:
    """Phi-3.5-MoE, which has 16 experts and uses 2, with its sizes and 4,096 tokens divided."""
    width, hidden = 4096 // divisor, 6400 // divisor
    return Workload(
        f"Mixtral with {layers} layers of width {width:,} and 16 experts of {hidden:,}, 2 a token",
        partial(sparse_mixtral, layers=layers, width=width, hidden=hidden, heads=32 // divisor),
        "model.layers",
        vocabulary=32064 // divisor,
        tokens=4096 // divisor,
        max_gathered=0.8,
        split_experts=True,
    )


def shared_sequence(layers: int, width: int, vocabulary: int, tokens: int) -> Workload:
    """Llama 3.2 1B's proportions: an FFN of four widths, and a key head for four query heads."""
    return Workload(
        f"Llama with {layers} layers of width {width}, and 8 heads that share 2 key heads",
        partial(llama, layers=layers, width=width, hidden=4 * width, heads=8, key_heads=2),
        "model.layers",
        vocabulary,
        tokens,
        max_gathered=0.7,
        split_tokens=True,
    )


def deep_llama(layers: int) -> Workload:
    return Workload(
        f"Llama with {layers} layers of width 128, FFN 352 and vocabulary 1,024",
        partial(llama, layers=layers, width=128, hidden=352, heads=4),
        "model.layers",
        vocabulary=1024,
        tokens=64,
        max_gathered=1 / 3,
    )


def variations(title: str, vocabulary: int, tokens: int, **shape: int) -> dict[str, Workload]:
    """Six ways to train one Llama."""
    base = Workload(
        title, partial(llama, **shape), "model.layers", vocabulary, tokens, max_gathered=0.7
    )
    return {
        "accumulation": replace(base, accumulation=4, tokens=tokens // 4),
        # Without bf16 instructions, torch's matrix products are over 20 times slower than in fp32.
        "bf16": replace(base, bf16=True, tokens=tokens // 16),
        "lora": replace(
            base,
            title=f"{title} with LoRA of rank 16 on all linear layers",
            architecture=partial(with_lora, base=base.architecture),
            blocks="base_model.model.model.layers",
            lr=1e-3,
            packages=("peft",),
        ),
        "checkpointing": replace(base, title=f"{title}, blocks recomputed", checkpointing=True),
        "experts": replace(
            base,
            title=f"{title} with each FFN replaced by 8 experts of a quarter its width, 2 a token",
            architecture=partial(mixtral, **shape),
        ),
        "long": replace(base, tokens=4 * tokens),
    }


def qlora(variants: dict[str, Workload]) -> dict[str, Workload]:
    """The LoRA variation on a 4-bit base, as it is and with PEFT's default of recomputed blocks."""
    lora, base = variants["lora"], partial(in_4_bits, base=variants["long"].architecture)
    kept = replace(
        lora,
        title=f"{lora.title}, on a base in NF4",
        architecture=partial(with_lora, base=base),
        packages=("peft", "bitsandbytes"),
        max_gathered=0.9,  # the embedding, which is not quantized, is half of the bytes
    )
    recomputed = replace(kept, title=f"{kept.title}, blocks recomputed", checkpointing=True)
    return {"qlora": kept, "qlora-checkpointing": recomputed}


VARIATIONS = variations("Llama 30M", 8192, 256, layers=8, width=512, hidden=1408, heads=8)
_TINY_VARIATIONS = variations("A tiny Llama", 256, 64, layers=8, width=32, hidden=96, heads=2)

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
    # Its tied embedding, which stays gathered from forward to backward, is 0.31 of its weights.
    "gpt2": Workload("GPT-2 124M", gpt2, "transformer.h", 50257, tokens=128, max_gathered=0.6),
    "llama-deep": deep_llama(48),
    **VARIATIONS,
    **qlora(VARIATIONS),
    "mixture": mixture(8, layers=4),
    "mixture-long": replace(mixture(8, layers=4), sequences=4),
    "mixture-2b": replace(mixture(2, layers=6), lr=2e-5, sequences=2, bf16=True, max_gathered=1.0),
    "mixture-tiny": replace(
        mixture(8, layers=2),
        title="Mixtral with 2 layers of width 32 and 16 experts, 2 a token",
        architecture=partial(sparse_mixtral, layers=2, width=32, hidden=48, heads=4),
        vocabulary=256,
        tokens=16,
        lr=1e-3,
        bf16=True,
        max_gathered=1.0,
    ),
    "ulysses": shared_sequence(16, 2048 // 8, 128256 // 8, tokens=8192 // 8),
    "ulysses-tiny": shared_sequence(8, 32, 256, tokens=32),
    **{f"tiny-{name}": workload for name, workload in _TINY_VARIATIONS.items()},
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
