"""`zeroimpl doctor`. Unlike the alias's other modules it has a file, which `python -m` needs."""

import sys
from typing import NoReturn

from zeroimpl import cli
from zeroimpl.tools.doctor import report

main = report


def cli_main() -> NoReturn:
    """Run `zeroimpl doctor` and exit, since DeepSpeed's `ds_report` ignores a returned status."""
    sys.exit(cli.main(["doctor", *sys.argv[1:]]))


if __name__ == "__main__":
    cli_main()
