"""Unpickling that imports nothing and calls nothing that the file chooses.

A name in a pickle resolves to one of a few builders of plain data, or else to an inert `Stranger`
that keeps what it is given. Each is made afresh, since a pickle can set attributes on it.
"""

import collections
import io
import pickle
import pickletools
from collections.abc import Callable
from typing import IO, Any

import torch

from zeroimpl.checkpoint.deepspeed.located import Located, Storage, locate, sizes

MOST_BYTES = 1 << 30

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


class Stranger:
    """Stands for an object of a class that is not plain data. Subclasses bear the class's name."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Stranger":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard(self, *_: Any) -> None:
        """It may stand for a container, which the pickle goes on to fill."""

    __setitem__ = append = extend = add = _discard


def class_name(value: Any) -> str:
    return (value if isinstance(value, type) else type(value)).__name__


def _tensor(storage: Storage, start: int, shape: Any, strides: Any, *_: Any) -> Located:
    return locate(storage, storage.dtype, start, shape, strides)


def _tensor_with_dtype(storage: Storage, start: int, shape: Any, strides: Any, *rest: Any) -> Any:
    return locate(storage, rest[2], start, shape, strides)


def _tensor_with_attributes(build: Callable[..., Any], _: Any, args: Any, state: Any) -> Any:
    tensor, name = build(*args), state.get("ds_id") if isinstance(state, dict) else None
    named = isinstance(tensor, Located) and isinstance(name, str)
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
    def __init__(self, data: bytes, find: Callable[[str, torch.dtype, int], Storage]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if dotted in _DTYPES:
            return _DTYPES[dotted]
        if dotted in _BUILDERS:
            return lambda *args: _BUILDERS[dotted](*args)
        return type(dotted, (Stranger,), {})

    def persistent_load(self, identity: Any) -> Any:
        kind, dtype, key, _, numel, *_ = identity
        if kind != "storage" or not isinstance(dtype, torch.dtype):
            raise TypeError("a tensor's storage is of an unknown kind, such as a quantized one")
        return self._find(key, dtype, sizes([numel])[0] * dtype.itemsize)


def unpickle(data: bytes, find: Callable[[str, torch.dtype, int], Storage]) -> Any:
    """`find` gives the place of a storage from its key, dtype and bytes."""
    return _Unpickler(data, find).load()


def next_pickle(file: IO[bytes]) -> bytes:
    """Return one pickle's bytes, having checked the numbers that `pickle` would allocate by."""
    start = file.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count:
            raise ValueError("its pickle numbers more objects than it has")
        if opcode.name.startswith("EXT"):  # these would bypass find_class, through a cache
            raise ValueError("its pickle uses the extension registry")
    length = file.tell() - start
    file.seek(start)
    return file.read(length)
