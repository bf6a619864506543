"""Collectives among CPU ranks of one host, which read large slices from each other's memory.

A socket copies a slice twice, and `process_vm_readv` once. The ranks tell each other where their
buffers lie, read, and say that they have. That is one job of a lane, so a rank's peers never wait
for it to ask for the result. gloo carries those small messages, and so notices a lost peer.
"""

import ctypes
import os
import secrets
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from zeroimpl.comm.collectives import DirectCollectives
from zeroimpl.comm.lane import Lane
from zeroimpl.comm.link import Link
from zeroimpl.device.device import Device

SMALLEST = 2**20
"""The bytes of a slice below which the messages cost more than a second copy."""

_Run = ctypes.c_size_t * 2  # an iovec
_readv = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)


def _read(pid: int, source: int, target: int, nbytes: int) -> None:
    assert _readv is not None
    _readv.restype, one = ctypes.c_ssize_t, ctypes.c_ulong(1)
    while nbytes:  # a call moves at most 2 GiB
        done = _readv(pid, _Run(target, nbytes), one, _Run(source, nbytes), one, ctypes.c_ulong())
        if done <= 0:
            cause = os.strerror(ctypes.get_errno())
            raise RuntimeError(f"Cannot read the memory of process {pid}: {cause}.")
        source, target, nbytes = source + done, target + done, nbytes - done


def readable_processes(link: Link) -> list[int | None]:
    """Return the process of each rank whose node's ranks can all read each other. Call it on all.

    The system may forbid it, and a container has process numbers of its own. So each rank shows
    a secret, and its neighbours look for that.
    """
    if link.processes is None:
        secret = ctypes.create_string_buffer(secrets.token_bytes(16), 16)
        shown = link.exchange((os.getpid(), ctypes.addressof(secret), secret.raw))
        near = (s for s, n in zip(shown, link.nodes, strict=True) if n == link.nodes[link.rank])
        verdicts = link.exchange(all(_finds(*theirs) for theirs in near))
        barred = {node for node, found in zip(link.nodes, verdicts, strict=True) if not found}
        link.processes = [
            None if node in barred else pid
            for node, (pid, _, _) in zip(link.nodes, shown, strict=True)
        ]
    return link.processes


def _finds(pid: int, address: int, secret: bytes) -> bool:
    found = ctypes.create_string_buffer(len(secret))
    try:
        if _readv is not None:
            _read(pid, address, ctypes.addressof(found), len(secret))
    except RuntimeError:
        return False
    return found.raw == secret


class NearCollectives(DirectCollectives):
    def __init__(
        self, link: Link, device: Device, lane: Lane, beside: Link, processes: Sequence[int]
    ) -> None:
        """`beside` connects the same ranks for the lane."""
        super().__init__(link, device)
        self._lane, self._processes = lane, processes
        self._messages = DirectCollectives(beside, device)
        self._beside = beside

    def _swap_slices(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> list[Callable[[], object]]:
        if incoming[0].nbytes < SMALLEST:
            return super()._swap_slices(outgoing, incoming)
        return [self._lane.run(partial(self._read_all, outgoing, incoming)).wait]

    def _read_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        places = self._tell([(tensor.data_ptr(), tensor.nbytes) for tensor in outgoing])
        for peer, (address, nbytes), tensor in zip(self._link.peers, places, incoming, strict=True):
            if nbytes != tensor.nbytes:
                raise RuntimeError("Ranks have launched collectives of different sizes.")
            self._beside.launch(_read, self._processes[peer], address, tensor.data_ptr(), nbytes)
        self._tell(places)  # until then, a peer may still be reading

    def _tell(self, messages: Sequence[Sequence[int]]) -> list[list[int]]:
        """Send one message to each peer, and return theirs."""
        mine = torch.tensor(messages)
        theirs = torch.empty_like(mine)
        for wait in self._messages._swap(mine.unbind(), theirs.unbind()):
            wait()
        return theirs.tolist()
