"""One engine's units, wired to the coordinator, the reducer and the shared schedule."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroimpl.comm.codecs import BUILT_IN, Codecs
from zeroimpl.comm.mesh import Mesh, topology_of
from zeroimpl.comm.topology import Topology
from zeroimpl.config import Config
from zeroimpl.device.device import Device
from zeroimpl.observe.counters import Stats
from zeroimpl.observe.timeline import UNWATCHED
from zeroimpl.runtime.access import GradientAccess, name_of
from zeroimpl.runtime.budget import Budget, lineage
from zeroimpl.runtime.coordinator import Coordinator
from zeroimpl.runtime.extensions import NONE, Extensions
from zeroimpl.runtime.gradient import Recipe
from zeroimpl.runtime.hooks import Site
from zeroimpl.runtime.passes import LossFactors, Passes
from zeroimpl.runtime.reducer import UNSCALED_LOSS, Reducer
from zeroimpl.runtime.regions import Regions
from zeroimpl.runtime.saved import saving_notes
from zeroimpl.runtime.schedule import Kind
from zeroimpl.runtime.script import Entry, Op
from zeroimpl.sharding import parameter as managed
from zeroimpl.sharding.compiling import uncompiled
from zeroimpl.sharding.home import Home, home_of, own_home
from zeroimpl.sharding.loan import Loan
from zeroimpl.sharding.plan import Plan, UnitPlan, is_called
from zeroimpl.sharding.raw import take_local_grad
from zeroimpl.sharding.shards import Resources
from zeroimpl.sharding.ties import memory_to_keep
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.placement import Location
from zeroimpl.storage.pool import BufferPool
from zeroimpl.storage.stores import Failure, OffloadError, Stores
from zeroimpl.torch_private import in_function_forward, outside_transforms

if TYPE_CHECKING:
    from zeroimpl.optim.state import OptimizerState


class Runtime:
    """The `Keeper` of its parameters and a `Member` of its passes."""

    def __init__(
        self,
        passes: Passes,
        device: Device,
        config: Config,
        topology: Topology | None = None,
        pool: BufferPool | None = None,
        extensions: Extensions = NONE,
        codecs: Codecs = BUILT_IN,
    ) -> None:
        self.passes, self._settings = passes, config.zero_optimization
        self.number, self.timeline = next(passes.member_numbers), passes.link.timeline
        self.extensions = extensions
        pool, stats = pool or BufferPool(device), Stats()
        topology = topology or topology_of(passes.link, device, config)
        mesh = Mesh(passes.link, device, topology, stats, config.zeroimpl.collectives, codecs)
        report = partial(passes.report, self.number)
        stores = Stores(device, pool, config, stats, mesh.flights, report, extensions.store)
        self.resources = Resources(device, mesh, stores, pool, stats)
        self.units: dict[int, Unit] = {}
        self.closed = False
        """Its parameters have been given back, or taken over by another engine."""
        self.failure: str | None = None
        """What all ranks have heard about a swap file that failed."""
        self.weights_lost = False
        self.coordinator = Coordinator(passes, self.resources, Budget(self._settings, []))
        self.reducer = Reducer(passes, self.resources, config)
        self.access = GradientAccess(passes, self.reducer, self.flush)
        passes.members[self.number] = self
        self.optimizer_state: OptimizerState | None = None
        self.after_dropped_step: Callable[[], Callable[[], None] | None] = lambda: None
        """A weak reference to what the engine does then."""
        self.load_hooks: dict[nn.Module, RemovableHandle] = {}
        self.other_hooks: dict[tuple[nn.Module, str], RemovableHandle] = {}
        self._sites: dict[nn.Module, Site] = {}
        self._regions = Regions(self.units)
        self._gradient_hooks: dict[nn.Parameter, RemovableHandle] = {}

    @property
    def stage(self) -> int:
        return self._settings.stage

    # Taking parameters in, and giving them back

    def adopt(self, model: nn.Module, plan: Plan, named: Mapping[str, nn.Parameter]) -> list[Unit]:
        """Shard parameters a unit at a time, with rank 0's values. The ranks must have just met."""
        units, modules = [], dict(model.named_modules(remove_duplicate=False))
        shared = memory_to_keep(self, self.resources.device, plan, named, late=bool(self.units))
        for unit_plan in plan.units:
            unit = self.add_unit(unit_plan, [named[p.name] for p in unit_plan.parameters])
            units.append(unit)
            for path in unit_plan.modules:
                for outer in lineage(path):
                    self._hook(modules[outer], unit if outer == path else None, outer)
        while shared:
            param, memory = shared.popitem()
            unit, index = own_home(param)
            with self.touch([unit]):
                unit.move_to(index, memory)
        self._regions.watch(model, self._sites)
        self.coordinator.budget = Budget(self._settings, [u.plan for u in self.units.values()])
        self.resources.stores.settle()
        self.resources.pool.clear()
        return units

    def add_unit(self, plan: UnitPlan, params: Sequence[nn.Parameter], fill: bool = True) -> Unit:
        unit = Unit(next(self.passes.unit_numbers), plan, params, self, self.resources)
        self.units[unit.number], self.passes.owners[unit.number] = unit, self
        if fill:
            unit.copy_in()
        unit.take_over()
        if plan.trainable:
            self.reducer.add(unit)
        for param in params:
            self._hook_gradient(param)
        return unit

    def restore(self, devices: Mapping[Tensor, torch.device]) -> None:
        """Make every parameter a whole, plain one again, a unit at a time."""
        for unit in list(self.units.values()):
            params = [param for param in unit.params if home_of(param)]
            with self.touch([unit]):
                own = not unit.keeps_buffer()  # aliases stay with a parameter that does not move
                values = [p.detach().to(devices.get(p, p.device), copy=own) for p in params]
            for param, value in zip(params, values, strict=True):
                managed.move_out(param, value)

    def forget(self, param: nn.Parameter, value: Tensor) -> None:
        home = home_of(param)
        assert home is not None
        unit = home.unit
        if (handle := self._gradient_hooks.pop(param, None)) is not None:
            handle.remove()
        unit.vacate(home.position, value)
        if unit.residents:
            return
        self.coordinator.forget(unit)
        self.reducer.gradients.pop(unit, None)
        self.access.untrained.forget(unit)
        del self.units[unit.number], self.passes.owners[unit.number]
        self._regions.forget()
        for site in self._sites.values():
            site.units = [other for other in site.units if other is not unit]
        if not self.units:
            self.close()

    def close(self) -> None:
        self.closed = True
        self.resources.pool.clear()
        self.resources.mesh.free_buffers()
        self.resources.stores.close()
        for hooks in (self._sites, self.load_hooks, self.other_hooks):
            while hooks:
                hooks.popitem()[1].remove()

    def exclusive_parameters(self) -> Iterable[nn.Parameter]:
        return [param for unit in self.units.values() for param in unit.params if home_of(param)]

    def replace(self, param: nn.Parameter, value: Tensor) -> None:
        home = home_of(param)
        assert home is not None
        raise RuntimeError(
            f"Cannot change the shape, dtype or device of {name_of(home)} while an engine has it. "
            "Do that before building the engine or after engine.destroy(); the config's fp16 and "
            "bf16 blocks choose the dtype. To free the GPU, call engine.offload_states()."
        )

    def move(self, home: Home, to_host: bool) -> None:
        """Follow a script that moves the parameters one by one, to lend the GPU to inference.

        A unit's weights share one buffer, so they leave with the last of its parameters, as under
        `offload_states`, and come back with the first.
        """
        unit = home.unit
        if not to_host:
            unit.leaving.clear()
            unit.move_weights(unit.shard.home, non_blocking=False)
            return
        unit.leaving.add(home.position)
        if len(unit.leaving) >= unit.residents and not self.in_pass():
            unit.leaving.clear()
            if unit not in self.coordinator.release_all():
                unit.move_weights(self.resources.stores[Location("host")], non_blocking=False)
            self.resources.pool.clear()
            self.resources.mesh.free_buffers()

    # Uses of weights

    @contextmanager
    def call(self, site: Site, module: nn.Module) -> Iterator[None]:
        """Surround the call of a hooked module."""
        kind = Kind.FORWARD if torch.is_grad_enabled() else Kind.INFERENCE
        key, releases = (self.number, site.number, module.training), self._settings.stage == 3
        self._check_weights()
        if self.passes.kind is None:
            for wrapper in self._regions.new_wrappers():
                self._hook(wrapper, None)
        region = self._regions.of(site, module)
        units = site.units if region is None else region.units
        with (
            self.passes.during(kind, key),
            self.timeline.span("forward", site.name) if site.name else UNWATCHED,
        ):
            if releases and not self.coordinator.holds_everything:
                self.passes.require()
            addressed = len(self.coordinator.addressed)
            try:
                self.coordinator.hold(units, called=True, compiled=region is not None)
                with saving_notes() if releases else nullcontext():
                    if region is None:
                        yield
                    else:
                        with region.running(releases):
                            yield
            finally:
                del self.coordinator.addressed[addressed:]
                self.coordinator.drop(units)

    @contextmanager
    def touch(self, units: Sequence[Unit]) -> Iterator[None]:
        """Surround any other use. Outside a pass, the gathers make a short pass of their own."""
        if all(unit.plan.persistent for unit in units):
            with outside_transforms():
                self.coordinator.hold(units, called=False)
            yield
            return
        self._check_weights()
        held: Sequence[Unit] = ()
        try:
            with outside_transforms(), self.passes.during(Kind.TOUCH):
                self.coordinator.hold(held := units, called=False)
            with saving_notes():
                yield
        finally:
            self.coordinator.drop(held)

    def write(self, home: Home, value: Tensor) -> None:
        if not home.unit.plan.persistent:
            self.passes.catch_up()
        home.unit.write(home.position, value)

    def keep_address(self, alias: Tensor) -> None:
        self.coordinator.addressed.append(alias)

    def in_pass(self) -> bool:
        return self.passes.kind is not None

    # Gradients

    def collect_gradient(self, home: Home, param: nn.Parameter) -> None:
        """Take away the gradient that autograd has just left on a parameter."""
        if (grad := take_local_grad(param)) is not None:
            self.accept_gradient(home, grad)

    def accept_gradient(self, home: Home, grad: Tensor | Recipe) -> None:
        passes = self.passes
        passes.notice_backward()
        self.coordinator.release_unaliased()  # so that the gradient can have its buffer
        if self.reducer.has_loss_scale and not passes.loss.is_scaled:
            raise RuntimeError(UNSCALED_LOSS)
        inside_forward = not passes.loss.by_engine and (
            passes.kind is not Kind.BACKWARD or in_function_forward()
        )
        self.access.note_backward(inside_forward)
        if inside_forward:
            self.reducer.inner.add(home, grad, passes.loss.prescale)
        else:
            self.reducer.deliver(home.unit, home.position, grad)

    def flush(self, trained_too: bool = True) -> None:
        """Reduce the gradients that have been held back."""
        reducer = self.reducer
        if reducer.inner.waiting:
            reducer.count_inner(LossFactors())
        gradients = reducer.all_gradients() if trained_too else list(reducer.untrained.values())
        if any(gradient.is_unreduced for gradient in gradients):
            self.access.settle()
            with self.passes.during(Kind.FLUSH, (self.number, trained_too)):
                reducer.reduce_pending(gradients)

    def gradient_stamp(self, home: Home) -> object | None:
        return self.access.stamp(home)

    def borrow_gradient(self, home: Home) -> Tensor:
        return self.access.borrow(home)

    def loan_of(self, home: Home) -> Loan | None:
        return self.access.loans.get(home)

    def set_gradient(self, home: Home, value: Tensor | None) -> None:
        self.access.assign(home, value)

    # As a member of the passes

    def launch(self, entry: Entry, wanted: bool) -> bool:
        unit = self.units[entry.unit]
        if entry.op.reduces:
            self.access.settle()
            self.access.unused = None
            return self.reducer.launch(unit, replicas=entry.op is Op.REDUCE)
        if self.resources.stores.disks:
            self._read_ahead(unit, exact=entry.op is Op.GATHER_EXACT)
        self.coordinator.launch(unit, wanted, exact=entry.op is Op.GATHER_EXACT)
        return False

    def reserve(self, entry: Entry, reserved: bool) -> None:
        self.coordinator.reserve(self.units[entry.unit], reserved)

    def may_prefetch(self, current: Entry, ahead: Sequence[Entry]) -> bool:
        plans, budget = [self.units[entry.unit].plan for entry in ahead], self.coordinator.budget
        sizes, policy = [plan.numel for plan in plans], self.extensions.prefetch
        if policy is None:
            return budget.may_prefetch(sizes)
        return budget.has_room(sizes) and bool(policy(self.units[current.unit].plan, plans))

    def describe(self, entry: Entry) -> str:
        unit = self.units[entry.unit]
        operands = [arg for _, args in managed.touching[-1:] for arg in args]
        for param, plan in zip(unit.params, unit.plan.parameters, strict=True):
            if not entry.op.reduces and any(param is operand for operand in operands):
                return f"gathering {plan.name}"
        parameters = unit.plan.parameters
        others = f" and {len(parameters) - 1} more" if len(parameters) > 1 else ""
        verb = "reducing the gradient of" if entry.op.reduces else "gathering"
        return f"{verb} {parameters[0].name}{others}"

    def resident(self) -> Iterable[int]:
        return self.coordinator.resident()

    def reduction(self) -> Op | None:
        return None if self.reducer.holds_back else self.reducer.op

    def backward_needs_peers(self) -> bool:
        return self._settings.stage == 3 or not self.reducer.holds_back

    def awaits_update(self) -> bool:
        return self.access.uncounted and self.reducer.at_boundary and bool(self.reducer.gradients)

    def pass_begins(self, kind: Kind) -> None:
        self.coordinator.pass_begins(kind, self.units.values())
        self.passes.edited |= self.resources.edited
        self.resources.edited.clear()
        if kind is Kind.FORWARD:
            self.reducer.inner.counted_with = None
        elif kind is Kind.BACKWARD:
            self.access.untrained.expect_backward(self.units.values())

    def hear_of_edit(self, number: int, of_rounded: bool) -> None:
        self.units[number].hear_of_edit(of_rounded)

    def pass_is_ending(self, kind: Kind) -> None:
        self.reducer.pass_is_ending(kind)

    def tidy_after_pass(self, kind: Kind) -> None:
        if kind is not Kind.TOUCH:
            self.coordinator.tidy_after_pass()

    def finish_transfers(self) -> None:
        self.coordinator.finish_transfers()
        self.reducer.finish_transfers()

    def fail(self, failure: Failure) -> None:
        self.failure = failure.message
        self.resources.stores.fail(failure.message)
        self.weights_lost |= failure.weights_lost

    def take_codec_error(self) -> Exception | None:
        return self.resources.mesh.take_codec_error()

    def drop_step(self) -> None:
        for unit in self.coordinator.release_all():
            unit.outdate()  # the codec may have spoilt its buffer
        for unit in self.units.values():
            unit.hear_of_edit(of_rounded=False)  # which outdates its secondary shard
        self.access.discard()
        self.access.untrained.discard()
        self.reducer.forget_errors()
        if (restart := self.after_dropped_step()) is not None:
            restart()

    def _check_weights(self) -> None:
        if self.weights_lost:
            raise OffloadError(self.failure)

    def _read_ahead(self, unit: Unit, exact: bool) -> None:
        """Keep the disk busy with the shards that the schedule will gather after this one."""
        upcoming = (e.unit for e in self.passes.schedule.upcoming() if e.op is Op.GATHER)
        (unit.shard if exact else unit).prefetch()
        for number in islice(upcoming, self._settings.offload_param.buffer_count):
            if number in self.units:
                self.units[number].prefetch()

    def _hook(self, module: nn.Module, unit: Unit | None, path: str = "") -> None:
        if is_called(module):
            if module not in self._sites:
                self._sites[module] = Site(len(self._sites), module, self.call, self.timeline)
            site = self._sites[module]
            if unit is not None and unit not in site.units:
                site.units, site.name = [*site.units, unit], path

    def _hook_gradient(self, param: nn.Parameter) -> None:
        """Frozen parameters get the hook too, in case they are unfrozen."""
        if param.is_floating_point() or param.is_complex():
            wanted = param.requires_grad
            param.requires_grad_(True)
            self._gradient_hooks[param] = param.register_post_accumulate_grad_hook(_on_gradient)
            param.requires_grad_(wanted)


@uncompiled
def _on_gradient(param: nn.Parameter) -> None:
    """A plain function, because the collector cannot see a cycle through autograd's hooks."""
    if (home := home_of(param)) is not None:
        runtime_of(home).collect_gradient(home, param)


def runtime_of(home: Home) -> Runtime:
    assert isinstance(home.unit.keeper, Runtime)
    return home.unit.keeper
