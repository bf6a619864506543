"""A rank's side of a race: train one workload with one contestant, and measure each step."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness.launch import ROOT, Job
from benchmarks.harness.rank import peak_rss
from benchmarks.training.candidates import CANDIDATES
from benchmarks.training.contestants import CONTESTANTS, Contestant, Step
from benchmarks.training.probes import PROBES
from benchmarks.training.workloads import WORKLOADS, Workload

ALL_CONTESTANTS = CONTESTANTS | CANDIDATES | PROBES


class GatheredShare:
    """Measures the share of the weights that a rank holds whole, to tell who really releases them.

    For zeroimpl this is the peak, which its counters give. The other libraries have no such
    counter, so a hook inspects their parameters at the end of the second step's first forward.
    """

    def __init__(
        self, model: nn.Module, step: Step, contestant: Contestant, workload: Workload
    ) -> None:
        self._workload = workload
        self._step: Any = step
        self._contestant = contestant
        self._shares: list[float] = []
        if contestant.package != "zeroimpl":
            self._hook = model.register_forward_hook(self._inspect)

    def _inspect(self, model: nn.Module, *_: object) -> None:
        sizes = [(getattr(p, "ds_numel", p.numel()), _is_whole(p)) for p in model.parameters()]
        self._shares.append(sum(n for n, whole in sizes if whole) / sum(n for n, _ in sizes))
        # DeepSpeed learns in its first step what to keep.
        if len(self._shares) > self._workload.accumulation:
            self._hook.remove()

    def share(self) -> float:
        if self._contestant.package != "zeroimpl":
            return self._shares[-1]
        engine = self._step.engine
        units = engine.plan.units
        persistent = sum(unit.numel for unit in units if unit.persistent)
        held = persistent + engine.stats().peak_live_parameters
        return min(held / sum(unit.numel for unit in units), 1.0)  # buffers are padded

    def checked_share(self) -> float:
        """Return the share, or raise if a contestant that must release weights held too many."""
        share, limit = self.share(), self._workload.max_gathered
        if self._contestant.releases and share > limit:
            raise RuntimeError(
                f"{self._contestant.title} held {share:.0%} of the weights at once, "
                f"and must release all but {limit:.0%}"
            )
        return share


def _is_whole(parameter: Any) -> bool:
    if hasattr(parameter, "ds_status"):
        return parameter.ds_status.name != "NOT_AVAILABLE"
    return not hasattr(parameter, "placements")  # FSDP2's shards are DTensors


def training_job(contestant: str, workload: str, steps: int, device: str = "cpu") -> Job:
    return Job(f"{__name__}:train", [contestant, workload, steps, device])


def train(name: str, workload: str, steps: int, device: str) -> dict[str, Any]:
    contestant, where = ALL_CONTESTANTS[name], "cuda" if device == "cuda" else "cpu"
    with simulation(device, contestant):
        return _measure(contestant, WORKLOADS[workload], steps, where)


def simulation(device: str, contestant: Contestant) -> AbstractContextManager[Any]:
    """Only zeroimpl can run on the simulated device. In a rehearsal, its peers run on the CPU."""
    if device != "simulated" or contestant.package != "zeroimpl":
        return nullcontext()
    sys.path.append(str(ROOT / "tests/support"))
    from simulated import simulated

    return simulated()


def _measure(contestant: Contestant, workload: Workload, steps: int, device: str) -> dict[str, Any]:
    """Steps run back to back: a barrier between them would let deferred work finish untimed."""
    batches = [batch.to(device) for batch in workload.batches(dist.get_rank(), steps)]
    model = workload.model(device)
    step = contestant.prepare(model, workload)
    gathered = GatheredShare(model, step, contestant, workload)
    setup_peak_bytes = peak_rss()
    if device == "cuda":  # The whole model was built there, which must not count as the peak.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    dist.barrier()

    seconds, losses = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
        print(f"step {len(losses)}: loss {losses[-1]:.4f}, {seconds[-1]:.3f} s")
    return {
        "gathered": gathered.checked_share(),
        "seconds": seconds,
        "losses": losses,
        "peak_bytes": peak_rss(),
        "setup_peak_bytes": setup_peak_bytes,
        "peak_device_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else 0,
    }
