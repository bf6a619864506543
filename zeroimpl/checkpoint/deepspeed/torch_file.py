"""Parsing a file of `torch.save`, without reading its tensors and without running its code.

Such a file is a pickle, followed by the tensors' storages, uncompressed. It has one of two layouts:

    zip        data.pkl | data/0 | data/1 | ...                    each record has a CRC-32
    unzipped   magic | protocol | system | object | keys | count, data | count, data | ...

`torch.load` cannot be used, because DeepSpeed pickles objects of its own classes, which
`weights_only=True` refuses. The unpickler here imports nothing and calls nothing that the file
chooses. A name in the pickle resolves to one of a few builders of plain data, or else to an
`InertObject`. A tensor becomes a `LazyTensor`, which knows its place in the file.
"""

import collections
import io
import itertools
import math
import os
import pickle
import pickletools
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch

from zeroimpl.checkpoint.contents import ByteRange, Series

_MAX_RUNS = 1 << 20
_MAX_PICKLE_BYTES = 1 << 30

# Tensors that have not been read


class LazyStorage(NamedTuple):
    """The place of a tensor's storage in a file."""

    file: str
    offset: int
    nbytes: int
    dtype: torch.dtype


class LazyTensor(NamedTuple):
    """A strided view of a `LazyStorage`."""

    storage: LazyStorage
    dtype: torch.dtype
    start: int
    """The storage offset, in elements like the strides."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    swap_name: str | None = None
    """DeepSpeed's name for its swap file, if it is offloaded to NVMe."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The number of elements of the storage from the tensor's first to its last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> tuple[int, ...]:
        """The order of dimensions in which it is contiguous, or row-major if it is in none."""
        dims = range(len(self.shape))
        by_stride = tuple(sorted(dims, key=lambda dim: -self.strides[dim]))
        return by_stride if self._rows(dims)[0] and not self._rows(by_stride)[0] else tuple(dims)

    def series(self, order: tuple[int, ...] | None = None) -> Series:
        """Return the runs of its elements in this order of dimensions, or in row-major order."""
        if not self.numel:
            return Series(self.dtype, ())
        outer, length = self._rows(range(len(self.shape)) if order is None else order)
        if self.numel // length > _MAX_RUNS:
            raise ValueError(f"a tensor lies in more than {_MAX_RUNS:,} separate pieces")
        steps = [[i * self.strides[dim] for i in range(self.shape[dim])] for dim in outer]
        starts = (self.start + sum(index) for index in itertools.product(*steps))
        file, offset, size = self.storage.file, self.storage.offset, self.dtype.itemsize
        runs = tuple(ByteRange(file, offset + start * size, length * size) for start in starts)
        return Series(self.dtype, runs)

    def _rows(self, order: range | tuple[int, ...]) -> tuple[list[int], int]:
        """Return the outer dimensions of an order, and the length of its contiguous rows."""
        outer, length = [dim for dim in order if self.shape[dim] > 1], 1
        while outer and self.strides[outer[-1]] == length:
            length *= self.shape[outer.pop()]
        return outer, length


def _locate(storage: Any, dtype: Any, start: Any, shape: Any, strides: Any) -> LazyTensor:
    """Check the untrusted description of a tensor."""
    if not isinstance(storage, LazyStorage) or not isinstance(dtype, torch.dtype):
        raise TypeError("a tensor has no storage, or an unknown dtype")
    tensor = LazyTensor(storage, dtype, sizes([start])[0], sizes(shape), sizes(strides))
    if (start + tensor.extent) * dtype.itemsize > storage.nbytes and tensor.numel:
        raise ValueError("a tensor reaches beyond its storage")
    return tensor


def sizes(values: object) -> tuple[int, ...]:
    """Check an untrusted shape, or strides."""
    if not isinstance(values, tuple | list) or len(values) > 64:
        raise TypeError("a shape is not a short sequence")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size is not a count")
    return tuple(values)


# The restricted unpickler


_STORAGES = {
    "storage.UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype} | {
    f"torch.{name}": dtype for name, dtype in _STORAGES.items()
}


class InertObject:
    """Stands in for an object that is not plain data, and only keeps its arguments and state.

    The unpickler makes a subclass with the dotted name of the object's real class.
    """

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "InertObject":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard(self, *_: Any) -> None:
        """Accept items, since the real object may be a container that the pickle fills."""

    __setitem__ = append = extend = add = _discard


def _tensor(storage: LazyStorage, start: int, shape: Any, strides: Any, *_: Any) -> LazyTensor:
    return _locate(storage, storage.dtype, start, shape, strides)


def _tensor_with_dtype(
    storage: LazyStorage, start: int, shape: Any, strides: Any, *rest: Any
) -> Any:
    return _locate(storage, rest[2], start, shape, strides)


def _tensor_with_attributes(build: Callable[..., Any], _: Any, args: Any, state: Any) -> Any:
    tensor, name = build(*args), state.get("ds_id") if isinstance(state, dict) else None
    named = isinstance(tensor, LazyTensor) and isinstance(name, str)
    return tensor._replace(swap_name=name) if named else tensor


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch.Size": lambda values: torch.Size(sizes(values)),
    "torch.device": torch.device,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
}


class _Unpickler(pickle.Unpickler):
    """`find` returns the place of a storage, given its key, dtype and size.

    `find_class` returns a new function or class each time, since a pickle can set attributes on it.
    """

    def __init__(self, data: bytes, find: Callable[[str, torch.dtype, int], LazyStorage]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if dotted in _DTYPES:
            return _DTYPES[dotted]
        if dotted in _BUILDERS:
            return lambda *args: _BUILDERS[dotted](*args)
        return type(dotted, (InertObject,), {})

    def persistent_load(self, identity: Any) -> Any:
        kind, dtype, key, _, numel, *_ = identity
        if kind != "storage" or not isinstance(dtype, torch.dtype):
            raise TypeError("a tensor's storage is of an unknown kind, such as a quantized one")
        return self._find(key, dtype, sizes([numel])[0] * dtype.itemsize)


def _next_pickle(file: IO[bytes]) -> bytes:
    """Read one pickle's bytes, after checking that `pickle` would not allocate a huge memo."""
    start = file.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count:
            raise ValueError("its pickle numbers more objects than it has")
        if opcode.name.startswith("EXT"):  # these opcodes would bypass find_class, through a cache
            raise ValueError("its pickle uses the extension registry")
    length = file.tell() - start
    file.seek(start)
    return file.read(length)


# The two layouts of a file

_UNZIPPED_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, length of the name, length of the extras
_SIGNATURE = b"PK\x03\x04"


class ZipRecord(NamedTuple):
    """The place of a storage's bytes in a file, and their CRC-32 if the file has one."""

    offset: int
    nbytes: int
    crc: int | None


def parse(file: IO[bytes], name: str) -> tuple[Any, list[ZipRecord]]:
    """Return the saved object, with a `LazyTensor` for each tensor, and the storages' records."""
    zipped = file.read(len(_SIGNATURE)) == _SIGNATURE
    file.seek(0)
    data, records = _parse_zipped(file) if zipped else _parse_unzipped(file)
    size = file.seek(0, os.SEEK_END)
    if any(record.offset + record.nbytes > size for record in records.values()):
        raise EOFError("it ends before its last tensor does")

    def find(key: str, dtype: torch.dtype, nbytes: int) -> LazyStorage:
        if key not in records or records[key].nbytes != nbytes:
            raise ValueError("a tensor's data is absent, or has the wrong length")
        return LazyStorage(name, records[key].offset, nbytes, dtype)

    return _Unpickler(data, find).load(), sorted(records.values(), key=lambda record: record.offset)


def _parse_zipped(file: IO[bytes]) -> tuple[bytes, dict[str, ZipRecord]]:
    with zipfile.ZipFile(file) as archive:
        infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    checksummed = infos["data.pkl"].CRC != 0  # torch.serialization.set_crc32_options turns them off
    records = {key: _find_record(file, info, checksummed) for key, info in infos.items()}
    if "byteorder" in records and _read(file, records["byteorder"]) != sys.byteorder.encode():
        raise ValueError("it has another byte order than this machine")
    storages = {key[len("data/") :]: r for key, r in records.items() if key.startswith("data/")}
    return _next_pickle(io.BytesIO(_read(file, records["data.pkl"]))), storages


def _find_record(file: IO[bytes], info: zipfile.ZipInfo, checksummed: bool) -> ZipRecord:
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its records are compressed, and torch.save's are not")
    file.seek(info.header_offset)
    signature, name, extras = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if signature != _SIGNATURE:
        raise ValueError("a record has no header")
    offset = info.header_offset + _LOCAL_HEADER.size + name + extras
    return ZipRecord(offset, info.file_size, info.CRC if checksummed else None)


def _read(file: IO[bytes], record: ZipRecord) -> bytes:
    if record.nbytes > _MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle is larger than {_MAX_PICKLE_BYTES:,} bytes")
    file.seek(record.offset)
    data = file.read(record.nbytes)
    if record.crc not in (None, zlib.crc32(data)):
        raise ValueError("its pickle does not match its checksum")
    return data


def _parse_unzipped(file: IO[bytes]) -> tuple[bytes, dict[str, ZipRecord]]:
    """The storages follow the pickle, which has to be unpickled once to learn their sizes."""
    lengths: dict[str, int] = {}

    def record_length(key: str, dtype: torch.dtype, nbytes: int) -> LazyStorage:
        lengths[key] = nbytes
        return LazyStorage("", 0, nbytes, dtype)

    if _Unpickler(_next_pickle(file), record_length).load() != _UNZIPPED_MAGIC:
        raise ValueError("torch.save did not write it")
    _, _, data, keys = (_next_pickle(file) for _ in range(4))
    _Unpickler(data, record_length).load()
    records, offset = {}, file.tell()
    for key in _Unpickler(keys, record_length).load():
        records[key] = ZipRecord(offset + 8, lengths[key], None)
        offset += 8 + lengths[key]
    return data, records
