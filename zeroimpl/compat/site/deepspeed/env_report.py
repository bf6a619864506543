"""`zeroimpl doctor`. Unlike the alias's other modules it has a file, which `python -m` needs."""

import sys

from zeroimpl.doctor import report

main = cli_main = report

if __name__ == "__main__":
    sys.exit(report())
