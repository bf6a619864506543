"""With `zeroimpl.tiling`, Transformers' models train as they do in one plain process."""

import copy
import warnings

import peft
import pytest
import torch
import transformers as hf
from architectures import DECODER, WORDS, build
from live_bytes import LiveBytes
from mixtures import causal_lm
from oracle import Twins, close, config, seeded, sgd
from quantized import four_bit
from ranks import on_ranks
from stores import device_for, offloaded
from torch import nn

from zeroimpl import ConfigError, ConfigWarning, ZeroEngine
from zeroimpl.checkpointing import checkpoint
from zeroimpl.tiling.logits import LazyLogits

TILING = {"enabled": True, "mlp_tokens": 6, "logits_tokens": 5}


def note_tokens(module, tokens):
    """Watch a module's forward. With a hook, the layer around it would run untiled."""
    forward = module.forward
    module.forward = lambda x: tokens.append(x.shape[-2]) or forward(x)


def tiled(stage, precision="fp32", own=None, **rest):
    warnings.filterwarnings("error", "zeroimpl.tiling has to compute the whole logits")
    return config(stage, precision, own={"tiling": TILING, **(own or {})}, **rest)


def decoder(family="llama", **changes):
    sizes = DECODER | {"initializer_range": 0.2, "use_cache": False} | changes
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **sizes))


def words(rank, step):
    """The ranks have different numbers of tiles."""
    return torch.randint(3, WORDS, (2, (4, 11, 8)[(rank + step) % 3]), generator=seeded(rank, step))


def loss(model, rank, step):
    ids = words(rank, step)
    return model(input_ids=ids, labels=ids.masked_fill(ids % 4 == 0, -100), use_cache=False).loss


def assert_gathered_and_reduced_once(engine, rank):
    before = engine.stats()
    engine.backward(loss(engine, rank, 1))
    after = engine.stats()
    assert set((after.gathers - before.gathers).values()) <= {1, 2}, after.gathers - before.gathers
    reductions = after.reductions - before.reductions
    assert set(reductions.values()) == {1}, reductions


@pytest.mark.parametrize(
    ("family", "changes", "stage", "precision", "store"),
    [
        ("llama", {"tie_word_embeddings": True}, 3, "fp32", "device"),
        ("gemma2", {"head_dim": 12, "final_logit_softcapping": 1.5}, 2, "fp32", "host"),
        ("cohere", {"logit_scale": 0.3}, 1, "bf16", "device"),
        ("granite", {"logits_scaling": 3.0}, 3, "fp16", "nvme"),
        ("phi", {}, 0, "fp16", "device"),  # its head has a bias
        ("bloom", {}, 3, "bf16", "host, simulated"),  # its MLP takes the residual too
    ],
)
@on_ranks(2)
def test_families_stages_and_stores(family, changes, stage, precision, store):
    settings = offloaded(tiled(stage, precision, gradient_accumulation_steps=2), store)
    with device_for(store):
        twins = Twins(decoder(family, **changes), settings).train(loss, steps=2)
        if stage == 3:
            assert_gathered_and_reduced_once(twins.engine, twins.rank)


@pytest.mark.parametrize(
    ("how", "stage", "runs"), [("torch", 3, 2), ("reentrant", 3, 3), ("on the host", 2, 2)]
)
@on_ranks(2)
def test_checkpointing(how, stage, runs):
    model, tokens = decoder(), []
    model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "on the host":
        model._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint)
    blocks, options = {"units": ["LlamaDecoderLayer"]}, {"cpu_checkpointing": True}
    twins = Twins(model, tiled(stage, own=blocks, activation_checkpointing=options))
    twins.train(loss, steps=2)
    gate = model.model.layers[0].mlp.gate_proj
    note_tokens(gate, tokens)
    assert_gathered_and_reduced_once(twins.engine, twins.rank)
    assert tokens == ([6, 6, 5, 5], [6, 5, 5])[twins.rank] * runs


@pytest.mark.parametrize("base", ["plain", "4 bits"])
@on_ranks(2)
def test_lora_on_the_mlps_and_the_head(base):
    model = decoder(hidden_size=32, intermediate_size=64)
    if base == "4 bits":
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear):
                options = {"bias": False, "quant_type": "nf4", "compress_statistics": False}
                model.set_submodule(name, four_bit(layer, **options))
        model.is_loaded_in_4bit = True
    targets = ["up_proj", "down_proj", "lm_head"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    twins = Twins(model, tiled(3))
    twins.train(loss, steps=2)
    assert_gathered_and_reduced_once(twins.engine, twins.rank)
    ids = words(twins.rank, 1)
    with torch.no_grad(), model.disable_adapter(), twins.plain.model.disable_adapter():
        logits, expected = twins.engine(input_ids=ids).logits, twins.plain.model(ids).logits
    close(logits.clone(), expected)


@on_ranks(2)
def test_a_forward_without_the_adapters_has_a_backward_without_them():
    def difference(model, rank, step):
        with getattr(model, "module", model).disable_adapter():
            without = loss(model, rank, step)
        return loss(model, rank, step) - without / 2

    adapters = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(decoder(num_hidden_layers=1), adapters)
    model.get_input_embeddings().requires_grad_()
    Twins(model, tiled(3)).train(difference, steps=1)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@on_ranks(2)
def test_autocast(dtype):
    settings = tiled(3, torch_autocast={"enabled": True, "dtype": dtype})
    settings |= {"fp16": {"initial_scale_power": 8}} if dtype == "fp16" else {}
    Twins(decoder(), settings, tolerance=6e-2).train(loss, steps=2)


@pytest.mark.parametrize(
    ("family", "ways", "inner"),
    [("qwen3_moe", 1, "experts.act_fn"), ("deepseek_v3", 2, "shared_experts.up_proj")],
)
@on_ranks(2)
def test_mixtures_keep_their_auxiliary_loss_and_tile_what_is_not_split(family, ways, inner):
    model, tokens = causal_lm(family), []
    block = {"expert_parallel": {"enabled": True, "autoep_size": ways}} if ways > 1 else {}
    twins = Twins(model, tiled(3, **block))
    module = model.model.layers[-1].mlp.get_submodule(inner)
    note_tokens(module, tokens)
    twins.train(loss, steps=2)
    assert 0 < max(tokens) <= (12 if ways == 1 else 6)  # a token has two experts


@on_ranks(2)
def test_lora_on_stacked_experts():
    adapters = peft.LoraConfig(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    Twins(peft.get_peft_model(causal_lm("mixtral"), adapters), tiled(3)).train(loss, steps=2)


@on_ranks(2)
def test_profiling_and_tracing(tmp_path):
    profile = {"enabled": True, "profile_step": 1, "output_file": str(tmp_path / "flops")}
    trace = {"path": str(tmp_path / "trace.json"), "skip_steps": 1, "steps": 1}
    twins = Twins(decoder(), tiled(3, own={"trace": trace}, flops_profiler=profile)).train(loss)
    assert twins.rank or "LlamaMLP" in (tmp_path / "flops").read_text()


@pytest.mark.parametrize("what", ["blocks", "model"])
@on_ranks(2)
def test_compiling(what):
    torch.compiler.reset()
    model, graphs = decoder(num_hidden_layers=1), []
    twins = Twins(model, tiled(3))
    for module in model.model.layers if what == "blocks" else [model]:
        module.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    twins.train(lambda model, rank, step: loss(model, rank, 1), steps=2)
    assert graphs


@on_ranks(2)
def test_shifted_labels_a_count_of_items_and_a_rank_without_labels():
    def counted(model, rank, step):
        ids = words(rank, step)[:, : 3 + 9 * (step % 2 == rank)]  # one rank has a single tile
        targets = ids.flip(1) if rank else torch.full_like(ids, -100)
        return model(input_ids=ids, labels=ids, shift_labels=targets, num_items_in_batch=37).loss

    Twins(decoder(), tiled(3)).train(counted, steps=2)


@pytest.mark.parametrize(("stage", "store"), [(3, "device"), (1, "host, simulated")])
@on_ranks(2)
def test_a_script_reads_the_logits(stage, store):
    def preference(model, rank, step):
        ids = words(rank, step)
        logits = model(input_ids=ids).logits[:, :-1] / 0.7
        chosen = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))
        return (chosen[0] - chosen[1]).sigmoid() + logits.clone().std()

    with device_for(store):
        twins = Twins(decoder(), offloaded(tiled(stage), store)).train(preference, steps=2)
        engine, plain, ids = twins.engine, twins.plain.model, words(twins.rank, 0)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "logits_to_keep": 0}
        assert torch.equal(engine.generate(ids, **options), plain.generate(ids, **options))
        output, late = engine(input_ids=ids, labels=ids), engine(input_ids=ids).logits
        engine.backward(output.loss)
        assert torch.equal(output.logits.argmax(-1), plain(ids).logits.argmax(-1))
        engine.step()
        with pytest.raises(RuntimeError, match=r"zeroimpl.tiling .* before the step"):
            late.argmax(-1)
        late, head = engine(input_ids=ids).logits, engine.module.lm_head.weight
        head.data.norm()
        late.argmax(-1)
        head.data[5].mul_(2)  # which moves no version counter
        with pytest.raises(RuntimeError, match="the head's weights have changed"):
            late.argmax(-1)


@on_ranks(1)
def test_a_copy_and_a_destroyed_engine_leave_a_plain_model():
    model, ids = decoder(), words(0, 1)
    engine = ZeroEngine(model, tiled(2), optimizer=sgd)
    assert type(model(ids).logits) is LazyLogits
    assert type(copy.deepcopy(model)(ids).logits) is torch.Tensor
    engine = ZeroEngine(model, tiled(3), optimizer=sgd)
    assert type(model(ids).logits) is LazyLogits
    engine.destroy()
    assert not any("forward" in vars(module) for module in model.modules())


@on_ranks(1)
def test_what_cannot_be_tiled_is_named():
    with pytest.raises(
        ConfigError, match=r"finds nothing to tile: Linear has no unsplit .* no get_"
    ):
        ZeroEngine(nn.Linear(2, 2), tiled(0))
    with pytest.warns(ConfigWarning, match="mlps: has no effect, so only the logits are tiled"):
        ZeroEngine(build("OPTForCausalLM"), tiled(0))
    with pytest.warns(ConfigWarning, match='has no "enabled" key, so it is off'):
        ZeroEngine(decoder(), config(0, own={"tiling": {"mlp_tokens": 3}}))


@on_ranks(1)
def test_eight_times_the_length_takes_no_more_bytes():
    def peak(tokens, **tiling):
        model = decoder(vocab_size=128_000, hidden_size=16, tie_word_embeddings=True)
        model.gradient_checkpointing_enable()
        engine = ZeroEngine(model, config(3, own={"tiling": tiling}), optimizer=sgd)
        ids = torch.randint(128_000, (1, tokens))
        with LiveBytes() as live:
            engine.backward(engine(input_ids=ids, labels=ids).loss)
        return live.peak

    untiled, long = peak(48), peak(8 * 48, enabled=True, logits_tokens=16)
    assert long <= untiled
    assert long < 8 * 48 * 128_000 * 4 / 2  # half of the whole logits
