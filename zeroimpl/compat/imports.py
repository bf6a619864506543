"""Acting on a module once the script has imported it.

To import it sooner would change the script, which may set variables for torch in its first lines.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


class AfterImport:
    """A finder for `sys.meta_path`, which leaves the finding to the others."""

    def __init__(self) -> None:
        self._actions: dict[str, list[Action]] = defaultdict(list)

    def add(self, name: str, action: Action) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._actions[name].append(action)
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                for action in self._actions.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec


after_import = AfterImport()
"""The only one, since two that wait for the same module would ask each other without end."""
