"""The pages on launching and troubleshooting name flags and messages that exist."""

import ast
import re

from launching import ROOT

from zeroimpl import cli
from zeroimpl.launch.flags import TORCHRUN_SWITCHES, TORCHRUN_VALUES


def test_every_quoted_message_is_in_the_source():
    texts = []
    for path in (ROOT / "zeroimpl").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts += [
            str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings
        ]
    source = "\n".join(texts)
    tables = (
        (ROOT / "docs/guides/troubleshooting.md").read_text(encoding="utf-8").partition("\n## ")[2]
    )
    quotes = re.findall("“(.*?)”", tables)
    assert quotes and [quote for quote in quotes if quote not in source] == []


def test_every_flag_of_the_launchers_own_is_described():
    page = (ROOT / "docs/guides/launching.md").read_text().replace("-", "_")
    actions = cli._parser()._subparsers._actions[-1].choices["run"]._actions
    names = {action.dest for action in actions if action.option_strings}
    own = names - {"help", *TORCHRUN_VALUES, *TORCHRUN_SWITCHES}
    assert own - set(re.findall(r"`__(\w+)", page)) == set()
