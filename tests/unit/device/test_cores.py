"""The worker's cores on described machines, each of which is a sysfs tree in a folder."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from zeroimpl.config import load_config
from zeroimpl.device import cores
from zeroimpl.device.accelerators import Cuda
from zeroimpl.device.cores import Team, plan_cores
from zeroimpl.device.device import Device
from zeroimpl.device.machine import Machine


class Host:
    """`nodes` has each node's cores, a core is a list of CPUs, and `gpus` has each GPU's node."""

    def __init__(self, root, nodes, gpus=(), domain=0):
        self.root, self.domain, self.gpus = root, domain, len(gpus)
        self.cpus = {cpu for node in nodes for core in node for cpu in core}
        for number, node in enumerate(nodes):
            listed = ",".join(f"{min(run)}-{max(run)}" for run in zip(*node, strict=True))
            self.write(f"sys/devices/system/node/node{number}/cpulist", listed)
            for core in node:
                for cpu in core:
                    path = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
                    self.write(path, ",".join(map(str, core)))
        for index, node in enumerate(gpus):
            self.write(f"sys/bus/pci/devices/{domain:04x}:{0x1A + index:02x}:00.0/numa_node", node)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def device(self, rank):
        def properties(where):
            bus = 0x1A + getattr(where, "index", where)
            return SimpleNamespace(pci_domain_id=self.domain, pci_bus_id=bus, pci_device_id=0)

        if not self.gpus:
            return Device(torch.device("cpu"))
        driver = mock.Mock(get_device_properties=properties, device_count=lambda: self.gpus)
        return Cuda(torch.device("cuda", rank % self.gpus), driver)

    def plans(self, ranks, masks=None, threads=1, groups=None, offload=(), own=(), **zero):
        """Return each rank's plan. A first round collects the messages for the second."""
        zero["offload_optimizer"] = {"device": "cpu", **dict(offload)}
        config = load_config(
            {"zero_optimization": {"stage": 2, **zero}, "zeroimpl": {"overlap": dict(own)}}
        )
        masks, messages = masks or [self.cpus] * ranks, {}
        machines = {mask: Machine(mask, self.root) for mask in map(frozenset, masks)}

        def plan(rank, group):
            def exchange(message):
                messages[rank] = message
                return [messages.get(member, message) for member in group]

            peers = SimpleNamespace(rank=group.index(rank), exchange=exchange)
            with (
                mock.patch.dict(os.environ, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks)),
                mock.patch.object(Machine, "here", lambda: machines[frozenset(masks[rank])]),
                mock.patch.object(torch, "get_num_threads", lambda: threads),
            ):
                return plan_cores(config, self.device(rank), peers)

        members = sorted((rank, group) for group in groups or [range(ranks)] for rank in group)
        return [plan(*member) for member in members * 2][ranks:]

    def teams(self, ranks, **options):
        return [plan.update for plan in self.plans(ranks, **options)]


def with_smt(start, stop):
    """The CPUs of some cores of `server`."""
    return frozenset([*range(start, stop), *range(start + 64, stop + 64)])


def plain(start, stop):
    return frozenset(range(start, stop))


def singles(start, stop):
    return [[cpu] for cpu in range(start, stop)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two sockets of 32 cores with SMT. The first four GPUs hang on the second socket."""
    nodes = [[[core, core + 64] for core in range(start, start + 32)] for start in (0, 32)]
    return Host(tmp_path_factory.mktemp("server"), nodes, gpus=[1] * 4 + [0] * 4)


EIGHT = [Team(with_smt(start + 3, start + 8), 5) for start in (32, 40, 48, 56, 0, 8, 16, 24)]


def test_ranks_divide_their_gpus_node_and_leave_training_alone(server):
    plans = server.plans(8)
    assert [plan.update for plan in plans] == [plan.speculation for plan in plans] == EIGHT
    assert {(plan.main, plan.process) for plan in plans} == {(None, None)}
    assert server.teams(1) == [Team(with_smt(40, 64), 24)]
    assert server.teams(5)[3:] == [EIGHT[3], Team(with_smt(8, 32), 24)]


def test_ranks_outside_the_engines_group_keep_their_cores(server):
    assert server.teams(8, groups=[[0, 2, 4, 6], [1, 3, 5, 7]]) == EIGHT
    masks = [with_smt(start, start + 8) for start in (32, 40, 48, 56, 0, 8, 16, 24)]
    assert server.teams(8, masks=masks, groups=[[rank] for rank in range(8)]) == EIGHT
    for_the_job = [plain(32, 64)] * 4
    assert server.teams(4, masks=for_the_job, groups=[[0, 1], [2, 3]]) == [
        Team(plain(start + 3, start + 8), 5) for start in (32, 40, 48, 56)
    ]


def test_a_launchers_masks_are_kept(server):
    bound = [plain(8 * rank, 8 * rank + 8) for rank in range(8)]  # each far from its GPU
    assert server.teams(8, masks=bound, threads=8) == [
        Team(plain(8 * rank + 3, 8 * rank + 8), 5) for rank in range(8)
    ]
    for_the_job = with_smt(24, 48)
    assert server.teams(2, masks=[for_the_job] * 2) == EIGHT[:2]
    hardly_on_the_node = plain(17, 33)
    assert server.teams(1, masks=[hardly_on_the_node]) == [Team(plain(21, 33), 12)]


def test_masks_that_overlap_in_part_give_workers_that_do_not(server):
    first, second = server.teams(2, masks=[plain(32, 52), plain(44, 64)])
    assert (first, second) == (Team(plain(36, 48), 12), Team(plain(52, 64), 12))


def test_cpu_ranks_fill_one_node_each_and_yield_to_torchs_threads(tmp_path):
    host = Host(tmp_path, [singles(0, 8), singles(8, 16)])
    assert host.teams(2) == [Team(plain(3, 8), 5), Team(plain(11, 16), 5)]
    assert host.teams(2, threads=6) == [Team(plain(6, 8), 2), Team(plain(14, 16), 2)]
    assert host.teams(2, threads=8) == [Team(None, 8)] * 2


def test_grace_hopper_has_nodes_without_cpus(tmp_path):
    host = Host(tmp_path, [singles(0, 72), singles(72, 144), [], []], gpus=[0, 1], domain=9)
    assert host.teams(2) == [Team(plain(18, 72), 54), Team(plain(90, 144), 54)]
    superchip = host.teams(1, offload={"super_offload": True})
    assert superchip == [Team(plain(14, 72), 58)]
    with mock.patch.object(Machine, "here", lambda: Machine(plain(0, 144), tmp_path)):
        assert host.device(1).local_cpus == plain(72, 144)
    with mock.patch.object(Machine, "here", lambda: Machine(plain(72, 80), tmp_path)):
        assert host.device(1).local_cpus is None


@pytest.mark.parametrize(
    ("count", "ranks", "expected"),
    [
        (8, 1, [Team(plain(3, 8), 5)]),
        (4, 2, [Team(plain(1, 2), 1), Team(plain(3, 4), 1)]),
        (2, 1, [Team(plain(1, 2), 1)]),
        (1, 1, [Team(None, 1)]),
        (2, 2, [Team(None, 1)] * 2),
        (2, 3, [Team(None, 1)] * 3),
    ],
)
@pytest.mark.parametrize("has_sysfs", [True, False])
def test_a_laptop(tmp_path, count, ranks, expected, has_sysfs):
    host = Host(tmp_path, [singles(0, count)], gpus=[-1])
    host.root = tmp_path if has_sysfs else tmp_path / "nothing"
    assert host.teams(ranks) == expected


def test_without_affinity_masks_only_the_threads_are_chosen(tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    assert Machine.here().allowed == plain(0, 8)
    (plan,) = Host(tmp_path, [singles(0, 8)]).plans(1, reflow={"pin_main_thread": True})
    assert plan == cores.CorePlan(Team(None, 5), Team(None, 5))
    assert "pin_main_thread has no effect: it needs Linux" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/cpu.max": "1650000 100000",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 1650000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        },
    ],
)
def test_a_quota_is_shared_and_limits_threads_but_not_masks(tmp_path, files):
    host = Host(tmp_path, [singles(0, 64)], gpus=[0, 0])
    for path, text in files.items():
        host.write(path, text)
    assert host.teams(2) == [Team(plain(3, 32), 5), Team(plain(35, 64), 5)]
    assert host.teams(16) == [Team(None, 1)] * 16


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"threads": 4}, Team(with_smt(40, 64), 4)),
        ({"threads": 64}, Team(with_smt(40, 64), 24)),
        ({"threads": 4, "own": {"threads": 9}}, Team(with_smt(40, 64), 9)),
        ({"own": {"pin_worker": False}}, Team(None, 24)),
        ({"reflow": {}}, Team(with_smt(40, 64), 24)),
        ({"reflow": {"num_threads": 1}}, Team(with_smt(40, 64), 1)),
        ({"reflow": {"main_thread_cores": 3}}, Team(with_smt(34, 64), 30)),
        (
            {"reflow": {"main_thread_cores": 3, "main_thread_core_type": "physical"}},
            Team(with_smt(35, 64), 29),
        ),
        ({"reflow": {"main_thread_cores": 500}}, Team(with_smt(63, 64), 1)),
        ({"reflow": {"worker_core_type": "logical"}}, Team(with_smt(40, 64), 48)),
        (
            {"reflow": {"worker_core_type": "logical", "state_update_cores": 6}},
            Team(with_smt(61, 64), 6),
        ),
        ({"reflow": {"state_update_cores": 500}}, Team(with_smt(40, 64), 24)),
        ({"offload": {"super_offload": True, "cpuadam_cores_perc": 1}}, Team(with_smt(32, 64), 32)),
        ({"offload": {"super_offload": True, "cpuadam_cores_perc": 0}}, Team(with_smt(63, 64), 1)),
    ],
)
def test_the_users_settings(server, options, expected):
    assert server.teams(1, **options) == [expected]


def test_reflow_places_each_kind_of_work_and_the_process(server):
    reflow = {"bucketwise_cores_per_worker": 2, "state_update_cores": 4}
    reflow |= {"pin_main_thread": True, "enable_cpu_affinity": True}
    plan = server.plans(8, reflow=reflow, own={"spare_bytes": 1e9})[1]
    assert (plan.speculation, plan.update) == (Team(with_smt(46, 48), 2), Team(with_smt(44, 48), 4))
    assert (plan.main, plan.process) == (with_smt(40, 43), with_smt(40, 48))


def test_a_crowded_rank_says_that_it_pins_nothing(tmp_path, caplog):
    reflow = {"pin_main_thread": True, "enable_cpu_affinity": True}
    plans = Host(tmp_path, [singles(0, 2)]).plans(3, reflow=reflow)
    assert plans == [cores.CorePlan(Team(None, 1), Team(None, 1))] * 3
    assert "enable_cpu_affinity has no effect: this rank has no cores" in caplog.text
