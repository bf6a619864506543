"""The first code that runs in a rank's process. It prepares the process and executes the script.

The agent runs this file by its path and without site-packages, so it may import only the standard
library.
"""

import ctypes
import json
import os
import signal
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_VARIABLES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
}


def exec_script(head: list[str], arguments: list[str], local_rank_argument: bool) -> NoReturn:
    """Add DeepSpeed's variables and replace this process with the script, leaving no wrapper."""
    for deepspeed_name, torchrun_name in _VARIABLES.items():
        if torchrun_name in os.environ:
            os.environ[deepspeed_name] = os.environ[torchrun_name]
    added = [f"--local_rank={os.environ['LOCAL_RANK']}"] if local_rank_argument else []
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(head[0], [*head, *added, *arguments])
    except OSError as error:
        print(f"zeroimpl run: cannot run {head[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(126)


def die_with(agent: int) -> None:
    """Have Linux kill this process when `agent`, its parent, dies.

    A rank runs in a session of its own, so it would otherwise outlive a killed agent and keep its
    GPU.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != agent:
        sys.exit(1)


def _main(index: str, encoded: str, *arguments: str) -> NoReturn:
    settings = json.loads(encoded)
    die_with(settings["agent"])
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"][int(index)])
    exec_script(settings["head"], list(arguments), settings["local_rank_argument"])


if __name__ == "__main__":
    _main(*sys.argv[1:])
