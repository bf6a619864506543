"""Python objects as bytes: `torch.save`'s format, read with `weights_only=True`.

That loader runs no code from the file, but it cannot fill most containers. Also, the pickles of
arrays and paths name modules that change with the versions of NumPy and Python. So such objects are
pickled as calls of `array`, `path` and `container`, which the loader is allowed to make. Saved
files refer to these functions by name: neither they nor this module can be renamed.
"""

import argparse
import copyreg
import datetime
import io
import pathlib
import pickle
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class UnsafeObjectError(ValueError):
    """The safe loader refuses an object. The message names its class, and how to allow it."""


def array(dtype: str, shape: tuple[int, ...] | None, data: bytes) -> Any:
    """Rebuild an array, or a scalar if `shape` is None. NumPy refuses the dtype `object` here."""
    flat = np.frombuffer(data, dtype).copy()
    return flat[0] if shape is None else flat.reshape(shape)


def path(text: str) -> pathlib.Path:
    return pathlib.Path(text)


def container(kind: type, arguments: tuple | None, items: list, pairs: list) -> Any:
    """Rebuild a list, a deque or a dict, or an object of a subclass, from its reduced form."""
    made: Any = kind.__new__(kind) if arguments is None else kind(*arguments)  # type: ignore[call-overload]
    for item in items:
        made.append(item)
    for key, value in pairs:
        made[key] = value
    return made


_PLAIN_DATA: list[Any] = [
    *(array, path, container, argparse.Namespace, types.SimpleNamespace, defaultdict, deque),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(bool, bytes, dict, float, frozenset, int, list, str, tuple),
]


def encode(value: Any, named: list[Any] | None = None) -> bytes:
    """Pickle a value. The classes and functions that the bytes refer to are added to `named`."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, one: Any) -> Any:
            if named is not None and callable(one) and hasattr(one, "__qualname__"):
                named.append(one)
            return _reduce(one)

    buffer = io.BytesIO()
    torch.save(value, buffer, types.SimpleNamespace(__name__="pickle", Pickler=Pickler))
    return buffer.getvalue()


def decode(data: bytes, trusted: Iterable[Any] = ()) -> Any:
    """Unpickle plain data, the `trusted` classes, and those of torch's `add_safe_globals`."""
    allowed = torch.serialization.get_safe_globals()  # leaving the block removes what it lists
    more = [one for one in (*_PLAIN_DATA, *trusted) if one not in allowed]
    try:
        with torch.serialization.safe_globals(more):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.<>]+)", str(error)):
            raise UnsafeObjectError(
                f"it needs {found[1]}, and loading runs no code that you have not allowed. If you "
                "trust it, pass it to torch.serialization.add_safe_globals before loading"
            ) from None
        found = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        raise UnsafeObjectError(
            f"torch's safe loader cannot build it ({found[1] if found else error}). Save dicts, "
            "lists, numbers, strings, arrays and tensors"
        ) from None


def _reduce(one: Any) -> Any:
    is_array = type(one) is np.ndarray
    if (is_array or isinstance(one, np.generic)) and one.dtype.kind not in "OVT" and one.itemsize:
        return array, (one.dtype.str, one.shape if is_array else None, one.tobytes())
    if type(one) is pathlib.PosixPath:
        return path, (str(one),)
    if isinstance(one, dict | list | deque) and type(one) is not OrderedDict:
        reduced: list[Any] = [*one.__reduce_ex__(2), None, None, None]
        kind, arguments, state, items, pairs = reduced[:5]
        if kind is copyreg.__newobj__ and len(arguments) == 1:  # type: ignore[attr-defined]
            kind, arguments = type(one), None
        return container, (kind, arguments, list(items or ()), list(pairs or ())), state
    return NotImplemented
