"""Taking stock of an engine's memory, for a report or because it has run out."""

from collections import Counter
from contextlib import suppress

from zeroimpl.config import Config
from zeroimpl.device.device import process_memory
from zeroimpl.engine.capacity import Footprint
from zeroimpl.observe import memory
from zeroimpl.observe.memory import Holdings, Shortage, exhausted_side
from zeroimpl.runtime.runtime import Runtime
from zeroimpl.storage.shard import Content

_HOLDERS = {
    Content.WEIGHTS: memory.WEIGHTS,
    Content.GRADIENTS: memory.GRADIENTS,
    Content.MASTERS: memory.OPTIMIZER,
    Content.OPTIMIZER_STATE: memory.OPTIMIZER,
}


class Stock:
    def __init__(self, runtime: Runtime, config: Config, footprint: Footprint) -> None:
        self._runtime, self._config, self._footprint = runtime, config, footprint
        device = "host" if runtime.resources.device.is_host else "device"
        self._places = {"device": device, "host": "host", "disk": "disk"}

    def holdings(self) -> Holdings:
        resources = self._runtime.resources
        stores, device = resources.stores, self._places["device"]
        held = self._by_place([(kind, stores.bytes(kind)) for kind in self._places])
        held[device][memory.BUFFERS] = resources.pool.bytes + resources.mesh.buffer_bytes
        held["host"][memory.STAGING] = stores.staging.bytes
        in_use = {"host": process_memory(), device: resources.device.memory()}
        for place, usage in in_use.items():
            held[place][memory.REST] = max(0, usage.now - held[place].total())
        planned = self._by_place([(where.kind, sizes) for where, sizes in self._footprint.items()])
        return Holdings(held, planned)

    def explain(self, error: BaseException, phase: str) -> None:
        """If an error says that memory has run out, add a note on why."""
        with suppress(MemoryError, OSError):  # there may be none left even for this
            if side := exhausted_side(error):
                link = self._runtime.passes.link
                side = "host" if self._runtime.resources.device.is_host else side
                rank = link.global_ranks[link.rank]
                shortage = Shortage(side, phase, rank, link.size, self._config, self.holdings())
                shortage.annotate(error)

    def _by_place(self, stored: list[tuple[str, Counter[Content]]]) -> dict[str, Counter[str]]:
        places = {place: Counter[str]() for place in self._places}
        for kind, contents in stored:
            for content, nbytes in contents.items():
                places[self._places[kind]][_HOLDERS[content]] += nbytes
        return places
