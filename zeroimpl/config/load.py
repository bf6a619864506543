"""From whatever the caller has to a checked `Config`."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from zeroimpl.config.findings import ConfigError, Findings, explain
from zeroimpl.config.schema import Config
from zeroimpl.config.screening import Screening
from zeroimpl.config.source import read_file, read_mapping, read_string

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | Config | None

_WHOLE_OR_NOTHING = ("optimizer", "scheduler")


def read_config(source: ConfigSource) -> dict[str, Any]:
    """A deep copy of the config as the user wrote it, unchecked."""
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
    """Check a config. Raises one ConfigError for all problems, or gives at most one warning."""
    config, findings = examine(source)
    findings.report()
    return config


def examine(source: ConfigSource) -> tuple[Config, Findings]:
    """Return as much of a config as is right, and what is not. Raises only if it is unreadable."""
    findings = Findings()
    if isinstance(source, Config):
        config = source
    else:
        raw = read_config(source)
        config = _validate(raw, findings)
        config._as_written = raw
        for path, message in config.surprises():
            findings.warn(path, message)
    refused = {problem.partition(": ")[0] for problem in findings.problems}
    for path, message in config.conflicts():
        if path not in refused:
            findings.refuse(path, message)
    return config, findings


def _validate(raw: dict[str, Any], findings: Findings) -> Config:
    """Type the values. Wrong ones are left out, so that the rest can be checked."""
    screening = Screening(findings)
    fields = screening.screen_all(raw)
    try:
        return Config.model_validate(fields)
    except ValidationError as failure:
        errors = failure.errors()
    for error in errors:
        place = error["loc"][:2] if error["loc"][0] in _WHOLE_OR_NOTHING else error["loc"]
        path = ".".join(map(str, place))
        where = screening.written.get(path, path)
        if path in screening.leftovers:
            findings.warn(where, f"{explain(error)}; its block is off, so the default stands in")
        else:
            findings.refuse(where, explain(error))
        _remove(fields, place[:1] if place[0] in _WHOLE_OR_NOTHING else place)
        if path in ("fp16.enabled", "bf16.enabled"):  # or it is compared with what was not meant
            _remove(fields, ("data_types", "param_dtype"))
    return Config.model_validate(fields)


def _remove(fields: dict[Any, Any], place: tuple[Any, ...]) -> None:
    if len(place) > 1 and isinstance(inner := fields.get(place[0]), dict):
        _remove(inner, place[1:])
    else:
        fields.pop(place[0], None)
