"""`manifest.json`, which lists the files of a save and says where each tensor is in them.

Its first line names the format and holds a checksum of the other lines. The pydantic models here
are its schema, and they limit every size, because a manifest may be damaged or forged.
"""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.checkpoint.paths import damaged, open_inside, read_exactly

NAME = "manifest.json"
VERSION = 1
MAX_BYTES = 2**27
MAX_DIMENSIONS = 64
MAX_RANKS = 2**20

RANK_FILE = r"[0-9a-f]{12}-rank[0-9]{5,7}\.safetensors"
DTYPES = {str(d)[len("torch.") :]: d for d in vars(torch).values() if isinstance(d, torch.dtype)}

_FIRST_LINE = '{{"format": "zeroimpl checkpoint", "version": {}, "checksum": "{}",\n'
_START = re.compile(rb'\{"format": "zeroimpl checkpoint", "version": ([0-9]{1,9}), ')
_SAVED_AT = re.compile(rb'[^\n]*\n"saved_at":([0-9]{1,19}),')
_HEAD = re.compile(
    rb'"progress":\{"global_steps":([0-9]{1,19}),.*?"files":\[\{"name":"([0-9a-f]{12})-'
)
_HEAD_BYTES = 1024
_MAX_PROBLEMS = 100


def _check_dtype(name: str) -> str:
    if name not in DTYPES or name.startswith(("qint", "quint")):
        raise ValueError("is no dtype of a plain tensor in this version of torch")
    return name


Natural = Annotated[int, Field(ge=0, lt=2**63)]
Dtype = Annotated[str, AfterValidator(_check_dtype)]


class _FirstError:
    """Stops the validation of a dict at its first error, as `fail_fast=True` does for a list."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], Any]) -> Any:
        return {**handler(source), "fail_fast": True}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


class CarriedModel(_Strict):
    """Where a rank's compression errors are in its file; see `checkpoint/carried.py`."""

    layout: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    offset: Natural
    nbytes: Natural


class File(_Strict):
    """One rank's file."""

    name: Annotated[str, Field(pattern=f"^{RANK_FILE}$")]
    checked_bytes: Natural
    """The size of the file without the table of checksums at its end."""
    checksum: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    """The checksum of that table."""
    objects: Annotated[dict[str, tuple[Natural, Natural]], _FirstError()]
    """The offset and the size of each pickled object."""
    carried: CarriedModel | None = None

    def spans(self) -> list[tuple[int, int]]:
        """Return the offset and the size of each record that belongs to no tensor."""
        carried = [(self.carried.offset, self.carried.nbytes)] if self.carried else []
        return [*self.objects.values(), *carried]


class SeriesModel(_Strict):
    dtype: Dtype
    runs: Annotated[list[tuple[Natural, Natural, Natural]], Field(fail_fast=True)]
    """For each run: the index of its file, its offset and its size."""


class Tensor(_Strict):
    """An `Entry`, as the manifest stores it."""

    kind: Literal["trained", "frozen", "buffer"]
    shape: Annotated[list[Natural], Field(max_length=MAX_DIMENSIONS)]
    dtype: Dtype
    order: Annotated[list[Natural], Field(max_length=MAX_DIMENSIONS)]
    aliases: Annotated[list[str], Field(fail_fast=True)]
    values: SeriesModel
    state: Annotated[dict[str, SeriesModel], _FirstError()]
    gradient: SeriesModel | None

    def all_series(self) -> list[SeriesModel]:
        return [self.values, *self.state.values(), *filter(None, [self.gradient])]

    @model_validator(mode="after")
    def _check(self) -> "Tensor":
        if sorted(self.order) != list(range(len(self.shape))):
            raise ValueError("its order does not list each dimension once")
        if math.prod(length or 1 for length in self.shape) >= 2**59:
            raise ValueError("its shape is too large")
        for series in self.all_series():
            needed = math.prod(self.shape) * DTYPES[series.dtype].itemsize
            if sum(nbytes for _, _, nbytes in series.runs) != needed:
                raise ValueError("its runs do not make up its shape")
        return self


class ProgressModel(_Strict):
    global_steps: Natural
    skipped_steps: Natural
    global_samples: Natural
    micro_steps: Natural
    window_start: Natural


class Manifest(_Strict):
    saved_at: Natural
    """Nanoseconds since 1970."""
    saved_by: str
    stage: Annotated[int, Field(ge=0, le=3)]
    progress: ProgressModel
    files: Annotated[list[File], Field(min_length=1, max_length=MAX_RANKS, fail_fast=True)]
    """One for each rank."""
    tensors: Annotated[dict[str, Tensor], _FirstError()]

    @model_validator(mode="after")
    def _check(self) -> "Manifest":
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("it lists a file twice")
        runs = [run for t in self.tensors.values() for s in t.all_series() for run in s.runs]
        runs += [(n, *span) for n, file in enumerate(self.files) for span in file.spans()]
        last = 0, 0
        for number, offset, nbytes in sorted(runs):
            if number >= len(self.files) or offset + nbytes > self.files[number].checked_bytes:
                raise ValueError("a run lies outside the files")
            if (number, offset) < last:  # or a small file could ask for unlimited memory
                raise ValueError("two runs overlap")
            last = number, offset + nbytes
        return self


def _first_line(version: int, rest: bytes) -> bytes:
    return _FIRST_LINE.format(version, xxhash.xxh3_64_hexdigest(rest, seed=version)).encode()


def encode(manifest: Manifest) -> bytes:
    rest = manifest.model_dump_json(exclude_defaults=True).encode()[1:] + b"\n"
    text = _first_line(VERSION, rest) + rest
    if len(text) > MAX_BYTES:
        raise CheckpointError(
            f"The manifest would have {len(text):,} bytes, and at most {MAX_BYTES:,} can be "
            "loaded. Raise zeroimpl.min_unit_size, so that tensors are cut into fewer runs."
        )
    return text


def decode(text: bytes, path: Path) -> Manifest:
    """Check and parse a manifest. `path` is only for the messages."""
    if (start := _START.match(text)) is None:
        raise damaged(path, "it does not begin as a manifest does")
    first, _, rest = text.partition(b"\n")
    if first + b"\n" != _first_line(version := int(start[1]), rest):
        raise damaged(path, "it does not match its checksum")
    if version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this zeroimpl reads up to version "
            f"{VERSION}. Upgrade zeroimpl."
        )
    try:
        return Manifest.model_validate_json(b"{" + rest)
    except ValidationError as error:
        if error.error_count() > _MAX_PROBLEMS:  # which would take long to list
            raise damaged(path, f"{error.error_count():,} of its fields are wrong") from None
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"]))[:200] or "the top level"
        raise damaged(path, f"at {where}, {problem['msg']}") from None


def read(directory: Path, limit: int | None = None) -> bytes:
    """Return the manifest's text, or only its first `limit` bytes."""
    descriptor = open_inside(directory, NAME)
    try:
        if (size := os.fstat(descriptor).st_size) > MAX_BYTES:
            raise damaged(directory / NAME, f"it has {size:,} bytes; the limit is {MAX_BYTES:,}")
        text = bytearray(min(size, limit or size))
        read_exactly(descriptor, memoryview(text), 0, directory / NAME)
        return bytes(text)
    finally:
        os.close(descriptor)


def saved_at(directory: Path) -> int | None:
    """Return the time of the save in a directory, or None if it seems to have no manifest."""
    try:
        head = read(directory, _HEAD_BYTES)
    except CheckpointError:
        return None
    found = _START.match(head) and _SAVED_AT.match(head)
    return int(found[1]) if found else None


class Head(NamedTuple):
    """The fields that can be read from the first bytes of a manifest."""

    global_steps: int
    save_id: str
    """What the names of the save's files begin with."""


def head(directory: Path) -> Head:
    """Tell which save a directory holds, without reading all of its manifest."""
    if (found := _HEAD.search(read(directory, _HEAD_BYTES))) is None:
        raise damaged(directory / NAME, "it does not begin as a manifest does")
    return Head(int(found[1]), found[2].decode())
