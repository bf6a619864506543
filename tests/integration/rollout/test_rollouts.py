"""Generating with, and streaming the weights of, models of Transformers and PEFT."""

import runpy
from copy import deepcopy
from itertools import chain
from pathlib import Path

import architectures
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from live_bytes import LiveBytes
from oracle import assert_released, config, seeded
from quantized import FORMS, QuantizedModel
from ranks import on_ranks
from safetensors.torch import load_file
from talkers import shards

from benchmarks.training import generate as benchmark
from zeroimpl import ZeroEngine, linear, zero

SIZES = {"vocab_size": 61, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MERGING = {"generation": {"merge_lora": True}}
MIB = 2**20


def build(kind="Llama", **more):
    torch.manual_seed(0)
    settings = getattr(transformers, f"{kind}Config")(**SIZES | more)
    return transformers.AutoModelForCausalLM.from_config(settings).eval()


def with_lora(model, **options):
    settings = peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, settings, autocast_adapter_dtype=False).eval()
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data.add_(torch.randn_like(param) / 20)
    return model


def words():
    return torch.randint(3, 61, (2, 5), generator=seeded(dist.get_rank()))


def logits_of(generator, **options):
    tokens = 2 + 3 * dist.get_rank()
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    out = generator.generate(words(), output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(out.logits)


def streamed(engine, **options):
    return dict(chain.from_iterable(engine.weight_buckets(**options)))


def save(model, folder):
    model.save_pretrained(folder)  # which only rank 0 writes
    dist.barrier()


def four_bit(folder, **more):
    save(build(**more), folder)
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=packing)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # so that the oracle computes alike on any CPU
    return model


# Generating


@pytest.mark.parametrize("budget", [None, 100_000])
@on_ranks(2)
def test_lora_in_bf16_gives_the_plain_models_bits_by_default(budget):
    plain = with_lora(build().bfloat16())
    settings = config(3, "bf16", own={"generation": {"max_gathered_bytes": budget}})
    engine = ZeroEngine(deepcopy(plain), settings)
    assert torch.equal(logits_of(engine, synced_gpus=True), logits_of(plain))


@pytest.mark.parametrize(("stage", "precision", "dora"), [(3, "bf16", False), (2, "fp32", True)])
@on_ranks(2)
def test_merging_leaves_the_shards_as_they_were(stage, precision, dora):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    plain = with_lora(build().to(dtype), use_dora=dora)
    engine = ZeroEngine(deepcopy(plain), config(stage, precision, own=MERGING))
    before, calls = shards(engine), []
    layer = engine.module.get_base_model().model.layers[0].mlp.up_proj
    layer.lora_A.default.register_forward_hook(lambda *_: calls.append(1))
    merged = logits_of(engine)
    assert not calls and shards(engine) == before and "forward" not in vars(layer)
    assert_released(engine)

    reference = deepcopy(plain).float().merge_and_unload()
    for param in reference.parameters():
        param.data = param.data.to(dtype)
    reference.model.rotary_emb = plain.get_base_model().model.rotary_emb
    torch.testing.assert_close(merged, logits_of(reference))


@on_ranks(2)
def test_merged_layers_give_way_when_the_copy_is_not_what_is_wanted():
    plain = with_lora(build())
    model = deepcopy(plain)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=10)
    engine = ZeroEngine(model, config(3, own=MERGING), optimizer=optimizer)
    with engine.generating():
        with model.disable_adapter(), plain.disable_adapter():
            assert torch.equal(logits_of(engine), logits_of(plain))
        engine.backward(engine(words(), labels=words()).loss)
        engine.step()
        inside = logits_of(engine)
    assert not torch.allclose(inside, logits_of(plain), atol=1e-3)
    plain.load_state_dict(engine.full_state_dict())
    assert torch.equal(inside, logits_of(plain))


@on_ranks(2)
def test_layers_whose_merged_copies_do_not_fit_run_unmerged():
    plain = with_lora(build())
    generation = {"merge_lora": True, "max_gathered_bytes": 200_000}
    engine = ZeroEngine(deepcopy(plain), config(2, own={"generation": generation}))
    with pytest.warns(UserWarning, match="of LoRA's 14 layers run unmerged"), engine.generating():
        merged = [m for m in engine.module.modules() if "forward" in vars(m)]
        assert 150_000 < sum(layer.weight.nbytes for layer in merged) <= 200_000
        torch.testing.assert_close(logits_of(engine), logits_of(plain))


@on_ranks(2)
def test_a_quantized_base_is_merged_for_a_server_only(tmp_path):
    import bitsandbytes as bnb

    plain = with_lora(four_bit(tmp_path))
    engine = ZeroEngine(with_lora(four_bit(tmp_path)), config(3, own=MERGING))
    before = shards(engine)
    with engine.generating():
        assert not any("forward" in vars(module) for module in engine.modules())
    torch.testing.assert_close(logits_of(engine), logits_of(plain), rtol=0, atol=1e-6)
    weights, layer = streamed(engine), plain.get_base_model().model.layers[1].mlp.up_proj
    assert weights.keys() == build().state_dict().keys() and shards(engine) == before
    base = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    expected = base + layer.get_delta_weight("default")
    torch.testing.assert_close(weights["model.layers.1.mlp.up_proj.weight"], expected)


@pytest.mark.parametrize("form", ["float8", "frozen in 8 bits"])
@on_ranks(2)
def test_units_that_are_gathered_in_8_bits(form):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, budget = build(), {"generation": {"max_gathered_bytes": 200_000}}
    if form == "float8":
        convert_to_float8_training(model.model.layers, config=Float8LinearConfig(emulate=True))
    else:
        model.requires_grad_(False)
    plain, zero = deepcopy(model), {"zero_quantized_nontrainable_weights": form != "float8"}
    engine = ZeroEngine(model, config(3, zero=zero, own=budget))
    plain.load_state_dict(streamed(engine))
    for _ in range(2):
        torch.testing.assert_close(logits_of(engine), logits_of(plain))
    assert_released(engine)


# Streaming

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.mark.parametrize(
    ("kind", "more", "lora"),
    [
        ("Llama", {"tie_word_embeddings": True}, {"modules_to_save": ["norm"]}),
        ("GPT2", {}, {"use_dora": True}),
        ("GPTNeoX", {}, None),
        ("Mixtral", {"num_local_experts": 3}, None),
        ("Mixtral", {"num_local_experts": 3}, EXPERTS),
    ],
)
@on_ranks(2)
def test_the_weights_are_those_that_save_pretrained_writes(kind, more, lora, tmp_path):
    model = build(kind, **more) if lora is None else with_lora(build(kind, **more), **lora)
    plain = deepcopy(model) if lora is None else deepcopy(model).merge_and_unload()
    save(plain, tmp_path)
    weights = streamed(ZeroEngine(model, config(3)), bucket_bytes=100_000)
    torch.testing.assert_close(weights, load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    "name", ["LlavaForConditionalGeneration", "Qwen2MoeForCausalLM", "T5ForConditionalGeneration"]
)
@on_ranks(2)
def test_a_loaded_model_gives_its_checkpoint_back(name, tmp_path):
    save(model := architectures.build(name), tmp_path)
    weights = streamed(ZeroEngine(type(model).from_pretrained(tmp_path), config(3)))
    torch.testing.assert_close(weights, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("bits", [None, 6])
@on_ranks(2)
def test_the_adapters_of_zeroimpl_linear_are_merged(bits):
    packing = bits and linear.QuantizationConfig(q_bits=bits)
    with linear.Init(linear.LoRAConfig(lora_r=4), packing):
        plain = build()
    for param in (param for param in plain.parameters() if param.requires_grad):
        param.data.normal_(std=0.05)
    served = build()
    served.load_state_dict(streamed(ZeroEngine(deepcopy(plain), config(3))))
    torch.testing.assert_close(logits_of(served), logits_of(plain))


@on_ranks(2)
def test_a_layer_in_an_unknown_format_is_sent_as_it_is_and_never_merged():
    model = build()
    layer = model.model.layers[0].mlp.up_proj
    layer.scale = torch.nn.Parameter(torch.rand(3), requires_grad=False)
    adapted = with_lora(model, target_modules=["up_proj"])
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    engine, name = ZeroEngine(adapted, config(3)), "model.layers.0.mlp.up_proj"
    with pytest.raises(ValueError, match=r"merge LoRA into .*0\.mlp\.up_proj.*cannot dequantize"):
        engine.weight_buckets()
    with adapted.disable_adapter():
        weights = streamed(engine, dtype=torch.bfloat16)
    assert weights[f"{name}.weight"].dtype == torch.float8_e4m3fn
    assert weights[f"{name}.scale"].dtype == torch.float32


@on_ranks(2)
def test_weights_that_transformers_has_split_are_fused_again(tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    model, names = build(), ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
    model._weight_conversions = [WeightConverter("mlp.fused.weight", names, [Chunk(dim=0)])]
    save(model, tmp_path)
    weights = streamed(ZeroEngine(model, config(3)), bucket_bytes=1)
    assert weights["model.layers.1.mlp.fused.weight"].shape == (256, 64)
    torch.testing.assert_close(weights, load_file(tmp_path / "model.safetensors"))


@on_ranks(2)
def test_an_adapter_on_one_of_two_tied_weights_unties_them():
    plain = with_lora(build(tie_word_embeddings=True), target_modules=["lm_head"])
    engine = ZeroEngine(deepcopy(plain), config(3))
    served = build(tie_word_embeddings=False)
    with pytest.warns(UserWarning, match="ties lm_head.weight to model.embed_tokens.weight"):
        served.load_state_dict(streamed(engine))
    torch.testing.assert_close(logits_of(served), logits_of(plain))
    assert streamed(engine, skip_frozen=True).keys() == {"lm_head.weight"}


@pytest.mark.slow
@on_ranks(2)
def test_skip_frozen_keeps_the_weights_whose_adapter_is_merged_or_disabled():
    model = with_lora(build(), target_modules=["q_proj"])
    engine = ZeroEngine(model, config(3))
    expected = streamed(engine, skip_frozen=True)
    assert len(expected) == 2
    with zero.GatheredParameters(model.parameters()):
        model.merge_adapter()
        torch.testing.assert_close(streamed(engine, skip_frozen=True), expected)
        model.unmerge_adapter()
    with model.disable_adapter():
        assert streamed(engine, skip_frozen=True).keys() == expected.keys()


@pytest.mark.parametrize("form", FORMS)
@on_ranks(2)
def test_a_quantized_weight_is_the_one_that_its_layer_computes_with(form):
    model = QuantizedModel(form, depth=2)
    layer = model.blocks[1].wide.base
    with torch.no_grad():
        expected = (layer(torch.eye(layer.in_features)) - layer.bias).T
    weight = streamed(ZeroEngine(model, config(3)), dtype=torch.float32)[
        "blocks.1.wide.base.weight"
    ]
    torch.testing.assert_close(weight, expected.float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", ["DoRA", "4 bits", "experts"])
@on_ranks(2)
def test_one_bucket_covers_merging_dequantizing_and_converting(case, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
    if case == "experts":
        model = build("Mixtral", num_local_experts=2, **sizes)
    else:
        base = build(**sizes) if case == "DoRA" else four_bit(tmp_path, **sizes)
        model = with_lora(base, use_dora=case == "DoRA")
    engine = ZeroEngine(model, config(3))
    assert all(map(len, engine.weight_buckets(torch.bfloat16, 3 * MIB)))  # which also loads code
    with LiveBytes() as live:
        buckets = engine.weight_buckets(torch.bfloat16, 3 * MIB)
        total = sum(sum(weight.nbytes for _, weight in bucket) for bucket in buckets)
    assert total > 6 * MIB and MIB / 2 < live.peak < 3.2 * MIB


# The example and the benchmark


@on_ranks(2)
def test_the_reward_of_the_grpo_example_rises():
    rewards = runpy.run_path(str(Path(__file__).parents[3] / "examples/grpo.py"))["train"](60)
    assert rewards[0] < 0.15 and min(rewards[-5:]) > 0.7


@on_ranks(2)
def test_the_benchmarks_ways_give_the_same_tokens():
    sizes = {"layers": 2, "width": 64, "batch": 2, "tokens": 3, "rounds": 1}
    result = benchmark.on_rank(sizes | {"lora": True, "only": benchmark.WAYS})
    assert list(result["same"].values()) == [True] * 5
