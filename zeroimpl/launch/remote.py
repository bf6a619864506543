"""The program that `ssh` starts on each host, which runs that host's agent.

Its standard input brings the job as one line of JSON, and then a line for each signal.
"""

import json
import os
import signal
import sys
import threading
from typing import BinaryIO

from zeroimpl.launch.agent import run_here
from zeroimpl.launch.job import Job, LaunchError, exit_status, logger, start_logging
from zeroimpl.launch.signals import kill_ranks


def main() -> int:
    connection = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that no rank reads from the connection
    message = json.loads(connection.readline())
    os.environ.update(message["variables"])
    job = Job(**message["job"])
    start_logging(job.log_level, prefix=f"zeroimpl run on {message['host']}")
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # There is no rank yet to pass them to.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_forward_signals, args=(connection,), daemon=True).start()
    try:
        return run_here(job)
    except (LaunchError, OSError) as error:
        logger.critical("%s", error)
        return 1


def _forward_signals(connection: BinaryIO) -> None:
    """Raise in this process each signal that the launcher sends, for `SignalRelay` to pass on."""
    for number in map(int, connection):
        if number == signal.SIGKILL:
            kill_ranks()
            os._exit(exit_status(-number))
        os.kill(os.getpid(), number)
    os.kill(os.getpid(), signal.SIGTERM)  # The connection is lost, or the launcher was killed.


if __name__ == "__main__":
    sys.exit(main())
