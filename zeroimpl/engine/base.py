"""What all parts of `ZeroEngine` share.

The engine's counters and getters, under the names that DeepSpeed's users know.
"""

import operator
import os
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroimpl.config import BatchSizes
from zeroimpl.engine.startup import Parts
from zeroimpl.metrics.counters import Memory, Stats
from zeroimpl.optim.accumulation import Accumulation
from zeroimpl.optim.step import Stepper
from zeroimpl.sharding.plan import Plan
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.storage.shard import Content


class Base(nn.Module):
    module: nn.Module
    lr_scheduler: Any
    _parts: Parts
    _count: Accumulation

    def _live_runtime(self) -> Runtime:
        if self._parts.runtime.closed:
            raise RuntimeError(
                "This engine has been destroyed, or a newer one has taken over its model. Use the "
                "newer engine, or call engine.module."
            )
        return self._parts.runtime

    def _stepper(self) -> Stepper:
        self._live_runtime()
        if self._parts.stepper is None:
            raise RuntimeError(
                'This engine has no optimizer. Give the config an "optimizer" block, or pass '
                "optimizer= or model_parameters=."
            )
        return self._parts.stepper

    def _prepare_micro_batch(self) -> None:
        count = self._count
        at_boundary = count.at_boundary and count.managed
        self._parts.runtime.begin_micro_batch(at_boundary, count.sizes.accumulation)


class Getters(Base):
    @property
    def plan(self) -> Plan:
        """The units. Print it to see them."""
        return Plan(tuple(unit.plan for unit in self._parts.runtime.units.values()))

    def stats(self) -> Stats:
        """Return this rank's counts of collectives, bytes, gathered elements and seconds waited."""
        stats = deepcopy(self._parts.runtime.resources.stats)
        stats.votes = self._parts.runtime.passes.schedule.votes
        stats.wait_seconds.update(self._parts.runtime.passes.waited)
        return stats

    def memory(self) -> Memory:
        """Return the bytes of model state and of buffers that this rank holds."""
        resources = self._parts.runtime.resources
        stores, pool, stored = resources.stores, resources.pool, resources.stores.bytes()
        return Memory(
            weights=stored[Content.WEIGHTS],
            gradients=stored[Content.GRADIENTS],
            optimizer=stored[Content.MASTERS] + stored[Content.OPTIMIZER_STATE],
            buffers=pool.bytes + resources.comm.buffer_bytes,
            peak_buffers=pool.peak_bytes + resources.comm.buffer_bytes,
            on_host=stores.bytes("host").total(),
            on_disk=stores.bytes("disk").total(),
            staging=stores.staging.bytes,
            peak_staging=stores.staging.peak_bytes,
        )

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
        return self.world_size

    @property
    def mp_world_size(self) -> int:
        parallel = self._parts.model_parallel
        return 1 if parallel is None else parallel.passes.control.size

    @property
    def data_parallel_group(self) -> dist.ProcessGroup:
        return self._parts.runtime.passes.control.group

    # Progress

    @property
    def micro_steps(self) -> int:
        """Calls of `step`."""
        return self._count.micro_steps

    @property
    def global_steps(self) -> int:
        """Accumulation boundaries, skipped steps included."""
        return self._count.global_steps

    @global_steps.setter
    def global_steps(self, value: int) -> None:
        self._count.global_steps = operator.index(value)

    @property
    def skipped_steps(self) -> int:
        return self._count.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, value: int) -> None:
        self._count.skipped_steps = operator.index(value)

    @property
    def global_samples(self) -> int:
        """Samples trained on, if the config gives a batch size, and 0 otherwise."""
        return self._count.global_samples

    @global_samples.setter
    def global_samples(self, value: int) -> None:
        self._count.global_samples = operator.index(value)

    def was_step_applied(self) -> bool:
        """Say whether the last `step` changed the weights."""
        return self._count.step_applied

    def is_gradient_accumulation_boundary(self) -> bool:
        """Say whether the next `step` updates the weights."""
        return self._count.at_boundary

    def get_global_grad_norm(self) -> float | None:
        """Return the last step's norm: unscaled, before clipping, and inf if it was skipped."""
        return self._parts.stepper.grad_norm if self._parts.stepper else None

    def get_lr(self) -> list[float]:
        stepper = self._parts.stepper
        return [float(g["lr"]) for g in stepper.updater.optimizer.param_groups] if stepper else []

    # The config

    def train_batch_size(self) -> int | None:
        return self._count.sizes.total

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._count.sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._count.sizes.accumulation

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

    def _sizes_for(self, total: int) -> BatchSizes:
        micro = self._count.sizes.micro
        if micro is None:
            raise ValueError("To change the batch size, set train_micro_batch_size_per_gpu.")
        accumulation, rest = divmod(total, micro * self.world_size)
        if rest or accumulation < 1:
            raise ValueError(
                f"The batch size must be a positive multiple of {micro * self.world_size}: the "
                f"micro-batch of {micro} times {self.world_size} ranks. Got {total}."
            )
        return BatchSizes(total, micro, accumulation)
