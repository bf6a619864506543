"""Read a config file as people and their editors save it."""

import json
import os
from pathlib import Path
from typing import Any

import hjson

from zeroimpl.config.findings import ConfigError

MAX_FILE_BYTES = 2**20


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Parse a JSON or Hjson file into plain dicts and lists."""
    try:
        config = _parse(_read_text(Path(path).expanduser()))
    except OSError as error:
        raise ConfigError(
            f"{os.fspath(path)}: {error.strerror}; give a dict or the path of a JSON file"
        ) from error
    except RecursionError:
        raise ConfigError(f"{os.fspath(path)}: is nested too deeply to be a config") from None
    except ValueError as error:
        raise ConfigError(f"{os.fspath(path)}: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{os.fspath(path)}: must hold one block of keys, between {{ and }}")
    return config


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("is larger than 1 MiB, so it is not a config; check the path")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # A legacy code page. Keys are ASCII, so this can only garble comments and names.
        text = data.decode("cp1252", errors="replace")
    if not text.strip():
        raise ValueError("is empty; write {} for the defaults")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str) -> Any:
    # Python writes infinity as a bare word, which Hjson would take for the start of a string.
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError:
        pass
    try:
        return hjson.loads(text, object_pairs_hook=_without_duplicates)
    except hjson.HjsonDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:80]
        raise ValueError(
            f"is not JSON at line {error.lineno}, column {error.colno} ({error.msg}): {line!r}; "
            "look there and just before for a missing quote or bracket, or for stray text"
        ) from None
    except IndexError:
        raise ValueError("ends inside a comment or a string; close it") from None
    except OverflowError:
        raise ValueError('has a number that is too large; write "inf" for no limit') from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key in block:
            raise ValueError(f'the key "{key}" appears twice in one block; keep one')
        block[key] = value
    return block
