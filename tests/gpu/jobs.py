"""Running job.py in whole interpreters, whose exits are what a user's would be."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from layouts import ON_A_CARD

SCRIPT = Path(__file__).with_name("job.py")


def under_the_launcher(world, ending, folder, seconds):
    """The launcher's exit status, and all output."""
    launcher = ["-m", "zeroimpl", "run", f"--nproc-per-node={world.size}"]
    ((status, output),) = _run([{}], [*launcher, *_script(world, ending)], folder, seconds)
    return status, output


def by_hand(world, ending, folder, seconds):
    """Each rank's exit status and output. No launcher is there to end the survivors."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world.size))
    ranks = [job | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(world.size)]
    return _run(ranks, _script(world, ending), folder, seconds)


def _script(world, ending):
    return [SCRIPT, world.backend if ON_A_CARD else "simulated", ending]


def _run(variables, arguments, folder, seconds):
    path = os.pathsep.join(
        filter(None, [str(SCRIPT.parents[1] / "support"), os.environ.get("PYTHONPATH")])
    )
    common = os.environ | {"PYTHONPATH": path, "PYTHONFAULTHANDLER": "1", "OMP_NUM_THREADS": "1"}
    logs = [folder / f"{index}.log" for index in range(len(variables))]
    deadline, processes = time.monotonic() + seconds, []
    with ExitStack() as stack:
        for log, own in zip(logs, variables, strict=True):
            file = stack.enter_context(log.open("w"))
            command = [sys.executable, *arguments]
            processes.append(subprocess.Popen(command, env=common | own, stdout=file, stderr=file))
            stack.callback(processes[-1].kill)
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(deadline - time.monotonic())
        if hung := [process for process in processes if process.poll() is None]:
            for process in hung:
                process.send_signal(signal.SIGABRT)  # It prints its stacks.
            time.sleep(1)
    outputs = [log.read_text(errors="replace") for log in logs]
    assert not hung, "\n".join([*outputs, f"{len(hung)} still ran after {seconds:.0f} s"])
    return [(process.wait(), output) for process, output in zip(processes, outputs, strict=True)]
