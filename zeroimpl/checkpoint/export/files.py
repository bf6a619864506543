"""Files of whole weights, as `from_pretrained` reads them, written a chunk at a time."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.checkpoint.format.publishing import writing
from zeroimpl.checkpoint.matching import listed
from zeroimpl.checkpoint.paths import sync_directory, temporary_name, write_all
from zeroimpl.checkpoint.safetensors import header
from zeroimpl.checkpoint.safetensors.header import Described, flat_on_host


class Batch:
    """Files that take their names together at the end, so that a failure leaves the old ones."""

    def __init__(self) -> None:
        self._temporary: dict[Path, Path] = {}

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            for path, temporary in self._temporary.items() if kind is None else ():
                with writing(path, 0):
                    os.replace(temporary, path)
                    sync_directory(path.parent)
        finally:
            for temporary in self._temporary.values():
                with suppress(OSError):
                    os.unlink(temporary)

    @contextmanager
    def create(self, path: Path, nbytes: int = 0) -> Iterator[int]:
        """Yield a descriptor."""
        with writing(path, nbytes):
            os.makedirs(path.parent, exist_ok=True)
            self._temporary[path] = temporary_name(path)
            with open(self._temporary[path], "xb", buffering=0) as file:
                yield file.fileno()
                os.fsync(file.fileno())

    def write_text(self, path: Path, text: str) -> None:
        with self.create(path) as descriptor:
            write_all(descriptor, memoryview(text.encode()), 0)

    def write_pickle(self, path: Path, state: Mapping[str, object]) -> None:
        with self.create(path) as descriptor, open(descriptor, "wb", closefd=False) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # which is what torch makes of a full disk
                raise error.__context__ or error from None


class SafetensorsFile:
    """Takes its tensors in any order. Of tied ones it keeps the first, and notes the others."""

    def __init__(self, tensors: Mapping[str, Described], ties: Mapping[str, str]) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in header.CODES:
                raise CheckpointError(
                    f"{name} is {tensor.dtype}, which safetensors cannot hold. Write a .bin file."
                )
        metadata = {alias: name for alias, name in ties.items() if name in tensors}
        ordered = header.widest_first(tensors)
        self._header, self._ends = header.header(ordered, {**metadata, "format": "pt"})
        self.size = len(self._header) + sum(tensor.nbytes for tensor in tensors.values())

    def begin(self, descriptor: int) -> None:
        self._descriptor = descriptor
        write_all(descriptor, memoryview(self._header), 0)

    def append(self, name: str, values: Tensor) -> None:
        """Add the next elements of a tensor, in row-major order."""
        if values.numel():
            data = flat_on_host(values).view(torch.uint8).numpy().data
            write_all(self._descriptor, data, self._ends[name])
            self._ends[name] += len(data)


def write_config(
    batch: Batch, path: Path, model_config: str, tensors: Mapping[str, Described]
) -> None:
    """`from_pretrained` casts to its config's dtype. Of a config that is there, the rest stays."""
    try:
        fields = dict(json.loads(path.read_bytes() if path.exists() else model_config))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a model's config ({error}). Remove it.") from None
    if floating := [tensor for tensor in tensors.values() if tensor.dtype.is_floating_point]:
        dtype = str(max(floating, key=lambda t: t.nbytes).dtype).removeprefix("torch.")
        fields.update(dict.fromkeys(["dtype", *fields.keys() & {"torch_dtype"}], dtype))
    batch.write_text(path, json.dumps(fields, indent=2) + "\n")


def refuse_extras(extras: Mapping[str, Any], remedy: str) -> None:
    """Raise if a safetensors file would lack a part of the model's state."""
    if names := [name for name, value in extras.items() if value is not None]:
        raise CheckpointError(
            f"safetensors holds only plain tensors, so {listed(names)} would be lost. {remedy}"
        )
