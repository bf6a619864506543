"""What traces cost: steps of GPT-2's skeleton with no timeline at all, with one, and recorded."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import zeroimpl
from benchmarks import report
from benchmarks.contestants import engine_config
from benchmarks.workloads import WORKLOADS
from zeroimpl.distributed.context import CommContext
from zeroimpl.metrics.timeline import UNWATCHED, Timeline
from zeroimpl.testing import run

ROUNDS, STEPS = 40, 4


def without_timeline(stack: ExitStack) -> None:
    stand_ins = {
        (Timeline, "is_watched"): False,
        (Timeline, "span"): lambda *_: UNWATCHED,
        (Timeline, "wait"): lambda *args: args[-1](),
        (CommContext, "launch"): lambda _mesh, _kind, _name, _sent, collective, *args: collective(
            *args
        ),
    }
    for (owner, name), value in stand_ins.items():
        stack.enter_context(mock.patch.object(owner, name, value))


def measure(folder: str) -> dict[str, list[float]]:
    workload = WORKLOADS["skeleton"]
    engine = zeroimpl.ZeroEngine(workload.model(), engine_config(workload, stage=3))
    modes = {
        "No timeline": without_timeline,
        "Tracing off": lambda stack: None,
        "Tracing on": lambda stack: stack.enter_context(engine.trace(Path(folder, "trace.json"))),
    }
    seconds: dict[str, list[float]] = {name: [] for name in modes}
    for _ in range(ROUNDS):
        for name, enter in modes.items():
            with ExitStack() as stack:
                enter(stack)
                for number, batch in enumerate(workload.batches(dist.get_rank(), STEPS)):
                    start = time.perf_counter()
                    engine.backward(workload.loss(engine, batch))
                    engine.step()
                    seconds[name] += [time.perf_counter() - start] if number else []
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds = run(measure, 2, folder, timeout=600)[0]
    rows = [["", "Step (ms)", "Spread (ms)"]]
    for name, values in seconds.items():
        low, median, high = (1e3 * each for each in statistics.quantiles(values, n=4))
        rows.append([name, f"{median:.1f}", f"{low:.1f}-{high:.1f}"])
    print(report.markdown(rows))


if __name__ == "__main__":
    main()
