"""Where PyTorch calls into sharding. Start here to follow a training step.

    phase           hook                           what it does
    pre-forward     `ModuleHooks.around_forward`   gathers the module's units
    post-forward    the same, after its `yield`    lets them be released
    pre-backward    `saved_weights.py`             gathers a unit when autograd reads its weights
    post-backward   `post_accumulate_grad`         hands each gradient to the reducer

Only the modules that the plan names have hooks, and their ancestors. Any other use of a weight is
gathered on demand: see Note [On-demand gathers] in `parameters/on_demand.py`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from zeroimpl.metrics.timeline import UNWATCHED
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.call_scope import CallScope
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.parameters.raw import take_local_grad
from zeroimpl.sharding.saved_weights import saved_weight_hooks
from zeroimpl.torch_private import tree_leaves, uncompiled

if TYPE_CHECKING:
    from zeroimpl.sharding.runtime import Runtime


class ModuleHooks(CallScope):
    """The forward hooks of one module. `HookedModules` makes them, and gives them `units`."""

    def __init__(self, number: int, module: nn.Module, runtime: "Runtime") -> None:
        super().__init__(module)
        self._number, self._runtime = number, runtime
        self.name = ""
        """The module's path, if it has units of its own. Traces show its calls under this name."""

    @contextmanager
    def around_forward(self, module: nn.Module) -> Iterator[None]:
        runtime = self._runtime
        passes, gatherer, releases = runtime.passes, runtime.gatherer, runtime.stage == 3
        runtime.check_weights()
        region = runtime.hooked.compiled_region(self, module)
        units = self.units if region is None else region.units
        if runtime.stand_ins:
            units = [unit.for_call() for unit in units]
        kind = PassKind.FORWARD if torch.is_grad_enabled() else PassKind.INFERENCE
        with (
            passes.during(kind, (runtime.number, self._number, module.training)),
            runtime.timeline.span("forward", self.name) if self.name else UNWATCHED,
        ):
            if releases and not gatherer.holds_everything:
                passes.require()
            addressed = len(gatherer.address_aliases)
            try:
                gatherer.hold(units, called=True, compiled=region is not None)  # pre-forward
                with (
                    saved_weight_hooks() if releases else nullcontext(),
                    nullcontext() if region is None else region.running(releases),
                ):
                    yield  # the module's forward
            finally:  # post-forward
                del gatherer.address_aliases[addressed:]
                gatherer.drop(units)

    def after_forward(self, output: Any) -> None:
        """While a trace is recorded, mark the moment at which backward reaches this module."""
        timeline, name = self._runtime.timeline, self.name
        if not (name and timeline.is_watched):
            return
        for leaf in tree_leaves(dict(output) if isinstance(output, Mapping) else output):
            if (unwrap := getattr(type(leaf), "_zeroimpl_unwrap", None)) is not None:
                leaf, _ = unwrap(leaf)  # gradients reach a rank's own tokens, and not their wrapper
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(uncompiled(lambda _: timeline.backward_reaches(name)))
                return


@uncompiled
def post_accumulate_grad(param: nn.Parameter) -> None:
    """Take away the gradient that autograd has just left on a parameter.

    It is a plain function, because the garbage collector cannot see a cycle through autograd.
    """
    if (info := param_info(param)) is not None and (grad := take_local_grad(param)) is not None:
        runtime = info.unit.owner
        if runtime.note_gradient():
            runtime.reducer.deliver(info.unit, info.position, grad)
        else:
            runtime.reducer.inner.add(info, grad, runtime.passes.loss.prescale)
