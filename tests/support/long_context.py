"""Tiny Transformers decoders, and batches whose tokens do not divide among ranks."""

import oracle
import torch
import transformers as hf
from oracle import seeded

WORDS = 53
_COMMON = {
    **{"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "head_dim": 4},
    **{"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.2},
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4, "num_attention_heads": 3, "num_key_value_heads": 1},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 3.0},
    "gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0) | {"n_positions": 32},
    "stablelm": {"partial_rotary_factor": 0.5},
    "llama4_text": {"floor_scale": 3, "no_rope_layers": [1, 0], "attention_chunk_size": 4}
    | {"num_local_experts": 2, "intermediate_size_mlp": 8},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
    | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4)
    | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}
    | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def causal_lm(family="llama", attention=None, **changes):
    """Six heads share three key heads, so on two ranks one is needed by both."""
    torch.manual_seed(0)
    settings = hf.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    return hf.AutoModelForCausalLM.from_config(settings, attn_implementation=attention)


def config(stage, ways=2, precision="fp32", **rest):
    return oracle.config(stage, precision, sequence_parallel_size=ways, **rest)


def batch(rank, step):
    """By turns: packed documents, padding, and a prompt that fills the first rank's tokens."""
    length = 11 + 2 * rank
    ids = torch.randint(3, WORDS, (2, length), generator=seeded(rank, step))
    given = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if step % 3 == 0:
        documents = [(3, 5, length - 8), (length - 2, 2)]
        rows = [torch.cat([torch.arange(size) for size in sizes]) for sizes in documents]
        given["position_ids"] = torch.stack(rows)
    elif step % 3 == 1:
        given["attention_mask"] = mask = torch.ones_like(ids)
        mask[0, :4], mask[1, -3:] = 0, 0
        given["labels"][mask.roll(1, 1) * mask == 0] = -100
    else:
        given["labels"][:, : length // 2 + 2] = -100
    return given


def lm_loss(model, rank, step):
    return model(**batch(rank, step)).loss
