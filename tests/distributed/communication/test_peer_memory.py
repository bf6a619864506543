"""CPU ranks of one host read large slices from each other's memory."""

import gc
import os
import signal
import threading
import time
from unittest import mock

import clusters
import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss
from oracle import Twins, batch, config, sgd
from ranks import on_ranks

from zeroimpl import ZeroEngine
from zeroimpl.distributed.cpu import peer_memory
from zeroimpl.optim.optimizers.fused_updater import FusedUpdater
from zeroimpl.schedule.passes import passes_for


def control():
    return passes_for(dist.group.WORLD, 60).control


def connected():
    if (memory := peer_memory._connect(control())) is None:
        assert not os.environ.get("CI"), "this machine forbids process_vm_readv"
    return memory


def train(settings):
    """Return the engine, and the bytes that it read."""
    read, exchange = [], peer_memory.PeerMemory.exchange

    def spying(self, ranks, outgoing, incoming, seconds):
        read.extend(tensor.nbytes for tensor in incoming)
        return exchange(self, ranks, outgoing, incoming, seconds)

    with (
        mock.patch.object(peer_memory, "MIN_SLICE_BYTES", 0),
        mock.patch.object(peer_memory.PeerMemory, "exchange", spying),
    ):
        return Twins(LanguageModel(), settings).train(language_loss).engine, sum(read)


@pytest.mark.parametrize(
    ("ranks", "stage", "zero", "per_node"),
    [(3, 1, {}, 3), (3, 3, {}, 3), (4, 3, clusters.HYBRID, 2), (4, 3, {}, 2)],
)
@on_ranks()
def test_slices_are_read_within_a_node(ranks, stage, zero, per_node):
    engine, nbytes = train(clusters.config(stage, zero, per_node=per_node))
    stats = engine.stats()
    if peer_memory.peer_memory_for(control()) is None or (per_node < ranks and not zero):
        assert nbytes == 0
    else:  # reductions over replicas are hierarchical, and use sockets
        assert nbytes == stats.gather_bytes + (0 if zero else stats.reduce_bytes)


@pytest.mark.parametrize("error", [1, 0], ids=["forbidden", "another process"])
@on_ranks(3)
def test_if_one_rank_cannot_read_all_use_sockets(error):
    read = (lambda *_: error) if dist.get_rank() == 1 else peer_memory._native.read_process
    with (
        mock.patch.object(peer_memory, "_by_group", {}),
        mock.patch.object(peer_memory._native, "read_process", read),
    ):
        assert train(clusters.config(3, {}, per_node=3))[1] == 0


@on_ranks(2)
def test_a_rank_need_not_wait_for_its_peers_to_get_their_slices():
    if (memory := connected()) is None:
        return
    rank = dist.get_rank()
    mine, theirs = torch.arange(300.0).view(100, 3) + rank / 2, torch.zeros(100, 3)
    waits = [memory.exchange([1 - rank], [a], [b], 30) for a, b in zip(mine, theirs, strict=True)]
    for turn in range(2):
        for wait in reversed(waits) if turn == rank else ():
            wait(30)
        dist.barrier()
    assert torch.equal(theirs, mine + 0.5 - rank) and not memory._in_use


@on_ranks(2)
def test_sizes_that_differ_or_a_peer_that_stays_away_raise_and_nothing_is_left():
    def held():
        threads = [thread for thread in threading.enumerate() if "peer-memory" in thread.name]
        files = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return {*threads, *(file for file in files if "pipe:" in file)}

    rank, before = control().rank, held()
    if (memory := connected()) is None:
        return
    target = torch.zeros(4 + rank)
    with mock.patch.object(peer_memory.logger, "error") as log:
        with pytest.raises(RuntimeError, match="exited"):
            memory.exchange([1 - rank], [torch.ones(4 + rank)], [target], 30)(30)
        dist.barrier()
    assert any(control().exchange("Message too long" in str(log.call_args)))
    memory = connected()
    if rank == 0:
        with pytest.raises(RuntimeError, match="in time"):
            memory.exchange([1], [torch.ones(4)], [target], 30)(0.01)
        with pytest.raises(RuntimeError, match="in time"):
            for _ in range(10**5):  # until the pipes are full
                memory.exchange([1], [target], [target], 0.01)
    dist.barrier()
    del memory
    gc.collect()
    deadline = time.monotonic() + 30
    while held() - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not held() - before and not target.any()


@on_ranks(2)
def test_the_config_can_ask_for_sockets():
    assert train(config(3, own={"collectives": "sockets"}))[1] == 0


def stepped_before_the_peer(collectives="auto"):
    """Rank 0 returns with the gather of the step in flight, and rank 1 after a barrier."""
    model = torch.nn.Linear(256, 256, bias=False)
    engine = ZeroEngine(model, config(1, own={"collectives": collectives}), optimizer=sgd)
    engine.backward(engine(batch(dist.get_rank(), 0, 3, 256)).sum())
    with mock.patch.object(FusedUpdater, "begin", lambda *_: dist.get_rank() and dist.barrier()):
        engine.step()
    return engine


def assert_ranks_agree(engine):
    first, second = control().exchange(engine.module.weight.tolist())
    assert first == second


@pytest.mark.parametrize("collectives", ["auto", "sockets", "stock"])
@on_ranks(2)
def test_an_interrupted_wait_for_weights_resumes(collectives):
    engine = stepped_before_the_peer(collectives)
    if dist.get_rank() == 0:
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        threading.Timer(0.5, dist.barrier).start()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            engine.module.weight.sum()
        signal.signal(signal.SIGALRM, before)
    assert_ranks_agree(engine)


def in_a_child(action):
    """Run `action` in a forked child, and return its result or its OSError as text."""
    here, there = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(there, str(action()).encode())
        except OSError as error:
            os.write(there, str(error).encode())
        finally:
            os._exit(0)
    os.close(there)
    with open(here) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    return text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@on_ranks(2)
def test_a_forked_child_has_the_weights_that_had_arrived_and_none_of_the_pipes():
    engine = stepped_before_the_peer()
    memory, weight = peer_memory.peer_memory_for(control()), engine.module.weight
    if dist.get_rank() == 0:
        try:
            if memory is None:
                return
            assert "before the fork" in in_a_child(lambda: weight.sum())
        finally:
            dist.barrier()
        assert "Bad file descriptor" in in_a_child(lambda: os.fstat(memory.peers[1].offers_in))
        assert "Bad file descriptor" in in_a_child(lambda: os.fstat(memory.peers[1].offers_out))
        deadline = time.monotonic() + 30
        while "fork" in (seen := in_a_child(lambda: weight.sum())) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert seen == str(weight.sum())
    if memory is not None:
        assert_ranks_agree(engine)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("collectives", ["sockets", "stock"])
@on_ranks(2)
def test_a_forked_child_does_not_wait_for_a_gather_on_sockets(collectives):
    engine = stepped_before_the_peer(collectives)
    weight = engine.module.weight
    if dist.get_rank() == 0:
        try:
            assert "before the fork" in in_a_child(lambda: weight.sum())
        finally:
            dist.barrier()
        deadline = time.monotonic() + 30
        while "fork" in (seen := in_a_child(lambda: weight.sum())) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert seen == str(weight.sum())
    assert_ranks_agree(engine)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("zero", [{}, {"zero_quantized_weights": True}])
@on_ranks(2)
def test_a_forked_child_cannot_gather_and_leaves_its_parent_unharmed(zero):
    model, x = torch.nn.Linear(64, 64), torch.ones(64)
    engine = ZeroEngine(model, config(3, zero=zero), optimizer=sgd)
    expected = engine(x)
    assert "before the fork" in in_a_child(lambda: engine(x))
    assert "before the fork" in in_a_child(lambda: model.weight.sum())
    assert torch.equal(engine(x), expected)
