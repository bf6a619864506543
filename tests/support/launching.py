"""Running the `zeroimpl` command as a process, without the cost of importing torch each time."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
from ranks import TIMEOUT, _context

from zeroimpl.cli import main

ROOT = Path(__file__).resolve().parents[2]
OF_A_JOB = ("RANK", "LOCAL_", "WORLD_", "MASTER_", "PET_", "SLURM_", "OMPI_", "PMI", "OMP_NUM")
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}

# Each rank's script begins with this. `note` leaves a file, which appears whole or not at all.
PRELUDE = """
import json, os, signal, sys, time
rank = int(os.environ["RANK"])
def note(name, value=None):
    with open(f".{name}{rank}", "w") as file:
        json.dump(value, file)
    os.rename(file.name, f"{name}{rank}")
def await_note(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""
REPORT = PRELUDE + 'note("seen", {"argv": sys.argv, **os.environ})\n'


class Command:
    """One `zeroimpl` command, running in a child process, with its output in a log."""

    def __init__(self, folder, arguments, variables):
        self._log = folder / f"log{time.monotonic_ns()}"
        self._log.touch()
        self.process = _context.Process(target=_main, args=(self._log, arguments, variables))
        self.process.start()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def signal(self, number):
        os.kill(self.process.pid, number)

    def wait(self):
        self.process.join(TIMEOUT)
        assert self.process.exitcode is not None, self.output
        return self.process.exitcode


class Bench:
    """A folder in which commands run. Their ranks report back in small JSON files, or notes."""

    def __init__(self, folder):
        self.folder, self.commands = folder, []

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def start(self, flags, *arguments, **variables):
        return self.start_verb("run", *flags.split(), *arguments, **variables)

    def start_verb(self, *words, **variables):
        self.commands.append(Command(self.folder, words, variables))
        return self.commands[-1]

    def run(self, flags, *arguments, status=0, **variables):
        command = self.start(flags, *arguments, **variables)
        assert command.wait() == status, command.output
        assert "launch/agent.py" not in command.output  # no traceback of the launcher's
        return command.output

    def notes(self, name, count):
        """Wait for a note from each rank."""
        paths = [self.folder / f"{name}{rank}" for rank in range(count)]

        def done():
            return all(path.exists() for path in paths)

        until(lambda: done() or not any(one.process.is_alive() for one in self.commands))
        assert done(), [command.output for command in self.commands]
        return [json.loads(path.read_text()) for path in paths]

    def close(self):
        for command in self.commands:
            command.process.kill()
            command.process.join()


def srun(rank=17, size=20, local=1, node=2, per_node="8(x2),4", nodes="gpu[08-09,11]"):
    """Return the variables that `srun` gives a task."""
    step = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local), "SLURM_NODEID": str(node)}
    step |= {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_TASKS_PER_NODE": per_node}
    step |= {"SLURM_STEP_NODELIST": nodes}
    return BATCH_SCRIPT | {"SLURM_STEP_ID": "0"} | step


def open_mpi(*values):
    """Return the variables that Open MPI gives a task."""
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return {f"OMPI_COMM_WORLD_{n}": str(v) for n, v in zip(names, values, strict=True)}


def until(condition):
    """Wait for `condition()` to be true."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def reserved_port():
    with socket.socket() as reservation:  # Bound but not listening, it keeps others off the port.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def _main(log, arguments, variables):
    os.chdir(log.parent)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    for name in [name for name in os.environ if name.startswith((*OF_A_JOB, "NCCL_"))]:
        del os.environ[name]
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    home = {"HOME": str(log.parent), "TMPDIR": str(log.parent)}
    os.environ.update({"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **home, **variables})
    sys.exit(main(arguments))
