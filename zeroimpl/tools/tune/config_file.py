"""The user's config file among a script's arguments, and the files that take its place."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from zeroimpl.checkpoint.paths import temporary_name, write_new
from zeroimpl.config import ConfigError, read_config

_FLAGS = ("--deepspeed", "--deepspeed_config", "--deepspeed-config")
_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    config: dict[str, Any]
    place: int
    """Of the argument that names it."""
    prefix: str
    """The `--flag=` of that argument, if it has one."""

    def replaced(self, arguments: Sequence[str], path: Path) -> list[str]:
        return [*arguments[: self.place], f"{self.prefix}{path}", *arguments[self.place + 1 :]]


def find_config_file(arguments: Sequence[str]) -> ConfigFile | None:
    """That which follows DeepSpeed's flag, or else the only one that looks like a config."""
    found = []
    for place, word in reversed(list(enumerate(arguments))):  # a flag's last value counts
        flag, equals, name = word.partition("=") if word.startswith("-") else ("", "", word)
        if not os.path.isfile(name):
            continue
        if (flag or (place and arguments[place - 1])) in _FLAGS:
            with suppress(ConfigError):  # `--deepspeed` may be a switch, and the file any other
                return ConfigFile(Path(name), read_config(Path(name)), place, flag + equals)
        elif name.lower().endswith((".json", *_YAML)):
            with suppress(ConfigError):
                if "zero_optimization" in (config := read_config(Path(name))):
                    found.append(ConfigFile(Path(name), config, place, flag + equals))
    return found[0] if len(found) == 1 else None


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    text = json.dumps(config, indent=2, default=str) + "\n"
    if path.suffix.lower() in _YAML:  # to which JSON's 1e-05 would be text
        text = yaml.safe_dump(json.loads(text), sort_keys=False)
    temporary = temporary_name(path)
    try:
        write_new(temporary, text.encode())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
