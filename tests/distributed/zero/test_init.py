"""A model built under zero.Init is the model built plainly, in shards."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss, square_loss, stack
from oracle import Twins, batch, close, config, sgd
from ranks import on_ranks
from sharded_building import Oddities, assert_same, assert_sharded, train_beside
from torch import nn
from torch.nn.utils import parametrizations

from zeroimpl import ConfigError, ZeroEngine
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.zero import GatheredParameters, Init


def both(build, **options):
    """Build a model under Init and plainly, from one seed."""
    torch.manual_seed(1)
    with Init(**options):
        model = build()
    state = torch.get_rng_state()
    torch.manual_seed(1)
    plain = build()
    assert torch.equal(state, torch.get_rng_state())
    return model, plain


class LateInitialisers(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.empty(50))
        view = self.scale.data
        self.layers = nn.ModuleList(nn.Linear(11, 11) for _ in range(5))
        view.normal_()
        nn.init.constant_(self.layers[0].weight, 7)
        nn.init.orthogonal_(self.layers[1].weight)
        weight, bias = self.layers[2].weight.data, self.layers[2].bias.data
        self.table = nn.Embedding(9, 11, padding_idx=2)
        weight.uniform_().mul_(bias.sum())
        self.layers[3].weight.data = torch.randn(11, 11)
        with torch.no_grad():
            self.layers[4].weight[3] = self.table.weight[5]
        nn.init.trunc_normal_(self.table.weight)


def encoder():
    layer = nn.TransformerEncoderLayer(12, 2, 20, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 3)


def parametrized():
    model = nn.Sequential(*(nn.Linear(7, 7) for _ in range(3)))
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[1])
    parametrizations.orthogonal(model[2])
    model.append(nn.Linear(7, 7))
    model.shared = nn.Parameter(model[3].bias)
    nn.init.ones_(model.shared)
    return model


@pytest.mark.parametrize(
    "build", [LanguageModel, LateInitialisers, Oddities, encoder, parametrized]
)
@pytest.mark.parametrize("ranks", [1, 3])
@on_ranks()
def test_equals_the_plain_model(ranks, build):
    model, plain = both(build)
    assert_sharded(model)
    assert_same(model, plain)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(3)
def test_trains_like_the_plain_model(stage):
    model, plain = both(LanguageModel)
    assert model.head.weight is model.embed.weight
    train_beside(model, plain, language_loss, stage)
    train_beside(*both(encoder), lambda *args: square_loss(*args, width=12), stage)


@on_ranks(3)
def test_parameters_are_sharded_as_modules_are_built():
    with Init():
        first = nn.Linear(9, 9)
        assert param_info(first.weight) is None
        second = nn.Linear(9, 9)
        assert_sharded(first)
        nn.Sequential(second)
        assert_sharded(second)
        assert_sharded(copy.deepcopy(second))
    assert param_info(copy.deepcopy(second).weight) is None
    assert param_info(nn.Sequential(nn.Linear(2, 2))[0].weight) is None


@on_ranks(3)
def test_initialisers_after_the_block():
    models = both(stack)
    for model in models:
        torch.manual_seed(2)
        nn.init.constant_(model[0].up.weight, 7)
        nn.init.orthogonal_(model[1].up.weight)
        model[2].down.bias.data.normal_()
    train_beside(*models, square_loss)


@on_ranks(3)
def test_parameters_keep_their_shape():
    model, plain = both(LanguageModel)
    matrices = [[n for n, p in m.named_parameters() if p.ndim >= 2] for m in (model, plain)]
    assert matrices[0] == matrices[1] != []
    assert [p.shape for p in model.parameters()] == [p.shape for p in plain.parameters()]
    assert_sharded(model)


@on_ranks(3)
def test_ranks_with_other_seeds_get_the_model_of_rank_0():
    def seed(number):
        torch.manual_seed(number), random.seed(number), np.random.seed(number)

    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def build(rank):
        model = LateInitialisers()
        model.layers[0].weight.data.add_(sum(draw()))
        model.own = nn.Parameter(torch.full((99,), float(rank)))
        return model

    rank = dist.get_rank()
    seed(rank)
    with Init():
        model = build(rank)
    after = draw()
    seed(0)
    assert_same(model, build(0))
    if rank:
        seed(rank)
    assert after == draw()


@on_ranks(3)
def test_ranks_that_build_different_modules():
    for odd_one, message in [
        (lambda: nn.Linear(4, 6), r"parameter 1 is Linear.weight \(4, 6\).* \(6, 4\).* on rank 1"),
        (lambda: nn.Linear(6, 4).double(), "torch.float64 on rank 1"),
        (nn.Identity, r"Linear.weight \(4, 6\).* but missing on rank 1"),
        (lambda: [nn.Linear(6, 4), nn.Linear(1, 1)], "at its end on rank 0, but still open on"),
    ]:
        with pytest.raises(ValueError, match=message), Init():
            odd_one() if dist.get_rank() == 1 else nn.Linear(6, 4)
    with (
        pytest.raises(ValueError, match=r"dtype is None on rank 0, but torch.float16 on rank 1"),
        Init(dtype=torch.float16 if dist.get_rank() else None),
    ):
        stack()
    assert_same(*both(stack))


@pytest.mark.parametrize("failing", [[1], [0, 1, 2]])
@on_ranks(3)
def test_an_exception_ends_the_block_on_all_ranks(failing):
    fails = dist.get_rank() in failing
    kind, message = (KeyError, "oops") if fails else (RuntimeError, "Rank 1 failed.*oops")
    with pytest.raises(kind, match=message), Init(), Init():
        stack(1)
        if fails:
            raise KeyError("oops")
        stack(1)
    assert not any(map(param_info, stack().parameters()))
    assert_same(*both(stack))


@on_ranks(3)
def test_nesting_and_decorating():
    def build(init):
        @init
        def tree(depth):
            class Inside(nn.Linear):
                pass

            return nn.Sequential(Inside(1, 1), *([tree(depth - 1)] if depth else []), Inside(9, 9))

        return tree(2)

    model = build(Init())
    torch.manual_seed(0)
    assert_sharded(model)
    assert_same(model, build(Init(enabled=False)))


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(3)
def test_an_engine_inside_the_block(stage):
    plain = stack().append(nn.Linear(13, 13))
    torch.manual_seed(0)
    with Init(), Init():
        model = stack().append(nn.Linear(13, 13))
        engine = ZeroEngine(model, config(stage), optimizer=sgd)
        later = stack()  # the engine has taken all the parameters that Init held
    assert_sharded(later)
    assert later(batch(0, 0, 2, 13)).isfinite().all()
    twins = Twins(plain, config(3))
    twins.model, twins.engine = model, engine
    twins.train(square_loss, steps=2)


@on_ranks(3)
def test_two_engines_share_one_block():
    models, plains = both(lambda: nn.ModuleList([stack(2), stack(3)]))
    for model, plain in zip(models, plains, strict=True):
        train_beside(model, plain, square_loss)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = LanguageModel()
        self.register_buffer("table", torch.arange(1024, dtype=torch.float32))
        self.noise = torch.randn(5)
        self.codes = nn.Parameter(torch.arange(70), requires_grad=False)
        self.empty = nn.Parameter(torch.zeros(0))
        nn.init.orthogonal_(self.body.blocks[0].up.weight)


@on_ranks(3)
def test_only_parameters_are_cast_and_only_at_the_end():
    settings = config(3, "bf16", data_types={"keep_in_fp32_modules": ["blocks.*.norm.weight"]})
    settings["zero_optimization"]["stage3_prefetch_bucket_size"] = "auto"
    settings["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}
    settings["train_batch_size"] = "auto"
    for options, dtype in [
        ({"config_dict_or_path": settings}, torch.bfloat16),
        ({"config": settings, "dtype": torch.float16}, torch.float16),
    ]:
        model, plain = both(Positions, **options)
        for name, param in plain.named_parameters():
            if name != "codes" and not ("blocks" in name and name.endswith("norm.weight")):
                param.data = param.data.to(dtype)
        assert_sharded(model)
        assert_same(model, plain)
        assert model.table.tolist() == list(range(1024))
        torch.testing.assert_close(model.noise, plain.noise, rtol=0, atol=0)


@on_ranks(3)
def test_an_inner_block_has_its_own_dtype_and_ranks():
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    group = groups[dist.get_rank() % 2]
    with Init(dtype=torch.bfloat16):
        before = nn.Linear(64, 64)
        with Init(dtype=torch.float64):
            inner = nn.Linear(64, 64)
        with Init():
            inheriting = nn.Linear(64, 64)
        with Init(data_parallel_group=group):
            apart = nn.Linear(64, 64)
    dtypes = [module.weight.dtype for module in (before, inner, inheriting)]
    assert dtypes == [torch.bfloat16, torch.float64, torch.bfloat16]
    assert param_info(apart.weight).unit.shard.numel == 64 * 64 // group.size()


@on_ranks(3)
def test_casting_and_resizing_afterwards():
    model, plain = both(LanguageModel)
    for one in (model, plain):
        one.half().to(torch.float32)
        one.embed.weight.data = torch.cat([one.embed.weight.data, torch.ones(3, 13)])
    assert_sharded(model)
    assert_same(model, plain)
    with pytest.raises(RuntimeError, match="floating point"):
        model.norm.weight.data = torch.arange(13)
    train_beside(model, plain, language_loss)


@on_ranks(3)
def test_edits_of_one_rank_in_gathered_parameters():
    model, plain = both(stack)
    with GatheredParameters(model[1].parameters(), modifier_rank=2):
        model[1].up.weight.data.fill_(dist.get_rank())
    plain[1].up.weight.data.fill_(2)
    assert_same(model, plain)


@on_ranks(3)
def test_without_an_engine_forward_works_and_training_is_refused():
    model, plain = both(stack)
    with torch.no_grad():
        close(square_loss(model, 0, 0), square_loss(plain, 0, 0))
    with pytest.raises(RuntimeError, match=r"in no engine.*ZeroEngine"):
        square_loss(model, 0, 0).backward()
    inputs = batch(0, 0, 2, 13).requires_grad_()
    model.requires_grad_(False)(inputs).sum().backward()
    close(inputs.grad, torch.autograd.grad(plain(inputs).sum(), inputs)[0])
    train_beside(model.requires_grad_(True), plain, square_loss)


@on_ranks(3)
def test_a_parameter_that_tying_displaces_is_freed():
    with Init():
        model = LanguageModel()
    assert len(param_info(model.embed.weight).unit.owner.units) == len(list(model.parameters()))


@on_ranks(3)
def test_lazy_and_meta_parameters_and_other_threads_are_left_alone():
    built = []
    with Init(dtype=torch.bfloat16):
        model = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 3, device="meta"), nn.Linear(3, 3))
        thread = threading.Thread(target=lambda: built.append(stack(1)))
        thread.start(), thread.join()
    assert [param_info(module.weight) is not None for module in model] == [False, False, True]
    assert model[0](torch.ones(2)).shape == (3,)
    assert model[1].weight.is_meta and model[1].weight.dtype == torch.float32
    assert not any(map(param_info, built[0].parameters()))


@on_ranks(3)
def test_an_existing_module():
    model = stack()
    plain = copy.deepcopy(model).bfloat16()
    Init(module=model, dtype=torch.bfloat16, remote_device="none", pin_memory=False, mpu=None)
    assert_sharded(model)
    assert_same(model, plain)


@on_ranks(3)
def test_arguments_that_mean_nothing_here_are_refused():
    for options, kind, message in [
        ({"zero_quantized_weights": True}, ValueError, "zero_quantized_weights"),
        ({"mpu": object()}, TypeError, "mpu"),
        ({"colour": 1}, TypeError, "colour"),
        ({"remote_device": "nvme"}, ValueError, "nvme_path"),
        ({"dtype": torch.int8}, ValueError, "dtype"),
        ({"config": {}, "config_dict_or_path": {}}, ValueError, "pass one"),
        ({"config": {"bf16": {"enabld": True}}}, ConfigError, "enabld"),
        ({"module": stack}, TypeError, "parentheses"),
    ]:
        with pytest.raises(kind, match=message), Init(**options):
            stack()


@on_ranks(2)
def test_a_bad_config_raises_before_the_block_is_entered_and_peers_hear_of_it():
    bad, entering = dist.get_rank() == 1, False
    with pytest.raises(ConfigError if bad else RuntimeError, match="enabld"):
        block = Init(config={"bf16": {"enabld" if bad else "enabled": True}})
        entering = True
        with block:
            stack()
    assert entering != bad


@on_ranks(3)
def test_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    settings = transformers.LlamaConfig(
        vocab_size=31,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        tie_word_embeddings=True,
    )

    def loss(model, rank, step):
        text = torch.arange(12).view(2, 6) * (rank + step + 2) % 37
        return model(text, labels=text).loss

    model, plain = both(lambda: transformers.LlamaForCausalLM(copy.deepcopy(settings)))
    assert_sharded(model)
    assert_same(model, plain)
    for one in (model, plain):
        torch.manual_seed(2)
        one.resize_token_embeddings(37)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model, plain)
    train_beside(model, plain, loss)
