"""Turning the small things of a pickle, such as `client_state`, back into objects."""

import argparse
import collections
import pathlib
import types
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from zeroimpl.checkpoint.deepspeed.files import Files
from zeroimpl.checkpoint.deepspeed.located import Located
from zeroimpl.checkpoint.deepspeed.pickles import Stranger, class_name

_NAMESPACES = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}


class _NotData(Exception):
    """Its argument says what was met."""


def revive(files: Files, name: str, what: str, values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the values that are data, and warn of each that could only be rebuilt by its code."""
    revived, reviver = {}, _Reviver(files)
    with files.blaming(name):
        for key, value in values.items():
            try:
                revived[key] = reviver(value)
            except (_NotData, RecursionError) as error:
                met = error if isinstance(error, _NotData) else "itself"
                warnings.warn(
                    f"{what}[{key!r}] in {files.directory / name} is left out: it holds {met}, and "
                    "loading runs no code from a file. If you trust the file, read it with "
                    "torch.load(weights_only=False).",
                    stacklevel=2,
                )
    return revived


class _Reviver:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._done: dict[int, Any] = {}  # a pickle may refer to one object any number of times

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = self._revive(value)
        return self._done[id(value)]

    def _revive(self, value: Any) -> Any:
        if isinstance(value, Located):
            return self._files.tensor(value)
        if type(value) in (dict, collections.OrderedDict, collections.Counter):
            return type(value)({self(key): self(item) for key, item in value.items()})
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self, value))
        if isinstance(value, Stranger):
            return self._object(class_name(value), value)
        if callable(value):
            raise _NotData(class_name(value) if isinstance(value, type) else "a function")
        return value

    def _object(self, name: str, value: Stranger) -> Any:
        if name in _NAMESPACES:
            namespace = _NAMESPACES[name]()
            vars(namespace).update(self(value.state) or {})
            return namespace
        if name.startswith("pathlib.") and name.endswith("Path"):
            return pathlib.Path(*value.args)
        if name.startswith("numpy.") and name.endswith("multiarray.scalar"):
            return np.frombuffer(value.args[1], _numpy_dtype(value.args[0]))[0]
        if name.startswith("numpy.") and name.endswith("multiarray._reconstruct"):
            _, shape, dtype, fortran, data = value.state
            flat = np.frombuffer(data, _numpy_dtype(dtype)) if isinstance(data, bytes) else None
            if flat is not None:
                return flat.copy().reshape(shape, order="F" if fortran else "C")
        raise _NotData(f"a {name}")


def _numpy_dtype(saved: Stranger) -> np.dtype[Any]:
    dtype = np.dtype(str(saved.args[0]))
    if dtype.kind not in "biufcSU":
        raise _NotData("a NumPy array that is not of numbers or text")
    return dtype.newbyteorder(saved.state[1])
