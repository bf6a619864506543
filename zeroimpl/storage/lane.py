"""`Lane`: another thread's way to the stores.

Note [Lending]
    A store serves one thread. To let a worker use a shard, the training thread *lends* it:
    `Shard.lend` returns a second `Shard` on the same memory, whose windows use the lane's stream
    and its queue of writes. The lender also sets the shard's `claim`. Every use of a shard passes
    its claim first, so no other code needs to know that there is a worker.

    A transfer in flight is not waited for at the hand-over, in either direction. It goes along
    with the shard, and the side that receives it waits.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from zeroimpl.metrics.timeline import BackgroundFlight, Timeline
from zeroimpl.storage.window import CopyEngine

if TYPE_CHECKING:
    from zeroimpl.storage.disk import DiskStore, PendingWrites


class Lane:
    """Owns a stream, a `CopyEngine` and a queue of writes for each disk, all for one worker.

    It shares the staging pool and the swap files with the training thread.
    """

    def __init__(self, main: CopyEngine, timeline: Timeline) -> None:
        self.stream = main.device.new_stream()
        """The worker's current stream, which also runs its copies. It never waits for compute."""
        flights: Callable = partial(BackgroundFlight, timeline)
        self.copy_engine = CopyEngine(main.device, main.pool, main.staging, flights)
        self.copy_engine.inbound = self.copy_engine.outbound = self.stream
        self._disks: dict[DiskStore, DiskStore] = {}

    def disk(self, store: "DiskStore") -> "DiskStore":
        if store not in self._disks:
            self._disks = {**self._disks, store: store.for_another_thread(self.copy_engine)}
        return self._disks[store]

    def hand_back(self) -> list["PendingWrites"]:
        """Join the copies on the lane's stream, and return the writes that are still in flight."""
        self.copy_engine.settle()
        return [disk.pending_writes() for disk in self._disks.values()]

    def settle(self) -> None:
        """Finish the writes, so that their staging buffers go back to the pool."""
        for disk in self._disks.values():
            disk.settle()
