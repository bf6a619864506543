"""Calls whose meaning DeepSpeed documents: accessors, counters, leaf modules and loaders."""

import multiprocessing
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import square_loss, stack
from oracle import Twins, adamw, config, sgd
from ranks import on_ranks
from stores import offloaded
from torch.utils.data import DistributedSampler, get_worker_info

import zeroimpl
from zeroimpl import ZeroEngine, utils
from zeroimpl.compat.names import NAMES


def aliased(name, module="deepspeed.utils"):
    return resolve_name(NAMES[module][name])


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (2, "fp32"), (3, "bf16")])
@on_ranks(2)
def test_the_getters_give_none_for_a_frozen_parameter(stage, precision):
    (model := stack(2))[0].up.requires_grad_(False)
    engine = Twins(model, config(stage, precision), adamw).train(square_loss, steps=1).engine
    engine.backward(square_loss(engine, dist.get_rank(), 1))
    for param in model.parameters():
        for extent in ("full", "local"):
            found = [
                aliased(f"safe_get_{extent}_fp32_param")(param),
                aliased(f"safe_get_{extent}_grad")(param),
                aliased(f"safe_get_{extent}_optimizer_state")(param, "exp_avg"),
            ]
            assert [one is not None for one in found] == [param.requires_grad] * 3
    frozen = model[0].up.weight
    assert torch.equal(utils.safe_get_full_fp32_param(frozen), frozen.float())


@pytest.mark.parametrize(("stage", "store"), [(0, "device"), (2, "host"), (3, "nvme")])
@on_ranks(3)
def test_gradients_are_updated_by_a_function(tmp_path, stage, store):
    (model := stack(2))[0].up.requires_grad_(False)
    twins = Twins(model, offloaded(config(stage), store, tmp_path))
    twins.engine.backward(square_loss(twins.engine, twins.rank, twins.micro_step))
    twins.plain_backward(square_loss)

    def update(grad, param):
        return grad.flip(0) * param.dim()

    aliased("safe_update_full_grad_vectorized")(list(model.parameters()), update)
    plain = twins.plain
    plain.grads = {name: update(grad, plain.params[name]) for name, grad in plain.grads.items()}
    twins.step()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_unmanaged_accumulation_counts_the_samples_of_each_backward(stage):
    sizes = {"train_micro_batch_size_per_gpu": 5, "gradient_accumulation_steps": 4}
    settings = config(stage, managed_gradient_accumulation=False, **sizes)
    engine, expected = ZeroEngine(stack(1), settings, optimizer=sgd), 0
    for by_rank, backward in [
        ((3, 3), engine.backward),
        ((1, 2), engine.backward),
        ((2, 2), torch.Tensor.backward),
    ]:
        for number in range(by_rank[dist.get_rank()]):
            backward(square_loss(engine, dist.get_rank(), number))
        engine.step()
        expected += 5 * sum(by_rank)
        assert engine.global_samples == expected


@on_ranks(1)
def test_modules_that_the_config_names_are_leaves():
    leaves = {"classes": ["LayerNorm"], "names": ["0.up"], "name_suffixes": ["1.down"]}
    ZeroEngine(model := stack(2), config(3, zero={"leaf_module": leaves}))
    found = {name for name, module in model.named_modules() if utils.z3_leaf_module(module)}
    assert found == {"0.norm", "1.norm", "0.up", "1.down"}


@on_ranks(1)
def test_leaves_by_name_and_by_suffix():
    by_name, by_suffix = (aliased(f"set_z3_leaf_modules_by_{how}") for how in ("name", "suffix"))
    model = stack(2)
    for mark, given in ((by_name, ["0", "up"]), (by_suffix, ["0", "nothing"])):
        with pytest.raises(ValueError, match=given[1]):
            mark(model, given)
    assert utils.get_z3_leaf_modules(model) == []
    assert by_name(model, ["0", "up"], raise_if_not_found=False) == ([model[0]], ["up"])
    assert by_suffix(model, ["1.up", "up"]) == ([model[1].up, model[0].up], [])
    assert by_suffix(model, ["0.up"], flag=False) == ([model[0].up], [])
    assert utils.get_z3_leaf_modules(model) == [model[0], model[1].up]
    plan = ZeroEngine(model, config(3, own={"max_unit_size": 1})).plan
    names = {unit.name for unit in plan.units}
    assert {"0", "1.up"} <= names and "0.up" not in names


def test_the_alias_has_a_git_hash_and_a_branch():
    for name in ("git_hash", "git_branch"):
        assert aliased(f"__{name}__", "deepspeed") == aliased(name, "deepspeed.git_version_info")


def engine_with_data(**arguments):
    settings = config(1, train_micro_batch_size_per_gpu=2)
    return zeroimpl.initialize(model=stack(1), optimizer=sgd, config=settings, **arguments)[0]


def samples(loader):
    return [int(sample) for batch in loader for sample in batch]


@on_ranks(2)
def test_a_loader_takes_a_route_or_a_sampler():
    engine, data = engine_with_data(training_data=range(12), collate_fn=tuple), range(12)
    for route in ("eval", "predict"):
        loader = engine.deepspeed_io(data, 3, route)
        assert samples(loader) == samples(loader) == list(data[dist.get_rank() :: 2])
    assert samples(engine.deepspeed_io(data)) == list(DistributedSampler(data))
    assert list(engine.deepspeed_io(data, data_sampler=[7, 1, 4])) == [(7, 1), (4,)]
    with pytest.raises(ValueError, match="route must be"):
        engine.deepspeed_io(data, 3, tuple)


class Drawing:
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return index, get_worker_info().id, torch.randint(2**40, ()).item()


@on_ranks(2)
def test_a_loader_with_workers_resumes_and_draws_numbers_of_its_own(tmp_path):
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):  # to have any
        load_with_workers(tmp_path)


def load_with_workers(tmp_path):
    engine = engine_with_data()
    expected = [samples(plain) for plain in [engine_with_data().deepspeed_io(range(13))] * 2]
    loader = engine.deepspeed_io(Drawing(), collate_fn=list, num_local_io_workers=2)
    loader.multiprocessing_context = "fork"
    first = list(next(batches := iter(loader)))
    engine.save_checkpoint(tmp_path)
    first += [row for batch in batches for row in batch]
    second = [row for batch in loader for row in batch]
    assert [[row[0] for row in epoch] for epoch in (first, second)] == expected
    assert {row[1] for row in first} == {0, 1}
    dist.all_gather_object(drawn := [None, None], [row[2] for row in first + second])
    assert len({*drawn[0], *drawn[1]}) == 4 * len(first)
    engine.load_checkpoint(tmp_path)
    assert [row[0] for batch in loader for row in batch] == expected[0][2:]
