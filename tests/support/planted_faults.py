"""`zeroimpl doctor --self-test`, made short, with a fault on one rank.

python planted_faults.py FAULT RANK [the doctor's flags]
"""

import os
import signal
import sys
import time
from unittest import mock

from zeroimpl import cli, cluster
from zeroimpl.tools.doctor import parity, speeds


def shortened():
    return [
        mock.patch.object(speeds, "SECONDS", 0.01),
        mock.patch.object(speeds, "_FILE_BYTES", 0),
        mock.patch.object(speeds, "_CPU_BYTES", 2**21),
    ]


def in_training(action):
    """It happens in a forward of the engine's, while the peers wait for this rank."""
    loss = parity._loss

    def faulty(model, *arguments):
        factor = action() if isinstance(model, parity.ZeroEngine) else None
        return loss(model, *arguments) * (factor or 1)

    return mock.patch.object(parity, "_loss", faulty)


def run_out_of_memory():
    raise MemoryError("tried to allocate 2 GiB")


def stuck_in_the_driver():
    time.sleep(600)


FAULTS = {
    "none": lambda: None,
    "wrong": lambda: 1.01,
    "raise": run_out_of_memory,
    "hang": stuck_in_the_driver,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def main(fault, rank, *flags):
    task = cluster.this_task()
    if rank in ("all", os.environ.get("RANK", str(task.rank if task else 0))):
        in_training(FAULTS[fault]).start()
    for patch in [*shortened(), mock.patch.object(parity, "CASES", parity.CASES[-1:])]:
        patch.start()
    return cli.main(["doctor", "--self-test", *flags])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
