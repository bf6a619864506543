"""YAML, read as JSON's values. Apart from `source`, so that only YAML files import the parser."""

import re
from typing import Any

import yaml

from zeroimpl.config.source import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, without_duplicates

MAX_ALIASES = 16
"""Each may double the work of reading the file."""

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9][0-9_]*\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?|\.inf",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """PyYAML's own rules would make text of 5e8, 8 of 010, and a date of a job's name."""

    yaml_implicit_resolvers = {
        None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        without_duplicates([(k.value, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)])
        return node


def parse_yaml(text: str) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(
            f"is not YAML{where} ({error.problem}); check the indentation and the quotes there"
        ) from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # the last two: a wrong !!tag
        raise ValueError(f"is not YAML: {' '.join(str(error).split())}") from None


def _check_size(text: str) -> None:
    depth = aliases = 0
    for number, event in enumerate(yaml.parse(text, _Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if number > 3 * MAX_VALUES:  # a key, a start and an end for each
            raise ValueError(TOO_MANY)
        if aliases > MAX_ALIASES:
            raise ValueError(f"has more than {MAX_ALIASES} aliases; write their values out")
