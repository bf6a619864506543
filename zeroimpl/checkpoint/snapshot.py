"""What one rank contributes to a save.

A weight is stored once, as its master: the 16-bit copy is the master, rounded. What all ranks have
alike is stored once too. Replicas split their shard among them, rank 0 stores the buffers, and
another rank stores only those of its own that differ.
"""

import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from zeroimpl.checkpoint import objects
from zeroimpl.checkpoint.carried import Carried
from zeroimpl.checkpoint.contents import CheckpointError, chunks
from zeroimpl.checkpoint.format.rank_file import Record
from zeroimpl.checkpoint.job import EngineState, Inventory, Item, model_config, order_of
from zeroimpl.checkpoint.safetensors.header import flat_on_host
from zeroimpl.device.device import generators
from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Shard

logger = logging.getLogger("zeroimpl")

VALUES, GRADIENT, STATE, CARRIED = "values", "gradient", "state/", "carried"


class Greeting(NamedTuple):
    """What a rank tells the others before anything is written."""

    save_id: str
    names: int
    """A checksum of the tensors' names and shapes."""
    digests: dict[str, int]
    """Rank 0's, of what may differ between ranks."""
    scalars: dict[str, dict[str, Any]]
    """The optimizer's, for the parameters that begin in this rank's shard."""
    used: dict[int, int]
    """By unit, a bit for each parameter that has a gradient."""
    uncounted: bool
    """A backward has run since the last `step`."""
    weight: float | None


class SnapshotPart(NamedTuple):
    """The elements of one series that are in one record."""

    name: str
    series: str
    dtype: str
    first: int
    key: str


@dataclass
class Snapshot:
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The manifest's fields for each, apart from its series."""
    records: dict[str, Record] = field(default_factory=dict)
    parts: list[SnapshotPart] = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    carried_layout: str | None = None

    def add_part(self, name: str, series: str, first: int, record: Record) -> None:
        self.records[key := f"{series}/{name}"] = record
        self.parts.append(SnapshotPart(name, series, _name(record.dtype), first, key))

    def add_object(self, name: str, data: bytes) -> None:
        self.records[name] = Record.of(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        self.objects.append(name)


class Collector:
    def __init__(self, job: EngineState, client_state: Any, without_frozen: bool) -> None:
        if not isinstance(client_state, dict | None):
            raise CheckpointError(f"client_state must be a dict, not {type(client_state)}.")
        self._job, self._rank = job, job.runtime.passes.control.rank
        self._inventory = inventory = Inventory(job)
        self._items = [
            item for item in inventory.items.values() if not without_frozen or not _is_frozen(item)
        ]
        self._client_state = self._encode("client_state", client_state or {})
        self._sharded = [(item, info) for item in self._items if (info := item.info)]
        self._whole = {
            item.name: flat_on_host(item.tensor) for item in self._items if not item.info
        }
        for unit in dict.fromkeys(info.unit for _, info in self._sharded):
            unit.sync_master()  # a gather in flight only reads this rank's slice

    def greeting(self) -> Greeting:
        runtime = self._job.runtime
        self._digests = {
            name: xxhash.xxh3_64_intdigest(
                flat.view(torch.uint8).numpy().data if len(flat) else b""
            )
            for name, flat in self._whole.items()
        }
        for name, value in self._inventory.extras.items():
            self._digests[name] = xxhash.xxh3_64_intdigest(self._encode(name, value))
        self._digests[""] = xxhash.xxh3_64_intdigest(self._client_state)
        shapes = [(item.name, item.described.shape) for item, _ in self._sharded]
        return Greeting(
            save_id=secrets.token_hex(6),
            names=xxhash.xxh3_64_intdigest(repr(shapes).encode()),
            digests=self._digests if self._rank == 0 else {},
            scalars=dict(self._scalars()),
            used={unit.number: g.used for unit, g in self._gradients().items() if g.used},
            uncounted=runtime.access.uncounted,
            weight=runtime.reducer.weight,
        )

    def snapshot(self, greetings: list[Greeting], loaders: list[dict[str, Any]]) -> Snapshot:
        """The records point at the live state, and must be copied before training goes on."""
        if len({greeting.names for greeting in greetings}) > 1:
            raise CheckpointError("The ranks' models differ. Change a model alike on every rank.")
        snapshot, used = Snapshot(), self._gradients_to_keep(greetings)
        for unit, gradient in self._gradients().items():
            if unit.number in used:
                gradient.prepare_for_checkpoint()
        for item in self._items:
            if (info := item.info) is None:
                self._add_whole(snapshot, item)
            else:
                has_gradient = bool(used.get(info.unit.number, 0) >> info.position & 1)
                self._add_sharded(snapshot, item, info, has_gradient)
        if self._rank == 0:
            training = self._training(greetings, loaders, bool(used))
            snapshot.add_object("training", objects.encode(training))
            snapshot.add_object("extras", objects.encode(self._inventory.extras))
            snapshot.add_object("model_config", objects.encode(model_config(self._job.model)))
        self._add_own(snapshot, greetings[0].digests)
        return snapshot

    def _gradients(self) -> dict[Unit, Gradient]:
        """Between two updates, those for another optimizer belong to the step as well."""
        reducer, access = self._job.runtime.reducer, self._job.runtime.access
        return reducer.gradients | (reducer.untrained if access.accumulating else {})

    def _add_whole(self, snapshot: Snapshot, item: Item) -> None:
        kind = "buffer"
        if isinstance(item.tensor, nn.Parameter):
            kind = "frozen" if _is_frozen(item) else "trained"
        snapshot.tensors[item.name] = _fields(item, kind, list(range(item.tensor.dim())))
        if self._rank == 0:
            snapshot.add_part(item.name, VALUES, 0, Record.of(self._whole[item.name]))

    def _add_sharded(
        self, snapshot: Snapshot, item: Item, info: ParamInfo, has_gradient: bool
    ) -> None:
        unit = info.unit
        kind = "frozen" if _is_frozen(item) else "trained"
        snapshot.tensors[item.name] = _fields(item, kind, order_of(info))
        first, span = _share(info)
        if span.start >= span.stop:
            return
        shards = {VALUES: unit.master}
        shards.update({STATE + key: shard for key, shard in self._elementwise(info).items()})
        for series, shard in shards.items():
            snapshot.add_part(item.name, series, first, _record(shard, span))
        if has_gradient:
            gradient = self._job.runtime.reducer.gradient_of(unit)
            snapshot.add_part(item.name, GRADIENT, first, _record(gradient.shard, span))

    def _add_own(self, snapshot: Snapshot, first: dict[str, int]) -> None:
        device = self._job.runtime.resources.device
        states = {name: generator.get_state() for name, generator in generators(device).items()}
        snapshot.add_object("random", objects.encode(states))
        if (carried := Carried(self._job)).nbytes:
            snapshot.records[CARRIED], snapshot.carried_layout = carried.record(), carried.layout
            if self._rank == 0:
                snapshot.add_object("carried_index", objects.encode(carried.index()))
        differing = {name for name, digest in self._digests.items() if first.get(name) != digest}
        if self._rank == 0 or "" in differing:
            snapshot.add_object("client_state", self._client_state)
        whole = {i.name: i.tensor.detach().clone() for i in self._items if i.name in differing}
        whole.update({n: value for n, value in self._inventory.extras.items() if n in differing})
        if whole:
            snapshot.add_object("buffers", objects.encode(whole))

    def _training(
        self, greetings: list[Greeting], loaders: list[dict[str, Any]], has_gradients: bool
    ) -> dict[str, Any]:
        job, reducer = self._job, self._job.runtime.reducer
        training: dict[str, Any] = {"optimizer": None, "loaders": loaders}
        if hasattr(job.scheduler, "state_dict"):
            training["scheduler"] = job.scheduler.state_dict()
            self._encode("scheduler's state", training["scheduler"])
            training["scheduler_name"] = type(job.scheduler).__name__
        if job.stepper is not None:
            training["loss_scale"] = job.stepper.loss_scale.state_dict()
            training["optimizer"] = {
                "name": type(job.stepper.updater.optimizer).__name__,
                "groups": [self._group(group) for group in job.groups],
                "scalars": {n: s for greeting in greetings for n, s in greeting.scalars.items()},
            }
        if has_gradients:
            training["accumulation"] = {
                "steps": job.accumulation_steps,
                "loss_scale": reducer.loss_scale,
                "share": reducer.share,
                "weights": [greeting.weight for greeting in greetings],
            }
        return training

    def _group(self, group: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        items = self._inventory.items
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        if not _is_plain(options):
            self._encode("optimizer's options", options)
        return [items[param].name for param in group["params"] if param in items], options

    def _scalars(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """A rank that owns no part of a parameter may never have counted its steps."""
        for item, info in self._sharded:
            if self._job.stepper is None or not self._is_optimized(info):
                continue
            first, span = _share(info)
            if first == 0 and span.start < span.stop:
                flat, state = self._elementwise(info), self._job.stepper.updater.state.of(*info)
                scalars = {key: _on_host(v) for key, v in state.items() if key not in flat}
                if not _is_plain(scalars):
                    self._encode(f"optimizer's state for {item.name}", scalars)
                yield item.name, scalars

    def _elementwise(self, info: ParamInfo) -> dict[str, Shard]:
        stepper = self._job.stepper
        return (
            stepper.updater.state.elementwise(*info) if stepper and self._is_optimized(info) else {}
        )

    def _is_optimized(self, info: ParamInfo) -> bool:
        stepper, (unit, index) = self._job.stepper, info
        has_state = stepper is not None and stepper.updater.optimizer.state.get(unit.params[index])
        return bool(has_state) and unit in self._job.runtime.reducer.gradients

    def _gradients_to_keep(self, greetings: list[Greeting]) -> dict[int, int]:
        """A resumed script begins with a forward, so only what `step` has counted may be kept."""
        used: dict[int, int] = {}
        for number, bits in (pair for greeting in greetings for pair in greeting.used.items()):
            used[number] = used.get(number, 0) | bits
        uncounted = any(greeting.uncounted for greeting in greetings)
        if uncounted or (used and not self._job.runtime.access.accumulating):
            if self._rank == 0:
                logger.warning(
                    "The checkpoint lacks the gradients since the last update. Save after "
                    "engine.step(), for a resumed run to equal this one."
                )
            return {}
        return used

    def _encode(self, what: str, value: Any) -> bytes:
        """Say now, and not on the day of a crash, what will stand in the way of loading."""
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
    """Such values need no trial load, which would add to the stall of every save."""
    flat = (one for v in values.values() for one in (v if type(v) in (tuple, list) else [v]))
    return all(type(one) in (bool, int, float, str, Tensor, type(None)) for one in flat)


def _is_frozen(item: Item) -> bool:
    """A parameter that has been trained, and frozen since, counts as trained."""
    if (info := item.info) is not None and info.unit.plan.trainable:
        return False
    return isinstance(item.tensor, nn.Parameter) and not item.tensor.requires_grad


def _share(info: ParamInfo) -> tuple[int, slice]:
    """Return the first element of a parameter that this rank saves, and their span in its shard."""
    unit, index = info
    piece, replicas, numel = unit.pieces[index], unit.resources.comm.replicate, unit.shard.numel
    start = max(piece.in_shard.start, numel * replicas.rank // replicas.size)
    stop = min(piece.in_shard.stop, numel * (replicas.rank + 1) // replicas.size)
    return piece.in_parameter.start + start - piece.in_shard.start, slice(start, stop)


def _record(shard: Shard, span: slice) -> Record:
    read = partial(_read, shard, span)
    return Record(span.stop - span.start, shard.dtype, read, shard.store.in_memory)


def _read(shard: Shard, span: slice) -> Iterator[Tensor]:
    for chunk in [span] if shard.store.in_memory else chunks(span):
        with shard.viewing(chunk) as tensor:
            yield tensor


def _fields(item: Item, kind: str, order: list[int]) -> dict[str, Any]:
    shape, dtype = list(item.described.shape), _name(item.described.dtype)
    return {"kind": kind, "shape": shape, "dtype": dtype, "order": order, "aliases": item.names[1:]}


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
