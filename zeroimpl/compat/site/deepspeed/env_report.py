"""`zeroimpl doctor`. Unlike the alias's other modules it has a file, which `python -m` needs."""

import sys

from zeroimpl import cli
from zeroimpl.doctor import report

main = report


def cli_main() -> int:
    return cli.main(["doctor", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(cli_main())
