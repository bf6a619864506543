"""Which cores the worker that updates offloaded state runs on, and with how many threads.

1. Each rank *claims* the CPUs of its GPU's NUMA node that its affinity mask allows.
2. Ranks that claim the same physical cores divide them into equal runs, their *shares*.
3. A rank leaves the first cores of its share to training, and the worker gets the others.

With 16 cores on each of two nodes, and the GPUs of ranks 0 and 1 on the first:

    node 0                                  node 1
    | t t t w w w w w | t t t w w w w w |   | t t t t w w w w w w w w w w w w |
      rank 0            rank 1                rank 2

The training thread and the data loader are not pinned to the cores that are left to them. The
operating system moves them there, because the others are busy. A rank with no core to spare does
not pin its worker either.
"""

import logging
import math
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from zeroimpl.cluster import local_rank, local_size
from zeroimpl.config import Config
from zeroimpl.config.overlap import Reflow, worker_fraction
from zeroimpl.device.affinity import Cpus
from zeroimpl.device.device import Device
from zeroimpl.device.machine import Machine, Quota

logger = logging.getLogger("zeroimpl")


class Team(NamedTuple):
    """Where the worker runs one kind of job. The kernel's threads inherit its CPUs."""

    cpus: Cpus | None = None
    """None leaves it unpinned."""
    threads: int | None = None
    """For the kernel. None is torch's number."""


class CorePlan(NamedTuple):
    """One rank's use of the host's cores."""

    update: Team = Team()
    speculation: Team = Team()
    """For the updates that run during backward."""
    main: Cpus | None = None
    process: Cpus | None = None
    """The arguments of a `Binding`, if the config asks for one."""


class Claim(NamedTuple):
    """What a rank tells the others, so that those of one host can divide its cores."""

    host: str
    local_rank: int
    cpus: int
    """A bit for each CPU, which keeps the message of a large job small."""
    cgroups: tuple[str, ...]
    """Those with a quota."""


class Share(NamedTuple):
    """A rank's part of the host."""

    cores: list[Cpus]
    """The physical cores that are its alone. It has none if the ranks outnumber them."""
    quota: float = math.inf
    """The CPU time that it may use, in cores."""


class Peers(Protocol):
    """The ranks of an engine, such as its `ControlGroup`."""

    rank: int

    def exchange(self, message: Any) -> list[Any]: ...


def plan_cores(config: Config, device: Device, peers: Peers) -> CorePlan:
    """Divide the host among its ranks, and this rank's share by the config. Call it on all."""
    machine, rank = Machine.here(), peers.rank
    quotas, near = list(machine.quotas()), machine.cpus_near(device.pci_address())
    cgroups = tuple(quota.cgroup for quota in quotas)
    mine = Claim(socket.gethostname(), local_rank(), _bits(near), cgroups)
    claims = [Claim(*claim) for claim in peers.exchange(tuple(mine))]
    here = {number: claim for number, claim in enumerate(claims) if claim.host == mine.host}
    absent = _absent_claims(machine, device, mine, list(here.values()))
    here |= {len(claims) + number: claim for number, claim in enumerate(absent)}
    order = sorted(here, key=lambda number: here[number].local_rank)
    share = share_of(machine, quotas, [here[number] for number in order], order.index(rank))
    can_pin = hasattr(os, "sched_setaffinity")
    plan = divide(share, config, torch.get_num_threads(), device.is_host, can_pin)
    logger.debug("Rank %d places the offloaded update as follows: %s", rank, plan)
    return plan


def _absent_claims(
    machine: Machine, device: Device, mine: Claim, present: Sequence[Claim]
) -> list[Claim]:
    """Guess the claims of the host's ranks that are not in this engine's group, as with an `mpu`.

    They have this rank's mask, unless each rank can have one of its own, and those present have.
    """
    size = local_size()
    if len(present) >= size:
        return []
    is_shared = sum(1 for claim in present if claim.cpus & mine.cpus) > 1
    is_bound = not is_shared and len(machine.allowed) * size <= machine.cpu_count()
    absent = sorted(set(range(size)) - {claim.local_rank for claim in present})
    return [
        mine._replace(
            local_rank=other,
            cpus=0 if is_bound else _bits(machine.cpus_near(device.pci_address(other))),
        )
        for other in absent
    ]


def share_of(
    machine: Machine, quotas: Sequence[Quota], claims: Sequence[Claim], position: int
) -> Share:
    """Return the share of the rank at `position` among the claims of one host.

    The shares are equal, and a remainder stays unused, since each step waits for the slowest rank.
    """
    by_claimants = defaultdict[tuple[int, ...], list[Cpus]](list)
    for core in machine.cores:
        bits = _bits(core)
        by_claimants[tuple(n for n, claim in enumerate(claims) if claim.cpus & bits)].append(core)
    cores: list[Cpus] = []
    for claimants, contested in by_claimants.items():
        if position in claimants:
            start = claimants.index(position) * len(contested) // len(claimants)
            cores += contested[start : start + len(contested) // len(claimants)]
    members = Counter(cgroup for claim in claims for cgroup in claim.cgroups)
    quota = min((each.cores / members[each.cgroup] for each in quotas), default=math.inf)
    return Share([core & machine.allowed for core in cores], quota)


def divide(
    share: Share, config: Config, torch_threads: int, computes: bool, can_pin: bool = True
) -> CorePlan:
    """Divide a rank's share between training and the worker.

    Under a quota, cores count only as far as it can keep them busy. The worker's mask still has all
    of its cores, because the host's other containers would choose the same few.

    Args:
        torch_threads: `torch.get_num_threads()`. More than 1 is a limit for the worker too. 1 is
            not, since `torchrun` and Accelerate set that without being asked.
        computes: whether the passes run on these cores too, on torch's threads.
    """
    own, reflow = config.zeroimpl.overlap, config.zero_optimization.reflow or Reflow()
    usable = max(1, int(min(len(share.cores), share.quota)))
    left = _left_to_training(share.cores[:usable], config, torch_threads if computes else 0)
    is_crowded = usable == 1 or left >= usable
    training, working = share.cores[:left], share.cores[left:]
    smt = [len(core) if reflow.worker_core_type == "logical" else 1 for core in working]
    threads = min(torch_threads, usable)
    if not is_crowded:
        threads = int(min(sum(smt), max(1, share.quota - left)))
        if torch_threads > 1 and reflow.worker_core_type == "physical":
            threads = min(threads, torch_threads)
    asked = own.threads or reflow.num_threads

    def team(most: int | None) -> Team:
        """`most` limits the threads, and the cores to the last ones that these need."""
        count = min(asked or threads, most or asked or threads)
        if is_crowded or not (can_pin and own.pin_worker):
            return Team(None, count)
        needed = math.ceil(most / smt[-1]) if most else len(working)
        return Team(_union(working[-needed:]), count)

    main = _union(training) if reflow.pin_main_thread and can_pin and not is_crowded else None
    process = _union(share.cores) if reflow.enable_cpu_affinity and can_pin else None
    for key, cpus in (("pin_main_thread", main), ("enable_cpu_affinity", process)):
        if getattr(reflow, key) and cpus is None:
            reason = "this rank has no cores to set aside" if can_pin else "it needs Linux"
            logger.warning("zero_optimization.reflow.%s has no effect: %s.", key, reason)
    update, speculation = team(reflow.state_update_cores), team(reflow.bucketwise_cores_per_worker)
    return CorePlan(update, speculation, main, process)


def _left_to_training(cores: Sequence[Cpus], config: Config, compute_threads: int) -> int:
    """Return how many of the cores the worker keeps off. A number from the config leaves it one.

    By default that is a quarter, but three if half of them are as many: for the training thread,
    for autograd's and NCCL's threads, and for the data loader.
    """
    zero, count = config.zero_optimization, len(cores)
    if zero.reflow is not None and (left := zero.reflow.main_thread_cores):
        if zero.reflow.main_thread_core_type == "logical" and cores:
            left = math.ceil(left / len(cores[0]))
    elif (fraction := worker_fraction(config)) is not None:
        left = count - round(fraction * count)
    else:
        return max(count // 4, min(3, count // 2), compute_threads)
    return max(0, min(left, count - 1))


def _union(cores: Sequence[Cpus]) -> Cpus | None:
    return frozenset().union(*cores) or None


def _bits(cpus: Cpus) -> int:
    return sum(1 << cpu for cpu in cpus)
