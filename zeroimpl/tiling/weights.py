"""`Weights`: the parameters that a tiled function uses, held in memory for all of its tiles."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.adapters import plain_tensors
from zeroimpl.sharding.gatherer import BackwardToken
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import outside_transforms, version, without_overrides

Tokens = dict[Unit, BackwardToken]


class Weights:
    """Parameters as they are now, with or without an engine.

    While they are `held`, the tiles need no collective. So each unit is gathered once however many
    tiles there are, and ranks need not agree on that number.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        unique = list(dict.fromkeys(params))
        self.trained = [param for param in unique if param.requires_grad]
        self._plain = [part for param in unique for _, part in plain_tensors(param)]
        with without_overrides():
            self._versions = [(p, version(p)) for p in self._plain if not p.is_inference()]

    def have_changed(self, frozen_too: bool = True) -> bool:
        """Tell whether a step or an edit has changed any of them since this object was made.

        PEFT's LoRA on experts moves the version counters of their frozen weights in every call.
        """
        with without_overrides():
            changed = [part for part, before in self._versions if version(part) != before]
            return any(frozen_too or part.requires_grad for part in changed)

    def data_uses(self) -> int:
        """Count the uses of `.data` under an engine. Edits through it move no version counter."""
        return sum(info.unit.data_uses for part in self._plain if (info := param_info(part)))

    def are_between_passes(self) -> bool:
        infos = filter(None, map(param_info, self._plain))
        return any(not info.unit.owner.in_pass() for info in infos)

    def row_sums(self) -> list[Tensor]:
        """Return sums by which to notice such an edit. Call it while the units are held."""
        infos = ((part, param_info(part)) for part in self._plain)
        parts = [part for part, info in infos if info and not info.unit.plan.packed]
        with torch.no_grad():
            return [part.sum(-1).nan_to_num() for part in parts if part.element_size() > 1]

    def _units(self) -> list[Unit]:
        units = dict.fromkeys(info.unit for part in self._plain if (info := param_info(part)))
        return [unit.for_call() if unit.owner.stand_ins else unit for unit in units]

    @contextmanager
    def held(self, tokens: Tokens | None = None) -> Iterator[None]:
        """Keep their units gathered for a `with` block, which is one pass or a part of one.

        A backward gives the `tokens` of its forward. The gatherer then treats the units as it does
        those of weights that autograd has saved.
        """
        with ExitStack() as stack:
            for unit in self._units():
                runtime = unit.owner
                runtime.check_weights()
                with outside_transforms():
                    stack.enter_context(runtime.passes.during(PassKind.ON_DEMAND))
                    if tokens and unit in tokens:
                        runtime.gatherer.fetch(unit, tokens[unit])
                    stack.callback(runtime.gatherer.drop, [unit])
                    runtime.gatherer.hold([unit], called=False)
            yield

    def tokens(self) -> Tokens:
        """Tell the gatherer that a backward will need the units. Call it while they are held."""
        sharded = (unit for unit in self._units() if not unit.plan.persistent)
        return {unit: unit.owner.gatherer.token(unit) for unit in sharded}
