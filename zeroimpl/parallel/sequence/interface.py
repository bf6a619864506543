"""Splitting the attention of Transformers' models, through their interface for attention functions.

An attention module projects and rotates its tokens, and then looks up a function by the name in its
config: "sdpa", "eager", "flash_attention_2" and so on. `attend_split` runs that same function
between the two all-to-alls. It gets the mask and the positions of the whole sequence, so padding,
packed documents and sliding windows mean what they do in one process.
"""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from zeroimpl.parallel.sequence.heads import Share, SplitAttention
from zeroimpl.torch_private import uncompiled_itself

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_BY_HEAD = {"s_aux": 0, "alibi_slopes": -1, "attention_mask": 1, "position_bias": 1}
"""The arguments that may have a value for each head, and in which dimension."""


def is_attention(module: nn.Module) -> bool:
    """Return whether a module looks up an attention function."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and _REGISTRY in code.co_names and hasattr(module, "config")


def _attention_function(module: Any) -> Callable[..., Any]:
    """Return the function that an attention module would call."""
    name = module.config._attn_implementation
    return _registry(module).get(name) or _globals(module)["eager_attention_forward"]


@uncompiled_itself
def forward_split(
    module: nn.Module,
    forward: Callable[[], Any],
    prepare: Callable[[dict[str, Any]], SplitAttention],
    refuse: Callable[[str], NoReturn],
) -> Any:
    """Run an attention module's forward, with its attention function between the all-to-alls.

    Args:
        prepare: makes that function's arguments those of all tokens, and returns the collectives.
        refuse: raises an error, given its cause.
    """
    has_attended = False

    @uncompiled_itself
    def attend(module: nn.Module, *tensors: Any, **arguments: Any) -> Any:
        nonlocal has_attended
        has_attended, function = True, _attention_function(module)
        arguments.update(zip(["attention_mask"], tensors[3:], strict=False))
        split = prepare(arguments)
        return attend_split(split, function, module, *tensors[:3], **arguments)

    with _diverted(module, attend):
        output = forward()
    if not has_attended:
        refuse("its forward has not used the attention interface")
    return output


@contextmanager
def _diverted(module: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Have one module call `function` for a block. That gets the module, with its own config.

    The model's config keeps its name, by which the model builds the mask. The new name contains
    it, since modules look for "flash" in there.
    """
    config = module.config
    name = f"zeroimpl|{config._attn_implementation}"

    @uncompiled_itself
    def with_own_config(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        module.config = config
        return function(module, *args, **kwargs)

    _registry(module)[name] = with_own_config
    module.config = Overriding(config, _attn_implementation=name)
    try:
        yield
    finally:
        module.config = config
        del _registry(module)[name]


@uncompiled_itself
def attend_split(
    split: SplitAttention,
    function: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Call an attention function on all tokens and this rank's heads.

    Args:
        query: this rank's tokens, (batch, heads, tokens, width), as are `key` and `value`.
        arguments: the function's others, with `attention_mask`, and all for the whole sequence.

    Returns:
        The output for this rank's tokens, (batch, tokens, heads, width), and no weights.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, share: Share) -> Tensor:
        own = {name: _own_heads(name, given, share) for name, given in arguments.items()}
        changed = {"num_key_value_groups": query.shape[2] // key.shape[2]}
        if isinstance(sinks := getattr(module, "sinks", None), Tensor):
            changed["sinks"] = _own_heads("s_aux", sinks, share)
        tensors = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        mask = own.pop("attention_mask", None)
        return function(Overriding(module, **changed), *tensors, mask, **own)[0].transpose(0, 1)

    tensors = (tensor.permute(2, 0, 1, 3) for tensor in (query, key, value))
    return split(attend, *tensors).transpose(0, 1), None


class Overriding:
    """Stands for an object, with other values for some of its attributes."""

    def __init__(self, target: Any, **values: Any) -> None:
        vars(self).update(values, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def _own_heads(name: str, given: Any, share: Share) -> Any:
    if name not in _BY_HEAD or not isinstance(given, Tensor):
        return given
    dim = _BY_HEAD[name]
    if (dim == 1 and given.dim() != 4) or given.shape[dim] != share.all_heads:
        return given
    return given.narrow(dim, share.heads.start, len(share.heads))


def _globals(module: nn.Module) -> dict[str, Any]:
    return inspect.unwrap(type(module).forward).__globals__


def _registry(module: nn.Module) -> MutableMapping[str, Callable[..., Any]]:
    return _globals(module)[_REGISTRY]
