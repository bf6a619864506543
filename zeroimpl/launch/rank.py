"""The first moments of a rank's process, before it becomes the script.

The agent runs this file by its path, without site-packages, so it has only the standard library.
"""

import ctypes
import json
import os
import signal
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def become(head: list[str], arguments: list[str], local_rank_argument: bool) -> NoReturn:
    """Replace this process with the script, which then runs exactly as it would by hand."""
    for deepspeeds, torchruns in [
        ("LOCAL_SIZE", "LOCAL_WORLD_SIZE"),
        ("CROSS_RANK", "GROUP_RANK"),
        ("CROSS_SIZE", "GROUP_WORLD_SIZE"),
    ]:
        if torchruns in os.environ:
            os.environ[deepspeeds] = os.environ[torchruns]
    added = [f"--local_rank={os.environ['LOCAL_RANK']}"] if local_rank_argument else []
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(head[0], [*head, *added, *arguments])
    except OSError as error:
        print(f"zeroimpl run: cannot run {head[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(126)


def die_with(agent: int) -> None:
    """A rank has a session of its own, so it would outlive a killed agent and keep its GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != agent:
        sys.exit(1)


def _main(index: str, encoded: str, *arguments: str) -> NoReturn:
    settings = json.loads(encoded)
    die_with(settings["agent"])
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"][int(index)])
    become(settings["head"], list(arguments), settings["local_rank_argument"])


if __name__ == "__main__":
    _main(*sys.argv[1:])
