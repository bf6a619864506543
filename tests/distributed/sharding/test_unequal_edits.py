"""Edits that the shards cannot take as plain PyTorch would are errors."""

import copy
from unittest import mock

import pytest
import torch
from clusters import HYBRID
from models import square_loss, stack
from oracle import DTYPES, Twins, assert_released, batch, config, sgd
from ranks import on_ranks
from simulated import simulated
from stores import device_for, offloaded
from tiers import slow
from torch import nn

from zeroimpl import CheckpointError, ZeroEngine
from zeroimpl.checkpoint import save
from zeroimpl.config import ConfigError, load_config
from zeroimpl.zero import GatheredParameters, Init


def in_a_block(weight, rank):
    with GatheredParameters(weight):
        if rank == 0:
            weight.zero_()


def then_read_again(weight, rank):
    nn.init.normal_(weight, generator=torch.manual_seed(rank))
    with GatheredParameters(weight):
        pass
    weight.data.norm()


EDITS = {
    "then read again": then_read_again,
    "rows shuffled": lambda weight, rank: weight.copy_(weight.roll(rank, 0)),
    "random": lambda weight, rank: nn.init.normal_(weight, generator=torch.manual_seed(rank)),
    "one rank": lambda weight, rank: rank == 1 and weight.data.mul_(2),
    "one rank's copy": lambda weight, rank: rank == 0 and weight.copy_(torch.ones(weight.shape)),
    "in a block": in_a_block,
}


@pytest.mark.parametrize(
    ("stage", "precision", "store", "zero"),
    [
        (0, "fp32", "device", {}),
        (1, "bf16", "host, simulated", {}),
        (2, "fp32", "device", HYBRID),
        (3, "bf16", "nvme", {}),
        (3, "fp32", "device", HYBRID),
    ],
)
@on_ranks(4)
def test_edits_that_differ_between_ranks_stop_the_step(stage, precision, store, zero):
    with device_for(store):
        settings = offloaded(config(stage, precision, zero=zero), store)
        engine = ZeroEngine(model := stack(), settings, model_parameters=model.parameters())
        weight, rank = model[1].up.weight, engine.global_rank
        for edit in EDITS.values():
            with torch.no_grad():
                edit(weight, rank)
            engine.backward(square_loss(engine, rank, 0))
            with pytest.raises(RuntimeError, match=r"has edited 1\.up\.weight in a way"):
                engine.step()
            with GatheredParameters(weight, modifier_rank=0), torch.no_grad():
                weight.normal_()
            engine.step()
        engine.destroy()


@pytest.mark.parametrize("use", ["save", "save frozen", "export", "engine"])
@on_ranks(2)
def test_a_mix_of_edits_gets_into_no_checkpoint_export_or_engine(use, tmp_path):
    with Init(enabled=use == "engine"):
        model = stack()
    weight = model[1].up.weight.requires_grad_(use != "save frozen")
    settings = config(1 if use == "save frozen" else 3)
    engine = None if use == "engine" else ZeroEngine(model, settings, optimizer=sgd)
    nn.init.orthogonal_(weight, generator=torch.manual_seed(torch.distributed.get_rank()))
    with pytest.raises(RuntimeError, match="has edited"):
        if engine is None:
            ZeroEngine(model, settings, optimizer=sgd)
        elif use == "export":
            engine.full_state_dict()
        else:
            engine.save_checkpoint(tmp_path)


@on_ranks(2)
def test_a_broadcast_mends_unequal_edits():
    engine = ZeroEngine(model := stack(), config(2, "bf16"), optimizer=sgd)
    model.load_state_dict({k: v + engine.global_rank for k, v in model.state_dict().items()})
    for tensor in model.state_dict().values():
        torch.distributed.broadcast(tensor, 0)
    engine.backward(square_loss(engine, engine.global_rank, 0))
    engine.step()
    assert engine.was_step_applied()


@on_ranks(2)
def test_a_save_that_would_lose_finished_micro_batches_raises(tmp_path):
    twins = Twins(stack(), config(2, gradient_accumulation_steps=3))
    for micro in range(2):
        twins.engine.backward(square_loss(twins.engine, twins.rank, micro))
        if micro:
            with pytest.raises(CheckpointError, match="earlier micro-batches"):
                twins.engine.save_checkpoint(tmp_path)
        twins.engine.step()
    twins.engine.save_checkpoint(tmp_path)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(3)
def test_a_read_on_one_rank_is_no_edit(stage):
    twins = Twins(stack(), config(stage))
    for _ in range(2):
        if twins.rank == 1:
            twins.model[0].up.weight.data.norm()
        twins.train(square_loss, 1)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_the_optimizers_state_refuses_indices_and_takes_other_edits(stage):
    twins = Twins(stack(), config(stage))
    twins.train(square_loss, 1)
    ours = twins.engine.optimizer.state[twins.model[0].up.weight]["momentum_buffer"]
    plain = twins.plain.optimizer.state[twins.plain.masters["0.up.weight"]]["momentum_buffer"]
    for use in (
        lambda: ours.__setitem__([1, 2], 0),
        lambda: ours.data[1].zero_(),
        lambda: ours.view(-1)[:8].zero_(),
        lambda: ours.detach().index_fill_(0, torch.tensor([1]), 0),
    ):
        with pytest.raises(IndexError, match="safe_set_full_optimizer_state"):
            use()
    for state in (ours, plain):
        state[:] *= 0.5
        state[state < 0] = 0
    twins.train(square_loss, 1)


@on_ranks(2)
def test_a_learning_rate_that_nobody_has_filled_in_is_refused():
    settings = config(1, optimizer={"type": "AdamW", "params": {"lr": "auto"}})
    for source in (settings, load_config(settings)):
        with pytest.raises(ConfigError, match=r"optimizer\.params\.lr"):
            ZeroEngine(stack(), source)
    groups = [{"params": (model := stack()).parameters(), "lr": 2e-5}]
    assert ZeroEngine(model, settings, model_parameters=groups).get_lr() == [2e-5]
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 2e-5}}
    assert ZeroEngine(stack(), settings | {"scheduler": scheduler}).get_lr()[0] <= 2e-5


class Rewrites(nn.Linear):
    """Edits its weight in some of its calls. By the third, the order of the gathers is learnt."""

    calls, edit = 0, None

    def forward(self, x):
        self.calls += 1
        if self.edit and self.calls in self.when:
            self.edit(self.weight)
        return super().forward(x)


def rewriting(edit, when=(3,)):
    model = nn.Sequential(*(Rewrites(9, 9) for _ in range(4)))
    model[1].edit, model[1].when = edit, when
    return model


def rewriting_loss(model, rank, step):
    return model(batch(rank, step, 2, 9).to(next(model.parameters()))).float().square().mean()


def one_element(weight):
    weight[:].data[-1, -1] = 3


UNRECORDED = {
    "numpy": lambda weight: weight.detach().view(torch.uint8).numpy().fill(60),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()).fill_(0.25),
    "a view's data": one_element,
    "rows shuffled": lambda weight: weight.detach().data.copy_(weight.detach().roll(1, 0)),
}


@pytest.mark.parametrize(
    ("edit", "precision", "store"),
    [
        ("numpy", "fp32", "device"),
        ("dlpack", "bf16", "nvme"),
        ("a view's data", "bf16", "device"),
        ("rows shuffled", "fp32", "host"),
    ],
)
@on_ranks(3)
def test_an_edit_that_moves_no_version_counter_is_kept(edit, precision, store):
    model = rewriting(UNRECORDED[edit])
    expected = copy.deepcopy(model).to(DTYPES[precision])
    engine = ZeroEngine(model, offloaded(config(3, precision), store), optimizer=standing_still)
    for step in range(4):
        engine.backward(ours := rewriting_loss(engine, engine.global_rank, step))
        engine.step()
        assert ours == rewriting_loss(expected, engine.global_rank, step)
    assert torch.equal(engine.full_state_dict()["1.weight"], expected[1].weight)
    assert_released(engine)


def standing_still(params):
    return torch.optim.SGD(params, lr=0)


@pytest.mark.parametrize("edit", ["a view's data", "rows shuffled"])
@on_ranks(2)
def test_on_a_gpu_such_an_edit_stops_the_step(edit):
    with device_for("device, simulated"):
        engine = ZeroEngine(rewriting(UNRECORDED[edit], when=(2,)), config(3), optimizer=sgd)
        engine.backward(rewriting_loss(engine, engine.global_rank, 0))
        engine.step()
        engine.backward(rewriting_loss(engine, engine.global_rank, 1))
        with pytest.raises(RuntimeError, match=r"weight of 1 was written to.*`p.data`"):
            engine.step()


@on_ranks(2)
def test_such_an_edit_that_differs_between_ranks_stops_the_step():
    rank = torch.distributed.get_rank()
    model = rewriting(lambda weight: weight.detach().numpy().fill(rank), when=(1,))
    engine = ZeroEngine(model, config(3), optimizer=sgd)
    engine.backward(rewriting_loss(engine, rank, 0))
    with pytest.raises(RuntimeError, match=r"has edited 1\.weight in a way"):
        engine.step()


@pytest.mark.parametrize(
    ("stage", "precision", "store", "zero"),
    [
        (1, "bf16", "host, simulated", {}),
        slow(2, "bf16", "nvme", {}),
        slow(2, "fp32", "device, simulated", HYBRID),
        slow(3, "fp32", "device", {"param_persistence_threshold": 10**4}),
    ],
)
@on_ranks(4)
def test_one_ranks_unrecorded_edit_of_a_persistent_weight_stops_a_step_and_a_save(
    tmp_path, stage, precision, store, zero
):
    with device_for(store):
        model, settings = stack(), offloaded(config(stage, precision, zero=zero), store)
        frozen, trained = model[0].up.weight.requires_grad_(False), model[1].up.weight
        engine = ZeroEngine(model, settings, model_parameters=model.parameters())
        for culprit in (0, 3):  # so that the element is outside the slice of one of them
            engine.backward(square_loss(engine, engine.global_rank, 0))
            if engine.global_rank == culprit:
                trained[:].data[-1, -1] += 1
            for call in (engine.step, lambda: engine.save_checkpoint(tmp_path)):
                with pytest.raises(RuntimeError, match=r"has edited 1\.up\.weight in a way"):
                    call()
            torch.distributed.broadcast(trained.detach(), 1)
            one_element(trained)  # on all ranks
            engine.step()
        frozen[:].data[0, 0] = engine.global_rank
        with pytest.raises(RuntimeError, match=r"has edited 0\.up\.weight in a way"):
            engine.save_checkpoint(tmp_path)
        assert engine.global_steps == 2 and not list(tmp_path.glob("*/*"))
        engine.destroy()


@pytest.mark.parametrize(
    ("stage", "store", "zero"), [(0, "device", {}), slow(2, "host, simulated", HYBRID)]
)
@on_ranks(4)
def test_replicas_may_differ_and_a_checkpoint_then_has_the_first(tmp_path, stage, store, zero):
    def build():
        (model := stack())[0].requires_grad_(False)
        settings = offloaded(config(stage, zero=zero), store)
        return ZeroEngine(model, settings, model_parameters=model.parameters()), model

    def weights(model):
        return {name: value.tolist() for name, value in model.state_dict().items()}

    with device_for(store), mock.patch.object(save.logger, "warning") as warning:
        (engine, model), rank = build(), torch.distributed.get_rank()
        engine.backward(square_loss(engine, rank, 0))
        engine.step()
        engine.save_checkpoint(tmp_path, "alike")
        assert not warning.called
        engine.backward(square_loss(engine, rank, 1))
        for param in model[1:].parameters():
            param[:].data += 1e-6 * (rank // 2)  # as other hardware would round
        model[0].up.weight[:].data[-1, -1] += rank < 2  # frozen, and outside rank 0's usual share
        engine.step()
        engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        assert warning.called == (rank == 0)
        torch.distributed.broadcast_object_list(first := [weights(model)])
        assert (weights(model) == first[0]) == (rank < 2)
        engine, model = build()
        engine.load_checkpoint(tmp_path)
        assert weights(model) == first[0]


@on_ranks(2)
def test_a_step_reads_a_gpu_once_for_the_norm_and_the_copies():
    with simulated() as simulator:
        engine = ZeroEngine(model := stack(), config(2), model_parameters=model.parameters())
        engine.backward(square_loss(engine, engine.global_rank, 0))
        before = simulator.streams.host_waits
        engine.step()
        assert simulator.streams.host_waits == before + 1


@pytest.mark.slow
@on_ranks(2)
def test_on_a_gpu_such_an_edit_is_kept_inside_gathered_parameters():
    with device_for("device, simulated"):
        engine = ZeroEngine(model := rewriting(None), config(3), optimizer=standing_still)
        for step in range(3):
            with GatheredParameters(model[1].weight):
                model[1].weight.detach().data.fill_(step)
                assert engine.full_state_dict()["1.weight"].eq(step).all()
                loss = rewriting_loss(engine, engine.global_rank, step)
            engine.backward(loss)
            engine.step()
            assert engine.full_state_dict()["1.weight"].eq(step).all()
