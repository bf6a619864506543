"""Reading a module's code for signs that it mixes tokens, and so must see all of them.

A false alarm only costs memory, so the signs are broad.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

MLP = re.compile(r"(MLP|Mlp|FFN|FeedForward|Feedforward)$")
MIXING_NAMES = re.compile(r"arange|cumsum|cumprod|roll|pad|unfold|tril|triu|.*conv1d.*")
_ODD_IN_AN_MLP = re.compile(
    r"cat|concat|mean|sum|flip|r?fft\d?|einsum|transpose|permute|mT|.*pool.*"
)
"""Attention and norms use these within a token. A plain MLP has no need of them."""
_MODELS_CODE = re.compile(r"(?!(torch|peft|zeroimpl|bitsandbytes|torchao)\.)")


def is_mixing_mlp(module: nn.Module) -> bool:
    """Return whether a module is named like an MLP, and does more than one would."""
    kind: type = type(module)
    if not MLP.search(kind.__name__):
        return False
    names = names_in(kind, with_helpers=True)
    return any(MIXING_NAMES.fullmatch(name) or _ODD_IN_AN_MLP.fullmatch(name) for name in names)


@cache
def names_in(kind: type, with_helpers: bool = False) -> frozenset[str]:
    """Return the names that a class's methods use, but for those that build it.

    Args:
        with_helpers: also those in the functions of the same file that the methods call.
    """
    todo: list[Callable[..., Any]] = [
        method
        for base in kind.__mro__
        if _MODELS_CODE.match(base.__module__)
        for name, method in vars(base).items()
        if inspect.isfunction(method) and "init" not in name and "reset" not in name
    ]
    names: set[str] = set()
    while todo:
        function = inspect.unwrap(todo.pop())
        new = set(_names_of(function.__code__)) - names
        names |= new
        for helper in map(function.__globals__.get, new if with_helpers else ()):
            if inspect.isfunction(helper) and helper.__module__ == function.__module__:
                todo.append(helper)
    return frozenset(names)


def _names_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_of(constant)
