"""What `ssh` runs on each host: it reads the job from standard input, and then signals."""

import json
import logging
import os
import signal
import sys
import threading
from typing import BinaryIO

from zeroimpl.launch.agent import run_here
from zeroimpl.launch.job import Job, LaunchError, exit_status, start_logging
from zeroimpl.launch.signals import kill_ranks


def main() -> int:
    line = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that no rank reads from the line
    order = json.loads(line.readline())
    os.environ.update(order["variables"])
    job = Job(**order["job"])
    start_logging(job.log_level, prefix=f"zeroimpl run on {order['host']}")
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # There is no rank yet to pass them to.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_obey, args=(line,), daemon=True).start()
    try:
        return run_here(job)
    except (LaunchError, OSError) as error:
        logging.getLogger("zeroimpl.launch").critical("%s", error)
        return 1


def _obey(line: BinaryIO) -> None:
    for number in map(int, line):
        if number == signal.SIGKILL:
            kill_ranks()
            os._exit(exit_status(-number))
        os.kill(os.getpid(), number)
    os.kill(os.getpid(), signal.SIGTERM)  # The connection is lost, or the launcher was killed.


if __name__ == "__main__":
    sys.exit(main())
