"""A `Runtime` whose peers are pretended, on which the engine's own split layers can run."""

from collections.abc import Callable

from zeroimpl.config import Config
from zeroimpl.distributed.topology import Topology
from zeroimpl.engine.simulation import fakes
from zeroimpl.metrics.timeline import Flight
from zeroimpl.sharding.runtime import Runtime


class PretendedRanks:
    """The first of so many ranks. Its collectives send nothing, as if all ranks did the same.

    Keep it while the model runs. Set `on_send`, which gets each collective's name and bytes.
    """

    def __init__(self, ranks: int, config: Config) -> None:
        self.on_send: Callable[[str, int], None] = lambda name, nbytes: None
        topology = Topology(config, 0, [0] * ranks, ring=True)
        self.mesh = topology.mesh
        device = fakes.FakeDevice(is_host=False)  # so that no expert is lent: see Note [Loans]
        self.runtime = Runtime(fakes.fake_passes(ranks), device, config, topology)
        comm = self.runtime.resources.comm
        self._flights, comm.flights = comm.flights, self._flight

    def _flight(self, kind: str, name: str, nbytes: int) -> Flight:
        """Name "sending tokens to h.3" as a part of its block: "h.3.sending tokens to"."""
        action, _, path = name.rpartition(" ")
        self.on_send(f"{path}.{action}", nbytes)
        return self._flights(kind, name, nbytes)
