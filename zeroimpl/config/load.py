"""From whatever the caller has to a checked `Config`."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from zeroimpl.config.findings import ConfigError, Findings, explain
from zeroimpl.config.schema import Config
from zeroimpl.config.screening import Screening
from zeroimpl.config.source import read_file

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | Config | None


def read_config(source: ConfigSource) -> dict[str, Any]:
    """A deep copy of the config as the user wrote it, unchecked."""
    if source is None:
        return {}
    if isinstance(source, Config):
        if source._as_written is None:
            return source.model_dump(exclude_unset=True)
        return copy.deepcopy(source._as_written)
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source))
    if isinstance(source, str | os.PathLike):
        return read_file(source)
    raise ConfigError(
        f"config: must be a dict or the path of a JSON file, not a {type(source).__name__}"
    )


def load_config(source: ConfigSource) -> Config:
    """Check a config. Raises one ConfigError for all problems, or gives at most one warning."""
    findings = Findings()
    if isinstance(source, Config):
        config = source
    else:
        raw = read_config(source)
        screening = Screening(findings)
        config = _validate(screening.screen(raw, Config), screening.written, findings)
        config._as_written = raw
        for path, message in config.ineffective():
            findings.warn(path, message)
    for path, message in config.conflicts():
        findings.refuse(path, message)
    findings.report()
    return config


def _validate(fields: dict[str, Any], written: dict[str, str], findings: Findings) -> Config:
    """Type the values. Blocks with a wrong one are left out, so that the rest can be checked."""
    try:
        return Config.model_validate(fields)
    except ValidationError as failure:
        errors = failure.errors()
    for error in errors:
        path = ".".join(map(str, error["loc"]))
        findings.refuse(written.get(path, path), explain(error))
    wrong = {error["loc"][0] for error in errors}
    if wrong & {"fp16", "bf16"}:
        wrong.add("data_types")  # It would be checked against a precision that was not meant.
    return Config.model_validate({key: fields[key] for key in fields.keys() - wrong})
