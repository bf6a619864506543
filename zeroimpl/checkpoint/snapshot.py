"""Deciding what one rank writes in a save.

A weight is stored once, as its fp32 master, since the 16-bit weight is the master rounded. State
that several ranks have alike is stored once too. Ranks that are replicas of one shard split it
among them, unless any weight differs between replicas: a checkpoint must be one model, so the first
then writes everything. Rank 0 stores the buffers, the extra state and `client_state`, and another
rank stores only those of its own that differ from rank 0's.
"""

import json
import logging
import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from zeroimpl.checkpoint import frozen, objects
from zeroimpl.checkpoint.adapters import describe_peft_models
from zeroimpl.checkpoint.baseline import changed_names, own_change
from zeroimpl.checkpoint.carried import Carried
from zeroimpl.checkpoint.contents import CheckpointError, chunks
from zeroimpl.checkpoint.engine_state import (
    EngineState,
    Inventory,
    NamedTensor,
    model_config,
    order_of,
    part_to_save,
)
from zeroimpl.checkpoint.fingerprint import Sketch
from zeroimpl.checkpoint.format.rank_file import Record
from zeroimpl.checkpoint.owned import owned_records, owned_scalars
from zeroimpl.checkpoint.quantized import quantized_weights
from zeroimpl.checkpoint.safetensors import flat_on_host
from zeroimpl.device.rng import generators
from zeroimpl.optim.owners.updater import OwnerUpdater
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard

logger = logging.getLogger("zeroimpl")

VALUES, GRADIENT, STATE, CARRIED = "values", "gradient", "state/", "carried"
"""How the keys of a rank's records begin."""
_CLIENT_STATE = ""
"""Its key among the digests, which no tensor can have."""


class RankSummary(NamedTuple):
    """What a rank tells the others before anything is written."""

    save_id: str
    """Rank 0's begins the names of all files of this save."""
    names: int
    """A checksum of the sharded tensors' names and shapes."""
    digests: dict[str, int]
    """On rank 0, a checksum of each buffer, each extra state and `client_state`."""
    scalars: dict[str, dict[str, Any]]
    """The optimizer's scalar state, for the parameters whose first element this rank saves."""
    used: dict[int, int]
    """By unit, a bit for each parameter that has a gradient."""
    uncounted: bool
    """A backward has run since the last `step`."""
    weight: float | None
    """The sum of the weights that this rank's losses have had since the last update."""
    sketches: dict[str, Sketch]
    """Of this rank's parts of the frozen weights that are left out."""


class SnapshotPart(NamedTuple):
    """Says which elements of which series the record under `key` holds."""

    name: str
    series: str
    dtype: str
    first: int
    key: str


@dataclass
class Snapshot:
    """The records of one rank's file, and what the manifest has to say about them."""

    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The manifest's fields for each tensor, apart from its series."""
    records: dict[str, Record] = field(default_factory=dict)
    parts: list[SnapshotPart] = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    """The keys of the records that are pickled objects, or the bytes of an owner's state."""
    carried_layout: str | None = None

    def add_part(self, name: str, series: str, first: int, record: Record) -> None:
        self.records[key := f"{series}/{name}"] = record
        self.parts.append(SnapshotPart(name, series, _dtype_name(record.dtype), first, key))

    def add_object(self, name: str, data: bytes) -> None:
        self.records[name] = Record.of(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        self.objects.append(name)


class StateCollector:
    """Collects one rank's state for one save.

    `save.py` exchanges the result of `frozen_changes` with all ranks, and passes all of them to
    `summary`. It does the same with that result and `snapshot`.
    """

    def __init__(self, engine: EngineState, client_state: Any, without_frozen: bool) -> None:
        if not isinstance(client_state, dict | None):
            raise CheckpointError(f"client_state must be a dict, not {type(client_state)}.")
        self._engine, self._rank = engine, engine.runtime.passes.control.rank
        self._inventory = inventory = Inventory(engine)
        self._peft = describe_peft_models(engine.model, inventory)
        self._quantized = quantized_weights(engine.model, inventory)
        self._items, self._left_out = list(inventory.items.values()), list[NamedTensor]()
        self._without_frozen, self._checksums = without_frozen, dict[str, int]()
        self._client_state = self._encode("client_state", client_state or {})
        updater = engine.stepper.updater if engine.stepper else None
        self._owners = updater if isinstance(updater, OwnerUpdater) else None

    def frozen_changes(self) -> dict[str, int]:
        """Return this rank's `own_change` of each frozen weight, if those are to be left out."""
        items = [i for i in self._items if self._without_frozen and _kind(i) == "frozen"]
        self._checksums = now = frozen.own_checksums(items)
        return {item.name: own_change(item.info, now[item.name]) for item in items if item.info}

    def summary(self, changes: Iterable[dict[str, int]], apart: Collection[Unit]) -> RankSummary:
        """`apart` are the units whose replicas differ."""
        self._shared = not apart
        if self._without_frozen:
            differing = {item.name for item in self._items if item.info and item.info.unit in apart}
            self._leave_out_frozen(changed_names(changes) | differing)
        self._sharded = [(item, info) for item in self._items if (info := item.info)]
        self._whole = {i.name: flat_on_host(i.tensor) for i in self._items if not i.info}
        for unit in dict.fromkeys(info.unit for _, info in self._sharded):
            unit.sync_master()  # no need to wait for a gather in flight, which only reads the shard
        runtime = self._engine.runtime
        data: dict[str, Any] = {_CLIENT_STATE: self._client_state}
        for name, flat in self._whole.items():
            data[name] = flat.view(torch.uint8).numpy().data if len(flat) else b""
        data |= {name: self._encode(name, value) for name, value in self._inventory.extras.items()}
        self._digests = {name: xxhash.xxh3_64_intdigest(one) for name, one in data.items()}
        shapes = [(item.name, item.described.shape) for item, _ in self._sharded]
        sketches = frozen.own_sketches(self._left_out, self._rank, self._checksums)
        return RankSummary(
            save_id=secrets.token_hex(6),
            names=xxhash.xxh3_64_intdigest(repr(shapes).encode()),
            digests=self._digests if self._rank == 0 else {},
            scalars=dict(self._scalars()),
            used={unit.number: g.used for unit, g in self._gradients().items() if g.used},
            uncounted=runtime.access.uncounted,
            weight=runtime.reducer.weight,
            sketches=sketches,
        )

    def snapshot(self, summaries: list[RankSummary], loaders: list[dict[str, Any]]) -> Snapshot:
        """List this rank's records. They view live state, and must be copied at once."""
        if len({summary.names for summary in summaries}) > 1:
            raise CheckpointError("The ranks' models differ. Change a model alike on every rank.")
        snapshot, used = Snapshot(), self._gradients_to_keep(summaries)
        for unit, gradient in self._gradients().items():
            if unit.number in used:
                gradient.prepare_for_checkpoint()
        for item in self._items:
            snapshot.tensors[item.name] = _manifest_fields(item)
            if (info := item.info) is not None:
                has_gradient = bool(used.get(info.unit.number, 0) >> info.position & 1)
                self._add_sharded(snapshot, item.name, info, has_gradient)
            elif self._rank == 0:
                snapshot.add_part(item.name, VALUES, 0, Record.of(self._whole[item.name]))
        if self._rank == 0:
            training = self._training(summaries, loaders, bool(used))
            snapshot.add_object("training", objects.encode(training))
            snapshot.add_object("extras", objects.encode(self._inventory.extras))
            snapshot.add_object("model_config", objects.encode(model_config(self._engine.model)))
            self._add_descriptions(snapshot, summaries)
        self._add_own(snapshot, summaries[0].digests)
        if self._owners is not None:
            owned = owned_records(self._owners, {info: item.name for item, info in self._sharded})
            snapshot.records.update(owned)
            snapshot.objects.extend(owned)
        return snapshot

    def _leave_out_frozen(self, changed: set[str]) -> None:
        """Move the frozen base from `_items` to `_left_out`, a quantized weight as a whole."""
        kept = changed | {name for record in self._peft for name in record.kept}
        for weight in self._quantized.values():
            if not kept.isdisjoint(weight.names):
                kept.update(weight.names)
        weights = [weight for weight in self._quantized.values() if kept.isdisjoint(weight.names)]
        parts = {name for weight in weights for name in weight.parts}
        settings = {name for weight in weights for name in weight.others}
        items, self._items = self._items, []
        for item in items:
            if (_kind(item) == "frozen" or item.name in parts) and kept.isdisjoint(item.names):
                self._left_out.append(item)
            elif item.name not in settings:
                self._items.append(item)

    def _add_descriptions(self, snapshot: Snapshot, summaries: list[RankSummary]) -> None:
        """Add what is known of the model and the job beyond the tensors, where there is any."""
        left_out = frozen.fingerprints(self._left_out, (one.sketches for one in summaries))
        for name, description in {
            "left_out": {name: fingerprint.to_dict() for name, fingerprint in left_out.items()},
            "quantized": {name: vars(weight) for name, weight in self._quantized.items()},
            "peft": [record.to_dict() for record in self._peft],
            "sequence_groups": self._engine.mesh.sequence_groups,
        }.items():
            if description:
                snapshot.add_object(name, objects.encode(json.dumps(description)))

    def _gradients(self) -> dict[Unit, Gradient]:
        """Return the units' gradients. Between two updates, those of untrained units count too."""
        reducer, access = self._engine.runtime.reducer, self._engine.runtime.access
        return reducer.gradients | (reducer.untrained if access.accumulating else {})

    def _add_sharded(
        self, snapshot: Snapshot, name: str, info: ParamInfo, has_gradient: bool
    ) -> None:
        first, span = part_to_save(info, self._shared)
        if span.start >= span.stop:
            return
        shards = {VALUES: info.unit.master}
        if state := self._state_of(info):
            shards.update({STATE + key: shard for key, shard in state.elementwise(*info).items()})
        if has_gradient:
            shards[GRADIENT] = self._engine.runtime.reducer.gradient_of(info.unit).shard
        for series, shard in shards.items():
            snapshot.add_part(name, series, first, _record(shard, span))

    def _add_own(self, snapshot: Snapshot, first: dict[str, int]) -> None:
        """Add what belongs to this rank alone, and what differs from `first`, rank 0's digests."""
        device = self._engine.runtime.resources.device
        states = {name: generator.get_state() for name, generator in generators(device).items()}
        snapshot.add_object("random", objects.encode(states))
        if (carried := Carried(self._engine)).nbytes:
            snapshot.records[CARRIED], snapshot.carried_layout = carried.record(), carried.layout
            if self._rank == 0:
                snapshot.add_object("carried_index", objects.encode(carried.index()))
        differing = {name for name, digest in self._digests.items() if first.get(name) != digest}
        if self._rank == 0 or _CLIENT_STATE in differing:
            snapshot.add_object("client_state", self._client_state)
        whole = {i.name: i.tensor.detach().clone() for i in self._items if i.name in differing}
        whole.update({n: value for n, value in self._inventory.extras.items() if n in differing})
        if whole:
            snapshot.add_object("buffers", objects.encode(whole))

    def _training(
        self, summaries: list[RankSummary], loaders: list[dict[str, Any]], has_gradients: bool
    ) -> dict[str, Any]:
        """Return the fields of a `TrainingState` that are saved as one object."""
        engine, reducer = self._engine, self._engine.runtime.reducer
        training: dict[str, Any] = {"optimizer": None, "loaders": loaders}
        if hasattr(engine.scheduler, "state_dict"):
            training["scheduler"] = engine.scheduler.state_dict()
            self._encode("scheduler's state", training["scheduler"])
            training["scheduler_name"] = type(engine.scheduler).__name__
        if engine.stepper is not None:
            training["loss_scale"] = engine.stepper.loss_scale.state_dict()
            training["optimizer"] = {
                "name": type(engine.stepper.updater.optimizer).__name__,
                "groups": [self._group(group) for group in engine.groups],
                "scalars": {n: s for summary in summaries for n, s in summary.scalars.items()},
            }
        if has_gradients:
            copies = engine.mesh.loss_copies  # the file counts each loss once
            training["accumulation"] = {
                "steps": engine.accumulation_steps,
                "loss_scale": reducer.loss_scale,
                "share": reducer.share * copies,
                "weights": [one.weight and one.weight / copies for one in summaries],
            }
        return training

    def _group(self, group: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        items = self._inventory.items
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        if not _is_plain(options):
            self._encode("optimizer's options", options)
        return [items[param].name for param in group["params"] if param in items], options

    def _scalars(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the scalar state, such as `step`, of the parameters that begin on this rank.

        Rank 0 cannot supply all of it: a rank that owns no part of a parameter may never have
        counted its steps.
        """
        if self._owners is not None and self._rank == 0:
            names = {info: item.name for item, info in self._sharded}
            yield from owned_scalars(self._owners, names).items()
        for item, info in self._sharded:
            first, span = part_to_save(info, self._shared)
            if first == 0 and span.start < span.stop and (state := self._state_of(info)):
                flat = state.elementwise(*info)
                scalars = {k: _on_host(v) for k, v in state.of(*info).items() if k not in flat}
                if not _is_plain(scalars):
                    self._encode(f"optimizer's state for {item.name}", scalars)
                yield item.name, scalars

    def _state_of(self, info: ParamInfo) -> Any:
        """Return the optimizer's sharded state, if it has any for this parameter."""
        stepper, (unit, index) = self._engine.stepper, info
        if stepper is None or self._owners or unit not in self._engine.runtime.reducer.gradients:
            return None
        return stepper.updater.optimizer.state.get(unit.params[index]) and stepper.updater.state

    def _gradients_to_keep(self, summaries: list[RankSummary]) -> dict[int, int]:
        """Return, by unit, a bit for each parameter whose gradient is to be saved.

        A resumed script begins with a forward. If a backward has run that `step` has not counted
        yet, the script would repeat that micro-batch, so no gradient is saved.
        """
        used: dict[int, int] = {}
        for number, bits in (pair for summary in summaries for pair in summary.used.items()):
            used[number] = used.get(number, 0) | bits
        uncounted = any(summary.uncounted for summary in summaries)
        if uncounted and self._engine.runtime.access.accumulating:
            raise CheckpointError(
                "This save comes between a backward and its step, so it would lose the earlier "
                "micro-batches of this update. Save after engine.step()."
            )
        if uncounted or (used and not self._engine.runtime.access.accumulating):
            if self._rank == 0 and (uncounted or self._engine.runtime.access.had_backward):
                logger.warning(
                    "The checkpoint lacks the gradients of the last backward, as one of plain "
                    "PyTorch would, so a resumed script must repeat it. Or save after "
                    "engine.step()."
                )
            return {}
        return used

    def _encode(self, what: str, value: Any) -> bytes:
        """Pickle a value and try to load it, so that a problem shows now and not after a crash."""
        named: list[Any] = []
        try:
            data = objects.encode(value, named)
        except Exception as error:
            raise CheckpointError(
                f"The {what} cannot be pickled: {error}. Leave that object out."
            ) from error
        try:
            objects.decode(data)
        except objects.UnsafeObjectError as error:
            try:
                objects.decode(data, trusted=named)
            except objects.UnsafeObjectError as worse:
                raise CheckpointError(f"The {what} could never be loaded: {worse}.") from None
            if self._rank == 0:
                logger.warning("The checkpoint's %s will not load as it is: %s.", what, error)
        return data


def _is_plain(values: dict[str, Any]) -> bool:
    """Tell whether values are sure to load. They skip the trial load, which costs time."""
    flat = (one for v in values.values() for one in (v if type(v) in (tuple, list) else [v]))
    return all(type(one) in (bool, int, float, str, Tensor, type(None)) for one in flat)


def _kind(item: NamedTensor) -> str:
    """Classify a tensor. A parameter that has been trained, and frozen since, counts as trained."""
    if not isinstance(item.tensor, nn.Parameter):
        return "buffer"
    in_trained_unit = (info := item.info) is not None and info.unit.plan.trainable
    return "trained" if in_trained_unit or item.tensor.requires_grad else "frozen"


def _record(shard: Shard, span: slice) -> Record:
    def read() -> Iterator[Tensor]:
        for chunk in [span] if shard.store.in_memory else chunks(span):
            with shard.viewing(chunk) as tensor:
                yield tensor

    return Record(span.stop - span.start, shard.dtype, read, shard.store.in_memory)


def _manifest_fields(item: NamedTensor) -> dict[str, Any]:
    shape, dtype, kind = list(item.described.shape), _dtype_name(item.described.dtype), _kind(item)
    order = order_of(item.info) if item.info else list(range(len(shape)))
    return {"kind": kind, "shape": shape, "dtype": dtype, "order": order, "aliases": item.names[1:]}


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
