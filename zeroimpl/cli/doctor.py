"""Check this install and this host, and give a remedy for each finding."""

import argparse

from zeroimpl import doctor
from zeroimpl.cli.arguments import duration, existing_directory

NAME = "doctor"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nvme-path", metavar="PATH", type=existing_directory, help="also try swapping there"
    )
    parser.add_argument("--no-self-test", action="store_true", help="do not train on two ranks")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=duration,
        default=doctor.TIMEOUT,
        help="for the checks, and again for the self-test (default: %(default)g)",
    )


def run(options: argparse.Namespace) -> int:
    return doctor.report(
        nvme_path=options.nvme_path, self_test=not options.no_self_test, timeout=options.timeout
    )
