"""Modules that run as compiled graphs.

Note [Compile]
    A graph reads its weights straight from memory, and nothing of zeroimpl can run inside it. So
    the hooks of a compiled module do the work of all the hooks within it: they hold every unit of
    its region, and take the others off for the call. Even idle, those would tie a graph to one
    block, since dynamo guards on their ids. The graph takes the weights as inputs, so alike blocks
    share it, and it saves them through the hooks of Note [Unpack].

    Any other hook, or a weight that is hidden, breaks the graph and runs as it always does. That is
    how a whole compiled model falls apart into its blocks.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from zeroimpl import torch_private
from zeroimpl.sharding.call_scope import CallScope, scopes_of
from zeroimpl.sharding.parameters.classes import ManagedParam
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import editing_joint_graphs, is_compiled

_CASTS = ("aten._to_copy.default", "prims.convert_element_type.default")


@dataclass
class Region:
    """What the hooks of a compiled module take care of."""

    units: Sequence[Unit]
    """Each unit once for every module that needs it, as if they had all been called."""
    inner: Sequence[tuple[CallScope, nn.Module]] = ()

    @contextmanager
    def running(self, releases: bool) -> Iterator[None]:
        for scope, _ in self.inner:
            scope.remove()
        try:
            with editing_joint_graphs(_save_only_weights) if releases else nullcontext():
                yield
        finally:
            for scope, module in self.inner:
                scope.attach(module)


class Regions:
    """Those of one engine. Modules may be compiled at any time, so it looks at each call."""

    def __init__(self, units: Mapping[int, Unit]) -> None:
        self._units = units
        self._whole: dict[CallScope, Region] = {}
        self._partial: dict[CallScope, Region | None] = {}
        self._places: list[tuple[dict[str, Any], str, nn.Module]] = []
        """Where each hooked module hangs: its parent's children, and its name among them."""

    def of(self, scope: CallScope, module: nn.Module) -> Region | None:
        """Return the region of a call, or None if no graph will need the site's units."""
        if scope.under_compiler or is_compiled(module):
            if scope not in self._whole:
                self._whole[scope] = self._around(scope, module)
            return self._whole[scope]
        if scope not in self._partial:
            parts = (part for part in module.modules() if is_compiled(part))
            infos = (param_info(param) for part in parts for param in part.parameters())
            in_part = any(h and h.unit in scope.units and not h.unit.plan.persistent for h in infos)
            self._partial[scope] = Region(scope.units) if in_part else None
        return self._partial[scope]

    def watch(self, model: nn.Module, hooked: Container[nn.Module]) -> None:
        """Take note that parameters of the model have been sharded."""
        self.forget()
        for module in model.modules():
            torch_private.recheck_parameters(module)
        tables = map(torch_private.children, model.modules())
        self._places = [(t, name, m) for t in tables for name, m in t.items() if m in hooked]

    def forget(self) -> None:
        """Take note that the units have changed."""
        self._whole.clear()
        self._partial.clear()

    def new_wrappers(self) -> list[nn.Module]:
        """Return what `torch.compile` has put in the place of hooked modules since the last call.

        They need hooks too: around a module of torch's own, the graph begins outside its hooks.
        """
        wrappers = []
        for index, (table, name, module) in enumerate(self._places):
            if (found := table.get(name)) is not module and found is not None:
                self._places[index] = table, name, found
                if torch_private.unwrapped(found) is module:
                    wrappers.append(found)
                    self.forget()
        return wrappers

    def _around(self, scope: CallScope, module: nn.Module) -> Region:
        """A region ends at the module's own units, if gathering all at once would defeat a plan."""
        original = torch_private.unwrapped(module)
        inner = [(s, m) for m in module.modules() if m is not module for s in scopes_of(m)]
        called = [*scope.units, *(unit for s, _ in inner for unit in s.units)]
        own = {unit for s in (scope, *scopes_of(original)) for unit in s.units}
        infos = [info.unit for param in module.parameters() if (info := param_info(param))]
        needed = dict.fromkeys([*called, *infos])
        others = [unit for unit in needed if unit not in own and not unit.plan.persistent]

        most_of_the_model = others and 2 * _released(needed) > _released(self._units.values())
        kept_apart = any(unit.plan.chosen for unit in others)
        foreign = any(self._units.get(unit.number) is not unit for unit in needed)
        if most_of_the_model or kept_apart or foreign:
            return Region(scope.units)
        return Region([*called, *(unit for unit in needed if unit not in called)], inner)


def _released(units: Iterable[Unit]) -> int:
    return sum(unit.numel for unit in units if not unit.plan.persistent)


def _save_only_weights(graph: fx.Graph, inputs: Mapping[fx.Node, Any]) -> None:
    """Have backward cast the weights again: saved casts would add up to the whole model."""
    weights = {node for node, value in inputs.items() if isinstance(value, ManagedParam)}
    for node in graph.nodes:
        is_copy = str(node.target) in _CASTS or getattr(node.target, "is_view", False)
        if is_copy and node.args[0] in weights:
            weights.add(node)
            torch_private.recompute_in_backward(node)
    for node in weights:
        torch_private.save_through_hooks(node)
