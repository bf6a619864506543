"""The checks that need only the standard library."""

import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata

import zeroimpl
from zeroimpl.doctor.finding import Finding, ok, warning

_CLIENTS = ("transformers", "accelerate", "peft", "trl", "lightning", "deepspeed")
_SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_MEMORY = 2**29
_ENOUGH_FILES = 1024
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"


def examine() -> Iterator[Finding]:
    yield ok("zeroimpl", f"{_version('zeroimpl')} in {os.path.dirname(zeroimpl.__file__)}")
    yield ok("python", f"{platform.python_version()} at {sys.executable}, {platform.platform()}")
    installed = [f"{name} {version}" for name in _CLIENTS if (version := _version(name))]
    yield ok("beside it", ", ".join(installed) or f"none of {', '.join(_CLIENTS)}")
    if os.path.isdir(_SHARED_MEMORY):
        yield _shared_memory()
    yield _open_files()
    if os.path.exists(_YAMA):
        yield _reading_neighbours()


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


def _open_files() -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return ok("open files", "no limit")
    if limit >= _ENOUGH_FILES:
        return ok("open files", f"up to {limit:,}")
    remedy = "A rank keeps several connections to each peer. Run `ulimit -n 65536`."
    return warning("open files", f"only {limit}", remedy)


def _reading_neighbours() -> Finding:
    """No warning, since the setting protects the host and does not concern GPUs."""
    with open(_YAMA) as file:
        scope = file.read().strip()
    if scope == "0":
        return ok("ptrace_scope", "0, which lets CPU ranks read each other's memory")
    return ok(
        "ptrace_scope", f"{scope}, so CPU ranks without privileges use sockets, a little slower"
    )
