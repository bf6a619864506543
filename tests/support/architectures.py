"""Tiny Transformers models, each with a function that makes one rank's batch."""

import torch
import transformers as hf

WORDS = 67
SMALL = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**SMALL, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}
EXPERTS = {**DECODER, "num_experts_per_tok": 1}
SEQ2SEQ = {"vocab_size": WORDS, "d_model": 24, "pad_token_id": 0, "decoder_start_token_id": 1}
BART = SEQ2SEQ | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 40}.items()
}
T5 = SEQ2SEQ | {"d_kv": 12, "d_ff": 40, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
WAVE = TEXT | {
    "conv_dim": (8, 8),
    "conv_stride": (4, 4),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}


def words(generator, length=7):
    return torch.randint(3, WORDS - 1, (2, length), generator=generator)


def text(generator):
    ids = words(generator)
    return {"input_ids": ids, "labels": ids}


def pairs(generator):
    return {"input_ids": words(generator), "labels": words(generator, 5)}


def pixels(generator):
    return {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator)}


def images(generator):
    return {**pixels(generator), "labels": torch.randint(2, (2,), generator=generator)}


def waves(generator):
    return {"input_values": torch.randn(2, 300, generator=generator), "labels": words(generator, 4)}


def spectra(generator):
    features = torch.randn(2, 8, 20, generator=generator)
    return {"input_features": features, "labels": words(generator, 5)}


def captions(generator):
    return {**pixels(generator), "input_ids": words(generator), "return_loss": True}


def maybe_illustrated(generator):
    """About half of the batches have no image, so ranks differ in whether the tower runs."""
    ids = words(generator)
    if torch.rand((), generator=generator) < 0.5:
        return {"input_ids": ids, "labels": ids}
    ids[:, :4] = WORDS - 1
    return {**pixels(generator), "input_ids": ids, "labels": ids}


ARCHITECTURES = {
    # Decoders
    "GPT2LMHeadModel": (TEXT, text),
    "LlamaForCausalLM": (DECODER, text),
    "Qwen3ForCausalLM": (DECODER | {"head_dim": 12, "tie_word_embeddings": True}, text),
    "Gemma2ForCausalLM": (DECODER | {"head_dim": 12}, text),
    "GPTNeoXForCausalLM": (TEXT | {"hidden_size": 32}, text),
    "BloomForCausalLM": (TEXT, text),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 40, "word_embed_proj_dim": 16}, text),
    "MambaForCausalLM": (TEXT | {"state_size": 4}, text),
    # Encoders
    "BertForMaskedLM": (TEXT, text),
    "AlbertForMaskedLM": (TEXT | {"embedding_size": 8, "num_hidden_layers": 3}, text),
    "DebertaV2ForMaskedLM": (TEXT | {"relative_attention": True, "pos_att_type": ["c2p"]}, text),
    # Encoder-decoders
    "T5ForConditionalGeneration": (T5, pairs),
    "BartForConditionalGeneration": (BART, pairs),
    # Mixtures of experts
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 8, "output_router_logits": True}, text),
    "Qwen2MoeForCausalLM": (
        EXPERTS
        | {"num_experts": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        text,
    ),
    "SwitchTransformersForConditionalGeneration": (
        T5
        | {
            "num_experts": 8,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "router_jitter_noise": 0.0,
        },
        pairs,
    ),
    # Vision
    "ViTForImageClassification": (VISION, images),
    "SwinForImageClassification": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [1, 2],
            "window_size": 2,
        },
        images,
    ),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [2, 1], "layer_scale_init_value": 1.0},
        images,
    ),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "hidden_act": "gelu"},
        images,
    ),
    # Audio
    "WhisperForConditionalGeneration": (
        BART
        | {
            "num_mel_bins": 8,
            "max_source_positions": 10,
            "max_target_positions": 9,
            "eos_token_id": 2,
            "bos_token_id": 1,
        },
        spectra,
    ),
    "Wav2Vec2ForCTC": (WAVE, waves),
    "WavLMForCTC": (WAVE, waves),
    # Multimodal
    "CLIPModel": ({"text_config": TEXT, "vision_config": VISION, "projection_dim": 8}, captions),
    "LlavaForConditionalGeneration": (
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": WORDS - 1,
        },
        maybe_illustrated,
    ),
}


def build(name):
    """Dropout is off, since the oracle draws all ranks' masks from one generator."""
    hf.logging.set_verbosity_error()
    cls = getattr(hf, name)
    config = cls.config_class(**ARCHITECTURES[name][0])
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return cls(config).train()
