"""`sequence_parallel_size` together with the engine's other features, against one plain process."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import clusters
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import Plain, Twins, adamw, close, sgd
from ranks import on_ranks
from stores import device_for, offloaded
from tiers import slow
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint

from zeroimpl import ZeroEngine, checkpointing, zero
from zeroimpl.activations.store import ActivationStore
from zeroimpl.config import ConfigError
from zeroimpl.moe import MoE
from zeroimpl.parallel.sequence.sliced import Places, Sliced
from zeroimpl.tiling.head import Head
from zeroimpl.utils import safe_get_full_grad

UNCHECKED = {"check_gradients": False, "check_weights": False}


def block_lengths(model):
    """Return a set that collects the numbers of tokens that the model's MLPs get."""
    lengths = set()
    for name, module in model.named_modules():
        if name.endswith("mlp"):
            module.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    return lengths


def gathering_at_most(width):
    """Fail if a tensor with more numbers for each token than this is put together."""

    def gather(places, rows, original=Places.gather):
        assert rows.shape[1] <= width
        return original(places, rows)

    return mock.patch.object(Places, "gather", gather)


def train_sliced(twins, loss, steps=2, extra_tokens=0, gathered=1, **checks):
    lengths = block_lengths(twins.model)
    with gathering_at_most(gathered):
        twins.train(loss, steps, **checks)
    assert 0 < max(lengths) <= -(-(11 + 2 * twins.rank + extra_tokens) // 2)


@pytest.mark.parametrize(
    ("ranks", "stage", "precision", "store", "top"),
    [
        (2, 3, "fp32", "host, simulated", {"gradient_allreduce_op": "sum"}),
        slow(2, 3, "bf16", "nvme, simulated", {"gradient_accumulation_steps": 2}),
        slow(2, 1, "fp16", "device, simulated", {}),
        slow(4, 2, "fp32", "optimizer on host, simulated", {"gradient_allreduce_op": "sum"}),
        slow(2, 2, "fp32", "host", {"gradient_accumulation_steps": 2}),
        slow(2, 3, "fp32", "device", {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    ],
)
@on_ranks()
def test_stores_and_precisions_without_a_race(ranks, stage, precision, store, top):
    """A check makes the host wait, which would hide a race, so only the last step has any."""
    from long_context import causal_lm, config, lm_loss

    with device_for(store):
        own = {"overlap": {"update": True, "spare_bytes": 2**30}} if "host" in store else {}
        settings = offloaded(config(stage, 2, precision, own=own, **top), store)
        twins = Twins(causal_lm(), settings, sgd, 6e-2 if "torch_autocast" in top else None)
        train_sliced(twins, lm_loss, 2, **UNCHECKED)
        twins.train(lm_loss, 1)


@pytest.mark.parametrize(
    ("stage", "ways", "zero_keys", "tolerance"),
    [
        slow(3, 4, clusters.HYBRID, None),
        slow(2, 2, clusters.HYBRID, None),
        slow(3, 2, clusters.SECONDARY | clusters.GRADIENTS, 0.3),
    ],
)
@on_ranks(4)
def test_several_nodes(stage, ways, zero_keys, tolerance):
    from long_context import causal_lm, lm_loss

    top = {"sequence_parallel_size": ways, "gradient_accumulation_steps": 2}
    settings = clusters.config(stage, zero_keys, **top)
    train_sliced(Twins(causal_lm(num_hidden_layers=1), settings, sgd, tolerance), lm_loss)


@pytest.mark.slow
@on_ranks(2)
def test_a_model_that_is_built_sharded(tmp_path):
    from long_context import causal_lm, config, lm_loss
    from safetensors.torch import save_file

    twins, path = Twins(causal_lm(), config(3)), tmp_path / f"{dist.get_rank()}.safetensors"
    save_file(twins.plain.model.state_dict(), path)
    dist.barrier()
    with zero.Init(config_dict_or_path=config(3)):
        twins.model = causal_lm()
    zero.load_safetensors(twins.model, tmp_path / "0.safetensors")
    twins.engine = ZeroEngine(twins.model, config(3), optimizer=sgd)
    train_sliced(twins, lm_loss)


def wrap_blocks(wrap, model):
    for number, block in enumerate(model.model.layers):
        model.model.layers[number] = wrap(block)


def zeroimpl_inside(model):
    model._set_gradient_checkpointing(True, checkpointing.checkpoint)


def zeroimpl_around(model):
    for block in model.model.layers:
        block.forward = partial(checkpointing.checkpoint, block.forward)


REENTRANT = {"checkpoint_impl": wrappers.CheckpointImpl.REENTRANT}
CHECKPOINTS = {
    "zeroimpl inside": zeroimpl_inside,
    "zeroimpl around": zeroimpl_around,
    "wrapper": partial(wrap_blocks, wrappers.checkpoint_wrapper),
    "reentrant wrapper": partial(wrap_blocks, partial(wrappers.checkpoint_wrapper, **REENTRANT)),
}


@pytest.mark.parametrize(
    ("kind", "when", "stage"),
    [
        ("zeroimpl around", "after", 3),
        slow("zeroimpl around", "before", 1),
        slow("zeroimpl inside", "before", 3),
        slow("wrapper", "before", 3),
        slow("wrapper", "after", 0),
        slow("reentrant wrapper", "before", 2),
        slow("reentrant wrapper", "after", 3),
    ],
)
@on_ranks(2)
def test_checkpoints_keep_only_own_tokens(kind, when, stage):
    """`when` they are set up is before or after the engine is built."""
    from long_context import causal_lm, config, lm_loss

    model, plain = causal_lm(), causal_lm()
    if when == "before":
        CHECKPOINTS[kind](model)
    settings = config(stage, activation_checkpointing={"cpu_checkpointing": True})
    engine = ZeroEngine(model, settings, optimizer=sgd)
    if when == "after":
        CHECKPOINTS[kind](model)
    spy = mock.patch.object(
        ActivationStore, "restore", autospec=True, side_effect=ActivationStore.restore
    )
    with spy as restore, gathering_at_most(0):
        engine.backward(lm_loss(engine, 0, 0))
    lm_loss(plain, 0, 0).backward()
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        close(safe_get_full_grad(param), expected.grad)
    own = 2 * (6 - dist.get_rank()) * 24
    sizes = [call.args[1].shape.numel() for call in restore.call_args_list]
    assert sizes.count(own) == 2 * kind.startswith("zeroimpl") and max(sizes, default=0) <= own


def lora(model, **options):
    import peft

    targets = {"target_modules": "all-linear", **options}
    targets |= {"r": 2, "lora_alpha": 1, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **targets))


def qlora(model):
    from quantized import four_bit

    for block in model.model.layers:
        block.mlp.up_proj = four_bit(block.mlp.up_proj, bias=False)
    model.lm_head = four_bit(model.lm_head, bias=False)
    model.is_loaded_in_4bit = True
    model.activation_checkpointing_enable({"use_reentrant": True})
    return lora(model, target_modules=["up_proj", "v_proj", "lm_head"])


def prompts(model):
    import peft

    options = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(model, options)


ADAPTERS = {
    "lora": partial(lora, modules_to_save=["embed_tokens", "lm_head", "norm"]),
    "dora": partial(lora, target_modules=["embed_tokens", "k_proj", "lm_head"], use_dora=True),
    "qlora": qlora,
    "prompts": prompts,
}


@pytest.mark.parametrize(
    ("kind", "stage"), [slow("lora", 3), slow("dora", 2), slow("qlora", 3), slow("prompts", 1)]
)
@on_ranks(2)
def test_adapters(kind, stage):
    from long_context import batch, causal_lm, config

    def loss(model, rank, step):
        given = batch(rank, 1)
        with torch.no_grad(), model.disable_adapter():
            reference = model(**given).loss
        return model(**given).loss * reference

    twins = Twins(ADAPTERS[kind](causal_lm(vocab_size=56, intermediate_size=16)), config(stage))
    train_sliced(twins, loss, extra_tokens=3, gathered=24 if kind == "prompts" else 1)


@pytest.mark.slow
@on_ranks(2)
def test_adapters_that_cannot_be_sliced_are_refused():
    import peft
    from long_context import causal_lm, config

    prefixes = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    for model, why in (
        (peft.get_peft_model(causal_lm(), prefixes), "prefix tuning runs it with a cache"),
        (lora(causal_lm(), alora_invocation_tokens=[5]), "depend on each token's place"),
    ):
        with pytest.raises(ConfigError, match=why):
            ZeroEngine(model, config(0))


@on_ranks(2)
def test_an_input_gets_the_plain_gradient():
    """As adversarial training needs it."""
    from long_context import batch, causal_lm, config

    twins, given, gradients = Twins(causal_lm(num_hidden_layers=1), config(2)), batch(0, 1), []
    ids = given.pop("input_ids")

    def loss(model, rank, step):
        noise = torch.zeros(*ids.shape, 24, requires_grad=True)
        noise.register_hook(gradients.append)
        return model(inputs_embeds=model.get_input_embeddings()(ids) + noise, **given).loss

    twins.train(loss, 1)
    close(*gradients)


@pytest.mark.parametrize(
    ("ranks", "ways", "experts", "family", "stage"),
    [
        (2, 2, 2, "mixtral", 3),
        slow(4, 2, 4, "deepseek_v3", 1),
        slow(4, 4, 2, "gpt_oss", 2),
    ],
)
@on_ranks()
def test_split_experts(ranks, ways, experts, family, stage):
    from long_context import batch, config, lm_loss
    from mixtures import causal_lm

    block = {"enabled": True, "autoep_size": experts}
    twins = Twins(causal_lm(family), config(stage, ways, expert_parallel=block), adamw)
    train_sliced(twins, lm_loss, gathered=8)  # the routers' logits
    tokens = sum(batch(rank, 0)["input_ids"].numel() for rank in range(twins.ranks))
    assert {int(load.sum()) for load in twins.engine.expert_load().values()} == {2 * tokens}
    ids, options = batch(dist.get_rank(), 0)["input_ids"], {"max_new_tokens": 1 + twins.rank}
    assert torch.equal(*(m.generate(ids, **options) for m in (twins.engine, twins.plain.model)))


@pytest.mark.parametrize(("stage", "experts"), [(2, 1), slow(3, 4)])
@on_ranks(4)
def test_weights_of_losses(stage, experts):
    """The second group's first loss is NaN, and counts for nothing."""
    from long_context import config, lm_loss
    from mixtures import causal_lm

    block = {"enabled": experts > 1, "autoep_size": experts}
    settings = config(stage, expert_parallel=block, gradient_accumulation_steps=2)
    twins = Twins(causal_lm("mixtral", num_hidden_layers=1), settings)
    engine = twins.engine
    with pytest.raises(RuntimeError, match="with the same weight"):
        engine.backward(lm_loss(engine, twins.rank, 0), weight=dist.get_rank() // 3)
    for micro, weights in enumerate([(3, 0), (1, 4)]):
        weight = weights[twins.rank]
        loss = lm_loss(engine, twins.rank, micro)
        engine.backward(loss if weight else loss * torch.nan, weight=weight)
        for rank, weight in enumerate(weights):
            twins.plain.backward(lm_loss(twins.plain.model, rank, micro), weight / 8)
        if not micro:
            engine.step()
    twins.step()


@pytest.mark.parametrize("stage", [slow(1), slow(3)])
@on_ranks(4)
def test_plain_backward_no_sync_and_a_group_that_runs_out(stage):
    from long_context import causal_lm, config, lm_loss

    twins = Twins(causal_lm(num_hidden_layers=1), config(stage, train_batch_size=4))
    engine = twins.engine
    with engine.join():
        for step in range(2 - twins.rank):
            with engine.no_sync():
                lm_loss(engine, twins.rank, step).backward()
            lm_loss(engine, twins.rank, step + 1).backward()
            engine.step()
    for step in range(2):
        for rank in range(2 - step):
            for micro in (step, step + 1):
                twins.plain.backward(lm_loss(twins.plain.model, rank, micro), 1 / 2)
        twins.plain.step()
    twins.check_weights()
    assert (engine.global_steps, engine.global_samples) == (2, 8)


@pytest.mark.slow
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    from long_context import causal_lm, config, lm_loss

    settings = config(2) | {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    twins = Twins(causal_lm(num_hidden_layers=1), settings)
    engine, factor = twins.engine, 1e9 if dist.get_rank() else 1
    mlp = twins.model.model.layers[0].mlp
    with mlp.register_full_backward_pre_hook(lambda _, grads: (grads[0] * factor,)):
        engine.backward(lm_loss(engine, 0, 0))
    engine.step()
    assert not engine.was_step_applied()
    twins.train(lm_loss, 1)


@pytest.mark.parametrize("name", [slow("OneBitAdam"), slow("ZeroOneAdam")])
@on_ranks(2)
def test_compressed_optimizers_take_exact_steps_and_then_learn(name):
    from long_context import causal_lm, config, lm_loss

    options = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}
    options["freeze_step" if name == "OneBitAdam" else "var_freeze_step"] = 2
    settings = config(0, optimizer={"type": name, "params": options})
    twins = Twins(causal_lm(num_hidden_layers=1), config(0), adamw)
    engine, losses = ZeroEngine(causal_lm(num_hidden_layers=1), settings), []
    for step in range(5):
        losses.append(lm_loss(engine, 0, 0))
        close(losses[-1], lm_loss(twins.plain.model, 0, 0), 1e-4 if step < 3 else 0.1)
        engine.backward(losses[-1])
        engine.step()
        twins.plain.backward(lm_loss(twins.plain.model, 0, 0), 1)
        twins.plain.step()
    assert losses[4] < losses[3] < losses[2]


@pytest.mark.parametrize(("ways", "stage"), [(2, 3), slow(1, 3), slow(2, 0)])
@on_ranks(2)
def test_a_reference_model_in_inference_mode(ways, stage):
    from long_context import batch, causal_lm, config

    plain = causal_lm(num_hidden_layers=1, initializer_range=0.1)
    reference = ZeroEngine(copy.deepcopy(plain), config(stage, ways))
    twins = Twins(causal_lm(num_hidden_layers=1), config(3))

    def loss(model, rank, step):
        ids = batch(rank, step)["input_ids"]
        with torch.inference_mode():
            theirs = (reference if model is twins.engine else plain)(ids).logits[:, :-1]
            theirs /= 0.7
            theirs = theirs.log_softmax(-1)
        mine = model(ids).logits[:, :-1].log_softmax(-1)
        divergence = F.kl_div(mine, theirs.clone(), log_target=True, reduction="batchmean")
        return divergence + F.nll_loss((mine - theirs).flatten(0, 1), ids[:, 1:].flatten())

    train_sliced(twins, loss)


@pytest.mark.parametrize("stage", [1, slow(3)])
@on_ranks(2)
def test_a_rank_that_raises_or_stays_away_is_named_and_training_goes_on(stage):
    from long_context import causal_lm, config, lm_loss

    twins = Twins(causal_lm(), config(stage)).train(lm_loss, 1, **UNCHECKED)
    engine, first = twins.engine, dist.get_rank() == 0

    def fail(*_):
        raise MemoryError("full")

    with (
        nullcontext() if first else twins.model.model.layers[0].mlp.register_forward_hook(fail),
        pytest.raises((RuntimeError, MemoryError), match=r"rank 1.* has raised an exception|full"),
    ):
        lm_loss(engine, 0, 0)
    with pytest.raises(RuntimeError, match="Rank 0 is starting a forward of model, but rank 1"):
        lm_loss(engine, 0, 0) if first else dist.barrier()
    logits = engine(torch.ones(1, 5, dtype=torch.long)).logits
    with pytest.raises(RuntimeError, match="accuracy on all of them, even if only one prints"):
        logits.argmax(-1) if first else dist.barrier()
    with torch.set_grad_enabled(first), pytest.raises(RuntimeError, match="rank 1 without grad"):
        lm_loss(engine, 0, 0)
    twins.train(lm_loss, 1)


@on_ranks(2)
def test_each_slice_has_its_own_dropout_and_the_generators_stay_in_step():
    from long_context import causal_lm, config, lm_loss

    masks, gradients = [], []
    for recomputes in (False, True):
        model = causal_lm("gpt2", resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5)
        if recomputes:
            model.activation_checkpointing_enable()
        for dropout in (model.transformer.drop, model.transformer.h[1].mlp.dropout):
            dropout.register_forward_hook(lambda _, __, out: masks.append(own_zeros(out)))
        engine = ZeroEngine(model, config(0), optimizer=sgd)
        engine.backward(lm_loss(engine, 0, 0) + lm_loss(engine, 0, 0))
        gradients.append(safe_get_full_grad(model.transformer.wte.weight))
    close(*gradients)
    everyones = [None, None]
    dist.all_gather_object(everyones, (masks[:4], torch.rand(1).item()))
    assert len({mask for masks, _ in everyones for mask in masks}) == 8
    assert everyones[0][1] == everyones[1][1]


def own_zeros(hidden):
    rows = hidden.rows() if isinstance(hidden, Sliced) else hidden
    return tuple(rows.flatten()[:99].eq(0).tolist())


@on_ranks(2)
def test_a_forward_copies_from_the_device_once():
    """The labels, the mask and the samples of the embeddings all travel together."""
    from long_context import batch, causal_lm, config

    engine, given = ZeroEngine(causal_lm(num_hidden_layers=1), config(0)), batch(0, 1)
    given["inputs_embeds"] = torch.ones(*given.pop("input_ids").shape, 24)
    copies = []
    with mock.patch.object(torch.Tensor, "cpu", lambda tensor: copies.append(1) or tensor):
        engine(**given)
    assert len(copies) == 1


@pytest.mark.parametrize(
    ("ranks", "before", "after", "op"),
    [(2, 1, 2, "mean"), slow(2, 2, 1, "sum"), slow(4, 2, 4, "mean"), slow(4, 4, 2, "sum")],
)
@on_ranks()
def test_a_checkpoint_loads_at_another_size_in_mid_accumulation(ranks, before, after, op, tmp_path):
    from long_context import causal_lm, config, lm_loss

    plain, seen = Plain(causal_lm(num_hidden_layers=1), adamw), []

    def start(ways, stage):
        top = {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 1}
        settings = config(stage, ways, gradient_allreduce_op=op, **top)
        engine = ZeroEngine(causal_lm(num_hidden_layers=1), settings, optimizer=adamw)
        return engine, engine.deepspeed_io(range(16))

    def micro_batch(engine, samples):
        """A sample's number chooses its tokens and its weight."""
        mine, everyones = int(next(samples)), [None] * ranks
        engine.backward(lm_loss(engine, 0, mine), weight=1 + mine)
        engine.step()
        dist.all_gather_object(everyones, mine)
        seen.append(everyones[:: engine.sequence_parallel_size])
        if len(seen) % 2 == 0:
            step = seen[-2] + seen[-1]
            for n in step:
                plain.backward(lm_loss(plain.model, 0, n), (1 + n) / (len(step) + sum(step)))
            assert engine.get_global_grad_norm() == pytest.approx(plain.step(), rel=1e-4)

    engine, loader = start(before, 3)
    samples = iter(loader)
    for _ in range(3):
        micro_batch(engine, samples)
    torch.manual_seed(100 + engine.dp_rank)
    engine.save_checkpoint(tmp_path)

    engine, loader = start(after, 1)
    torch.manual_seed(7)
    engine.load_checkpoint(tmp_path)
    is_new = engine.dp_rank >= ranks // before
    assert torch.initial_seed() == (7 if is_new else 100 + engine.dp_rank)
    assert engine.global_samples == 2 * ranks // before
    micro_batch(engine, iter(loader))
    assert len({n for samples in seen for n in samples}) == sum(map(len, seen))
    for name, weight in engine.named_full_parameters():
        close(weight, plain.params[name])


@pytest.mark.slow
@on_ranks(2)
def test_a_trace_sees_backward_reach_each_block(tmp_path):
    from long_context import causal_lm, config, lm_loss

    reached = []
    for ways in (1, 2):
        engine = ZeroEngine(causal_lm(num_hidden_layers=4), config(3, ways), optimizer=sgd)
        timeline = type(engine._parts.runtime.timeline)
        watching = mock.patch.object(timeline, "backward_reaches", return_value=None)
        with engine.trace(tmp_path / f"{ways}.json"), watching as spy:
            engine.backward(lm_loss(engine, 0, 0))
        reached.append({call.args[0] for call in spy.call_args_list})
    assert reached[0] == reached[1] > {None}, reached


TILING = {"tiling": {"enabled": True, "mlp_tokens": 5, "logits_tokens": 3}}


def last_tokens_loss(model, rank, step):
    """As GRPO asks for them. The first rank has none of these."""
    from long_context import batch

    ids = batch(rank, step)["input_ids"]
    logits = model(ids, logits_to_keep=5).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), ids[:, -4:].flatten()) + logits.mean(-1).sum()


@pytest.mark.parametrize(
    ("family", "stage", "precision"), [("gemma2", 3, "fp32"), slow("llama", 2, "fp16")]
)
@on_ranks(2)
def test_tiles_of_a_ranks_own_tokens(family, stage, precision):
    from long_context import causal_lm, config, lm_loss
    from test_sequence_parallel_size import preference_loss

    model = causal_lm(family, num_hidden_layers=1)
    model.activation_checkpointing_enable()
    twins = Twins(model, config(stage, 2, precision, own=TILING))
    with mock.patch.object(Head, "_tile", autospec=True, side_effect=Head._tile) as tile:
        for loss in (lm_loss, preference_loss, last_tokens_loss):
            train_sliced(twins, loss, 1, check_weights=False)
    assert max(len(call.args[2]) for call in tile.call_args_list) == 3
    twins.engine.destroy()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.slow
@on_ranks(2)
def test_any_use_of_tiled_logits_has_the_plain_gradient():
    from long_context import batch, causal_lm, config
    from test_sequence_parallel_size import USES

    warnings.filterwarnings("ignore", "zeroimpl.tiling has to compute the whole logits")
    twins = Twins(causal_lm(num_hidden_layers=1), config(3, own=TILING, gradient_clipping=1.0))
    for use in USES.values():

        def loss(model, rank, step, use=use):
            return use(model(batch(0, step)["input_ids"], output_hidden_states=True))

        twins.train(loss, 1, check_weights=False)


class DeepSpeedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"capacity_factor": 0.5, "min_capacity": 1, "use_rts": False}
        self.moe = MoE(24, nn.Linear(24, 24), num_experts=4, ep_size=2, **options)

    def forward(self, hidden):
        return self.moe(hidden)[0]


@pytest.mark.slow
@on_ranks(2)
def test_experts_with_a_capacity_see_all_tokens():
    from long_context import causal_lm, config, lm_loss

    model = causal_lm(num_hidden_layers=1)
    model.model.layers[0].mlp = DeepSpeedMlp()
    with pytest.warns(UserWarning, match="on all tokens"):
        twins = Twins(model, config(2))
    twins.train(lm_loss, 1)


@pytest.mark.slow
@on_ranks(2)
def test_a_checkpoint_around_a_use_across_tokens():
    from long_context import batch, causal_lm, config

    def loss(model, rank, step):
        logits = model(batch(0, step)["input_ids"]).logits
        return checkpoint(lambda x: x.cumsum(1).square().mean(), logits, use_reentrant=False)

    Twins(causal_lm(num_hidden_layers=1), config(1)).train(loss, 1)


@pytest.mark.parametrize(
    ("kind", "stage"), [slow("blocks", 3), slow("wrapped blocks", 2), slow("model", 3)]
)
@on_ranks(2)
def test_compiling_happens_once(kind, stage):
    from long_context import causal_lm, config, lm_loss
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, backend = causal_lm(), CompileCounterWithBackend("aot_eager")
    plain, compiled = Plain(model), partial(torch.compile, backend=backend)
    if kind == "wrapped blocks":
        wrap_blocks(compiled, model)
    engine = ZeroEngine(compiled(model) if kind == "model" else model, config(stage), optimizer=sgd)
    for block in model.model.layers if kind == "blocks" else ():
        block.compile(backend=backend)
    counts = []
    for _ in range(3):
        engine.backward(loss := lm_loss(engine, 0, 0))
        engine.step()
        plain.backward(expected := lm_loss(plain.model, 0, 0), 1)
        close(loss, expected)
        assert engine.get_global_grad_norm() == pytest.approx(plain.step(), rel=1e-4)
        counts.append(backend.frame_count)
    assert 0 < counts[0] == counts[2]
