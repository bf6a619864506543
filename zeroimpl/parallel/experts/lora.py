"""PEFT's LoRA on experts that are split across ranks.

Note [LoRA on experts]
    PEFT wraps a module of experts once for each parameter that it adapts. In each call, a wrapper
    puts W + B A in the parameter's place, which would gather all experts. Here the outermost
    wrapper calls the experts itself, and hands them the factors of this rank's experts. They add
    (x A) B to x W, so the delta is never formed, and a frozen W needs no gradient.

    The factors are small, and stay dense parameters. A rank's gradient is zero outside its own
    experts, and there it has the terms of the whole group. So the usual mean over ranks is right.

    A rank applies its adapters to its peers' tokens. The group therefore first compares which
    adapters are active, in a roll call. A rank that only helps takes those of its
    peers, since it may have left their `disable_adapter()` block already.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.distributed.mesh import EXPERT
from zeroimpl.parallel.collectives import ModelCollective
from zeroimpl.parallel.experts.stacked import Factors, StackedExperts
from zeroimpl.parallel.replaced_forward import ReplacedForward
from zeroimpl.sharding.plan import lineage
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import uncompiled

_ANY = -1
"""What a rank that only helps its peers says in place of its adapters."""


def lora_wrappers(model: nn.Module, path: str) -> list[Any]:
    """Return PEFT's wrappers around the experts at `path`, outermost first."""
    wrappers: list[Any] = []
    inner = model.get_submodule(path)
    for outer in map(model.get_submodule, reversed(lineage(path)[:-1])):
        if not hasattr(type(outer), "get_delta_factors") or outer.base_layer is not inner:
            break
        wrappers.insert(0, inner := outer)
    return wrappers


class LoraExperts:
    """A `SplitLayer` for experts inside PEFT's `wrappers`: see Note [LoRA on experts]."""

    def __init__(self, name: str, experts: StackedExperts, wrappers: Sequence[Any]) -> None:
        self._name, self._experts, self._wrappers = name, experts, wrappers
        self.placements = experts.placements

    @property
    def token_width(self) -> int:
        return self._experts.token_width

    def apply(self, runtime: Runtime) -> None:
        self._experts.apply(runtime)
        self._ways = next(iter(self.placements.values())).ways
        what, width = f"applying LoRA to {self._name}", len(self._wrappers)
        self._roll_call = ModelCollective(runtime, EXPERT, self._ways, what, width, self._run_empty)
        self._replaced = ReplacedForward(self._wrappers[0], self._forward)
        runtime.other_hooks[self._wrappers[0], "split"] = self._replaced

    @uncompiled
    def _forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        if not self._experts.runs_split() or kwargs.get("adapter_names"):  # PEFT refuses those
            return self._replaced.original(*args, **kwargs)
        kwargs.pop("adapter_names", None)
        for wrapper in self._wrappers:
            if wrapper.disable_adapters and wrapper.merged:
                wrapper.unmerge()
        with self._experts.adding(self._factors([*map(_active_adapters, self._wrappers)])):
            return self._wrappers[-1].base_layer(*args, **kwargs)

    @torch.no_grad()
    def _run_empty(self) -> None:
        with self._experts.adding(self._factors([_ANY] * len(self._wrappers))):
            self._experts.run_empty()

    def _factors(self, active: list[int]) -> dict[str, list[Factors]]:
        """Agree with the group on the adapters, and return their local factors by parameter."""
        message = torch.tensor(active, device="cpu").expand(self._ways, -1)
        asked = {tuple(row) for row in self._roll_call.enter(message).tolist() if row[0] != _ANY}
        if len(asked) > 1:
            raise RuntimeError(
                f"The ranks that share {self._name} have different LoRA adapters active, but each "
                "computes the others' tokens. Call set_adapter, disable_adapter and merge_adapter "
                "alike on all ranks."
            )
        factors = defaultdict(list)
        for wrapper, bits in zip(self._wrappers, asked.pop(), strict=True):
            for number, adapter in enumerate(wrapper.lora_A):
                if bits >> number & 1:
                    self._experts.used_for_peers.update(
                        layers[adapter].weight for layers in (wrapper.lora_A, wrapper.lora_B)
                    )
                    local = _local_factors(wrapper, adapter, self._experts.mine)
                    factors[wrapper.parameter_name].append(local)
        return factors


def _active_adapters(wrapper: Any) -> int:
    """Return a bit for each of a wrapper's adapters that its forward would apply."""
    active = () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters
    return sum(1 << number for number, adapter in enumerate(wrapper.lora_A) if adapter in active)


def _local_factors(wrapper: Any, adapter: str, mine: slice) -> Factors:
    left, right, scaling = wrapper.get_delta_factors(adapter)
    if wrapper.get_param().ndim == 2:  # a bias, which PEFT takes for one matrix, transposed
        return Factors(right[0].T[mine] * scaling, left[0].T)
    return Factors((left[mine] * scaling).contiguous(), right[mine].contiguous())
