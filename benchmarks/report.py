"""The Markdown report: one table, and the machine that it was measured on."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.contestants import EVERYONE, RACES, Contestant
from benchmarks.results import Summary

LEGEND = (
    "Step time is the median of all timed steps, with the quartiles as its spread. Peak memory is "
    "the largest peak resident set of any rank, libraries included. The ratios set "
    "zeroimpl at stage 3, with the same offload, against each row: it leads where its speed is "
    "above 1 and its memory below 1. Gathered is the share of the weights that a rank holds whole: "
    "for zeroimpl the most at any time, and for the others at the end of forward."
)
COLUMNS = (
    "Contestant",
    "Step (ms)",
    "Spread (ms)",
    "zeroimpl's speed",
    "Peak memory (MiB)",
    "zeroimpl's memory",
    "Gathered",
    "Final loss",
)


def table(summaries: dict[str, Summary], races: Sequence[Sequence[str]] = RACES) -> str:
    baselines = {name: summaries.get(race[0]) for race in races for name in race}
    rows = [COLUMNS, *(row(EVERYONE[n], summary, baselines[n]) for n, summary in summaries.items())]
    if any(peaks := [summary.peak_device_bytes for summary in summaries.values()]):
        column = ["Peak on the GPU (MiB)", *(f"{peak / 2**20:,.0f}" for peak in peaks)]
        rows = [(*row, cell) for row, cell in zip(rows, column, strict=True)]
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row holds the headings. All columns but the first are set to the right."""
    rows = list(rows)
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ("-" * first, *("-" * (width - 1) + ":" for width in rest)))
    return "\n".join(
        "| " + " | ".join([title.ljust(first), *map(str.rjust, cells, rest)]) + " |"
        for title, *cells in rows
    )


def row(contestant: Contestant, summary: Summary, baseline: Summary | None) -> tuple[str, ...]:
    low, high = summary.quartile_seconds
    return (
        contestant.title,
        f"{summary.median_seconds * 1e3:,.0f}",
        f"{low * 1e3:,.0f}-{high * 1e3:,.0f}",
        f"{summary.median_seconds / baseline.median_seconds:.2f}x" if baseline else "-",
        f"{summary.peak_bytes / 2**20:,.0f}",
        f"{baseline.peak_bytes / summary.peak_bytes:.2f}" if baseline else "-",
        f"{summary.gathered:.0%}",
        f"{summary.final_loss:.5f}" if contestant.trains else "-",
    )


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
