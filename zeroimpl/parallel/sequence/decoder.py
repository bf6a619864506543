"""Running an unmodified Transformers decoder on this rank's slice of the tokens.

The decoder gets the whole batch, and builds its mask and its positions as in one process. For two
ranks, B sequences of S tokens, and a width of H:

    embedding    looks up this rank's tokens       ids (B, S)       -> Sliced (B, S, H)
    each block   runs on plain local tensors       (B, S / 2, H)    -> (B, S / 2, H)
                 but its attention on all tokens, for half of the heads
    norm, head   run on the local rows             Sliced (B, S, H) -> Sliced (B, S, vocabulary)
    the loss     is gathered, and is the whole batch's on both ranks: see Note [Whole loss]

A forward that keeps a cache, as in `generate`, or that returns attention weights, is not sliced:
each rank runs it alone. Nor is one with fewer tokens than ranks. Note [Whole loss] holds for both.
"""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from zeroimpl.parallel.replaced_forward import ReplacedForward
from zeroimpl.parallel.sequence.block import Forward, SlicedBlock
from zeroimpl.parallel.sequence.call import CACHES, KEYWORD, SlicedCall
from zeroimpl.parallel.sequence.exchange import Gathering
from zeroimpl.parallel.sequence.finding import Decoder, parameter_names
from zeroimpl.parallel.sequence.masks import lazy_masks
from zeroimpl.parallel.sequence.randomness import OwnRandomNumbers
from zeroimpl.parallel.sequence.same_batch import EMBEDDED, SameBatch
from zeroimpl.parallel.sequence.sliced import Places, with_whole_gradient
from zeroimpl.parallel.sequence.token_wise import is_sliced, of_rows
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.placement import Placement
from zeroimpl.torch_private import uncompiled, uncompiled_itself


class SlicedDecoder:
    """A `SplitLayer` that splits no parameter. It replaces the forwards of a decoder's parts."""

    placements: Mapping[nn.Parameter, Placement] = {}
    token_width = 0

    def __init__(self, model: nn.Module, decoder: Decoder) -> None:
        self._model, self.decoder = model, decoder
        self._outermost: Any = None
        """The arguments of the model's running forward."""
        self._running: SlicedCall | None = None
        self._unfilled: weakref.WeakSet[Any] = weakref.WeakSet()
        """The caches that sliced forwards have returned."""

    def apply(self, runtime: Runtime) -> None:
        decoder, what = self.decoder, self.decoder.path or "the model"
        self._same_batch = SameBatch(runtime, what)
        self._gathering = Gathering.of_engine(runtime, what)
        self._device = runtime.resources.device.where

        def replace(module: nn.Module, forward: Forward, *args: Any) -> None:
            replaced = ReplacedForward.around(module, partial(forward, *args))
            runtime.other_hooks[module, f"sequence of {what}"] = replaced

        replace(decoder.module, self._run_decoder, parameter_names(decoder.module))
        if self._model is not decoder.module:
            replace(self._model, self._run_model)
        replace(decoder.module.get_input_embeddings(), self._run_embedding)
        for path, module in decoder.blocks.items():
            block = SlicedBlock(path, module, lambda: self._running)
            replace(module, block.forward)
            for mixer in decoder.mixers[path]:
                replace(mixer.module, block.forward_of(mixer, runtime))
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
        if call.shares_embedded and EMBEDDED in kwargs:
            kwargs[EMBEDDED] = with_whole_gradient(kwargs[EMBEDDED], call.places)
        as_dict = kwargs.get("return_dict")
        outer, self._running = self._running, call
        try:
            with lazy_masks():
                output = forward(*args, **{**kwargs, KEYWORD: call, "return_dict": True})
        finally:
            self._running = outer
        for name, value in list(output.items()):
            if name in CACHES:
                self._unfilled.add(value)
            elif name.endswith("router_logits"):
                local = call.batch * len(call.tokens)  # a router in a whole mixer has all tokens
                output[name] = tuple(
                    call.sliced(one) if one.shape[:-1].numel() == local else one for one in value
                )
        as_dict = self.decoder.module.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()

    @uncompiled
    def _begin(self, arguments: Mapping[str, Any]) -> SlicedCall | None:
        """Return the call, once the whole group has entered it, or None if it is not sliced."""
        caches = [arguments[name] for name in CACHES if arguments.get(name) is not None]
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
        inputs = [arguments.get(name) for name in ("input_ids", EMBEDDED)]
        if (given := next((each for each in inputs if each is not None), None)) is None:
            return None  # and the decoder raises
        shares_embedded = self._same_batch.check(self._outermost or arguments, arguments)
        group = self._same_batch.meeting.group
        if given.dim() < 2 or not len(given) or given.shape[1] < group.size:
            return None
        batch, length = given.shape[:2]
        places = Places.evenly(batch, length, group.rank, group.size, self._gathering)
        return SlicedCall(places, self._device, shares_embedded)

    @uncompiled_itself
    def _run_embedding(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        call = self._running
        if call is None or kwargs or len(args) != 1 or args[0].shape != call.places.shape:
            return forward(*args, **kwargs)
        return call.sliced(forward(call.own(args[0])))


@uncompiled_itself
def _run_token_wise(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not is_sliced(args[0]):
        return forward(*args, **kwargs)
    with OwnRandomNumbers(args[0].device, args[0].places.rank):  # for LoRA's dropout
        return of_rows(forward(args[0].rows()), args[0].places)
