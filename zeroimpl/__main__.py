"""`python -m zeroimpl` is the `zeroimpl` command."""

import sys

from zeroimpl.cli import main

if __name__ == "__main__":
    sys.exit(main())
