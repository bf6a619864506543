"""Read a config from a file, a string or a mapping, into plain dicts and lists.

Libraries do the parsing: `json` for strict JSON, `hjson` for JSON with comments, trailing commas or
bare keys, and `ruamel.yaml` for YAML 1.2. This module adds the size limits, the error for a
duplicate key, and messages that name the file and the remedy. Where a parser would silently read
something other than what the user probably meant, it raises and asks for quotes.

No key or value is checked against the schema here; `load` does that.
"""

import base64
import contextlib
import copy
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import hjson

from zeroimpl.config.findings import ConfigError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000

_TOO_DEEP = f"is nested too deeply to be a config: more than {MAX_DEPTH} levels"
_TOO_MANY = f"has more than {MAX_VALUES:,} values, so it is not a config"

COMMENT_KEY = r"^(//|#|[_$]*[Cc]omment|\$schema$)"
"""Keys that are skipped. JSON has no comments, so people write them as keys; "$schema" is for
their editor."""

_QUOTED = r'"(?:[^"\\\n]|\\.)*"?' + r"|'(?:[^'\\\n]|\\.)*'?"
_LITERALS: dict[str, Any] = {"true": True, "false": False, "null": None}
_LITERALS |= {"True": True, "False": False, "None": None, "Infinity": math.inf}
_WORD = re.compile(r"([A-Za-z_][\w.-]*)(?=[ \t]*([,}\]\r\n]|$)|[ \t]+(#|//|/\*))")


def read_mapping(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of a config that is already a mapping."""
    with _as_config_error("config"):
        return _plain_copy(config, 1, count(1))


def read_string(text: str) -> dict[str, Any]:
    """Read a path or, as on DeepSpeed's command lines, the JSON itself, plain or in base64."""
    if not os.path.exists(os.path.expanduser(text)):
        inline = text
        with contextlib.suppress(ValueError):
            inline = base64.b64decode(text.strip(), altchars=b"-_", validate=True).decode()
        if inline.lstrip().startswith("{"):
            with _as_config_error("config"):
                return _parse(inline, _parse_json)
    return read_file(text)


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Parse a file as YAML if its name says so, and otherwise as JSON or Hjson."""
    with _as_config_error(os.fspath(path)), open(os.path.expanduser(path), "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("is larger than 1 MiB, so it is not a config; check the path")
        # Undecodable bytes become U+FFFD, which is harmless in a comment. In a name or a path,
        # the value's type refuses it. The wrapper also turns every line end into "\n".
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
        is_yaml = Path(path).suffix.lower() in (".yaml", ".yml")
        return _parse(text, _parse_yaml if is_yaml else _parse_json)


def is_comment(key: Any) -> bool:
    return isinstance(key, str) and bool(re.match(COMMENT_KEY, key))


@contextlib.contextmanager
def _as_config_error(name: str) -> Iterator[None]:
    """Turn a failure to read into a `ConfigError` that starts with the source's name."""
    try:
        yield
    except OSError as error:
        remedy = "give the path of a JSON or YAML file"
        raise ConfigError(f"{name[:500]}: {error.strerror}; {remedy}") from error
    except RecursionError:
        raise ConfigError(f"{name}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def _parse(text: str, parser: Callable[[str], Any]) -> dict[str, Any]:
    if not text.strip():
        raise ValueError("is empty; write {} for the defaults")
    if text.lstrip().startswith("```"):
        raise ValueError("starts with Markdown's ```; remove that line and the one that closes it")
    # Text copied from a web page is indented with no-break spaces, which no parser takes for
    # white space. Those inside quotes are part of a value, and stay.
    config = parser(re.sub(f"({_QUOTED})|\xa0", lambda match: match[1] or " ", text))
    if not isinstance(config, dict):
        raise ValueError('must hold one block of keys, such as {"gradient_clipping": 1}')
    return _plain_copy(config, 1, count(1))


def _plain_copy(value: Any, depth: int, counter: Iterator[int]) -> Any:
    """Deep-copy into built-in containers. The limits also stop at a dict that contains itself."""
    if next(counter) > MAX_VALUES:
        raise ValueError(_TOO_MANY)
    if not isinstance(value, Mapping | Sequence) or isinstance(value, str | bytes):
        return copy.deepcopy(value)
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: _plain_copy(inner, depth + 1, counter) for key, inner in value.items()}
    items = [_plain_copy(item, depth + 1, counter) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def _without_duplicates(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    block: dict[Any, Any] = {}
    for key, value in pairs:
        if key in block and not is_comment(key):
            raise ValueError(f'the key "{key}" appears twice in one block; keep one')
        block[key] = value
    return block


def _parse_json(text: str) -> Any:
    # `json` also reads the NaN and -Infinity that `json.dump` writes, which Hjson does not have.
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=_without_duplicates)
    decoder = hjson.HjsonDecoder(object_pairs_hook=_without_duplicates)
    decoder.parse_tfnns = _scan_unquoted
    decoder.scan_once, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)
    try:
        return decoder.decode(text)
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


def _scan_unquoted(decoder: Any, text: str, start: int) -> tuple[Any, int]:
    """Read the unquoted value at `start` for the Hjson decoder. Return it and where it ends.

    In Hjson, any unquoted value but a number, `true`, `false` or `null` is a string that runs to
    the end of its line. So `True,` would be the string "True,", and `run 1  # new` would keep its
    comment. A single word ends at the comma or the comment here, and longer text is refused.
    """
    if word := _WORD.match(text, start):
        return _LITERALS.get(word[1], word[1]), word.end()
    value, end = hjson.decoder.scantfnns(decoder, text, start)
    if not isinstance(value, str):  # `hjson` makes 0.0 an int, and torch refuses that as a beta.
        return json.loads(text[start:end].strip()), end
    if re.search(r",$|[\s,](#|//)", value):
        line = text.count("\n", 0, start) + 1
        raise ValueError(
            f"line {line}: an unquoted value runs to the end of its line, so {value[:80]!r} "
            "includes the comma or comment; put the value in quotes"
        )
    return value, end


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML, error  # here, so that only YAML files pay for the import

    yaml = YAML(typ="safe", pure=True)
    yaml.allow_duplicate_keys = True  # Its own check skips any block that has a merge key.
    try:
        if root := yaml.compose(text):
            _check_yaml(root, count(1))
        return root and yaml.constructor.construct_document(root)
    except error.MarkedYAMLError as failure:
        mark = failure.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(
            f"is not YAML{where} ({failure.problem}); check the indentation and the quotes there"
        ) from None
    except (error.YAMLError, LookupError, AssertionError) as failure:  # a wrong !!tag or %YAML
        raise ValueError(f"is not YAML: {' '.join(str(failure).split())}") from None


def _check_yaml(node: Any, counter: Iterator[int]) -> None:
    """Check a YAML node's size, keys and unquoted values, before any value is built from it.

    The walk follows aliases, so it also stops a small file whose aliases expand exponentially.
    """
    if next(counter) > 2 * MAX_VALUES:  # Keys are nodes too.
        raise ValueError(_TOO_MANY)
    line = f"line {node.start_mark.line + 1}"
    if node.id == "mapping":
        if any(key.id != "scalar" for key, _ in node.value):
            raise ValueError(f"{line}: a key is a block or a list; put such text in quotes")
        _without_duplicates([(key.value, value) for key, value in node.value])
    if node.id != "scalar":
        for child in chain(*node.value) if node.id == "mapping" else node.value:
            _check_yaml(child, counter)
    elif node.end_mark.index - node.start_mark.index > len(node.value) and not node.anchor:
        pass  # It has quotes or a tag, which say what it is.
    elif not node.style and re.fullmatch("None|(?i:yes|no|on|off)", node.value):
        # YAML 1.2 reads these as text, and a script or Accelerate would take "no" for true.
        node.tag = "tag:yaml.org,2002:" + ("null" if node.value == "None" else "bool")
    elif node.tag.endswith(":timestamp") or (
        node.tag.endswith(":int") and re.match(r"[-+]?0\d", node.value)
    ):
        node.tag = "tag:yaml.org,2002:str"  # As a name, a date or 007 must stay as it is written.
