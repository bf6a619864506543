"""Read and validate a trace file, whose format is in docs/guides/traces.md.

The file may be damaged, or come from another release or another tool, so pydantic checks all that
the report uses. The file's times are microseconds, and those of a `Trace` are seconds.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasPath, BaseModel, Field, TypeAdapter, ValidationError, field_validator
from typing_extensions import NotRequired, TypedDict  # pydantic refuses typing's before 3.12

from zeroimpl.config.schema import ZeroOptimization

VERSION = 1
"""The latest version of the format that this module reads."""

TRANSFERS = ("gather", "reduce", "optimizer", "model", "read", "write", "copy")
COLLECTIVES = TRANSFERS[:4]
MEETINGS = ("vote", "roll_call")
"""The causes of waits for small messages, which have no transfer of their own."""
MEMORY = ("weights", "gradients", "optimizer", "gathered", "buffers", "idle", "activations")
OFFLOADED = ("host", "disk", "spare", "staging")

_RECORD = 'Record one with `with engine.trace("trace.json"):`.'

Count = Annotated[int, Field(ge=0, lt=2**63)]
Microseconds = Annotated[float, Field(ge=-1e15, le=1e15)]
Groups = list[Annotated[list[Count], Field(min_length=1)]]
Store = Literal["device", "host", "disk"]


class ReportError(Exception):
    """A problem with the command's input or output. The message gives the cause and a remedy."""


class Parameter(BaseModel):
    name: str
    shape: list[Count]
    offset: Count

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class TraceStores(BaseModel):
    weights: Store
    gradients: Store
    optimizer: Store


class TraceUnit(BaseModel):
    name: str
    dtype: str
    itemsize: Annotated[Count, Field(gt=0)]
    trainable: bool
    tied: bool
    persistent: bool
    shard_numel: Annotated[Count, Field(gt=0)]
    stores: TraceStores
    parameters: list[Parameter]
    split: Count | None = None
    """For a unit of split parameters, its index in `Trace.splits`."""
    local: "TraceUnit | None" = None
    """And the part of it that the first rank computes with."""
    shard_groups: Groups = []
    """They are filled in from the trace's, or from those of its split."""

    @property
    def shards(self) -> int:
        return len(self.shard_groups[0])

    @cached_property
    def numel(self) -> int:
        """The elements of the parameters, without padding."""
        return sum(parameter.numel for parameter in self.parameters)


class ModelGroups(BaseModel):
    """The groups of ranks that compute a layer together, and the names of their collectives."""

    groups: Groups
    collectives: list[str]

    @property
    def ways(self) -> int:
        return len(self.groups[0])


class TraceSplit(ModelGroups):
    """The ranks of the parameters that are split along one dimension."""

    dimension: str
    shard_groups: Groups
    local_shard_groups: Groups
    same_part: Groups


class ExpertLayer(BaseModel):
    name: str
    experts: Annotated[int, Field(gt=0, le=2**20)]
    groups: Groups


class _Details(TypedDict, total=False):
    tokens: list[Count]
    training: bool
    cause: str
    bytes: Count
    overlapped: bool
    waited: Annotated[Microseconds, Field(ge=0)]
    early: bool
    wasted: bool
    obstacle: str


class _Span(TypedDict):
    ph: Literal["X"]
    pid: Count
    cat: str
    name: str
    ts: Microseconds
    dur: Annotated[Microseconds, Field(ge=0)]
    args: NotRequired[_Details]


class _Counter(TypedDict):
    ph: Literal["C"]
    pid: Count
    name: str
    ts: Microseconds
    args: dict[str, Annotated[int, Field(gt=-(2**63), lt=2**63)]]


_SPAN, _COUNTER = TypeAdapter(_Span), TypeAdapter(_Counter)


class WorkerDetails(NamedTuple):
    """Of a tile of an overlapped update, or of a transfer that the worker makes for one."""

    early: bool = False
    wasted: bool = False
    obstacle: str = ""
    waited: float = 0.0


class TraceEvent(NamedTuple):
    start: float
    end: float
    kind: str
    name: str
    cause: str = ""
    nbytes: int = 0
    worker: WorkerDetails | None = None
    """None for an event of the training thread."""

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Sample(NamedTuple):
    time: float
    levels: dict[str, int]

    @property
    def total(self) -> int:
        """The bytes of all kinds but `other`, which is constant."""
        return sum(self.levels.get(kind, 0) for kind in MEMORY)


class Arrival(NamedTuple):
    """The tokens that have come to each of one rank's experts, in one call of a layer."""

    time: float
    layer: str
    tokens: list[int]
    training: bool

    @property
    def total(self) -> int:
        return sum(self.tokens)


@dataclass
class Rank:
    events: list[TraceEvent] = field(default_factory=list)
    """Sorted by start, with an enclosing event before those inside it."""
    memory: list[Sample] = field(default_factory=list)
    offloaded: list[Sample] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)


class Trace(BaseModel):
    """A validated trace: the file's `zeroimpl` object, and each rank's events and samples."""

    name: str
    device: str
    nodes: Annotated[list[Count], Field(min_length=1)]
    shard_groups: Groups
    accumulation: Annotated[Count, Field(gt=0)]
    zero: ZeroOptimization = Field(validation_alias=AliasPath("config", "zero_optimization"))
    settings: dict[str, Any] = Field(validation_alias="config")
    """The whole config, by dotted key."""
    units: list[TraceUnit]
    splits: list[TraceSplit] = []
    sequence: ModelGroups | None = None
    expert_layers: list[ExpertLayer] = []
    spare_bytes_for_all: Count = 0
    ranks: list[Rank]

    @field_validator("zero", mode="before")
    @classmethod
    def _known_keys(cls, block: Any) -> Any:
        return _known(block, ZeroOptimization())

    @property
    def shards(self) -> int:
        return len(self.shard_groups[0])

    @property
    def ranks_per_node(self) -> int | None:
        """A shard group's ranks on each node. None unless it spans several nodes evenly."""
        nodes = [self.nodes[rank] for rank in self.shard_groups[0]]
        runs = [len(list(alike)) for _, alike in groupby(nodes)]
        regular = len(runs) == len(set(nodes)) > 1 and len(set(runs)) == 1
        return runs[0] if regular else None

    @cached_property
    def local_units(self) -> list[TraceUnit]:
        """The units as a rank gathers and reduces them, which is only its part of a split one."""
        return [unit.local or unit for unit in self.units]


def read_trace(path: Path, name: str) -> Trace:
    document = _parse(path)
    _check_origin(path, document)
    try:
        return _build(name, document)
    except ValueError as error:
        raise ReportError(f"{path} is damaged: {error}. Record the trace again.") from None


def _parse(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ReportError(f"Cannot read {path}: {error.strerror}. Name a trace's file.") from None
    if not data.strip():
        raise ReportError(f"{path} is empty. {_RECORD}")
    if data.startswith(b"\x1f\x8b"):
        raise ReportError(f"{path} is compressed. Unpack it with gunzip.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        if b'"zeroimpl"' not in data[:100]:
            raise ReportError(f"{path} is not JSON, so it is not a trace. {_RECORD}") from None
        remedy = "Copy it again, or record the trace again."
        raise ReportError(f"{path} is cut short or damaged ({error}). {remedy}") from None


def _check_origin(path: Path, document: Any) -> None:
    if not isinstance(document, dict) or "traceEvents" not in document:
        raise ReportError(f"{path} is not a trace: it has no traceEvents. {_RECORD}")
    if "zeroimpl" not in document:
        cause = "is a trace of another tool, such as torch.profiler, so open it in Perfetto"
        raise ReportError(f"{path} {cause}. A report needs zeroimpl's own. {_RECORD}")
    facts = document["zeroimpl"]
    version = facts.get("version") if isinstance(facts, dict) else None
    if type(version) is not int or version < 1:
        raise ReportError(f"{path} is damaged: it has no valid version. Record the trace again.")
    if version > VERSION:
        cause = f"has format version {version}, and this zeroimpl reads up to {VERSION}"
        raise ReportError(f"{path} {cause}. Upgrade zeroimpl.")


def _build(name: str, document: dict[str, Any]) -> Trace:
    try:
        trace = Trace.model_validate(document["zeroimpl"] | {"name": "", "ranks": []})
    except ValidationError as error:
        raise ValueError(_first_error("zeroimpl", error)) from None
    size = len(trace.nodes)
    for key, groups in _all_groups(trace):
        members = sorted(rank for group in groups for rank in group)
        if members != list(range(size)) or len({len(group) for group in groups}) > 1:
            raise ValueError(f"zeroimpl.{key} do not divide its {size} ranks evenly")
    for number, unit in enumerate(trace.units):
        unit.shard_groups = trace.shard_groups
        if unit.split is not None or unit.local is not None:
            if unit.split is None or unit.split >= len(trace.splits) or unit.local is None:
                raise ValueError(f"zeroimpl.units.{number} lacks its split or its local part")
            unit.shard_groups = trace.splits[unit.split].shard_groups
            unit.local.shard_groups = trace.splits[unit.split].local_shard_groups
    trace.name, trace.settings = name, dict(_flattened(trace.settings))
    trace.ranks = _ranks(document["traceEvents"], size)
    each = {layer.name: layer.experts / len(layer.groups[0]) for layer in trace.expert_layers}
    for rank in trace.ranks:  # the others are of another engine's layers
        rank.arrivals = [one for one in rank.arrivals if len(one.tokens) == each.get(one.layer)]
    return trace


def _all_groups(trace: Trace) -> Iterator[tuple[str, Groups]]:
    yield "shard_groups", trace.shard_groups
    for number, split in enumerate(trace.splits):
        for key in ("groups", "shard_groups", "local_shard_groups", "same_part"):
            yield f"splits.{number}.{key}", getattr(split, key)
    if trace.sequence is not None:
        yield "sequence.groups", trace.sequence.groups
    for number, layer in enumerate(trace.expert_layers):
        yield f"expert_layers.{number}.groups", layer.groups


def _ranks(events: Any, size: int) -> list[Rank]:
    if not isinstance(events, list):
        raise ValueError("traceEvents is not a list")
    ranks = [Rank() for _ in range(size)]
    for index, event in enumerate(events):
        try:
            _add(event, ranks)
        except ValidationError as error:
            raise ValueError(_first_error(f"traceEvents.{index}", error)) from None
        except IndexError:
            raise ValueError(f"traceEvents.{index}.pid is none of its {size} ranks") from None
    for rank in ranks:
        rank.events.sort(key=lambda event: (event.start, -event.end))
        rank.memory.sort(key=lambda sample: sample.time)
        rank.offloaded.sort(key=lambda sample: sample.time)
        rank.arrivals.sort(key=lambda arrival: arrival.time)
    return ranks


def _add(event: Any, ranks: list[Rank]) -> None:
    form = event.get("ph", "X") if isinstance(event, dict) else "X"
    if form == "X":
        span = _SPAN.validate_python(event)
        start, end, details = span["ts"], span["ts"] + span["dur"], span.get("args", {})
        if span["cat"] == "tokens":
            tokens = details.get("tokens", []), details.get("training", True)
            ranks[span["pid"]].arrivals.append(Arrival(start / 1e6, span["name"], *tokens))
            return
        more = details.get("cause", ""), details.get("bytes", 0), _of_worker(span["cat"], details)
        events = ranks[span["pid"]].events
        events.append(TraceEvent(start / 1e6, end / 1e6, span["cat"], span["name"], *more))
    elif form == "C" and event.get("name") in ("memory", "offloaded"):
        counter = _COUNTER.validate_python(event)
        samples = getattr(ranks[counter["pid"]], counter["name"])
        samples.append(Sample(counter["ts"] / 1e6, counter["args"]))


def _of_worker(kind: str, details: _Details) -> WorkerDetails | None:
    if kind != "overlapped" and not (kind in TRANSFERS and details.get("overlapped")):
        return None
    fate = details.get("early", False), details.get("wasted", False), details.get("obstacle", "")
    return WorkerDetails(*fate, details.get("waited", 0.0) / 1e6)


def _first_error(within: str, error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, (within, *fault['loc'])))}: {fault['msg']}"


def _known(block: Any, defaults: Any) -> Any:
    """Drop the config keys that would fail validation on this machine.

    Another release may have more keys, and `nvme_path` may name another machine's variables.
    """
    if not isinstance(block, dict) or not isinstance(defaults, BaseModel):
        return block
    keys = block.keys() & type(defaults).model_fields.keys() - {"nvme_path"}
    return {key: _known(block[key], getattr(defaults, key)) for key in keys}


def _flattened(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
