"""Sweep the I/O settings on a disk, and print the best `aio` block."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zeroimpl.cli.arguments import byte_count, duration, existing_directory

if TYPE_CHECKING:
    from zeroimpl.aio.tuning import SweepTrial
    from zeroimpl.config.offload import Aio

NAME = "tune-nvme"

_BAR = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", type=existing_directory, help="a directory on the disk"
    )
    parser.add_argument(
        "--size", type=_file_size, default="1G", help="bytes to test (default: %(default)s)"
    )
    parser.add_argument(
        "--seconds", type=duration, default=60, help="rough duration (default: %(default)s)"
    )
    parser.add_argument("--all", action="store_true", help="also list every setting of the sweep")


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from zeroimpl.aio import SwapFile
    from zeroimpl.aio.bandwidth import BandwidthMeter
    from zeroimpl.aio.tuning import tune
    from zeroimpl.config.offload import Aio

    with SwapFile(options.path, Aio()) as file:
        backend = f"{file.backend}, {'direct' if file.direct else 'through the page cache'}"
        meter = BandwidthMeter(file, options.size)
        with tqdm(total=options.seconds, bar_format=_BAR, desc="writing the file") as bar:

            def show(elapsed: float, settings: Aio) -> None:
                bar.set_description_str(_brief(settings), refresh=False)
                bar.update(min(elapsed, options.seconds) - bar.n)

            outcome = tune(meter, options.seconds, show)
            bar.set_description_str("done", refresh=False)
            bar.n = bar.total

    if options.all:
        _print_table("The sweep", outcome.sweep, chosen=None)
    title = f"The finalists, on {meter.size / 2**20:,.0f} MiB in {options.path} ({backend})"
    _print_table(title, outcome.finalists, outcome.chosen)
    print(f"* is the cheapest within {outcome.noise:.0%} of the fastest.\n", file=sys.stderr)
    print(json.dumps({"aio": outcome.chosen.model_dump(exclude={"use_gds"})}, indent=2))


def _file_size(text: str) -> int:
    from zeroimpl.aio.bandwidth import SMALLEST_FILE

    if (size := byte_count(text)) < SMALLEST_FILE:
        raise argparse.ArgumentTypeError(f"must be at least {SMALLEST_FILE // 2**20}M")
    return size


def _brief(settings: "Aio") -> str:
    return (
        f"{settings.block_size // 1024:4} KiB, depth {settings.queue_depth:3}, "
        f"{settings.intra_op_parallelism} thread(s)"
    )


def _print_table(title: str, trials: Sequence["SweepTrial"], chosen: "Aio | None") -> None:
    lines = [
        f"\n{title}:",
        "  block KiB  depth  threads  single submit  overlap  read GB/s  write GB/s",
    ]
    for settings, speed in trials:
        lines.append(
            f"{'*' if settings == chosen else ' '}{settings.block_size // 1024:10}"
            f"{settings.queue_depth:7}{settings.intra_op_parallelism:9}"
            f"{'yes' if settings.single_submit else 'no':>15}"
            f"{'yes' if settings.overlap_events else 'no':>9}"
            f"{speed.read / 1e9:11.2f}{speed.write / 1e9:12.2f}"
        )
    print("\n".join(lines), file=sys.stderr)
