"""DeepSpeed's functions for marking leaf modules.

The plan makes each marked module one unit. In DeepSpeed the mark keeps ranks that take different
paths from deadlocking; in zeroimpl no model needs it for correctness.
"""

from collections.abc import Callable, Sequence

from torch import nn

from zeroimpl.sharding.model_plan import LEAF_MARK


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark the modules of these classes, before the engine is built, and return them."""
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Remove the mark from the modules of these classes, and return them."""
    return _mark(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module,
    module_names: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Mark or unmark the modules with these names. Return them, and the names that match none."""
    return _mark_named(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Like `set_z3_leaf_modules_by_name`, for the modules whose names end in one of these."""
    return _mark_named(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(LEAF_MARK))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def _mark(
    model: nn.Module, classes: Sequence[type | str], leaf: bool, required: bool
) -> list[nn.Module]:
    def matches(cls: type) -> bool:
        spellings = (cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}")
        return any(spelling in classes for spelling in spellings)

    found = [module for module in model.modules() if any(map(matches, type(module).__mro__))]
    if required and not found:
        raise ValueError(f"The model has no module of the classes {list(classes)}.")
    for module in found:
        vars(module)[LEAF_MARK] = leaf
    return found


def _mark_named(
    model: nn.Module,
    patterns: Sequence[str],
    matches: Callable[[str, str], bool],
    leaf: bool,
    required: bool,
) -> tuple[list[nn.Module], list[str]]:
    if isinstance(patterns, str):
        raise TypeError(f"Pass a list of names, such as [{patterns!r}].")
    named = list(model.named_modules())
    by_pattern = {p: [module for name, module in named if matches(name, p)] for p in patterns}
    missing = [pattern for pattern, modules in by_pattern.items() if not modules]
    if required and missing:
        raise ValueError(f"No module matches {missing}. Use names from model.named_modules().")
    found = list(dict.fromkeys(module for modules in by_pattern.values() for module in modules))
    for module in found:
        vars(module)[LEAF_MARK] = leaf
    return found, missing
