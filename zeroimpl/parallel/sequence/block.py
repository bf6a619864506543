"""The forward of one block on this rank's tokens, and those of its mixers on all tokens."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.parallel.sequence.call import CACHES, KEYWORD, SlicedCall
from zeroimpl.parallel.sequence.exchange import Gathering
from zeroimpl.parallel.sequence.finding import parameter_names, refuse
from zeroimpl.parallel.sequence.heads import SplitAttention
from zeroimpl.parallel.sequence.interface import forward_split
from zeroimpl.parallel.sequence.mixers import Mixer
from zeroimpl.parallel.sequence.randomness import OwnRandomNumbers
from zeroimpl.parallel.sequence.sliced import whole_of
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import in_backward, tree_map, uncompiled, uncompiled_itself

Forward = Callable[..., Any]

_TOKEN_DIMS = {
    **dict.fromkeys(("position_ids", "cache_position", "input_ids"), -1),
    **dict.fromkeys(("position_embeddings", "attention_scaling"), -2),
}
"""Arguments with a value for each token, and in which dimension. That of hidden states is 1."""
_CHECKPOINT = "_gradient_checkpointing_func"
"""Transformers' blocks call this with their own forward, if they are checkpointed."""


class SlicedBlock:
    """Has the forwards that replace those of a block and its mixers.

    Args:
        running: returns the call of the decoder, if its forward is running and is sliced.
    """

    def __init__(
        self, path: str, module: nn.Module, running: Callable[[], SlicedCall | None]
    ) -> None:
        self._path, self._module, self._running = path, module, running
        self._names = parameter_names(module)
        parameters = inspect.signature(type(module).forward).parameters.values()
        self._takes_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._call: SlicedCall | None = None
        """For the mixers to which the block does not pass its keyword arguments."""
        self._was_sliced = False

    @uncompiled_itself
    def forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (call := self._call_in(kwargs, self._running())) is None:
            return forward(*args, **kwargs)
        args, kwargs = _converted(partial(self._local, call), self._names, args, kwargs)
        with self._inside(call), OwnRandomNumbers(call.device, call.places.rank):
            output = forward(*args, **kwargs, **({KEYWORD: call} if self._takes_keywords else {}))
        if isinstance(output, Tensor):
            return call.sliced(output)
        return call.sliced(output[0]), *output[1:]

    def forward_of(self, mixer: Mixer, runtime: Runtime) -> Forward:
        """Make a mixer's collectives, which all ranks must do, and return its forward."""
        if mixer.is_split:
            return partial(self._run_split, mixer, SplitAttention.of_engine(runtime, mixer.path))
        names = parameter_names(mixer.module)
        return partial(self._run_whole, mixer, names, Gathering.of_engine(runtime, mixer.path))

    @uncompiled_itself
    def _run_split(
        self, mixer: Mixer, split: SplitAttention, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (call := self._call_in(kwargs, self._call)) is None:
            return forward(*args, **kwargs)

        @uncompiled
        def prepare(arguments: dict[str, Any]) -> SplitAttention:
            if arguments.get("dropout"):  # so that a rank with no heads has drawn numbers too
                torch.rand((), device=call.device)
            if arguments.get("position_ids") is not None:
                arguments["position_ids"] = call.position_ids
            return split

        run = partial(forward, *args, **kwargs)
        return forward_split(mixer.module, run, prepare, partial(refuse, mixer.path, mixer.module))

    @uncompiled_itself
    def _run_whole(
        self,
        mixer: Mixer,
        names: list[str],
        gathering: Gathering,
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (call := self._call_in(kwargs, self._call)) is None:
            return forward(*args, **kwargs)

        dims = []

        def whole(name: str, tensor: Tensor) -> Tensor:
            dims.append(dim := _token_dim(name, tensor, call.batch, len(call.tokens)))
            return tensor if dim is None else call.whole(tensor, dim, gathering)

        def local(value: Any) -> Any:
            has_tokens = isinstance(value, Tensor) and value.shape[:2] == (call.batch, call.length)
            return call.local(value) if has_tokens else value

        args, kwargs = _converted(whole, names, args, kwargs)
        if 1 not in dims:
            why = "it may mix tokens, and has no input of the shape (batch, tokens, width)"
            refuse(mixer.path, mixer.module, why)
        return tree_map(local, forward(*args, **kwargs))

    @uncompiled
    def _call_in(self, kwargs: dict[str, Any], running: SlicedCall | None) -> SlicedCall | None:
        """Take the call out of a forward's arguments. Without one, the forward is not sliced."""
        call = kwargs.pop(KEYWORD, running)
        if not in_backward():
            self._was_sliced = call is not None
        elif call is None and self._was_sliced:
            why = "a checkpoint recomputes it, or a part of it, without its keyword arguments"
            refuse(self._path, self._module, why)
        return call

    def _local(self, call: SlicedCall, name: str, tensor: Tensor) -> Tensor:
        if name == "position_ids":
            call.position_ids = tensor
        if (dim := _token_dim(name, tensor, call.batch, call.length)) is not None:
            return call.local(tensor) if dim == 1 else call.own(tensor, dim)
        if name in (*_TOKEN_DIMS, "hidden_states"):
            shape = tuple(tensor.shape)
            refuse(self._path, self._module, f"its {name} have an unusual shape, {shape}")
        return whole_of(tensor)

    @contextmanager
    def _inside(self, call: SlicedCall) -> Iterator[None]:
        """Let the mixers find the call, now and when the block's own checkpoint recomputes it."""
        attributes = vars(self._module)
        outer, checkpoint = self._call, attributes.get(_CHECKPOINT)
        self._call = call
        if checkpoint is not None:
            attributes[_CHECKPOINT] = lambda forward, *args, **kwargs: checkpoint(
                partial(self._run_inside, call, forward), *args, **kwargs
            )
        try:
            yield
        finally:
            self._call = outer
            if checkpoint is not None:
                attributes[_CHECKPOINT] = checkpoint

    @uncompiled_itself
    def _run_inside(self, call: SlicedCall, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._call = self._call, call
        try:
            return forward(*args, **kwargs)
        finally:
            self._call = outer


def _token_dim(name: str, tensor: Tensor, batch: int, length: int) -> int | None:
    """Return the dimension in which an argument has so many tokens, if any. Masks stay whole."""
    if (dim := _TOKEN_DIMS.get(name)) is not None:
        return dim if tensor.shape[dim] == length else None
    is_hidden = tensor.dim() > 2 and tensor.shape[:2] == (batch, length) and "mask" not in name
    return 1 if is_hidden else None


@uncompiled
def _converted(
    convert: Callable[[str, Tensor], Tensor], names: list[str], args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply `convert` to each tensor in a forward's arguments, with its name. Drop any cache."""

    def converted(name: str, value: Any) -> Any:
        if name in CACHES:
            return None
        if isinstance(value, dict) and name not in _TOKEN_DIMS:
            return value  # layers share their keys and values in such a dict
        return tree_map(lambda x: convert(name, x) if isinstance(x, Tensor) else x, value)

    positional = tuple(map(converted, [*names, *[""] * len(args)], args))
    return positional, {name: converted(name, value) for name, value in kwargs.items()}
