"""torch's profiler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch


def is_profiling() -> bool:
    """Tell whether torch's profiler is recording, on this thread or on all."""
    return torch.autograd.profiler._is_profiler_enabled


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """Like `record_function`, but it calls no operator that selective checkpointing would see."""
    return torch._C._profiler._RecordFunctionFast(name)


@contextmanager
def hidden_from_profiler() -> Iterator[None]:
    """Keep torch's profiler from recording the operators inside the block."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
