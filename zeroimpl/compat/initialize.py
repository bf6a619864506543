"""`initialize`, with DeepSpeed's arguments and results, and two helpers that its scripts use."""

import argparse
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, Dataset

from zeroimpl.compat.distributed import check_group_exists
from zeroimpl.config import Config, ConfigSource, load_config
from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.engine.data import check_loadable
from zeroimpl.engine.engine import ZeroEngine
from zeroimpl.engine.ranks import choose_ranks, join_default_group
from zeroimpl.engine.startup import OptimizerArgument
from zeroimpl.optim.sharded_optimizer import ShardedOptimizer
from zeroimpl.optim.zenflow import ZenFlowUpdater
from zeroimpl.parallel.ulysses.parallel_state import consecutive_group


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: OptimizerArgument = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: ConfigSource = None,
    mesh_param: Any = None,
    config_params: ConfigSource = None,
) -> tuple[ZeroEngine, ShardedOptimizer | None, DataLoader | None, Any]:
    """Build a `ZeroEngine`, and return (engine, optimizer, data loader, scheduler).

    The config is `config`, `config_params` or `args.deepspeed_config`. `distributed_port` is used
    where the launcher sets no MASTER_PORT. With `dist_init_required=False`, torch's process group
    must exist already. `mesh_param` is the engine's `device_mesh`, or the pair of the data-parallel
    size and the size of the sequence groups over which the script slices its batches.
    """
    if model is None:
        raise ValueError("initialize needs a model: initialize(model=model, config=config).")
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    given = [source for source in sources if source is not None]
    if not given or any(source != given[0] for source in given):
        raise ValueError(
            "Give the config in one of config, config_params and args.deepspeed_config."
        )
    if collate_fn is not None and training_data is None:
        raise ValueError("collate_fn is for the loader of training_data; pass both or neither.")
    check_group_exists(dist_init_required)
    group = join_default_group(device_for_this_rank(), Config(), distributed_port)
    mesh, mpu = _mesh_and_mpu(mesh_param, mpu)
    source = given[0]
    if training_data is not None:  # Fail now, before the engine has sharded the model.
        source = load_config(source)
        ranks = choose_ranks(None, mesh, mpu)
        sizes = ranks.settle(source).batch_sizes((ranks.group or group).size())
        check_loadable(training_data, sizes.micro)
    engine = ZeroEngine(
        model,
        source,
        optimizer=optimizer,
        lr_scheduler=lr_scheduler,
        model_parameters=model_parameters,
        device_mesh=mesh,
        mpu=mpu,
    )
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
        _tell_epoch_length(engine, len(engine.training_dataloader))
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _tell_epoch_length(engine: ZeroEngine, batches: int) -> None:
    """Give ZenFlow the steps in an epoch, unless the config has."""
    updater = engine._parts.stepper.updater if engine._parts.stepper else None
    if isinstance(updater, ZenFlowUpdater) and updater.steps_per_epoch is None:
        updater.steps_per_epoch = max(1, batches // engine.gradient_accumulation_steps())


def _mesh_and_mpu(mesh_param: Any, mpu: Any) -> tuple[DeviceMesh | None, Any]:
    """Accept a `DeviceMesh`, or DeepSpeed's pair of data-parallel and sequence-parallel sizes."""
    if not isinstance(mesh_param, tuple | list):
        return mesh_param, mpu
    if len(mesh_param) != 2 or mesh_param[0] * mesh_param[1] != dist.get_world_size():
        raise ValueError(
            f"mesh_param is {mesh_param}, but must be the data-parallel and the sequence-parallel "
            f"size, whose product is the number of ranks ({dist.get_world_size()})."
        )
    if mesh_param[1] == 1:
        return None, mpu
    if mpu is not None:
        raise ValueError("mesh_param and an mpu each name the sequence groups; pass one.")
    group = consecutive_group(mesh_param[1])
    return None, SimpleNamespace(get_sequence_parallel_group=lambda: group)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags from which `initialize(args=...)` and DeepSpeed's scripts take their setup."""
    flags = parser.add_argument_group("zeroimpl")
    flags.add_argument("--deepspeed", action="store_true", help="tell the script to use the engine")
    flags.add_argument("--deepspeed_config", help="the path of the JSON config")
    return parser


class RepeatingLoader:
    """An endless iterator that restarts a loader whenever it runs out."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
