"""Invented traces, for what a real one cannot have: exact times, a GPU, or 64 ranks.

Each unit computes for 1 ms. A transfer ends `link` microseconds after its last launch.
"""

import json
from collections import deque
from contextlib import contextmanager
from functools import reduce

from zeroimpl.cli import main
from zeroimpl.config import load_config
from zeroimpl.tools.report import remedies
from zeroimpl.tools.report.steps import Run
from zeroimpl.tools.report.trace import read_trace

NUMEL = 2**21
_BLOCKS = {"zero_optimization", "zeroimpl", "fp16", "bf16", "torch_autocast", "aio"}


def invent(
    zero=None, *, ranks=2, nodes=1, units=6, steps=2, accumulation=1, device="cpu", **timing
):
    config = load_config({"zero_optimization": {"stage": 3} | (zero or {})})
    job = _Job(config.zero_optimization, ranks, [f"h.{n}" for n in range(units)], **timing)
    for number in range(steps):
        job.step(number, accumulation)
    facts = {
        "version": 1,
        "device": device,
        "nodes": [rank * nodes // ranks for rank in range(ranks)],
        "shard_groups": [list(range(at, at + job.shards)) for at in range(0, ranks, job.shards)],
        "accumulation": accumulation,
        "config": config.model_dump(mode="json", include=_BLOCKS),
        "units": [job.describe(name) for name in job.names],
    }
    return {"zeroimpl": facts, "traceEvents": job.events}


class _Job:
    def __init__(self, zero, ranks, names, link=None, extra=None, votes=0):
        """`link` is by kind of transfer. `extra(step, rank, activity)` is added to some work."""
        self.zero, self.names, self.events, self.clocks = zero, names, [], [0.0] * ranks
        self.shards = zero.mics_shard_size or ranks if zero.stage else 1
        self.link, self.extra, self.votes = link or {}, extra or (lambda *_: 0), votes
        self.store = {"none": "device", "cpu": "host", "nvme": "disk"}[
            zero.offload_optimizer.device
        ]

    def describe(self, name):
        return {
            "name": name,
            "dtype": "float32",
            "itemsize": 4,
            "trainable": True,
            "tied": False,
            "persistent": self.zero.stage < 3,
            "shard_numel": NUMEL // self.shards,
            "stores": {"weights": "device", "gradients": self.store, "optimizer": self.store},
            "parameters": [{"name": f"{name}.weight", "shape": [NUMEL], "offset": 0}],
        }

    def step(self, number, accumulation):
        self.number = number
        for _ in range(accumulation):
            self.work("outside", 10)
            self.one_pass("forward", self.names)
            self.one_pass("backward", self.names[::-1])
        with self.span("phase", "step"):
            self.vote()
            for name in self.names:
                if self.store != "device":
                    self.wait(self.launch("read" if self.store == "disk" else "copy", "state"))
                with self.span("update", name):
                    self.work("update", 20)

    def one_pass(self, kind, names):
        with self.span("phase", kind):
            for _ in range(1 + self.votes):
                self.vote()
            ahead = self.zero.overlap_comm and self.zero.prefetch_bucket_size != 0
            to_gather, gathers, reduction = deque(names * (self.zero.stage == 3)), deque(), None
            for depth, name in enumerate(names):
                with self.span(kind, name):
                    while to_gather and len(gathers) < 1 + ahead:
                        gathers.append(self.launch("gather", to_gather.popleft()))
                    self.wait(gathers.popleft() if gathers else None)
                    self.work(kind, 1000)
                    self.sample(depth if kind == "forward" else len(names) - depth)
                    if kind == "backward":
                        self.wait(reduction)
                        reduction = self.launch("reduce", name)
            self.wait(reduction)
            self.vote()

    @contextmanager
    def span(self, kind, name, **details):
        starts = self.clocks
        yield
        self.record(kind, name, starts, details)

    def record(self, kind, name, starts, details):
        for rank, (start, end) in enumerate(zip(starts, self.clocks, strict=True)):
            place = {"ph": "X", "pid": rank, "ts": start, "dur": end - start}
            self.events.append(place | {"cat": kind, "name": name, "args": details})

    def work(self, activity, length):
        more = (self.extra(self.number, rank, activity) for rank in range(len(self.clocks)))
        self.clocks = [now + length + extra for now, extra in zip(self.clocks, more, strict=True)]

    def launch(self, kind, name):
        starts = self.clocks
        with self.span("launch", name, cause=kind):
            self.work("launch", 1)
        return kind, name, starts

    def wait(self, transfer):
        if transfer is None:
            return
        kind, name, starts = transfer
        ready = starts if kind in ("read", "copy") else [max(starts)] * len(starts)
        with self.span("wait", name, cause=kind):
            ends = zip(self.clocks, ready, strict=True)
            self.clocks = [max(now + 1, at + self.link.get(kind, 0)) for now, at in ends]
        self.record(kind, name, starts, {"bytes": 4 * NUMEL - 4 * NUMEL // len(starts)})

    def vote(self):
        with self.span("wait", "all ranks", cause="vote"):
            self.clocks = [max(self.clocks) + self.link.get("vote", 1)] * len(self.clocks)

    def sample(self, depth):
        whole = 4 * NUMEL * len(self.names)
        levels = {
            "weights": whole // (self.shards if self.zero.stage == 3 else 1),
            "gradients": whole // (self.shards if self.zero.stage >= 2 else 1),
            "optimizer": 2 * whole // self.shards * (self.store == "device"),
            "activations": depth * 10**6,
        }
        for rank, now in enumerate(self.clocks):
            self.events.append(
                {"ph": "C", "name": "memory", "pid": rank, "ts": now, "args": levels}
            )


def invent_overlapped(zero=None, top=None, *, device="cuda", steps=3, early=None, **worker):
    """One rank and 4 units. The update of each takes 3 ms behind a forward of 1 ms a unit.

    `early` is the fate of 0.5 ms of work on each during backward. `worker` may have an `obstacle`,
    the microseconds for which each tile `reads`, and whether the `script_waits` after each step.
    """
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}} | (zero or {})
    trace = invent(zero, ranks=1, units=4, steps=0, device=device)
    config = load_config({"zero_optimization": zero} | (top or {}))
    trace["zeroimpl"]["config"] = config.model_dump(mode="json", include=_BLOCKS)
    trace["zeroimpl"]["spare_bytes_for_all"] = 4 * 14 * NUMEL
    job = _Job(config.zero_optimization, 1, [f"h.{n}" for n in range(4)])
    job.number, ready = 0, {}

    def of_worker(kind, name, start, length, **details):
        place = {"ph": "X", "pid": 0, "ts": start, "dur": length}
        job.events.append(place | {"cat": kind, "name": name, "args": details})

    def wait_for(*names):
        for name in (name for name in names if ready.get(name, 0) > job.clocks[0]):
            with job.span("wait", name, cause="update"):
                job.clocks = [ready[name]]

    for _ in range(steps):
        wait_for(*job.names * worker.get("script_waits", False))
        with job.span("phase", "forward"):
            for name in job.names:
                wait_for(name)
                job.work("forward", 1000)
        with job.span("phase", "backward"):
            for name in job.names[::-1]:
                if early:
                    fate = {"early": True, "wasted": early == "wasted"}
                    of_worker("overlapped", name, job.clocks[0], 500, **fate)
                job.work("backward", 2000)
        with job.span("phase", "step"):
            job.work("update", 10)
        for number, name in enumerate(job.names):
            start = job.clocks[0] + 3000 * number
            of_worker("overlapped", name, start, 3000, obstacle=worker.get("obstacle", ""))
            if waited := worker.get("reads"):
                of_worker("read", "masters", start, waited, overlapped=True, waited=waited, bytes=7)
            ready[name] = start + 3000
    wait_for(*job.names)
    return trace | {"traceEvents": job.events}


def report(folder, *traces, options=(), name="report.html"):
    """Run the command on paths or invented traces, and return the file that it wrote."""
    paths = [saved(folder / f"{n}.json", one) for n, one in zip("ab", traces, strict=False)]
    assert main(["report", *map(str, paths), "-o", str(folder / name), *options]) == 0
    return folder / name


def saved(path, trace):
    if not isinstance(trace, dict):
        return trace
    path.write_text(json.dumps(trace))
    return path


def run_of(folder, trace):
    return Run(read_trace(saved(folder / "run.json", trace), "run.json"))


def changes_of(helps):
    return {key.removeprefix(remedies.ZERO): v for one in helps for key, v in one.changes.items()}


def applied(config, changes):
    for key, value in changes.items():
        *blocks, last = key.split(".")
        reduce(lambda block, name: block.setdefault(name, {}), blocks, config)[last] = value
    return config
