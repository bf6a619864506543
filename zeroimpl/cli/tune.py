"""Try settings on a script for a few steps each, and write the fastest config."""

import argparse

from zeroimpl.cli.arguments import byte_count, duration, existing_directory
from zeroimpl.launch.flags import add_flags

NAME = "tune"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tuning", "All other flags are `zeroimpl run`'s.").add_argument
    add("--output", metavar="FILE", help="for the fastest config (default: tuned.json)")
    add("--force", action="store_true", help="replace that file if it exists")
    text = "that a rank may use on its device at its peak, such as 40G"
    add("--max-memory", metavar="SIZE", type=byte_count, help=text)
    text = "where to try offload to a disk, if nothing else fits"
    add("--nvme-path", metavar="PATH", type=existing_directory, help=text)
    for flag, default, text in (
        ("--trials", 12, "the most candidates to run, before the leaders are timed again"),
        ("--warmup", 3, "steps of a trial that are not timed"),
        ("--steps", 5, "steps of a trial that are timed"),
    ):
        add(flag, metavar="N", type=_count, default=default, help=f"{text} (default: {default})")
    text = "without a step, after which a trial has hung (default: 900, then from the first trials)"
    add("--timeout", metavar="SECONDS", type=duration, help=text)
    text = "for the trials' output (default: %(default)s)"
    add("--logs", metavar="DIRECTORY", default="tune-logs", help=text)
    add_flags(parser)


def run(options: argparse.Namespace) -> int:
    from zeroimpl.launch import job
    from zeroimpl.tools.tune.tuner import Tuner

    job.start_logging(options.log_level, "zeroimpl tune")
    return Tuner(options).tune()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
