"""The collectives that an optimizer has of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from zeroimpl.comm.collectives import Collectives, Transfer
from zeroimpl.comm.topology import Group, Sent
from zeroimpl.observe.counters import Stats

Launcher = Callable[..., Transfer]


class Peers:
    """A group's collectives for an optimizer. They wait for their result, and count their bytes."""

    def __init__(
        self, collectives: Collectives, group: Group, launch: Launcher, stats: Stats
    ) -> None:
        self._collectives, self._group, self._launch = collectives, group, launch
        self.rank, self.size, self._stats = group.rank, group.size, stats

    def all_reduce(self, full: Tensor) -> None:
        self._run(self._group.all_reduce(full.nbytes), self._collectives.all_reduce, full)

    def all_gather(self, full: Tensor) -> None:
        group, collectives = self._group, self._collectives
        if group.remote_count:
            group, collectives = replace(group, ring=True), collectives.in_a_ring()
        self._run(group.spread(full.nbytes), collectives.all_gather, full)

    def all_to_all(
        self,
        incoming: Tensor,
        outgoing: Tensor,
        incoming_sizes: Sequence[int] | None = None,
        outgoing_sizes: Sequence[int] | None = None,
    ) -> None:
        sent = self._group.all_to_all(outgoing.nbytes)
        if outgoing_sizes is not None:
            sent = self._group.uneven([size * outgoing.itemsize for size in outgoing_sizes])
        collective = self._collectives.all_to_all
        self._run(sent, collective, incoming, outgoing, incoming_sizes, outgoing_sizes)

    def _run(self, sent: Sent, collective: Launcher, *args: Any) -> None:
        self._stats.optimizer_bytes += sent.total
        self._launch("optimizer", collective.__name__, sent, collective, *args).wait()
