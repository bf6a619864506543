"""The checks that need only the standard library."""

import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata

import zeroimpl
from zeroimpl.tools.doctor.finding import Finding, ok, warning

_CLIENTS = ("transformers", "accelerate", "peft", "trl", "lightning", "deepspeed")
_SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_MEMORY = 2**29
_FILES_OF_A_RANK = 512
"""What a rank opens in any job: up to 64 sockets for votes, NCCL's connections, Python's files."""
_FILES_FOR_EACH_PEER = 4
"""The store's host has up to 3 connections for each rank, and a CPU rank has 1 for each peer."""
_LARGE_JOB = 1024
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"


def examine() -> Iterator[Finding]:
    yield ok("zeroimpl", f"{_version('zeroimpl')} in {os.path.dirname(zeroimpl.__file__)}")
    yield ok("python", f"{platform.python_version()} at {sys.executable}, {platform.platform()}")
    installed = [f"{name} {version}" for name in _CLIENTS if (version := _version(name))]
    yield ok("beside it", ", ".join(installed) or f"none of {', '.join(_CLIENTS)}")
    yield from limits()
    if os.path.exists(_YAMA):
        yield _ptrace_scope()


def limits(ranks: int = _LARGE_JOB) -> Iterator[Finding]:
    """Check that this host's shared memory and limit on open files suit a job of this size."""
    if os.path.isdir(_SHARED_MEMORY):
        yield _shared_memory()
    yield _open_files(ranks)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _shared_memory() -> Finding:
    free = shutil.disk_usage(_SHARED_MEMORY).free
    detail = f"{free / 2**20:,.0f} MiB free"
    if free >= _ENOUGH_SHARED_MEMORY:
        return ok(_SHARED_MEMORY, detail)
    remedy = "NCCL and DataLoader workers need more. Start the container with --shm-size=8g."
    return warning(_SHARED_MEMORY, detail, remedy)


def _open_files(ranks: int) -> Finding:
    """Only the hard limit counts, since a rank raises its soft limit to that."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return ok("open files", "no hard limit")
    most = max(0, limit - _FILES_OF_A_RANK) // _FILES_FOR_EACH_PEER
    enough = f"enough for a job of about {most:,} ranks" if most else "too low for a job"
    detail = f"the hard limit of {limit:,} is {enough}"
    if most >= ranks:
        return ok("open files", detail)
    remedy = (
        "The first host keeps a few connections for each rank. Raise `ulimit -Hn` to 65536: by "
        "`nofile` in /etc/security/limits.conf, LimitNOFILE in slurmd's unit, or a container's "
        "--ulimit nofile=65536."
    )
    return warning("open files", detail, remedy)


def _ptrace_scope() -> Finding:
    """Report `ptrace_scope`. It is never a warning: it protects the host, and GPUs ignore it."""
    with open(_YAMA) as file:
        scope = file.read().strip()
    if scope == "0":
        return ok("ptrace_scope", "0, which lets CPU ranks read each other's memory")
    effect = "so CPU ranks without privileges use sockets, a little slower"
    return ok("ptrace_scope", f"{scope}, {effect}")
