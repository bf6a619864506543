"""The tree of TCP sockets that carries votes and other control messages. Rank 0 is its root.

    0 ─┬─ 1, 2, 3                  A rank's parent is its own number with the lowest nonzero
       ├─ 4 ─── 5, 6, 7            digit cleared, in base 4. So a subtree is a range of ranks, and
       ├─ 8 ─── 9, 10, 11          the lowest levels lie within a node. With 4,096 ranks the tree
       └─ 12 ── 13, 14, 15         is 6 deep, and its root has 18 children.

The only operation is an all-reduce of Python objects, called a round. Each rank combines its own
value with those of its children and sends the result to its parent. The root's result then travels
back down to every rank.

Note [Disconnecting]
    A round needs every rank, so once one rank has gone no further round can succeed. A rank that
    finds a socket closed therefore closes its other sockets too, and the failure reaches all ranks
    as fast as a vote would. This is why the tree does not use gloo: a wait in gloo watches only one
    peer, and neither another thread nor Ctrl-C can end it.
"""

import json
import pickle
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from zeroimpl.cluster import LOOPBACK
from zeroimpl.distributed import network
from zeroimpl.distributed.rendezvous import store_host

T = TypeVar("T")
Combine = Callable[[Sequence[T]], T]
"""Reduces several values to one. It receives them in the order of their ranks."""

_RADIX = 4
_LENGTH = struct.Struct("<Q")
_TOKEN_BYTES = 16
_PEER_CLOSED = "A peer has closed its connection."
_POLL_SECONDS = 1.0
_MAX_WAIT_SECONDS = 2_000_000  # a store counts its timeout in milliseconds, in an int
_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def children_of(rank: int, size: int) -> Iterator[int]:
    place = 1
    while place < size and rank % (place * _RADIX) == 0:
        yield from range(rank + place, min(rank + place * _RADIX, size), place)
        place *= _RADIX


class TreeError(ConnectionError):
    """A peer has closed its connection, or has not responded in time."""


class UnreachableError(TreeError):
    """This rank could not connect to the address that its parent published."""


class _Edge:
    """A non-blocking socket to the parent or a child. A round sends one message each way on it."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(False)
        self.socket = connected
        self.inbox, self.outbox = bytearray(), memoryview(b"")

    def has_message(self) -> bool:
        body = len(self.inbox) - _LENGTH.size
        return body >= 0 and body == _LENGTH.unpack_from(self.inbox)[0]

    def value(self) -> Any:
        return pickle.loads(self.inbox[_LENGTH.size :])

    def read(self) -> None:
        try:
            received = self.socket.recv(2**16)
        except BlockingIOError:
            return
        except OSError as error:
            raise TreeError(_PEER_CLOSED) from error
        if not received:
            raise TreeError(_PEER_CLOSED)
        self.inbox += received

    def write(self) -> None:
        try:
            self.outbox = self.outbox[self.socket.send(self.outbox, _NO_SIGPIPE) :]
        except BlockingIOError:
            return
        except OSError as error:
            raise TreeError(_PEER_CLOSED) from error


@dataclass
class _TreeRound:
    """The progress of a round. It is kept so that a round can resume after a signal."""

    value: Any
    combine: Combine[Any]
    to_all: bool
    sent_up: bool = False
    sent_down: bool = False


class Tree:
    """One rank's sockets to its parent and its children.

    A `ControlGroup` owns it, and one thread at a time runs its rounds. It is connected from its
    construction until `disconnect` or `close`, after which every round raises `TreeError`.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float) -> None:
        """Connect, which needs all ranks. Each rank adds two keys to the store, each read once."""
        self.disconnected = False
        self._round: _TreeRound | None = None
        self._in_round = threading.RLock()
        deadline = time.monotonic() + seconds
        store.set(f"host {rank}", network.host_identity())
        with ExitStack() as on_failure:
            self._children = _accept_children(store, rank, size, deadline, on_failure)
            self._parent = _connect_to_parent(store, rank, deadline) if rank else None
            on_failure.pop_all()
        self._edges = [*self._children, *filter(None, [self._parent])]

    def reduce(self, value: T, combine: Combine[T], seconds: float, to_all: bool = True) -> Any:
        """Return the combination of all ranks' values. Without `to_all`, only rank 0 gets it."""
        deadline = time.monotonic() + seconds
        with self._in_round:
            if self.disconnected:
                raise TreeError(_PEER_CLOSED)
            if self._round is not None:  # a signal interrupted it, and the peers still need it
                self._finish(self._round, deadline)
            self._round = _TreeRound(value, combine, to_all)
            return self._finish(self._round, deadline)

    def disconnect(self) -> None:
        """Make the current and all later rounds fail, on every rank. Any thread may call it."""
        self.disconnected = True
        for edge in self._edges:
            with suppress(OSError):
                edge.socket.shutdown(socket.SHUT_RDWR)

    def propagate_disconnect(self) -> bool:
        """Disconnect if a neighbour has, and return whether this rank is disconnected.

        The watchdog calls it, so that a failure spreads even while this rank is not in a round.
        """
        if not self.disconnected and self._in_round.acquire(blocking=False):
            try:
                if _poll(dict.fromkeys(self._edges, _CLOSED), 0):
                    self.disconnect()
            finally:
                self._in_round.release()
        return self.disconnected

    def close(self) -> None:
        """Close this process's descriptors. In a forked child, the parent's stay open."""
        self.disconnected = True
        for edge in self._edges:
            edge.socket.close()

    def _finish(self, round_: _TreeRound, deadline: float) -> Any:
        """Run a round to its end, unless a signal handler that starts a round finishes it first."""
        while self._round is round_ and (awaited := self._advance(round_)):
            for edge in _poll(awaited, min(_remaining(deadline), _POLL_SECONDS)):
                if not round_.sent_down:
                    edge.read()
        return round_.value

    def _advance(self, round_: _TreeRound) -> dict[_Edge, int]:
        """Do every part of a round that needs no waiting, and return the events to wait for."""
        children, parent = self._children, self._parent
        if not round_.sent_up and all(child.has_message() for child in children):
            if children:
                round_.value = round_.combine([round_.value, *map(_Edge.value, children)])
            if parent is not None:
                parent.outbox = _frame(round_.value)
            round_.sent_up = True
        if round_.sent_up and not round_.sent_down and (parent is None or parent.has_message()):
            if parent is not None:
                round_.value = parent.value()
                parent.inbox.clear()
            reply = _frame(round_.value if round_.to_all and children else None)
            for child in children:
                child.inbox, child.outbox = bytearray(), reply
            round_.sent_down = True
        # Until the result has arrived, watch all sockets, so that a closed one ends the wait.
        awaited = {} if round_.sent_down else dict.fromkeys(self._edges, select.POLLIN)
        for edge in reversed(self._edges):  # the deepest subtree first
            if edge.outbox:
                edge.write()
            if edge.outbox:
                awaited[edge] = select.POLLOUT
        if not awaited:
            self._round = None
        return awaited


def _frame(value: Any) -> memoryview:
    """Pickle a value, and put its length in front."""
    body = pickle.dumps(value)
    return memoryview(_LENGTH.pack(len(body)) + body)


def _poll(events: dict[_Edge, int], seconds: float) -> list[_Edge]:
    poller, by_descriptor = select.poll(), {edge.socket.fileno(): edge for edge in events}
    for descriptor, edge in by_descriptor.items():
        poller.register(descriptor, events[edge])
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]


def _remaining(deadline: float) -> float:
    """Return the seconds until `deadline`, or raise if it has passed."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TreeError("A peer has not responded in time.")
    return min(seconds, _MAX_WAIT_SECONDS)


# Connecting


def _accept_children(
    store: dist.Store, rank: int, size: int, deadline: float, closer: ExitStack
) -> list[_Edge]:
    """Listen until each child has connected and sent the token that the store holds for it.

    Messages are pickles, so a connection without a valid token must never be read from. If all
    children are on this host, the port is opened on the loopback interface only.
    """
    if not (children := list(children_of(rank, size))):
        return []
    hosts = {_get(store, f"host {child}", deadline).decode() for child in children}
    local = hosts == {network.host_identity()}
    address = LOOPBACK if local else network.own_address(store_host(store))
    tokens = [secrets.token_bytes(_TOKEN_BYTES) for _ in children]
    edges: dict[bytes, _Edge] = {}
    callers: list[_Edge] = []
    with network.listen_at(address) as listener:
        for child, token in zip(children, tokens, strict=True):
            contact = address, listener.getsockname()[1], token.hex()
            store.set(f"parent {child}", json.dumps(contact))
        listening = _Edge(listener)
        while len(edges) < len(tokens):
            for edge in _poll(
                dict.fromkeys([listening, *callers], select.POLLIN), _remaining(deadline)
            ):
                if edge is listening:
                    with suppress(ConnectionError, BlockingIOError):  # the caller has left
                        callers.append(_Edge(closer.enter_context(listener.accept()[0])))
                elif (received := _read_token(edge)) is not None:
                    callers.remove(edge)
                    if received in tokens and received not in edges:
                        edges[received] = edge
                    else:
                        edge.socket.close()
    for caller in callers:  # they have not sent a token
        caller.socket.close()
    return [edges[token] for token in tokens]


def _read_token(caller: _Edge) -> bytes | None:
    """Read more of a caller's token. Return None while it is incomplete and more may come."""
    try:
        received = caller.socket.recv(_TOKEN_BYTES - len(caller.inbox))
    except ConnectionError:
        received = b""
    caller.inbox += received
    if received and len(caller.inbox) < _TOKEN_BYTES:
        return None
    token, caller.inbox = bytes(caller.inbox), bytearray()
    return token


def _connect_to_parent(store: dist.Store, rank: int, deadline: float) -> _Edge:
    address, port, token = json.loads(_get(store, f"parent {rank}", deadline))
    seconds = _remaining(deadline)
    try:
        connected = socket.create_connection((address, port), seconds)
    except OSError as error:
        raise UnreachableError(
            f"It could not connect to a peer at {address}: {error}. If the nodes cannot reach each "
            "other there, set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to an interface on which "
            "they can."
        ) from error
    connected.sendall(bytes.fromhex(token))
    return _Edge(connected)


def _get(store: dist.Store, key: str, deadline: float) -> bytes:
    store.wait([key], timedelta(seconds=max(_remaining(deadline), 0.01)))  # 0 means no timeout
    return store.get(key)
