"""CPU ranks of one host read large slices from each other's memory."""

import gc
import os
import threading
import time
from unittest import mock

import clusters
import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss
from oracle import Twins
from ranks import on_ranks

from zeroimpl.comm import courier
from zeroimpl.runtime.passes import passes_for


def link():
    return passes_for(dist.group.WORLD, 60).link


def connected():
    if (made := courier._connect(link())) is None:
        assert not os.environ.get("CI"), "this machine forbids process_vm_readv"
    return made


def train(settings):
    """Return the engine, and the bytes that it read."""
    read, swap = [], courier.Courier.swap

    def spying(self, ranks, outgoing, incoming):
        read.extend(tensor.nbytes for tensor in incoming)
        return swap(self, ranks, outgoing, incoming)

    with (
        mock.patch.object(courier, "SMALLEST", 0),
        mock.patch.object(courier.Courier, "swap", spying),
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
    if courier.courier_for(link()) is None or (per_node < ranks and not zero):
        assert nbytes == 0
    else:  # reductions over replicas take several hops
        assert nbytes == stats.gather_bytes + (0 if zero else stats.reduce_bytes)


@pytest.mark.parametrize("error", [1, 0], ids=["forbidden", "another process"])
@on_ranks(3)
def test_if_one_rank_cannot_read_all_use_sockets(error):
    read = (lambda *_: error) if dist.get_rank() == 1 else courier._native.read_process
    with (
        mock.patch.object(courier, "_couriers", {}),
        mock.patch.object(courier._native, "read_process", read),
    ):
        assert train(clusters.config(3, {}, per_node=3))[1] == 0


@on_ranks(2)
def test_a_rank_need_not_wait_for_its_peers_to_get_their_slices():
    if (made := connected()) is None:
        return
    rank = dist.get_rank()
    mine, theirs = torch.arange(300.0).view(100, 3) + rank / 2, torch.zeros(100, 3)
    waits = [made.swap([1 - rank], [a], [b]) for a, b in zip(mine, theirs, strict=True)]
    for turn in range(2):
        for wait in reversed(waits) if turn == rank else ():
            wait(30)
        dist.barrier()
    assert torch.equal(theirs, mine + 0.5 - rank) and not made._in_use


@on_ranks(2)
def test_sizes_that_differ_or_a_peer_that_stays_away_raise_and_nothing_is_left():
    def held():
        threads = [thread for thread in threading.enumerate() if "courier" in thread.name]
        files = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return {*threads, *(file for file in files if "pipe:" in file)}

    rank, before = link().rank, held()
    if (made := connected()) is None:
        return
    target = torch.zeros(4 + rank)
    with pytest.raises(RuntimeError, match="has gone"):
        made.swap([1 - rank], [torch.ones(4 + rank)], [target])(30)
    made = connected()
    if rank == 0:
        with pytest.raises(RuntimeError, match="not come in time"):
            made.swap([1], [torch.ones(4)], [target])(0.01)
    dist.barrier()
    del made
    gc.collect()
    deadline = time.monotonic() + 30
    while held() - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not held() - before and not target.any()
