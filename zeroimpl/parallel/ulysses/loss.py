"""Counting the loss of a sequence group once, in the gradient and in reports.

Note [Shares of the loss]
    Where the script slices, the engine sums the gradients of a group. Scripts make their losses in
    three ways, for a batch whose loss is L:

                                                 the ranks' values   their gradients
    each rank's sum, over the group's tokens     add up to L         add up to L's
    `Trainer`'s, which adds the peers' detached  are each L          add up to L's
    a differentiable all-gather of the losses    are each L          add up to P times L's

    The last is the recipe of DeepSpeed's tutorial. The backward of the all-gather adds up what all
    P ranks send, so each share counts P times. It shows in the graph: every path from the loss
    leads into the collective. If the ranks then also have the same value, the loss is divided by P.
    With `weight=`, the step takes a mean over all ranks, in which P copies are right as they are.
"""

import enum
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from zeroimpl.config import Config
from zeroimpl.monitor.monitor import Monitor
from zeroimpl.parallel.sequence.exchange import meeting
from zeroimpl.schedule.loss_factors import LossFactors
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import is_function_node, output_numel, uncompiled

_SUMMING = ("_AllGatherBackward", "_AllGatherBaseBackward", "_AllReduceBackward")
_FUNCTIONAL = "c10d_functional"
_LAYERS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Linear", "Convolution", "torch::autograd::Accumulate")
"""The nodes at which the arithmetic of a loss ends, and the model begins."""


class _Kind(enum.Enum):
    LOCAL = enum.auto()
    GATHERED = enum.auto()
    MIXED = enum.auto()
    """A sum of gathered losses and of terms that are this rank's own."""


class GroupLoss:
    """Sees each loss of an engine whose script slices, before its backward. All ranks make it."""

    def __init__(self, runtime: Runtime, config: Config) -> None:
        self._runtime = runtime
        self._meeting = meeting(runtime, "comparing the losses of a sequence group", 2)
        writers = config.tensorboard, config.csv_monitor, config.wandb
        self._is_reported = bool(config.steps_per_print) or any(w.enabled for w in writers)
        self._has_warned = False

    def own_share(self, loss: Tensor, factors: LossFactors, monitor: Monitor | None) -> Tensor:
        """Report the group's loss, and return what this rank is to run the backward of."""
        has_all_to_alls = self._runtime.resources.stats.model_bytes > 0
        kind = _kind(loss, has_all_to_alls) if factors.weight is None else _Kind.LOCAL
        if kind is _Kind.MIXED:
            raise ValueError(
                "A part of this loss has passed through a differentiable all-gather or all-reduce, "
                "so its gradient would count once for each rank of the sequence group, and the "
                "rest would not. Divide each rank's own sum by the group's number of tokens "
                "instead, and use no such collective. The engine adds up the group's gradients."
            )
        if factors.weight == 0:
            self._keep_peers_gradients()
            _keep_nan_within(loss)
        if kind is _Kind.LOCAL and not (self._is_reported and monitor):
            return loss
        values, weights = self._of_all_ranks(loss.item(), factors.weight or 0.0)
        are_copies = all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)
        are_copies |= all(map(math.isnan, values))  # whose gradient may be finite
        if monitor is not None:
            if factors.weight is not None:
                factors = replace(factors, weight=sum(weights))
                terms = (v * w for v, w in zip(values, weights, strict=True) if w)
                whole = sum(terms) / (sum(weights) or 1)
            elif are_copies and (kind is _Kind.GATHERED or loss.itemsize >= 4):
                whole = values[0]  # shares of 16 bits are often equal by chance
            else:
                whole = sum(values)
            monitor.note_loss(loss.new_tensor(whole, dtype=torch.float32), factors)
        if kind is _Kind.LOCAL or not are_copies:
            return loss
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"All {len(values)} ranks of the sequence group have the same loss, from a "
                "differentiable collective. zeroimpl takes the gradient of that loss once, where "
                "DeepSpeed adds it up for each rank. If the script divides the loss by "
                f"{len(values)} to make up for that, remove the division.",
                stacklevel=1,
            )
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) / len(values)

    def _keep_peers_gradients(self) -> None:
        """The peers' losses reach all weights through this rank's tokens: see Note [No weight]."""
        for engine in cast(list[Runtime], [*self._runtime.passes.participants.values()]):
            if engine.resources.comm.topology.mesh.script_slices:
                engine.used_for_peers.update(p for u in engine.units.values() for p in u.params)

    def _of_all_ranks(self, value: float, weight: float) -> list[list[float]]:
        message = torch.tensor([value, weight], dtype=torch.float64, device="cpu")
        return self._meeting.enter(message.view(torch.int64)).view(torch.float64).T.tolist()

    def has_run_forward(self) -> bool:
        """Return whether a plain `loss.backward()` that starts now is taken for this engine's."""
        passes = self._runtime.passes
        return passes.kind is None and self._runtime in passes.recent_participants(())


def _kind(loss: Tensor, has_all_to_alls: bool) -> _Kind:
    ends = [node for node, is_end in _arithmetic_of(loss) if is_end]
    collectives = list(filter(_sums_over_ranks, ends))
    if len(collectives) < len(ends) and any(output_numel(node) == 1 for node in collectives):
        return _Kind.MIXED
    # Layers may follow the collective, as a classifier's head follows the mean of all tokens. So
    # walk on through layers, provided that a rank's own loss would then lead to an all-to-all.
    kind = _Kind.LOCAL
    for node, is_end in _arithmetic_of(loss, layers=() if has_all_to_alls else _LAYERS):
        if is_end and not _sums_over_ranks(node):
            return _Kind.LOCAL
        kind = _Kind.GATHERED if is_end else kind
    return kind


def _keep_nan_within(loss: Tensor) -> None:
    """A mean over no tokens has a gradient of 0 / 0, which would reach the peers' tokens too."""

    def without_nan(grads: tuple[Tensor | None, ...], _: Any) -> Any:
        return tuple(g if g is None else g.masked_fill(g.isnan(), 0) for g in grads)

    for node, is_end in _arithmetic_of(loss):
        if not is_end and node.name().startswith(("Div", "Mul")):
            node.register_hook(uncompiled(without_nan))


def _arithmetic_of(loss: Tensor, layers: tuple[str, ...] = _LAYERS) -> Iterator[tuple[Any, bool]]:
    """Yield the nodes between a loss and the model, and for each whether the walk ends there."""
    stack, seen = [loss.grad_fn], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            is_own = is_function_node(node) and _FUNCTIONAL not in node.name()
            is_end = is_own or _sums_over_ranks(node) or node.name().startswith(layers)
            yield node, is_end
            stack += [] if is_end else [earlier for earlier, _ in node.next_functions]


def _sums_over_ranks(node: Any) -> bool:
    name = node.name()
    is_functional = _FUNCTIONAL in name and ("all_gather" in name or "all_reduce" in name)
    return is_functional or name in _SUMMING
