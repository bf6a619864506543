"""Check the keys of a raw config, so that pydantic is left with only the values to check.

Screening renames aliases to their fields, drops "auto" and null so that the defaults apply, expands
short forms such as `"cpu_offload": true`, applies the rules of `foreign_keys`, and suggests a
spelling or a place for each unknown key. For example:

    {"bfloat16": {"enabled": "auto"}, "zero_optimization": {"cpu_offload": true, "stag": 2}}
    fields:   {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    problem:  zero_optimization.stag: unknown key; did you mean "stage"?
"""

import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from zeroimpl.config.findings import Findings, explain, near_miss
from zeroimpl.config.foreign_keys import (
    FOREIGN_KEYS,
    Ignored,
    KeyGroup,
    Rule,
    Unsupported,
    is_switched_off,
)
from zeroimpl.config.offload import AIO_IN_OFFLOAD, Aio, Offload
from zeroimpl.config.overlap import Overlap, Reflow
from zeroimpl.config.schema import Config, ErrorFeedback, ZeroOptimization
from zeroimpl.config.source import is_comment
from zeroimpl.config.values import ConfigBlock, fold, is_unset, unquote
from zeroimpl.config.zenflow import ZenFlow

_LAUNCH_FILE = (
    "this is Accelerate's launch file, not a config; give it to `accelerate launch --config_file`"
)
_ADDED_BY_TRL = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
)
"""Top-level keys that TRL puts into a reference model's config, where no user can remove them."""
_ON_IF_EMPTY = (ErrorFeedback, Reflow, ZenFlow)
"""The blocks whose mere presence turns a feature on."""

_adapter = functools.cache(TypeAdapter)


@functools.cache
def inner_block(block: type[ConfigBlock], field: str) -> type[ConfigBlock] | None:
    """Return the class of the block that a field holds, or None if it holds a plain value."""
    annotation = block.model_fields[field].annotation
    for option in (annotation, *get_args(annotation)):
        if not get_args(option) and isinstance(option, type) and issubclass(option, ConfigBlock):
            return option
    return None


def walk_blocks(
    block: type[ConfigBlock] = Config, path: str = ""
) -> Iterator[tuple[str, type[ConfigBlock]]]:
    """Yield every block of the schema with its key path, outermost first."""
    yield path, block
    for field in block.model_fields:
        if inner := inner_block(block, field):
            yield from walk_blocks(inner, join(path, field))


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def spelled_out(value: Any, block: type[ConfigBlock]) -> Any:
    """Expand a boolean that stands for a block; false gives None. Return other values unchanged."""
    switch = unquote(value) if isinstance(value, str) else value
    if block is Overlap and isinstance(switch, bool):
        return {"update": switch}  # which is on by default
    if switch is False:
        return None
    if switch is True and block is ZeroOptimization:
        return {"stage": 1}  # DeepSpeed's form from when stage 1 was the only stage.
    if switch is True and block in (ErrorFeedback, Reflow):
        return {}
    if block in (Reflow, ZenFlow) and isinstance(value, Mapping) and "enabled" in value:
        return None if is_switched_off(value) else value
    if issubclass(block, Offload) and isinstance(switch, int) and switch in (0, 1):
        return {"device": "cpu"} if switch else None  # The older key `cpu_offload`.
    return value


class KeyScreener:
    """One walk over a raw config, which `load` makes before pydantic sees the values.

    It records problems and warnings in `findings`. Afterwards, `written` and `disabled_fields` tell
    `load` how to report the values that pydantic refuses. In the methods, `path` is a key path in
    the schema's names, and `where` is the same path as the user wrote it.
    """

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.written: dict[str, str] = {}
        """Maps a field's path to the path that the user wrote, which is the one to report."""
        self.disabled_fields: set[str] = set()
        """The paths of the fields whose blocks are switched off."""
        self._without_switch: list[tuple[str, str]] = []
        """The path of each block that lacks its `enabled` or `device` key, and that key."""
        self._misplaced_aio: list[tuple[str, Any, str]] = []
        """The key, value and `where` of each `aio` key that stands in an offload block."""

    def screen_all(self, raw: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the keys of a whole config that set a field, under the fields' names."""
        if "compute_environment" in raw and "distributed_type" in raw:
            self.findings.refuse("compute_environment", _LAUNCH_FILE)
            return {}
        if all(key in raw for key in _ADDED_BY_TRL):
            raw = {key: value for key, value in raw.items() if key not in _ADDED_BY_TRL}
            for key in _ADDED_BY_TRL:
                self.findings.accept(key, "TRL adds it, and DeepSpeed does not read it either")
        fields = self._screen(raw, Config, "")
        for key, value, where in self._misplaced_aio:
            self._set(fields.setdefault("aio", {}), Aio, "aio", key, value, where)
        for path, switch in self._without_switch:
            # An alias such as `cpu_offload` may have set the switch after all. And autocast takes
            # its loss scale from an `fp16` block that is not enabled.
            merged = functools.reduce(lambda at, key: at.get(key, {}), path.split("."), fields)
            if switch not in merged and not (path == "fp16" and "torch_autocast" in fields):
                self.findings.warn(self.written[path], f'has no "{switch}" key, so it is off')
        return fields

    def _screen(
        self, raw: Mapping[Any, Any], block: type[ConfigBlock], path: str
    ) -> dict[str, Any]:
        """Screen one block. In a block that is switched off, mistakes are only warnings."""
        foreign = FOREIGN_KEYS.get(path, {})
        aio_keys = AIO_IN_OFFLOAD if issubclass(block, Offload) else ()
        switch = next((key for key in ("enabled", "device") if key in block.model_fields), None)
        disabled = switch is not None and switch in raw and is_switched_off(raw)
        kept: dict[str, Any] = {}
        for key, value in raw.items():
            where = join(self.written.get(path, path), key)
            if key in block.model_fields or key in block.aliases:
                self._set(kept, block, path, key, value, where)
            elif key not in foreign and key not in aio_keys:
                known = [*block.model_fields, *block.aliases, *foreign, *aio_keys]
                policy = "refuse" if block.strict and not disabled else "warn"
                name = block.misnomers.get(key, key) if block.strict else key
                self._unknown(name, known, where, policy)
            elif disabled:
                self.findings.accept(where, "its block is off")
            elif key in aio_keys:
                self._misplaced_aio.append((key, value, where))
            else:
                self._apply(foreign[key], value, where)
        if disabled:
            self.disabled_fields.update(join(path, field) for field in kept if field != switch)
        elif switch and switch not in raw and kept:
            self._without_switch.append((path, switch))
        return kept

    def _set(
        self,
        kept: dict[str, Any],
        block: type[ConfigBlock],
        path: str,
        key: str,
        value: Any,
        where: str,
    ) -> None:
        """Store a value under its field in `kept`. Two spellings of one key must agree."""
        if is_unset(value):
            self.findings.automatic += [] if value is None else [where]
            return
        if key == "params" and isinstance(value, dict):
            autos = (name for name, v in value.items() if v is not None and is_unset(v))
            self.findings.automatic += (join(where, name) for name in autos)
        field = block.aliases.get(key, key)
        own_path = join(path, field)
        first = self.written.get(own_path) if field in kept else None
        self.written[own_path] = where
        if inner := inner_block(block, field):
            value = self._screen_inner(value, inner, own_path)
        if first is None and value is not None:
            kept[field] = value
        elif first is not None:
            self.written[own_path] = first
            if value is not None and not _agree(kept[field], value):
                self.findings.refuse(where, f"contradicts {first}; keep one of the two")
            elif isinstance(value, dict):
                kept[field] = {**value, **kept[field]}

    def _screen_inner(
        self, value: Any, block: type[ConfigBlock], path: str
    ) -> dict[str, Any] | None:
        if (spelt := spelled_out(value, block)) is not value:
            return spelt
        if not self._is_block(value, block.model_fields, self.written[path]):
            return None
        kept = self._screen(value, block, path)
        return kept if kept or block in _ON_IF_EMPTY else None

    def _apply(self, rule: Rule, value: Any, where: str) -> None:
        """Apply a rule of `foreign_keys` to a key's value."""
        if is_unset(value):
            return
        match rule:
            case Unsupported() if rule.is_on(value):
                remedy = "remove this key or turn it off"
                self.findings.refuse(where, f"zeroimpl does not have {rule.feature}; {remedy}")
            case Ignored():
                self._apply_ignored(rule, value, where)
            case KeyGroup() if unquote(value) is not False:
                self._apply_group(rule, value, where)
            case _:
                self.findings.accept(where, "its feature is off")

    def _apply_ignored(self, rule: Ignored, value: Any, where: str) -> None:
        try:
            if _adapter(rule.type).validate_python(value) in rule.silent:
                self.findings.accept(where, rule.reason)
            else:
                self.findings.warn(where, f"has no effect: {rule.reason}")
        except ValidationError as error:
            self.findings.refuse(where, explain(error.errors()[0]))

    def _apply_group(self, group: KeyGroup, value: Any, where: str) -> None:
        if not self._is_block(value, group.keys, where):
            return
        if group.others == "accept" and is_switched_off(value):
            self.findings.accept(where, "its feature is off")
            return
        for key, inner in value.items():
            if key in group.keys:
                self._apply(group.keys[key], inner, join(where, key))
            else:
                self._unknown(key, group.keys, join(where, key), group.others)

    def _is_block(self, value: Any, keys: Iterable[str], where: str) -> bool:
        if not isinstance(value, Mapping):
            demand = f'must be a block like {{"{next(iter(keys))}": ...}}'
            self.findings.refuse(where, f"{demand}, not {reprlib.repr(value)}")
        return isinstance(value, Mapping)

    def _unknown(self, key: Any, known: Iterable[str], where: str, policy: str) -> None:
        """Report an unknown key by `policy`. A misspelling of a known key is always an error."""
        if is_comment(key):
            return
        place = _where_it_belongs(str(key))
        if meant := near_miss(str(key), known):
            hint = place if place and "." in str(key) else f'did you mean "{meant}"?'
            self.findings.refuse(where, f"unknown key; {hint}")
        elif policy == "refuse":
            self.findings.refuse(where, f"unknown key; {place or 'remove it'}")
        elif policy == "warn":
            hint = place or "it may be for another tool"
            self.findings.warn(where, f"unknown key, so it has no effect; {hint}")


def _agree(one: Any, other: Any) -> bool:
    """Return whether two spellings of a key have the same value. Blocks may complete each other."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_agree(one[key], other[key]) for key in one.keys() & other.keys())
    return bool(fold(unquote(one)) == fold(unquote(other)))


def _where_it_belongs(key: str) -> str | None:
    """Say where a key belongs that is in the wrong block, a dotted path or another tool's name."""
    for path, block in walk_blocks():
        if key in block.misnomers and "_" in key:  # A plain word could mean anything.
            return f'did you mean "{join(path, block.misnomers[key])}"?'
    parent, _, last = key.rpartition(".")
    places = [
        f'in "{path}"' if path else "at the top level"
        for path, block in walk_blocks()
        if last in (*block.model_fields, *block.aliases, *FOREIGN_KEYS.get(path, ()))
        and parent in ("", path)
    ]
    subject = f'"{last}"' if parent else "it"
    return f"{subject} belongs {' or '.join(places)}" if 0 < len(places) <= 2 else None
