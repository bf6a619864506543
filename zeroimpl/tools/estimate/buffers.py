"""The pools and the windows of `storage`, as sizes with no memory behind them."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from zeroimpl.storage.disk import whole_blocks
from zeroimpl.storage.placement import Location
from zeroimpl.storage.pool import LARGE, PATIENCE, SPARE_BLOCKS, SPARE_FACTOR
from zeroimpl.storage.window import MOST_LEAVING


@dataclass(eq=False)
class Block:
    size: int
    idle_since: int = 0


class Pool:
    def __init__(self, lean: bool, staging: bool = False) -> None:
        self._lean, self._staging = lean, staging
        self._spare: list[Block] = []
        self._largest = self._idle = self._loans = self._most_lent = 0
        self.bytes = self.peak = 0

    def take(self, nbytes: int) -> Block:
        fitting = [b for b in self._spare if nbytes <= b.size <= 2 * nbytes]
        if fitting:
            self._drop(block := min(fitting, key=lambda b: b.size))
        else:
            block = Block(nbytes)
        self.bytes += block.size
        self.peak, self._largest = max(self.peak, self.bytes), max(self._largest, block.size)
        self._loans += 1
        for spare in list(self._spare) if self._lean else ():
            if spare.size >= LARGE and self._loans - spare.idle_since > PATIENCE:
                self._drop(spare)
        self._most_lent = max(self._most_lent, self.bytes - self._idle)
        return block

    def give(self, block: Block) -> None:
        block.idle_since = self._loans
        self._spare.append(block)
        self._idle += block.size
        room = 2 * self._most_lent if self._staging else SPARE_FACTOR * self._largest
        while self._idle > room or (len(self._spare) > SPARE_BLOCKS and not self._staging):
            self._drop(self._spare[0])

    def _drop(self, block: Block) -> None:
        self._spare.remove(block)
        self.bytes -= block.size
        self._idle -= block.size


class Use(NamedTuple):
    """A use of a shard, or of a run of one."""

    where: Location
    nbytes: int
    on_host: bool
    reads: bool
    writes: bool


class FakeWindow(NamedTuple):
    use: Use
    staged: Block | None
    crossing: Block | None


class Windows:
    """It takes every write to stay on its way for as long as it may."""

    def __init__(self, on_gpu: bool, has_disk: bool, write_behind: int) -> None:
        lean = has_disk and not on_gpu
        self.pool, self.staging = Pool(lean), Pool(lean, staging=True)
        self._on_gpu, self._write_behind = on_gpu, write_behind
        self._leaving: deque[FakeWindow] = deque()
        self._writes: deque[Block] = deque()
        self.moved: Counter[str] = Counter()

    def crosses(self, use: Use) -> bool:
        return self._on_gpu and use.on_host == (use.where.kind == "device")

    def count(self, use: Use) -> None:
        if use.where.kind == "disk":
            self.moved["disk_read"] += use.reads * whole_blocks(use.nbytes)
            self.moved["disk_written"] += use.writes * whole_blocks(use.nbytes)
        if self.crosses(use):
            self.moved["host"] += (use.reads + use.writes) * use.nbytes

    def stage(self, use: Use) -> Block | None:
        return self.staging.take(whole_blocks(use.nbytes)) if use.where.kind == "disk" else None

    def open(self, use: Use) -> FakeWindow:
        crossing = self._side(use).take(use.nbytes) if self.crosses(use) else None
        return FakeWindow(use, self.stage(use), crossing)

    def close(self, window: FakeWindow) -> None:
        if window.crossing and window.use.writes:
            self._leaving.append(window)
            if len(self._leaving) > MOST_LEAVING:
                self._finish(self._leaving.popleft())
        else:
            self._finish(window)

    def join_copies(self) -> None:
        while self._leaving:
            self._finish(self._leaving.popleft())

    def settle(self) -> None:
        self.join_copies()
        while self._writes:
            self.staging.give(self._writes.popleft())

    def _side(self, use: Use) -> Pool:
        return self.staging if use.on_host else self.pool

    def _finish(self, window: FakeWindow) -> None:
        if window.staged and window.use.writes:
            while sum(block.size for block in self._writes) > self._write_behind:
                self.staging.give(self._writes.popleft())
            self._writes.append(window.staged)
        elif window.staged:
            self.staging.give(window.staged)
        if window.crossing:
            self._side(window.use).give(window.crossing)
