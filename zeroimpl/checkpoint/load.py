"""Loading a checkpoint into an engine of any layout: the phases of a load, in their order.

    1. open      find the tag and read its manifest                           `opening.py`
    2. match     pair the entries with the engine's tensors, by name          `matching.py`
                 and compare the frozen weights that were left out            `frozen.py`
    3. verify    compare the bytes that this rank will read with their checksums
    4. restore   the unsharded state: buffers, extra state and the scheduler
    5. fill      the shards of weights, optimizer state and gradients         `filling.py`

Each phase ends in a vote, so that a failure on one rank raises on all. Nothing changes before
phase 4, and that phase is undone if it fails. A checkpoint that is damaged or does not fit thus
leaves the engine as it was. The data is read twice, in phases 3 and 5, and never held in between.
"""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl.checkpoint import frozen, matching
from zeroimpl.checkpoint.adapters import require_merged_as_saved
from zeroimpl.checkpoint.baseline import note_resume
from zeroimpl.checkpoint.carried import Carried, CarriedCopy
from zeroimpl.checkpoint.contents import (
    OUTSIDE,
    ByteRange,
    Checkpoint,
    CheckpointError,
    Progress,
)
from zeroimpl.checkpoint.engine_state import EngineState, Inventory, NamedTensor, plain_name
from zeroimpl.checkpoint.filling import PieceSource, overwriting_weights
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.checkpoint.groups import GroupMatch
from zeroimpl.checkpoint.matching import listed
from zeroimpl.checkpoint.opening import open_together
from zeroimpl.checkpoint.owned import OwnedLoad
from zeroimpl.checkpoint.quantized import quantized_weights, require_same_forms
from zeroimpl.checkpoint.remote_files import fetch_missing
from zeroimpl.device.rng import generators
from zeroimpl.optim.owners.updater import OwnerUpdater
from zeroimpl.schedule.agreement import barrier_exchange, fail_together
from zeroimpl.sharding.encodings.int8 import no_code_error
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.storage.quantized import can_encode

logger = logging.getLogger("zeroimpl")


class LoadOptions(NamedTuple):
    """The arguments of `load_checkpoint`."""

    strict: bool
    optimizer: bool
    scheduler: bool
    module_only: bool
    custom_load: Callable[..., Any] | None


class LoadResult(NamedTuple):
    """What is left for the engine to restore itself, or to return to the script."""

    path: str
    client_state: dict[str, Any]
    progress: Progress
    loaders: list[dict[str, Any]]
    mid_accumulation: bool
    """Gradients have been restored, so the accumulation goes on where it was."""


@torch.no_grad()
def load(
    engine: EngineState, path: str | os.PathLike[str], tag: Any, options: LoadOptions
) -> LoadResult | None:
    """Load a checkpoint, or return None if there is no `latest` file. Call it on every rank."""
    if (checkpoint := open_together(engine, path, tag, tuple(map(bool, options)))) is None:
        if engine.runtime.passes.control.rank == 0:
            logger.warning("%s has no 'latest' file, so no checkpoint is loaded.", path)
        return None
    with closing(checkpoint):
        return _Load(engine, checkpoint, options).run()


class _Load:
    """One load on one rank. `run` takes it through phases 2 to 5."""

    def __init__(self, engine: EngineState, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._engine, self._checkpoint, self._options = engine, checkpoint, options
        self._passes, self._entries = engine.runtime.passes, checkpoint.entries
        self._purpose = f"Loading {checkpoint.directory}"
        self._resumes = options.optimizer and not options.module_only
        """The saved run goes on, with its optimizer state, generators and data loaders."""
        self._optimizer: matching.OptimizerMatch | None = None
        self._accumulation: dict[str, Any] | None = None
        self._errors: list[CarriedCopy] = []
        self._owned: OwnedLoad | None = None

    def run(self) -> LoadResult:
        checkpoint, control, purpose = self._checkpoint, self._passes.control, self._purpose
        together = self._passes.exchange, purpose, CheckpointError
        if isinstance(checkpoint, Reader):
            checkpoint.skip_unsafe_client_state = self._options.module_only
            objects = checkpoint.object_runs(0) + checkpoint.object_runs(control.rank)
            fetch_missing(control, checkpoint, objects, purpose)
        with fail_together(*together):
            self._match()
        if self._saved_groups != self._engine.mesh.sequence_groups:
            self._follow_data_rank()
        self._check_frozen()
        self._train_unfrozen_parameters()
        self._carried = Carried(self._engine)
        if self._optimizer and self._carried.nbytes:
            with fail_together(*together):
                self._find_errors()
        self._find_owned_state()

        runs = self._runs_to_read()
        if isinstance(checkpoint, Reader):
            fetch_missing(control, checkpoint, runs, purpose)
        with fail_together(*together):
            checkpoint.verify(runs)
            self._require_codes()
            if self._owned is not None:
                self._owned.read_outlines()

        note_resume(self._engine.runtime)
        with self._undone_on_failure(), fail_together(*together):
            self._restore_unsharded_state()
        self._engine.reconcile()
        if self._options.custom_load is not None:
            self._call_custom_load(self._options.custom_load)

        self._fill_shards()
        for name, generator in generators(self._engine.runtime.resources.device).items():
            if self._resumes and name in self._own.get("random", {}):
                generator.set_state(self._own["random"][name])
        client_state = self._own.get("client_state", self._training.client_state)
        loaders = self._training.loaders if self._resumes else []
        path, mid_accumulation = str(checkpoint.directory), self._accumulation is not None
        return LoadResult(path, client_state, checkpoint.progress, loaders, mid_accumulation)

    # Phases 2 and 3: match, and list what has to be verified

    def _match(self) -> None:
        engine, options, checkpoint = self._engine, self._options, self._checkpoint
        engine.runtime.resources.stores.check()
        self._training = training = checkpoint.training()
        self._own = checkpoint.own_state(self._passes.control.rank) or {}
        if checkpoint.world_size != self._passes.control.size:
            # A rank's own buffers and client state went with its share of the data.
            self._own = {"random": self._own.get("random", {})}
        self._saved_groups = checkpoint.sequence_groups()
        self._inventory = inventory = Inventory(engine)
        quantized = quantized_weights(engine.model, inventory)
        if not options.custom_load:
            require_same_forms(checkpoint.quantized_weights(), quantized, self._entries, inventory)
            require_merged_as_saved(checkpoint.peft_models(), engine.model)
        self._found = found = matching.ModelMatch(inventory, self._entries, not options.custom_load)
        self._frozen = frozen.FrozenMatch(checkpoint, inventory, quantized)
        strict = options.strict and not options.custom_load
        if found.untied:
            if strict:
                raise CheckpointError(
                    f"The model ties {listed(found.untied)} to other weights, but they were saved "
                    "apart, so one would be lost. Untie them, or pass load_module_strict=False."
                )
            self._warn(f"The model ties {listed(found.untied)} to weights whose values it takes.")
        entry_of = {item.tensor: name for item, name in found.pairs if item.info}
        self._groups = GroupMatch(training.optimizer, engine.groups, entry_of)
        if engine.stepper is not None and self._resumes:
            self._optimizer = matching.match_optimizer(engine, found, self._groups, training)
            # A parameter that joined the optimizer after the load would start from zero moments.
            # One that the model lacks too has an error of its own, in phase 4.
            unused = self._optimizer.unused
            if strict and (lost := [name for name in unused if name not in found.unexpected]):
                raise CheckpointError(
                    f"This optimizer lacks {listed(lost)}, whose saved state would be lost. Call "
                    "add_param_group before load_checkpoint. To leave that state out, pass "
                    "load_module_strict=False; to leave out all, load_optimizer_states=False."
                )
            if unused and not strict:
                self._warn(f"This optimizer lacks {listed(unused)}, whose saved state is left out.")
            matching.check_accumulation(engine, training)
            self._accumulation = training.accumulation or None
        wants_scheduler = options.scheduler and not options.module_only
        self._loads_scheduler = wants_scheduler and hasattr(engine.scheduler, "state_dict")
        if self._loads_scheduler:
            matching.check_scheduler(engine, training)

    def _follow_data_rank(self) -> None:
        """Take the generators of the rank that had this share of the data, and nothing else of it.

        The ranks of a new sequence group need the same ones, or a random collator would give them
        different batches.
        """
        checkpoint, control = self._checkpoint, self._passes.control
        firsts = [group[0] for group in self._saved_groups] or range(checkpoint.world_size or 0)
        data_rank = self._engine.mesh.data_rank(control.rank)
        sources = firsts[data_rank : data_rank + 1]  # none for a new share
        if isinstance(checkpoint, Reader):
            runs = [run for source in sources for run in checkpoint.object_runs(source)]
            fetch_missing(control, checkpoint, runs, self._purpose)
        with fail_together(self._passes.exchange, self._purpose, CheckpointError):
            own = next(map(checkpoint.own_state, sources), None) or {}
            self._own = {"random": own.get("random", {})}

    def _check_frozen(self) -> None:
        """Raise unless the model has the frozen weights that the checkpoint leaves out."""
        match, rank = self._frozen, self._passes.control.rank
        if self._options.custom_load or not self._engine.config.checkpoint.check_frozen_parameters:
            return
        if match.unexpected and not self._options.strict:
            self._warn(f"The model lacks {listed(match.unexpected)}, which the saved run had.")
        together = self._passes.exchange, self._purpose, CheckpointError
        with fail_together(*together) as sketches:
            checksums = frozen.own_checksums(match.items)
            sketches.mine = frozen.own_sketches(match.items, rank, checksums)
            self._engine.runtime.resources.stores.check()
        with fail_together(*together):
            match.require_same(sketches.by_rank)

    def _train_unfrozen_parameters(self) -> None:
        """Start to train the parameters that the saved run had unfrozen, to hold their state."""
        stepper, trained = self._engine.stepper, self._engine.runtime.reducer.gradients
        pairs = self._optimizer.pairs if self._optimizer else []
        with_state = [_info(item) for item, name in pairs if self._has_state(name)]
        if stepper and (params := [u.params[index] for u, index in with_state if u not in trained]):
            stepper.groups.shard_even_if_frozen(params)

    def _find_errors(self) -> None:
        self._errors, left_out = self._carried.find(self._checkpoint, self._passes.control.rank)
        if left_out:
            self._warn(
                "Its compression errors are for other ranks, another optimizer or other units. "
                "They are left out, and this engine's start from zero."
            )

    def _find_owned_state(self) -> None:
        match, stepper = self._optimizer, self._engine.stepper
        if match and stepper and isinstance(stepper.updater, OwnerUpdater):
            saved = {_info(item): (name, match.scalars[name]) for item, name in match.pairs}
            with fail_together(self._passes.exchange, self._purpose, CheckpointError):
                self._owned = OwnedLoad(stepper.updater, self._checkpoint, saved)

    def _has_state(self, name: str) -> bool:
        assert self._optimizer is not None
        entry = self._entries[name]
        return bool(entry.state or entry.gradient or self._optimizer.scalars[name])

    def _runs_to_read(self) -> list[ByteRange]:
        names = self._entries if self._options.custom_load else self._unsharded_entries().values()
        sources = [*self._weights(), *(source for _, source in self._states()), *self._gradients()]
        needed = [*(self._entries[name].values for name in names), *(s.needed() for s in sources)]
        needed += [copy.saved for copy in self._errors]
        owned = self._owned.runs() if self._owned else []
        return [run for series in needed for run in series.runs] + owned

    def _require_codes(self) -> None:
        """Raise if a weight that this engine stores in 8 bits is saved with an inf or a NaN."""
        for source in () if self._options.custom_load else self._weights():
            plan = source.info.unit.plan
            for _, values in source.read(self._checkpoint) if plan.encoding is torch.int8 else ():
                if not can_encode(values, plan.dtype):
                    raise no_code_error(plan.parameters[source.info.position])

    def _unsharded_entries(self) -> dict[str, str]:
        """Return the names of the entries that go through `load_state_dict`, by their keys."""
        keys, found = self._inventory.keys, self._found
        whole = {keys[n]: name for item, name in found.pairs if not item.info for n in item.names}
        return whole | {n: n for n in found.unexpected if self._entries[n].kind == "buffer"}

    def _weights(self) -> Iterator[PieceSource]:
        for item, name in self._found.pairs:
            if item.info is not None:
                yield PieceSource(item.info, entry := self._entries[name], entry.values)

    def _states(self) -> Iterator[tuple[str, PieceSource]]:
        for item, name in self._optimizer.pairs if self._optimizer and not self._owned else ():
            for key, series in self._entries[name].state.items():
                yield key, PieceSource(_info(item), self._entries[name], series)

    def _gradients(self) -> Iterator[PieceSource]:
        for info, entry, _ in self._weights() if self._accumulation else ():
            if entry.gradient is not None:
                yield PieceSource(info, entry, entry.gradient)

    # Phase 4: buffers, extra state and the scheduler, whose own code may refuse what it is given

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        engine, inventory = self._engine, self._inventory
        whole = (item for item in inventory.items.values() if item.info is None)
        state = {inventory.keys[n]: i.tensor.detach().clone() for i in whole for n in i.names}
        state |= {inventory.keys[name]: deepcopy(value) for name, value in inventory.extras.items()}
        with ExitStack() as undo:
            undo.callback(self._load_state_dict, state)
            if self._loads_scheduler:
                options = [{k: v for k, v in g.items() if k != "params"} for g in engine.groups]
                undo.callback(self._set_group_options, deepcopy(options))
                undo.callback(
                    engine.scheduler.load_state_dict, deepcopy(engine.scheduler.state_dict())
                )
            yield
            undo.pop_all()

    def _restore_unsharded_state(self) -> None:
        training, keys, found = self._training, self._inventory.keys, self._found
        if self._options.custom_load is None:
            state = {key: self._read_whole(name) for key, name in self._unsharded_entries().items()}
            extras = {plain_name(name): value for name, value in training.extras.items()}
            for name, value in (extras | self._own.get("buffers", {})).items():
                aliases = self._entries[name].aliases if name in self._entries else ()
                state.update({keys.get(one, one): value for one in (name, *aliases)})
            refused = self._load_state_dict(state).unexpected_keys
            if self._options.strict:
                left_out = self._frozen.names
                needed = *(n for n in found.missing if n not in left_out), *self._inventory.extras
                refused += self._frozen.unexpected
                unexpected = [name for name in found.unexpected if name not in state] + refused
                matching.require_all([n for n in needed if keys.get(n) not in state], unexpected)
        if self._loads_scheduler:
            scheduler = self._engine.scheduler
            assert training.scheduler is not None
            scheduler.load_state_dict(
                self._groups.scheduler_state(training.scheduler, scheduler.state_dict())
            )

    def _load_state_dict(self, state: dict[str, Any]) -> Any:
        versioned: Any = OrderedDict(state)  # without `_metadata`, modules assume an old version
        versioned._metadata = getattr(self._inventory.state, "_metadata", None)
        return self._engine.model.load_state_dict(versioned, strict=False)

    def _read_whole(self, name: str) -> Tensor:
        entry = self._entries[name]
        return entry.shaped(self._checkpoint.read(entry.values))

    def _call_custom_load(self, function: Callable[..., Any]) -> None:
        state: dict[str, Any] = {}
        with fail_together(self._passes.exchange, self._purpose, CheckpointError):
            for name, entry in self._entries.items():
                if not name.startswith(OUTSIDE):
                    state.update(dict.fromkeys((name, *entry.aliases), self._read_whole(name)))
            state.update(self._training.extras | self._own.get("buffers", {}))
        # The function may gather weights, so a rank that has finished must serve the others.
        barrier = barrier_exchange(self._passes, "load_checkpoint")
        with fail_together(barrier, self._purpose, CheckpointError):
            function(src=state, dst=self._engine.model)

    # Phase 5: the shards

    def _fill_shards(self) -> None:
        infos = [source.info for source in self._weights()]
        purpose = f"{self._purpose} has left the engine half loaded, so load again or stop. It"
        filling = fail_together(self._passes.exchange, purpose, CheckpointError)
        with overwriting_weights(infos, self._engine.runtime) as runtimes, filling:
            self._fill_weights()
            self._fill_optimizer()
            self._fill_gradients()
            self._carried.fill(self._checkpoint, self._errors)
            for runtime in runtimes:
                runtime.resources.stores.settle()

    def _fill_weights(self) -> None:
        for source in self._weights():
            (unit, index), entry = source.info, source.entry
            untrained = entry.kind == "frozen" or self._training.optimizer is None
            if untrained and entry.values.dtype != entry.dtype:
                unit.keep_master()  # it had one without being trained, as a moving average does
            is_outside = self._inventory.items[unit.params[index]].name.startswith(OUTSIDE)
            if self._options.custom_load is None or is_outside:
                source.copy_to(self._checkpoint, *dict.fromkeys([unit.master, unit.shard]))
            elif unit.has_master and (saved := [v for _, v in source.read(self._checkpoint)]):
                # The custom function has set the 16-bit weights. Add the masters' lower bits.
                unit.restore_precision(index, torch.cat(saved).to(unit.update_dtype))

    def _fill_optimizer(self) -> None:
        stepper, match, training = self._engine.stepper, self._optimizer, self._training
        if stepper is None or match is None:
            if stepper is not None:
                stepper.updater.forget_pending()
            # torch's schedulers keep the current rate in the optimizer, and go on from there.
            if self._loads_scheduler:
                self._set_group_options(self._groups.rates())
            return
        self._set_group_options(match.options)
        optimizer, state = stepper.updater.optimizer, stepper.updater.state
        for item, name in match.pairs:
            optimizer.state.pop(item.tensor, None)
            if self._has_state(name):
                optimizer.state[item.tensor].update(match.scalars[name])
        for key, source in self._states():
            (unit, index), dtype = source.info, source.series.dtype
            if dtype.is_floating_point and source.entry.values.dtype != unit.update_dtype:
                dtype = unit.update_dtype
            source.copy_to(self._checkpoint, state.shard(unit, key, dtype))
            optimizer.state[unit.params[index]][key] = state.view(unit, index, key)
        if self._owned is not None:
            self._owned.fill()
        if training.loss_scale is not None:
            stepper.loss_scale.load_state_dict(training.loss_scale)
        stepper.configure_reducer()

    def _set_group_options(self, options: list[dict[str, Any]]) -> None:
        for group, values in zip(self._engine.groups, options, strict=True):
            for key, value in values.items():
                if isinstance(group.get(key), Tensor):
                    group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = value

    def _fill_gradients(self) -> None:
        """Drop the present gradients, which belong to the old weights, and restore any saved."""
        runtime, saved, control = self._engine.runtime, self._accumulation, self._passes.control
        runtime.access.discard()
        runtime.access.untrained.discard()
        runtime.access.accumulating = saved is not None
        if saved is None:
            return
        reducer, weights, mine = runtime.reducer, saved["weights"], None
        factor = reducer.loss_scale / saved["loss_scale"]
        if any(weight is not None for weight in weights):
            copies = self._engine.mesh.loss_copies
            factor *= reducer.share * copies / saved["share"]
            mine = float(copies * sum(w or 0.0 for w in weights[control.rank :: control.size]))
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

    def _warn(self, message: str) -> None:
        if self._passes.control.rank == 0:
            logger.warning("%s: %s", self._purpose, message)


def _info(item: NamedTensor) -> ParamInfo:
    if (info := item.info) is None:
        raise CheckpointError(f"{item.name} has left its engine during the load.")
    return info
