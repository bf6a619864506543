"""A process may exit with a swap file open and transfers in flight."""

import os
import subprocess
import sys

from paths import ROOT
from swapping import linux_only

pytestmark = linux_only

CARELESS = """
import atexit, os, sys, threading
atexit.register(lambda: os.getpid() == parent and print(all(r.done() for r in requests)))
from zeroimpl.aio import SwapFile, aligned_buffer
from zeroimpl.config.offload import Aio

parent, file = os.getpid(), SwapFile(sys.argv[1], Aio(block_size=4096))
if (child := os.fork()) == 0:
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

requests = [file.write(index * 2**20, aligned_buffer(2**20)) for index in range(8)]
threading.Thread(target=requests[-1].wait, daemon=True).start()
"""


def test_parent_and_child_may_exit_without_closing(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", CARELESS, tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout) == (0, "7\nTrue\n"), result.stderr
    assert "Traceback" not in result.stderr and not os.listdir(tmp_path)
