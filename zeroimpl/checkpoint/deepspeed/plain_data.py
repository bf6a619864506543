"""Rebuilding small values, such as `client_state`, from what the restricted unpickler returns.

Tensors are read. Namespaces, paths and NumPy's values are rebuilt from their `InertObject`s. Any
other object would need its own code to run, so it is left out.
"""

import argparse
import collections
import pathlib
import types
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from zeroimpl.checkpoint.deepspeed.files import TagFiles
from zeroimpl.checkpoint.deepspeed.torch_file import InertObject, LazyTensor

_NAMESPACES = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}


class _NotData(Exception):
    """A value is not plain data. The argument describes it."""


def rebuild(files: TagFiles, name: str, what: str, values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Rebuild the values of the dict `what` in the file `name`, and warn of each left out."""
    rebuilt, rebuilder = {}, _Rebuilder(files)
    with files.parsing(name):
        for key, value in values.items():
            try:
                rebuilt[key] = rebuilder(value)
            except (_NotData, RecursionError) as error:
                found = error if isinstance(error, _NotData) else "itself"
                warnings.warn(
                    f"{what}[{key!r}] in {files.directory / name} is left out: it holds {found}, "
                    "and loading runs no code from a file. If you trust the file, read it with "
                    "torch.load(weights_only=False).",
                    stacklevel=2,
                )
    return rebuilt


class _Rebuilder:
    def __init__(self, files: TagFiles) -> None:
        self._files = files
        self._done: dict[int, Any] = {}  # a pickle may refer to one object any number of times

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = self._rebuild(value)
        return self._done[id(value)]

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, LazyTensor):
            return self._files.tensor(value)
        if type(value) in (dict, collections.OrderedDict, collections.Counter):
            return type(value)({self(key): self(item) for key, item in value.items()})
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self, value))
        if isinstance(value, InertObject):
            return self._object(type(value).__name__, value)
        if callable(value):
            raise _NotData(value.__name__ if isinstance(value, type) else "a function")
        return value

    def _object(self, name: str, value: InertObject) -> Any:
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
            if isinstance(data, bytes):
                flat = np.frombuffer(data, _numpy_dtype(dtype))
                return flat.copy().reshape(shape, order="F" if fortran else "C")
        raise _NotData(f"a {name}")


def _numpy_dtype(saved: InertObject) -> np.dtype[Any]:
    dtype = np.dtype(str(saved.args[0]))
    if dtype.kind not in "biufcSU":
        raise _NotData("a NumPy array that is not of numbers or text")
    return dtype.newbyteorder(saved.state[1])
