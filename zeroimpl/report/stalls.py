"""Why a rank was held up. All ranks launch the same collectives, so their launches can be paired.

    rank 0   |launch|  compute  |------- wait -------|
    rank 1                  compute      |launch|
                                |- late -|-- link ---|

No collective can end before its last rank has launched it. Up to then, the wait is for that rank.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from zeroimpl.report.trace import COLLECTIVES, TRANSFERS, Event, Trace

Key = tuple[str, str]
_ROUNDING = 2e-9


@dataclass(slots=True)
class Stall:
    """An event of the `held up` track."""

    rank: int
    event: Event
    transfer: Event | None = None
    """None for a launch, and for a transfer that began before the trace did."""
    number: int = -1
    """Which of the transfers of that kind and name it is."""
    last_rank: int | None = None
    ready: float = float("-inf")
    """When the last rank came, if that is known and it is another."""


def find_stalls(trace: Trace) -> list[dict[Event, Stall]]:
    pairing = _Pairing(trace)
    return [{s.event: s for s in pairing.stalls(rank)} for rank in range(len(trace.ranks))]


class _Pairing:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._transfers = [_by_key(rank.events) for rank in trace.ranks]
        self._last: dict[tuple[Key, int, int], int | None] = {}

    def stalls(self, rank: int) -> Iterator[Stall]:
        transfers, group = self._transfers[rank], self._trace.group_of(rank)
        ends = {
            key: sorted((transfer.end, number) for number, transfer in enumerate(alike))
            for key, alike in transfers.items()
        }
        for event in self._trace.ranks[rank].events:
            if event.kind not in ("launch", "wait"):
                continue
            stall, key = Stall(rank, event), (event.cause, event.name)
            ended = ends.get(key, []) if event.kind == "wait" else []
            if (at := bisect_left(ended, (event.end - _ROUNDING,))) < len(ended):
                number = ended[at][1]
                if transfers[key][number].start <= event.start:
                    stall.transfer, stall.number = transfers[key][number], number
                    self._blame(stall, key, group)
            yield stall

    def _blame(self, stall: Stall, key: Key, group: list[int]) -> None:
        if key[0] not in (*COLLECTIVES, "vote"):
            return
        peers = group if self._is_within_group(stall, key) else range(len(self._transfers))
        identity = key, stall.number, group[0] if peers is group else -1
        if identity not in self._last:
            self._last[identity] = self._last_of(peers, key, stall.number)
        if (last := self._last[identity]) is not None and last != stall.rank:
            stall.last_rank, stall.ready = last, self._transfers[last][key][stall.number].start

    def _is_within_group(self, stall: Stall, key: Key) -> bool:
        """Of a unit's reductions, those that leave the replicas out are the smaller ones."""
        if key[0] != "reduce":
            return key[0] == "gather"
        alike = self._transfers[stall.rank][key]
        recent = alike[stall.number : stall.number + self._trace.accumulation]
        return recent[0].nbytes < max(transfer.nbytes for transfer in recent)

    def _last_of(self, peers: Sequence[int], key: Key, number: int) -> int | None:
        theirs = {peer: self._transfers[peer].get(key, []) for peer in peers}
        if len({len(alike) for alike in theirs.values()}) > 1:
            return None
        return max(peers, key=lambda peer: theirs[peer][number].start)


def _by_key(events: Sequence[Event]) -> dict[Key, list[Event]]:
    """A vote stands for its own transfer."""
    transfers = defaultdict(list)
    for event in events:
        if event.kind in TRANSFERS:
            transfers[event.kind, event.name].append(event)
        elif event.cause == "vote":
            transfers["vote", event.name].append(event)
    return dict(transfers)
