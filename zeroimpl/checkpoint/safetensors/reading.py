"""Finding tensors in safetensors files, and reading any run of their elements.

    | 8 bytes: length of the header | header: JSON | the tensors, each in row-major order |

A rank's piece of a parameter is a run of elements, and so a run of bytes. Reading just those,
where a memory map would keep every page that it has seen, holds memory to the size of the piece.
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from zeroimpl.checkpoint.safetensors.header import DTYPES, shape_in_torch

_MOST_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Stored:
    """One tensor in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> Tensor:
        return self.read_run(slice(0, math.prod(self.shape))).view(self.shape)

    def read_run(self, elements: slice) -> Tensor:
        run = torch.empty(elements.stop - elements.start, dtype=self.dtype, device="cpu")
        if len(run):
            with self.file.open("rb") as file:
                file.seek(self.offset + elements.start * self.dtype.itemsize)
                if file.readinto(run.view(torch.uint8).numpy().data) != run.nbytes:
                    raise OSError(f"{self.file} became shorter while it was being read.")
        return run


def find_tensors(path: str | os.PathLike[str]) -> dict[str, Stored]:
    """List the tensors of a file, of an index of files, or of a directory with either."""
    found: dict[str, Stored] = {}
    for file in _entry_points(Path(path).expanduser()):
        for key, stored in (_read_index if file.suffix == ".json" else _read_header)(file).items():
            if key in found:
                raise ValueError(
                    f"{key} is in both {found[key].file} and {file}. Pass one file, or an index."
                )
            found[key] = stored
    return found


def _entry_points(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Pass a local file or directory; for a model on the Hugging "
            "Face hub, the one that huggingface_hub.snapshot_download returns."
        )
    if not path.is_dir():
        return [path]
    whole = sorted([*path.glob("*.safetensors.index.json"), *path.glob("model.safetensors")])
    if len(whole) > 1:
        names = " and ".join(file.name for file in whole)
        raise ValueError(f"{path} has {names}, each a whole checkpoint. Pass the one to load.")
    if not (files := whole or sorted(path.glob("*.safetensors"))):
        raise FileNotFoundError(f"{path} has no .safetensors file. Pass the directory that has.")
    return files


def _read_index(index: Path) -> dict[str, Stored]:
    try:
        names = {
            key: PurePath(n) for key, n in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f'{index} is not an index: it must be JSON with a "weight_map" from keys to files.'
        ) from None
    for name in names.values():
        # Only the spelling counts. In the hub's cache, every file is a link to another directory.
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{index} names {name}, but its files must be in its own directory.")
    headers = {name: _read_header(index.parent / name) for name in dict.fromkeys(names.values())}
    for key, name in names.items():
        if key not in headers[name]:
            raise ValueError(f"{index} puts {key} in {name}, which lacks it. Fetch both again.")
    return {key: headers[name][key] for key, name in names.items()}


def _read_header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            if length > min(size - 8, _MOST_HEADER_BYTES):
                raise ValueError("it does not start with a header")
            entries = json.loads(file.read(length)).items()
            return {
                key: _stored(path, key, entry, 8 + length, size)
                for key, entry in entries
                if key != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path} cannot be read as safetensors: {error}. Fetch it again, or convert it if "
                "it has another format."
            ) from None


def _stored(path: Path, key: str, entry: dict[str, Any], start: int, size: int) -> Stored:
    if entry["dtype"] not in DTYPES:
        raise ValueError(f"{key} has the unsupported dtype {entry['dtype']}")
    dtype, (first, last) = DTYPES[entry["dtype"]], entry["data_offsets"]
    shape = shape_in_torch(entry["shape"], dtype)
    natural = all(type(number) is int and number >= 0 for number in (*shape, first, last))
    if not natural or last - first != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the shape of {key} does not fit its bytes")
    if start + last > size:
        raise ValueError(f"it ends before {key} does")
    return Stored(path, start + first, shape, dtype)
