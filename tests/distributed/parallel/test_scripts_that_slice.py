"""DeepSpeed's sequence parallelism, in which the script slices, against one plain process."""

import copy
import gc
import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from oracle import Twins, close, config, seeded, sgd
from ranks import on_ranks
from slicing import (
    causal,
    group_of,
    megatron_mpu,
    own_model,
    sliced_sum,
    tokens,
    whole_loss,
    wrap_attention,
)
from tiers import slow
from torch.distributed.device_mesh import init_device_mesh

import zeroimpl
from zeroimpl import ConfigError, OutOfStepError, ZeroEngine
from zeroimpl.parallel.ulysses import groups
from zeroimpl.sequence import DistributedAttention, UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

KEYS = {"sequence_parallel_size": 2, "data_parallel_size": 1}


def own_twins(settings, **arguments):
    """The attention is wrapped once the engine has made the group."""
    twins = Twins(own_model(), settings, **arguments)
    wrap_attention(twins.model, twins.engine.get_sequence_parallel_group())
    return twins


def train_on_shares(twins, steps=2):
    for step in range(steps):
        total, _, count = sliced_sum(twins.engine, step)
        twins.engine.backward(total / count)
        twins.plain_backward(whole_loss)
        twins.step(check_weights=step == steps - 1)


@pytest.mark.parametrize(
    ("ranks", "source", "stage", "sequence"),
    [
        (2, "keys", 3, [0, 1]),
        (4, "mpu", 2, [0, 2]),
        slow(4, "mesh", 3, [0, 1]),
        slow(4, "replicated mesh", 1, [0, 2]),
        slow(4, "mesh of one dimension", 0, [0, 1, 2, 3]),
    ],
)
@on_ranks()
def test_each_source_of_sequence_groups_gives_the_plain_result(ranks, source, stage, sequence):
    settings = config(stage, train_batch_size=3 * ranks // len(sequence), gradient_clipping=0.5)
    meshes = {
        "mesh": ("dp", "sp"),
        "replicated mesh": ("sequence", "replicate"),
        "mesh of one dimension": ("sequence_parallel",),
    }
    if source == "keys":
        twins = own_twins(settings | KEYS)
    elif source == "mpu":
        twins = own_twins(settings, mpu=megatron_mpu())
    else:
        sizes = (2, 2) if len(meshes[source]) == 2 else (4,)
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=meshes[source])
        twins = own_twins(settings, device_mesh=mesh)
    train_on_shares(twins)

    engine, batches = twins.engine, ranks // len(sequence)
    assert engine.train_micro_batch_size_per_gpu() == 3
    assert engine.stats().model_bytes > 0
    if dist.get_rank() == 0:  # alone
        assert dist.get_process_group_ranks(groups._get_sequence_parallel_group()) == sequence
        assert groups._get_data_parallel_group() is engine.data_parallel_group
    assert groups._get_sequence_parallel_rank() == engine.seq_parallel_group.rank()
    assert groups._get_data_parallel_rank() == engine.dp_rank == engine.data_parallel_group.rank()
    assert groups._get_data_parallel_world_size() == engine.dp_world_size == batches
    assert groups._get_sequence_data_parallel_world_size() == engine.seq_dp_world_size == ranks
    engine.destroy()


@on_ranks(2)
def test_mesh_param_counts_a_group_as_one_rank_and_chooses_the_dtype_of_reductions():
    sent = []
    for keys in ({}, {"seq_parallel_communication_data_type": "bf16"}):
        with zeroimpl.zero.Init(sequence_data_parallel_group=dist.group.WORLD):
            model, data = own_model(), torch.arange(12).view(4, 3)
        wrap_attention(model, dist.group.WORLD)
        settings = config(2, train_batch_size=2, train_micro_batch_size_per_gpu=2, **keys)
        engine, _, loader, _ = zeroimpl.initialize(
            model=model, optimizer=sgd, config=settings, mesh_param=(1, 2), training_data=data
        )
        assert sum(map(len, loader)) == 4
        engine.backward(sliced_sum(engine, 0)[0])
        engine.step()
        sent.append(engine.stats().reduce_bytes)
    assert sent[0] == 2 * sent[1] > 0


def gathered(total, own, count):
    """The recipe of DeepSpeed's tutorial, and of Accelerate's."""
    from torch.distributed.nn.functional import all_gather

    losses, counts = all_gather(total / own.clamp(min=1)), all_gather(own)
    return sum(loss * n for loss, n in zip(losses, counts, strict=True) if n > 0) / sum(counts)


def functional(total, own, count):
    from torch.distributed._functional_collectives import all_reduce

    return all_reduce(total, "sum", dist.group.WORLD) / count


def as_trainer(total, own, count):
    dist.all_reduce(everyones := total.detach().clone())
    return (total + (everyones - total.detach())) / count


def share(total, own, count):
    return total / count


def own_mean(total, own, count):
    """Without a label it is NaN, and so is its gradient."""
    return total / own


@pytest.mark.parametrize(
    ("recipe", "stage", "plain_backward"),
    [
        (gathered, 3, False),
        (gathered, 1, True),
        slow(functional, 2, False),
        (as_trainer, 3, False),
        (share, 0, False),
        (own_mean, 3, False),
        slow(own_mean, 1, False),
    ],
)
@on_ranks(2)
def test_the_loss_of_a_group_counts_once(recipe, stage, plain_backward, tmp_path):
    """DeepSpeed makes the gradient of the first recipe twice too large."""
    monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    twins = own_twins(config(stage, csv_monitor=monitor, **KEYS))
    engine, expected = twins.engine, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(2):
            total, own, count = sliced_sum(engine, step)
            loss = recipe(total, own, count)
            if plain_backward:
                loss.backward(torch.ones(()) if step else None)
            else:
                engine.backward(loss, weight=own if recipe is own_mean else None)
            expected.append(whole_loss(twins.plain.model, 0, step).item())
            twins.plain_backward(whole_loss)
            twins.step()
    notes = [each for each in caught if "gradient of that loss once" in str(each.message)]
    assert len(notes) == (recipe in (gathered, functional))
    engine.destroy()
    if dist.get_rank() == 0 and not plain_backward:
        (path,) = tmp_path.rglob("*train_loss.csv")
        reported = [float(line.split(",")[1]) for line in path.read_text().split()[1:]]
        assert reported == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stage", [3, slow(0)])
@on_ranks(2)
def test_a_head_after_the_collective_counts_once(stage):
    """A classifier of the mean of all tokens."""
    from torch.distributed.nn.functional import all_reduce

    def loss(model, rank, step):
        ids, is_whole = tokens(rank, step)[0], model is twins.plain.model
        hook = (model if is_whole else model.module)[3].register_forward_pre_hook(
            lambda _, args: (torch.clone if is_whole else all_reduce)(args[0].sum(1) / 9)
        )
        with hook:
            return model(ids if is_whole else own_tokens(ids)).logsumexp(-1).mean()

    twins = own_twins(config(stage, **KEYS))
    with pytest.warns(UserWarning, match="gradient of that loss once"):
        twins.train(loss, 1)


@pytest.mark.slow
@on_ranks(2)
def test_torchs_backward_is_its_own_again_once_the_last_engine_is_gone():
    destroyed, dropped = (ZeroEngine(own_model(), config(0, **KEYS), optimizer=sgd) for _ in "ab")
    destroyed.destroy()
    assert hasattr(torch.autograd.backward, "__wrapped__")
    del dropped
    gc.collect()
    assert not hasattr(torch.autograd.backward, "__wrapped__")


@on_ranks(2)
def test_scripts_that_would_train_wrongly_get_an_error():
    model = own_model()
    wrap_attention(model, dist.group.WORLD)
    engine = ZeroEngine(model, config(3, sequence_parallel_size=2), optimizer=sgd)
    total, own, count = sliced_sum(engine, 0)
    with pytest.raises(ValueError, match="A part of this loss"):
        engine.backward(functional(total, own, count) + total / 100)
    with pytest.raises(OutOfStepError, match=r"sending heads to 2\.attention"):
        model[1:3][dist.get_rank()](torch.ones(1, 2, 7)), engine.fence()

    unwrapped = ZeroEngine(own_model(), config(0, **KEYS), optimizer=sgd)
    with pytest.raises(ConfigError, match="has not wrapped its attention"):
        unwrapped.backward(whole_loss(unwrapped, 0, 0))

    mpu = SimpleNamespace(get_sequence_parallel_group=lambda: dist.group.WORLD)
    with pytest.raises(ConfigError, match=r"is 1, but the sequence groups .* have 2 ranks"):
        ZeroEngine(own_model(), config(0, sequence_parallel_size=1), mpu=mpu)
    for arguments, message in [({}, "whose product"), ({"mpu": mpu}, "pass one")]:
        sizes = (1, 2) if arguments else (2, 2)
        with pytest.raises(ValueError, match=message):
            zeroimpl.initialize(model=own_model(), config=config(0), mesh_param=sizes, **arguments)
    tensors = [torch.ones(1, 2 + dist.get_rank(), 2, 2)] * 3
    for options, heads, message in [
        ({"validate_shards": True}, 2, r"\[2, 3\] tokens"),
        ({"num_kv_heads": 4}, 2, "the key has 2 heads"),
        ({}, 1, "1 heads among 2 ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            DistributedAttention(causal, None, **options)(*(t[:, :, :heads] for t in tensors), 0)


@pytest.mark.slow
@on_ranks(4)
def test_attention_on_another_group_than_the_engines_is_refused():
    model = own_model()
    wrap_attention(model, group_of((0, 2), (1, 3)))
    with pytest.raises(ConfigError, match=r"1\.attention shares its tokens among the ranks"):
        ZeroEngine(model, config(0, sequence_parallel_size=2))


@on_ranks(2)
def test_distributed_attention_takes_every_layout_without_an_engine():
    def attention(query, key, value, dims, scale, merges=False):
        tensors = (tensor.movedim(dims, (2, 0, 1)) for tensor in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(
            *tensors, scale=scale, enable_gqa=True
        ).movedim((2, 0, 1), dims)
        return output.flatten(2) if merges else output

    def rotated(x, cos, sin):
        turned = torch.cat([-x[..., 1:2], x[..., :1]], -1)
        return torch.cat([x[..., :2] * cos + turned * sin, x[..., 2:]], -1)

    # The dimensions of the tokens, the batch and the heads, and how many tokens the keys have.
    cases = [((1, 0, 2), 7, {}), ((0, 1, 2), 7, {"merges": True}), ((1, 0, 2), 7, {"merges": True})]
    for dims, keys, options in [*cases, ((2, 0, 1), 7, {}), ((0, 1, 2), 4, {})]:
        shapes = (7, 2, 6, 4), (keys, 2, 3, 4), (keys, 2, 3, 5)
        whole = [
            torch.randn(shape, generator=seeded(n)).movedim((0, 1, 2), dims).requires_grad_()
            for n, shape in enumerate(shapes)
        ]
        own = partial(lambda t, dim: t.tensor_split(2, dim)[dist.get_rank()], dim=dims[0])
        slices = [own(tensor).detach().requires_grad_() for tensor in whole]
        query, key, tables = *whole[:2], None
        if options:
            angles = torch.randn(7, 1, 1, 2, generator=seeded(9)).movedim((0, 1, 2), dims)
            query, key = (rotated(each, angles.cos(), angles.sin()) for each in (query, key))
            tables = angles.cos().transpose(0, 1), angles.sin().transpose(0, 1)
        expected = attention(query, key, whole[2], dims, 0.3, **options)
        split = copy.deepcopy(DistributedAttention(attention, dist.group.WORLD, dims[2], dims[0]))
        split.sp_stream = torch.cpu.Stream() if options else None
        output = split(*slices, dims[1], tables, dims, 0.3, **options)
        close(output, own(expected))
        output.square().sum().backward(), expected.square().sum().backward()
        for part, tensor in zip(slices, whole, strict=True):
            close(part.grad, own(tensor.grad))


# Transformers' models


@contextmanager
def registered(model, attention, ways=2, **options):
    try:
        yield UlyssesSPAttentionHF.register_with_transformers(model, attention, ways, 1, **options)
    finally:
        UlyssesSPAttentionHF.unregister()


def adapter(batches, group=None):
    group = group or dist.group.WORLD
    return UlyssesSPDataLoaderAdapter(batches, group.rank(), group, group.size(), "cpu")


def own_tokens(tensor):
    return tensor.tensor_split(2, 1)[dist.get_rank()]


@pytest.mark.parametrize(
    ("ranks", "ways", "family", "attention", "stage", "reentrant"),
    [
        (2, 2, "llama", "sdpa", 3, False),
        (2, 2, "gemma2", "eager", 1, True),
        slow(2, 2, "gpt2", "sdpa", 2, None),
        slow(2, 2, "gpt_oss", "eager", 2, None),
        slow(4, 4, "mistral", "sdpa", 3, None),
        slow(4, 2, "llama", "eager", 0, True),
    ],
)
@on_ranks()
def test_transformers_gives_the_plain_result(ranks, ways, family, attention, stage, reentrant):
    """The batches have packed documents, which see each other in DeepSpeed, and padding."""
    from long_context import batch, causal_lm, lm_loss

    model = causal_lm(family, attention)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with registered(model, attention, ways, disable_in_eval=True) as mpu:
        twins = Twins(model, config(stage, gradient_clipping=1.0), mpu=mpu)
        engine, group = twins.engine, mpu.get_sequence_parallel_group()
        twins.plain.model.eval()
        batches = [batch(twins.rank, step) for step in range(3)][group.rank() :: ways]
        for given in adapter(batches, group):
            count = (given["shift_labels"] >= 0).sum()
            dist.all_reduce(total := count.clone(), group=group)
            loss = engine(**given, labels=given["shift_labels"], num_items_in_batch=total).loss
            engine.backward(loss)
            dist.all_reduce(loss := loss.detach(), group=group)
            close(loss, lm_loss(twins.plain.model, twins.rank, twins.micro_step))
            twins.plain_backward(lm_loss)
            twins.step(check_weights=twins.micro_step == 3)
        assert engine.global_steps == 3
        with torch.no_grad():
            rank = dist.get_rank()
            close(lm_loss(engine.eval(), rank, 1), lm_loss(twins.plain.model, rank, 1))


@pytest.mark.slow
@on_ranks(2)
def test_a_mean_of_slices_has_the_whole_auxiliary_loss_and_a_pooling_head_is_refused():
    from long_context import batch, causal_lm, lm_loss
    from transformers import AutoModelForSequenceClassification

    model = causal_lm("gpt_oss", "eager")
    with registered(model, "eager", disable_in_eval=True) as mpu:
        twins = Twins(model, config(3), mpu=mpu)
        twins.plain.model.eval()
        twins.micro_step, group = 1, mpu.get_sequence_parallel_group()
        for given in adapter([batch(0, 1 + group.rank())], group):
            labels = given["shift_labels"]
            loss = twins.engine(**given, labels=labels).loss
            twins.engine.backward(loss, weight=(labels >= 0).sum())
            twins.plain_backward(lm_loss)
            twins.step()
        classifier = AutoModelForSequenceClassification.from_config(model.config)
        with pytest.raises(ValueError, match="its head pools the tokens"):
            classifier(given["input_ids"])


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "precision", "lora"), [(3, "fp32", False), (2, "bf16", True)])
@on_ranks(2)
def test_tiles_adapters_and_accumulation_work_on_slices(stage, precision, lora):
    """The second batch has no label on the first rank."""
    import peft
    from long_context import batch, causal_lm, lm_loss

    model, steps = causal_lm(attention="sdpa"), (0, 2)
    if lora:
        adapters = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    tiles = {"tiling": {"enabled": True}}
    with registered("a/name", "sdpa", disable_in_eval=True) as mpu:
        twins = Twins(model, config(stage, precision, own=tiles), mpu=mpu)
        twins.plain.model.eval()
        counts = [(batch(0, step)["labels"][:, 1:] >= 0).sum().item() for step in steps]
        twins.engine.set_gradient_accumulation_boundary(True)
        loader = adapter([batch(0, steps[dist.get_rank()])])
        for given, step, count in zip(loader, steps, counts, strict=True):
            loss = twins.engine(**given, labels=given["shift_labels"]).loss
            twins.engine.backward(loss, weight=(given["shift_labels"] >= 0).sum())
            twins.plain.backward(lm_loss(twins.plain.model, 0, step), count / sum(counts))
        twins.step(check_gradients=False)


def flash_stand_in(calls, module, query, key, value, mask, **options):
    """Notes what flash attention would get, and masks as that does."""
    calls.append((query.shape[2], options["sliding_window"]))
    places = torch.arange(query.shape[2])
    distance = places[:, None] - places
    allowed = ((distance >= 0) & (distance < options["sliding_window"])).expand(len(query), -1, -1)
    if mask is not None:
        allowed = allowed & mask[:, None].bool()
    else:
        documents = (options["position_ids"] == 0).cumsum(1)
        allowed = allowed & (documents[:, None] == documents[:, :, None])
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, allowed[:, None], enable_gqa=True
    )
    return output.transpose(1, 2), None


def flex_stand_in(calls, module, query, key, value, mask, **options):
    """Flex attention itself, without the minute that it takes to compile."""
    from torch.nn.attention.flex_attention import create_mask

    calls.append((mask.shape[-1], options["sliding_window"]))
    allowed = create_mask(mask.mask_mod, len(query), 1, *mask.shape[2:], device="cpu")
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, allowed, enable_gqa=True
    )
    return output.transpose(1, 2), None


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2", slow("flex_attention")])
@on_ranks(2)
def test_a_model_that_is_built_later_and_has_no_engine_gets_whole_masks(attention):
    from unittest.mock import patch

    from long_context import batch, causal_lm
    from transformers import masking_utils, modeling_utils

    batches, calls = [batch(0, 0), batch(0, 1)], []
    plain = causal_lm("mistral", "sdpa").eval()
    with torch.no_grad():
        expected = [plain(**given).logits for given in batches]
    stand_ins = {"flash_attention_2": flash_stand_in, "flex_attention": flex_stand_in}
    functions = {name: partial(each, calls) for name, each in stand_ins.items()}
    build = masking_utils.create_block_mask
    with (
        registered("a/name", attention),
        patch.dict(modeling_utils.AttentionInterface._global_mapping, functions),
        patch.object(masking_utils, "create_block_mask", lambda _compile, **k: build(**k)),
        torch.no_grad(),
    ):
        model = causal_lm("mistral", "sdpa").eval()
        model.config._attn_implementation = attention
        for given, logits in zip(batches, expected, strict=True):
            sliced = {k: own_tokens(v) for k, v in given.items() if k.endswith(("ids", "mask"))}
            real = sliced.get("attention_mask", sliced["input_ids"]).bool()
            close(model(**sliced).logits[real], own_tokens(logits)[real])
    assert calls == [(11, 4)] * 4 * (attention != "sdpa")
    close(causal_lm("mistral", "sdpa")(**batches[0]).logits, expected[0])


@on_ranks(2)
def test_rotary_frequencies_are_those_of_the_whole_length():
    """The first rank's slice is shorter than the length at which the frequencies change."""
    from long_context import batch, causal_lm

    ids = batch(0, 0)["input_ids"]
    long = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0]}
    for rope in ({"rope_type": "dynamic"}, long | {"original_max_position_embeddings": 8}):
        model = causal_lm(rope_parameters=rope | {"factor": 4.0}, max_position_embeddings=8)
        expected = copy.deepcopy(model)(ids).logits
        with registered(model, None):
            close(model(own_tokens(ids)).logits, own_tokens(expected))


@on_ranks(2)
def test_evaluation_tells_slices_from_whole_batches():
    from long_context import batch, causal_lm

    model, given = causal_lm(attention="sdpa").eval(), batch(0, 0)
    expected = model(**given).logits
    words = model.generate(given["input_ids"], max_new_tokens=2)
    (sliced,) = loader = adapter([given][dist.get_rank() :])
    with registered(model, "sdpa", disable_in_eval=True):
        close(model(**given).logits, expected)
        close(model(**copy.deepcopy(sliced)).logits, own_tokens(expected))
    with registered(model, None, max_length=12, seq_length_is_variable=False):
        assert torch.equal(model.generate(given["input_ids"], max_new_tokens=2), words)
        with pytest.raises(ValueError, match="Set disable_in_eval"):
            model(**given)
        with pytest.raises(ValueError, match="11 tokens, but its length was fixed at 12"):
            model(**sliced)
    with pytest.raises(ValueError, match="but the model uses 'sdpa'"), registered(model, "eager"):
        pass
    assert UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 1, 1) is None
    assert len(loader) == 1


@pytest.mark.slow
@on_ranks(2)
def test_positions_are_not_made_up_for_a_model_that_takes_them_from_its_padding():
    import transformers
    from long_context import batch

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 53}
    loader = adapter([batch(0, 1)])
    given = next(loader)
    for family in ("opt", "roberta"):
        settings = transformers.AutoConfig.for_model(family, **sizes)
        with registered(model := transformers.AutoModel.from_config(settings), None):
            for inputs in (given, {"input_ids": given["input_ids"]}):
                with pytest.raises(ValueError, match="positions from the padding"):
                    model(**inputs)


@on_ranks(2)
def test_an_instance_is_an_attention_function_that_keeps_documents_apart():
    from unittest.mock import patch

    from long_context import batch, causal_lm
    from transformers import AttentionInterface

    model, given = causal_lm("mistral", "sdpa"), batch(0, 0)
    expected, functions = model(**given).logits, AttentionInterface._global_mapping
    split = UlyssesSPAttentionHF(functions["sdpa"], 2, 3, 4, 1, 2, dist.group.WORLD, True)

    def without_mask(module, query, key, value, mask, **options):
        return split(module, query, key, value, None, **options)

    with patch.dict(functions, sdpa=without_mask):
        logits = model(**{k: own_tokens(given[k]) for k in ("input_ids", "position_ids")}).logits
    close(logits, own_tokens(expected))


@on_ranks(2)
def test_the_adapter_slices_all_batches_of_loaders_that_differ():
    def numbers(*values):
        return {"input_ids": torch.tensor([values]), "labels": torch.tensor([values]), "note": "x"}

    rank = dist.get_rank()
    loader = adapter([[numbers(1, 2, 3)], [numbers(4), numbers(5, 6)]][rank])
    expected = {
        "input_ids": [[[1, 2], [4], [5]], [[3], [0], [6]]],
        "shift_labels": [[[2, 3], [-100], [6]], [[-100], [-100], [-100]]],
        "position_ids": [[[0, 1], [0], [0]], [[2], [1], [1]]],
    }
    exactly = [next(iter(loader)) for _ in range(len(loader))]  # as `Trainer` ends an epoch
    for epoch in (exactly, list(loader), list(loader)):
        assert all(each.keys() == {*expected, "note"} for each in epoch)
        for key, values in expected.items():
            assert [each[key][0].tolist() for each in epoch] == values[rank]
    with pytest.raises((ValueError, RuntimeError), match="batches that are dicts"):
        next(adapter([[numbers(1, 2)], [torch.ones(2, 2)]][rank]))
    with pytest.raises(ValueError, match="would take a slice for a whole sequence"):
        next(adapter([{"input_ids": torch.ones(2, 4), "completion_mask": torch.ones(2, 4)}]))
