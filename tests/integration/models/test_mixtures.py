"""Transformers' mixtures, split by one config line, against one plain process."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from experts import config
from oracle import Twins, adamw, batch, close, sgd
from ranks import on_ranks

from zeroimpl import ZeroEngine
from zeroimpl.config import ConfigError
from zeroimpl.parallel.experts import grouped
from zeroimpl.parallel.experts.exchange import TokenExchange

FAMILIES = "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bf16"}}
ALL_EXPERTS = {"num_experts_per_tok": 8, "n_group": 1}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def whole_gathers(engine):
    split = [unit.name for unit in engine.plan.units if unit.placement is not None]
    assert split
    return sum(engine.stats().gathers[name] for name in split)


def with_rank_0_at_home(twins, loss):
    """Return a loss for which all of rank 0's tokens go to experts 0 and 1, which are its own."""
    ranks = []

    def reroute(module, args):
        hidden, index, weights = args
        return hidden, index if ranks[-1] else torch.arange(2).expand_as(index), weights

    for model in (twins.model, twins.plain.model):
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(reroute)
    return lambda model, rank, step: (ranks.append(rank), loss(model, rank, step))[1]


@pytest.mark.parametrize(
    ("ranks", "ways", "family", "stage", "precision", "reentrant"),
    [
        (2, 2, "mixtral", 1, "fp32", None),
        (2, 2, "mixtral", 3, "fp16", False),
        (2, 2, "qwen3_moe", 3, "fp32", True),
        (2, 2, "deepseek_v3", 2, "fp32", False),
        (2, 2, "deepseek_v3", 3, "autocast", True),
        (2, 2, "gpt_oss", 0, "fp32", True),
        (2, 2, "gpt_oss", 2, "bf16", None),
        (4, 2, "mixtral", 2, "fp32", True),
        (4, 4, "qwen3_moe", 1, "fp32", False),
        (4, 2, "deepseek_v3", 3, "fp32", None),
        (4, 4, "gpt_oss", 3, "fp32", False),
    ],
)
@on_ranks()
def test_training_gives_the_plain_result(ranks, ways, family, stage, precision, reentrant):
    """The losses include the router's.

    On 4 ranks, gpt-oss's last rank receives no token, and in the second step rank 0 sends none.
    """
    from mixtures import causal_lm, lm_loss

    # In 16 bits, rounding could tip a router's choice, so there each token uses all experts.
    model = causal_lm(family, **{} if precision == "fp32" else ALL_EXPERTS)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    more, tolerance = (AUTOCAST, 6e-2) if precision == "autocast" else ({}, None)
    settings = config(stage, ways, precision, gradient_clipping=1.0, **more)
    twins = Twins(model, settings, adamw if precision == "fp32" else sgd, tolerance)
    for step in range(2):
        sends_none = ranks == 4 and step == 1
        loss_of = with_rank_0_at_home(twins, lm_loss) if sends_none else lm_loss
        start = TokenExchange.start_dispatch
        with mock.patch.object(
            TokenExchange, start.__name__, autospec=True, side_effect=start
        ) as spy:
            loss = loss_of(twins.engine, twins.rank, step)
        if sends_none and twins.rank == 0:
            assert [any(call.args[2].sent[1:]) for call in spy.call_args_list] == [False, False]
        close(loss, loss_of(twins.plain.model, twins.rank, step), twins.tolerance)
        twins.engine.backward(loss)
        twins.plain_backward(loss_of)
        twins.step(check_gradients=sends_none or not step, check_weights=bool(step))


@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_a_rank_may_have_no_tokens(family):
    """Attention needs a token, so a block runs alone."""
    from mixtures import causal_lm

    def loss(block, tokens):
        output = block(batch(0, 0, 1, tokens, 16).requires_grad_())
        return (output[0] if isinstance(output, tuple) else output).square().sum() / 50

    twins = Twins(causal_lm(family).model.layers[-1].mlp, config(2))
    twins.engine.backward(loss(twins.engine, 5 * twins.rank))
    twins.plain.backward(loss(twins.plain.model, 5), 1 / 2)
    twins.step()


@pytest.mark.parametrize(("family", "stage"), list(zip(FAMILIES, (3, 0, 1, 2), strict=True)))
@on_ranks(2)
def test_a_rank_may_send_none_of_its_tokens(family, stage):
    """Whatever the token, two of rank 0's experts have positive scores, and rank 1's have zeros."""
    from mixtures import causal_lm, lm_loss

    model = causal_lm(family)
    for name, tensor in model.state_dict().items():
        if name.endswith(("mlp.gate.weight", "router.weight")):
            tensor[2:4], tensor[4:] = -tensor[:2], 0
        elif name.endswith("router.bias"):
            tensor.zero_()
    twins = Twins(model, config(stage, gradient_clipping=1.0), adamw).train(lm_loss, 1)
    loads = torch.stack([*twins.engine.expert_load().values()])
    assert loads[:, :4].any(1).all() and not loads[:, 4:].any()


@pytest.mark.parametrize("change", ["patch", "decorated subclass", "subclass with a gate", None])
@on_ranks(2)
def test_only_transformers_own_forward_gives_way_to_grouped_products(change):
    from mixtures import causal_lm, lm_loss

    model = causal_lm("mixtral", num_hidden_layers=1)
    experts = model.model.layers[0].mlp.experts
    kind, original = type(experts), type(experts).forward

    def doubled(self, *args):
        return 2 * original(self, *args)

    class Decorated(kind):
        forward = torch.enable_grad()(doubled)

    class WithGate(kind):
        def _apply_gate(self, both):
            return super()._apply_gate(both)

        def forward(self, *args):
            return doubled(self, *args)

    kinds = {"decorated subclass": Decorated, "subclass with a gate": WithGate}
    experts.__class__ = kinds.get(change, kind)
    with (
        mock.patch.object(kind, "forward", doubled if change == "patch" else original),
        mock.patch.object(grouped, "_products", wraps=grouped._products) as products,
    ):
        Twins(model, config(2)).train(lm_loss, 1)
    assert products.called == (change is None)


@on_ranks(2)
def test_deepspeeds_keys_are_checked_against_a_real_model():
    from mixtures import causal_lm

    model, settings = causal_lm("deepseek_v3"), config(2)
    settings["expert_parallel"] |= {
        **{"preset_model": "deepseek_v3", "moe_layer_pattern": r"model\.layers\.\d+\.mlp"},
        **{"top_k": 2, "score_func": "sigmoid", "route_norm": True, "routed_scaling_factor": 2.5},
        **{"num_expert_groups": 2, "num_limited_groups": 1, "router_pattern": "gate"},
        **{"has_shared_experts": True, "shared_experts_pattern": "shared_experts"},
    }
    with pytest.raises(ConfigError, match=r"preset_model: is 'deepseek_v3', but .* is 'mixtral'"):
        ZeroEngine(causal_lm("mixtral"), settings)
    assert sum(unit.placement is not None for unit in ZeroEngine(model, settings).plan.units) == 2


def with_lora(family, **targets):
    import peft
    from mixtures import causal_lm

    model = causal_lm(family, output_router_logits=False)
    targets = {"target_modules": ["o_proj"], **targets}
    return peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **targets))


@pytest.mark.parametrize(
    ("family", "stage", "targets"),
    [
        ("mixtral", 2, {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("qwen3_moe", 3, {}),
        ("deepseek_v3", 3, ON_EXPERTS),
        ("qwen3_moe", 1, {"modules_to_save": ["experts"]}),
        ("gpt_oss", 3, {"target_parameters": ["gate_up_proj", "down_proj_bias"]}),
    ],
)
@on_ranks(2)
def test_lora_gives_the_plain_result_and_gathers_no_whole_experts(family, stage, targets):
    from mixtures import lm_loss

    model = with_lora(family, **targets)
    if stage == 3:
        model.activation_checkpointing_enable({"use_reentrant": False})
    twins = Twins(model, config(stage), adamw).train(lm_loss, 2, check_weights=False)
    assert whole_gathers(twins.engine) == 0
    twins.check_weights()


@on_ranks(2)
def test_a_rank_with_nan_and_no_weight_still_trains_the_adapters_of_its_experts():
    from mixtures import lm_loss

    twins = Twins(with_lora("mixtral", **ON_EXPERTS), config(2))
    if twins.rank == 0:
        twins.model.get_input_embeddings().register_forward_hook(lambda *args: args[2] * torch.nan)
    twins.engine.backward(lm_loss(twins.engine, twins.rank, 0), weight=5 * twins.rank)
    twins.plain.backward(lm_loss(twins.plain.model, 1, 0), 1)
    twins.step()


@on_ranks(2)
def test_lora_forms_no_tensor_of_the_size_of_the_local_experts():
    from mixtures import lm_loss

    engine = ZeroEngine(with_lora("mixtral", **ON_EXPERTS), config(2), optimizer=adamw)
    with torch.profiler.profile(profile_memory=True) as profile:
        lm_loss(engine, 0, 0).backward()
    sizes = {event.self_cpu_memory_usage for event in profile.events()}
    assert len(sizes) > 10 and sizes.isdisjoint({4 * 4 * 48 * 16, 4 * 8 * 48 * 16})


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_adapters_are_switched_merged_and_saved(stage, tmp_path):
    import peft
    import safetensors.torch
    from mixtures import lm_loss, words

    model = with_lora("mixtral", **ON_EXPERTS)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    settings = config(stage, own={"generation": {"merge_lora": True}})
    twins = Twins(model, settings, adamw).train(lm_loss, 1, check_weights=False)
    engine, plain, rank = twins.engine, twins.plain.model, twins.rank

    @torch.no_grad()
    def compare():
        close(lm_loss(engine, rank, 0), lm_loss(plain, rank, 0))

    for context in (peft.PeftModel.disable_adapter, nullcontext):
        with context(model) if rank else nullcontext(), context(plain):
            if rank:  # rank 0 lends its experts, and is outside the block
                compare()
        engine.fence()
    options = {"input_ids": words(rank, 1), "max_new_tokens": 1 + 3 * rank, "do_sample": False}
    assert torch.equal(model.generate(**options), plain.generate(**options))
    assert whole_gathers(engine) == 0

    refused = pytest.raises(RuntimeError, match="have different LoRA adapters active")
    with refused, model.disable_adapter() if rank else nullcontext():
        compare()
    for change in (
        lambda m: m.base_model.set_adapter(["default", "other"]),
        lambda m: m.set_adapter("default"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
    ):
        change(model), change(plain), compare()

    model.save_pretrained(tmp_path, selected_adapters=["default"], is_main_process=rank == 0)
    engine.fence()
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(plain))
    found = {name: t for bucket in engine.weight_buckets() for name, t in bucket}
    model.merge_adapter()
    with model.disable_adapter(), plain.disable_adapter():  # which unmerges in the forward
        compare()
    expected = plain.merge_and_unload().model.layers[1].mlp.experts.down_proj[7]
    close(found["model.layers.1.block_sparse_moe.experts.7.w2.weight"], expected)
    engine = model.merge_and_unload()
    compare()


@pytest.mark.parametrize(("family", "stage"), [("mixtral", 2), ("gpt_oss", 1)])
@on_ranks(2)
def test_save_pretrained_writes_whole_experts(family, stage, tmp_path):
    from mixtures import causal_lm, lm_loss

    twins = Twins(causal_lm(family), config(stage)).train(lm_loss, 1, check_weights=False)
    twins.model.save_pretrained(tmp_path / "all", is_main_process=twins.rank == 0)
    dist.barrier()
    if twins.rank == 0:
        twins.model.save_pretrained(tmp_path / "alone")
    twins.engine.fence()
    for folder in ("all", "alone"):
        loaded = type(twins.model).from_pretrained(tmp_path / folder)
        torch.testing.assert_close(loaded.state_dict(), twins.plain.model.state_dict())
