"""Slices between CPU ranks of one host, read from each other's memory in a single copy.

    sender    --- offer: "it lies here" ----------------> the receiver's thread
    receiver  --- order: "put it there" --> its thread,   which reads the sender's memory,
    sender    <-- receipt ------------------------------  and tells both
    receiver  <-- done ---------------------------------

All four are pipes, so a peer that dies closes them. The thread is native code, and needs nothing
of its rank after the order, so no rank waits for a peer to ask for its result.
"""

import ctypes
import os
import secrets
import signal
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from zeroimpl.aio import _native
from zeroimpl.comm.collectives import DirectCollectives
from zeroimpl.comm.link import Link, threads_that_do_not_preempt
from zeroimpl.device.device import Device

SMALLEST = 2**16
"""The bytes of a slice below which a socket does as well."""

_NAP_MILLISECONDS = 50  # signal handlers run between two naps
_OFFER, _ORDER = struct.Struct("2Q"), struct.Struct("5Q")


@dataclass
class _Peer:
    pid: int
    offers_in: int
    offers_out: int
    receipts_out: int
    receipts: _native.Tally
    offered: int = 0


class Courier:
    def __init__(self, peers: dict[int, _Peer], pipes: ExitStack, the_threads: ExitStack) -> None:
        """It takes over the stacks, which close its own ends of the pipes and its thread's."""
        self.peers, self._ordered = peers, 0
        self._in_use: dict[int, object] = {}
        """The tensors of each swap, until it has ended. The thread keeps this alive."""
        (orders, self._orders), (done, thread_done) = os.pipe(), os.pipe()
        os.set_blocking(done, False)
        self._done = _native.Tally(done)
        pipes.callback(os.close, self._orders)
        pipes.callback(os.close, done)
        the_threads.callback(os.close, orders)
        the_threads.callback(os.close, thread_done)
        weakref.finalize(self, pipes.close).atexit = False
        arguments = orders, thread_done, the_threads, self._in_use
        with threads_that_do_not_preempt():
            threading.Thread(None, _serve, "zeroimpl-courier", arguments, daemon=True).start()

    def swap(
        self, ranks: Sequence[int], outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> Callable[[float], None]:
        """Start to send a tensor to each of these ranks, and to receive one. Return the wait."""
        self._ordered += len(ranks)
        self._in_use[self._ordered] = outgoing, incoming
        awaited = [(self._done, self._ordered)]
        try:
            for rank, mine, theirs in zip(ranks, outgoing, incoming, strict=True):
                peer = self.peers[rank]
                peer.offered += 1
                awaited.append((peer.receipts, peer.offered))
                os.write(peer.offers_out, _OFFER.pack(mine.data_ptr(), mine.nbytes))
                source = peer.pid, peer.offers_in, peer.receipts_out
                os.write(self._orders, _ORDER.pack(theirs.data_ptr(), theirs.nbytes, *source))
        except BrokenPipeError as error:
            raise RuntimeError("A peer has gone.") from error
        return partial(self._wait, awaited)

    def _wait(self, awaited: Sequence[tuple[_native.Tally, int]], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for tally, target in awaited:
            while (outcome := tally.wait(target, _NAP_MILLISECONDS)) <= 0:
                if outcome < 0 or time.monotonic() > deadline:
                    raise RuntimeError("A peer has gone, or has not come in time.")
        del self._in_use[awaited[0][1]]


def _serve(orders: int, done: int, pipes: ExitStack, in_use: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with pipes:  # after a failure, that ends the waits of this rank and of its peers
        _native.serve(orders, done)


_couriers: weakref.WeakKeyDictionary[Link, Courier | None] = weakref.WeakKeyDictionary()


def courier_for(link: Link) -> Courier | None:
    """Call it on all ranks. None means that some rank of this node cannot read another.

    The system may forbid that, and a container has process numbers of its own. So each rank shows
    a secret, and its neighbours look for it before they open its pipes.
    """
    if link not in _couriers:
        _couriers[link] = _connect(link)
    return _couriers[link]


def _connect(link: Link) -> Courier | None:
    ranks = [rank for rank in link.peers if link.nodes[rank] == link.nodes[link.rank]]
    secret = ctypes.create_string_buffer(secrets.token_bytes(16), 16)
    with ExitStack() as ours, ExitStack() as the_threads, ExitStack() as for_peers_to_open:
        ends, shown_ends = {}, {}
        for rank in ranks:
            (offers, to_offer), (receipts, to_confirm) = os.pipe(), os.pipe()
            the_threads.callback(os.close, offers)
            ours.callback(os.close, receipts)
            for_peers_to_open.callback(os.close, to_offer)
            for_peers_to_open.callback(os.close, to_confirm)
            os.set_blocking(receipts, False)
            ends[rank], shown_ends[rank] = (offers, receipts), (to_offer, to_confirm)
        shown = link.exchange((os.getpid(), ctypes.addressof(secret), secret.raw, shown_ends))
        peers = {}
        with suppress(OSError):
            for rank in ranks:
                pid, address, expected, their_ends = shown[rank]
                _find(pid, address, expected)
                paths = (f"/proc/{pid}/fd/{end}" for end in their_ends[link.rank])
                ours.callback(os.close, offers_out := os.open(next(paths), os.O_WRONLY))
                the_threads.callback(os.close, receipts_out := os.open(next(paths), os.O_WRONLY))
                offers, receipts = ends[rank]
                peers[rank] = _Peer(pid, offers, offers_out, receipts_out, _native.Tally(receipts))
        verdicts = link.exchange(len(peers) == len(ranks))
        if not (ranks and all(verdicts[rank] for rank in (link.rank, *ranks))):
            return None
        return Courier(peers, ours.pop_all(), the_threads.pop_all())


def _find(pid: int, address: int, secret: bytes) -> None:
    found = ctypes.create_string_buffer(len(secret))
    error = _native.read_process(pid, address, ctypes.addressof(found), len(secret))
    if error or found.raw != secret:
        raise OSError(error, f"process {pid} is not the rank, or cannot be read")


class NearCollectives(DirectCollectives):
    def __init__(self, link: Link, device: Device, courier: Courier, ranks: Sequence[int]) -> None:
        """`ranks` are those of `link`, as the courier numbers them."""
        super().__init__(link, device)
        self._courier, self._ranks = courier, [ranks[peer] for peer in link.peers]

    def _swap_slices(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> list[Callable[[], object]]:
        if incoming[0].nbytes < SMALLEST:
            return super()._swap_slices(outgoing, incoming)
        link = self._link
        wait = link.launch(self._courier.swap, self._ranks, outgoing, incoming)
        return [lambda: link.launch(wait, link.timeout.total_seconds())]
