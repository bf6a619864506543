"""What the tests of LAMB and Muon share: optimizers whose update depends on a whole tensor."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from offloading import swap_files
from oracle import DEVICE, Twins, config, seeded
from resuming import assert_identical
from stores import offloaded
from torch import nn

from zeroimpl import OffloadError, ZeroEngine
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
)

WORDS, WIDTH = 37, 12


class Menagerie(nn.Module):
    """Tall, wide, stacked, channels-last, transposed, tied, idle and 0-d parameters."""

    def __init__(self, hidden=29):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.conv = nn.Conv2d(3, 3, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
        self.experts = nn.Parameter(torch.randn(2, 7, WIDTH) / 4)
        self.transposed = nn.Parameter(torch.randn(WIDTH, 14).T / 4)
        self.seldom, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(3, 5)
        self.gain = nn.Parameter(torch.tensor(0.0))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, words, seldom):
        x = self.table(words)
        x = x + self.conv(x.view(-1, 3, 2, 2)).reshape(x.shape)
        x = x + self.mlp(x)
        x = torch.tanh(x @ self.experts.flatten(0, 1).T) @ self.transposed
        return self.head((self.seldom(x) if seldom else x) * (1 + self.gain))


def loss(model, rank, step):
    words, targets = torch.randint(WORDS, (2, 48), generator=seeded(rank, step)).to(DEVICE)
    return F.cross_entropy(model(words, seldom=rank == 0 and step % 4 == 2).float(), targets)


def settings(stage, precision="fp32", store="device", clipping=0.3, **zero):
    made = config(
        stage, precision, zero=zero, gradient_accumulation_steps=2, gradient_clipping=clipping
    )
    return offloaded(made, store)


class Compared(Twins):
    """The oracle runs `reference`, a function of its masters by name.

    Once the gradients have been compared, the oracle goes on with the engine's. The updates can
    then be checked with a tolerance far below that of 16-bit gradients.
    """

    def __init__(self, model, settings, optimizer, reference, tolerance=1e-4):
        """`optimizer` is a function of the model, or None for the config's."""

        def engine(model, settings, **_):
            return ZeroEngine(model, settings, optimizer=optimizer and optimizer(model))

        with mock.patch("zeroimpl.testing.oracle.ZeroEngine", engine):
            super().__init__(model, settings)
        self.plain.optimizer, self._of_updates = reference(self.plain.masters), tolerance

    def check_gradients(self):
        super().check_gradients()
        named = dict(self.model.named_parameters())
        self.plain.grads = {
            name: safe_get_full_grad(named[name]).clone() for name in self.plain.grads
        }

    def check_weights(self):
        of_gradients, self.tolerance = self.tolerance, self._of_updates
        super().check_weights()
        self.tolerance = of_gradients
        assert_replicas_identical(self.model)


def assert_replicas_identical(model):
    mine = [safe_get_full_fp32_param(param).flatten().cpu() for param in model.parameters()]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, torch.cat(mine).numpy().tobytes())
    assert len(set(everyone)) == 1


def engine_for(settings, optimizer, seed=0, hidden=29):
    torch.manual_seed(seed)
    model = Menagerie(hidden)
    return ZeroEngine(model, settings, optimizer=optimizer(model))


def train(engine, micro_steps):
    for step in micro_steps:
        engine.backward(loss(engine, dist.get_rank(), step))
        engine.step()


def whole_state(engine):
    state = {}
    for name, param in engine.module.named_parameters():
        state[name] = safe_get_full_fp32_param(param).cpu().clone()
        for key, value in sorted(engine.optimizer.state.get(param, {}).items()):
            whole = value if key == "step" else safe_get_full_optimizer_state(param, key).clone()
            state[f"{key} of {name}"] = whole
    return state


def save_and_resume(directory, settings, optimizer):
    """Return the state at the save, having checked that a resumed run goes on bit for bit."""
    first = engine_for(settings, optimizer)
    train(first, range(2))
    first.save_checkpoint(directory)
    saved = whole_state(first)
    second = engine_for(settings, optimizer, seed=1)
    second.load_checkpoint(directory)
    for engine in (first, second):
        train(engine, range(2, 6))
    assert_identical(whole_state(second), whole_state(first))
    return {key: value.numpy() if torch.is_tensor(value) else value for key, value in saved.items()}


def load_elsewhere(directory, settings, optimizer, reference, saved, tolerance=1e-4):
    """Check the loaded state, and that training goes on from it as the reference does."""
    saved = {k: v if isinstance(v, int) else torch.tensor(v) for k, v in saved.items()}
    twins = Compared(Menagerie(), settings, optimizer, reference, tolerance)
    twins.engine.load_checkpoint(directory)
    assert_identical(whole_state(twins.engine), saved)
    for name, master in twins.plain.masters.items():
        master.data.copy_(twins.start[name].copy_(saved[name]))
        twins.plain.params[name].data.copy_(master)
        state = {k.split()[0]: v for k, v in saved.items() if k.endswith(f" of {name}")}
        twins.plain.optimizer.state[master].update(state)
    twins.train(loss, steps=2)


def break_one_disk_before_a_step(directory, optimizer):
    """Rank 1's disk fails. Rank 0's is intact, but it must not update with what rank 1 sends."""
    made = offloaded(config(1, "bf16"), "optimizer on nvme", directory)
    engine = engine_for(made, optimizer)
    train(engine, range(1))
    engine.backward(loss(engine, dist.get_rank(), 1))
    before = engine.full_state_dict()
    param_info(engine.module.gain).unit.resources.stores.settle()
    if dist.get_rank():
        os.truncate(*swap_files(directory), 0)
    with pytest.raises(OffloadError, match="rank 1"):
        engine.step()
    assert_identical(engine.full_state_dict(), before)
