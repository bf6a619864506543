"""Settings that turn every report on, and a way to read what they print."""

import io
from contextlib import contextmanager, redirect_stdout

ON = {"enabled": True}


@contextmanager
def printed():
    """Yields a list that has the lines of the output afterwards."""
    lines = []
    with redirect_stdout(io.StringIO()) as output:
        yield lines
    lines += output.getvalue().splitlines()


def into(folder):
    return {"enabled": True, "output_path": str(folder), "job_name": "job"}


def everything(folder):
    return {
        "steps_per_print": 1,
        "wall_clock_breakdown": True,
        "memory_breakdown": True,
        "csv_monitor": into(folder),
        "comms_logger": {**ON, "verbose": True, "debug": True},
        "flops_profiler": ON,
    }
