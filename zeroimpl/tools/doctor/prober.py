"""The child process in which the probes run: `python -m` this, FILE, NVME_PATH and their names.

It is apart from `probes.py` because the package imports that, and `-m` would load it twice.
"""

import json
import os
import sys

from zeroimpl.tools.doctor.finding import failure
from zeroimpl.tools.doctor.probes import PROBES


def _main(findings_path: str, nvme_path: str, *names: str) -> None:
    """Write a line of JSON for each finding, and one with a probe's name when it has ended."""
    with open(findings_path, "w", buffering=1) as file:
        for name in names:
            try:
                for finding in PROBES[name].check(nvme_path):
                    print(json.dumps(finding), file=file)
            except Exception as error:
                detail = f"{type(error).__name__}: {error}"
                print(json.dumps(failure(name, detail, PROBES[name].remedy)), file=file)
            print(json.dumps(name), file=file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
    os._exit(0)  # A library that is broken may hang as Python shuts down.
