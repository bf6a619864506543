"""`Sliced`: a tensor that has the shape of all tokens, and holds only this rank's.

Outside its blocks, a model and its script see these, and need not know. Whatever treats each token
by itself runs on the local rows, and gives another `Sliced`: see `token_wise.py`. Anything else
gathers the whole tensor first, and so is right too, at the cost of its memory.

Note [Whole loss]
    When the engine slices a batch, all ranks of the group end up with the loss of the whole batch,
    and each runs its backward. The backward of a gather adds up what the ranks have found for each
    token, so a rank's own rows get P times their gradient, in a group of P. A weight that is used
    on rows thus gets P times its tokens' part, and one that is used on whole tensors gets the whole
    gradient on each rank. For both, the mean over the group is the plain gradient. So the reducer
    need not tell them apart, and a script may compute any loss that it likes.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from zeroimpl.parallel.sequence.exchange import Gathering, even_spans
from zeroimpl.tiling.logits import LazyLogits
from zeroimpl.torch_private import (
    tree_leaves,
    tree_map,
    uncompiled,
    version,
    without_overrides,
    wrapper_of,
)

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By a function's name. A rule gets the function and its arguments, and may be NotImplemented."""


class Places:
    """Where each row of a `Sliced` is: for its shape without the last dimension, a rank each.

    A rank holds its rows in row-major order. The table is in host memory.
    """

    def __init__(self, owners: Tensor, rank: int, size: int, gathering: Gathering) -> None:
        self.owners, self.rank, self.size, self.gathering = owners, rank, size, gathering
        self.shape = owners.shape

    @classmethod
    def evenly(cls, batch: int, length: int, rank: int, size: int, gather: Gathering) -> "Places":
        """Give each rank the same consecutive tokens of every sequence."""
        lengths = torch.tensor([len(span) for span in even_spans(length, size)], device="cpu")
        return cls(torch.repeat_interleave(lengths).expand(batch, length), rank, size, gather)

    def with_owners(self, owners: Tensor) -> "Places":
        return Places(owners, self.rank, self.size, self.gathering)

    def is_like(self, other: "Places") -> bool:
        return other is self or torch.equal(self.owners, other.owners)

    @cached_property
    def mine(self) -> Tensor:
        """The numbers of this rank's rows."""
        return (self.owners.flatten() == self.rank).nonzero().flatten()

    def take(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of a plain tensor, which is broadcast to these places."""
        return select_rows(whole.expand(*self.shape, -1).reshape(-1, whole.shape[-1]), self.mine)

    def gather(self, rows: Tensor) -> Tensor:
        """Return the whole tensor, given each rank's rows. It needs the whole group."""
        by_rank = self.gathering(_computed(rows).contiguous(), self._lengths)
        return select_rows(by_rank, self._by_rank.argsort()).view(*self.shape, rows.shape[1])

    def reduce(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of the sum of all ranks' tensors: the backward of `gather`."""
        by_rank = select_rows(whole.reshape(-1, whole.shape[-1]), self._by_rank)
        return self.gathering(by_rank, self._lengths, reverse=True)

    @cached_property
    def _lengths(self) -> list[int]:
        return self.owners.flatten().bincount(minlength=self.size).tolist()

    @cached_property
    def _by_rank(self) -> Tensor:
        return self.owners.flatten().argsort(stable=True)


def _computed(rows: Tensor) -> Tensor:
    """Compute lazy logits now. That may gather their head, which cannot follow a roll call."""
    return rows.materialize("an operation across tokens") if isinstance(rows, LazyLogits) else rows


def select_rows(rows: Tensor, numbers: Tensor, copy: bool = False) -> Tensor:
    """Return `rows[numbers]`. Without `copy`, that is a view if they are consecutive."""
    if copy or not numbers.diff().eq(1).all():
        pinned = numbers.pin_memory() if rows.is_cuda else numbers  # or the host would wait
        return rows[pinned.to(rows.device, non_blocking=True)]
    first = int(numbers[0]) if len(numbers) else 0
    return rows if len(numbers) == len(rows) else rows[first : first + len(numbers)]


class _Edits:
    """Counts the edits in place of a `Sliced` and of its views, which do not share their memory."""

    def __init__(self) -> None:
        self.noted = 0
        self._watched: list[tuple[Tensor, int]] = []

    def watch(self, whole: Tensor) -> Tensor:
        """Also count the edits of a gathered tensor, whose own views are plain tensors.

        Returns a tensor that shares its version counter, and keeps none of its memory.
        """
        counter = whole.detach()
        counter.data = whole.new_empty(0)
        self._watched.append((counter, version(counter)))
        return counter

    def count(self, but: Tensor | None) -> int:
        others = (version(each) - first for each, first in self._watched if each is not but)
        return self.noted + sum(others)


class Sliced(Tensor):
    """Make one with `Sliced.of`. Once it has been gathered, it stands for that whole tensor."""

    places: Places
    _rows: Tensor
    _whole: Tensor | None = None
    _made_by: Any = None
    """The node of the graph that leads from this tensor to `_rows`."""
    _edits: _Edits
    _edits_seen = 0
    _counter: Tensor | None = None
    """What `_edits.watch` has returned for `_whole`."""

    @staticmethod
    def of(rows: Tensor, places: Places, view_of: "Sliced | None" = None) -> "Sliced":
        """Wrap this rank's (rows, features)."""
        sliced: Sliced = _Wrap.apply(rows, places, None)
        sliced._rows, sliced._made_by = rows, sliced.grad_fn
        if view_of is not None:
            sliced._edits, sliced._edits_seen = view_of._edits, view_of._edits_seen
        return sliced

    def rows(self) -> Tensor:
        """Return this rank's (rows, features), through which gradients reach this tensor."""
        self._check_edits()
        if self._whole is not None:  # which may have been edited
            return self.places.take(self._whole)
        # A reentrant checkpoint, for one, puts the tensor that it is given into a graph of its own.
        if self.requires_grad and (self.grad_fn is None or self.grad_fn is not self._made_by):
            return _Unwrap.apply(self)
        return self._rows if self.requires_grad else self._rows.detach()

    def whole(self) -> Tensor:
        """Return a plain tensor. The first call needs the whole group."""
        self._check_edits()
        if self._whole is None:
            # Out of a checkpoint's sight, whose recompute would find it gathered and save less.
            unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
            with torch.inference_mode(False), torch.enable_grad(), unseen:
                self._whole = self.places.gather(self.rows())
                self._counter = self._edits.watch(self._whole)
        return self._whole

    def _zeroimpl_unwrap(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """For checkpoints and traces: return the plain tensor inside, and how to wrap it again."""
        if self._whole is not None:
            return self.whole(), lambda whole: whole
        return self.rows(), partial(Sliced.of, places=self.places)

    @property
    def is_gathered(self) -> bool:
        return self._whole is not None

    def note_edit(self, rows: Tensor) -> None:
        """Take the rows that an operation in place has left, and their place in the graph."""
        self._edits.noted += 1
        self._rows, self._edits_seen = rows, self._edits_seen + 1
        if rows.requires_grad and torch.is_grad_enabled():
            self._made_by = _Wrap.apply(rows, self.places, self).grad_fn

    def _check_edits(self) -> None:
        if self._edits_seen != self._edits.count(but=self._counter):
            raise RuntimeError(
                "Another view of this tensor has been edited in place, which a rank that holds a "
                "slice of its tokens (sequence_parallel_size) cannot follow. Use an operation "
                "that is not in place, or edit a clone."
            )

    def watch_gradient(self) -> None:
        """From now on, send gradients through this tensor, for its hooks to see."""
        self._made_by = None

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__
        if (rule := RULES.get(name)) and (out := rule(func, *args, **kwargs)) is not NotImplemented:
            return out
        sliced = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Sliced)]
        args, kwargs = tree_map(whole_of, (tuple(args), kwargs))
        versions = [version(each.whole()) for each in sliced]
        result = func(*args, **kwargs)
        for each, before in zip(sliced, versions, strict=True):
            if version(each.whole()) != before:
                each.note_edit(each.rows())
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serve the operators that native code calls. Autograd has seen them, and sees no more."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return _wrapper(args[0]._rows.detach(), args[0].places, args[0]._whole)
        args, kwargs = tree_map(_values_of, (tuple(args), kwargs or {}))
        return func(*args, **kwargs)


def whole_of(value: Any) -> Any:
    return value.whole() if isinstance(value, Sliced) else value


def gradient_of_rows(grad: Tensor, places: Places) -> Tensor:
    """Given the gradient of a `Sliced`, return that of its rows: see Note [Whole loss]."""
    if isinstance(grad, Sliced) and grad.places.is_like(places):
        return grad.rows() * places.size
    return places.reduce(whole_of(grad))


def _values_of(value: Any) -> Any:
    if not isinstance(value, Sliced):
        return value
    return value.places.gather(value._rows.detach()) if value._whole is None else value._whole


def _wrapper(rows: Tensor, places: Places, whole: Tensor | None = None) -> Sliced:
    shape = (*places.shape, rows.shape[1])
    sliced = wrapper_of(Sliced, shape, torch.empty(shape, device="meta").stride(), rows)
    sliced.places, sliced._rows, sliced._edits = places, rows, _Edits()
    sliced._whole = None if whole is None else whole.detach()
    return sliced


def on_wrapper(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The rule for what needs no values, such as the shape."""
    with without_overrides():
        return func(*args, **kwargs)


class _Wrap(torch.autograd.Function):
    """Its backward runs only if autograd has seen the wrapper itself being used."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Places, edited: Sliced | None) -> Sliced:
        ctx.places = places
        if edited is None:
            return _wrapper(rows, places)
        ctx.mark_dirty(edited)
        return edited

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gradient_of_rows(grad, ctx.places), None, None


class _Unwrap(torch.autograd.Function):
    """A wrapper's gradient is the plain one, and that of rows is P times it: Note [Whole loss]."""

    @staticmethod
    def forward(ctx: Any, sliced: Sliced) -> Tensor:
        ctx.places = sliced.places
        return _computed(sliced._rows).detach()

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> Sliced:
        return Sliced.of(grad / ctx.places.size, ctx.places)


@uncompiled
def with_whole_gradient(whole: Tensor, places: Places) -> Tensor:
    """Return a tensor that all ranks have, whose gradient is the plain one on each.

    Otherwise a rank would have that of its own tokens alone, and P times too large. That is right
    for weights, but a script may also read its input's gradient, as for adversarial training.
    """
    return _MeanGradient.apply(whole, places)


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, places: Places) -> Tensor:
        ctx.places = places
        return whole.detach()

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        places: Places = ctx.places
        return places.gather(places.reduce(whole_of(grad) / places.size)).view(grad.shape), None
