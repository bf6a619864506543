"""Asking every rank where it is, through the process group's key-value store.

Note [Hang diagnosis]
    The ranks that matter in a hang are stuck or gone, so a background thread answers for each rank.
    It polls the store a few times a second for the next request. No other thread here uses the
    store, because a call into it never returns if its host is stopped. Diagnoses are numbered, and
    the N-th uses these keys:

        request/N   a counter. The rank that increments it first collects the answers
        answers/N   one line for each rank, with its status
        result/N    the answers grouped by status, so that only the collector reads them all
        read/N      the number of ranks that have read a final result
        exits       one line for each rank that has left. It counts as that rank's later answers
        nodes       one line for each rank, with its node. It is read if some rank is silent

    A result is final once a rank has given up, or the rank that hosts the store is exiting. All
    ranks keep that result and ask no more, so a rank that exits because of the failure is never
    blamed for it. The hosting rank stays until the others have read the result.

    A broken network splits the ranks into two sides. The side with the store sees that whole nodes
    are silent. The other side cannot ask anyone, and reports the store's node, which is rank 0's.
"""

import json
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from zeroimpl.distributed.environment import launcher_hosts_store
from zeroimpl.distributed.hangs.status import RanksByStatus, RankState, Status
from zeroimpl.distributed.network import is_this_node, node_name
from zeroimpl.distributed.rendezvous import base_store

_TICK = 0.02
_CLOSED = re.compile(".*(closed|reset|refused|broken pipe)", re.IGNORECASE)
_GONE = (RankState.UNREACHABLE, RankState.SILENT, RankState.RAISED, RankState.EXITED)


class HangDiagnosis:
    """One rank's part in the hang diagnoses of a group. All ranks here are global ranks.

    The `Watchdog` owns it. It owns the thread that answers for this rank, by calling `status`. The
    thread ends after a final result, after `leave`, or when the store fails. Every public method
    returns within seconds, even if the store or the peers are stuck.
    """

    def __init__(
        self, store: dist.Store, rank: int, ranks: list[int], status: Callable[[], Status]
    ) -> None:
        self._store, self._rank, self._ranks, self._status = store, rank, ranks, status
        self._server = store  # on the hosting rank, this keeps the store's server running
        self._node = node_name()
        base = base_store(store)
        address = base.host if isinstance(base, dist.TCPStore) else None
        self._host = None if address is None or launcher_hosts_store() else 0
        """The rank that hosts the store, if one does. torch serves a TCP store from rank 0."""
        self._remote_address = None if address is None or is_this_node(address) else address
        """The store's address, if it is on another node."""
        self._store_closed = False
        self._period = 0.25 + len(ranks) / 2000  # at most 2,000 polls a second from all ranks
        self._answer_seconds = 3 + 4 * self._period
        """How long a rank has to answer before it counts as silent."""
        self._wanted = threading.Event()
        self._last_status: Status | None = None
        self._in_store_since: float | None = None
        self._number = 0
        """The number of the next diagnosis."""
        self._latest: RanksByStatus = {}
        self._final: RanksByStatus | None = None
        self._thread = threading.Thread(target=self._run, name="zeroimpl-diagnosis", daemon=True)
        self._thread.start()

    def ask(self) -> RanksByStatus:
        """Run a diagnosis now, and return where the ranks are."""
        number = self._number
        self._wanted.set()
        if self._await(lambda: self._number > number):
            return self._latest
        return self.final_statuses() if self._final is not None else self._without_store()

    def final_statuses(self) -> RanksByStatus:
        """Return the final result. This rank's own status must already be `GAVE_UP`."""
        self.finish()
        if self._final is None:
            return self._without_store()
        if any(status.state is RankState.GAVE_UP for status in self._final):
            return self._final
        # The store's host exited before any wait failed. The statuses of the ranks that were still
        # running then are out of date.
        return {status: ranks for status, ranks in self._final.items() if status.state in _GONE}

    def leave(self, last_status: Status) -> None:
        """Have the thread publish a last status for this rank, and then end."""
        self._last_status = self._last_status or last_status

    def finish(self) -> None:
        """After giving up or leaving, wait for the thread to end, unless it is stuck."""
        self._wanted.set()
        self._await(lambda: False)

    def _await(self, done: Callable[[], bool]) -> bool:
        """Wait until `done()`, or until the thread has ended or is stuck in the store."""
        start = time.monotonic()
        while not done() and self._thread.is_alive():
            since, now = self._in_store_since, time.monotonic()
            stuck = since is not None and now - since > self._answer_seconds and now - start > 0.5
            if stuck or now - start > 5 * self._answer_seconds:
                break
            self._thread.join(_TICK)
        return done()

    def _without_store(self) -> RanksByStatus:
        """Return what can be said when the store does not answer: whose store it is."""
        store = "the process group's store, so no other rank could be asked"
        if self._remote_address is not None:
            node = f"its node, {self._remote_address},"
            if self._store_closed:
                return {Status(RankState.SILENT, f"; {node} has closed {store}"): [0]}
            return {Status(RankState.UNREACHABLE, f"{node} does not answer. It hosts {store}"): [0]}
        if self._host is None or self._host == self._rank or self._host not in self._ranks:
            return {}
        return {Status(RankState.SILENT, f"; it hosts {store}"): [self._host]}

    # The thread's side

    def _run(self) -> None:
        try:
            self._connect()
            while self._final is None:
                wanted = self._wanted.wait(self._period) or self._last_status is not None
                self._wanted.clear()
                if self._last_status is not None and self._rank != self._host:
                    self._call_store("append", "exits", self._line(self._last_status))
                    return
                if wanted or self._has(f"request/{self._number}"):
                    self._take_part()
        except (RuntimeError, OSError) as error:
            # The store is gone. That matters only if this rank later asks for a diagnosis.
            self._store_closed = bool(_CLOSED.match(str(error)))

    def _connect(self) -> None:
        """Open a separate connection, since a store client serves one call at a time."""
        if isinstance(base_store(self._store), dist.TCPStore):
            self._store = self._call_store("clone")
        generation = self._call_store("add", f"diagnoses of {self._rank}", 1)
        self._store = dist.PrefixStore(f"diagnosis {generation}", self._store)
        self._call_store("append", "nodes", json.dumps([self._rank, self._node]) + "\n")

    def _take_part(self) -> None:
        """Answer the current request, or start one, and read its result."""
        number, mine = self._number, self._last_status or self._status()
        collects = self._call_store("add", f"request/{number}", 1) == 1
        self._call_store("append", f"answers/{number}", self._line(mine))
        # The collector may die too, and then the others collect for themselves.
        result = f"result/{number}"
        if collects or not self._poll(lambda: self._has(result), 2 * self._answer_seconds):
            self._collect(number)
        groups = json.loads(self._call_store("get", result))
        self._latest = statuses = {_decode(fields): ranks for fields, ranks in groups}
        self._number += 1
        if any(self._is_final(status, ranks) for status, ranks in statuses.items()):
            self._final = statuses
            self._call_store("add", f"read/{number}", 1)
            if self._rank == self._host:
                self._await_readers(number, statuses)
        elif mine.state is RankState.GAVE_UP:
            self._wanted.set()  # this rank's answer came too late to be included, so ask again

    def _collect(self, number: int) -> None:
        """Wait for the answers, group them by status, and publish them unless another rank has."""
        answers: dict[int, Status] = {}

        def all_are_in() -> bool:
            for key in ("exits", f"answers/{number}"):
                for line in self._call_store("get", key).splitlines() if self._has(key) else ():
                    rank, fields = json.loads(line)
                    answers[rank] = _decode(fields)
            return len(answers) == len(self._ranks)

        if not self._poll(all_are_in, self._answer_seconds):
            answers |= self._unreachable(set(answers))
        statuses: RanksByStatus = {}
        for rank in sorted(self._ranks):
            statuses.setdefault(answers.get(rank, Status(RankState.SILENT)), []).append(rank)
        self._call_store("compare_set", f"result/{number}", "", json.dumps(list(statuses.items())))
        self._call_store("delete_key", f"answers/{number - 2}")

    def _unreachable(self, answered: set[int]) -> dict[int, Status]:
        """Return a status for the ranks of each node from which no rank has answered."""
        nodes = dict(map(json.loads, self._call_store("get", "nodes").splitlines()))
        heard = {node for rank, node in nodes.items() if rank in answered}
        return {
            rank: Status(RankState.UNREACHABLE, f"{node} does not answer")
            for rank, node in nodes.items()
            if node not in heard
        }

    def _is_final(self, status: Status, ranks: list[int]) -> bool:
        leaving = status.state in (RankState.RAISED, RankState.EXITED)
        return status.state is RankState.GAVE_UP or (leaving and self._host in ranks)

    def _await_readers(self, number: int, statuses: RanksByStatus) -> None:
        """Keep the store running until every rank that is still alive has read the result."""
        present = (ranks for status, ranks in statuses.items() if status.state not in _GONE)
        key, readers = f"read/{number}", len({self._rank}.union(*present))
        self._poll(lambda: self._call_store("add", key, 0) >= readers, self._answer_seconds)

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
        return self._call_store("check", [key])

    def _call_store(self, method: str, *args: Any) -> Any:
        """Call the store, and record since when, so that `_await` can tell if it is stuck."""
        self._in_store_since = time.monotonic()
        try:
            return getattr(self._store, method)(*args)
        finally:
            self._in_store_since = None


def _decode(fields: list[Any]) -> Status:
    return Status(RankState(fields[0]), *fields[1:])
