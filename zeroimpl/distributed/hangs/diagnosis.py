"""Asking every rank where it is, through the process group's store.

Note [Roll call]
    The ranks that matter are stuck or gone, so a thread answers for each. It looks into the store
    a few times a second for the next call, and is the only thread here that touches the store: if
    the store's host is stopped, a call into it never returns.

    nodes       one line per rank, with its node. The chair reads it if some rank is silent
    call/N      a counter. The rank that opens call N chairs it
    answers/N   one line per rank
    farewells   one line per rank that has left, which stands as its answer from then on
    roll/N      the answers grouped by the chair, so that nobody else reads them all
    read/N      how many ranks have the roll

    A roll is final once a rank has given up, or the store's host is leaving. All ranks keep that
    roll and ask no more, so whoever exits because of a failure is never taken for its cause. The
    host stays until the others have read it.

    A broken network leaves two sides. That of the store finds whole nodes silent. The other can ask
    nobody, and names the store's node, which is that of rank 0.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from zeroimpl.distributed.hangs.report import Roll
from zeroimpl.distributed.hangs.status import RankState, Status
from zeroimpl.distributed.network import is_this_node, node_name
from zeroimpl.distributed.rendezvous import innermost

_TICK = 0.02
_CLOSED = re.compile(".*(closed|reset|refused|broken pipe)", re.IGNORECASE)
_GONE = (RankState.CUT_OFF, RankState.SILENT, RankState.RAISED, RankState.EXITED)


class HangDiagnosis:
    """One rank's part in the roll calls of a group. Ranks have their global numbers."""

    def __init__(
        self, store: dist.Store, rank: int, ranks: list[int], status: Callable[[], Status]
    ) -> None:
        self._store, self._rank, self._ranks, self._status = store, rank, ranks, status
        self._server = store  # On the host, the server lives as long as this object.
        self._host = _host_of(store)
        self._node = node_name()
        self._far_address = _far_address_of(store)
        self._store_closed = False
        self._period = 0.25 + len(ranks) / 2000  # at most 2,000 looks a second from all ranks
        self._patience = 3 + 4 * self._period
        self._wanted = threading.Event()
        self._farewell: Status | None = None
        self._in_store_since: float | None = None
        self._number = 0
        self._latest: Roll = {}
        self._final: Roll | None = None
        self._thread = threading.Thread(target=self._run, name="zeroimpl-roll-call", daemon=True)
        self._thread.start()

    def ask(self) -> Roll:
        """Hold a roll call. Like every method here, it returns within seconds, come what may."""
        number = self._number
        self._wanted.set()
        if self._await(lambda: self._number > number):
            return self._latest
        return self.verdict() if self._final is not None else self._without_store()

    def verdict(self) -> Roll:
        """Return the final roll. This rank's status must be that it has given up."""
        self.finish()
        if self._final is None:
            return self._without_store()
        if any(status.state is RankState.GAVE_UP for status in self._final):
            return self._final
        # The host left before anything failed, and those who were running have since moved on.
        return {status: ranks for status, ranks in self._final.items() if status.state in _GONE}

    def leave(self, farewell: Status) -> None:
        """Have the thread leave a last answer and end."""
        self._farewell = self._farewell or farewell

    def finish(self) -> None:
        """After giving up or leaving, wait for the thread to end, unless it is stuck."""
        self._wanted.set()
        self._await(lambda: False)

    def _await(self, done: Callable[[], bool]) -> bool:
        start = time.monotonic()
        while not done() and self._thread.is_alive():
            since, now = self._in_store_since, time.monotonic()
            stuck = since is not None and now - since > self._patience and now - start > 0.5
            if stuck or now - start > 5 * self._patience:
                break
            self._thread.join(_TICK)
        return done()

    def _without_store(self) -> Roll:
        store = "the process group's store, so no other rank could be asked"
        if self._far_address is not None:
            node = f"its node, {self._far_address},"
            if self._store_closed:
                return {Status(RankState.SILENT, f"; {node} has closed {store}"): [0]}
            return {Status(RankState.CUT_OFF, f"{node} does not answer. It hosts {store}"): [0]}
        if self._host is None or self._host == self._rank or self._host not in self._ranks:
            return {}
        return {Status(RankState.SILENT, f"; it hosts {store}"): [self._host]}

    # The thread

    def _run(self) -> None:
        try:
            self._connect()
            while self._final is None:
                wanted = self._wanted.wait(self._period) or self._farewell is not None
                self._wanted.clear()
                if self._farewell is not None and self._rank != self._host:
                    self._use("append", "farewells", self._line(self._farewell))
                    return
                if wanted or self._has(f"call/{self._number}"):
                    self._take_part()
        except (RuntimeError, OSError) as error:
            # The store is gone, which is news only to a rank that asks.
            self._store_closed = bool(_CLOSED.match(str(error)))

    def _connect(self) -> None:
        """Take a socket of our own: a client serves one call at a time, and some calls block."""
        if isinstance(innermost(self._store), dist.TCPStore):
            self._store = self._use("clone")
        generation = self._use("add", f"roll calls of {self._rank}", 1)
        self._store = dist.PrefixStore(f"roll call {generation}", self._store)
        self._use("append", "nodes", json.dumps([self._rank, self._node]) + "\n")

    def _take_part(self) -> None:
        number, mine = self._number, self._farewell or self._status()
        chair = self._use("add", f"call/{number}", 1) == 1
        self._use("append", f"answers/{number}", self._line(mine))
        # A chair can die too, and then the others count for themselves.
        if chair or not self._poll(lambda: self._has(f"roll/{number}"), 2 * self._patience):
            self._count(number)
        groups = json.loads(self._use("get", f"roll/{number}"))
        self._latest = roll = {_decode(fields): ranks for fields, ranks in groups}
        self._number += 1
        if any(self._is_final(status, ranks) for status, ranks in roll.items()):
            self._final = roll
            self._use("add", f"read/{number}", 1)
            if self._rank == self._host:
                self._await_readers(number, roll)
        elif mine.state is RankState.GAVE_UP:
            self._wanted.set()  # This roll closed before it had the news.

    def _count(self, number: int) -> None:
        answers: dict[int, Status] = {}

        def all_are_in() -> bool:
            for key in ("farewells", f"answers/{number}"):
                for line in self._use("get", key).splitlines() if self._has(key) else ():
                    rank, fields = json.loads(line)
                    answers[rank] = _decode(fields)
            return len(answers) == len(self._ranks)

        if not self._poll(all_are_in, self._patience):
            answers |= self._cut_off(set(answers))
        roll: Roll = {}
        for rank in sorted(self._ranks):
            roll.setdefault(answers.get(rank, Status(RankState.SILENT)), []).append(rank)
        self._use("compare_set", f"roll/{number}", "", json.dumps(list(roll.items())))
        self._use("delete_key", f"answers/{number - 2}")

    def _cut_off(self, answered: set[int]) -> dict[int, Status]:
        nodes = dict(map(json.loads, self._use("get", "nodes").splitlines()))
        heard = {node for rank, node in nodes.items() if rank in answered}
        return {
            rank: Status(RankState.CUT_OFF, f"{node} does not answer")
            for rank, node in nodes.items()
            if node not in heard
        }

    def _is_final(self, status: Status, ranks: list[int]) -> bool:
        leaving = status.state in (RankState.RAISED, RankState.EXITED)
        return status.state is RankState.GAVE_UP or (leaving and self._host in ranks)

    def _await_readers(self, number: int, roll: Roll) -> None:
        present = {r for status, ranks in roll.items() if status.state not in _GONE for r in ranks}
        readers = len(present | {self._rank})
        self._poll(lambda: self._use("add", f"read/{number}", 0) >= readers, self._patience)

    def _poll(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            late = time.monotonic() > deadline
            if (answer := done()) or late:
                return answer
            time.sleep(self._period / 8)

    def _line(self, status: Status) -> str:
        return json.dumps([self._rank, status]) + "\n"

    def _has(self, key: str) -> bool:
        return self._use("check", [key])

    def _use(self, method: str, *args: Any) -> Any:
        self._in_store_since = time.monotonic()
        try:
            return getattr(self._store, method)(*args)
        finally:
            self._in_store_since = None


def _decode(fields: list[Any]) -> Status:
    return Status(RankState(fields[0]), *fields[1:])


def _far_address_of(store: dist.Store) -> str | None:
    """The address of a TCP store that is on another node."""
    inner = innermost(store)
    return inner.host if isinstance(inner, dist.TCPStore) and not is_this_node(inner.host) else None


def _host_of(store: dist.Store) -> int | None:
    """torch serves a TCP store from rank 0, unless the launcher serves it."""
    launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return 0 if isinstance(innermost(store), dist.TCPStore) and not launchers else None
