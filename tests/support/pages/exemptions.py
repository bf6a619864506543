"""The commands that do not run as their pages show them, by the words that they begin with.

Each entry says what happens instead, and why. An entry that no page needs any more fails a test.
"""

from typing import NamedTuple


class Checked(NamedTuple):
    """The command does not run, but is handed to a function of checks.py."""

    check: str
    reason: str

    def instead(self, command):
        return f"python -m pages.checks {self.check} {command}"


class Smaller(NamedTuple):
    """The command runs, with some words replaced."""

    old: str
    new: str
    reason: str

    def instead(self, command):
        assert self.old in command, f"exemptions.py replaces {self.old!r}, which is not here"
        return command.replace(self.old, self.new)


_ONE_BLOCK = Smaller("llama-70b", "one-block", "the page has run the whole model once")

EXEMPT = {
    "python -m benchmarks": Checked("parser", "takes minutes, gigabytes, DeepSpeed or a GPU"),
    "python -m tests.support.from_deepspeed.make": Checked("parser", "needs DeepSpeed"),
    "python -m tests.support.from_deepspeed.make_experts": Checked("parser", "needs DeepSpeed"),
    "zeroimpl run --hostfile hosts --no_ssh": Checked("plan", "needs a second host"),
    "zeroimpl run --nnodes 2": Checked("plan", "needs a second host"),
    "zeroimpl run --nproc-per-node 2 --module zeroimpl doctor --self-test --save-rates": Checked(
        "plan", "takes a minute; test_estimate_time.py measures rates"
    ),
    "zeroimpl estimate ./llama-70b --gpus 2": _ONE_BLOCK,
    "zeroimpl estimate ./llama-70b --cpu-ranks 2": _ONE_BLOCK,
    "zeroimpl estimate ./llama-70b --gpus 32 --sequence-length": _ONE_BLOCK,
    "zeroimpl estimate ./llama-8b": Smaller("llama-8b --gpus 8", "one-block", "is slow"),
    "zeroimpl tune-nvme": Smaller("1G --seconds 60", "16M --seconds 0.2", "takes a minute"),
    "make demo": Checked("make", "installs; test_demo.py runs its script"),
    "make gpu-wheels": Checked("make", "downloads"),
    "make gpu": Checked("make", "needs a GPU; test_gpu_rehearsal.py rehearses it"),
    "make gpu-test": Checked("make", "needs a GPU; test_gpu_rehearsal.py rehearses it"),
    "make gpu-bench": Checked("make", "needs a GPU; test_gpu_rehearsal.py rehearses it"),
    "pytest": Checked("collect", "the suite runs these tests itself"),
    "pip install": Checked("pip", "installs; test_packaging.py does it"),
    "sudo apt-get install": Checked("apt", "installs; .ci/run does it"),
}


def exemption(command):
    """Return the command's key in EXEMPT, or None if it runs as it is."""
    words = command.split()
    return next((key for key in EXEMPT if words[: len(key.split())] == key.split()), None)
