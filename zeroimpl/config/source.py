"""Read a config as people and their editors save it, into plain dicts and lists."""

import base64
import contextlib
import copy
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import hjson

from zeroimpl.config.findings import ConfigError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000

TOO_DEEP = f"is nested too deeply to be a config: more than {MAX_DEPTH} levels"
TOO_MANY = f"has more than {MAX_VALUES:,} values, so it is not a config"

COMMENT_KEY = r"^(//|#|[_$]*[Cc]omment|\$schema$)"
"""JSON has no comments, so people write them as keys. "$schema" is for their editor."""

# Matched first, so that what follows it in a pattern is found only outside quotes.
_QUOTED = r'"(?:[^"\\\n]|\\.)*"?' + r"|'(?:[^'\\\n]|\\.)*'?"
_BARE_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_WORDS |= {"Infinity": '"inf"', "auto": '"auto"'}
_BARE_WORD = rf"([:\[,][ \t]*)({'|'.join(_BARE_WORDS)})(?=[ \t]*(?:[,}}\]#\n]|//|$))"
_AFTER_A_VALUE = r"[ \t]*,[ \t]*(?:#|//|\n|$)|[ \t]+(?:#|//)"
_NAME = r"""(?!true\b|false\b|null\b)(?:[A-Za-z_~$.]|/\w)[^\s"',{}\[\]]*"""
_BARE_NAME = rf"(:[ \t]+)({_NAME})(?={_AFTER_A_VALUE})"


def read_mapping(config: Mapping[str, Any]) -> dict[str, Any]:
    with _blaming("config"):
        return _plain(config, 1, count(1))


def read_string(text: str) -> dict[str, Any]:
    """A string is a path or, as on DeepSpeed's command lines, the JSON itself, maybe in base64."""
    if not os.path.exists(os.path.expanduser(text)):
        inline = text
        with contextlib.suppress(ValueError):
            inline = base64.b64decode(text.strip(), altchars=b"-_", validate=True).decode()
        if inline.lstrip().startswith("{"):
            with _blaming("config"):
                return _read(inline, _parse_json)
    return read_file(text)


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Parse a file as YAML if its name says so, and otherwise as JSON or Hjson."""
    parse = _parse_json
    if Path(path).suffix.lower() in (".yaml", ".yml"):
        from zeroimpl.config.yaml_source import parse_yaml as parse
    with _blaming(os.fspath(path)):
        return _read(_read_text(os.path.expanduser(path)), parse)


def without_duplicates(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    block: dict[Any, Any] = {}
    for key, value in pairs:
        if key in block and not is_comment(key):
            raise ValueError(f'the key "{key}" appears twice in one block; keep one')
        block[key] = value
    return block


def is_comment(key: Any) -> bool:
    return isinstance(key, str) and bool(re.match(COMMENT_KEY, key))


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "give the path of a JSON or YAML file"
        raise ConfigError(f"{name[:500]}: {error.strerror}; {remedy}") from error
    except RecursionError:
        raise ConfigError(f"{name}: {TOO_DEEP}") from None
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def _read_text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("is larger than 1 MiB, so it is not a config; check the path")
    # A legacy code page does no harm in a comment. A name that it garbles is refused by its type.
    return data.decode(json.detect_encoding(data), errors="replace")


def _read(text: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    if not text.strip():
        raise ValueError("is empty; write {} for the defaults")
    if text.lstrip().startswith("```"):
        raise ValueError("starts with Markdown's ```; remove that line and the one that closes it")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Text that was copied from a web page is spaced with no-break spaces.
    config = parse(re.sub(f"({_QUOTED})|\xa0", lambda match: match[1] or " ", text))
    if not isinstance(config, dict):
        raise ValueError('must hold one block of keys, such as {"gradient_clipping": 1}')
    return _plain(config, 1, count(1))


def _plain(value: Any, depth: int, counter: Iterator[int]) -> Any:
    """A deep copy in Python's own containers. The limits also end a dict that contains itself."""
    if next(counter) > MAX_VALUES:
        raise ValueError(TOO_MANY)
    if not isinstance(value, Mapping | Sequence) or isinstance(value, str | bytes):
        return copy.deepcopy(value)
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: _plain(inner, depth + 1, counter) for key, inner in value.items()}
    items = [_plain(item, depth + 1, counter) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def _parse_json(text: str) -> Any:
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=without_duplicates)
    try:
        return hjson.loads(_as_json_words(text), object_pairs_hook=without_duplicates)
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


def _as_json_words(text: str) -> str:
    """To Hjson, a bare word starts a string that ends with its line, comma and comment included."""

    def respelt(match: re.Match[str]) -> str:
        before, word = match.groups()
        return before + _BARE_WORDS.get(word, json.dumps(word)) if word else match[0]

    for bare in (_BARE_WORD, _BARE_NAME):
        text = re.sub(f"{_QUOTED}|{bare}", respelt, text)
    return text
