"""Turn the command line into a `Job` for each host, and decide how those are started.

`plan` starts nothing. It returns `Here`, `AsTask` or `OverSsh`, which `cli/run.py` carries out.
Most of the work is choosing the rendezvous, by which the hosts' agents find each other:

    one host                                   zeroimpl's own, on the loopback only
    --rdzv_backend or --rdzv_endpoint given    what the user has asked for
    a fixed number of hosts, no restarts       torchrun's static one
    otherwise                                  torchrun's c10d
"""

import os
import re
import socket
import uuid
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from zeroimpl.cluster import DEFAULT_PORT, LOOPBACK, Task, this_task
from zeroimpl.distributed.network import is_this_node
from zeroimpl.launch import hosts, resources
from zeroimpl.launch.flags import TORCHRUN_SWITCHES, TORCHRUN_VALUES
from zeroimpl.launch.hosts import Hosts
from zeroimpl.launch.job import LOOPBACK_RENDEZVOUS, Job, LaunchError, logger
from zeroimpl.launch.ssh import Ssh

Flags = dict[str, str | bool]

_RANK_COUNT_FLAGS = ("nproc_per_node", "num_gpus", "include", "exclude")
_RENDEZVOUS_FLAGS = ("standalone", "rdzv_backend", "rdzv_endpoint")
_SSH_FLAGS = ("ssh_port", "venv_script", "force_multi")
_DEEPSPEED_HOSTFILE = "/job/hostfile"


class Here(NamedTuple):
    """Run the agent in this process."""

    job: Job


class AsTask(NamedTuple):
    """Turn this process, a task of srun or mpirun, into one rank. There is no agent."""

    job: Job
    task: Task


class OverSsh(NamedTuple):
    """Start an agent on each host, over ssh."""

    jobs: dict[str, Job]
    ssh: Ssh


def plan(options: Namespace) -> Here | AsTask | OverSsh:
    """Check that the flags go together, and decide how to start the job."""
    _refuse_together(options, _RANK_COUNT_FLAGS)
    if not _given(options, _RANK_COUNT_FLAGS):
        options.nproc_per_node = os.environ.get("PET_NPROC_PER_NODE") or None
    _refuse_together(options, ("module", "no_python"))
    _refuse_together(options, ("enable_each_rank_log", "log_dir"))
    job = _job(options)
    if options.hostfile:
        return _plan_hostfile(options, job)
    _refuse_any(options, _SSH_FLAGS, "needs --hostfile")
    if options.include or options.exclude:
        (slots,) = _filtered(options, _local_slots(options)).values()
        job = _on_slots(job, slots, options)
    task = this_task()
    if task and not _given(options, ("node_rank", *_RENDEZVOUS_FLAGS)) and options.nnodes != "1":
        return _plan_task(options, job, task)
    if options.nnodes is None and os.path.exists(_DEEPSPEED_HOSTFILE):
        logger.warning("%s is used only if --hostfile names it.", _DEEPSPEED_HOSTFILE)
    return Here(_with_rendezvous(job, options, options.nnodes or "1", options.node_rank))


def _job(options: Namespace) -> Job:
    """Build the part of the job that is the same on every host."""
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise LaunchError("Name the script to run, as in `zeroimpl run --num_gpus 2 train.py`.")
    passed = _given(options, TORCHRUN_VALUES + TORCHRUN_SWITCHES)
    flags: Flags = {name: getattr(options, name) for name in passed}
    if options.enable_each_rank_log not in (None, "", "None"):
        flags = {"log_dir": options.enable_each_rank_log, "redirects": "3"} | flags
    return Job(
        interpreter=None if options.no_python else ["-u", "-m"] if options.module else ["-u"],
        script=words[0],
        arguments=words[1:],
        as_deepspeed=options.as_deepspeed,
        local_rank_argument=_wants_local_rank(options, words[0]),
        ranks=str(options.num_gpus) if options.num_gpus else options.nproc_per_node,
        ranks_are_gpus=options.num_gpus is not None,
        gpus=None,
        cores=options.bind_core_list or ([] if options.bind_cores_to_rank else None),
        torchrun=flags,
        one_host=False,
        stop_signals=options.signals_to_handle,
        shutdown_timeout=options.shutdown_timeout,
        log_level=options.log_level,
    )


def _wants_local_rank(options: Namespace, script: str) -> bool:
    """Decide whether to add --local_rank=N, as DeepSpeed's launcher does and torchrun does not.

    A script that needs the argument and does not get it would silently take every rank for the only
    one. So it is also passed to any script whose source declares it.
    """
    if options.no_local_rank:
        return False
    if options.as_deepspeed and options.nproc_per_node is None:
        return True
    with suppress(OSError):
        if not options.module and not options.no_python and os.path.isfile(script):
            declaration = rb"""add_argument\([^)]*["']--local_rank["']"""
            return bool(re.search(rb"(?m)^[^#\n]*" + declaration, Path(script).read_bytes()))
    return False


def _plan_task(options: Namespace, job: Job, task: Task) -> Here | AsTask:
    """Plan a task of srun or mpirun: an agent if the flags give a rank count, or else a rank."""
    if options.nnodes not in (None, str(task.size)):
        raise LaunchError(
            f"--nnodes is {options.nnodes}, but {task.starter} has started {task.size} tasks. "
            "Start one for each host, or leave the flag out."
        )
    if _given(options, _RANK_COUNT_FLAGS):
        if task.local_size > 1 and resources.visible_gpus() and not options.nnodes:
            logger.warning("%d tasks on this host each start ranks.", task.local_size)
        address, port = options.master_addr or task.address(), options.master_port or task.port()
        if task.local_size == task.size:
            job, options.master_addr = replace(job, one_host=True), LOOPBACK
        return Here(_with_rendezvous(job, options, str(task.size), task.rank, address, port))
    _refuse_any(
        options,
        (*job.torchrun, "enable_each_rank_log", "bind_cores_to_rank", "bind_core_list"),
        f"has no effect where each task of {task.starter} is one rank. Start one task for each "
        "host, and add --nproc-per-node",
    )
    given = _given(options, ("master_addr", "master_port"))
    flags: Flags = {name: str(getattr(options, name)) for name in given}
    return AsTask(replace(job, torchrun=flags, one_host=task.local_size == task.size), task)


def _plan_hostfile(options: Namespace, job: Job) -> Here | OverSsh:
    pool = list(_filtered(options, hosts.read_hostfile(options.hostfile)).items())
    count = options.nnodes or str(len(pool))
    if not count.isdecimal() or int(count) > len(pool):
        raise LaunchError(f"--num_nodes is {count}, but the hostfile gives {len(pool)} host(s).")
    jobs = {name: _on_slots(job, slots, options, name) for name, slots in pool[: int(count)]}
    first = next(iter(jobs))
    if options.no_ssh:
        _refuse_any(options, _SSH_FLAGS, "has no effect with --no_ssh")
        if options.node_rank not in range(len(jobs)):
            raise LaunchError(f"--no_ssh needs this host's --node_rank, from 0 to {len(jobs) - 1}.")
        job = list(jobs.values())[options.node_rank]
        address = first.rpartition("@")[2] if len(jobs) > 1 else None
        return Here(_with_rendezvous(job, options, count, options.node_rank, address))
    if options.node_rank or (options.node_rank == 0 and len(jobs) > 1):
        raise LaunchError("--node_rank with --hostfile needs --no_ssh, and a command on each host.")
    if len(jobs) == 1 and hosts.is_this_host(first) and not _given(options, _SSH_FLAGS):
        return Here(_with_rendezvous(jobs[first], options, "1", 0))
    ssh = Ssh(options.ssh_port, options.venv_script)
    address = options.master_addr or _master_address(list(jobs), ssh)
    for index, name in enumerate(jobs):
        jobs[name] = _with_rendezvous(jobs[name], options, count, index, address)
    return OverSsh(jobs, ssh)


def _master_address(names: list[str], ssh: Ssh) -> str:
    """Return the first host's address, but this host's name if others could not use a loopback."""
    address, local = ssh.address_of(names[0]), ("localhost", LOOPBACK)
    if address in local and any(ssh.address_of(name) not in local for name in names[1:]):
        return socket.gethostname()
    return address


def _local_slots(options: Namespace) -> Hosts:
    """Return this host's slots, for an --include or --exclude that comes without a hostfile."""
    flag = "--include" if options.include else "--exclude"
    named = hosts.parse_filter(flag, options.include or options.exclude)
    name, *others = named
    if others or not hosts.is_this_host(name):
        raise LaunchError(f"{flag} needs --hostfile, or must name this host, as in localhost:0,1.")
    return {name: resources.visible_gpus() or (options.include and named[name]) or [0]}


def _filtered(options: Namespace, pool: Hosts) -> Hosts:
    if options.include:
        return hosts.include(pool, hosts.parse_filter("--include", options.include))
    if options.exclude:
        return hosts.exclude(pool, hosts.parse_filter("--exclude", options.exclude))
    return pool


def _on_slots(job: Job, slots: list[int], options: Namespace, host: str = "localhost") -> Job:
    """Give the job one rank for each slot, or check that the ranks that it asks for fit."""
    if job.ranks is None:
        text = options.include or options.exclude
        named = hosts.parse_filter("", text) if text else {}
        by_number = bool(named.get(host)) if options.hostfile else True
        gpus = slots if by_number else None
        return replace(job, ranks=str(len(slots)), ranks_are_gpus=True, gpus=gpus)
    if job.ranks.isdecimal() and int(job.ranks) > len(slots):
        raise LaunchError(f"{job.ranks} ranks do not fit the {len(slots)} slot(s) of {host}.")
    return job


def _with_rendezvous(
    job: Job,
    options: Namespace,
    nodes: str,
    node: int | None,
    address: str | None = None,
    port: int | None = None,
) -> Job:
    """Add the torchrun flags by which the agent of host `node` finds the others."""
    address, port = options.master_addr or address, options.master_port or port
    if nodes.isdecimal() and (node or 0) >= int(nodes):
        raise LaunchError(f"--node_rank is {node}, but there are {nodes} host(s). Set --nnodes.")
    if nodes != "1":
        _refuse_any(options, ("standalone",), "is for one host")
        address = address or os.environ.get("MASTER_ADDR")
        if not options.rdzv_endpoint:
            port = port or int(os.environ.get("MASTER_PORT") or DEFAULT_PORT)
        if not address and not options.rdzv_endpoint:
            raise LaunchError(
                f"To run on {nodes} hosts, give --hostfile, or run the command on each host with "
                "--master_addr and its --node_rank."
            )
    if nodes == "1" and _needs_no_rendezvous(options):
        return _with_loopback_rendezvous(job, options, port)
    if options.rdzv_backend or options.rdzv_endpoint:
        given = {"node_rank": node, "master_addr": address, "master_port": port}
        flags: Flags = {name: str(value) for name, value in given.items() if value}
        if not options.rdzv_endpoint:  # Without one, each c10d host would wait at its own port.
            flags = {"rdzv_endpoint": _endpoint(address or LOOPBACK, port or DEFAULT_PORT)} | flags
    else:
        flags = _rendezvous_flags(options, nodes, node, address or LOOPBACK, port)
    return replace(job, torchrun={"nnodes": nodes} | job.torchrun | flags)


def _needs_no_rendezvous(options: Namespace) -> bool:
    """A job on one host has no other agent to find, unless it names an outside service."""
    if options.standalone:
        return True
    host, _ = _split_endpoint(options.rdzv_endpoint or LOOPBACK)
    return options.rdzv_backend in (None, "static", "c10d") and is_this_node(host)


def _with_loopback_rendezvous(job: Job, options: Namespace, port: int | None) -> Job:
    """Make the job's only agent serve the ranks' store on the loopback. See `rendezvous`."""
    if options.rdzv_endpoint and options.rdzv_backend != "c10d":  # c10d's port is the agents'
        port = _split_endpoint(options.rdzv_endpoint)[1] or port
    flags = {name: value for name, value in job.torchrun.items() if name != "standalone"}
    flags |= {"rdzv_backend": LOOPBACK_RENDEZVOUS, "rdzv_endpoint": _endpoint(LOOPBACK, port)}
    if options.standalone:  # as torchrun does, for scripts that name their run by it
        flags["rdzv_id"] = str(uuid.uuid4())
    return replace(job, one_host=True, torchrun={"nnodes": "1"} | flags)


def _split_endpoint(endpoint: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{endpoint}")
        return parts.hostname or "", parts.port
    except ValueError:
        raise LaunchError(f"--rdzv_endpoint must be like HOST:PORT, not {endpoint}.") from None


def _rendezvous_flags(
    options: Namespace, nodes: str, node: int | None, address: str, port: int | None
) -> Flags:
    """Choose between torchrun's static rendezvous and c10d.

    The static one keeps the order of the hosts, but cannot pick a free port, vary the number of
    hosts or start afresh after a failure.
    """
    if port and nodes.isdecimal() and options.max_restarts in (None, "0"):
        return {"node_rank": str(node or 0), "master_addr": address, "master_port": str(port)}
    flags: Flags = {"rdzv_backend": "c10d", "rdzv_endpoint": _endpoint(address, port)}
    if node is not None:
        flags["rdzv_conf"] = f"is_host={int(node == 0)},{options.rdzv_conf or ''}".rstrip(",")
    if node == 0:  # so that this host's own name need not resolve
        flags["local_addr"] = options.local_addr or address
    return flags


def _endpoint(address: str, port: int | None) -> str:
    host = f"[{address}]" if ":" in address and "[" not in address else address
    return f"{host}:{port or 0}"


def _given(options: Namespace, names: tuple[str, ...]) -> list[str]:
    """Return those of `names` whose flags were given. A value of 0 counts, as in --node_rank 0."""
    values = {name: getattr(options, name) for name in names}
    return [name for name, one in values.items() if one is not False and one not in (None, "")]


def _refuse_together(options: Namespace, names: tuple[str, ...]) -> None:
    if len(given := _given(options, names)) > 1:
        raise LaunchError(f"--{given[0]} and --{given[1]} cannot go together. Keep one.")


def _refuse_any(options: Namespace, names: tuple[str, ...], reason: str) -> None:
    if given := _given(options, names):
        raise LaunchError(f"--{given[0]} {reason}.")
