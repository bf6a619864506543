"""Which modules of a model have the forward hooks of `hooks.py`, and for which units."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import nn

from zeroimpl.sharding.compiled import Region, Regions
from zeroimpl.sharding.hooks import ModuleHooks
from zeroimpl.sharding.plan import is_called
from zeroimpl.sharding.unit import Unit

if TYPE_CHECKING:
    from zeroimpl.sharding.runtime import Runtime


class HookedModules:
    """Owns one `Runtime`'s `ModuleHooks`, and the regions of those modules that are compiled."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._hooks: dict[nn.Module, ModuleHooks] = {}
        self._regions = Regions(runtime.units)

    def add(self, module: nn.Module, unit: Unit | None, path: str = "") -> None:
        """Hook a module, unless it is a mere container, and have its calls gather `unit` too."""
        if is_called(module):
            if module not in self._hooks:
                self._hooks[module] = ModuleHooks(len(self._hooks), module, self._runtime)
            hooks = self._hooks[module]
            if unit is not None and unit not in hooks.units:
                hooks.units, hooks.name = [*hooks.units, unit], path

    def watch(self, model: nn.Module) -> None:
        """Look out for modules that the script compiles. Call it after the last `add`."""
        self._regions.watch(model, self._hooks)

    def compiled_region(self, hooks: ModuleHooks, module: nn.Module) -> Region | None:
        """Return the region of a module's call, if it is compiled: see Note [Compile]."""
        if self._runtime.passes.kind is None:
            for wrapper in self._regions.new_wrappers():
                self.add(wrapper, None)
        return self._regions.of(hooks, module)

    @contextmanager
    def without_inner_hooks(self, root: nn.Module) -> Iterator[None]:
        """Take the forward hooks off the modules within `root`, while all units are held."""
        hooked = self._hooks
        inner = [module for module in root.modules() if module is not root and module in hooked]
        for module in inner:
            hooked[module].remove()
        try:
            yield
        finally:
            self._regions.forget()
            for module in filter(hooked.__contains__, inner):
                hooked[module].attach(module)

    def forget(self, unit: Unit) -> None:
        self._regions.forget()
        for hooks in self._hooks.values():
            hooks.units = [other for other in hooks.units if other is not unit]

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
