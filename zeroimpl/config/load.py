"""Load a config from any source, and check it."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from zeroimpl.config.findings import ConfigError, Findings, explain
from zeroimpl.config.schema import Config
from zeroimpl.config.screening import KeyScreener
from zeroimpl.config.source import read_file, read_mapping, read_string

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | Config | None

_DROPPED_WHOLE = ("optimizer", "scheduler")
"""Blocks that have a required key, so a wrong value removes the whole block."""


def read_config(source: ConfigSource) -> dict[str, Any]:
    """Return a deep copy of the config as the user wrote it, without checking it."""
    if source is None:
        return {}
    if isinstance(source, Config):
        if source._as_written is None:
            return source.model_dump(exclude_unset=True)
        return read_mapping(source._as_written)
    if isinstance(source, Mapping):
        return read_mapping(source)
    if isinstance(source, str):
        return read_string(source)
    if isinstance(source, os.PathLike):
        return read_file(source)
    raise ConfigError(
        f"config: must be a dict or the path of a JSON or YAML file, not a {type(source).__name__}"
    )


def load_config(source: ConfigSource) -> Config:
    """Check a config. Raise one `ConfigError` with all problems, or issue at most one warning."""
    config, findings = examine(source)
    findings.report()
    return config


def examine(source: ConfigSource) -> tuple[Config, Findings]:
    """Return the valid part of a config, and the findings about the rest.

    It raises only if the source cannot be read, so the caller can add findings of its own before it
    reports them all together.
    """
    findings = Findings()
    if isinstance(source, Config):
        config = source
    else:
        raw = read_config(source)
        config = _validate(raw, findings)
        config._as_written = raw
        for path, message in config.warnings():
            findings.warn(path, message)
    refused = {problem.partition(": ")[0] for problem in findings.problems}
    for path, message in config.conflicts():
        if path not in refused:
            findings.refuse(path, message)
    return config, findings


def _validate(raw: dict[str, Any], findings: Findings) -> Config:
    """Build the `Config`. A wrong value is recorded and dropped, so the rest is checked too."""
    screener = KeyScreener(findings)
    fields = screener.screen_all(raw)
    try:
        return Config.model_validate(fields)
    except ValidationError as failure:
        errors = failure.errors()
    for error in errors:
        place = error["loc"][:2] if error["loc"][0] in _DROPPED_WHOLE else error["loc"]
        path = ".".join(map(str, place))
        where = screener.written.get(path, path)
        if path in screener.disabled_fields:
            findings.warn(where, f"{explain(error)}; its block is off, so the default stands in")
        else:
            findings.refuse(where, explain(error))
        _remove(fields, place[:1] if place[0] in _DROPPED_WHOLE else place)
        if path in ("fp16.enabled", "bf16.enabled"):
            # The training dtype is now unknown, so `param_dtype` would report a false conflict.
            _remove(fields, ("data_types", "param_dtype"))
    return Config.model_validate(fields)


def _remove(fields: dict[Any, Any], place: tuple[Any, ...]) -> None:
    if len(place) > 1 and isinstance(inner := fields.get(place[0]), dict):
        _remove(inner, place[1:])
    else:
        fields.pop(place[0], None)
