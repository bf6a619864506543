"""What the GPU benchmark runs, in which order, and the ratios that it is judged by."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks import report
from benchmarks.launch import Rig


@dataclass(frozen=True)
class Race:
    workload: str
    rig: Rig
    warmup: int
    steps: int
    seconds: float  # the most that one contestant may take, so that a hang leaves time for others


class Entry(NamedTuple):
    race: str
    contestant: str

    def __str__(self) -> str:
        return f"{self.race}/{self.contestant}"


class Bar(NamedTuple):
    """zeroimpl's speed, over that of the fastest rival that has finished."""

    title: str
    entry: Entry
    rivals: tuple[str, ...]
    least: float


# What the bars need comes first, since the time may run out. Each race opens with zeroimpl.
ORDER = [
    Entry("1b", "zeroimpl"),
    Entry("1b", "pytorch"),
    Entry("1b", "zeroimpl-stock"),
    Entry("3b", "zeroimpl-host"),
    Entry("3b", "deepspeed-gpu-host"),
    Entry("1b", "deepspeed-gpu"),
    Entry("1b", "fsdp2-gpu"),
    Entry("1b", "pytorch-autocast"),
    Entry("3b", "deepspeed-reflow"),
    Entry("shared", "zeroimpl"),
    Entry("3b", "fsdp2-gpu-host"),
    Entry("shared", "pytorch"),
]

_PLAIN = ("pytorch", "pytorch-autocast")
BARS = [
    Bar("Stage 3 of a 1B Llama over plain PyTorch", Entry("1b", "zeroimpl"), _PLAIN, 1 / 1.03),
    Bar("The same with collectives forced on", Entry("1b", "zeroimpl-stock"), _PLAIN, 1 / 1.03),
    Bar(
        "Host offload of a 3B Llama over DeepSpeed's",
        Entry("3b", "zeroimpl-host"),
        ("deepspeed-gpu-host", "deepspeed-reflow"),
        1.5,
    ),
]
KERNEL_TITLE = "The Adam kernel's bandwidth over a copy's"
KERNEL_BAR = 0.85


def races(device: str, gpus: int) -> dict[str, Race]:
    """A rank for each GPU, with its share of the cores for Adam. One GPU is also shared by two."""

    def rig(backend: str, ranks: int) -> Rig:
        return Rig(device, backend, ranks, threads=max(report.cores() // ranks, 1))

    found = {
        "1b": Race("llama-1b", rig("nccl", gpus), warmup=3, steps=10, seconds=75),
        "3b": Race("llama-3b", rig("nccl", gpus), warmup=2, steps=3, seconds=150),
    }
    if gpus == 1:
        found["shared"] = Race("llama-1b-short", rig("gloo", 2), warmup=1, steps=2, seconds=90)
    return found if device == "cuda" else {name: _rehearsed(race) for name, race in found.items()}


def entries_for(device: str, held: dict[str, Race]) -> list[Entry]:
    """A rehearsal leaves out Reflow, which needs CUDA's events."""
    entries = [entry for entry in ORDER if entry.race in held]
    return [e for e in entries if device == "cuda" or e.contestant != "deepspeed-reflow"]


def _rehearsed(race: Race) -> Race:
    rig = replace(race.rig, backend="gloo", threads=1)
    return Race("llama-tiny", rig, warmup=1, steps=2, seconds=600)
