"""The config's JSON Schema, with which an editor completes keys and marks mistakes.

It describes only the plain spelling of each value. The loader accepts more, such as quoted numbers.
"""

from typing import Any

from zeroimpl.config.foreign_keys import FOREIGN_KEYS, Ignored, KeyGroup, Rule, Unsupported
from zeroimpl.config.offload import AIO_IN_OFFLOAD, Aio, Offload
from zeroimpl.config.schema import Config
from zeroimpl.config.screening import inner_block, join
from zeroimpl.config.source import COMMENT_KEY
from zeroimpl.config.values import ConfigBlock

Schema = dict[str, Any]

_UNSET = {"enum": ["auto", None]}


def json_schema() -> Schema:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "zeroimpl config",
        **_block(Config, ""),
        "type": "object",
    }


def _block(block: type[ConfigBlock], path: str) -> Schema:
    """Describe a block: its fields, their aliases, and the keys of `foreign_keys`."""
    keys = _fields(block, path)
    keys |= {old: _alias(old, keys[new]) for old, new in block.aliases.items()}
    if issubclass(block, Offload):
        aio = _fields(Aio, "aio")
        keys |= {key: aio[Aio.aliases.get(key, key)] for key in AIO_IN_OFFLOAD}
    schema: Schema = {
        "type": ["object", "null"],
        "properties": keys | {key: _rule(rule) for key, rule in FOREIGN_KEYS.get(path, {}).items()},
    }
    if block.strict:
        schema |= {"patternProperties": {COMMENT_KEY: {}}, "additionalProperties": False}
    return schema


def _fields(block: type[ConfigBlock], path: str) -> dict[str, Schema]:
    """Take each field's schema from pydantic, and also allow "auto" and null."""
    typed, keys = block.model_json_schema()["properties"], {}
    for name, field in block.model_fields.items():
        if inner := inner_block(block, name):
            keys[name] = {"description": field.description, **_block(inner, join(path, name))}
            continue
        kind = typed[name]
        notes = {key: kind.pop(key) for key in ("description", "default") if key in kind}
        del kind["title"]
        options = [_standard(one) for one in kind.get("anyOf", [kind]) if one != {"type": "null"}]
        keys[name] = {**notes, "anyOf": [*options, _UNSET]}
    return keys


def _standard(kind: Schema) -> Schema:
    """Rename the bounds that pydantic leaves under its own names when they follow a validator."""
    names = {"ge": "minimum", "le": "maximum", "multiple_of": "multipleOf"}
    return {names.get(key, key): value for key, value in kind.items()}


def _alias(name: str, meant: Schema) -> Schema:
    if name.startswith("cpu_offload"):
        return {"description": 'The old spelling of "device": "cpu".', "type": "boolean"}
    return meant


def _rule(rule: Rule) -> Schema:
    match rule:
        case Unsupported():
            return {"description": f"Refused if it is on: zeroimpl does not have {rule.feature}."}
        case Ignored():
            return {"description": f"No effect: {rule.reason}."}
        case KeyGroup():
            return {"properties": {key: _rule(inner) for key, inner in rule.keys.items()}}
    return {"description": "No effect: it tunes a feature that zeroimpl does not have."}
