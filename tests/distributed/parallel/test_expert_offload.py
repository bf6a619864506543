"""Offload, the overlapped update and ZeRO++ beside split parameters."""

import os
import random
import warnings
from contextlib import nullcontext
from unittest import mock

import clusters
import oracle
import pytest
import torch
import torch.distributed as dist
from expert_layouts import on, settings_for
from experts import config, mixture, mixture_loss
from moving_through_data import train_with_rollouts
from offloading import assert_same, swap_files
from oracle import Twins, adamw, close
from overlapping import EVENTS, SPARES, HeldWorker, Script
from ranks import on_ranks
from simulated import simulated
from stores import device_for, offloaded
from torch import nn

from zeroimpl import CheckpointError, OffloadError, ZeroEngine, zero
from zeroimpl.config.findings import ConfigWarning
from zeroimpl.distributed.hangs import watchdog
from zeroimpl.moe import MoE
from zeroimpl.optim.optimizers.fused_updater import UnitUpdate
from zeroimpl.schedule import deferred
from zeroimpl.schedule.auto_fence import close_fences
from zeroimpl.sharding.parameters.info import known_info


def overlapped(layout, precision, store, update=True, **top):
    overlap = {"update": True, "spare_bytes": SPARES} if update else {"update": False}
    return offloaded(settings_for(layout, precision, own={"overlap": overlap}, **top), store)


def take_step(engine, step=0, **path):
    engine.backward(mixture_loss(engine, dist.get_rank(), step, **path))
    engine.step()


def train(twins, steps, loss=mixture_loss):
    """Reading the weights would wait for the update, so they are compared only at the end."""
    twins.train(loss, steps, check_gradients=False, check_weights=False).check_weights()


@pytest.mark.parametrize(
    ("ranks", "layout", "store", "ratio"),
    [
        on("stage 1", "host, simulated", 0.5, is_slow=True),
        on("hybrid", "optimizer on nvme", 0.5),
        on("sharded, stage 3", "nvme", 1, is_slow=True),
    ],
)
@on_ranks()
def test_offload_gives_the_plain_result(ranks, layout, store, ratio):
    with device_for(store):
        twins = Twins(mixture(2), offloaded(settings_for(layout), store, ratio=ratio), adamw)
        train(twins, 2)
        kinds = {known_info(p).unit.locations.optimizer.kind for p in twins.model.parameters()}
    assert len(kinds) == 1 + (ratio < 1)


def after_steps(engine, steps, before_each=lambda: None):
    for step in range(steps):
        before_each()
        take_step(engine, step)
    return engine.full_state_dict()


@pytest.mark.parametrize(
    ("ranks", "layout", "precision", "store"),
    [
        on("stage 3", "bf16", "nvme, simulated"),
        on("stage 0", "fp16", "host, simulated", is_slow=True),
        on("sharded", "bf16", "host, simulated", is_slow=True),
    ],
)
@on_ranks()
def test_offload_changes_no_bit_in_16_bits(ranks, layout, precision, store):
    """The oracle rounds elsewhere, and so sends some tokens to other experts."""
    results = []
    for settings in (settings_for(layout, precision), overlapped(layout, precision, store)):
        with device_for(store):
            results.append(after_steps(ZeroEngine(mixture(2), settings, optimizer=adamw), 3))
    assert_same(*results, store)


class MixtureScript(Script):
    """The events of `Script`, with an expert's weight as the one that it reads and edits."""

    def __init__(self, settings, folder):
        self.model, self.folder, self.seen, self._batches = mixture(2), folder, [], 0
        self.engine = ZeroEngine(self.model, settings, optimizer=adamw)
        self.weight, self.optimizer = self.model.blocks[0].experts.down_proj, self.engine.optimizer
        self.is_patient, self._path = True, {}

    def _backward(self, factor=1.0, **options):
        self._batches += 1
        loss = mixture_loss(self.engine, dist.get_rank(), self._batches, **self._path)
        self.engine.backward(loss * factor, **options)
        self._see(loss)

    def _step_along(self, **path):
        self._path = path
        self._step()
        self._path = {}

    def leaves_a_block_unused(self):
        self._step_along(skip=(1,))

    def diverges(self):
        self._step_along(detour=(dist.get_rank() % 3,))

    def overflows_in_the_last_unit(self):
        hook = self.model.blocks[0].dense.bias.register_hook(lambda grad: grad * torch.nan)
        self._step()
        hook.remove()

    def _add_up(self):
        """Below stage 3 too, a split parameter is released."""
        with zero.GatheredParameters([self.weight], modifier_rank=0):
            super()._add_up()

    def evaluates_after(self):
        self._step()
        with torch.no_grad():
            self._see(mixture_loss(self.engine, 0, 0))


@pytest.mark.parametrize(
    ("ranks", "layout", "precision", "store"),
    [
        on("stage 1", "bf16", "nvme", is_slow=True),
        on("sharded", "bf16", "host", is_slow=True),
        on("stage 3", "bf16", "optimizer on host, simulated", is_slow=True),
    ],
)
@on_ranks()
def test_the_overlapped_update_has_the_serial_ones_bits(tmp_path, ranks, layout, precision, store):
    warnings.simplefilter("ignore")
    count = len(EVENTS) // (3 if "simulated" in store else 1)

    def play(update):
        settings = overlapped(layout, precision, store, update, gradient_clipping=20.0)
        script, dice = MixtureScript(settings, tmp_path / str(update)), random.Random(0)
        for event in dice.sample(EVENTS, count):
            script.plain()
            script.is_patient = dice.random() < 0.7
            getattr(script, event)()
        early = script.engine.stats().early_updates
        script.finish()
        return script.seen, early

    results = []
    for update in (False, True):
        with device_for(store):
            results.append(play(update))
    (expected, never), (actual, early) = results
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert never == 0 and early > count


@pytest.mark.parametrize(("ranks", "layout"), [on("stage 3"), on("sharded")])
@on_ranks()
def test_the_first_experts_run_before_the_last_are_updated(ranks, layout):
    settings = overlapped(layout, "fp32", "optimizer on nvme", gradient_clipping=1e-6)
    engine, votes = ZeroEngine(mixture(3), settings, optimizer=adamw), []
    last = known_info(engine.module.blocks[2].experts.down_proj).unit.plan.name
    for step in range(3):
        worker, updated_by_then = HeldWorker(last), []

        def after_the_first_block(*_, worker=worker, found=updated_by_then):
            found.extend(worker.updated)
            worker.release()

        engine.backward(mixture_loss(engine, dist.get_rank(), step))
        before = engine.stats().votes
        with worker.patch, engine.module.blocks[0].register_forward_hook(after_the_first_block):
            engine.step()
            mixture_loss(engine, dist.get_rank(), step)
        assert updated_by_then and last not in updated_by_then and last in worker.updated
        votes.append(engine.stats().votes - before)
    assert votes[-1] == 3, "the step's barrier, and two for a forward whose order is learnt"


@pytest.mark.parametrize(
    ("ranks", "layout"), [on("sharded", is_slow=True), on("hybrid", is_slow=True)]
)
@on_ranks()
def test_groups_take_different_paths_while_the_update_runs(ranks, layout):
    def loss(model, rank, step):
        dice = random.Random(f"{rank // 2} {step}")
        skip, detour = [dice.randrange(4)], [random.Random(f"{rank} {step}").randrange(4)]
        return mixture_loss(model, rank, step, skip=skip, detour=detour)

    train(Twins(mixture(3), overlapped(layout, "fp32", "optimizer on nvme"), adamw), 8, loss)


@on_ranks(2)
def test_a_forward_reads_whole_experts_while_the_update_runs():
    def loss(model, rank, step):
        def penalize(block, inputs, output):
            return output + module.blocks[1 + step % 2].experts.down_proj.detach().mean() * rank

        module = getattr(model, "module", model)
        with module.blocks[0].register_forward_hook(penalize):
            return mixture_loss(model, rank, step)

    train(Twins(mixture(3), overlapped("stage 1", "fp32", "nvme"), adamw), 3, loss)


@on_ranks(2)
def test_one_rank_reads_a_dense_weight_alone_after_a_forward_that_left_it_out():
    twins = Twins(mixture(2), overlapped("stage 1", "fp32", "nvme"), adamw)
    close_fences()  # or the barrier itself would serve
    twins.train(lambda *a: mixture_loss(*a, detour=(1,)), 1, check_weights=False)
    with mock.patch.object(deferred, "GRACE_SECONDS", 30):
        mixture_loss(twins.engine, dist.get_rank(), 1, skip=(1,))
        if dist.get_rank() == 0:
            close(*(m.blocks[1].dense.weight + 0 for m in (twins.model, twins.plain.model)))
        dist.barrier()


@on_ranks(2)
def test_a_collective_after_the_step_waits_for_the_update_only_if_a_lone_rank_needs_it():
    twins = Twins(mixture(2), overlapped("stage 1", "fp32", "nvme"), adamw)
    queue = twins.engine._parts.runtime.passes.deferred
    with mock.patch.object(deferred, "GRACE_SECONDS", 30):
        twins.train(mixture_loss, 1, check_gradients=False, check_weights=False)
        dist.all_reduce(torch.ones(1))
        assert queue.awaits_rounds()
        if dist.get_rank() == 1:
            close(*(m.blocks[1].experts.down_proj + 0 for m in (twins.model, twins.plain.model)))
        dist.barrier()


@pytest.mark.slow
@on_ranks(2)
def test_a_wait_for_a_peers_slow_worker_is_no_deadlock():
    twins = Twins(mixture(2), overlapped("stage 1", "fp32", "nvme"), adamw)
    close_fences()  # or the barrier itself would serve
    eager = mock.patch.multiple(watchdog, _FIRST_LOOK_SECONDS=0.1, _CONFIRM_SECONDS=0.1)
    with mock.patch.object(deferred, "GRACE_SECONDS", 3), eager:
        twins.train(mixture_loss, 1, check_gradients=False, check_weights=False)
        if dist.get_rank() == 0:
            close(*(m.blocks[1].dense.weight + 0 for m in (twins.model, twins.plain.model)))
        dist.barrier()


@pytest.mark.parametrize(("ranks", "layout"), [on("stage 1"), on("hybrid", is_slow=True)])
@on_ranks()
def test_a_failed_update_of_one_ranks_experts_raises_in_the_next_forward(ranks, layout):
    settings = overlapped(layout, "fp32", "optimizer on nvme", gradient_clipping=1e-6)
    engine, apply = ZeroEngine(mixture(3), settings, optimizer=adamw), UnitUpdate.apply
    last = known_info(engine.module.blocks[2].experts.down_proj).unit

    def faulty(update, tile, tensors):
        if tile.unit is last:
            raise MemoryError("No room")
        apply(update, tile, tensors)

    take_step(engine)
    engine.wait_for_update()
    with mock.patch.object(UnitUpdate, "apply", faulty) if dist.get_rank() == 1 else nullcontext():
        take_step(engine)
        with pytest.raises(OffloadError, match=r"rank 1.*No room"):
            mixture_loss(engine, dist.get_rank(), 2)
    with pytest.raises(CheckpointError, match="only some of the weights"):
        engine.full_state_dict()


@on_ranks(2)
def test_a_failed_disk_under_one_ranks_experts_raises_on_all(tmp_path):
    engine = ZeroEngine(mixture(2), offloaded(config(3), "nvme", tmp_path), optimizer=adamw)
    take_step(engine)
    engine.wait_for_update()
    if dist.get_rank():
        os.truncate(*swap_files(tmp_path), 0)
    with pytest.raises(OffloadError, match="rank 1"):
        mixture_loss(engine, dist.get_rank(), 1)


@pytest.mark.parametrize(("ranks", "layout"), [on("stage 1"), on("stage 3", is_slow=True)])
@on_ranks()
def test_offload_states_takes_the_experts_off_the_device(ranks, layout):
    def offload():
        engine.offload_states()
        assert all(unit.weights_store.on_host and unit.master.store.on_host for unit in units)
        if engine.global_steps == 1:
            engine.reload_states()
            assert not any(unit.weights_store.on_host for unit in units)

    settings = settings_for(layout, "bf16")
    with simulated():
        expected = after_steps(ZeroEngine(mixture(1), settings, optimizer=adamw), 3)
        engine = ZeroEngine(mixture(1), settings, optimizer=adamw)
        units = {known_info(param).unit for param in engine.module.parameters()}
        assert_same(after_steps(engine, 3, offload), expected, "offload_states")


@pytest.mark.parametrize(
    ("ranks", "layout"), [on("stage 3", is_slow=True), on("sharded", is_slow=True)]
)
@on_ranks()
def test_a_script_moves_the_parameters_to_the_host_and_back(ranks, layout):
    with simulated():
        train_with_rollouts(Twins(mixture(2), settings_for(layout), adamw), mixture_loss, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [clusters.HIERARCHICAL | clusters.SECONDARY, clusters.ZEROPP | clusters.FEEDBACK]
)
@on_ranks(4)
def test_zeropp_and_hierarchical_collectives_leave_the_experts_exact(keys):
    """The dense weights are on the codec's grid, so only their gradients are rounded."""
    model, is_exact = mixture(2), "zero_quantized_weights" not in keys
    for param in model.parameters():
        for _ in range(2 * (param.dim() < 3)):
            param.data = clusters.rounded(param, 8)
    twins = Twins(model, config(3, zero=keys, own={"ranks_per_node": 2}), adamw)
    if is_exact:
        train(twins, 3)
        return
    twins.engine.backward(mixture_loss(twins.engine, twins.rank, 0))
    twins.plain_backward(mixture_loss)
    for name, expected in twins.plain.grads.items():
        found = model.get_parameter(name).grad.clone()
        close(found, expected, 1e-4 if "experts" in name else 0.3, name)
        assert "experts" in name or not torch.allclose(found, expected, rtol=1e-4, atol=0)
    twins.engine.step()
    take_step(twins.engine, 1)


@pytest.mark.slow
@on_ranks(2)
def test_float8_experts_are_gathered_exact_and_a_warning_says_so():
    from torchao.float8 import convert_to_float8_training

    expert = convert_to_float8_training(nn.Sequential(nn.Linear(16, 16, bias=False)))
    with pytest.warns(ConfigWarning, match="float8_gathers: has no effect on split parameters"):
        ZeroEngine(MoE(16, expert, 2, ep_size=2), oracle.config(3), optimizer=adamw)


@on_ranks(2)
def test_frozen_experts_stay_unquantized_and_a_warning_says_so():
    model = mixture(1).requires_grad_(False)
    model.blocks[0].gate.requires_grad_(True)
    whole = {name: param.clone() for name, param in model.named_parameters()}
    settings = config(3, zero={"zero_quantized_nontrainable_weights": True})
    with pytest.warns(ConfigWarning, match="no effect on split parameters, such as blocks.0.exp"):
        engine = ZeroEngine(model, settings, optimizer=adamw)
    engine.optimizer.quantize_nontrainable_params()
    take_step(engine)
    weights = dict(engine.named_full_parameters())
    for name, is_exact in {"experts.down_proj": True, "dense.weight": False}.items():
        assert torch.equal(weights[f"blocks.0.{name}"], whole[f"blocks.0.{name}"]) == is_exact
