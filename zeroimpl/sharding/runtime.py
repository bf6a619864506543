"""`Runtime`: the sharded state of one engine, and the parts that gather and reduce it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.distributed.codecs import BUILT_IN, Codecs
from zeroimpl.distributed.context import CommContext, topology_of
from zeroimpl.distributed.topology import Topology
from zeroimpl.metrics.counters import Stats
from zeroimpl.metrics.expert_load import ExpertLoad
from zeroimpl.schedule.order import Collective, Op
from zeroimpl.schedule.passes import PassManager
from zeroimpl.schedule.schedule import Launch, PassKind
from zeroimpl.sharding.accumulator import Accumulator
from zeroimpl.sharding.adapters.layers import hook_adapted_layers
from zeroimpl.sharding.encodings.choice import unit_class
from zeroimpl.sharding.extensions import NONE, Extensions
from zeroimpl.sharding.gatherer import Gatherer
from zeroimpl.sharding.hooked_modules import HookedModules
from zeroimpl.sharding.hooks import post_accumulate_grad
from zeroimpl.sharding.parameters import classes
from zeroimpl.sharding.parameters.aliasing import memory_to_keep
from zeroimpl.sharding.parameters.info import ParamInfo, known_info, name_of, param_info
from zeroimpl.sharding.parameters.on_demand import on_demand_ops
from zeroimpl.sharding.parameters.raw import hook_gradient
from zeroimpl.sharding.plan import Plan, UnitPlan, lineage
from zeroimpl.sharding.precision import dtype_without_master
from zeroimpl.sharding.saved_weights import saved_weight_hooks
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.split.gradient import reduce_whole
from zeroimpl.sharding.split.unit import SplitUnit, post_accumulate_split_grad
from zeroimpl.sharding.unit import Unit
from zeroimpl.sharding.unit_table import UnitTable
from zeroimpl.storage.locations import Location
from zeroimpl.storage.pool import BufferPool
from zeroimpl.storage.shard import Shard, ShardStore
from zeroimpl.storage.stores import Failure, OffloadError, Stores
from zeroimpl.torch_private import outside_transforms


class Removable(Protocol):
    """A hook, or any other change to a module that is undone when the runtime closes."""

    def remove(self) -> None: ...


class OptimizerShards(Protocol):
    """The optimizer's state, as `offload_states` and the accessors see it. `optim` has it."""

    shards: dict[Unit, dict[str, Shard]]

    def elementwise(self, unit: Unit, index: int) -> dict[str, Shard]: ...

    def refresh_views(self, unit: Unit) -> None: ...

    def take_back_rebound(self) -> None: ...

    def move_owned(self, store: ShardStore | None) -> None: ...


class Runtime(Accumulator):
    """Owns one engine's units, its `Gatherer` and its `Reducer`, and the hooks that drive them.

    Its base runs the backwards of a step. The hooks and the parameters call it for weights, and
    keep it alive. `PassManager` calls it as a `Participant`.

    It is open from `adopt` until its last parameter has left, for `restore` or for a newer engine.
    """

    def __init__(
        self,
        passes: PassManager,
        device: Device,
        config: Config,
        topology: Topology | None = None,
        pool: BufferPool | None = None,
        extensions: Extensions = NONE,
        codecs: Codecs = BUILT_IN,
        units: MutableMapping[int, Unit] | None = None,
    ) -> None:
        control, zero = passes.control, config.zero_optimization
        self.settings, self.extensions = zero, extensions
        number, self.timeline = next(passes.participant_numbers), control.timeline
        pool, stats = pool or BufferPool(device), Stats()
        topology = topology or topology_of(control, device, config)
        comm = CommContext(control, device, topology, stats, config.zeroimpl.collectives, codecs)
        report = partial(passes.report, number)
        stores = Stores(device, pool, config, stats, comm.flights, report, extensions.store)
        self.resources = Resources(device, comm, stores, pool, stats, dtype_without_master(config))
        self.expert_load = ExpertLoad(self.timeline)
        table = UnitTable()
        self.units, self.stand_ins = table if units is None else units, table.stand_ins
        """By their numbers, which are the same on all ranks."""
        self.closed = False
        self.failure: str | None = None
        """The message, which all ranks have heard, of a swap file that has failed."""
        self.weights_lost = self.failed_during_update = False
        gatherer = Gatherer(passes, self.resources, zero, self.units, extensions.prefetch)
        super().__init__(number, passes, self.resources, config, self.units, gatherer)
        passes.participants[number] = self
        self.optimizer_state: OptimizerShards | None = None
        self.after_dropped_step: Callable[[], Callable[[], None] | None] = lambda: None
        """A weak reference to the method by which the engine then rewinds its counters."""
        self.before_closing: Callable[[], None] = lambda: None
        """Stops the worker that updates offloaded state, if there is one."""
        self.load_hooks: dict[nn.Module, RemovableHandle] = {}
        self.other_hooks: dict[tuple[nn.Module, str], Removable] = {}
        self.hooked = HookedModules(self)
        self.gradient_hooks: dict[nn.Parameter, RemovableHandle | None] = {}

    # Taking parameters in, and giving them back

    def adopt(self, model: nn.Module, plan: Plan, named: Mapping[str, nn.Parameter]) -> list[Unit]:
        """Shard parameters a unit at a time, with rank 0's values. Call it after a barrier."""
        units, modules = [], dict(model.named_modules(remove_duplicate=False))
        shared = memory_to_keep(self, self.resources.device, plan, named, late=bool(self.units))
        for unit_plan in plan.units:
            unit = self._add_unit(unit_plan, [named[p.name] for p in unit_plan.parameters])
            units.append(unit)
            unit.attach(modules)
            for path in unit_plan.modules:
                for outer in lineage(path):
                    self.hooked.add(modules[outer], unit if outer == path else None, outer)
        while shared:
            param, memory = shared.popitem()
            unit, index = known_info(param)
            with self.gather_on_demand([unit]):
                unit.move_to(index, memory)
        hook_adapted_layers(self, model)
        self.hooked.watch(model)
        self.gatherer.set_budget()
        self.resources.stores.settle()
        self.resources.stores.free_buffers()
        self.resources.stores.staging.clear()
        self.resources.pool.clear()
        return units

    def restore(self, devices: Mapping[Tensor, torch.device]) -> None:
        """Make every parameter a whole, plain one again, a unit at a time."""
        for unit in list(self.units.values()):
            params = [param for param in unit.params if param_info(param)]
            with self.gather_on_demand([unit]):
                own = not unit.has_live_alias()  # aliases stay with a parameter that does not move
                values = [p.detach().to(devices.get(p, p.device), copy=own) for p in params]
            for param, value in zip(params, values, strict=True):
                classes.move_out(param, value)

    def forget(self, param: nn.Parameter, value: Tensor) -> None:
        """Let a parameter leave for the memory of `value`. A unit ends with its last one."""
        unit, index = known_info(param)
        if (handle := self.gradient_hooks.pop(param, None)) is not None:
            handle.remove()
        unit.remove_param(index, value)
        if unit.num_params:
            return
        self.gatherer.forget(unit)
        self.reducer.gradients.pop(unit, None)
        self.access.forget(unit)
        del self.units[unit.number], self.passes.owners[unit.number]
        self.hooked.forget(unit)
        if not self.units:
            self.close()

    def close(self) -> None:
        self.before_closing()
        self.closed = True
        self.free_buffers()
        self.resources.stores.close()
        self.hooked.remove()
        for hooks in (self.load_hooks, self.other_hooks):
            while hooks:
                hooks.popitem()[1].remove()

    def free_buffers(self) -> None:
        """Free the buffers that are only kept to be used again."""
        self.resources.pool.clear()
        self.resources.comm.free_buffers()
        self.resources.stores.free_buffers()

    def exclusive_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that a newer engine must take all or none of."""
        return [param for unit in self.units.values() for param in unit.params if param_info(param)]

    # Weights outside the call of their module

    @contextmanager
    def gather_on_demand(self, units: Sequence[Unit]) -> Iterator[None]:
        """Hold units for a `with` block. Outside a pass, the gathers make a pass of their own."""
        if all(unit.plan.persistent for unit in units):
            with outside_transforms():
                self.gatherer.hold(units, called=False)
            yield
            return
        self.check_weights()
        held: Sequence[Unit] = ()
        try:
            with outside_transforms(), self.passes.during(PassKind.ON_DEMAND):
                self.gatherer.hold(held := units, called=False)
            with saved_weight_hooks():
                yield
        finally:
            self.gatherer.drop(held)

    def write(self, info: ParamInfo, value: Tensor) -> None:
        """Set a whole parameter, without a gather, to a value that every rank has."""
        if not info.unit.plan.persistent:
            self.passes.catch_up()
        info.unit.write(info.position, value)

    def replace(self, param: nn.Parameter, value: Tensor) -> None:
        """Handle `param.data = value` where the shape, dtype or device differs."""
        raise RuntimeError(
            f"Cannot change the shape, dtype or device of {name_of(known_info(param))} while an "
            "engine has it. Do that before building the engine or after engine.destroy(); the "
            "config's fp16 and bf16 blocks choose the dtype. To free the GPU, call "
            "engine.offload_states()."
        )

    def move(self, info: ParamInfo, to_host: bool) -> None:
        """Follow a script that moves the parameters one by one, to free the GPU for inference.

        A unit's weights share one buffer, so they leave with the last of its parameters, as under
        `offload_states`, and come back with the first.
        """
        unit = info.unit
        if not to_host:
            unit.leaving.clear()
            unit.move_weights(unit.shard.home, non_blocking=False)
            return
        unit.leaving.add(info.position)
        if len(unit.leaving) >= unit.num_params and not self.in_pass():
            unit.leaving.clear()
            if unit not in self.gatherer.release_all():
                unit.move_weights(self.resources.stores[Location("host")], non_blocking=False)
            self.free_buffers()

    def check_weights(self) -> None:
        if self.weights_lost:
            raise OffloadError(self.failure)

    def in_pass(self) -> bool:
        return self.passes.kind is not None

    # As a `Participant`, which documents these

    def launcher(self, entry: Collective) -> Launch:
        if entry.op is Op.REDUCE_WHOLE:
            return partial(reduce_whole, self.reducer, self.units[entry.unit])
        return self.reducer.launch if entry.op.reduces else self.gatherer.launch

    def describe(self, entry: Collective) -> str:
        unit = self.units[entry.unit]
        operands = [arg for _, args in on_demand_ops[-1:] for arg in args]
        for param, plan in zip(unit.params, unit.plan.parameters, strict=True):
            if not entry.op.reduces and any(param is operand for operand in operands):
                return f"gathering {plan.name}"
        parameters = unit.plan.parameters
        others = f" and {len(parameters) - 1} more" if len(parameters) > 1 else ""
        verb = "reducing the gradient of" if entry.op.reduces else "gathering"
        return f"{verb} {parameters[0].name}{others}"

    def has_split_layers(self) -> bool:
        comm = self.resources.comm
        return bool(comm.splits) or comm.topology.mesh.sequence_size > 1

    def pre_pass(self, kind: PassKind) -> None:
        self.gatherer.pre_pass(kind)
        self.passes.edited |= self.resources.edited
        self.resources.edited.clear()
        if kind is PassKind.FORWARD:
            self.reducer.inner.counted_with = None
        elif kind is PassKind.BACKWARD:
            self.access.untrained.expect_backward(self.units.values())

    def before_pass_closes(self, kind: PassKind) -> None:
        # Another model's backward must not involve this engine, which a peer may have collected.
        reached = kind is PassKind.BACKWARD and self.reducer.in_backward
        self.reducer.before_pass_closes(kind)
        if reached:
            self.access.refresh_copies()

    def post_pass(self, kind: PassKind) -> None:
        if kind is not PassKind.ON_DEMAND:
            self.gatherer.post_pass()

    def finish_transfers(self) -> None:
        self.gatherer.finish_transfers()
        self.reducer.finish_transfers()

    def note_edit(self, number: int, of_rounded: bool) -> None:
        self.units[number].note_edit_on_any_rank(of_rounded)

    def fail(self, failure: Failure) -> None:
        self.failure = failure.message
        self.resources.stores.fail(failure.message)
        self.weights_lost |= failure.weights_lost
        self.failed_during_update |= failure.during_update

    def take_codec_error(self) -> Exception | None:
        return self.resources.comm.take_codec_error()

    def drop_step(self) -> None:
        for unit in self.gatherer.release_all():
            if unit.full is not None:  # none, if the failure came as it was asked for
                unit.outdate()  # the codec may have corrupted its buffer
        for unit in self.units.values():
            unit.note_edit_on_any_rank(of_rounded=False)  # which outdates its secondary shard
        self.access.discard()
        self.access.untrained.discard()
        self.reducer.forget_errors()
        if (restart := self.after_dropped_step()) is not None:
            restart()

    def _add_unit(self, plan: UnitPlan, params: Sequence[nn.Parameter]) -> Unit:
        is_split = plan.placement is not None
        kind = SplitUnit if is_split else unit_class(plan)
        hook = post_accumulate_split_grad if is_split else post_accumulate_grad
        unit = kind(next(self.passes.unit_numbers), plan, params, self, self.resources)
        self.units[unit.number], self.passes.owners[unit.number] = unit, self
        unit.copy_in()
        unit.take_over()
        if plan.trainable:
            self.reducer.add(unit)
        for param in params:
            self.gradient_hooks[param] = hook_gradient(param, hook)
        return unit
