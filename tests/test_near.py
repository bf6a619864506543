"""CPU ranks of one host read large slices from each other's memory."""

from unittest import mock

import clusters
import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss
from oracle import Twins
from ranks import on_ranks

from zeroimpl.comm import near
from zeroimpl.runtime.passes import passes_for


def train(settings):
    """Return the engine, and the bytes that it read."""
    with (
        mock.patch.object(near, "SMALLEST", 0),
        mock.patch.object(near, "_read", side_effect=near._read) as read,
    ):
        engine = Twins(LanguageModel(), settings).train(language_loss).engine
    return engine, sum(call.args[3] for call in read.call_args_list if call.args[3] != 16)


def may_read():
    return None not in near.readable_processes(passes_for(dist.group.WORLD, 60).link)


@pytest.mark.parametrize(
    ("ranks", "stage", "zero", "per_node"),
    [(3, 1, {}, 3), (3, 3, {}, 3), (4, 3, clusters.HYBRID, 2), (4, 3, {}, 2)],
)
@on_ranks()
def test_slices_are_read_within_a_node(ranks, stage, zero, per_node):
    engine, nbytes = train(clusters.config(stage, zero, per_node=per_node))
    stats = engine.stats()
    if not may_read() or (per_node < ranks and not zero):
        assert nbytes == 0
    else:  # reductions over replicas take several hops
        assert nbytes == stats.gather_bytes + (0 if zero else stats.reduce_bytes)


@pytest.mark.parametrize("fault", ["forbidden", "another process"])
@on_ranks(2)
def test_if_one_rank_cannot_read_all_use_sockets(fault):
    link, read = passes_for(dist.group.WORLD, 60).link, near._read

    def faulty(pid, source, target, nbytes):
        if dist.get_rank() == 0:
            read(pid, source, target, nbytes)
        elif fault == "forbidden":
            read(pid, 8, target, nbytes)

    with mock.patch.object(link, "processes", None):
        with mock.patch.object(near, "_read", faulty):
            assert not may_read()
        assert train(clusters.config(3, {}))[1] == 0


@pytest.mark.skipif(near._readv is None, reason="needs process_vm_readv")
def test_a_short_read_goes_on():
    source, target, readv = torch.arange(100.0), torch.zeros(100), near._readv

    def short(pid, here, one, there, *rest):
        here[1] = there[1] = min(here[1], 48)
        return readv(pid, here, one, there, *rest)

    with mock.patch.object(near, "_readv", short):
        near._read(near.os.getpid(), source.data_ptr(), target.data_ptr(), source.nbytes)
    assert torch.equal(source, target)
