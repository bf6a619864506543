"""Gathering for modules that run as graphs of `torch.compile`.

Note [Compile]
    A graph reads its weights straight from memory, and no code of zeroimpl can run inside it. So
    the hooks of a compiled module do the work of all the hooks within it. They hold every unit that
    the graph needs, which is the module's *region*, and they remove the inner hooks for the length
    of the call. Even hooks that did nothing would tie a graph to one block, since dynamo guards on
    their ids. Without them the weights are plain inputs, so identical blocks share one graph, and
    it saves the weights through the hooks of Note [Unpack].

    Any other hook, or a use of a weight that is not gathered, breaks the graph and runs eagerly.
    That is how a model that is compiled as a whole becomes one graph for each block.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from zeroimpl import torch_private
from zeroimpl.sharding.adapters import plain_parameters
from zeroimpl.sharding.adapters.wrappers import is_wrapper, with_original_classes
from zeroimpl.sharding.call_scope import CallScope, scopes_of
from zeroimpl.sharding.parameters.classes import ManagedParam
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import editing_joint_graphs, is_compiled

_CASTS = ("aten._to_copy.default", "prims.convert_element_type.default")


@dataclass
class Region:
    """What the hooks of a compiled module do on behalf of the modules inside it."""

    units: Sequence[Unit]
    """The units to hold. Each is listed once for every module that needs it, as if all were called.
    """
    inner: Sequence[tuple[CallScope, nn.Module]] = ()
    """The hooks to remove during the call, with their modules."""
    wrappers: Sequence[Any] = ()
    """The quantized wrappers whose parts are all held, and so need not gather them."""

    @contextmanager
    def running(self, releases: bool) -> Iterator[None]:
        """Run the module's forward in a `with` block. `releases` is true at stage 3."""
        for scope, _ in self.inner:
            scope.remove()
        try:
            with (
                editing_joint_graphs(_save_only_weights) if releases else nullcontext(),
                with_original_classes(self.wrappers),
            ):
                yield
        finally:
            for scope, module in self.inner:
                scope.attach(module)


class Regions:
    """Finds and caches the regions of one engine's modules. `HookedModules` owns it.

    A script may compile a module at any time, so the forward hook asks in each call.
    """

    def __init__(self, units: Mapping[int, Unit]) -> None:
        self._units = units
        self._whole: dict[CallScope, Region] = {}
        """For modules that are compiled."""
        self._partial: dict[CallScope, Region | None] = {}
        """For the others, which have a region only if a compiled part of them uses their units."""
        self._slots: list[tuple[dict[str, Any], str, nn.Module]] = []
        """For each hooked module: its parent's table of children, its name there, and the module.
        """

    def of(self, scope: CallScope, module: nn.Module) -> Region | None:
        """Return the region of a module's call, or None if no graph will need the scope's units."""
        if scope.under_compiler or is_compiled(module):
            if scope not in self._whole:
                self._whole[scope] = self._whole_region(scope, module)
            return self._whole[scope]
        if scope not in self._partial:
            parts = (part for part in module.modules() if is_compiled(part))
            infos = (param_info(param) for part in parts for param in plain_parameters(part))
            in_part = any(i and i.unit in scope.units and not i.unit.plan.persistent for i in infos)
            self._partial[scope] = Region(scope.units) if in_part else None
        return self._partial[scope]

    def watch(self, model: nn.Module, hooked: Container[nn.Module]) -> None:
        """Start afresh after parameters of the model have been sharded."""
        self.forget()
        for module in model.modules():
            torch_private.recheck_parameters(module)
        tables = map(torch_private.children, model.modules())
        self._slots = [(t, name, m) for t in tables for name, m in t.items() if m in hooked]

    def forget(self) -> None:
        """Drop the cached regions, because the units or the modules have changed."""
        self._whole.clear()
        self._partial.clear()

    def new_wrappers(self) -> list[nn.Module]:
        """Return the wrappers that `torch.compile` has newly put in place of hooked modules.

        They need hooks too: for a module of torch's own, the graph begins outside that module's
        hooks.
        """
        wrappers = []
        for index, (table, name, module) in enumerate(self._slots):
            if (found := table.get(name)) is not module and found is not None:
                self._slots[index] = table, name, found
                if torch_private.unwrapped(found) is module:
                    wrappers.append(found)
                    self.forget()
        return wrappers

    def _whole_region(self, scope: CallScope, module: nn.Module) -> Region:
        """Return the region of a compiled module, which normally has all the units within it.

        It has only the module's own units, so that the graph breaks at the inner hooks, if
        gathering all at once would take most of the model, would join units that the user has
        chosen to keep apart, or would involve another engine.
        """
        original = torch_private.unwrapped(module)
        inner = [(s, m) for m in module.modules() if m is not module for s in scopes_of(m)]
        called = [*scope.units, *(unit for s, _ in inner for unit in s.units)]
        own = {unit for s in (scope, *scopes_of(original)) for unit in s.units}
        of_params = [info.unit for param in plain_parameters(module) if (info := param_info(param))]
        needed = dict.fromkeys([*called, *of_params])
        others = [unit for unit in needed if unit not in own and not unit.plan.persistent]

        most_of_the_model = others and 2 * _sharded_numel(needed) > _sharded_numel(
            self._units.values()
        )
        kept_apart = any(unit.plan.chosen for unit in others)
        foreign = any(self._units.get(unit.number) is not unit for unit in needed)
        if most_of_the_model or kept_apart or foreign:
            return Region(scope.units)
        wrappers = list(filter(is_wrapper, module.parameters()))
        return Region([*called, *(unit for unit in needed if unit not in called)], inner, wrappers)


def _sharded_numel(units: Iterable[Unit]) -> int:
    return sum(unit.numel for unit in units if not unit.plan.persistent)


def _save_only_weights(graph: fx.Graph, inputs: Mapping[fx.Node, Any]) -> None:
    """Have a graph save the weights themselves, and cast them again in its backward.

    The saved-tensor hooks would not recognise the casts, which would add up to the whole model.
    """
    weights = {node for node, value in inputs.items() if isinstance(value, ManagedParam)}
    for node in graph.nodes:
        is_copy = str(node.target) in _CASTS or getattr(node.target, "is_view", False)
        if is_copy and node.args[0] in weights:
            weights.add(node)
            torch_private.recompute_in_backward(node)
    for node in weights:
        torch_private.save_through_hooks(node)
