"""Settle every key of a raw config, so that the schema is left with values alone."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from zeroimpl.config.block import Block
from zeroimpl.config.findings import Findings, explain, near_miss
from zeroimpl.config.foreign_keys import FOREIGN_KEYS, Group, Inert, Lacking, Rule
from zeroimpl.config.offload import Offload
from zeroimpl.config.schema import Config, ZeroOptimization
from zeroimpl.config.values import is_unset, unquote


def inner_block(block: type[Block], field: str) -> type[Block] | None:
    """The block that a field holds, or None if it holds a plain value."""
    annotation = block.model_fields[field].annotation
    for option in (annotation, *get_args(annotation)):
        if not get_args(option) and isinstance(option, type) and issubclass(option, Block):
            return option
    return None


def walk_blocks(block: type[Block] = Config, path: str = "") -> Iterator[tuple[str, type[Block]]]:
    """Every block of the schema with its key path, outermost first."""
    yield path, block
    for field in block.model_fields:
        if inner := inner_block(block, field):
            yield from walk_blocks(inner, join(path, field))


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


class Screening:
    """One walk over a raw config. All that it cannot pass on goes into `findings`."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        # From a field's path to the path that the user wrote, which is the one to report.
        self.written: dict[str, str] = {}

    def screen(self, raw: Mapping[Any, Any], block: type[Block], path: str = "") -> dict[str, Any]:
        """The keys of `raw` that set a field of `block`, under the fields' names."""
        foreign = FOREIGN_KEYS.get(path, {})
        kept: dict[str, Any] = {}
        for key, value in raw.items():
            where = join(self.written.get(path, path), key)
            field = block.aliases.get(key, key)
            if key in foreign:
                self._apply(foreign[key], value, where)
            elif field not in block.model_fields:
                known = [*block.model_fields, *block.aliases, *foreign]
                self._unknown(str(key), known, where, "refuse" if block.strict else "warn")
            elif not is_unset(value):
                first = self.written.setdefault(join(path, field), where)
                if inner := inner_block(block, field):
                    value = self._screen_inner(value, inner, join(path, field))
                if value is None:
                    continue
                if field in kept and kept[field] != value:
                    self.findings.refuse(where, f"contradicts {first}; keep one of the two")
                kept.setdefault(field, value)
        return kept

    def _screen_inner(self, value: Any, block: type[Block], path: str) -> dict[str, Any] | None:
        if block is ZeroOptimization and isinstance(value, bool):
            return {"stage": int(value)}  # From the time when stage 1 was the only one.
        if value is False and not block.strict:
            return None
        if issubclass(block, Offload) and (value := unquote(value)) in (True, False):
            return {"device": "cpu"} if value else None  # The older key `cpu_offload`.
        if not self._is_block(value, block.model_fields, self.written[path]):
            return None
        return self.screen(value, block, path) or None

    def _apply(self, rule: Rule, value: Any, where: str) -> None:
        if is_unset(value):
            return
        match rule:
            case Lacking() if rule.is_on(value):
                remedy = "remove this key or turn it off"
                self.findings.refuse(where, f"zeroimpl does not have {rule.feature}; {remedy}")
            case Inert():
                try:
                    if TypeAdapter(rule.type).validate_python(value) not in rule.quiet:
                        self.findings.warn(where, rule.reason)
                except ValidationError as error:
                    self.findings.refuse(where, explain(error.errors()[0]))
            case Group() if value is not False and self._is_block(value, rule.keys, where):
                for key, inner in value.items():
                    if key in rule.keys:
                        self._apply(rule.keys[key], inner, join(where, key))
                    else:
                        self._unknown(str(key), rule.keys, join(where, key), rule.others)

    def _is_block(self, value: Any, keys: Iterable[str], where: str) -> bool:
        if not isinstance(value, Mapping):
            example = f'{{"{next(iter(keys))}": ...}}'
            self.findings.refuse(
                where, f"must be a block like {example}, not {reprlib.repr(value)}"
            )
        return isinstance(value, Mapping)

    def _unknown(self, key: str, known: Iterable[str], where: str, policy: str) -> None:
        home = _home_of(key)
        if meant := near_miss(key, known):
            self.findings.refuse(where, f'unknown key; did you mean "{meant}"?')
        elif policy == "refuse":
            self.findings.refuse(where, f"unknown key; {home or 'remove it'}")
        elif policy == "warn":
            self.findings.warn(where, f"unknown key; {home or 'it may be for another tool'}")


def _home_of(key: str) -> str | None:
    """Where a key that is in the wrong block belongs."""
    homes = [
        f'in "{path}"' if path else "at the top level"
        for path, block in walk_blocks()
        if key in (*block.model_fields, *block.aliases, *FOREIGN_KEYS.get(path, ()))
    ]
    return f"it belongs {' or '.join(homes)}" if homes else None
