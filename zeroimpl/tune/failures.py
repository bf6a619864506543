"""Sorting the exception that has ended a rank."""

import errno
import re
import sys
from collections.abc import Iterator
from typing import Any

from zeroimpl.config import ConfigError

_OF_A_DEVICE = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
_OF_NCCL = re.compile(r"Cuda failure.*out of memory")
_OF_THE_HOST = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory")


def exhausted(error: BaseException) -> str | None:
    """Say what has run out: "device", "host" or "disk"."""
    torch = sys.modules.get("torch")
    for link in _chain(error):
        # Only the first line, since a PeerError goes on to guess that its peer ran out of memory.
        text = _first_line(link) if isinstance(link, RuntimeError) else ""
        code = getattr(link, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT):
            return "disk"
        if isinstance(link, MemoryError) or code == errno.ENOMEM:
            return "host"
        if any(words in text for words in _OF_THE_HOST):
            return "host"
        if isinstance(link, getattr(torch, "OutOfMemoryError", ())):
            return "device"
        if any(words in text for words in _OF_A_DEVICE) or _OF_NCCL.search(str(link)):
            return "device"
    return None


def facts_of(error: BaseException) -> dict[str, Any]:
    message = _first_line(error)
    if refused := isinstance(error, ConfigError):
        message = "; ".join(error.problems)
    text = f"{type(error).__name__}: {message}".removesuffix(": ")
    return {"text": text, "exhausted": exhausted(error), "refused": refused}


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
