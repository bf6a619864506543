"""The variables that let NCCL ranks share a GPU. `tests/gpu` checks that NCCL then does."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run

from zeroimpl.testing import ranks, share_gpus


def variables_when_joining(backend, gpus):
    """What NCCL would read in a process of `Ranks`, on a host with so many GPUs."""
    rank, seen = dist.get_rank(), {}
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, device_count=lambda: gpus, set_device=mock.Mock()
        ),
        mock.patch.multiple(
            dist,
            is_initialized=lambda: False,
            init_process_group=lambda *args, **kwargs: seen.update(os.environ),
        ),
    ):
        ranks._join(rank, ranks._Group(2, backend, "unused"))
    return seen


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl_ranks_on_one_gpu_look_like_hosts_connected_by_the_loopback(backend):
    first, second = run(2, variables_when_joining, backend=backend, gpus=1)
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert (first["NCCL_NET"], first["NCCL_SOCKET_IFNAME"]) == ("Socket", "lo")


@pytest.mark.parametrize(("backend", "gpus"), [("nccl", 2), ("gloo", 1)])
def test_other_ranks_keep_their_host(backend, gpus):
    for variables in run(2, variables_when_joining, backend=backend, gpus=gpus):
        assert variables and "NCCL_HOSTID" not in variables and "NCCL_NET" not in variables


@mock.patch.object(dist, "is_initialized", lambda: False)
def test_nccl_s_own_way_is_left_alone_and_several_hosts_are_refused():
    with mock.patch.dict(os.environ, NCCL_MULTI_RANK_GPU_ENABLE="1"):
        share_gpus()
        assert "NCCL_HOSTID" not in os.environ
    two_hosts = mock.patch.dict(os.environ, WORLD_SIZE="4", LOCAL_WORLD_SIZE="2")
    with two_hosts, pytest.raises(RuntimeError, match="several hosts"):
        share_gpus()


@on_ranks(2)
def test_it_is_refused_once_there_is_a_group():
    with pytest.raises(RuntimeError, match="before init_process_group"):
        share_gpus()
