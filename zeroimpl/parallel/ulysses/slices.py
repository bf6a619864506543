"""What an engine adds for a script that slices its batches itself. It leaves the model as it is."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.config import Config, ConfigError
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.default_group import shared_subgroup
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.monitor.monitor import Monitor
from zeroimpl.parallel.ulysses.attention import DistributedAttention, has_distributed_attention
from zeroimpl.parallel.ulysses.groups import Layout
from zeroimpl.parallel.ulysses.hugging_face import (
    attentions_of,
    registered_decoders,
    registered_group,
)
from zeroimpl.parallel.ulysses.loss import GroupLoss
from zeroimpl.parallel.ulysses.meetings import EngineLayers
from zeroimpl.parallel.ulysses.plain_backward import watch_plain_backwards
from zeroimpl.schedule.loss_factors import LossFactors
from zeroimpl.sharding.runtime import Runtime


class ScriptSlices:
    """Finds the attention layers that the script has split, and gives them model collectives.

    Making it checks them, and `apply` takes them over once there is a runtime.
    """

    loss: GroupLoss

    @classmethod
    def if_any(cls, model: nn.Module, mesh: Mesh, control: ControlGroup) -> "ScriptSlices | None":
        return cls(model, list(Layout.of(mesh, control).sequence)) if mesh.script_slices else None

    def __init__(self, model: nn.Module, own: list[int]) -> None:
        """`own` is this rank's sequence group, by the ranks' numbers in the whole job."""
        self._modules: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            if isinstance(module, DistributedAttention) and dist.get_world_size(module.spg) > 1:
                self._add({path: module}, module.spg, own)
        for decoder in registered_decoders(model):
            modules = {decoder.path: decoder.module, **attentions_of(decoder)}
            self._add(modules, registered_group(), own)

    def _add(
        self, modules: Mapping[str, nn.Module], group: dist.ProcessGroup | None, own: list[int]
    ) -> None:
        if (ranks := dist.get_process_group_ranks(group or dist.group.WORLD)) != own:
            raise ConfigError(
                f"sequence_parallel_size: {next(iter(modules)) or 'the model'} shares its tokens "
                f"among the ranks {ranks}, but the engine's sequence group is {own}; give both the "
                "same group, as by passing the mpu that it comes from"
            )
        self._modules.update(modules)

    def apply(self, runtime: Runtime, model: nn.Module, config: Config) -> None:
        """Call it on all ranks."""
        layout = Layout.of_engine(runtime)
        self._layers = EngineLayers(runtime, list(layout.sequence), self._modules.items())
        self.loss, self._stats = GroupLoss(runtime, config), runtime.resources.stats
        self._unwrapped = model if config.data_parallel_size and not self._modules else None
        """The model, until a backward, if only the config says that the script will wrap it."""
        runtime.other_hooks[model, "script's slices"] = self
        self._stop_watching = watch_plain_backwards(self.loss)
        for ranks in (layout.sequence, layout.data):  # now, so that one rank alone may ask for them
            shared_subgroup(ranks)

    def own_share(self, loss: Tensor, factors: LossFactors, monitor: Monitor) -> Tensor:
        """Call it before each `engine.backward`, which goes on with the loss that it returns."""
        model = None if self._stats.model_bytes else self._unwrapped
        if model is not None and not has_distributed_attention(model):
            raise ConfigError(
                f"sequence_parallel_size: the engine cannot slice {type(model).__name__}, and the "
                "script has not wrapped its attention in DistributedAttention either; if it has "
                "all-to-alls of its own, pass mesh_param in the place of data_parallel_size"
            )
        self._unwrapped = None
        return self.loss.own_share(loss, factors, monitor)

    def remove(self) -> None:
        self._layers.remove()
        self._stop_watching()
