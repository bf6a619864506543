"""The alias: make `import deepspeed` give zeroimpl, in this process and in those that it starts.

Clients look for an importable `deepspeed` package and for its distribution metadata. Both are in
`site/`, a directory that is not on `sys.path` until `activate` is called. This process then finds
them through `_AliasFinder`, which takes precedence over an installed DeepSpeed, and a child process
finds them through PYTHONPATH. The package's submodules have no files: the finder creates each from
its entry in `names.NAMES`.

`activate` also wraps Accelerate's config reader, its swap of optimizers and its skipping of
batches, and Transformers' loader of weights. It imports neither to do so, but waits for the script
to, with `AfterImport`.
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from zeroimpl.compat.names import MODULES, NAMES, explain_missing

Action = Callable[[Any], None]

SITE = str(Path(__file__).with_name("site"))

_PROBE_AT_IMPORT = ("accelerate.utils", "transformers.integrations.deepspeed")
"""Modules that look for DeepSpeed once, at import, and disable their support if it is absent."""


def activate() -> None:
    """Make `import deepspeed` give zeroimpl, in this process and in its future children.

    Call it before importing DeepSpeed, Transformers or Accelerate. It imports no torch, and a
    second call changes nothing.
    """
    if _finder not in sys.meta_path:
        _check_not_too_late()
        sys.meta_path.insert(0, _finder)
        after_import.add("accelerate.utils.deepspeed", _wrap_accelerate_reader)
        after_import.add("accelerate.utils.deepspeed", _wrap_accelerate_swap)
        after_import.add("accelerate.data_loader", _wrap_accelerate_skipping)
        after_import.add("transformers.modeling_utils", _wrap_transformers_loader)
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != SITE] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *others])
    if SITE not in sys.path:
        sys.path.insert(1, SITE)  # multiprocessing replaces a child's sys.path with this one


def populate(module: ModuleType) -> None:
    """Give a module of the alias its attributes. Each is imported lazily, at its first use."""
    prefix = f"{module.__name__}."
    children = {name[len(prefix) :].split(".")[0] for name in MODULES if name.startswith(prefix)}
    names = sorted({*NAMES.get(module.__name__, ()), *children})
    vars(module).update(
        __all__=[name for name in names if not name.startswith("_")],
        __dir__=lambda: names,
        __getattr__=partial(_look_up, module),
    )


def _look_up(module: ModuleType, name: str) -> Any:
    path = f"{module.__name__}.{name}"
    if path in MODULES:
        return import_module(path)
    if (target := NAMES.get(module.__name__, {}).get(name)) is None:
        raise AttributeError(explain_missing(path))
    vars(module)[name] = value = resolve_name(target)
    return value


def _check_not_too_late() -> None:
    """Raise if DeepSpeed, or a client that has already looked for it, has been imported."""
    remedy = (
        "Call zeroimpl.compat.activate() in the script's first lines, or start the script with "
        "`zeroimpl run --as-deepspeed`."
    )
    if (imported := sys.modules.get("deepspeed")) is not None:
        origin = getattr(imported, "__file__", None)
        if origin is None or not Path(origin).is_relative_to(SITE):
            raise RuntimeError(
                f"DeepSpeed has been imported already, from {origin or 'no file'}, so the name "
                f"can no longer stand for zeroimpl. {remedy}"
            )
    elif (early := sys.modules.keys() & _PROBE_AT_IMPORT) and not _is_installed():
        raise RuntimeError(
            f"{min(early)} has been imported already. It found no DeepSpeed, and has left its "
            f"support for it out. {remedy}"
        )


def _is_installed() -> bool:
    """Check the metadata too, because a folder of configs named deepspeed can also be imported."""
    return find_spec("deepspeed") is not None and any(Distribution.discover(name="deepspeed"))


class _AliasFinder(DistributionFinder, Loader):
    """The `sys.meta_path` entry that supplies `deepspeed`, its submodules and its metadata."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        if spec := PathFinder.find_spec(name, [SITE] if path is None else path):
            return spec
        if name in MODULES:
            return ModuleSpec(name, self, origin="zeroimpl", is_package=True)
        # `from deepspeed import x` would swallow an error that has `name=`, and show Python's own.
        raise ModuleNotFoundError(explain_missing(name))

    def exec_module(self, module: ModuleType) -> None:
        populate(module)

    def find_distributions(self, context: Any = None) -> Iterable[Distribution]:
        if (getattr(context, "name", None) or "").lower() != "deepspeed":
            return ()
        ours = DistributionFinder.Context(name="deepspeed", path=[SITE])
        return MetadataPathFinder.find_distributions(ours)


_finder = _AliasFinder()


class AfterImport:
    """A `sys.meta_path` entry that runs callbacks on a module right after the script imports it.

    Importing the module ourselves would change the script's behaviour, since its first lines may
    set variables that torch reads at import. This finder lets the others find the module, and only
    wraps their loader.
    """

    def __init__(self) -> None:
        self._actions: dict[str, list[Action]] = defaultdict(list)

    def add(self, name: str, action: Action) -> None:
        """Call `action` with the module `name` once it has been imported, or now if it has been."""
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
"""The only instance: two that waited for the same module would call each other forever."""


def _wrap_transformers_loader(module: ModuleType) -> None:
    from zeroimpl.compat.clients import shard_quantized_loads  # here, since it imports torch

    shard_quantized_loads(module)


def _wrap_accelerate_reader(module: ModuleType) -> None:
    """Let Accelerate, and so `Trainer`, open every config file that zeroimpl can.

    Accelerate parses the file itself, as strict JSON, long before it calls `deepspeed.initialize`.
    A comment would end the job there, with a `JSONDecodeError` that names neither the file nor a
    remedy. So this wraps the constructor that all of Accelerate's and Transformers' configs use.
    """
    original = module.HfDeepSpeedConfig.__init__

    @wraps(original)
    def read(self: Any, config_file_or_dict: Any) -> None:
        original(self, _for_accelerate(config_file_or_dict))

    module.HfDeepSpeedConfig.__init__ = read


def _wrap_accelerate_swap(module: ModuleType) -> None:
    """Keep the script's optimizer under offload, where Accelerate would replace it by Adam.

    It has a like-for-like CPU class only for Adam, Adagrad and Lion in 32 bits. Those are still
    swapped, since that puts bitsandbytes' on the fused kernel too.
    """
    if (original := getattr(module, "map_pytorch_optim_to_deepspeed", None)) is None:
        return

    @wraps(original)
    def swap(optimizer: Any) -> Any:
        library, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
        if library == "bitsandbytes" and optimizer.args.optim_bits == 32:
            has_twin = name.removesuffix("32bit") in ("AdamW", "Adagrad", "Lion")
        else:
            has_twin = library == "torch" and name in ("Adam", "AdamW", "Adagrad")
        return original(optimizer) if has_twin else optimizer

    vars(module)["map_pytorch_optim_to_deepspeed"] = swap


def _wrap_accelerate_skipping(module: ModuleType) -> None:
    """Let `Trainer` resume within an epoch of Ulysses's loader, which Accelerate cannot copy."""
    original = module.skip_first_batches

    @wraps(original)
    def skip(dataloader: Any, num_batches: int = 0) -> Any:
        if hasattr(type(dataloader), "_without_first"):
            return dataloader._without_first(num_batches, original)
        return original(dataloader, num_batches)

    vars(module)["skip_first_batches"] = skip


def _for_accelerate(source: Any) -> Any:
    """Replace the path of a file that is not strict JSON with its tidied contents."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return source
    try:
        json.loads(Path(source).read_text(encoding="utf-8"))
    except ValueError:
        from zeroimpl.config import read_config  # here, since every process imports this module
        from zeroimpl.config.tidy import tidy

        return tidy(read_config(source))
    return source
