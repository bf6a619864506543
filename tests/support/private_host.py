"""A host of the tests' own, in Linux namespaces, whose name resolves to a real interface.

Nothing outside can reach it, and every process on it ends with it. It needs root and iproute2.
"""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from launching import OF_A_JOB, ROOT
from one_host_job import seen_by_ranks

NAME, ADDRESS = "worker", "10.0.0.1"
DEADLINE = 300
PYTHON = shlex.quote(sys.executable)
RUN = f"{PYTHON} -m zeroimpl run"
JOB = shlex.quote(str(ROOT / "tests/support/one_host_job.py"))

_SET_UP = f"""
hostname {NAME}
mount --bind hosts /etc/hosts
ip link add eth0 type veth peer name eth1
ip address add {ADDRESS}/24 dev eth0
for interface in lo eth0 eth1; do ip link set $interface up; done
echo ready
read until_the_pipe_closes
"""


def needs(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


class Host:
    def __init__(self, folder, first_process):
        self.folder = folder
        self._entrance = ["nsenter", f"--target={first_process}", "-n", "-u", "-m", "-p"]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith((*OF_A_JOB, "GLOO_", "NCCL_"))
        }
        self.variables = inherited | {
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "PYTHONPATH": str(ROOT),
            "TMPDIR": str(folder),
            "OMP_NUM_THREADS": "1",
        }

    def start(self, line, folder, **streams):
        """Start a line of shell on the host, with a low soft limit on open files."""
        command = [*self._entrance, f"--wd={folder}", "bash", "-c", f"ulimit -Sn 512; {line}"]
        return subprocess.Popen(command, env=self.variables, **streams)

    def run(self, line, folder=None, status=0):
        """Run a line of shell to its end, and return what it has printed."""
        log = (folder or self.folder) / "output"
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            code = self.start(line, log.parent, **streams).wait(DEADLINE)
        assert code == status, log.read_text()
        return log.read_text()


@contextmanager
def private_host(folder):
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{ADDRESS} {NAME}\n")
    line = 'unshare --net --uts --pid --fork --mount-proc bash -ec "$0"'
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE) | {"stderr": subprocess.STDOUT}
    with subprocess.Popen(["sh", "-c", f"exec {line}", _SET_UP], cwd=folder, **pipes) as holder:
        if (answer := holder.stdout.readline().decode()) != "ready\n":
            pytest.skip(f"needs Linux namespaces, and so root and iproute2: {answer}")
        (first_process,) = psutil.Process(holder.pid).children()
        yield Host(folder, first_process.pid)


def assert_one_closed_job(folder, ranks):
    """Check that `JOB` has run as one job of so many ranks, listening on the loopback only."""
    rest = {"listening": ["127.0.0.1"], "nccl": ["lo", "1"], "files": True}
    assert seen_by_ranks(folder) == [{"place": f"{n} of {ranks}"} | rest for n in range(ranks)]
