"""Making or adopting the default group: its timeout and port, and the process's own settings."""

import os
import resource
import socket
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from launching import OF_A_JOB, open_mpi, reserved_port, srun
from oracle import sgd
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import zeroimpl
from zeroimpl import testing, torch_private
from zeroimpl.compat.distributed import init_distributed
from zeroimpl.distributed import default_group, environment
from zeroimpl.schedule.passes import passes_for

HOUR = timedelta(hours=1)
YEARS = timedelta(seconds=180_000_000)  # the ddp_timeout of LLaMA-Factory's examples


def on_new_ranks(body, *arguments, ranks=2):
    """Run `body` on processes that have a launcher's variables, and no group yet."""
    with reserved_port() as port:
        return testing.run(_without_a_group, ranks, port, body, *arguments)


def _without_a_group(port, body, *arguments):
    place = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    dist.barrier()
    dist.destroy_process_group()
    for name in [name for name in os.environ if name.startswith((*OF_A_JOB, "NCCL_"))]:
        del os.environ[name]
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    return body(*arguments)


def config(own=None):
    return {"zero_optimization": {"stage": 3}, "zeroimpl": own or {}}


def train(own=None, **ranks):
    """Take a step at stage 3, and return the timeout that the engine's ranks then have."""
    engine = zeroimpl.ZeroEngine(nn.Linear(3, 3), config(own), optimizer=sgd, **ranks)
    engine.backward(engine(torch.ones(3)).sum())
    engine.step()
    return timeout_of(ranks.get("process_group"))


def timeout_of(group=None):
    return passes_for(group or dist.group.WORLD, 1).control.timeout


# The timeout


def by_init_distributed(timeout):
    init_distributed(timeout=timeout)
    assert set(torch_private.backend_timeouts(dist.group.WORLD)) == {timeout or HOUR / 2}
    return train()


def by_the_scripts_group(timeout):
    dist.init_process_group("gloo", timeout=timeout)
    return train()


def by_a_late_init_distributed(timeout):
    dist.init_process_group("gloo")
    init_distributed(timeout=timeout)
    return train()


def by_initialize(timeout):
    init_distributed("gloo", timeout=timeout)
    zeroimpl.initialize(model=nn.Linear(3, 3), config=config(), optimizer=sgd)
    return timeout_of()


def by_zero_init(timeout):
    dist.init_process_group("gloo", timeout=timeout)
    with zeroimpl.zero.Init():
        nn.Linear(3, 3)
    return timeout_of()


@pytest.mark.parametrize(
    ("way", "timeout"),
    [
        (by_init_distributed, YEARS),
        (by_init_distributed, HOUR / 6),
        (by_init_distributed, None),
        (by_the_scripts_group, YEARS),
        (by_a_late_init_distributed, HOUR),
        (by_initialize, HOUR),
        (by_zero_init, HOUR),
    ],
)
def test_the_scripts_timeout_is_the_engines(way, timeout):
    assert on_new_ranks(way, timeout) == [timeout or HOUR / 2] * 2


def choose_in_turn():
    os.environ["DEEPSPEED_TIMEOUT"] = "120"
    init_distributed(timeout=HOUR / 2)  # as Trainer does by default
    assert train() == 2 * HOUR
    init_distributed(timeout=3 * HOUR)
    assert train() == train(process_group=dist.new_group()) == 3 * HOUR
    group = dist.new_group(timeout=4 * HOUR)
    assert train(device_mesh=DeviceMesh.from_group(group, "cpu")) == 4 * HOUR
    assert train({"timeout": 1800}, process_group=group) == HOUR / 2
    assert train(process_group=group) == HOUR / 2


def test_the_config_beats_the_group_which_beats_the_default_group_and_the_variable():
    on_new_ranks(choose_in_turn)


def split_the_model():
    dist.init_process_group("gloo")
    data = [dist.new_group([rank], timeout=2 * HOUR) for rank in (0, 1)][dist.get_rank()]
    found = []
    for timeout, own in [(None, None), (HOUR, None), (HOUR, {"timeout": 600})]:
        model = dist.new_group(timeout=timeout)
        mpu = SimpleNamespace(
            get_data_parallel_group=lambda: data, get_model_parallel_group=lambda g=model: g
        )
        found.append((train(own, mpu=mpu), timeout_of(data)))
    return found


def test_an_mpus_model_group_has_its_own_timeout_or_else_the_data_groups():
    expected = [(2 * HOUR, 2 * HOUR), (HOUR, 2 * HOUR), (HOUR / 6, HOUR / 6)]
    assert on_new_ranks(split_the_model) == [expected] * 2


@pytest.mark.parametrize(("backend", "expected"), [("nccl", None), ("gloo", 600)])
def test_nccls_default_timeout_does_not_count_as_chosen(backend, expected, monkeypatch):
    monkeypatch.setattr(dist, "get_backend", lambda group: backend)
    monkeypatch.setattr(default_group, "backend_timeouts", lambda group: [HOUR / 6])
    assert default_group._of_group(None) == expected


@pytest.mark.parametrize("text", ["2h", "0", "-1", "nan"])
def test_a_bad_variable(text, monkeypatch):
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", text)
    with pytest.raises(ValueError, match="DEEPSPEED_TIMEOUT"):
        default_group.of_the_script()


@pytest.mark.parametrize("timeout", [60, timedelta(0)])
def test_a_bad_argument(timeout):
    with pytest.raises(ValueError, match="positive timedelta"):
        init_distributed(timeout=timeout)


# The store


@pytest.mark.parametrize(
    ("variables", "size", "master", "expected"),
    [
        ({}, 1, None, True),
        ({}, 2, "localhost", True),
        ({}, 2, "worker", False),
        ({"LOCAL_WORLD_SIZE": "2"}, 2, "worker", True),
        ({"LOCAL_WORLD_SIZE": "2"}, 4, "localhost", False),
        (open_mpi(0, 2, 0, 2), 2, None, True),
        (open_mpi(0, 2, 0, 2), 4, "worker", False),
        (srun(0, 2, 0, 0, "1(x2)"), 2, "localhost", False),
    ],
)
def test_which_jobs_are_on_one_host(variables, size, master, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert environment.is_on_one_host(size, master) == expected


def make_the_group_twice():
    found, kept = [], []
    for _ in range(2):
        time.sleep(0.5 * int(os.environ["RANK"]))  # a late rank's old address is found first
        init_distributed()
        kept.append(torch_private.group_store(dist.group.WORLD))  # as an engine keeps it
        sockets = psutil.Process().net_connections()
        port = int(os.environ["MASTER_PORT"])
        found += [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port]
        dist.barrier()
        dist.destroy_process_group()
    return found


def test_rank_0_serves_its_store_on_the_loopback_also_for_a_second_group():
    assert on_new_ranks(make_the_group_twice) == [["127.0.0.1"] * 2, []]


def start_at_a_taken_port():
    os.environ["WORLD_SIZE"] = "2"
    taken = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    with taken, pytest.raises(dist.DistNetworkError, match="EADDRINUSE"):
        init_distributed()


def test_a_port_that_is_taken():
    on_new_ranks(start_at_a_taken_port, ranks=1)


def test_a_rank_without_a_world_size(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(ValueError, match="world_size"):
        default_group.make_default_group("gloo", HOUR, 29500, rank=1)


# The process


def build_with_a_low_limit(passes_a_group):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    if passes_a_group:
        dist.init_process_group("gloo")
    train(process_group=dist.group.WORLD)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"


@pytest.mark.parametrize("passes_a_group", [False, True])
def test_an_engine_raises_the_limit_on_files_and_orders_nccls_launches(passes_a_group):
    on_new_ranks(build_with_a_low_limit, passes_a_group)


def count_warnings(uses_the_group_first):
    dist.init_process_group("gloo")
    if uses_the_group_first:
        dist.barrier()
    as_nccl = {"ProcessGroupNCCL": torch_private.count_collectives("ProcessGroupGloo")}
    with (
        mock.patch.object(default_group, "count_collectives", as_nccl.get),
        mock.patch.object(default_group.logger, "warning") as warning,
    ):
        train(), train()
    return sum("NCCL_LAUNCH_ORDER_IMPLICIT" in call.args for call in warning.call_args_list)


@pytest.mark.parametrize("is_late", [False, True])
def test_one_rank_says_once_if_nccl_has_read_its_variables_already(is_late):
    assert on_new_ranks(count_warnings, is_late) == [is_late, 0]
