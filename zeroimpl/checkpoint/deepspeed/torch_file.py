"""Finding the tensors in a file of `torch.save`, whose storages lie uncompressed in either form.

zip:       data.pkl | data/0 | data/1 | ...                    each record has a CRC-32
unzipped:  magic | protocol | system | object | keys | count, data | count, data | ...
"""

import io
import os
import struct
import sys
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import torch

from zeroimpl.checkpoint.deepspeed.located import Storage
from zeroimpl.checkpoint.deepspeed.pickles import MOST_BYTES, next_pickle, unpickle

_UNZIPPED_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, length of the name, length of the extras
_SIGNATURE = b"PK\x03\x04"


class ZipRecord(NamedTuple):
    offset: int
    nbytes: int
    crc: int | None


def parse(file: IO[bytes], name: str) -> tuple[Any, list[ZipRecord]]:
    """Return the saved object, with `Located` for tensors, and the records of its storages."""
    zipped = file.read(len(_SIGNATURE)) == _SIGNATURE
    file.seek(0)
    data, records = _zipped(file) if zipped else _unzipped(file)
    size = file.seek(0, os.SEEK_END)
    if any(record.offset + record.nbytes > size for record in records.values()):
        raise EOFError("it ends before its last tensor does")

    def find(key: str, dtype: torch.dtype, nbytes: int) -> Storage:
        if key not in records or records[key].nbytes != nbytes:
            raise ValueError("a tensor's data is absent, or has the wrong length")
        return Storage(name, records[key].offset, nbytes, dtype)

    return unpickle(data, find), sorted(records.values(), key=lambda record: record.offset)


def _zipped(file: IO[bytes]) -> tuple[bytes, dict[str, ZipRecord]]:
    with zipfile.ZipFile(file) as archive:
        infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    checksummed = infos["data.pkl"].CRC != 0  # torch.serialization.set_crc32_options turns them off
    records = {key: _record(file, info, checksummed) for key, info in infos.items()}
    if "byteorder" in records and _read(file, records["byteorder"]) != sys.byteorder.encode():
        raise ValueError("it has another byte order than this machine")
    storages = {key[len("data/") :]: r for key, r in records.items() if key.startswith("data/")}
    return next_pickle(io.BytesIO(_read(file, records["data.pkl"]))), storages


def _record(file: IO[bytes], info: zipfile.ZipInfo, checksummed: bool) -> ZipRecord:
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its records are compressed, and torch.save's are not")
    file.seek(info.header_offset)
    signature, name, extras = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if signature != _SIGNATURE:
        raise ValueError("a record has no header")
    offset = info.header_offset + _LOCAL_HEADER.size + name + extras
    return ZipRecord(offset, info.file_size, info.CRC if checksummed else None)


def _read(file: IO[bytes], record: ZipRecord) -> bytes:
    if record.nbytes > MOST_BYTES:
        raise ValueError(f"its pickle is larger than {MOST_BYTES:,} bytes")
    file.seek(record.offset)
    data = file.read(record.nbytes)
    if record.crc not in (None, zlib.crc32(data)):
        raise ValueError("its pickle does not match its checksum")
    return data


def _unzipped(file: IO[bytes]) -> tuple[bytes, dict[str, ZipRecord]]:
    """The data follow the pickle, which must be read once to learn their lengths."""
    lengths: dict[str, int] = {}

    def note(key: str, dtype: torch.dtype, nbytes: int) -> Storage:
        lengths[key] = nbytes
        return Storage("", 0, nbytes, dtype)

    if unpickle(next_pickle(file), note) != _UNZIPPED_MAGIC:
        raise ValueError("torch.save did not write it")
    _, _, data, keys = (next_pickle(file) for _ in range(4))
    unpickle(data, note)
    records, offset = {}, file.tell()
    for key in unpickle(keys, note):
        records[key] = ZipRecord(offset + 8, lengths[key], None)
        offset += 8 + lengths[key]
    return data, records
