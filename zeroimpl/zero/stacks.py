"""Building a layer's stacked experts under `zero.Init`, without a rank ever holding them whole.

Note [Stacks]
    Transformers keeps a layer's experts in parameters of three dimensions, of up to 15 GB each. Its
    constructors make them with `torch.empty`, whose pages on the host take no memory until they are
    written, and its initialisers come after they have been sharded. So a large *stack* is only ever
    handled a slice at a time, and each rank keeps what falls in its piece:

    sharding       Rank 0's slices are broadcast, which only reads the parameter's pages.
    initialising   Every rank runs an element-wise initialiser on every slice, in order.

    On the CPU that draws the same numbers as one call for the whole tensor, and leaves the
    generator in the same state. A GPU's numbers depend on the size of the call. So a stack that was
    built on a GPU, and thus has to get the plain model's values from there, is initialised whole.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroimpl.device.device import Device

SLICE = 2**20
"""The elements of a slice. It is a multiple of `_BLOCK`."""
_BLOCK = 16
"""`normal_` draws blocks of so many numbers, and takes another way for a smaller tensor."""

_METHODS = Tensor.normal_, Tensor.uniform_, Tensor.zero_, Tensor.fill_
_FUNCTIONS = "normal_", "uniform_", "constant_"
"""Those of `nn.init` that a tensor can override. They go by name, as Transformers replaces them."""

Slices = Iterator[tuple[int, Tensor]]
"""Flat parts of a stack, each with the index of its first element. They share one buffer."""


def is_stack(tensor: Tensor) -> bool:
    return tensor.dim() == 3 and tensor.numel() > SLICE and tensor.is_contiguous()


def empty_slices(numel: int, dtype: torch.dtype, device: Device) -> Slices:
    buffer = device.empty(SLICE + _BLOCK, dtype)
    starts = range(0, numel - _BLOCK + 1, SLICE)
    for start, stop in zip(starts, [*starts[1:], numel], strict=True):
        yield start, buffer[: stop - start]


def as_initialiser(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tensor, Callable[[Tensor], object]] | None:
    """If a call fills a tensor element by element, return it, and the same call for a slice."""
    if sum(isinstance(value, Tensor) for value in (*args, *kwargs.values())) != 1:
        return None
    if not args and "tensor" in kwargs and getattr(func, "__name__", None) in _FUNCTIONS:
        return kwargs["tensor"], lambda part: func(**kwargs | {"tensor": part})
    if func in _METHODS and not (torch.is_grad_enabled() and args[0].requires_grad):
        return args[0], lambda part: func(part, *args[1:], **kwargs)
    return None
