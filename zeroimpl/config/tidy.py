"""Rewrite a config in the plain spelling that `Trainer`, Accelerate and Lightning understand.

They parse the file themselves, as strict JSON, and fill in its "auto"s before zeroimpl sees it. So
a quoted number, an alias or a null that zeroimpl accepts would be misread by them.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from zeroimpl.config.schema import Config
from zeroimpl.config.screening import inner_block, spelled_out
from zeroimpl.config.values import ConfigBlock, is_unset, unquote


def tidy(raw: Mapping[Any, Any], block: type[ConfigBlock] = Config) -> dict[Any, Any]:
    """Respell the keys that zeroimpl acts on. Other keys, and wrong values, stay as they are."""
    result = {}
    for key, value in raw.items():
        field = block.aliases.get(key, key)
        if field not in block.model_fields:
            result[key] = value
        elif (value := _value(value, block, field)) is not None:
            name = f"stage3_{field}" if f"stage3_{field}" in block.aliases else field
            result[key if name in raw or name in result else name] = value
    return result


def _value(value: Any, block: type[ConfigBlock], field: str) -> Any:
    if is_unset(value):
        return value and "auto"
    if inner := inner_block(block, field):
        value = spelled_out(value, inner)
        return tidy(value, inner) if isinstance(value, Mapping) else value
    if field == "params" and isinstance(value, Mapping):
        given = {key: one for key, one in value.items() if one is not None}
        return {key: "auto" if is_unset(one) else unquote(one) for key, one in given.items()}
    try:
        typed = TypeAdapter(block.model_fields[field].rebuild_annotation()).validate_python(value)
    except ValidationError:
        return value
    # A device's name is the only text that those libraries compare. Other text stays as it was
    # written, so that a path keeps its `~`.
    return typed if field == "device" or not isinstance(typed, str) else value
