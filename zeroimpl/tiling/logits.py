"""`LazyLogits`: logits that are not computed until they are reduced, and then tile by tile.

Note [Lazy logits]
    Models differ in what they do between the head and the loss: they scale, cap, cast and slice.
    So the head returns a tensor without memory, which records those operations instead of knowing
    the models. It consists of

        rows    the hidden states and the head
        index   for each of its tokens, the number of that token's row       (batch, length, 1)
        steps   a function from the head's output for a tile to its own values for that tile

    A view or slice of the tokens applies to `index`. An operation on each token alone is added to
    `steps`. A loss, or another reduction over the vocabulary, runs the head and the steps on one
    tile at a time. Any other use *materializes* the tensor: it is computed whole, once, and stands
    for that result from then on.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zeroimpl import torch_private
from zeroimpl.device.memory import outside_inference_mode
from zeroimpl.sharding.parameters.raw import version_alias
from zeroimpl.tiling.compute import gradients_of_leaves
from zeroimpl.tiling.head import Rows, TileFunction
from zeroimpl.torch_private import tree_map, uncompiled, version, view_base

MISSED_HOOK = (
    "{} would miss a gradient of these logits: zeroimpl.tiling computes a result from them, or "
    "from another view of them, in tiles. Set zeroimpl.tiling.logits to false."
)


@dataclass
class _Memory:
    """Stands for the memory that lazy logits would share with their views, to notice edits."""

    recorded_edits: int = 0
    values: list[tuple[Tensor, int]] = field(default_factory=list)
    """For each view that has been materialized, its version counter and where that started."""

    def edits(self) -> int:
        return self.recorded_edits + sum(version(value) - first for value, first in self.values)


@dataclass(frozen=True)
class Recipe:
    """How to compute some logits: see Note [Lazy logits]."""

    rows: Rows
    index: Tensor
    steps: TileFunction
    sample: Tensor
    """The values for one token, which show the width and the dtype."""
    differentiable: bool
    in_order: bool = True
    """`index` has all the rows, in their order."""

    @property
    def tokens(self) -> torch.Size:
        return self.index.shape[:-1]

    def per_token(self, function: TileFunction, *others: Tensor) -> Tensor:
        """Apply `function` to each tile's values and `others`, which have a row for each token."""
        result = self._run(self.rows.per_token, function, others)
        return result.view((*self.tokens, *result.shape[1:]))

    def total(self, function: TileFunction, *others: Tensor) -> Tensor:
        """Likewise, but add up the one number that `function` gives for each tile."""
        return self._run(self.rows.total, function, others)

    def _run(self, method: Any, function: TileFunction, others: Sequence[Tensor]) -> Tensor:
        index, steps = None if self.in_order else self.index.reshape(-1), self.steps
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            self.rows.paths += torch.is_grad_enabled()
            if self.rows.is_watched and self.rows.paths > 1 and torch.is_grad_enabled():
                raise RuntimeError(MISSED_HOOK.format("A hook or retain_grad"))
            return method(lambda logits, *rest: function(steps(logits), *rest), index, *others)


class LazyLogits(Tensor):
    """See Note [Lazy logits]. `lazy_logits` makes them, and `operations.py` has what they record.

    lazy --any other use--> materialized
    """

    recipe: Recipe
    _memory: _Memory
    _edits: int
    """How many edits of `_memory` it reflects, apart from those of its own `_value`."""
    _value: Tensor | None
    _version_at_first: int
    _computed_by: Any
    """The node of `_value`, until autograd records an edit of it or of any view of it."""
    _node: Any
    """Its `grad_fn`, unless a script's `autograd.Function` has since returned it as its result."""

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from zeroimpl.tiling.operations import run_lazily  # which imports this module

        kwargs = kwargs or {}
        if (result := run_lazily(func, args, kwargs)) is not NotImplemented:
            return result
        return _run_on_values(func, args, kwargs)

    @classmethod
    @uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only code that bypasses `__torch_function__` gets here, from below autograd."""
        args, kwargs = tree_map(partial(_values_of, "C++ code", False), (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def is_lazy(self) -> bool:
        """Whether it has not been materialized. It raises if a view has been edited meanwhile."""
        own = 0 if self._value is None else version(self._value) - self._version_at_first
        if self._memory.edits() != self._edits + own:
            raise RuntimeError(
                "Another view of these logits has been edited in place, which zeroimpl.tiling "
                "cannot follow. Use an operation that is not in place, start from logits.clone(), "
                "or set zeroimpl.tiling.logits to false."
            )
        return self._value is None and self._grad_fn_now() is self._node

    def _grad_fn_now(self) -> Any:
        with torch_private.without_overrides():
            return self.grad_fn

    def derive(self, is_view: bool, **changes: Any) -> "LazyLogits":
        """Return the result of an operation, which has made these changes to the recipe."""
        wanted = self.recipe.differentiable and torch.is_grad_enabled()
        recipe = replace(self.recipe, **{"differentiable": wanted, **changes})
        return _make(recipe, self._memory if is_view else _Memory())

    def edited(self, result: "LazyLogits") -> "LazyLogits":
        """Become `result`, which is what an operation in place would have made of these logits."""
        self._memory.recorded_edits += 1
        self.recipe, self._edits = result.recipe, self._memory.edits()
        if self._node is not None:
            self._node.recipe = result.recipe
        return self

    def materialize(self, cause: str) -> Tensor:
        if self.is_lazy or self._value is None:
            recipe = self.recipe
            many = recipe.tokens.numel() > recipe.rows.head.tile
            if many and recipe.differentiable and torch.is_grad_enabled() and cause != "clone":
                warnings.warn(
                    f"zeroimpl.tiling has to compute the whole logits, because {cause} uses them "
                    "and cannot be done tile by tile. If that is meant, start from logits.clone().",
                    stacklevel=2,
                )
            with outside_inference_mode(), torch.enable_grad():
                self._value = recipe.per_token(_unchanged)
            self._memory.values.append((version_alias(self._value), version(self._value)))
            self._version_at_first = version(self._value)
            self._computed_by = view_base(self._value).grad_fn
        assert self._value is not None
        if hasattr(self._node, "recipe"):
            self._node.is_outdated = view_base(self._value).grad_fn is not self._computed_by
        if (node := self._grad_fn_now()) is not self._node:
            with outside_inference_mode(), torch.enable_grad():
                self._node, self._value = node, _Adopted.apply(self, [self._value.detach()])
        return self._value

    def __repr__(self) -> str:  # type: ignore[override]
        if self._value is not None:
            return repr(self._value)
        return f"Lazy logits of shape {tuple(self.shape)} and dtype {self.dtype}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.materialize("a copy"), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize("pickling").__reduce_ex__(protocol)


def lazy_logits(rows: Rows, tokens: Sequence[int]) -> LazyLogits:
    """Return the head's output for `rows`, with `tokens` as its leading dimensions."""
    head, hidden = rows.head, rows.hidden
    with outside_inference_mode():
        index = torch.arange(torch.Size(tokens).numel(), device=hidden.device).view(*tokens, 1)
    wanted = torch.is_grad_enabled() and (hidden.requires_grad or bool(head.weights.trained))
    return _make(Recipe(rows, index, _unchanged, head.sample, wanted), _Memory())


def _unchanged(logits: Tensor) -> Tensor:
    return logits


def _make(recipe: Recipe, memory: _Memory) -> LazyLogits:
    if recipe.differentiable:
        lazy = _WithHistory.apply(recipe, recipe.rows.hidden, *recipe.rows.head.weights.trained)
    else:
        lazy = _without_memory(recipe)
    vars(lazy).update(recipe=recipe, _memory=memory, _edits=memory.edits(), _value=None)
    lazy._node = lazy._grad_fn_now()
    return lazy


def _without_memory(recipe: Recipe) -> LazyLogits:
    width = recipe.sample.shape[-1]
    strides = [*(stride * width for stride in recipe.index.stride()[:-1]), 1]
    return torch_private.wrapper_of(LazyLogits, (*recipe.tokens, width), strides, recipe.sample)


def _values_of(cause: str, with_history: bool, leaf: Any) -> Any:
    if not isinstance(leaf, LazyLogits):
        return leaf
    value = leaf.materialize(cause)
    return value if with_history else value.detach()


def name_of(func: Any) -> str:
    """Return the name of a function, or of the attribute that it gets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def _run_on_values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map(partial(_values_of, name_of(func), True), (args, kwargs))
    return func(*args, **kwargs)


class _Adopted(torch.autograd.Function):
    """Gives the values of lazy logits the history of the `autograd.Function` that returned them."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, value: list[Tensor]) -> Tensor:
        return value[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return incoming, None


class _WithHistory(torch.autograd.Function):
    """Connects lazy logits to the graph, for a script's own `autograd.Function`.

    Such a function takes its arguments' history without asking `__torch_function__`. No other use
    of the logits has its gradient flow through this node.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor) -> Tensor:
        ctx.recipe, ctx.is_outdated = recipe, False
        return _without_memory(recipe)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_outdated:
            raise RuntimeError(
                "These logits were edited in place and given to an autograd.Function, which "
                "zeroimpl.tiling cannot follow. Start from logits.clone(), or set "
                "zeroimpl.tiling.logits to false."
            )
        rows = copy.copy(ctx.recipe.rows)
        rows.hidden = rows.hidden.detach().requires_grad_()
        with torch.enable_grad():
            values = replace(ctx.recipe, rows=rows).per_token(_unchanged)
        found = gradients_of_leaves(values, incoming)
        return None, *map(found.get, (rows.hidden, *rows.head.weights.trained))
