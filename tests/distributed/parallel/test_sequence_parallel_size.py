"""`sequence_parallel_size` alone, on unmodified models, against one plain process."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from oracle import Twins, adamw, close, sgd
from ranks import on_ranks
from tiers import slow
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.config import ConfigError


@pytest.mark.parametrize(
    ("ranks", "ways", "family", "attention", "stage", "precision", "reentrant"),
    [
        (2, 2, "llama", "sdpa", 3, "fp32", None),
        (2, 2, "gemma2", "eager", 1, "fp32", True),
        (2, 2, "gpt2", "sdpa", 0, "fp32", False),
        slow(2, 2, "gpt_oss", "eager", 2, "fp32", None),
        slow(2, 2, "mistral", "sdpa", 2, "bf16", False),
        slow(2, 2, "llama", "eager", 3, "fp16", True),
        (4, 4, "mistral", "sdpa", 3, "fp32", False),
        slow(4, 2, "llama", "sdpa", 2, "fp32", True),
        slow(4, 4, "gpt_oss", "eager", 1, "fp32", False),
    ],
)
@on_ranks()
def test_training_gives_the_plain_result(
    ranks, ways, family, attention, stage, precision, reentrant
):
    """Mistral has three heads, so the last of four ranks gets none."""
    from long_context import causal_lm, config, lm_loss

    model = causal_lm(family, attention)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    lengths = set()
    for name, module in model.named_modules():
        if name.endswith("mlp"):
            module.register_forward_pre_hook(
                lambda module, args, own=module: lengths.add(args[0].shape[1] * (module is own))
            )
    settings = config(stage, ways, precision, gradient_clipping=1.0)
    twins = Twins(model, settings, adamw if precision == "fp32" else sgd)
    for step in range(3):
        loss = lm_loss(twins.engine, twins.rank, step)
        close(loss, lm_loss(twins.plain.model, twins.rank, step), twins.tolerance)
        twins.engine.backward(loss)
        twins.plain_backward(lm_loss)
        twins.step(check_weights=step == 2)
    assert max(lengths) <= -(-(11 + 2 * twins.rank) // ways)


@pytest.mark.parametrize(
    ("family", "whole", "reentrant"),
    [
        ("qwen3_5_text", "1 modules .* model.layers.0.linear_attn", True),
        slow("llama4_text", "2 modules .* model.layers.0.self_attn", False),
        slow("stablelm", None, True),
    ],
)
@on_ranks(2)
def test_other_mixers_run_on_all_tokens(family, whole, reentrant):
    """Llama 4 counts positions inside its attention. StableLM passes no keywords on to its own."""
    from long_context import causal_lm, config, lm_loss

    model = causal_lm(family)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.warns(UserWarning, match=whole) if whole else nullcontext():
        twins = Twins(model, config(3, gradient_clipping=1.0))
    twins.train(lm_loss, 2)


def preference_loss(model, rank, step):
    """As DPO has it: not a sum over tokens, and with a temperature that is applied in place."""
    from long_context import batch

    given = batch(rank, step)
    labels = given.pop("labels")[:, 1:]
    logits = model(**given).logits[:, :-1]
    logits /= 0.7
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    entropy = torch.stack([-(row.softmax(-1) * row.log_softmax(-1)).sum(-1) for row in logits])
    assert type(picked) is type(entropy) is torch.Tensor
    chosen, rejected = (picked * (labels >= 0)).sum(1)
    return -nn.functional.logsigmoid((chosen - rejected) / 9) - entropy.mean()


@on_ranks(2)
def test_log_probabilities_come_without_gathering_the_logits():
    from long_context import causal_lm, config, lm_loss

    twins = Twins(causal_lm(), config(3, gradient_accumulation_steps=2)).train(preference_loss, 2)
    sent = []
    for loss in (lm_loss, preference_loss):
        before = twins.engine.stats().model_bytes
        with torch.no_grad():
            loss(twins.engine, 0, 0)
        sent.append(twins.engine.stats().model_bytes - before)
    assert 0 < sent[1] - sent[0] <= 2 * (2 * 6) * 4  # two numbers for each of this rank's tokens


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def edited(output):
    output.logits[:, 3:8, :5] = 0
    return Doubled.apply(output.logits).square().mean()


def edited_copy(output):
    """The chosen tokens are consecutive, so a view could hold them."""
    chosen = output.logits[0][torch.arange(11) > 2]
    chosen /= 0.5
    return chosen.logsumexp(-1).mean() + output.logits.logsumexp(-1).mean()


USES = {
    "an edit of a copy": edited_copy,
    "across tokens": lambda out: out.logits.cumsum(1).square().mean(),
    "hidden states": lambda out: sum(hidden.mean(1).square().sum() for hidden in out.hidden_states),
    "a function of the script's": lambda out: Doubled.apply(out.logits).square().mean(),
    "an edit": edited,
    "a mask": lambda out: out.logits[torch.eye(2, 11).bool().roll(5)].logsumexp(-1).sum(),
    "the last token": lambda out: out.logits[:, -1].square().mean(),
    "chunks": lambda out: sum(part.amax(-1).sum() for part in out.logits.flatten(0, 1).split(4)),
    "a checkpoint": lambda out: (
        torch.utils.checkpoint.checkpoint(torch.tanh, out.logits, use_reentrant=True)[..., :7]
        .sum(-1)
        .mean()
    ),
}


@on_ranks(2)
def test_any_use_of_the_outputs_has_the_plain_value_and_gradient():
    from long_context import batch, causal_lm, config

    twins = Twins(causal_lm(num_hidden_layers=1), config(2, gradient_clipping=1.0))
    for use in USES.values():

        def loss(model, rank, step, use=use):
            return use(model(batch(0, step)["input_ids"], output_hidden_states=True))

        close(loss(twins.engine, 0, 0), loss(twins.plain.model, 0, 0))
        twins.train(loss, 1, check_weights=False)

    for view in (lambda logits: logits[:, 1:], lambda logits: logits[0][3]):
        logits = twins.engine(batch(0, 0)["input_ids"]).logits
        view(logits).mul_(2)
        with pytest.raises(RuntimeError, match=r"Another view .* has been edited in place"):
            logits.sum()

    large = (twins.engine(batch(0, 0)["input_ids"]).logits.flatten(0, 1) * 5000).half()
    labels = large.argmin(-1)  # the sum of these losses is too large for fp16
    loss = nn.functional.cross_entropy(large, labels)
    close(loss, nn.functional.cross_entropy(large.float(), labels).half(), 1e-3)


@on_ranks(4)
def test_the_loader_gives_a_group_one_batch_and_other_batches_are_refused():
    from long_context import batch, causal_lm, config

    engine = ZeroEngine(causal_lm(), config(3, train_batch_size=8), optimizer=sgd)
    rank = dist.get_rank()
    assert (engine.dp_rank, engine.dp_world_size) == (rank // 2, 2)
    assert engine.train_micro_batch_size_per_gpu() == 4
    for route in ("train", "eval"):
        seen = [None] * 4
        dist.all_gather_object(
            seen, next(iter(engine.deepspeed_io(range(8), route=route))).tolist()
        )
        assert (
            seen[0] == seen[1] and seen[2] == seen[3] and sorted(seen[0] + seen[2]) == [*range(8)]
        )

    same = batch(0, 0)
    embedded = torch.randn(2, 11, 24, generator=torch.Generator().manual_seed(rank))
    first = rank - rank % 2
    for other in (
        batch(rank, 0),
        same | {"labels": same["labels"].roll(rank)},
        {"inputs_embeds": embedded},
    ):
        with pytest.raises(ValueError, match=f"Ranks {first} and {first + 1} were given different"):
            engine(**other)
    engine.backward(engine(**same).loss)
    engine.step()
    assert engine.was_step_applied()


@on_ranks(2)
def test_generating_and_short_batches_run_whole_and_a_copy_is_plain():
    from long_context import batch, causal_lm, config

    twins = Twins(causal_lm(), config(1))
    engine, plain, ids = twins.engine, twins.plain.model, batch(dist.get_rank(), 0)["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(engine.generate(ids, **options), plain.generate(ids, **options))
    if dist.get_rank() == 0:
        assert torch.equal(copy.deepcopy(twins.model)(ids).logits, plain(ids).logits)
    twins.train(lambda model, *_: model(torch.tensor([[5], [7]])).logits.square().mean(), 1)

    ids = batch(0, 0)["input_ids"]
    cache = engine(ids).cache
    with pytest.raises(ValueError, match="Pass use_cache=True"):
        engine(ids[:, :1], cache=cache)
    engine.destroy()
    assert not any("forward" in vars(module) for module in twins.model.modules())


@on_ranks(2)
def test_a_rank_with_no_heads_keeps_its_generator_in_step():
    from long_context import causal_lm, config, lm_loss

    model = causal_lm(num_attention_heads=1, num_key_value_heads=1, attention_dropout=0.5)
    lm_loss(ZeroEngine(model, config(0), optimizer=sgd), 0, 0)
    dist.all_gather_object(draws := [None, None], torch.rand(()).item())
    assert draws[0] == draws[1]


@on_ranks(2)
def test_what_cannot_be_sliced_is_refused_when_the_engine_is_built():
    from long_context import causal_lm, config

    class Shifting(nn.Module):
        def forward(self, hidden_states, **kwargs):
            return hidden_states.roll(1, 1)

    pooling, mixing = causal_lm(), causal_lm()
    pooling.model.layers[0].input_layernorm = nn.InstanceNorm1d(24)
    mixing.model.layers[1] = Shifting()
    for model, settings, message in (
        (nn.Linear(3, 3), config(0), "Linear has none. Wrap .* in DistributedAttention"),
        (pooling, config(0), "model.layers.0 .* own forward mixes tokens"),
        (causal_lm(altup_num_inputs=4), config(0), "several hidden states for each token"),
        (mixing, config(0), "model.layers.1 .* own forward mixes tokens"),
        (nn.Sequential(causal_lm(), nn.SyncBatchNorm(3)), config(0), "1 is a SyncBatchNorm"),
        (
            causal_lm(),
            config(0, 3),
            r"3 does not divide the number of ranks \(2\); use one of 1, 2",
        ),
        (causal_lm(), config(0, data_parallel_size=2), "data_parallel_size: .* set it to 1"),
    ):
        with pytest.raises(ConfigError, match=message):
            ZeroEngine(model, settings)
