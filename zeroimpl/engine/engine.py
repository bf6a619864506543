"""`ZeroEngine`: forward, backward, step."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from zeroimpl.activations.settings import hook_checkpointing
from zeroimpl.checkpoint.baseline import take_baselines
from zeroimpl.checkpoint.interrupted_update import guard_state_dicts
from zeroimpl.config import ConfigSource, read_config
from zeroimpl.engine import weights
from zeroimpl.engine.buffers import broadcast_buffers, hook_sync_batch_norms
from zeroimpl.engine.checkpoints import CheckpointMethods
from zeroimpl.engine.data import cast_inputs
from zeroimpl.engine.deepspeed_api import DeepSpeedMethods
from zeroimpl.engine.new_parameters import NewParameters
from zeroimpl.engine.ranks import choose_ranks
from zeroimpl.engine.startup import EngineArguments, OptimizerArgument, start
from zeroimpl.metrics.counters import Memory, Stats
from zeroimpl.optim.accumulation import Accumulation
from zeroimpl.optim.factory import step_scheduler
from zeroimpl.optim.sharded_optimizer import ShardedOptimizer
from zeroimpl.optim.step import Arrival
from zeroimpl.rollout.buckets import BUCKET_BYTES, weight_buckets
from zeroimpl.rollout.generation import Generation
from zeroimpl.schedule.passes import PassManager
from zeroimpl.schedule.schedule import IDLE
from zeroimpl.sharding import call_scope, offloading
from zeroimpl.sharding.extensions import NONE, Extensions
from zeroimpl.sharding.plan import Plan
from zeroimpl.storage.shard import Content
from zeroimpl.torch_private import uncompiled, uncompiled_itself

_engines: weakref.WeakValueDictionary[tuple[PassManager, str], "ZeroEngine"]
_engines = weakref.WeakValueDictionary()
"""By the purpose of their step's barrier, so that a rank that is idle in `join` finds them."""


class ZeroEngine(DeepSpeedMethods, CheckpointMethods):
    """Trains `model` with its optimizer state, gradients and parameters split over ranks.

        engine = ZeroEngine(model, {"zero_optimization": {"stage": 3}}, optimizer=optimizer)
        loss = engine(batch)
        engine.backward(loss)
        engine.step()

    Build it on every rank. All ranks start from rank 0's weights and buffers. Attributes that the
    engine lacks are looked up on the model, which is `engine.module`.

    Args:
        model: any module. It is changed in place, and its parameters keep their identity.
        config: a dict or the path of a JSON file, with DeepSpeed's keys.
        optimizer: any in docs/guides/optimizers.md, a list of them, or a function of the
            parameters to build it.
            It wins over the config's block. With neither, `model_parameters` get fused AdamW; with
            none of the three, the engine only runs the model.
        lr_scheduler: a scheduler, or a function that builds one from the optimizer. The engine
            steps it after each update.
        model_parameters: the parameters or groups to build the optimizer from; by default, all.
        process_group: the ranks to spread over. By default the engine adopts torch's default
            group, makes one under `torchrun`, or runs alone.
        device_mesh: those ranks as a mesh. With two dimensions, they are (replicate, shard).
            One more, named "expert" or "ep", chooses the ranks across which experts are split.
            One named "sequence" or "sp" chooses those over which the script slices its batches.
        mpu: those ranks as Megatron's `get_data_parallel_group()` gives them. Its
            `get_expert_model_parallel_group()`, if it has one, chooses those of the experts, and
            its `get_sequence_parallel_group()` those over which the script slices its batches.
        extensions: your own plan, prefetch policy, codecs or store; see docs/guides/extending.md.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ConfigSource = None,
        *,
        optimizer: OptimizerArgument = None,
        lr_scheduler: Any = None,
        model_parameters: Iterable[Any] | None = None,
        process_group: dist.ProcessGroup | None = None,
        device_mesh: DeviceMesh | None = None,
        mpu: Any = None,
        extensions: Extensions | None = None,
    ) -> None:
        super().__init__()
        extensions = NONE if extensions is None else extensions
        arguments = EngineArguments(
            model, config, optimizer, lr_scheduler, model_parameters, extensions
        )
        self._parts = parts = start(arguments, choose_ranks(process_group, device_mesh, mpu))
        self._progress = Accumulation(parts.sizes, parts.config.managed_gradient_accumulation)
        self.module, self.training = model, model.training
        self.config = read_config(parts.config)
        self.optimizer = ShardedOptimizer(parts.stepper) if parts.stepper else None
        self.lr_scheduler = parts.lr_scheduler
        self.training_dataloader: DataLoader | None = None
        """The loader that `initialize` has made of its `training_data`."""
        if parts.stepper is not None:
            _engines[parts.runtime.passes, parts.stepper.purpose] = self
            guard_state_dicts(parts.stepper, model)
        self._new_parameters = NewParameters(model, parts.runtime.resources.device.where)
        take_baselines(parts.runtime, parts.stepper)
        self._generation = Generation(parts.runtime, model, parts.config)
        hook_sync_batch_norms(model, parts.runtime)
        hook_checkpointing(model, parts.config.activation_checkpointing, parts.runtime)
        parts.runtime.after_dropped_step = weakref.WeakMethod(self._restart_step)
        self._prepare_micro_batch()
        parts.tracer.follow_config()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            raise AttributeError(
                f"ZeroEngine has no {name!r}, nor has its model: {error}"
            ) from error

    # A training step

    @uncompiled_itself
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model. Hooks on its modules gather and release the weights."""
        parts, depth = self._parts, len(call_scope.running)
        self._live_runtime()
        self._shard_new_parameters(after_forward=False, shard=torch.is_grad_enabled())
        if parts.config.fp16.enabled and parts.config.fp16.auto_cast:
            args, kwargs = cast_inputs((args, kwargs), torch.float16)
        dtype = parts.autocast_dtype
        try:
            with (
                parts.monitor.forward,
                torch.autocast(self.device.type, dtype) if dtype else nullcontext(),
            ):
                return parts.monitor.runner(self.module)(*args, **kwargs)
        finally:
            call_scope.unwind(depth)
            self._shard_new_parameters(after_forward=True, shard=False)

    @uncompiled
    def backward(
        self,
        loss: Tensor,
        retain_graph: bool | None = None,
        scale_wrt_gas: bool = True,
        *,
        weight: float | Tensor | None = None,
    ) -> Tensor:
        """Add the gradient of `loss` to those of this step, and return the loss as it counts.

        Args:
            scale_wrt_gas: divide the loss by the number of accumulation steps.
            weight: how much a mean loss counts, such as its number of tokens. The step then uses
                the weighted mean over all ranks and micro-batches.
        """
        runtime = self._stepper().runtime
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ValueError(f"backward needs a tensor of one element, but got {found}.")
        self._shard_new_parameters(after_forward=True, shard=True)
        factors = runtime.loss_factors(self._checked_weight(weight), scale_wrt_gas)
        own, monitor = loss, self._parts.monitor
        if (slices := self._parts.slices) is None:
            monitor.note_loss(loss, factors)
        else:
            own = slices.own_share(loss, factors, monitor)
        with monitor.backward:
            runtime.backward(own, factors, retain_graph)
        batches = self._progress.sizes.accumulation
        return loss * (1 / batches) if scale_wrt_gas and weight is None and batches > 1 else loss

    @uncompiled
    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. At a boundary, update, and step the scheduler with `lr_kwargs`."""
        stepper, progress = self._stepper(), self._progress
        progress.step_applied = self._loaders.just_loaded = False
        if progress.at_boundary:
            with self._parts.monitor.step:
                stepper.step(progress.micro_steps)
            self._after_update(lr_kwargs)
        stepper.runtime.access.end_micro_batch(updated=progress.at_boundary)
        progress.micro_steps += 1
        self._prepare_micro_batch()
        self._leave_if_asked()

    @uncompiled
    def wait_for_update(self) -> None:
        """Wait until the last update has ended, and raise if it has failed. Call it on all ranks.

        Whatever uses the weights or the optimizer's state waits by itself, so only a stopwatch
        needs this.
        """
        stepper = self._parts.stepper
        if stepper is not None and (stepper.overlap is not None or stepper.updater.has_worker):
            stepper.wait()
            if stepper.runtime.failure is None:
                stepper.runtime.passes.barrier("engine.wait_for_update()")

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard all gradients, also those of parameters that another optimizer trains."""
        self._parts.runtime.access.zero_grad(set_to_none, untrained_too=True)

    @uncompiled
    def scale(self, loss: Tensor) -> Tensor:
        """Multiply a loss by the loss scale, for `engine.scale(loss).backward()` in fp16."""
        return self._stepper().runtime.scaled(loss)

    # Accumulation

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients on this rank, at full size, until a backward outside or the step.

        At stages 1 to 3, a sum of 16-bit gradients is still reduced in every 8th backward.
        """
        with self._live_runtime().no_sync():
            yield

    @contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Reduce the gradients of all backwards inside once, on leaving."""
        with self.no_sync():
            yield
        if not self._parts.runtime.reducer.holds_back:
            self._parts.runtime.flush()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Say whether `step` updates the weights, from now until this is called again."""
        if not self._progress.managed:
            raise RuntimeError(
                "With managed_gradient_accumulation false, every step() is a boundary. Call step() "
                "only when you want an update, or remove that key."
            )
        self._progress.forced_boundary = bool(is_boundary)
        self._prepare_micro_batch()

    # Ranks that differ

    @uncompiled
    def fence(self) -> None:
        """Wait for all ranks, serving their gathers. Call it before a collective of your own."""
        self._live_runtime().passes.barrier("engine.fence()")

    @contextmanager
    def join(self) -> Iterator[None]:
        """Let ranks run different numbers of batches inside.

        A rank that has finished serves the others and updates its shards in their steps. It counts
        as a gradient of zero in an average over all ranks, unless `backward` is given weights.
        """
        passes = self._live_runtime().passes
        yield
        while (barrier := passes.barrier(IDLE))[0] != IDLE:
            purpose, messages = barrier
            _engines[passes, purpose]._step_while_idle(messages)
        self._progress.micro_steps = max(passes.control.exchange(self._progress.micro_steps))
        self._prepare_micro_batch()

    # Whole weights

    def named_full_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight whole, gathering a unit at a time. Consume it on every rank."""
        self._prepare_export()
        return weights.named_full_parameters(self.module)

    def full_state_dict(self) -> dict[str, Any]:
        """Return the model's whole state dict, in host memory. Call it on every rank."""
        self._prepare_export()
        return weights.full_state_dict(self.module, keep=True)

    def lerp_(self, source: "ZeroEngine", weight: float) -> None:
        """Move these weights towards `source`'s by `weight`, for an EMA or a reference model."""
        self._reconcile()
        source._prepare_export()
        weights.lerp(self._live_runtime(), self.module, source.module, weight)

    # Rollouts

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model's `generate` inside `generating`."""
        method = self.__getattr__("generate")
        if self._parts.runtime.closed:  # the model is whole again, or a newer engine's
            return method(*args, **kwargs)
        return self._generation.generate(self.module, method, *args, **kwargs)

    def generating(self) -> AbstractContextManager[None]:
        """Keep as many weights gathered as fit, for a loop of forwards without gradients.

        Ranks may make different numbers of forwards. On leaving, each waits for the others.
        """
        self._live_runtime()
        return self._generation.running()

    def weight_buckets(
        self,
        dtype: torch.dtype | None = None,
        bucket_bytes: int = BUCKET_BYTES,
        skip_frozen: bool = False,
    ) -> Iterator[list[tuple[str, Tensor]]]:
        """Yield lists of whole weights for an inference server. Consume it on every rank.

        They have the names and shapes of a Hugging Face checkpoint, are dequantized, and have LoRA
        merged. Each list is emptied when the next is asked for.

        Args:
            dtype: for the floating-point parameters. By default each keeps its own.
            bucket_bytes: the extra memory to use, unless a single weight needs more.
            skip_frozen: leave out the weights that training cannot change.
        """
        runtime = self._live_runtime()
        buckets = weight_buckets(runtime, self.module, dtype, bucket_bytes, skip_frozen)
        self._prepare_export()
        return buckets

    # Lending the device's memory

    def offload_states(
        self,
        include: offloading.Kinds = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move the state that is on the device to the host, until `reload_states`.

        Args:
            include: which kinds, as `OffloadStateTypeEnum` or by name. None is all.
        """
        offloading.offload_states(self._live_runtime(), include, device, pin_memory, non_blocking)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back to the device all that `offload_states` has moved."""
        offloading.reload_states(self._live_runtime(), non_blocking)

    # Watching and ending

    @property
    def plan(self) -> Plan:
        """The units. Print it to see them."""
        return Plan(tuple(unit.plan for unit in self._parts.runtime.units.values()))

    def stats(self) -> Stats:
        """Return this rank's counts of collectives, bytes, gathered elements and seconds waited.

        It waits for this rank's part of an overlapped update, so that it counts whole steps.
        """
        if (stepper := self._parts.stepper) is not None and stepper.overlap is not None:
            stepper.overlap.wait_for_worker()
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
            on_host=(host := stores.bytes("host")).total() - host[Content.SPARE],
            on_disk=(disk := stores.bytes("disk")).total() - disk[Content.SPARE],
            staging=stores.staging.bytes,
            peak_staging=stores.staging.peak_bytes,
            spare=stored[Content.SPARE],
        )

    def expert_load(self) -> dict[str, Tensor]:
        """Return, for each layer of split experts, the tokens that each has got in the last step.

        The counts are sums over all ranks and micro-batches, without evaluations. They are in host
        memory, and the same on every rank. One rank may call this alone.
        """
        counts = self._parts.runtime.expert_load.by_layer()
        return {path: torch.tensor(tokens, device="cpu") for path, tokens in counts.items()}

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Record what all ranks do inside the block, into one file. Use it on every rank."""
        self._live_runtime()
        return self._parts.tracer.recording(Path(path))

    def empty_partition_cache(self) -> None:
        """Release the units that are kept for reuse, and free the idle buffers."""
        runtime = self._live_runtime()
        runtime.gatherer.release_all()
        runtime.free_buffers()

    def destroy(self) -> None:
        """Give the model back, whole and plain, in its training dtype. Call it on every rank."""
        self.wait_for_checkpoint()
        runtime = self._parts.runtime
        if not runtime.closed:
            call_scope.unwind()
            runtime.passes.recover()
            self.wait_for_update()
            runtime.access.discard()
            if not runtime.weights_lost:
                self._reconcile()
                runtime.restore(self._parts.original_devices)
                for tensor, device in self._parts.original_devices.items():
                    tensor.data = tensor.data.to(device)  # buffers, which are in no unit
            runtime.close()
        self._parts.monitor.close()
        self._parts.tracer.close()
        if self.optimizer is not None:
            self.optimizer._detach()
        self._parts.stepper = self.optimizer = self.lr_scheduler = self._parts.lr_scheduler = None

    @uncompiled
    def _shard_new_parameters(self, after_forward: bool, shard: bool) -> None:
        """Look for parameters that have been added to the model, and perhaps `shard` them.

        Sharding needs all ranks. One rank may evaluate alone, so only a call that trains does it.
        """
        if (stepper := self._parts.stepper) is not None and not stepper.runtime.in_pass():
            self._new_parameters.scan(after_forward)
            if shard:
                stepper.groups.shard_unknown(self._new_parameters.take())

    def _checked_weight(self, weight: float | Tensor | None) -> float | None:
        runtime = self._parts.runtime
        if runtime.access.had_loss and (weight is None) != (runtime.reducer.weight is None):
            raise ValueError("Give a weight to every backward of a step, or to none.")
        if weight is not None and not (math.isfinite(weight) and weight >= 0):
            raise ValueError(f"The weight of a loss must be finite and at least 0, not {weight}.")
        return None if weight is None else float(weight)

    def _after_update(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Count the update, step the learning-rate scheduler, and report."""
        parts, stepper, progress = self._parts, self._stepper(), self._progress
        progress.count_update(stepper.overflow, stepper.backwards // self.sequence_parallel_size)
        loco = parts.config.zero_optimization.zeropp_loco_param
        if loco is not None and (stepper.overflow or progress.global_steps % loco.reset_T == 0):
            parts.runtime.reducer.forget_errors()
        if self.optimizer is not None:
            self.optimizer._note_step()
        if self.lr_scheduler is not None and not stepper.overflow:
            step_scheduler(self.lr_scheduler, lr_kwargs, progress.sizes.total)
        if parts.config.zeroimpl.broadcast_buffers:
            parts.runtime.passes.barrier(stepper.purpose)
            broadcast_buffers(self.module, parts.runtime, stepper.first_active_rank)
        parts.monitor.note_update(stepper, progress)
        parts.tracer.follow_config()

    def _restart_step(self) -> None:
        """Go back to the first micro-batch, since an error has dropped the gradients."""
        self._progress.rewind()
        self._parts.runtime.access.accumulating = False
        self._prepare_micro_batch()

    def _step_while_idle(self, messages: list[Any]) -> None:
        """Update this rank's shards in a step of the others, after it has run out of batches."""
        self._stepper().carry_out(messages)
        micro_steps = next(Arrival(*message) for message in messages if message).micro_steps
        if micro_steps is not None:
            self._after_update()
            self._progress.micro_steps = micro_steps + 1
            self._prepare_micro_batch()
            self._leave_if_asked()
