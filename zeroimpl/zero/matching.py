"""Pairing a checkpoint's keys with a model's tensors. Nothing here changes the model."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from zeroimpl.checkpoint.safetensors.reading import Stored

Rename = Callable[[str], str | None]

_MOST_SHOWN = 5


@dataclass
class KeyMatch:
    sources: dict[Tensor, tuple[str, Stored]] = field(default_factory=dict)
    """The name in the model and the place in the checkpoint, for each tensor to fill."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


def match(
    model: nn.Module, checkpoint: Mapping[str, Stored], strict: bool, rename: Rename | None
) -> KeyMatch:
    """Raise one error for everything that stands in the way of loading."""
    saved = _saved_names(model)
    names = {**{buffer: [name] for name, buffer in model.named_buffers()}, **saved}
    known = {name for spellings in names.values() for name in spellings}
    stored = _with_fitting_prefix(model, _renamed(checkpoint, rename), known)

    found = KeyMatch()
    unfilled: list[str] = []
    unsaved: list[str] = []
    for tensor, spellings in names.items():
        present = [name for name in spellings if name in stored]
        if tensor not in saved and not tensor.is_meta:
            continue
        if present:  # of a tied tensor's keys the last counts, as in load_state_dict
            found.sources[tensor] = present[-1], stored[present[-1]]
        elif tensor not in saved:
            unsaved.append(spellings[0])
        else:
            (unfilled if tensor.is_meta else found.missing).append(spellings[0])
    found.unexpected = [key for key in stored if key not in known and not _obsolete(model, key)]

    problems = [
        (
            "Missing from the checkpoint, and on the meta device",
            unfilled,
            "Map other spellings with rename=. For a new part such as a head, build that module "
            "off the meta device and pass strict=False.",
        ),
        (
            "Missing from the checkpoint",
            found.missing if strict else [],
            "Map other spellings with rename=, or pass strict=False to keep the present values.",
        ),
        (
            "Not in the model",
            found.unexpected if strict else [],
            "Map them with rename=, or pass strict=False to skip them.",
        ),
        (
            "Of the wrong shape or kind",
            list(_misfits(found)),
            "Build the model as it was saved, load, and change it afterwards.",
        ),
        (
            "Buffers on the meta device that checkpoints do not hold",
            unsaved,
            "Build their modules again off the meta device, or build the whole model inside "
            "`with zeroimpl.zero.Init():` instead.",
        ),
    ]
    if lines := [
        f"\n  {what}: {_listed(keys)}. {remedy}" for what, keys, remedy in problems if keys
    ]:
        raise ValueError(f"The checkpoint does not fit the model.{''.join(lines)}")
    return found


def _saved_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """Return the keys of each parameter and persistent buffer. A tied one has several."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run one forward before loading.")
    buffers = set(model.buffers())
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, param in model.named_parameters(remove_duplicate=False):
        names[param].append(name)
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and (value in names or value in buffers):
            names[value].append(name)
    return dict(names)


def _renamed(checkpoint: Mapping[str, Stored], rename: Rename | None) -> dict[str, Stored]:
    renamed: dict[str, Stored] = {}
    for key, stored in checkpoint.items():
        if (name := key if rename is None else rename(key)) in renamed:
            raise ValueError(f"rename gives the name {name} to two keys, one of them {key}.")
        if name is not None:
            renamed[name] = stored
    return renamed


def _with_fitting_prefix(
    model: nn.Module, stored: dict[str, Stored], known: Collection[str]
) -> dict[str, Stored]:
    """A Transformers model with a head has its base model's keys behind a prefix."""
    if not (prefix := getattr(model, "base_model_prefix", "")):
        return stored
    added = {key if key in known else f"{prefix}.{key}": value for key, value in stored.items()}
    removed = {key.removeprefix(f"{prefix}."): value for key, value in stored.items()}
    return max(stored, added, removed, key=lambda keys: sum(key in known for key in keys))


def _obsolete(model: nn.Module, key: str) -> bool:
    """Transformers models list the keys that only their older versions saved."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def _misfits(found: KeyMatch) -> Iterator[str]:
    for tensor, (name, stored) in found.sources.items():
        kinds = {
            (dtype.is_floating_point, dtype.is_complex) for dtype in (tensor.dtype, stored.dtype)
        }
        if stored.shape != tensor.shape:
            yield f"{name} is {stored.shape} in the checkpoint but {tuple(tensor.shape)} here"
        elif len(kinds) > 1 and isinstance(tensor, nn.Parameter):  # quantised, most likely
            yield f"{name} is {stored.dtype} in the checkpoint but {tensor.dtype} here"


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _MOST_SHOWN} more" if len(keys) > _MOST_SHOWN else ""
    return ", ".join(keys[:_MOST_SHOWN]) + more
