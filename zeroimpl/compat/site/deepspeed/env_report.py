"""`zeroimpl doctor`. Unlike the alias's other modules it has a file, which `python -m` needs."""

import sys
from typing import NoReturn

from zeroimpl import cli
from zeroimpl.tools.doctor import report

main = report


def cli_main() -> NoReturn:
    """What DeepSpeed's own `ds_report` command calls. It ignores a result."""
    sys.exit(cli.main(["doctor", *sys.argv[1:]]))


if __name__ == "__main__":
    cli_main()
