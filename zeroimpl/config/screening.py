"""Settle every key of a raw config, so that the schema is left with values alone."""

import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from zeroimpl.config.findings import Findings, explain, near_miss
from zeroimpl.config.foreign_keys import (
    FOREIGN_KEYS,
    Inert,
    KeyGroup,
    Lacking,
    Rule,
    is_switched_off,
)
from zeroimpl.config.offload import AIO_IN_OFFLOAD, Aio, Offload
from zeroimpl.config.schema import Config, ErrorFeedback, ZeroOptimization
from zeroimpl.config.source import is_comment
from zeroimpl.config.values import ConfigBlock, fold, is_unset, unquote

_LAUNCH_FILE = (
    "this is Accelerate's launch file, not a config; give it to `accelerate launch --config_file`"
)
_ADDED_BY_TRL = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
)
"""Top-level keys that TRL puts into a reference model's config, where no user can remove them."""


@functools.cache
def inner_block(block: type[ConfigBlock], field: str) -> type[ConfigBlock] | None:
    """The block that a field holds, or None if it holds a plain value."""
    annotation = block.model_fields[field].annotation
    for option in (annotation, *get_args(annotation)):
        if not get_args(option) and isinstance(option, type) and issubclass(option, ConfigBlock):
            return option
    return None


def walk_blocks(
    block: type[ConfigBlock] = Config, path: str = ""
) -> Iterator[tuple[str, type[ConfigBlock]]]:
    """Every block of the schema with its key path, outermost first."""
    yield path, block
    for field in block.model_fields:
        if inner := inner_block(block, field):
            yield from walk_blocks(inner, join(path, field))


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def spelled_out(value: Any, block: type[ConfigBlock]) -> Any:
    """The block that a mere switch stands for, or None if it is off. Other values stay."""
    switch = unquote(value) if isinstance(value, str) else value
    if switch is False:
        return None
    if switch is True and block is ZeroOptimization:
        return {"stage": 1}  # From the time when stage 1 was the only one.
    if switch is True and block is ErrorFeedback:
        return {}
    if issubclass(block, Offload) and isinstance(switch, int) and switch in (0, 1):
        return {"device": "cpu"} if switch else None  # The older key `cpu_offload`.
    return value


class Screening:
    """One walk over a raw config. All that it cannot pass on goes into `findings`."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        # From a field's path to the path that the user wrote, which is the one to report.
        self.written: dict[str, str] = {}
        self.leftovers: set[str] = set()
        """The paths of the fields whose blocks say that they are off."""
        self._switchless: list[tuple[str, str]] = []  # the paths of blocks, and the keys they lack
        self._strays: list[tuple[str, Any, str]] = []  # aio keys in an offload block

    def screen_all(self, raw: Mapping[Any, Any]) -> dict[str, Any]:
        """The keys of a whole config that set a field, under the fields' names."""
        if "compute_environment" in raw and "distributed_type" in raw:
            self.findings.refuse("compute_environment", _LAUNCH_FILE)
            return {}
        if all(key in raw for key in _ADDED_BY_TRL):
            raw = {key: value for key, value in raw.items() if key not in _ADDED_BY_TRL}
            for key in _ADDED_BY_TRL:
                self.findings.let_pass(key, "TRL adds it, and DeepSpeed does not read it either")
        fields = self._screen(raw, Config, "")
        for key, value, where in self._strays:
            self._set(fields.setdefault("aio", {}), Aio, "aio", key, value, where)
        for path, switch in self._switchless:
            # An old key may have set the switch, and autocast takes its loss scale from `fp16`.
            merged = functools.reduce(
                lambda outer, key: outer.get(key, {}), path.split("."), fields
            )
            if switch not in merged and not (path == "fp16" and "torch_autocast" in fields):
                self.findings.warn(self.written[path], f'has no "{switch}" key, so it is off')
        return fields

    def _screen(
        self, raw: Mapping[Any, Any], block: type[ConfigBlock], path: str
    ) -> dict[str, Any]:
        foreign = FOREIGN_KEYS.get(path, {})
        strays = AIO_IN_OFFLOAD if issubclass(block, Offload) else ()
        switch = next((key for key in ("enabled", "device") if key in block.model_fields), None)
        leftover = switch is not None and switch in raw and is_switched_off(raw)
        kept: dict[str, Any] = {}
        for key, value in raw.items():
            where = join(self.written.get(path, path), key)
            if key in block.model_fields or key in block.aliases:
                self._set(kept, block, path, key, value, where)
            elif key not in foreign and key not in strays:
                known = [*block.model_fields, *block.aliases, *foreign, *strays]
                self._unknown(
                    key, known, where, "refuse" if block.strict and not leftover else "warn"
                )
            elif leftover:
                self.findings.let_pass(where, "its block is off")
            elif key in strays:
                self._strays.append((key, value, where))
            else:
                self._apply(foreign[key], value, where)
        if leftover:
            self.leftovers.update(join(path, field) for field in kept if field != switch)
        elif switch and switch not in raw and kept:
            self._switchless.append((path, switch))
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
        return kept if kept or block is ErrorFeedback else None  # that one is on by being there

    def _apply(self, rule: Rule, value: Any, where: str) -> None:
        if is_unset(value):
            return
        match rule:
            case Lacking() if rule.is_on(value):
                remedy = "remove this key or turn it off"
                self.findings.refuse(where, f"zeroimpl does not have {rule.feature}; {remedy}")
            case Inert():
                self._apply_inert(rule, value, where)
            case KeyGroup() if unquote(value) is not False:
                self._apply_group(rule, value, where)
            case _:
                self.findings.let_pass(where, "its feature is off")

    def _apply_inert(self, rule: Inert, value: Any, where: str) -> None:
        try:
            quiet = _adapter(rule.type).validate_python(value) in rule.quiet
        except ValidationError as error:
            self.findings.refuse(where, explain(error.errors()[0]))
        else:
            if quiet:
                self.findings.let_pass(where, rule.reason)
            else:
                self.findings.warn(where, f"has no effect: {rule.reason}")

    def _apply_group(self, group: KeyGroup, value: Any, where: str) -> None:
        if not self._is_block(value, group.keys, where):
            return
        if group.others == "accept" and is_switched_off(value):
            self.findings.let_pass(where, "its feature is off")
            return
        for key, inner in value.items():
            if key in group.keys:
                self._apply(group.keys[key], inner, join(where, key))
            else:
                self._unknown(key, group.keys, join(where, key), group.others)

    def _is_block(self, value: Any, keys: Iterable[str], where: str) -> bool:
        if not isinstance(value, Mapping):
            example = f'{{"{next(iter(keys))}": ...}}'
            self.findings.refuse(
                where, f"must be a block like {example}, not {reprlib.repr(value)}"
            )
        return isinstance(value, Mapping)

    def _unknown(self, key: Any, known: Iterable[str], where: str, policy: str) -> None:
        if is_comment(key):
            return
        home = _home_of(str(key))
        if meant := near_miss(str(key), known):
            hint = home if home and "." in str(key) else f'did you mean "{meant}"?'
            self.findings.refuse(where, f"unknown key; {hint}")
        elif policy == "refuse":
            self.findings.refuse(where, f"unknown key; {home or 'remove it'}")
        elif policy == "warn":
            hint = home or "it may be for another tool"
            self.findings.warn(where, f"unknown key, so it has no effect; {hint}")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _agree(one: Any, other: Any) -> bool:
    """Whether two spellings of a key say the same. Blocks may complete each other."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_agree(one[key], other[key]) for key in one.keys() & other.keys())
    return bool(fold(unquote(one)) == fold(unquote(other)))


def _home_of(key: str) -> str | None:
    """Where a key belongs that is in the wrong block, or that is written as a path with dots."""
    parent, _, last = key.rpartition(".")
    homes = [
        f'in "{path}"' if path else "at the top level"
        for path, block in walk_blocks()
        if last in (*block.model_fields, *block.aliases, *FOREIGN_KEYS.get(path, ()))
        and parent in ("", path)
    ]
    subject = f'"{last}"' if parent else "it"
    return f"{subject} belongs {' or '.join(homes)}" if 0 < len(homes) <= 2 else None
