"""Back ends other than gloo, and what zeroimpl asks of NCCL."""

import contextlib
import gc
import inspect
import re
from types import SimpleNamespace
from unittest import mock

import backend_job
import clusters
import pytest
import store_backend
import torch
import torch.distributed as dist
from models import square_loss, stack
from oracle import Twins, config
from ranks import on_ranks, run
from simulated import nccl, simulated

from zeroimpl import PeerError, ZeroEngine
from zeroimpl.device import choice
from zeroimpl.device.accelerators import Cuda
from zeroimpl.device.host import Host
from zeroimpl.distributed.collectives import StockCollectives
from zeroimpl.distributed.communicators import Communicator
from zeroimpl.distributed.control_group import ControlGroup


def regroup(folder, backend):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    store_backend.register()
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def over_the_store(folder):
    regroup(folder, "store")
    backend_job.main(folder / "checkpoint")
    return set(store_backend.calls)


@pytest.mark.slow
def test_a_registered_back_end_carries_every_collective(tmp_path, fresh_ranks):
    used = {"all-gather", "reduce-scatter", "all-reduce", "broadcast", "all-to-all"}
    assert run(4, over_the_store, folder=tmp_path) == [used] * 4


class Mpi(store_backend.StoreBackend):
    """Like torch's MPI: it cannot add 16-bit floats, and two collectives in flight may deadlock."""

    in_flight, memory = 0, None

    def _run(self, name, source, finish):
        assert "reduce" not in name or source.itemsize > 2
        assert not Mpi.memory or Mpi.memory.of(source).on_host, "it cannot read a GPU's memory"
        assert not Mpi.in_flight
        Mpi.in_flight += 1
        work = super()._run(name, source, finish)

        def wait(timeout):
            Mpi.in_flight -= 1
            work.wait()

        return SimpleNamespace(wait=wait)


def over_mpi(folder):
    """The script's own group stays gloo underneath, but has no store, as under MPI."""
    made = []

    def create(ranks):
        made.append(tuple(ranks))
        store = dist.PrefixStore(f"{ranks} {made.count(made[-1])}", files)
        return Mpi(store, ranks.index(dist.get_rank()), len(ranks), None)

    regroup(folder, "gloo")
    files = dist.FileStore(str(folder / "mpi"))
    with (
        mock.patch.object(dist, "ProcessGroupMPI", SimpleNamespace(create=create), create=True),
        mock.patch.object(dist, "get_backend", return_value="mpi"),
        mock.patch.object(dist, "get_backend_config", return_value="cpu:mpi,cuda:mpi"),
        mock.patch("zeroimpl.distributed.rendezvous.group_store", return_value=dist.Store()),
    ):
        backend_job.compare(2, "bf16", clusters.HYBRID)
        backend_job.compare(3, "fp16", clusters.HIERARCHICAL)
        with simulated() as simulator:
            Mpi.memory = simulator.memory
            with mock.patch.object(dist, "get_backend_config", return_value="cuda:mpi"):
                Twins(stack(1), config(3)).train(square_loss, steps=2)
    return len(made)


@pytest.mark.slow
def test_what_mpi_lacks_is_not_asked_of_it(tmp_path, fresh_ranks):
    assert run(4, over_mpi, folder=tmp_path) == [4] * 4


@pytest.mark.parametrize("name", ["xccl", "hccl"])
@on_ranks(2)
def test_a_back_end_with_streams_of_its_own(name):
    """Out of place, so the simulated GPU checks that the temporaries are kept and waited for."""

    def create(options, _):
        timeout = SimpleNamespace(_timeout=options.timeout)
        return dist.ProcessGroupNCCL(options.store, options.group_rank, options.group_size, timeout)

    with simulated() as simulator, contextlib.ExitStack() as stack_:
        for patch in (
            mock.patch.object(dist, "get_backend_config", return_value=f"cuda:{name}"),
            mock.patch.object(dist, "ProcessGroupXCCL", dist.ProcessGroupNCCL, create=True),
            mock.patch.dict(dist.Backend._plugins, HCCL=(create, True)),
        ):
            stack_.enter_context(patch)
        Twins(stack(3), config(3, "bf16")).train(square_loss)
        Twins(stack(2), config(1)).train(square_loss)
    assert len(simulator.communicators) == 2


# NCCL


@pytest.mark.parametrize(
    ("stage", "zero", "expected"),
    [
        (0, {}, ["reductions of 4"]),
        (3, {}, ["gathers of 4", "reductions of 4"]),
        (3, clusters.SECONDARY, ["gathers of 4", "reductions of 4", "gathers of 2"]),
        (3, clusters.HYBRID, ["gathers of 2", *["reductions of 2"] * 2, "reductions of 4"]),
    ],
)
@on_ranks(4)
def test_each_communicator_is_named_warmed_up_and_used(stage, zero, expected):
    with simulated() as simulator:
        Twins(stack(2), clusters.config(stage, zero)).train(square_loss, steps=1)
    found = []
    for each in simulator.communicators:
        role, ranks = each.options.group_name.split("-")[1], each.options.global_ranks_in_group
        assert ranks[each._rank] == dist.get_rank()
        warm_up = ["an all-gather"] if role == "gathers" else ["a reduce-scatter", "an all-reduce"]
        assert each.launched[: len(warm_up)] == warm_up and each.launched[len(warm_up) :]
        found.append(f"{role} of {len(ranks)}")
    assert found == expected
    assert len({each.options.group_name for each in simulator.communicators}) == len(found)


def test_a_device_is_busy_until_its_stream_is_past_the_last_join():
    """NCCL has noticed a dead peer, so torch calls both works completed, but the kernels spin."""
    event, works = mock.Mock(), [mock.Mock(is_completed=lambda: True) for _ in range(2)]
    communicator = Communicator(None, "nccl", mock.Mock(is_host=False, mark=lambda: event))
    for work in works:
        communicator.launch(lambda _, work=work: work)
    communicator.join(works[0])
    for has_passed in False, True:
        event.query.return_value = has_passed
        assert communicator.is_busy() != has_passed


def failing_to_connect(message):
    def launch(*_):
        dist.barrier()  # both have connected the gloo underneath
        raise dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp:94\n{message}")

    failing = mock.patch.object(nccl.Communicator, "_launch", launch)
    with simulated(), failing, pytest.raises(RuntimeError) as raised:
        ZeroEngine(stack(1), config(3))
    return isinstance(raised.value, PeerError), str(raised.value)


@pytest.mark.parametrize(
    ("message", "blames_peers", "expected"),
    [
        ("ncclInvalidUsage\nDuplicate GPU detected : rank 0", False, "one rank for each GPU"),
        ("ncclUnhandledCudaError\nCuda failure 2 'out of memory'", False, "Cuda failure 2"),
        ("ncclRemoteError\nremote process exited", True, "remote process exited"),
    ],
)
def test_nccls_own_errors_are_not_lost_peers(message, blames_peers, expected, fresh_ranks):
    for is_peer_error, text in run(2, failing_to_connect, message=message):
        assert is_peer_error == blames_peers and expected in text


@on_ranks(2)
def test_a_control_group_that_is_dropped_waits_for_no_peer():
    """Each rank collects garbage at another time, and `shutdown` would wait for all of them."""
    with simulated() as simulator:
        control = ControlGroup(dist.group.WORLD, 60)
        group = StockCollectives(control, simulator.device)
        group.all_reduce(simulator.device.zeros(4, torch.float32)).wait()
        if dist.get_rank() == 1:
            dist.barrier()
        del control, group
        gc.collect()
        assert [each.aborted.is_set() for each in simulator.communicators] == [True, True]
        if dist.get_rank() == 0:
            dist.barrier()


# Devices


@pytest.mark.parametrize(("kind", "expected"), [("xpu", "xpu:1"), ("mps", "cpu")])
def test_an_accelerator_is_used_if_it_has_a_back_end(monkeypatch, caplog, kind, expected):
    module = mock.Mock(spec=torch.xpu, current_device=lambda: 0, device_count=lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(choice, "_devices", {})
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    device = choice.device_for_this_rank()
    assert (str(device.where), device.type) == (expected, expected[:3])
    if kind == "xpu":
        module.set_device.assert_called_once_with(1)
        assert not Host(device, pinned=True).zeros(3, torch.float32).any()
        assert "pinned only for CUDA" in caplog.text


def test_torchs_xpu_has_all_that_the_engine_calls():
    called = set(re.findall(r"driver\.(\w+)", inspect.getsource(Cuda))) - {"cudart"}
    assert len(called) > 5 and all(hasattr(torch.xpu, name) for name in called)
