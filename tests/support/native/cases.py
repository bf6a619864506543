"""Inputs and comparisons that the kernel tests share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from zeroimpl.kernels import (
    AdagradSettings,
    AdamSettings,
    Buffers,
    LionSettings,
    Settings,
    SgdSettings,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ADAMW = AdamSettings(lr=1e-2, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, decoupled=True)
RULES = {
    "adam": ADAMW,
    "lion": LionSettings(lr=1e-2, beta1=0.8, beta2=0.95, weight_decay=0.1),
    "adagrad": AdagradSettings(lr=0.1, eps=1e-3, weight_decay=0.1, lr_decay=0.3, maximize=True),
    "momentum": SgdSettings(lr=0.1, momentum=0.9, dampening=0.25, weight_decay=0.1),
    "nesterov": SgdSettings(lr=0.1, momentum=0.8, nesterov=True, maximize=True),
    "sgd": SgdSettings(lr=0.1, weight_decay=0.1),
}


def randn(size: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(dtype)


def random_buffers(
    size: int,
    grad_dtype: torch.dtype = torch.bfloat16,
    weight_dtype: torch.dtype | None = torch.bfloat16,
) -> Buffers:
    """The state in the middle of a run; the same for the same arguments."""
    weight = None if weight_dtype is None else randn(size, 4, weight_dtype)
    grad = randn(size, 1, grad_dtype)
    return Buffers(randn(size, 0), grad, randn(size, 2), randn(size, 3).square() + 0.1, weight)


def buffers_for(settings: Settings, size: int, state_dtype: torch.dtype) -> Buffers:
    """With only the state that the rule keeps."""
    master, grad, *state, weight = random_buffers(size)
    pairs = zip(state, settings.rule.has, strict=True)
    return Buffers(master, grad, *(t.to(state_dtype) if has else None for t, has in pairs), weight)


def narrow_buffers(
    settings: Settings, size: int, dtype: torch.dtype, state_dtype: torch.dtype = torch.float32
) -> Buffers:
    """With a 16-bit master, which is its own weight."""
    buffers = buffers_for(settings, size, state_dtype)
    return buffers._replace(master=buffers.master.to(dtype), weight=None)


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    """Signed zeros differ, and all NaNs count as one."""
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.isnan(), expected.isnan())
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    numbers = ~expected.isnan()
    assert torch.equal(actual.view(bits)[numbers], expected.view(bits)[numbers])


def assert_same_buffers(actual: Buffers, expected: Buffers) -> None:
    for one, other in zip(actual, expected, strict=True):
        if other is not None:
            assert_same_bits(one, other)


@contextmanager
def threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
