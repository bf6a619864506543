"""Slices between CPU ranks of one host, read from each other's memory in a single copy.

    sender    --- offer: "it lies here" ----------------> the receiver's thread
    receiver  --- order: "put it there" --> its thread,   which reads the sender's memory,
    sender    <-- receipt ------------------------------  and tells both
    receiver  <-- done ---------------------------------

All four are pipes, so a peer that dies closes them. The thread is native code, and needs nothing
of its rank after the order, so no rank waits for a peer to ask for its result.

A forked child, such as a loader's worker, closes the pipes. It would otherwise take its parent's
messages, and keep a death from showing.
"""

import ctypes
import errno
import logging
import os
import secrets
import select
import signal
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from zeroimpl.aio import _native
from zeroimpl.device.device import Device
from zeroimpl.distributed.collectives import DirectCollectives
from zeroimpl.distributed.control_group import (
    ControlGroup,
    forked_child_error,
    threads_that_do_not_preempt,
)

logger = logging.getLogger("zeroimpl")

SMALLEST = 2**16
"""The bytes of a slice below which a socket does as well."""

_NAP_MILLISECONDS = 50  # signal handlers run between two naps
_GONE = "A peer has gone, or has not come in time."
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
        self.peers, self._ordered, self._stacks = peers, 0, (pipes, the_threads)
        self._in_use: dict[int, object] = {}
        """The tensors of each swap, until it has ended. The thread keeps this alive."""
        self._forked, self._missing_at_fork = False, set[int]()
        (orders, self._orders), (done, thread_done) = os.pipe(), os.pipe()
        os.set_blocking(done, False)
        os.set_blocking(self._orders, False)
        self._done = _native.Tally(done)
        pipes.callback(os.close, self._orders)
        pipes.callback(os.close, done)
        the_threads.callback(os.close, orders)
        the_threads.callback(os.close, thread_done)
        weakref.finalize(self, pipes.close).atexit = False
        arguments = orders, thread_done, the_threads, self._in_use
        with threads_that_do_not_preempt():
            threading.Thread(None, _serve, "zeroimpl-courier", arguments, daemon=True).start()
        _open.add(self)

    def swap(
        self,
        ranks: Sequence[int],
        outgoing: Sequence[Tensor],
        incoming: Sequence[Tensor],
        seconds: float,
    ) -> Callable[[float], None]:
        """Start to send a tensor to each of these ranks, and to receive one. Return the wait."""
        if self._forked:
            raise forked_child_error()
        self._ordered += len(ranks)
        self._in_use[self._ordered] = outgoing, incoming
        awaited = [(self._done, self._ordered)]
        for rank, mine, theirs in zip(ranks, outgoing, incoming, strict=True):
            peer = self.peers[rank]
            peer.offered += 1
            awaited.append((peer.receipts, peer.offered))
            _send(peer.offers_out, _OFFER.pack(mine.data_ptr(), mine.nbytes), seconds)
            source = peer.pid, peer.offers_in, peer.receipts_out
            _send(self._orders, _ORDER.pack(theirs.data_ptr(), theirs.nbytes, *source), seconds)
        return partial(self._wait, self._ordered, awaited)

    def before_fork(self) -> None:
        self._missing_at_fork = {n for n in list(self._in_use) if self._done.wait(n, 0) <= 0}

    def after_fork_in_child(self) -> None:
        self._forked = True
        for stack in self._stacks:
            stack.close()

    def _wait(
        self, number: int, awaited: Sequence[tuple[_native.Tally, int]], seconds: float
    ) -> None:
        if self._forked:
            if number in self._missing_at_fork:
                raise forked_child_error()
            return
        deadline = time.monotonic() + seconds
        for tally, target in awaited:
            while (outcome := tally.wait(target, _NAP_MILLISECONDS)) <= 0:
                if outcome < 0 or time.monotonic() > deadline:
                    raise RuntimeError(_GONE)
        self._in_use.pop(number, None)


def _send(pipe: int, message: bytes, seconds: float) -> None:
    while True:
        try:
            os.write(pipe, message)
            return
        except BrokenPipeError as error:
            raise RuntimeError(_GONE) from error
        except BlockingIOError:
            (room := select.poll()).register(pipe, select.POLLOUT)
            if not room.poll(min(seconds * 1000, 2**31 - 1)):
                raise RuntimeError(_GONE) from None


def _serve(orders: int, done: int, pipes: ExitStack, in_use: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with pipes:  # after a failure, that ends the waits of this rank and of its peers
        if (error := _native.serve(orders, done)) not in (0, errno.EPIPE, errno.ESRCH):
            logger.error(
                "This rank can no longer read another's memory: %s. "
                'Set "zeroimpl": {"collectives": "sockets"} in the config.',
                os.strerror(error),
            )


_open: weakref.WeakSet[Courier] = weakref.WeakSet()
_couriers: weakref.WeakKeyDictionary[ControlGroup, Courier | None] = weakref.WeakKeyDictionary()


def _tell_all(method: Callable[[Courier], None]) -> None:
    for courier in list(_open):
        method(courier)


os.register_at_fork(
    before=partial(_tell_all, Courier.before_fork),
    after_in_child=partial(_tell_all, Courier.after_fork_in_child),
)


def courier_for(control: ControlGroup) -> Courier | None:
    """Call it on all ranks. None means that some rank of this node cannot read another.

    The system may forbid that, and a container has process numbers of its own. So each rank shows
    a secret, and its neighbours look for it before they open its pipes.
    """
    if control not in _couriers:
        _couriers[control] = _connect(control)
    return _couriers[control]


def _connect(control: ControlGroup) -> Courier | None:
    ranks = [rank for rank in control.peers if control.nodes[rank] == control.nodes[control.rank]]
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
            ends[rank] = offers, receipts
            shown_ends[rank] = [(end, os.fstat(end).st_ino) for end in (to_offer, to_confirm)]
        shown = control.exchange((os.getpid(), ctypes.addressof(secret), secret.raw, shown_ends))
        peers = {}
        try:
            for rank in ranks:
                pid, address, expected, their_ends = shown[rank]
                _find(pid, address, expected)
                offers_out = _open_pipe(ours, pid, *their_ends[control.rank][0])
                receipts_out = _open_pipe(the_threads, pid, *their_ends[control.rank][1])
                os.set_blocking(offers_out, False)
                offers, receipts = ends[rank]
                peers[rank] = _Peer(pid, offers, offers_out, receipts_out, _native.Tally(receipts))
        except OSError as error:
            logger.info("The ranks of this host use sockets, which is slower: %s", error)
        verdicts = control.exchange(len(peers) == len(ranks))
        if not (ranks and all(verdicts[rank] for rank in (control.rank, *ranks))):
            return None
        return Courier(peers, ours.pop_all(), the_threads.pop_all())


def _find(pid: int, address: int, secret: bytes) -> None:
    found = ctypes.create_string_buffer(len(secret))
    error = _native.read_process(pid, address, ctypes.addressof(found), len(secret))
    if error or found.raw != secret:
        raise OSError(error or errno.ESRCH, f"process {pid} is not the rank, or cannot be read")


def _open_pipe(closer: ExitStack, pid: int, end: int, inode: int) -> int:
    if os.stat(path := f"/proc/{pid}/fd/{end}").st_ino != inode:
        raise OSError("/proc shows the processes of another container")
    closer.callback(os.close, pipe := os.open(path, os.O_WRONLY))
    return pipe


class NearCollectives(DirectCollectives):
    def __init__(
        self, control: ControlGroup, device: Device, courier: Courier, ranks: Sequence[int]
    ) -> None:
        """`ranks` are those of `link`, as the courier numbers them."""
        super().__init__(control, device)
        self._courier, self._ranks = courier, [ranks[peer] for peer in control.peers]

    def _swap_slices(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> list[Callable[[], object]]:
        if incoming[0].nbytes < SMALLEST:
            return super()._swap_slices(outgoing, incoming)
        control, seconds = self._control, self._control.timeout.total_seconds()
        wait = control.launch(self._courier.swap, self._ranks, outgoing, incoming, seconds)

        def finish() -> None:
            if control.in_forked_child:
                wait(0)
            else:
                control.launch(wait, control.timeout.total_seconds())

        return [finish]
