"""Finding the other ranks."""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from zeroimpl.cluster import DEFAULT_PORT, task_as_rank
from zeroimpl.comm.network import choose_interface
from zeroimpl.device.device import Device

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR")


def default_group(device: Device, timeout: float, port: int = DEFAULT_PORT) -> dist.ProcessGroup:
    """Adopt torch's default group, or make it: from the launcher's variables, or of one rank."""
    if not dist.is_initialized():
        backend = "gloo" if device.is_cpu else "nccl"
        if task := task_as_rank():
            task.export(port)
        _prepare_gloo()
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            if missing := [name for name in _LAUNCHER_VARIABLES if name not in os.environ]:
                raise RuntimeError(
                    f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {' and '.join(missing)} is "
                    "not set. Start the script with `zeroimpl run` or torchrun, or unset "
                    "WORLD_SIZE to run one rank."
                )
            os.environ.setdefault("MASTER_PORT", str(port))
            # Ranks start at different speeds, and the script's own collectives use this group.
            patience = max(timedelta(seconds=timeout), dist.default_pg_timeout)
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                store, rank, size = next(dist.rendezvous("env://", timeout=patience))
                store = _of_this_attempt(store, rank, size, patience)
                dist.init_process_group(backend, None, patience, size, rank, store)
            else:
                dist.init_process_group(backend, timeout=patience)
    else:
        _prepare_gloo()  # Beside the script's NCCL, zeroimpl's connections are the first of gloo.
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _prepare_gloo() -> None:
    one_node = os.environ.get("WORLD_SIZE", "1") == os.environ.get("LOCAL_WORLD_SIZE", "1")
    if not one_node and (meeting := os.environ.get("MASTER_ADDR")):
        choose_interface(meeting)


def _of_this_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """Return a part of torchrun's store that holds no addresses of ranks from before a restart.

    Hosts may count their restarts differently. So each rank draws a ticket, which is new, and rank
    0 answers all tickets with its own.
    """
    store = dist.PrefixStore("zeroimpl attempts", store)
    attempt = store.add("tickets", 1)
    if rank != 0:
        attempt = int(store.get(f"answer {attempt}"))
        store.add(f"arrived {attempt}", 1)
    answered, deadline = 0, time.monotonic() + patience.total_seconds()
    while rank == 0 and (missing := size - 1 - store.add(f"arrived {attempt}", 0)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{missing} of {size} ranks have not started. See their logs.")
        for ticket in range(answered + 1, (answered := store.add("tickets", 0)) + 1):
            store.set(f"answer {ticket}", str(attempt))
        time.sleep(0.01)
    return dist.PrefixStore(str(attempt), store)
