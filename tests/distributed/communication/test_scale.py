"""What votes and connections cost a rank as the job grows."""

import json
import resource
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from clusters import HYBRID
from models import LanguageModel, language_loss, square_loss, stack
from oracle import Twins, config, sgd
from paths import SUPPORT
from ranks import on_ranks, run
from simulated import simulated

from zeroimpl import ZeroEngine
from zeroimpl.distributed import tree
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.tree import Tree
from zeroimpl.schedule.passes import passes_for
from zeroimpl.zero import Init

ROUNDS = 6


def counted(ranks):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4.5 * ranks:
        pytest.skip("the hard limit on open files is too low")
    command = [sys.executable, SUPPORT / "crowd.py", str(ranks)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
def test_4096_ranks():
    """The figures are those of the busiest rank, which also has an asynchronous save's tree."""
    few, many = counted(256), counted(4096)
    assert many["rounds"] == ROUNDS
    assert many["sockets"] + 2 <= 64  # with two connections to the store
    assert many["sends"] <= 200
    assert many["bytes"] <= 100 * many["sends"]  # no message lists the ranks
    assert many["store_calls"] <= 1.01 * 16 * few["store_calls"]
    assert many["store_bytes"] <= 1.1 * 16 * few["store_bytes"]  # their numbers have more digits


@on_ranks(2)
def test_a_real_step_takes_the_rounds_that_were_counted():
    engine = ZeroEngine(LanguageModel(), config(3), optimizer=sgd)
    for step in range(3):
        with mock.patch.object(Tree, "reduce", autospec=True, side_effect=Tree.reduce) as rounds:
            engine.backward(language_loss(engine, dist.get_rank(), step))
            engine.step()
    assert rounds.call_count == ROUNDS


@on_ranks(4)
def test_beside_nccl_nothing_uses_gloo(tmp_path):
    settings = config(3, zero=HYBRID)
    with mock.patch.object(ControlGroup, "data", property(lambda control: 1 / 0)), simulated():
        with Init(config=settings):
            model = stack(2)
        engine = ZeroEngine(model, settings, optimizer=sgd)
        engine.backward(square_loss(engine, dist.get_rank(), 0))
        engine.step()
        engine.save_checkpoint(tmp_path, async_save=True)
        assert engine.load_checkpoint(tmp_path)[0]


def train_and_count_sockets():
    before = len(psutil.Process().net_connections())
    control = passes_for(dist.group.WORLD, 300).control
    control.wait(control.start(control.data.broadcast, torch.zeros(1), 0))
    added = len(psutil.Process().net_connections()) - before
    for zero in {}, {"mics_shard_size": 4}:
        Twins(stack(2), config(3, zero=zero, own={"timeout": 300})).train(square_loss, steps=2)
    return added


@pytest.mark.slow
def test_32_real_ranks_train_and_connect_only_to_those_that_they_talk_to(fresh_ranks):
    with mock.patch("ranks.TIMEOUT", 600):
        added = run(32, train_and_count_sockets)
    assert max(added) <= 16  # two full meshes would be 62


@on_ranks(3)
def test_a_broadcast_carries_one_copy():
    control, sent = passes_for(dist.group.WORLD, 60).control, []
    with mock.patch.object(tree, "_frame", lambda v, f=tree._frame: sent.append(f(v)) or sent[-1]):
        assert control.broadcast(bytes([control.rank]) * 10_000, source=2) == b"\2" * 10_000
    assert max(map(len, sent)) < 10_100
