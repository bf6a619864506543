"""Find out whether a rank that was held up waited for another rank, or for the link.

All ranks launch the same collectives, so the n-th gather of a unit on one rank is the n-th on all
the others, and their events can be compared:

    rank 0   |launch| compute |---------- wait ----------|
    rank 1        compute     |launch| compute |- wait --|
                              |----- late -----|- link --|

Rank 1 launched last. Until it needs the result too, it sets the pace, and a faster link would only
move rank 0's wait to the next collective. So that part is a wait for rank 1.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from zeroimpl.tools.report.trace import COLLECTIVES, MEETINGS, TRANSFERS, Groups, Trace, TraceEvent

Key = tuple[str, str]
"""The kind and the name of a transfer."""
Peers = dict[int, frozenset[int]]
"""Each rank's group."""

_ROUNDING = 2e-9


@dataclass(slots=True)
class Stall:
    """A `launch` or `wait` event, with the transfer and the rank that it waited for."""

    rank: int
    event: TraceEvent
    transfer: TraceEvent | None = None
    """None for a launch, and for a transfer that began before the trace did."""
    number: int = -1
    """Which of the transfers of that kind and name it is."""
    last_rank: int | None = None
    ready: float = float("-inf")
    """When `last_rank` began to wait too. Both are set only if another rank launched last."""

    @property
    def key(self) -> Key:
        return self.event.cause, self.event.name

    @property
    def activity(self) -> str:
        """The cause, unless that is the worker's update, which is not the work called `update`."""
        return "overlapped" if self.event.cause == "update" else self.event.cause

    @property
    def is_shared(self) -> bool:
        """Whether this is a wait for something in which other ranks take part."""
        return self.transfer is not None and self.event.cause in (*COLLECTIVES, *MEETINGS)


def find_stalls(trace: Trace) -> list[dict[TraceEvent, Stall]]:
    """Return, for each rank, the stall of each of its `launch` and `wait` events."""
    transfers = [_by_key(rank.events) for rank in trace.ranks]
    stalls = [list(_match_waits(n, r.events, transfers[n])) for n, r in enumerate(trace.ranks)]
    sharing, together = _Sharing(trace), defaultdict(list)
    for stall in (stall for of_rank in stalls for stall in of_rank if stall.is_shared):
        peers = sharing.peers(stall, transfers[stall.rank][stall.key])
        together[stall.key, stall.number, peers].append(stall)
    for (key, number, peers), waits in together.items():
        launches = {peer: transfers[peer].get(key, []) for peer in peers}
        # If the ranks have recorded different numbers of these, the n-th ones may not match.
        if len({len(alike) for alike in launches.values()}) == 1:
            _blame(waits, *max((alike[number].start, peer) for peer, alike in launches.items()))
    return [{stall.event: stall for stall in of_rank} for of_rank in stalls]


class _Sharing:
    """Knows which ranks take part in each collective."""

    def __init__(self, trace: Trace) -> None:
        self._accumulation = trace.accumulation
        self._dense = _by_rank(trace.shard_groups), _by_rank([list(range(len(trace.ranks)))])
        self._of_splits: dict[Key, tuple[Peers, Peers]] = {}
        """Like `_dense`: the groups of a collective that stays within a group, and of any other."""
        for model in filter(None, (*trace.splits, trace.sequence)):
            groups = _by_rank(model.groups)
            for name in model.collectives:
                self._of_splits["model", name] = self._of_splits["roll_call", name] = groups, groups
        for number, split in enumerate(trace.splits):
            whole, local = _by_rank(split.shard_groups), _by_rank(split.local_shard_groups)
            same_part = _by_rank(split.same_part)
            for unit in trace.units:
                if unit.split == number and unit.local is not None:
                    self._of_splits["gather", unit.name] = whole, whole
                    self._of_splits["gather", unit.local.name] = local, local
                    self._of_splits["reduce", unit.name] = local, same_part

    def peers(self, stall: Stall, alike: Sequence[TraceEvent]) -> frozenset[int]:
        within, beyond = self._of_splits.get(stall.key, self._dense)
        return (within if _is_within_group(stall, alike, self._accumulation) else beyond)[
            stall.rank
        ]


def _by_rank(groups: Groups) -> Peers:
    return {rank: group for group in map(frozenset, groups) for rank in group}


def _by_key(events: Sequence[TraceEvent]) -> dict[Key, list[TraceEvent]]:
    """Group a rank's transfers. A vote or a roll call has none, so its wait stands in for one."""
    transfers = defaultdict(list)
    for event in events:
        if event.kind in TRANSFERS and event.worker is None:
            transfers[event.kind, event.name].append(event)
        elif event.cause in MEETINGS:
            transfers[event.cause, event.name].append(event)
    return dict(transfers)


def _match_waits(
    rank: int, events: Sequence[TraceEvent], transfers: dict[Key, list[TraceEvent]]
) -> Iterator[Stall]:
    """Pair each wait with its transfer: the first of that key to end after the wait does."""
    ends = {
        key: sorted((transfer.end, number) for number, transfer in enumerate(alike))
        for key, alike in transfers.items()
    }
    for event in (event for event in events if event.kind in ("launch", "wait")):
        stall = Stall(rank, event)
        ended = ends.get(stall.key, []) if event.kind == "wait" else []
        if (at := bisect_left(ended, (event.end - _ROUNDING,))) < len(ended):
            transfer = transfers[stall.key][number := ended[at][1]]
            if transfer.start <= event.start:
                stall.transfer, stall.number = transfer, number
        yield stall


def _is_within_group(stall: Stall, alike: Sequence[TraceEvent], accumulation: int) -> bool:
    """Say whether a collective spans only the rank's shard group, and not all ranks.

    A gather does. A reduction does if it skips the all-reduce across replicas, as those before the
    last micro-batch may. The trace shows that only by their sending fewer bytes than a later one.
    """
    if stall.event.cause != "reduce":
        return stall.event.cause == "gather"
    ahead = alike[stall.number : stall.number + accumulation]
    return ahead[0].nbytes < max(transfer.nbytes for transfer in ahead)


def _blame(waits: Sequence[Stall], launched: float, last: int) -> None:
    """Tell the other ranks' waits that `last` launched last, and until when they waited for it."""
    ready = next((wait.event.start for wait in waits if wait.rank == last), launched)
    for wait in waits:
        if wait.rank != last:
            wait.last_rank, wait.ready = last, ready
