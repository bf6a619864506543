"""The commands that do not run as their pages show them, by the words that they begin with.

Each names a check in checks.py and gives a reason. One that no page has any more is an error.
"""

from typing import NamedTuple


class Checked(NamedTuple):
    check: str
    reason: str

    def instead(self, command):
        return f"python -m pages.checks {self.check} {command}"


class Smaller(NamedTuple):
    """It does run, with some words replaced."""

    old: str
    new: str
    reason: str

    def instead(self, command):
        assert self.old in command, f"exemptions.py replaces {self.old!r}, which is not here"
        return command.replace(self.old, self.new)


_BENCHMARKS = """aio checkpoint cluster convergence drop_in host_time kernel nvme overhead
race scaling soak train"""

EXEMPT = {
    **{
        f"python -m benchmarks.{name}": Checked("parser", "takes minutes, gigabytes or DeepSpeed")
        for name in _BENCHMARKS.split()
    },
    "python -m benchmarks.planning": Checked("module", "takes a minute"),
    "python -m benchmarks.tracing": Checked("module", "takes a minute"),
    "python -m benchmarks.kernel_gpu": Checked("parser", "needs a GPU"),
    "python -m tests.support.from_deepspeed.make": Checked("parser", "needs DeepSpeed"),
    "zeroimpl run --hostfile hosts --no_ssh": Checked("plan", "needs a second host"),
    "zeroimpl run --nnodes 2": Checked("plan", "needs a second host"),
    "zeroimpl tune-nvme": Smaller("1G --seconds 60", "16M --seconds 0.2", "takes a minute"),
    "make gpu-wheels": Checked("make", "downloads"),
    "make gpu": Checked("make", "needs a GPU; test_gpu_rehearsal.py rehearses it"),
    "make gpu-test": Checked("make", "needs a GPU; test_gpu_rehearsal.py rehearses it"),
    "make gpu-bench": Checked("make", "needs a GPU; test_gpu_rehearsal.py rehearses it"),
    "pytest": Checked("collect", "the suite runs these tests itself"),
    "pip install": Checked("pip", "installs; test_packaging.py does it"),
    "sudo apt-get install": Checked("apt", "installs; .ci/run does it"),
}


def exemption(command):
    """The key in EXEMPT, or None."""
    words = command.split()
    return next((key for key in EXEMPT if words[: len(key.split())] == key.split()), None)
