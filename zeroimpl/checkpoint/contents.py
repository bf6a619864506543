"""What a checkpoint holds, whichever format it is in.

A checkpoint has an `Entry` for each tensor of the model. The entry's weight, and each element-wise
state of the optimizer, is a `Series`: the elements in one flat order, cut into runs of bytes that
lie in files. Nothing records units, padding or the stage.

    weight [4 x 3]   |0 1 2 3 4 5 6|7 8 9 10 11|      saved by two ranks, in two runs
                      rank 0's file rank 1's file
                     |0 1 2 3|4 5 6 7|8 9 10 11|      loaded by three

To load into another world size, stage or plan, a rank therefore only intersects the runs with the
interval that it owns, which `Series.cut` does.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from zeroimpl.checkpoint.adapters import PeftRecord
    from zeroimpl.checkpoint.fingerprint import Fingerprint
    from zeroimpl.checkpoint.quantized import QuantizedWeight

CHUNK = 2**20
"""The most elements of a sharded tensor that pass through memory at once."""
OUTSIDE = "(outside the model"
"""The prefix of the name of a parameter that is in the optimizer but not in the model."""
OWNED = "owned/"
"""The prefix of the records of optimizer state that is divided among owners: see `owned.py`."""


def chunks(span: slice) -> Iterator[slice]:
    """Cut a span into spans of at most `CHUNK` elements."""
    return (slice(s, min(s + CHUNK, span.stop)) for s in range(span.start, span.stop, CHUNK))


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit the engine."""


class ByteRange(NamedTuple):
    """A run: consecutive bytes of one file."""

    file: str
    """A path relative to the tag's directory, with forward slashes."""
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Series:
    """A flat tensor in a checkpoint: the bytes of its runs, one after another."""

    dtype: torch.dtype
    runs: tuple[ByteRange, ...]

    @property
    def numel(self) -> int:
        return sum(run.nbytes for run in self.runs) // self.dtype.itemsize

    def cut(self, span: slice) -> "Series":
        """Return the elements from `span.start` to `span.stop`."""
        start, stop = span.start * self.dtype.itemsize, span.stop * self.dtype.itemsize
        runs, position = [], 0
        for run in self.runs:
            first, last = max(start, position), min(stop, position + run.nbytes)
            if first < last:
                runs.append(ByteRange(run.file, run.offset + first - position, last - first))
            position += run.nbytes
        return Series(self.dtype, tuple(runs))

    def read(self, read_into: Callable[[ByteRange, Tensor], None]) -> Tensor:
        """Return a flat tensor on the host, which `read_into` fills with the bytes of each run."""
        out = torch.empty(self.numel, dtype=self.dtype, device="cpu")
        if self.numel:
            parts = out.view(torch.uint8).split([run.nbytes for run in self.runs])
            for run, part in zip(self.runs, parts, strict=True):
                read_into(run, part)
        return out


@dataclass
class Entry:
    """One tensor of the model's state dict, with what the optimizer keeps for it."""

    kind: Literal["trained", "frozen", "buffer"]
    shape: tuple[int, ...]
    dtype: torch.dtype
    """As the model held it. `values` has a wider dtype if the weight had an fp32 master."""
    order: tuple[int, ...]
    """The dimensions from the slowest to the fastest in every series; (0, 1, ...) is row-major."""
    values: Series
    aliases: tuple[str, ...] = ()
    """The other names of a tied tensor."""
    state: dict[str, Series] = field(default_factory=dict)
    """The optimizer's state that has an element for each of the weight's, such as `exp_avg`."""
    gradient: Series | None = None
    """The gradient that had accumulated, if the save came between two updates."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def all_series(self) -> list[Series]:
        return [self.values, *self.state.values(), *filter(None, [self.gradient])]

    def shaped(self, flat: Tensor) -> Tensor:
        """View the whole of one of its series in the tensor's shape."""
        dimensions = sorted(range(len(self.order)), key=self.order.__getitem__)
        return flat.view([self.shape[d] for d in self.order]).permute(dimensions)

    def has_order(self, order: Sequence[int]) -> bool:
        """Tell whether another order of the dimensions gives the same sequence of elements."""
        mine, other = ([d for d in o if self.shape[d] > 1] for o in (self.order, order))
        return mine == other


@dataclass
class Progress:
    """The engine's counters."""

    global_steps: int = 0
    skipped_steps: int = 0
    global_samples: int = 0
    micro_steps: int | None = None
    """None if the format does not record it. A new accumulation window then begins."""
    window_start: int = 0
    """A micro-step at which an accumulation window began."""


@dataclass
class SavedOptimizer:
    """The optimizer's state, apart from what is element-wise and so is in the entries."""

    name: str | None
    """The name of its class, if the format records it."""
    groups: list[tuple[list[str], dict[str, Any]]]
    """For each parameter group, the names of its entries and its options."""
    scalars: dict[str, dict[str, Any]]
    """By entry, the state that is one value for the whole tensor, such as `step`."""
    flaw: str | None = None
    """If training must not go on from this state, the reason."""


@dataclass
class TrainingState:
    """The small state that is the same on every rank and belongs to no entry."""

    optimizer: SavedOptimizer | None = None
    scheduler: dict[str, Any] | None = None
    scheduler_name: str | None = None
    loss_scale: dict[str, Any] | None = None
    """As `LossScale.state_dict` gives it."""
    client_state: dict[str, Any] = field(default_factory=dict)
    loaders: list[dict[str, Any]] = field(default_factory=list)
    """Where each of the engine's data loaders stood."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The rest of the model's state dict, such as what `get_extra_state` returns."""
    accumulation: dict[str, Any] | None = None
    """If the entries have gradients: the accumulation steps, and the factors in the gradients."""
    model_config: str | None = None
    """The `config.json` of a Transformers model."""


class Checkpoint(ABC):
    """An opened checkpoint: the interface between the formats and all that reads them.

    `opening.py` returns one, which is either a `Reader` or a `DeepSpeedCheckpoint`. Opening reads
    only the list of entries. Reading does not check the data, so call `verify` on the runs first.
    Every failure is a `CheckpointError` that names the file.
    """

    directory: Path
    """The tag's directory."""
    format: str
    """The format's name and version, for people to read."""
    world_size: int | None
    stage: int | None
    progress: Progress
    entries: dict[str, Entry]
    """In the order of the state dict."""

    @abstractmethod
    def training(self) -> TrainingState:
        """Read the state that belongs to no entry."""

    def model_extras(self) -> tuple[dict[str, Any], str | None]:
        """Read only `extras` and `model_config`."""
        training = self.training()
        return training.extras, training.model_config

    def left_out(self) -> "dict[str, Fingerprint]":
        """Read the fingerprints of the frozen weights that it leaves out, if it has any."""
        return {}

    def quantized_weights(self) -> "dict[str, QuantizedWeight]":
        """Read the list of quantized weights, whether their parts are saved or left out."""
        return {}

    def peft_models(self) -> "list[PeftRecord]":
        """Read what it records of the model's PEFT adapters."""
        return []

    def sequence_groups(self) -> tuple[tuple[int, ...], ...]:
        """Read which of the saving ranks shared each batch. It is empty if no two did."""
        return ()

    def own_state(self, rank: int) -> dict[str, Any] | None:
        """Read what one rank saved for itself alone, such as the state of its generators."""
        return None

    def carried(self, rank: int) -> tuple[str, ByteRange] | None:
        """Return the layout's checksum and the place of a rank's errors; see `carried.py`."""
        return None

    def carried_index(self) -> Any:
        """Read the index of those errors, if the checkpoint has one."""
        return None

    def owned_records(self) -> dict[str, ByteRange]:
        """Return, by key, the records of optimizer state that is divided among owners."""
        return {}

    def all_runs(self) -> list[ByteRange]:
        """Return what has to be verified to check the whole checkpoint."""
        return [run for e in self.entries.values() for s in e.all_series() for run in s.runs]

    def has_checksum(self, run: ByteRange) -> bool:
        """Say whether `verify` would notice a changed byte in this run."""
        return True

    @abstractmethod
    def verify(self, runs: Iterable[ByteRange]) -> None:
        """Raise unless these runs can be read, and are as they were written."""

    @abstractmethod
    def read_into(self, run: ByteRange, out: Tensor) -> None:
        """Fill a flat `uint8` tensor on the host, of `run.nbytes` elements."""

    @abstractmethod
    def close(self) -> None:
        """Close the files."""

    def read(self, series: Series) -> Tensor:
        """Return a flat tensor on the host. Cut a large series first."""
        return series.read(self.read_into)
