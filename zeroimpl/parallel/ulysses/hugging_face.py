"""`UlyssesSPAttentionHF`: running Transformers' decoders on the slices that a script gives them.

Such a model takes its slice for a whole sequence, and would build a mask for that alone. So:

    model       gathers the whole sequence's `attention_mask` and `position_ids`, a row of each
    its masks   the model's own calls of `create_causal_mask` and its kin get those, and the whole
                length. So padding, packed documents and windows mean what they do in one process
    its rotary  gets the whole sequence's last position too, if its frequencies depend on that
    attention   runs between the two all-to-alls, with that mask

DeepSpeed's registration holds for the whole process, also for models that are built later. So does
this one: it wraps `PreTrainedModel.__call__`, and replaces those forwards at a model's first call.
"""

import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl import optional
from zeroimpl.parallel.replaced_forward import ReplacedForward
from zeroimpl.parallel.sequence.call import CACHES
from zeroimpl.parallel.sequence.finding import Decoder, find_decoders, parameter_names
from zeroimpl.parallel.sequence.heads import SplitAttention
from zeroimpl.parallel.sequence.interface import attend_split, forward_split
from zeroimpl.parallel.sequence.masks import lazy_masks
from zeroimpl.parallel.ulysses import parallel_state, routers
from zeroimpl.parallel.ulysses.call import MASKING, ScriptCall, check_mask, whole_masks
from zeroimpl.parallel.ulysses.loader import has_counted_positions, is_slice
from zeroimpl.parallel.ulysses.meetings import layer_of
from zeroimpl.torch_private import in_backward, tree_map, uncompiled, uncompiled_itself

_CALL = "zeroimpl_script_slice"

_BY_LENGTH = re.compile("dynamic|longrope")
"""The types of rotary embedding that choose their frequencies by the length of the sequence."""

Forward = Callable[..., Any]


class UlyssesSPAttentionHF(nn.Module):
    """Splits the attention of Transformers' models. Use `register_with_transformers`.

    An instance stands for the attention function `attn`, for a script that registers it itself. It
    reads all sizes from its tensors, and needs `position_ids` to keep packed documents apart.
    """

    def __init__(
        self,
        attn: Forward,
        batch_size: int,
        attn_head_count: int,
        attn_head_size: int,
        kv_head_count: int,
        num_hidden_layers: int,
        process_group: dist.ProcessGroup,
        seq_length_is_variable: bool = False,
        local_seq_length: int | None = None,
        global_seq_length: int | None = None,
        disable_in_eval: bool = False,
    ) -> None:
        super().__init__()
        self.attn, self.process_group, self.disable_in_eval = attn, process_group, disable_in_eval
        self.global_seq_length = None if seq_length_is_variable else global_seq_length

    @uncompiled_itself
    def forward(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **kwargs: Any,
    ) -> Any:
        """A mask must be the whole sequence's. For None, a causal module gets the causal one."""
        if self.disable_in_eval and not module.training:
            return self.attn(module, query, key, value, attention_mask, **kwargs)
        layer = layer_of(module, self.process_group)
        lengths, (positions,) = layer.gather(query.shape[2], [kwargs.get("position_ids")])
        _check_length(length := sum(lengths), self.global_seq_length)
        if attention_mask is None and getattr(module, "is_causal", True):
            masking = optional.require(MASKING, "UlyssesSPAttentionHF")
            slides = kwargs.get("sliding_window") is not None
            build = masking.create_sliding_window_causal_mask if slides else None
            inputs = query.new_empty(()).expand(len(query), length, 1)
            arguments = module.config, inputs, None, None
            with lazy_masks():
                attention_mask = (build or masking.create_causal_mask)(*arguments, positions)
        check_mask(attention_mask, length)
        kwargs.update(position_ids=positions, attention_mask=attention_mask)
        return attend_split(layer.split, self.attn, module, query, key, value, **kwargs)

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> Any:
        """Have this process's decoders take slices, and return the `mpu` for the engine.

        Call it on all ranks. It takes the place of an earlier call. For a size of 1, it does
        nothing and returns None.

        Args:
            model_name_or_path: a model, which is checked now. One that is only named is checked
                when it is first run, or given to an engine.
            core_attn_implementation: the implementation of the models to split, or None for all.
            micro_batch_size: unused, since a batch may have any size.
            seq_length: the length of every whole sequence, unless `seq_length_is_variable`.
            disable_in_eval: a model in evaluation mode takes whole batches, and runs them alone.
                It still takes those of a `UlyssesSPDataLoaderAdapter` for slices.
            max_length: an older name of `seq_length`.
        """
        global _registration
        if sequence_parallel_size == 1:
            return None
        length = None if seq_length_is_variable else seq_length or max_length
        if not seq_length_is_variable and length is None:
            raise ValueError("seq_length_is_variable is False, so give the seq_length.")
        group = parallel_state.consecutive_group(sequence_parallel_size)
        registration = _Registration(group, core_attn_implementation, length, disable_in_eval)
        if isinstance(model_name_or_path, nn.Module) and not registration.check(model_name_or_path):
            raise ValueError(
                f"{type(model_name_or_path).__name__} has no Transformers decoder that uses the "
                "interface for attention functions. Wrap its attention in DistributedAttention."
            )
        cls.unregister()
        parallel_state.initialize_sequence_parallel(sequence_parallel_size)
        _registration = registration
        registration.install()
        if isinstance(model_name_or_path, nn.Module):
            registration.adopt(model_name_or_path)
        return parallel_state

    @staticmethod
    def unregister() -> None:
        """Undo `register_with_transformers`, so that all models take whole batches again."""
        global _registration
        if _registration is not None:
            _registration.remove()
            parallel_state.destroy_sequence_parallel()
        _registration = None


class _Registration:
    """One call of `register_with_transformers`, and the forwards that it has replaced."""

    def __init__(
        self, group: dist.ProcessGroup, name: str | None, length: int | None, whole_in_eval: bool
    ) -> None:
        self.group, self._name = group, name
        self._length, self._whole_in_eval = length, whole_in_eval
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._replaced: weakref.WeakSet[ReplacedForward] = weakref.WeakSet()
        self.running: list[ScriptCall | None] = []
        """The call of each model whose forward is running, or None if that is not on a slice."""
        self._base = optional.require("transformers", "UlyssesSPAttentionHF").PreTrainedModel

    def check(self, model: nn.Module) -> list[Decoder]:
        """Return a model's decoders. Raise if one would take its slice for a whole sequence."""
        for decoder in (decoders := find_decoders(model)):
            if not self._applies_to(decoder.module):
                raise ValueError(
                    f"core_attn_implementation is {self._name!r}, but the model uses "
                    f"{decoder.module.config._attn_implementation!r}. Give both the same."
                )
            attentions_of(decoder)
        return decoders

    def install(self) -> None:
        base = self._base

        @uncompiled_itself
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._notice(model, kwargs.get("input_ids", args[0] if args else None))
            return cast(Any, super(base, model)).__call__(*args, **kwargs)

        base.__call__ = call

    def remove(self) -> None:
        del self._base.__call__
        for replaced in list(self._replaced):
            replaced.remove()

    @uncompiled
    def _notice(self, model: Any, tokens: Any) -> None:
        """One that only ever evaluates whole batches is left alone, and so is never refused."""
        if model in self._seen or not self._applies_to(model):
            return
        if (
            model.training
            or not self._whole_in_eval
            or (torch.is_tensor(tokens) and is_slice(tokens))
        ):
            self.adopt(model)

    def adopt(self, model: nn.Module) -> None:
        """Replace the forwards of decoders, of their attention, and of the models around them."""
        decoders = [each for each in find_decoders(model) if self._applies_to(each.module)]
        for decoder in decoders:
            for path, attention in attentions_of(decoder).items():
                self._replace(attention, _SplitForward(path, attention, self))
            for module in decoder.module.modules():
                if _BY_LENGTH.search(str(getattr(module, "rope_type", ""))):
                    self._replace(module, self._run_rotary)
        for module in model.modules():
            if isinstance(module, self._base):
                inner = set(module.modules())
                if len(within := [each for each in decoders if each.module in inner]) == 1:
                    names = parameter_names(module)
                    self._replace(module, partial(self._run_model, module, within[0], names))
                self._seen.add(module)

    def _replace(self, module: nn.Module, wrapper: Forward) -> None:
        if module not in self._seen:
            self._seen.add(module)
            self._replaced.add(ReplacedForward.around(module, wrapper))

    def _applies_to(self, model: Any) -> bool:
        return self._name in (None, model.config._attn_implementation)

    @uncompiled_itself
    def _run_model(
        self,
        model: Any,
        decoder: Decoder,
        names: list[str],
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The outermost model around a decoder begins the call. Any of them may build the masks."""
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        call = self.running[-1] if self.running else self._begin(model, decoder, arguments)
        self.running.append(call)
        try:
            if call is None:
                return forward(*args, **kwargs)
            changes: dict[str, Any] = {}
            if arguments.get("position_ids") is None and "position_ids" in names:
                changes["position_ids"] = call.position_ids[
                    ..., call.tokens.start : call.tokens.stop
                ]
            if type(model).__name__.endswith("ForSequenceClassification"):
                _refuse("the model", model, "its head pools the tokens of a sequence")
            has_routers = routers.wants_router_logits(decoder.module, arguments)
            if has_routers and arguments.get("attention_mask") is not None:
                is_decoder = model is decoder.module
                changes["attention_mask"] = call.own_mask if is_decoder else call.attention_mask
            if model is decoder.module:
                changes[_CALL] = call
                changes.update({"use_cache": False} if "use_cache" in names else {})
            args = tuple(map(changes.pop, [*names, *[""] * len(args)], args))
            with whole_masks(model, call), lazy_masks():
                output = forward(*args, **{**kwargs, **changes})
            if has_routers and model is decoder.module:
                layer = layer_of(model, self.group)
                routers.gather_router_logits(output, call.lengths, layer.group.rank, layer.outputs)
            elif has_routers and arguments.get("num_items_in_batch") is not None:
                routers.share_auxiliary_loss(model, output, len(call.lengths))
            return output
        finally:
            self.running.pop()

    @uncompiled_itself
    def _run_rotary(
        self, forward: Forward, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Add a token at the whole sequence's last position, and leave it out of the tables."""
        if not self.running or (call := self.running[-1]) is None:
            return forward(x, position_ids, *args, **kwargs)
        last = call.position_ids.max().expand(*position_ids.shape[:-1], 1)
        tables = forward(x, torch.cat([position_ids, last], -1), *args, **kwargs)
        return tree_map(lambda table: table[..., :-1, :], tables)

    @uncompiled
    def _begin(
        self, model: Any, decoder: Decoder, arguments: Mapping[str, Any]
    ) -> ScriptCall | None:
        """Gather what the masks need. Return None if the batch is not a slice."""
        inputs = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
        tokens = next((each for each in inputs if each is not None), None)
        if tokens is None or not self._takes_slice(model, tokens, arguments):
            return None
        count, mask = tokens.shape[1], arguments.get("attention_mask")
        is_sliced = isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]
        given = mask if is_sliced else None, arguments.get("position_ids")
        if (given[1] is None or has_counted_positions()) and _skips_padding(decoder.module):
            raise ValueError(
                f"{type(decoder.module).__name__} works out its positions from the padding, which "
                "it cannot do on a slice. Put the model's position_ids in each batch, before it "
                "is sliced."
            )
        layer = layer_of(decoder.module, self.group)
        lengths, (whole_mask, positions) = layer.gather(count, given)
        _check_length(length := sum(lengths), self._length)
        if positions is None:
            positions = torch.arange(length, device=tokens.device)[None]
        first = sum(lengths[: layer.group.rank])
        masks = mask, whole_mask if is_sliced else mask
        return ScriptCall(decoder, range(first, first + count), lengths, *masks, positions)

    def _takes_slice(self, model: Any, tokens: Tensor, arguments: Mapping[str, Any]) -> bool:
        if any(arguments.get(name) is not None for name in CACHES):  # as in `generate`
            if model.training and torch.is_grad_enabled():
                raise ValueError(
                    "A model under UlyssesSPAttentionHF cannot train with a cache, since each "
                    "rank's would have only its own tokens. Pass none."
                )
            return False
        if model.training or (from_adapter := is_slice(tokens)):
            return True
        unshifted = arguments.get("labels") is not None and arguments.get("shift_labels") is None
        if not self._whole_in_eval and from_adapter is False and unshifted:
            raise ValueError(
                "In evaluation mode, the model has got a batch that did not come from a "
                "UlyssesSPDataLoaderAdapter, and would take it for a slice. Set disable_in_eval, "
                "which is sp_disable_in_eval in Accelerate, or wrap that loader too."
            )
        return not self._whole_in_eval


class _SplitForward:
    """Wraps the forward of one attention module."""

    def __init__(self, path: str, module: nn.Module, registration: _Registration) -> None:
        self._path, self._module, self._registration = path, module, registration
        self._was_on_slice = False

    @uncompiled_itself
    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (call := self._call_in(kwargs)) is None:
            return forward(*args, **kwargs)

        @uncompiled
        def prepare(arguments: dict[str, Any]) -> SplitAttention:
            check_mask(arguments.get("attention_mask"), call.length)
            if (local := arguments.get("position_ids")) is not None:
                arguments["position_ids"] = call.positions_like(local)
            return layer_of(self._module, self._registration.group).split

        run = partial(forward, *args, **kwargs)
        return forward_split(self._module, run, prepare, partial(_refuse, self._path, self._module))

    @uncompiled
    def _call_in(self, kwargs: dict[str, Any]) -> ScriptCall | None:
        """Take the call out of the arguments. Some blocks do not pass theirs on."""
        running = self._registration.running
        call = kwargs.pop(_CALL, running[-1] if running else None)
        if not in_backward():
            self._was_on_slice = call is not None
        elif call is None and self._was_on_slice:
            _refuse(self._path, self._module, "a checkpoint recomputes it without its keywords")
        return call


_registration: _Registration | None = None


def registered_group() -> dist.ProcessGroup | None:
    """Return the sequence group of `register_with_transformers`, if the script has called it."""
    is_current = _registration is not None and parallel_state.sequence_parallel_is_initialized()
    return _registration.group if _registration is not None and is_current else None


def registered_decoders(model: nn.Module) -> list[Decoder]:
    """Check an engine's model against the registration, and return the decoders that it splits."""
    if _registration is None or registered_group() is None:
        return []
    decoders = _registration.check(model)
    _registration.adopt(model)
    return decoders


def attentions_of(decoder: Decoder) -> dict[str, nn.Module]:
    """Return a decoder's attention modules, or raise if anything else in it mixes tokens."""
    mixers = [mixer for each in decoder.mixers.values() for mixer in each]
    for mixer in mixers:
        if not mixer.is_split:
            _refuse(mixer.path, mixer.module, "it may mix tokens by other means than attention")
    return {mixer.path: mixer.module for mixer in mixers}


def _skips_padding(decoder: nn.Module) -> bool:
    """Return whether its default positions do not just count from 0, as in OPT and RoBERTa."""
    names = inspect.unwrap(type(decoder).forward).__code__.co_names
    counts = (hasattr(child, "create_position_ids_from_input_ids") for child in decoder.children())
    return "cumsum" in names or any(counts)


def _refuse(path: str, module: nn.Module, why: str) -> NoReturn:
    raise ValueError(
        f"UlyssesSPAttentionHF cannot run {path} ({type(module).__name__}) on a slice of the "
        f"tokens, since {why}. Give the engine whole batches, with sequence_parallel_size."
    )


def _check_length(length: int, fixed: int | None) -> None:
    if fixed not in (None, length):
        raise ValueError(
            f"The sequence has {length} tokens, but its length was fixed at {fixed}. Set "
            "seq_length_is_variable, which costs nothing."
        )
