"""Running an unmodified Transformers decoder on this rank's slice of the tokens.

The decoder gets the whole batch, and builds its mask and its positions as in one process. For two
ranks, B sequences of S tokens, and a width of H:

    embedding    looks up this rank's tokens       ids (B, S)       -> Sliced (B, S, H)
    each block   runs on plain local tensors       (B, S / 2, H)    -> (B, S / 2, H)
                 but its attention on all tokens, for half of the heads
    norm, head   run on the local rows             Sliced (B, S, H) -> Sliced (B, S, vocabulary)
    the loss     is gathered, and is the whole batch's on both ranks: see Note [Whole loss]

A `_Call` travels down as a keyword argument, so a checkpoint's recompute finds it again.

A forward that keeps a cache, as in `generate`, or that returns attention weights, is not sliced:
each rank runs it alone. Nor is one with fewer tokens than ranks. Note [Whole loss] holds for both.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from zeroimpl.parallel.replaced_forward import ReplacedForward
from zeroimpl.parallel.sequence.exchange import Gathering, even_spans
from zeroimpl.parallel.sequence.finding import Decoder, parameter_names, refuse
from zeroimpl.parallel.sequence.heads import SplitAttention
from zeroimpl.parallel.sequence.interface import attend_split, attention_function, diverted
from zeroimpl.parallel.sequence.same_batch import SameBatch
from zeroimpl.parallel.sequence.sliced import Places, Sliced, whole_of
from zeroimpl.parallel.sequence.token_wise import is_sliced, of_rows
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.placement import Placement
from zeroimpl.torch_private import tree_map, uncompiled, uncompiled_itself

_CALL = "zeroimpl_sequence_call"
_CACHES = ("cache", "past_key_values", "layer_past")
_TOKEN_DIMS = {"position_ids": -1, "cache_position": -1, "position_embeddings": -2}
"""A block's arguments that have a value for each token, and in which dimension."""

Forward = Callable[..., Any]


@dataclass
class _Call:
    """One sliced forward of the decoder."""

    places: Places
    tokens: range
    """This rank's, of each sequence."""
    position_ids: Tensor | None = None
    """Of all tokens. Flash attention finds the packed documents in them."""
    attentions: int = 0
    """How many have run split."""

    def own(self, tensor: Tensor, dim: int = 1) -> Tensor:
        return tensor.narrow(dim, self.tokens.start, len(self.tokens))

    def local(self, hidden: Tensor) -> Tensor:
        """Return this rank's part of a (batch, tokens, width) tensor, which may be `Sliced`."""
        if is_sliced(hidden) and hidden.places.is_like(self.places):
            return hidden.rows().view(len(hidden), len(self.tokens), -1)
        return self.own(whole_of(hidden)).clone()  # so that the whole one can be freed

    def sliced(self, local: Tensor) -> Tensor:
        """The reverse. A router's logits have the batch and the tokens in one dimension."""
        flat = self.places.with_owners(self.places.owners.flatten())
        return Sliced.of(local.flatten(0, -2), flat if local.dim() == 2 else self.places)


class SlicedDecoder:
    """A `SplitLayer` that splits no parameter. It replaces the forwards of a decoder's parts."""

    placements: Mapping[nn.Parameter, Placement] = {}
    token_width = 0

    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        self._model, self.decoder = model, decoder
        self._outermost: Any = None
        """The arguments of the model's running forward."""
        self._running: _Call | None = None
        self._unfilled: weakref.WeakSet[Any] = weakref.WeakSet()
        """The caches that sliced forwards have returned."""

    def apply(self, runtime: Runtime) -> None:
        decoder, what = self.decoder, self.decoder.path or "the model"
        self._same_batch, self._gathering = SameBatch(runtime, what), Gathering(runtime, what)

        def replace(module: nn.Module, forward: Forward, *args: Any) -> None:
            replaced = ReplacedForward.around(module, partial(forward, *args))
            runtime.other_hooks[module, f"sequence of {what}"] = replaced

        replace(decoder.module, self._run_decoder, parameter_names(decoder.module))
        if self._model is not decoder.module:
            replace(self._model, self._run_model)
        replace(decoder.module.get_input_embeddings(), self._run_embedding)
        for path, block in decoder.blocks.items():
            replace(block, self._run_block, path, parameter_names(block))
        for path, module in decoder.attentions.items():
            replace(module, _run_attention, module, SplitAttention.of_engine(runtime, path))
        for module in decoder.token_wise:
            replace(module, _run_token_wise)

    @uncompiled_itself
    def _run_model(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._outermost = self._outermost, (args, kwargs)
        try:
            return forward(*args, **kwargs)
        finally:
            self._outermost = outer

    @uncompiled_itself
    def _run_decoder(self, names: list[str], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (call := self._begin({**dict(zip(names, args, strict=False)), **kwargs})) is None:
            return forward(*args, **kwargs)
        as_dict = kwargs.get("return_dict")
        outer, self._running = self._running, call
        try:
            output = forward(*args, **{**kwargs, _CALL: call, "return_dict": True})
        finally:
            self._running = outer
        for name, value in list(output.items()):
            if name in _CACHES:
                self._unfilled.add(value)
            elif name.endswith("router_logits"):
                output[name] = tuple(map(call.sliced, value))
        as_dict = self.decoder.module.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()

    @uncompiled
    def _begin(self, arguments: Mapping[str, Any]) -> _Call | None:
        """Return the call, once the whole group has entered it, or None if it is not sliced."""
        caches = [arguments[name] for name in _CACHES if arguments.get(name) is not None]
        if any(cache in self._unfilled for cache in caches):
            raise ValueError(
                "This cache is empty, because the forward that returned it was sliced by "
                "sequence_parallel_size. Pass use_cache=True to that forward."
            )
        config = self.decoder.module.config
        if caches or arguments.get("use_cache"):
            return None
        if arguments.get("output_attentions") or getattr(config, "output_attentions", False):
            return None
        inputs = [arguments.get(name) for name in ("input_ids", "inputs_embeds")]
        if (given := next((each for each in inputs if each is not None), None)) is None:
            return None  # and the decoder raises
        self._same_batch.check(self._outermost or arguments, arguments)
        group = self._same_batch.meeting.group
        if given.dim() < 2 or not len(given) or given.shape[1] < group.size:
            return None
        batch, length = given.shape[:2]
        places = Places.evenly(batch, length, group.rank, group.size, self._gathering)
        return _Call(places, even_spans(length, group.size)[group.rank])

    @uncompiled_itself
    def _run_embedding(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        call = self._running
        if call is None or kwargs or len(args) != 1 or args[0].shape != call.places.shape:
            return forward(*args, **kwargs)
        return call.sliced(forward(call.own(args[0])))

    @uncompiled_itself
    def _run_block(
        self, path: str, names: list[str], forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        block, call = self.decoder.blocks[path], kwargs.get(_CALL)
        if call is None:
            if self._running is not None:
                refuse(path, block, "its decoder does not pass keyword arguments on to it")
            return forward(*args, **kwargs)
        local = partial(_local_argument, call, path, block)
        args = tuple(map(local, [*names, *[""] * len(args)], args))
        kwargs = {name: local(name, value) for name, value in kwargs.items()}
        before, output = call.attentions, forward(*args, **kwargs)
        if call.attentions == before:
            refuse(path, block, "it does not pass keyword arguments on to an attention function")
        if isinstance(output, Tensor):
            return call.sliced(output)
        return call.sliced(output[0]), *output[1:]


@uncompiled
def _local_argument(call: _Call, path: str, block: nn.Module, name: str, value: Any) -> Any:
    """Return what a block gets for one of its arguments. Masks stay whole."""
    if name in _CACHES:
        return None
    if name == "position_ids":
        call.position_ids = value
    length = call.places.shape[1]

    def own(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if name in _TOKEN_DIMS and tensor.shape[_TOKEN_DIMS[name]] == length:
            return call.own(tensor, _TOKEN_DIMS[name])
        if tensor.shape[:-1] == call.places.shape and "mask" not in name:
            return call.local(tensor)
        if name in (*_TOKEN_DIMS, "hidden_states"):
            refuse(path, block, f"its {name} have an unusual shape, {tuple(tensor.shape)}")
        return whole_of(tensor)

    return tree_map(own, value)


@uncompiled_itself
def _run_attention(
    module: nn.Module, split: SplitAttention, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    if (call := kwargs.pop(_CALL, None)) is None:
        return forward(*args, **kwargs)

    @uncompiled_itself
    def attend(module: nn.Module, *tensors: Any, **arguments: Any) -> Any:
        call.attentions += 1
        arguments.update(zip(["attention_mask"], tensors[3:], strict=False))
        if arguments.get("position_ids") is not None:
            arguments["position_ids"] = call.position_ids
        return attend_split(split, attention_function(module), module, *tensors[:3], **arguments)

    with diverted(module, attend):
        return forward(*args, **kwargs)


@uncompiled_itself
def _run_token_wise(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not is_sliced(args[0]):
        return forward(*args, **kwargs)
    return of_rows(forward(args[0].rows()), args[0].places)
