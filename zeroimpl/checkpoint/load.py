"""Loading, into any layout.

    open -> match by name -> verify what this rank will read -> small things -> shards

All ranks compare notes after each arrow. Nothing changes before the fourth stage, and that one
can be undone, so a checkpoint that is damaged or does not fit leaves the engine as it was.

From a checkpoint's series into this rank's shards.
"""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl.checkpoint import matching
from zeroimpl.checkpoint.carried import Carried, CarriedCopy
from zeroimpl.checkpoint.contents import (
    OUTSIDE,
    Checkpoint,
    CheckpointError,
    ElementRange,
    Entry,
    Progress,
    Series,
    chunks,
)
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.checkpoint.job import EngineState, Inventory, Item, order_of, plain_name
from zeroimpl.checkpoint.matching import OptimizerMatch
from zeroimpl.checkpoint.opening import open_together
from zeroimpl.checkpoint.remote_files import borrow
from zeroimpl.checkpoint.together import everywhere
from zeroimpl.device.device import generators
from zeroimpl.optim.local import LocalUpdater
from zeroimpl.optim.onebit import thaw
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard


@dataclass
class SeriesSource:
    """The part of one series that belongs to this rank's piece of a parameter."""

    info: ParamInfo
    entry: Entry
    series: Series

    def needed(self) -> Series:
        piece = self.info.unit.pieces[self.info.position]
        if piece.length and not self._lies_alike():
            return self.series
        return self.series.cut(piece.in_parameter)

    def read(self, checkpoint: Checkpoint) -> Iterator[tuple[slice, Tensor]]:
        """Yield spans of the shard, with their elements."""
        unit, index = self.info
        piece = unit.pieces[index]
        if piece.length and not self._lies_alike():  # the piece is scattered over the saved tensor
            whole = self.entry.shaped(checkpoint.read(self.series))
            yield piece.in_shard, unit.flatten(index, whole)[piece.in_parameter]
            return
        shift = piece.in_shard.start - piece.in_parameter.start
        for span in chunks(piece.in_parameter):
            yield (
                slice(span.start + shift, span.stop + shift),
                checkpoint.read(self.series.cut(span)),
            )

    def copy_to(self, checkpoint: Checkpoint, *shards: Shard, factor: float = 1.0) -> None:
        for span, values in self.read(checkpoint):
            for shard in shards:
                shard.write(values if factor == 1 else values * factor, span)

    def _lies_alike(self) -> bool:
        return self.entry.lies_in(order_of(self.info))


logger = logging.getLogger("zeroimpl")


@dataclass
class Wanted:
    """The arguments of `load_checkpoint`."""

    strict: bool
    optimizer: bool
    scheduler: bool
    module_only: bool
    custom_load: Callable[..., Any] | None


class Loaded(NamedTuple):
    path: str
    client_state: dict[str, Any]
    progress: Progress
    loaders: list[dict[str, Any]]
    mid_window: bool
    """Gradients have been restored, so the accumulation goes on where it was."""


def load(job: EngineState, path: str | os.PathLike[str], tag: Any, wanted: Wanted) -> Loaded | None:
    """Return None if there is no `latest` file."""
    passes = job.runtime.passes
    flags = (wanted.strict, wanted.optimizer, wanted.scheduler, wanted.module_only)
    options = tuple(map(bool, (*flags, wanted.custom_load)))
    checkpoint = open_together(job, path, tag, options)
    if checkpoint is None:
        if passes.control.rank == 0:
            logger.warning("%s has no 'latest' file, so no checkpoint is loaded.", path)
        return None
    with closing(checkpoint), torch.no_grad():
        return _Load(job, checkpoint, wanted).run()


class _Load:
    def __init__(self, job: EngineState, checkpoint: Checkpoint, wanted: Wanted) -> None:
        self._job, self._checkpoint, self._wanted = job, checkpoint, wanted
        self._passes, self._entries = job.runtime.passes, checkpoint.entries
        self._doing = f"Loading {checkpoint.directory}"
        self._optimizer: OptimizerMatch | None = None
        self._accumulation: dict[str, Any] | None = None
        self._errors: list[CarriedCopy] = []

    def run(self) -> Loaded:
        checkpoint, rank = self._checkpoint, self._passes.control.rank
        if isinstance(checkpoint, Reader):
            checkpoint.spare_client_state = self._wanted.module_only
            self._borrow(checkpoint.object_runs(0) + checkpoint.object_runs(rank))
        self._everywhere(self._match)
        self._shard_what_has_state()
        self._carried = Carried(self._job)
        if self._optimizer and self._carried.nbytes:
            self._everywhere(self._find_errors)
        self._borrow(runs := list(self._runs()))
        self._everywhere(lambda: checkpoint.verify(runs))
        with self._undone_on_failure():
            self._everywhere(self._load_small_things)
        self._job.reconcile()
        if self._wanted.custom_load is not None:
            self._call_custom_load(self._wanted.custom_load)
        self._fill_shards()
        if resumes := self._wanted.optimizer and not self._wanted.module_only:
            self._restore_generators()
        client_state = self._own.get("client_state", self._training.client_state)
        loaders = self._training.loaders if resumes else []
        path, mid_window = str(checkpoint.directory), self._accumulation is not None
        return Loaded(path, client_state, checkpoint.progress, loaders, mid_window)

    def _everywhere(self, action: Callable[[], None]) -> None:
        everywhere(self._passes.exchange, self._doing, action)

    def _borrow(self, runs: list[ElementRange]) -> None:
        if isinstance(self._checkpoint, Reader):
            borrow(self._passes.control, self._checkpoint, runs, self._doing)

    # Before anything changes

    def _match(self) -> None:
        job, wanted, checkpoint = self._job, self._wanted, self._checkpoint
        job.runtime.resources.stores.check()
        self._training = training = checkpoint.training()
        self._own = checkpoint.own_state(self._passes.control.rank) or {}
        if checkpoint.world_size != self._passes.control.size:  # each of them went with a share
            self._own = {"random": self._own.get("random", {})}
        self._inventory = Inventory(job)
        self._found = matching.match(self._inventory, self._entries, not wanted.custom_load)
        if self._found.untied:
            names = matching.listed(self._found.untied)
            if wanted.strict and not wanted.custom_load:
                raise CheckpointError(
                    f"The model ties {names} to other weights, but they were saved apart, so one "
                    "of the two would be lost. Untie them, or pass load_module_strict=False."
                )
            self._warn(f"The model ties {names} to other weights, whose values it takes.")
        if job.stepper is not None and wanted.optimizer and not wanted.module_only:
            saved = training.optimizer
            if saved is not None and not isinstance(job.stepper.updater, LocalUpdater):
                for state in (*saved.scalars.values(), *(e.state for e in self._entries.values())):
                    thaw(state)
            self._optimizer = matching.match_optimizer(job, self._found, self._entries, saved)
            self._check_all_state_is_used()
            matching.check_accumulation(job, training)
            self._accumulation = training.accumulation or None
        self._loads_scheduler = (
            wanted.scheduler and not wanted.module_only and hasattr(job.scheduler, "state_dict")
        )
        if self._loads_scheduler:
            matching.check_scheduler(job, training)

    def _check_all_state_is_used(self) -> None:
        """Parameters that joined the optimizer after the load would start from zero moments."""
        assert self._optimizer is not None and self._training.optimizer is not None
        unused = matching.unused_state(self._optimizer, self._entries, self._training.optimizer)
        if not self._wanted.strict or self._wanted.custom_load:
            if unused:
                names = matching.listed(unused)
                self._warn(f"This optimizer lacks {names}, whose saved state is left out.")
        # What the model lacks too has its own error.
        elif unused := [name for name in unused if name not in self._found.left_over]:
            raise CheckpointError(
                f"This optimizer lacks {matching.listed(unused)}, whose saved state would be lost. "
                "Call add_param_group before load_checkpoint. To leave that state out, pass "
                "load_module_strict=False; to leave out all, load_optimizer_states=False."
            )

    def _shard_what_has_state(self) -> None:
        """The saved run may have unfrozen parameters that this one has yet to."""
        stepper, pairs = self._job.stepper, self._optimizer.pairs if self._optimizer else []
        frozen = [
            _info(item).unit.params[_info(item).position]
            for item, name in pairs
            if self._has_state(name) and _info(item).unit not in self._job.runtime.reducer.gradients
        ]
        if stepper is not None and frozen:
            stepper.train_as_well(frozen)

    def _find_errors(self) -> None:
        self._errors, left_out = self._carried.find(self._checkpoint, self._passes.control.rank)
        if left_out:
            self._warn(
                "Errors of compression that it holds for other ranks, another optimizer or other "
                "units are left out, and those here start from zero."
            )

    def _has_state(self, name: str) -> bool:
        assert self._optimizer is not None
        entry = self._entries[name]
        return bool(entry.state or entry.gradient or self._optimizer.scalars[name])

    def _runs(self) -> Iterator[ElementRange]:
        names = self._entries if self._wanted.custom_load else self._whole_entries().values()
        for name in names:
            yield from self._entries[name].values.runs
        sources = [*self._weights(), *(source for _, source in self._states()), *self._gradients()]
        for source in sources:
            yield from source.needed().runs
        for copy in self._errors:
            yield from copy.saved.runs

    def _whole_entries(self) -> dict[str, str]:
        """Return the entries that `load_state_dict` gets, by the keys that it gets them under."""
        keys, found = self._inventory.keys, self._found
        whole = {keys[n]: name for item, name in found.pairs if not item.info for n in item.names}
        return whole | {n: n for n in found.left_over if self._entries[n].kind == "buffer"}

    def _weights(self) -> Iterator[SeriesSource]:
        for item, name in self._found.pairs:
            if item.info is not None:
                yield SeriesSource(item.info, entry := self._entries[name], entry.values)

    def _states(self) -> Iterator[tuple[str, SeriesSource]]:
        for item, name in self._optimizer.pairs if self._optimizer else ():
            for key, series in self._entries[name].state.items():
                yield key, SeriesSource(_info(item), self._entries[name], series)

    def _gradients(self) -> Iterator[SeriesSource]:
        for item, name in self._found.pairs if self._optimizer and self._accumulation else ():
            if item.info and (series := self._entries[name].gradient) is not None:
                yield SeriesSource(_info(item), self._entries[name], series)

    # Buffers and the scheduler, whose own code may refuse what it is given

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        job, inventory = self._job, self._inventory
        whole = (item for item in inventory.items.values() if item.info is None)
        state = {inventory.keys[n]: i.tensor.detach().clone() for i in whole for n in i.names}
        state |= {inventory.keys[name]: deepcopy(value) for name, value in inventory.extras.items()}
        with ExitStack() as undo:
            undo.callback(self._load_state_dict, state)
            if self._loads_scheduler:
                undo.callback(self._set_options, [_options(group) for group in job.groups])
                undo.callback(job.scheduler.load_state_dict, deepcopy(job.scheduler.state_dict()))
            yield
            undo.pop_all()

    def _load_small_things(self) -> None:
        training, keys, found = self._training, self._inventory.keys, self._found
        if self._wanted.custom_load is None:
            state = {key: self._whole(name) for key, name in self._whole_entries().items()}
            extras = {plain_name(name): value for name, value in training.extras.items()}
            for name, value in (extras | self._own.get("buffers", {})).items():
                aliases = self._entries[name].aliases if name in self._entries else ()
                state.update({keys.get(one, one): value for one in (name, *aliases)})
            unexpected = self._load_state_dict(state).unexpected_keys
            if self._wanted.strict:
                missing = [
                    n for n in (*found.missing, *self._inventory.extras) if keys.get(n) not in state
                ]
                matching.require_all(
                    missing, [*(n for n in found.left_over if n not in state), *unexpected]
                )
        if self._loads_scheduler:
            self._job.scheduler.load_state_dict(training.scheduler)

    def _load_state_dict(self, state: dict[str, Any]) -> Any:
        versioned: Any = OrderedDict(state)  # or modules would take it for one of an old version
        versioned._metadata = getattr(self._inventory.state, "_metadata", None)
        return self._job.model.load_state_dict(versioned, strict=False)

    def _whole(self, name: str) -> Tensor:
        entry = self._entries[name]
        return entry.shaped(self._checkpoint.read(entry.values))

    def _call_custom_load(self, function: Callable[..., Any]) -> None:
        state: dict[str, Any] = {}

        def read() -> None:
            for name, entry in self._entries.items():
                if not name.startswith(OUTSIDE):
                    state.update(dict.fromkeys((name, *entry.aliases), self._whole(name)))
            state.update(self._training.extras | self._own.get("buffers", {}))

        self._everywhere(read)
        everywhere(  # a rank that has finished must serve the gathers of one that has not
            lambda message: self._passes.barrier("load_checkpoint", message)[1],
            self._doing,
            lambda: function(src=state, dst=self._job.model) and None,
        )

    # The shards

    def _fill_shards(self) -> None:
        changed: dict[Unit, list[int]] = {}
        for unit, position in (source.info for source in self._weights()):
            changed.setdefault(unit, []).append(position)
        runtimes = {unit.owner: None for unit in changed} | {self._job.runtime: None}
        held = {runtime: runtime.gatherer.release_all() for runtime in runtimes}
        for unit in changed:
            unit.wait()
            unit.sync_master()

        def fill() -> None:
            self._fill_weights()
            self._fill_optimizer()
            self._fill_gradients()
            self._carried.fill(self._checkpoint, self._errors)
            for runtime in runtimes:
                runtime.resources.stores.settle()

        doing = f"{self._doing} has left the engine half loaded, so load again or stop. It"
        everywhere(self._passes.exchange, doing, fill)
        for unit, positions in changed.items():
            unit.finish_update(positions, wait=True)
        for runtime, units in held.items():
            runtime.gatherer.refresh(units)

    def _fill_weights(self) -> None:
        for source in self._weights():
            (unit, index), entry = source.info, source.entry
            untrained = entry.kind == "frozen" or self._training.optimizer is None
            if untrained and entry.values.dtype != entry.dtype:
                unit.keep_master()  # as an average of weights has
            if self._wanted.custom_load is None or self._is_outside(source):
                source.copy_to(self._checkpoint, *dict.fromkeys([unit.master, unit.shard]))
            elif unit.has_master and (saved := [v for _, v in source.read(self._checkpoint)]):
                unit.restore_precision(index, torch.cat(saved).to(unit.master.dtype))

    def _is_outside(self, source: SeriesSource) -> bool:
        unit, index = source.info
        return self._inventory.items[unit.params[index]].name.startswith(OUTSIDE)

    def _fill_optimizer(self) -> None:
        stepper, match, training = self._job.stepper, self._optimizer, self._training
        if stepper is None or match is None:
            self._keep_rates_on_schedule()
            return
        self._set_options(match.options)
        optimizer, state = stepper.updater.optimizer, stepper.updater.state
        for item, name in match.pairs:
            optimizer.state.pop(item.tensor, None)
            if self._has_state(name):
                optimizer.state[item.tensor].update(match.scalars[name])
        for key, source in self._states():
            (unit, index), dtype = source.info, source.series.dtype
            if dtype.is_floating_point and source.entry.values.dtype != unit.master.dtype:
                dtype = unit.master.dtype
            source.copy_to(self._checkpoint, state.shard(unit, key, dtype))
            optimizer.state[unit.params[index]][key] = state.show(unit, index, key)
        if training.loss_scale is not None:
            stepper.loss_scale.load_state_dict(training.loss_scale)
        stepper.configure_reducer()

    def _keep_rates_on_schedule(self) -> None:
        """torch's schedulers keep the current rate in the optimizer, and go on from there."""
        saved, groups = self._training.optimizer, self._job.groups
        if self._loads_scheduler and saved is not None and len(saved.groups) == len(groups):
            self._set_options([{k: o[k] for k in o.keys() & {"lr"}} for _, o in saved.groups])

    def _set_options(self, options: list[dict[str, Any]]) -> None:
        for group, values in zip(self._job.groups, options, strict=True):
            for key, value in values.items():
                if isinstance(group.get(key), Tensor):
                    group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = value

    def _fill_gradients(self) -> None:
        """Gradients of the weights as they were have no place after any load."""
        runtime, saved, control = self._job.runtime, self._accumulation, self._passes.control
        runtime.access.discard()
        runtime.access.untrained.discard()
        runtime.access.accumulating = saved is not None
        if saved is None:
            return
        reducer, weights, mine = runtime.reducer, saved["weights"], None
        factor = reducer.loss_scale / saved["loss_scale"]
        if any(weight is not None for weight in weights):
            factor *= reducer.share / saved["share"]
            mine = float(sum(w or 0.0 for w in weights[control.rank :: control.size]))
        for source in self._gradients():
            gradient = reducer.gradient_of(source.info.unit)
            if not gradient.filled:
                gradient.prepare_for_checkpoint()
                gradient.write(0)
            source.copy_to(self._checkpoint, gradient.shard, factor=factor)
            gradient.filled, gradient.used = True, gradient.used | 1 << source.info.position
            if not source.info.unit.plan.trainable:
                runtime.access.untrained.note_assignment(source.info, exists=True)
        runtime.resume_step(mine)

    def _restore_generators(self) -> None:
        states = self._own.get("random", {})
        for name, generator in generators(self._job.runtime.resources.device).items():
            if name in states:
                generator.set_state(states[name])

    def _warn(self, message: str) -> None:
        if self._passes.control.rank == 0:
            logger.warning("%s: %s", self._doing, message)


def _info(item: Item) -> ParamInfo:
    if (info := item.info) is None:
        raise CheckpointError(f"{item.name} has left its engine during the load.")
    return info


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return deepcopy({key: value for key, value in group.items() if key != "params"})
