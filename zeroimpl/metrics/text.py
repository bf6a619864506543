"""Formatting numbers and tables for people to read."""

from collections.abc import Iterable, Sequence
from typing import Any


def amount(value: float, unit: str = "") -> str:
    """Format a value with three digits and a decimal prefix, as in "1.25 GB"."""
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while value >= 999.5 and len(prefixes) > 1:
        value /= 1000
        del prefixes[0]
    return f"{value:.3g} {prefixes[0]}{unit}".rstrip()


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], labels: int = 1) -> str:
    """Format an indented table, with its first `labels` columns aligned left and the rest right."""
    from tabulate import tabulate  # Imported late, since most runs print no table.

    if not (rows := list(rows)):
        return "  none"
    sides = ["left"] * labels + ["right"] * (len(header) - labels)
    lines = tabulate(rows, header, "plain", disable_numparse=True, colalign=sides).splitlines()
    return "\n".join(f"  {line}" for line in lines)
