"""The attributes and methods that scripts written for DeepSpeed expect of an engine."""

import operator
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from zeroimpl.config import BatchSizes
from zeroimpl.distributed.default_group import shared_subgroup
from zeroimpl.engine import weights
from zeroimpl.engine.base import EngineBase
from zeroimpl.engine.data import ROUTES, Loader, Loaders, check_loadable
from zeroimpl.parallel.ulysses.groups import Layout


class DeepSpeedMethods(EngineBase):
    """A part of `ZeroEngine`. Each name means what it does in DeepSpeed."""

    training_dataloader: DataLoader | None
    _loaders: Loaders

    # Ranks

    @property
    def device(self) -> torch.device:
        return self._parts.runtime.resources.device.where

    @property
    def global_rank(self) -> int:
        control = self._parts.runtime.passes.control
        return control.global_ranks[control.rank]

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.device.index or 0))

    @property
    def world_size(self) -> int:
        """The number of ranks that this engine spans."""
        return self._parts.runtime.passes.control.size

    @property
    def dp_world_size(self) -> int:
        """The number of different batches that the ranks work on at once."""
        return self._parts.runtime.resources.comm.topology.mesh.data_size

    @property
    def dp_rank(self) -> int:
        """Which of those is this rank's. The ranks of a sequence group have the same."""
        runtime = self._parts.runtime
        return runtime.resources.comm.topology.mesh.data_rank(runtime.passes.control.rank)

    @property
    def sequence_parallel_size(self) -> int:
        return self.world_size // self.dp_world_size

    @property
    def mp_world_size(self) -> int:
        parallel = self._parts.model_parallel
        return 1 if parallel is None else parallel.passes.control.size

    @property
    def data_parallel_group(self) -> dist.ProcessGroup:
        """With sequence groups, the ranks that have the same slice of the other batches."""
        if self.sequence_parallel_size == 1:
            return self.seq_data_parallel_group
        return shared_subgroup(Layout.of_engine(self._parts.runtime).data)

    @property
    def seq_data_parallel_group(self) -> dist.ProcessGroup:
        """All ranks of this engine."""
        return self._parts.runtime.passes.control.group

    @property
    def seq_dp_world_size(self) -> int:
        return self.world_size

    @property
    def seq_parallel_group(self) -> dist.ProcessGroup:
        """The ranks that share this rank's batch. If the engine slices, all must ask at first."""
        return shared_subgroup(Layout.of_engine(self._parts.runtime).sequence)

    def get_sequence_parallel_group(self) -> dist.ProcessGroup:
        return self.seq_parallel_group

    # Progress

    @property
    def micro_steps(self) -> int:
        """Calls of `step`."""
        return self._progress.micro_steps

    @property
    def global_steps(self) -> int:
        """Accumulation boundaries, skipped steps included."""
        return self._progress.global_steps

    @global_steps.setter
    def global_steps(self, value: int) -> None:
        self._progress.global_steps = operator.index(value)

    @property
    def skipped_steps(self) -> int:
        return self._progress.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, value: int) -> None:
        self._progress.skipped_steps = operator.index(value)

    @property
    def global_samples(self) -> int:
        """Samples trained on, if the config gives a batch size, and 0 otherwise."""
        return self._progress.global_samples

    @global_samples.setter
    def global_samples(self, value: int) -> None:
        self._progress.global_samples = operator.index(value)

    def was_step_applied(self) -> bool:
        """Say whether the last `step` changed the weights."""
        return self._progress.step_applied

    def is_gradient_accumulation_boundary(self) -> bool:
        """Say whether the next `step` updates the weights."""
        return self._progress.at_boundary

    def get_global_grad_norm(self) -> float | None:
        """Return the last step's norm: unscaled, before clipping, and inf if it was skipped."""
        return self._parts.stepper.grad_norm if self._parts.stepper else None

    def get_lr(self) -> list[float]:
        stepper = self._parts.stepper
        return [float(g["lr"]) for g in stepper.updater.optimizer.param_groups] if stepper else []

    # The config

    def train_batch_size(self) -> int | None:
        return self._progress.sizes.total

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._progress.sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._progress.sizes.accumulation

    def gradient_clipping(self) -> float:
        return self._parts.config.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._parts.config.zero_optimization.stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def steps_per_print(self) -> int | None:
        return self._parts.config.steps_per_print or None

    def wall_clock_breakdown(self) -> bool:
        return self._parts.config.wall_clock_breakdown

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._parts.config.zero_optimization.gather_16bit_weights_on_model_save

    def fp16_enabled(self) -> bool:
        return self._parts.config.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._parts.config.bf16.enabled

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Any = None, **options: Any
    ) -> None:
        """Compile the model in place, with `torch.compile`'s options, also given as one dict."""
        self.get_submodule("module").compile(
            **{"backend": backend, **(compile_kwargs or {}), **options}
        )

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of accumulation steps, so that they make up this batch size."""
        micro = self._progress.sizes.micro
        if micro is None:
            raise ValueError("To change the batch size, set train_micro_batch_size_per_gpu.")
        accumulation, rest = divmod(train_batch_size, micro * self.dp_world_size)
        if rest or accumulation < 1:
            raise ValueError(
                f"The batch size must be a positive multiple of {micro * self.dp_world_size}: the "
                f"micro-batch of {micro} times {self.dp_world_size} data-parallel ranks. "
                f"Got {train_batch_size}."
            )
        self._progress.sizes = BatchSizes(train_batch_size, micro, accumulation)
        self._progress.window_start = self._progress.micro_steps
        self._prepare_micro_batch()

    # Data and whole weights

    def deepspeed_io(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Iterable[int] | None = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader:
        """Return a loader of this rank's share of a dataset. A sequence group has one share.

        Args:
            route: "train" and "encode" shuffle anew in each epoch, and checkpoints keep the
                position. "eval" and "predict" go through the dataset in order.
            pin_memory: pin the batches, if the engine is on an accelerator.
            data_sampler: this rank's indices, in place of the route's. Its position is not saved.
            collate_fn: by default, the one that `initialize` was given.
            num_local_io_workers: worker processes; by default none.
        """
        if route not in ROUTES:
            raise ValueError(
                f"route must be one of {ROUTES}, not {route!r}. Pass collate_fn by keyword."
            )
        rank, size, training = self.dp_rank, self.dp_world_size, self.training_dataloader
        options: dict[str, Any] = {
            "batch_size": check_loadable(dataset, batch_size or self._progress.sizes.micro),
            "collate_fn": collate_fn or (None if training is None else training.collate_fn),
            "drop_last": self._parts.config.dataloader_drop_last,
            "num_workers": num_local_io_workers or 0,
            "pin_memory": pin_memory and self.device.type != "cpu",
        }
        if data_sampler is None and route in ("eval", "predict"):
            data_sampler = DistributedSampler(dataset, size, rank, shuffle=False)
        if data_sampler is not None:
            return DataLoader(dataset, sampler=data_sampler, **options)
        return self._loaders.add(Loader(dataset, rank, size, **options))

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        self._prepare_export()
        first = self._parts.runtime.passes.control.rank == 0
        state = weights.full_state_dict(self.module, first, exclude_frozen_parameters)
        return state if first else None

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        if hasattr(self.module, "peft_config"):
            # OpenRLHF goes on to save the adapters on rank 0, while the others wait in a barrier.
            weights.gather_trainable_until_next_pass(self._parts.runtime)
        return state
