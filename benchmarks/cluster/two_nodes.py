"""Two nodes on one machine: two network namespaces, joined by one slow link and to nothing else.

    node 0, 10.0.0.1 [eth0] ---- veth pair, a token bucket each way ---- [eth0] 10.0.0.2, node 1

Ranks of one node talk over its own loopback, at full speed. It needs Linux, iproute2 and root.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness.launch import ROOT

ADDRESSES = ("10.0.0.1", "10.0.0.2")
INTERFACE = "eth0"
NODES = (0, 1)

_UNUSED_MAC = "02:00:00:00:00:00"
_LAUNCHER_VARIABLES = (
    *("GLOO_", "GROUP_", "LOCAL_", "MASTER_", "NCCL_"),
    *("OMPI_", "PET_", "PMI", "RANK", "SLURM_"),
)


class NoNamespaces(Exception):
    """This machine, or this user, cannot make the nodes."""


class TwoNodes:
    """Owns the namespaces and the processes started in them. `two_nodes` makes and ends it."""

    def __init__(self, stack: ExitStack, rate: float) -> None:
        self._stack = stack
        self.names = [f"zeroimpl-{os.getpid()}-{secrets.token_hex(4)}-{node}" for node in NODES]
        for name in self.names:
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        self._ip(0, f"link add {INTERFACE} type veth peer name {INTERFACE} netns {self.names[1]}")
        bucket = f"tbf rate {rate * 1e9:.0f}bit burst 256kb latency 100ms"
        for node in NODES:
            self._ip(node, f"address add {ADDRESSES[node]}/24 dev {INTERFACE}")
            self._ip(node, f"link set {INTERFACE} up")
            self._ip(node, "link set lo up")
            _run("tc", "-n", self.names[node], *f"qdisc add dev {INTERFACE} root {bucket}".split())

    def start(
        self, node: int, command: Sequence[str], log: Path, **variables: str
    ) -> subprocess.Popen[bytes]:
        """Start a command on a node, in the log's folder. It is killed if it outlasts the nodes."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
        own = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*self.entrance(node), *command],
                cwd=log.parent,
                env=inherited | own | {"TMPDIR": str(log.parent)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._stack.callback(_end, process)
        return process

    def launch(
        self, arguments: Sequence[str], folder: Path, **variables: str
    ) -> list[subprocess.Popen[bytes]]:
        """Call `zeroimpl run` on each node, for two ranks there. Node N logs to FOLDER/nodeN."""
        return [
            self.start(node, [*launcher(node), *arguments], folder / f"node{node}", **variables)
            for node in NODES
        ]

    def entrance(self, node: int) -> list[str]:
        """The prefix that makes a command run on a node."""
        return [_program("ip"), "netns", "exec", self.names[node]]

    def bytes_crossed(self) -> int:
        """The bytes on the link in both directions, with the headers of Ethernet, IP and TCP."""
        (link,) = json.loads(self._ip(0, f"-json -statistics link show {INTERFACE}"))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]

    def cut(self, *, silently: bool = True) -> None:
        """Lose every packet on its way, as a dead switch does, or take node 1's interface down."""
        if not silently:
            self._ip(1, f"link set {INTERFACE} down")
            return
        for node in NODES:
            self._ip(
                node,
                f"neighbour replace {ADDRESSES[1 - node]} lladdr {_UNUSED_MAC} dev {INTERFACE}",
            )

    def _ip(self, node: int, words: str) -> str:
        return _run("ip", "-n", self.names[node], *words.split())


@contextmanager
def two_nodes(rate: float = 1.0) -> Iterator[TwoNodes]:
    """The link carries `rate` Gbit/s each way. The nodes and their commands end with the block."""
    with ExitStack() as stack:
        try:
            nodes = TwoNodes(stack, rate)
        except OSError as error:
            raise NoNamespaces(
                "Two nodes need network namespaces, veth and tbf, and so Linux, the package "
                f"iproute2 and root; in a container, also --privileged. ({error})"
            ) from None
        yield nodes


def launcher(node: int, master: str = ADDRESSES[0]) -> list[str]:
    flags = f"--nnodes 2 --node_rank {node} --master_addr {master} --nproc-per-node 2"
    return [sys.executable, "-m", "zeroimpl", "run", *flags.split()]


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # A launcher's ranks die with it.
        process.wait()


def _program(name: str) -> str:
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return path
    raise OSError(f"there is no `{name}`")


def _run(name: str, *arguments: str) -> str:
    result = subprocess.run([_program(name), *arguments], capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"`{name} {' '.join(arguments)}`: {result.stderr.strip()}")
    return result.stdout
