"""Undoing the rounding that merging and unmerging an adapter leaves in a frozen weight.

Note [Merge and unmerge]
    For each rollout, an RL job gathers the model, adds LoRA's delta to the frozen weights, and
    subtracts it again. In 16 bits `(w + d) - d` is not `w`, so the base would wear away. Inside
    `GatheredParameters`, an edit of a frozen weight that undoes the latest one therefore restores
    the values from before that. This is a deliberate difference from plain PyTorch.

    An edit undoes another if nothing has changed the weight in between, and either

    - it subtracts in place the very tensor that the other has added, or the reverse; or
    - both overwrite the weight, in functions called `merge` and `unmerge`, as PEFT's DoRA and IA3
      do. Then the block's trainable parameters must be unchanged too, and the result must be back
      to within rounding.

    Any other edit is kept, however small.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

import torch
import xxhash
from torch import Tensor
from torch.linalg import vector_norm

from zeroimpl.torch_private import NO_OVERRIDE

if TYPE_CHECKING:
    from zeroimpl.sharding.unit import Unit

MOST_MERGES = 8
"""Of one weight at a time. Each keeps a copy of this rank's piece."""


class _Merge(NamedTuple):
    before: Tensor
    """In host memory."""
    after: int
    """A checksum."""
    inverse: tuple[int, int] | None
    """The sign and checksum of the tensor that would undo it, if it has added one."""
    adapters: int | None
    """If not, their checksum."""


class Adapters:
    """The trainable parameters of a `GatheredParameters` block, from which deltas are made."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._unmerging, self._checksum = params, True, 0

    def checksum(self, unmerging: bool) -> int:
        """It is taken once for each run of merges or unmerges, since a model has many layers."""
        if unmerging != self._unmerging:
            trainable = (param.detach() for param in self._params if param.requires_grad)
            self._checksum = hash(tuple(_checksum(p.reshape(-1).cpu()) for p in trainable))
        self._unmerging = unmerging
        return self._checksum


class Merges:
    """The edits of one unit that may yet be undone. `GatheredParameters` owns it."""

    def __init__(self, unit: "Unit", whole: bool, adapters: Adapters) -> None:
        """Only this rank's slice of an edit reaches the shard, unless the `whole` buffer lasts."""
        self._unit, self._whole = unit, whole or unit.plan.persistent
        self._adapters = adapters
        self._merges: dict[int, list[_Merge]] = defaultdict(list)
        self._handed_out: list[ref[Tensor]] = []

    def watch(self, index: int, data: Tensor) -> Tensor:
        """Make `data`, which is `param.data`, report its edits."""
        data.__class__ = _Watched
        vars(data)["_place"] = self, index
        self._handed_out.append(ref(data))
        return data

    def close(self) -> None:
        for reference in self._handed_out:
            if isinstance(data := reference(), _Watched):
                data.stop_watching()

    def edit(
        self,
        index: int,
        change: Callable[[], object],
        caller: str,
        term: tuple[int, Tensor] | None = None,
    ) -> None:
        """Make a `change` for the function named `caller`. It adds `term`, a sign and a tensor."""
        if term is None and "merge" not in caller:
            change()
            return
        merges, before = self._merges[index], self._part(index)
        if merges and merges[-1].after != _checksum(before):
            merges.clear()
        last, added, adapters = merges[-1] if merges else None, None, None
        if term is None:
            adapters = self._adapters.checksum(unmerging="unmerge" in caller)
        else:
            sign, delta = term[0], self._part(index, term[1]).to(before.dtype)
            added = sign, _checksum(delta)
        change()
        after = self._part(index)
        if last is None:
            undoes = False
        elif term is None:
            undoes = "unmerge" in caller and adapters == last.adapters
            undoes = undoes and _is_back(after, last.before, before)
        elif last.inverse is None:  # a safe merge adds to a copy, and then overwrites
            undoes = torch.equal(last.before - sign * delta, before)
        else:
            undoes = added == last.inverse
        if undoes:
            self._restore(index, merges.pop().before)
        else:
            inverse = added and (-added[0], added[1])
            merges.append(_Merge(before, _checksum(after), inverse, adapters))
            del merges[:-MOST_MERGES]

    def _span(self, index: int) -> slice:
        return slice(None) if self._whole else self._unit.pieces[index].in_parameter

    def _part(self, index: int, whole: Tensor | None = None) -> Tensor:
        """Copy the part that matters of a tensor with the weight's shape, or of the weight."""
        unit = self._unit
        whole = unit.params[index] if whole is None else whole
        return unit.flatten(index, whole.detach())[self._span(index)].to("cpu", copy=True)

    def _restore(self, index: int, part: Tensor) -> None:
        unit, param = self._unit, self._unit.params[index].detach()
        flat = unit.flatten(index, param).clone()
        flat[self._span(index)] = part.to(flat.device)
        param.copy_(flat.as_strided(param.shape, unit.strides[index]))
        unit.is_rounded |= not self._whole  # the other ranks' slices still have the rounding


def reporting(method: Callable[..., Tensor], sign: int, place: Callable[[Any], Any]) -> Any:
    """Wrap an in-place method that adds `sign` times its argument, or with 0, that copies it.

    `place` gives a tensor's `Merges` and position, or None.
    """

    def wrapper(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if not one_tensor or not (found := place(self)) or args[0].shape != self.shape:
            return method(self, *args, **kwargs)
        merges, index = found
        term = (sign, args[0]) if sign else None
        merges.edit(index, lambda: method(self, *args), caller_name(), term)
        return self

    return wrapper


def caller_name() -> str:
    """Return the name of the function that has called the one that calls this."""
    return sys._getframe(2).f_code.co_name


class _Watched(Tensor):
    """`param.data` of a frozen weight. All that is computed from it is a plain tensor."""

    __torch_function__ = NO_OVERRIDE

    add_ = __iadd__ = reporting(Tensor.add_, 1, attrgetter("_place"))
    sub_ = __isub__ = reporting(Tensor.sub_, -1, attrgetter("_place"))
    copy_ = reporting(Tensor.copy_, 0, attrgetter("_place"))

    def stop_watching(self) -> Tensor:
        del vars(self)["_place"]
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

    def detach(self) -> Tensor:
        return self.stop_watching().detach()  # `nn.Parameter` wants both to be of one class

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(self.stop_watching(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stop_watching().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.data)


def _checksum(flat: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data if len(flat) else b"")


def _is_back(now: Tensor, original: Tensor, merged: Tensor) -> bool:
    scale = max(vector_norm(tensor.double()) for tensor in (original, merged))
    distance = vector_norm(now.double() - original.double())
    return bool(distance <= torch.finfo(now.dtype).eps * scale)
