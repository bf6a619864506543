"""Activation checkpointing gives plain PyTorch's gradients, and each option does its job."""

import copy
import gc
import json
import re
import warnings
import weakref
from collections import OrderedDict, deque, namedtuple
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.checkpoint
from architectures import ARCHITECTURES, build
from models import WIDTH, Block
from oracle import Plain, Twins, batch, close, config, seeded, sgd
from ranks import on_ranks
from torch import nn

from zeroimpl import ConfigError, ConfigWarning, ZeroEngine, checkpointing
from zeroimpl.activations import settings
from zeroimpl.activations.arena import Arena, aligned
from zeroimpl.activations.store import ActivationStore
from zeroimpl.checkpointing import checkpoint, configure
from zeroimpl.torch_private import tree_leaves
from zeroimpl.utils import safe_get_full_grad

OPTIONS = {
    "none": {},
    "host": {"checkpoint_in_cpu": True},
    "contiguous": {"contiguous_checkpointing": True},
    "both": {"checkpoint_in_cpu": True, "contiguous_checkpointing": True, "num_checkpoints": 2},
}
INPUT_BYTES = aligned(5 * WIDTH * 4)


@contextmanager
def observed():
    """Start unconfigured and leave no options behind. Record allocations and stored inputs."""
    seen = SimpleNamespace(chunks=[], sizes=[], parts=[])
    allocate, allocate_copy = Arena._allocate, ActivationStore._allocate_copy

    def allocating(arena, nbytes):
        seen.chunks.append(weakref.ref(chunk := allocate(arena, nbytes)))
        seen.sizes.append(nbytes)
        return chunk

    def allocating_copy(store, tensor, numel):
        part = (made := allocate_copy(store, tensor, numel)).part
        storage = part.untyped_storage().nbytes()
        seen.parts.append(SimpleNamespace(at=part.data_ptr(), numel=len(part), storage=storage))
        return made

    with (
        patch.object(settings, "_configuration", settings._Configuration()),
        patch.object(Arena, "_allocate", allocating),
        patch.object(ActivationStore, "_allocate_copy", allocating_copy),
    ):
        gc.disable()  # memory must come back by reference counts alone
        try:
            yield seen
        finally:
            gc.enable()


@pytest.fixture
def seen():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with observed() as record:
        yield record
    torch.set_num_threads(threads)


def direct(function, /, *args, **kwargs):
    return function(*args, **kwargs)


class Noisy(Block):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.3)


class Stack(nn.Module):
    def __init__(self, layers=3, run=checkpoint):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(Noisy() for _ in range(layers)), run
        self.blocks[0].up.requires_grad_(False)

    def forward(self, x, depth=None):
        self.inputs = []
        for block in self.blocks[:depth]:
            self.inputs.append(weakref.ref(x.untyped_storage()))
            x = self.run(block, x)
        return x


def loss(model, rank=0, step=0, depth=None, rows=5):
    torch.manual_seed(100 * rank + step)
    dtype = next(model.parameters()).dtype
    return model(batch(rank, step, rows, WIDTH).to(dtype), depth).float().square().mean()


def gradients(value, model, **options):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(value, trained, **options)])


def expected(model, *args, **kwargs):
    plain = copy.deepcopy(model)
    plain.run = direct
    return gradients(loss(plain, *args, **kwargs), plain)


def twins_of(model, engine_config):
    twins = Twins(model, engine_config)
    twins.plain.model.run = direct
    return twins


# One process


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_awkward_arguments(seen, options, autocast):
    configure(None, **OPTIONS[options])
    Pair, layer = namedtuple("Pair", "transposed sliced"), nn.Linear(7, 7)
    with torch.inference_mode():
        table = torch.randn(7)

    def function(x, same, pair, words, *, extras, function):
        assert x is same and words == ["a", None] and function == 3
        y = F.dropout(pair.transposed, 0.5) @ extras["weight"] * pair.sliced + table
        y = layer(x * y) * extras["mask"] * extras["scalar"] + extras["empty"].sum()
        return {"y": y[extras["index"]].float(), "label": "text"}, None

    results = []
    for run in (direct, checkpoint, checkpointing.non_reentrant_checkpoint):
        torch.manual_seed(0)
        leaf = torch.randn(5, 7, requires_grad=True)
        x, pair = leaf.sin(), Pair(leaf.cos().reshape(7, 5).t(), leaf.repeat(1, 2)[:, ::2])
        extras = {"weight": layer.weight.t(), "mask": torch.randn(7).expand(5, 7)}
        extras |= {"index": torch.tensor([4, 0]), "scalar": leaf.mean(), "empty": leaf[:0]}
        with torch.autocast("cpu", enabled=autocast):
            out, _ = run(function, x, x, pair, ["a", None], extras=extras, function=3)
        (first,) = torch.autograd.grad(out["y"].square().sum(), leaf, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), [leaf, layer.weight])
        results.append([out["y"], first, *second, torch.rand(1)])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    assert [part.numel for part in seen.parts] == (
        [35, 35, 35, 7, 1] * 2 if OPTIONS[options] else []
    )


@pytest.mark.parametrize("container", [OrderedDict, lambda **items: deque(items.values())])
def test_tensors_are_found_in_any_container_that_pytree_knows(seen, container):
    configure(None, checkpoint_in_cpu=True)
    x = torch.arange(3.0, requires_grad=True)
    result = checkpoint(lambda held: tree_leaves(held)[0].sin(), container(x=x * 2))
    result.sum().backward()
    assert len(seen.parts) == 1
    close(x.grad, 2 * (2 * x.detach()).cos())


@pytest.mark.parametrize("options", OPTIONS)
def test_only_inputs_are_kept_and_the_options_move_those_too(seen, options):
    configure(None, **OPTIONS[options])
    model, inner = Stack(), []
    model.blocks[1].down.register_forward_pre_hook(
        lambda _, args: inner.append(weakref.ref(args[0].untyped_storage()))
    )
    value = loss(model)
    assert [storage() for storage in inner] == [None]
    assert [storage() is None for storage in model.inputs] == [options != "none"] * 3
    assert torch.equal(gradients(value, model), expected(model))


def test_which_inputs_are_not_stored(seen):
    configure(None, checkpoint_in_cpu=True)
    x, marked = torch.ones(3, requires_grad=True), torch.ones(3)
    marked.no_checkpointing = True
    with torch.no_grad():
        assert torch.equal(checkpoint(torch.sin, x), x.sin())
    assert not seen.parts
    checkpoint(lambda x, m: checkpoint(torch.sin, x * m).exp(), x, marked).sum().backward()
    assert len(seen.parts) == 1
    close(x.grad, (x.sin().exp() * x.cos()).detach())


def test_host_memory_is_reused_and_does_not_pile_up(seen):
    configure(None, checkpoint_in_cpu=True)
    model = Stack()
    for step in range(3):
        loss(model, step=step).backward()
    assert seen.sizes == [INPUT_BYTES] * 3
    for rows in (8, 12, 5):
        loss(model, rows=rows).backward()
    assert sum(chunk() is not None for chunk in seen.chunks) == 3


@pytest.mark.parametrize(
    ("number", "allocations"), [(None, [1, 1, 1, 3]), (2, [2, 1, 3]), (3, [3]), (5, [5])]
)
def test_one_contiguous_buffer_is_reused(seen, number, allocations):
    configure(None, contiguous_checkpointing=True, num_checkpoints=number)
    model = Stack()
    for step in range(4):
        value = loss(model, step=step)
        if step != 2:
            value.backward()
        else:
            del value
    assert seen.sizes == [count * INPUT_BYTES for count in allocations]
    (buffer,) = filter(None, (chunk() for chunk in seen.chunks))
    offsets = [part.at - buffer.memory.data_ptr() for part in seen.parts[3:]]
    assert offsets == [0, INPUT_BYTES, 2 * INPUT_BYTES] * 3


@pytest.mark.parametrize("options", ["host", "contiguous", "both"])
def test_no_live_graph_is_overwritten(seen, options):
    configure(None, **OPTIONS[options])
    model, live, dice = Stack(), [], seeded(0)
    for step in range(25):
        rows, fate, which = (int(torch.randint(n, (), generator=dice)) for n in (6, 5, 99))
        live.append((loss(model, 0, step, rows=rows + 1), expected(model, 0, step, rows=rows + 1)))
        value, wanted = live[which % len(live)]
        if fate == 0:
            checkpointing.reset()
        if fate < 4:
            assert torch.equal(gradients(value, model, retain_graph=fate < 2), wanted)
        if fate >= 2:
            del live[which % len(live)], value
    assert len(live) > 2
    for value, wanted in live:
        assert torch.equal(gradients(value, model), wanted)


def test_reset_frees_the_buffers_and_keeps_the_options(seen):
    assert not checkpointing.is_configured()
    configure(None, contiguous_checkpointing=True, num_checkpoints=3)
    loss(Stack()).backward()
    checkpointing.reset()
    assert [chunk() for chunk in seen.chunks] == [None] and checkpointing.is_configured()
    loss(Stack()).backward()
    assert seen.sizes == [3 * INPUT_BYTES] * 2


@pytest.mark.parametrize("option", ["synchronize", "profile", "checkpoint_in_cpu"])
def test_synchronize_and_profile(seen, option, capsys):
    configure(None, **{option: True})
    with patch("torch.cpu.synchronize") as synchronize:
        loss(Stack()).backward()
    assert synchronize.call_count == (0 if option == "checkpoint_in_cpu" else 3 * 4)
    phases = re.findall(r"checkpoint of Noisy: (\w+) [\d.]+ ms", capsys.readouterr().out)
    assert phases == (["forward"] * 3 + ["recompute"] * 3 if option == "profile" else [])


@pytest.mark.parametrize(
    ("options", "words"),
    [({"partition_activations": True}, "without an mpu"), ({"num_checkpoints": 2}, "which is off")],
)
def test_an_option_without_effect_warns_once(seen, options, words):
    configure(None, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss(Stack()).backward()
    assert [(w.category, w.filename) for w in caught] == [(ConfigWarning, __file__)]
    assert words in str(caught[0].message) and not seen.parts


def test_arguments_go_before_the_config_file(seen, tmp_path):
    block = {"contiguous_memory_optimization": True, "number_checkpoints": 3}
    (path := tmp_path / "config.json").write_text(json.dumps({"activation_checkpointing": block}))
    configure(None, str(path), num_checkpoints=7)
    loss(Stack())
    configure(None)
    loss(Stack())
    assert seen.sizes == [7 * INPUT_BYTES] and len(seen.parts) == 3


def test_bad_input(seen):
    with pytest.raises(ConfigError, match="num_checkpoints: must be greater than"):
        configure(None, num_checkpoints=0)
    with pytest.raises(TypeError, match=r"get_model_parallel_group.*pass None"):
        configure({"activation_checkpointing": {}})
    assert not checkpointing.is_configured()
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match=r"Write checkpoint\(layer, x\)"):
        checkpoint(x.sin())
    configure(None, checkpoint_in_cpu=True)
    with pytest.raises(RuntimeError, match=r"in place.*Clone the input"):
        checkpoint(torch.relu_, x * 2)


# With engines


@pytest.mark.parametrize(("stage", "precision"), [(2, "fp32"), (3, "fp32"), (3, "bf16")])
@on_ranks(2)
def test_an_engine_applies_its_block(stage, precision):
    block = {"cpu_checkpointing": True, "contiguous_memory_optimization": True}
    options = config(
        stage, precision, activation_checkpointing=block, gradient_accumulation_steps=2
    )
    with observed() as seen:
        twins = twins_of(Stack(), options).train(loss, steps=2)
        assert len(seen.parts) == 3 * 4 and not checkpointing.is_configured()
        twins.train(lambda model, rank, step: loss(model, rank, step, 3 - rank), steps=1)
        twins.engine.destroy()
        assert not any(chunk() for chunk in seen.chunks)


class InTorchsCheckpoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = Stack()

    def forward(self, x, depth):
        return torch.utils.checkpoint.checkpoint(self.stack.forward, x, use_reentrant=False)


@on_ranks(2)
def test_the_reach_of_an_engines_block():
    def stored(model):
        before = len(seen.parts)
        loss(model).backward()
        return len(seen.parts) - before

    def hooks(model):
        return sum(len(module._forward_pre_hooks) for module in model.modules())

    with observed() as seen:
        options = config(3, activation_checkpointing={"cpu_checkpointing": True})
        twins = Twins(InTorchsCheckpoint(), options).train(loss, steps=1)
        engine, without = twins.engine, ZeroEngine(Stack(), config(3), optimizer=sgd)
        off = config(3, activation_checkpointing={"cpu_checkpointing": False})
        assert hooks(ZeroEngine(Stack(), off)) == hooks(without)
        assert [stored(m) for m in (engine, engine.module.stack, without, Stack())] == [3, 3, 0, 0]
        with pytest.raises(RuntimeError):
            engine(torch.ones(1), None)
        assert stored(Stack()) == 0
        configure(None, synchronize=True)
        assert stored(engine) == 3
        configure(None, checkpoint_in_cpu=False)
        assert stored(engine) == 0
        configure(None, {})
        assert stored(engine) == 0
        engine.destroy()
        assert hooks(twins.model) == 0


@on_ranks(2)
def test_as_the_checkpoint_function_of_a_transformers_model():
    model, inputs = build("LlamaForCausalLM"), ARCHITECTURES["LlamaForCausalLM"][1]
    for name, param in model.named_parameters():
        param.requires_grad_("q_proj" in name)
    with observed() as seen:
        twins = Twins(model, config(3, activation_checkpointing={"cpu_checkpointing": True}))
        model._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint)
        twins.train(lambda model, rank, step: model(**inputs(seeded(rank, step))).loss, steps=2)
        assert [part.numel for part in seen.parts] == [2 * 7 * 24] * 4


# Partitioned over model-parallel ranks


def mpu_of(group):
    return SimpleNamespace(get_model_parallel_group=lambda: group)


@on_ranks(4)
def test_each_rank_keeps_its_part():
    with observed() as seen:
        configure(SimpleNamespace(get_tensor_model_parallel_group=lambda: dist.group.WORLD))
        configure(None, partition_activations=True)
        for rows in (5, 1 + dist.get_rank()):
            with pytest.raises(ValueError, match=r"ranks 0 and 1 differ.*the same batch"):
                loss(Stack(), dist.get_rank(), rows=rows)
        torch.manual_seed(0)
        model = Stack()
        value = loss(model)
        assert [part.storage for part in seen.parts] == [17 * 4] * 3  # of 65 elements
        assert not any(storage() for storage in model.inputs)
        assert torch.equal(gradients(value, model), expected(model))
        for numel in (1, 5):  # some ranks keep nothing
            x = torch.arange(numel, dtype=torch.bfloat16, requires_grad=True)
            checkpoint(torch.square, x).sum().backward()
            assert torch.equal(x.grad, 2 * x)


@on_ranks(4)
def test_partitions_beside_the_schedule():
    """Two model-parallel pairs, whose data and numbers of checkpoints differ."""

    def paired(model, rank, step):
        return loss(model, rank // 2, step, depth=3 - (rank // 2 + step) % 3)

    pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    block = {"partition_activations": True}
    with observed() as seen:
        configure(mpu_of(pair))
        for stage in (2, 3):
            torch.manual_seed(0)
            twins_of(Stack(), config(stage, activation_checkpointing=block)).train(paired)
        assert [part.numel for part in seen.parts] == [33] * 12

        torch.manual_seed(0)
        block |= {"cpu_checkpointing": True, "contiguous_memory_optimization": True}
        plain, options = Plain(model := Stack()), config(3, activation_checkpointing=block)
        plain.model.run = direct
        engine = ZeroEngine(model, options, optimizer=sgd, process_group=across)
        for step in range(3):
            engine.backward(paired(engine, dist.get_rank(), step))
            for rank in (0, 2):
                plain.backward(paired(plain.model, rank, step), 1 / 2)
            for name, grad in plain.grads.items():
                close(safe_get_full_grad(model.get_parameter(name)), grad, what=name)
            engine.step(), plain.step()
        for name, weight in engine.named_full_parameters():
            close(weight, plain.params[name], what=name)
        assert [part.numel for part in seen.parts] == [33] * 18
    dist.destroy_process_group(pair)
