"""Draw plots from the files that race, overhead, scaling and soak write with --json.

Given a Markdown page, it draws each image `table-NAME.svg` from the table above that image.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import command
from benchmarks.harness.launch import ROOT

COLOURS = {"zeroimpl": "#0072b2", "DeepSpeed": "#e69f00", "FSDP2": "#009e73"}
GREY, WIDTH = "#999999", 8.0
MAX_GATHERED = 0.7  # A contestant that holds more of the weights at once is marked as keeping them.
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "zeroimpl",  # the same measurements give the same file
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "savefig.facecolor": "white",
}
Record = dict[str, Any]
Plots = Iterator[tuple[str, Any]]  # a file's stem, and its figure


def panels(height: float, *grid: int, **options: Any) -> tuple[Any, Any]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.subplots(*grid, squeeze=False, **options)


def bars(
    axes: Any, rows: list[Record], values: list[float], ends: list[float], form: str = ",.0f"
) -> None:
    """Draw horizontal bars with no scale. Each has its value written to the right of its `end`."""
    colours = [
        next((colour for name, colour in COLOURS.items() if row["title"].startswith(name)), GREY)
        for row in rows
    ]
    axes.barh(range(len(rows)), values, color=colours, height=0.7)
    for place, (value, end) in enumerate(zip(values, ends, strict=True)):
        axes.text(end + max(ends) * 0.02, place, f"{value:{form}}", va="center")
    axes.set(xticks=[], yticks=[], xlim=(0, max(ends) * 1.18), ylim=(len(rows) - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)


def times(axes: Any, rows: list[Record], factor: float, title: str) -> None:
    lows, highs = ([row["quartile_seconds"][end] * factor for row in rows] for end in (0, 1))
    bars(axes, rows, [row["median_seconds"] * factor for row in rows], highs)
    axes.hlines(range(len(rows)), lows, highs, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
    axes.tick_params(length=0)
    axes.set_title(title)


def race_figure(workload: str, record: Record) -> Any:
    rows = [
        row | {"title": row["title"] + " *" * (row["gathered"] > MAX_GATHERED)}
        for row in record["contestants"].values()
    ]
    figure, [[left, right]] = panels(0.65 + 0.24 * len(rows), 1, 2, width_ratios=[3, 2])
    times(left, rows, 1e3, f"{workload}: step (ms), median and quartiles")
    peaks = [row["peak_bytes"] / 2**20 for row in rows]
    bars(right, rows, peaks, peaks)
    right.set_title("Peak memory (MiB)")
    figure.supxlabel("* keeps the weights gathered", x=0.01, ha="left", fontsize=8)
    return figure


def race_plots(record: Record) -> Plots:
    suffix = "" if record["lineup"] == "fastest" else f"-{record['lineup']}"
    races = {name: race for name, race in record["races"].items() if race["contestants"]}
    for workload, race in races.items():
        yield f"race-{workload}{suffix}", race_figure(workload, race)
    if len(races) > 2:
        figure, grid = panels(1.5 * (height := -(-len(races) // 2)), height, 2)
        for axes, (workload, race) in zip(grid.flat, races.items(), strict=False):
            times(axes, list(race["contestants"].values()), 1e3, f"{workload}: step (ms)")
        yield f"races{suffix}", figure


def plotted_tables(page: str) -> Iterator[tuple[str, list[str], dict[str, list[float]]]]:
    """Yield an image's stem, the titles of its table's rows, and the columns that have a unit."""
    for table, stem in re.findall(r"((?:^\|.*\n)+)\n!\[.*/(table-[\w-]+)\.svg", page, re.MULTILINE):
        lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        headings, _, *rows = lines
        titles, *columns = zip(*rows, strict=True)
        plotted = {
            heading: [float(cell.replace(",", "")) for cell in cells]
            for heading, cells in zip(headings[1:], columns, strict=True)
            if heading.endswith(")") and all(re.fullmatch(r"[\d,.]+", cell) for cell in cells)
        }
        yield stem, [title.replace("`", "") for title in titles], plotted


def page_plots(page: str) -> Plots:
    for stem, titles, columns in plotted_tables(page):
        figure, [row] = panels(0.45 + 0.24 * len(titles), 1, len(columns))
        for axes, (heading, values) in zip(row, columns.items(), strict=True):
            bars(axes, [{"title": title} for title in titles], values, values, ",g")
            alike = (v for h, v in columns.items() if h.split("(")[-1] == heading.split("(")[-1])
            axes.set(title=heading, xlim=(0, max(map(max, alike)) * 1.25))  # one scale for a unit
            axes.tick_params(length=0)
        row[0].set_yticks(range(len(titles)), titles)
        yield stem, figure


def overhead_plots(record: Record) -> Plots:
    rows = list(record["host-time"]["contestants"].values())
    figure, [[axes]] = panels(0.45 + 0.26 * len(rows), 1, 1)
    times(axes, rows, 1e6, "Host time a unit (µs), median and quartiles")
    yield "host-time", figure


def scaling_plots(record: Record) -> Plots:
    keys, depths = ("start_seconds", "step_seconds", "bytes"), record["depths"]
    figure, [row] = panels(2.3, 1, len(keys))
    layers = [depth["layers"] for depth in depths]
    for axes, key in zip(row, keys, strict=True):
        heading, factor = record["columns"][key]
        values = [depth[key] * factor for depth in depths]
        linear = [values[0] * count / layers[0] for count in layers]
        axes.plot(layers, linear, "--", color=GREY, label="in proportion")
        axes.plot(layers, values, "o-", color=COLOURS["zeroimpl"], markersize=4, label="zeroimpl")
        axes.set(title=heading, xlabel="Layers", xticks=layers, xlim=(0, None), ylim=(0, None))
    row[0].legend(frameon=False)
    yield "scaling", figure


def soak_plots(record: Record) -> Plots:
    figure, grid = panels(3.2, 2, 2, sharex=True)
    for axes, (key, (heading, factor, *_)) in zip(
        grid.flat, record["watched"].items(), strict=True
    ):
        for rank, samples in enumerate(record["ranks"]):
            values = [sample[key] * factor for sample in samples]
            style = {"color": GREY, "linestyle": "--"} if rank else {"color": COLOURS["zeroimpl"]}
            axes.plot([sample["step"] for sample in samples], values, label=f"rank {rank}", **style)
        axes.set(title=heading, ylim=(0, axes.dataLim.ymax * 1.25))
        axes.locator_params(nbins=4, integer=True)
    grid[0, 0].legend(frameon=False, ncols=2, loc="lower right")
    for axes in grid[-1]:
        axes.set_xlabel("Step")
    yield "soak-nvme" if record["nvme"] else "soak", figure


KINDS = {
    "race": race_plots,
    "overhead": overhead_plots,
    "scaling": scaling_plots,
    "soak": soak_plots,
}


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("plots", __doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help=f"a page, or from: {', '.join(KINDS)}")
    add("--out", type=Path, default=ROOT / "docs" / "images", help="default: docs/images")
    add("--format", choices=["svg", "png"], default="svg", help="default: %(default)s")
    args = parser.parse_args(argv)
    matplotlib.rcParams.update(STYLE)
    figures = {}
    for path in args.files:
        try:
            if path.suffix == ".md":
                figures |= page_plots(path.read_text())
            else:
                record = json.loads(path.read_bytes())
                figures |= KINDS[record["kind"]](record)
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"cannot plot {path} ({error!r}): name a file that --json has written")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for stem, figure in figures.items():
            figure.savefig(path := args.out / f"{stem}.{args.format}", metadata={"Date": None})
            if args.format == "svg":  # a hundredth of a point is exact enough
                path.write_bytes(re.sub(rb"(\.\d\d)\d{4}\b", rb"\1", path.read_bytes()))
            print(path)
    except OSError as error:
        return command.status([f"cannot write to {args.out}: {error}"])
    return 0
