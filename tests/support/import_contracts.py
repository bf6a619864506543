"""A contract for import-linter, whose own ones cannot forbid a part of another package."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def mentions(source):
    """Yield (line, dotted name) for what the source imports, or reaches as an attribute."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            name = ast.unparse(node)
            yield node.lineno, f"torch.distributed{name[4:]}" if name[:5] == "dist." else name


class ForbiddenSubmodules(Contract):
    package = fields.StringField()
    forbidden_modules = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        found = [
            f"{path}:{line} uses {name}"
            for path in sorted(Path(self.package).rglob("*.py"))
            for line, name in mentions(path.read_text())
            if any(f"{name}.".startswith(f"{module}.") for module in self.forbidden_modules)
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
