"""The description of a job to estimate. It imports no torch, so that `--help` is quick."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from zeroimpl.config import Config
    from zeroimpl.tools.estimate.rates import Rates

Store = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Cluster:
    ranks: int
    nodes: int = 1
    on_gpus: bool = True
    device_memory: int | None = None
    """Bytes on each GPU. None is unknown."""
    host_memory: int | None = None
    """Bytes on each node, as is `disk_space`."""
    disk_space: int | None = None

    @property
    def per_node(self) -> int:
        return self.ranks // self.nodes

    @property
    def has_limits(self) -> bool:
        return any((self.device_memory, self.host_memory, self.disk_space))

    def __str__(self) -> str:
        ranks = f"{self.ranks} {'GPU' if self.on_gpus else 'CPU rank'}{'s' * (self.ranks > 1)}"
        return f"{ranks} in {self.nodes} node{'s' * (self.nodes > 1)}"


@dataclass(frozen=True)
class EstimateJob:
    cluster: Cluster
    base: dict[str, Any] = field(default_factory=dict)
    """The config. Each setting replaces its stage and its stores."""
    sequence_length: int | None = None
    checkpointing: bool = False
    optimizer: str | None = None
    """The full name of a class that the script passes, in place of the config's optimizer."""
    rates: "Rates | None" = None
    """Without them, no time is predicted."""

    def offloads_checkpoints(self, config: "Config") -> bool:
        """A CPU rank saves nothing by it."""
        wanted = self.checkpointing and config.activation_checkpointing.cpu_checkpointing
        return wanted and self.cluster.on_gpus


class Setting(NamedTuple):
    """A stage, and the stores of the optimizer's state and of the weights."""

    stage: int
    optimizer: Store = "device"
    weights: Store = "device"
    experts: int | None = None
    """The ranks across which experts are split, if that is not left to the config."""

    def __str__(self) -> str:
        if self.experts is not None:
            return f"{self._replace(experts=None)}, experts split {self.experts} ways"
        if self.optimizer == "device":
            return f"stage {self.stage}"
        if self.weights == self.optimizer:
            return f"stage {self.stage}, all on {self.weights}"
        weights = "" if self.weights == "device" else f", weights on {self.weights}"
        return f"stage {self.stage}, optimizer on {self.optimizer}{weights}"


def settings_for(cluster: Cluster) -> list[Setting]:
    """List the settings, from the fastest to the leanest. CPU ranks have no separate host store."""
    settings = [Setting(stage) for stage in range(4)]
    if cluster.on_gpus:
        settings += [*(Setting(stage, "host") for stage in (1, 2, 3)), Setting(3, "host", "host")]
    nearer: Store = "host" if cluster.on_gpus else "device"
    settings += [Setting(1, "disk"), Setting(2, "disk"), Setting(3, "disk", nearer)]
    return [*settings, Setting(3, "disk", "disk")]
