"""The contestants that save and load. Each shards a model fully and trains it in fp32 by AdamW."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.training.contestants import DEEPSPEED_TUNED

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": ADAMW},
    "zero_optimization": {"stage": 3},
}

Wait = Callable[[], object]


class Saver(ABC):
    start_save: Callable[[Path], Wait] | None = None
    """Takes a snapshot, and returns the function that waits until it is written."""

    @abstractmethod
    def step(self, x: torch.Tensor) -> float:
        """Train, and return this rank's loss."""

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> None: ...


class Engine(Saver):
    engine: Any

    def step(self, x: torch.Tensor) -> float:
        self.engine.backward(loss := (self.engine(x) - x.flip(-1)).square().mean())
        self.engine.step()
        return loss.item()

    def save(self, path: Path) -> None:
        self.engine.save_checkpoint(str(path))

    def load(self, path: Path) -> None:
        self.engine.load_checkpoint(str(path))


class Zeroimpl(Engine):
    def __init__(self, model: nn.Module, config: dict[str, Any] = CONFIG) -> None:
        import zeroimpl

        self.engine = zeroimpl.ZeroEngine(model, config)

    def start_save(self, path: Path) -> Wait:
        self.engine.save_checkpoint(path, async_save=True)
        return self.engine.wait_for_checkpoint


class DeepSpeed(Engine):
    """Two of its writers are left out.

    The `fast` one does not start on CPU ranks with default settings. The `decoupled` one takes no
    snapshot, so the next update waits for all of the save.
    """

    def __init__(self, model: nn.Module, **more: Any) -> None:
        import deepspeed

        deepspeed.init_distributed(dist.get_backend())
        config = CONFIG | more | {"zero_optimization": {"stage": 3, **DEEPSPEED_TUNED}}
        self.engine, *_ = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )


class Dcp(Saver):
    """FSDP2 with torch.distributed.checkpoint. All saves share a stager, for its buffers."""

    def __init__(self, model: nn.Module) -> None:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint import staging, state_dict
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        self._dcp, self._state_dict, self._model = checkpoint, state_dict, model
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
        self._group = (
            dist.new_group()
        )  # for the saving thread, whose collectives overlap training's
        self._stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))

    def step(self, x: torch.Tensor) -> float:
        (loss := (self._model(x) - x.flip(-1)).square().mean()).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def save(self, path: Path) -> None:
        self._dcp.save(self._state(), storage_writer=self._writer(path))

    def start_save(self, path: Path) -> Wait:
        return self._dcp.async_save(
            self._state(),
            storage_writer=self._writer(path),
            process_group=self._group,
            async_stager=self._stager,
        ).result

    def load(self, path: Path) -> None:
        self._dcp.load(state := self._state(), checkpoint_id=path)
        self._state_dict.set_state_dict(self._model, self._optimizer, **state)

    def _state(self) -> dict[str, Any]:
        model, optimizer = self._state_dict.get_state_dict(self._model, self._optimizer)
        return {"model_state_dict": model, "optim_state_dict": optimizer}

    def _writer(self, path: Path) -> Any:
        return self._dcp.FileSystemWriter(path, thread_count=4)


@dataclass(frozen=True)
class Contestant:
    title: str
    prepare: Callable[[nn.Module], Saver]
    package: str


UNZIPPED = {"checkpoint": {"checkpoint_serialization": False}}  # and so without checksums

SAVERS = {
    "zeroimpl": Contestant("zeroimpl", Zeroimpl, "zeroimpl"),
    "deepspeed": Contestant("DeepSpeed", DeepSpeed, "deepspeed"),
    "deepspeed-unzipped": Contestant(
        "DeepSpeed, unzipped", partial(DeepSpeed, **UNZIPPED), "deepspeed"
    ),
    "dcp": Contestant("torch.distributed.checkpoint", Dcp, "torch"),
}
