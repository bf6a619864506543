"""The parts of a report: Markdown tables, and the machine that they were measured on."""

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from tabulate import tabulate


def table(rows: Iterable[dict[str, str]], align: str = "right") -> str:
    """Each row maps the headings to its cells. `align` is for all columns but the first."""
    if not (rows := list(rows)):
        return ""
    sides = ["left", *[align] * (len(rows[0]) - 1)]
    return tabulate(rows, "keys", "pipe", colalign=sides, disable_numparse=True)


def machine(hardware: str, versions: dict[str, str]) -> str:
    software = ", ".join(f"{package} {version}" for package, version in versions.items())
    return f"- Hardware: {hardware}\n- Software: {software}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    system = f"{platform.system()} {platform.machine()}"
    return f"{_processor()}, {cores()} cores, {memory / 2**30:.0f} GiB, {system}"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or "unknown processor"


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "from source"
    return found
