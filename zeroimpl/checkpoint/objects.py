"""Python objects as bytes: `torch.save`'s format, read by the loader that runs no code."""

import argparse
import collections
import datetime
import io
import pathlib
import pickle
import re
import types
from functools import cache
from typing import Any

import numpy as np
import torch


class UnsafeObjectError(ValueError):
    """Says which class it is, and how to allow it."""


def encode(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    allowed = torch.serialization.get_safe_globals()  # leaving the block removes what it lists
    try:
        with torch.serialization.safe_globals([one for one in _plain_data() if one not in allowed]):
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


@cache
def _plain_data() -> list[Any]:
    """What scripts often save, and holds nothing but values."""
    array, scalar = np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]
    return [
        *(argparse.Namespace, types.SimpleNamespace, collections.defaultdict, pathlib.PosixPath),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
        *(bool, bytes, dict, float, frozenset, int, list, str, tuple),
        *(np.ndarray, np.dtype, array, scalar),
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
    ]
