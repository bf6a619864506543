"""What `make gpu` runs, with the most informative cases first.

To add a case, add a test to tests/gpu, where every file is found, or a line to `waves`.
"""

import shlex
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.harness.launch import ROOT

PROBE = "probe"
"""The name of a case and of its note, whose value is 1 if two ranks can use NCCL here."""
COMPILING = "bench/3b-compiling"
FIRST_TESTS = ("training", "awkward", "lost_peer", "scripts")

_PYTHON = shlex.quote(sys.executable)
_SHARING = "from zeroimpl import cli, testing; testing.share_gpus(); raise SystemExit(cli.main())"


class Case(NamedTuple):
    """A command, which passes if it exits with status 0."""

    name: str
    """`WORLD/WHAT` counts towards the bar of that world, such as `nccl2`."""
    command: str
    """As a shell would split it. It runs in the clone, and may begin with `env NAME=VALUE`."""
    expect: str = ""
    """A regular expression that its output must also match."""


class Wave(NamedTuple):
    """Cases that may share the card. A wave starts when all processes of the last have gone.

    A case that is stopped at the end of its wave goes on in any later wave that names it.
    """

    cases: list[Case]
    seconds: float
    least_seconds: float = 15
    """With less time left, it does not start."""
    at_once: int = 12


class World(NamedTuple):
    """A set of ranks that the demo and the tests run on, such as `nccl2`."""

    backend: str  # or "simulated"
    size: int

    def __str__(self) -> str:
        return f"{self.backend}{self.size}"


def worlds(device: str, gpus: int, nccl_works: bool) -> tuple[World, World]:
    """Return the worlds of one rank and of several. On a lone GPU, these share the card."""
    if device != "cuda":
        return World("simulated", 1), World("simulated", 2)
    return World("nccl", 1), World("nccl" if nccl_works or gpus > 1 else "gloo", max(gpus, 2))


def waves(device: str, gpus: int, nccl_works: Callable[[], bool]) -> Iterator[Wave]:
    """The first wave holds the probe, so `nccl_works` has its answer only after that."""
    benchmark = f"{_PYTHON} -m benchmarks race --device {device}"

    def bench(name: str, only: str, seconds: float, least_seconds: float) -> Wave:
        command = f"{benchmark} --seconds inf --only {only}"
        return Wave([Case(f"bench/{name}", command)], seconds, least_seconds)

    # A GPU runs one process at a time, and an NCCL kernel spins for its whole turn while it waits
    # for a peer on the same GPU. So ranks that share it would hold up the tests of one rank.
    one, _ = worlds(device, gpus, False)
    probe = Case(PROBE, f"{_PYTHON} -m tests.gpu.probe {device}")
    compiling = Case(COMPILING, f"{benchmark} --compile --only 3b/deepspeed-gpu-host")
    yield Wave([probe, *checks(one, gpus), compiling], 90, at_once=16)

    _, several = worlds(device, gpus, nccl_works())
    yield Wave([*checks(several, gpus), compiling], 110, at_once=6)

    # A benchmark has the machine to itself, and holds both sides of its ratio, which a resumed
    # run could otherwise take on different cards.
    yield bench("kernel", "kernel", 75, 15)
    yield bench("1b", "1b/zeroimpl 1b/pytorch 1b/zeroimpl-stock", 150, 45)
    yield bench("3b", "3b/zeroimpl-host 3b/deepspeed-gpu-host", 330, 120)

    yield Wave(checks(one, gpus), 150)
    yield Wave(checks(several, gpus), 240, at_once=6)
    if device == "cuda" and gpus == 1:
        yield Wave([tests(World("gloo", 2), "training")], 120)
    yield bench(
        "1b-peers", "1b/zeroimpl 1b/deepspeed-gpu 1b/fsdp2-gpu 1b/pytorch-autocast", 240, 75
    )
    if device == "cuda":  # Reflow needs CUDA's events
        yield bench("3b-reflow", "3b/zeroimpl-host 3b/deepspeed-reflow", 330, 120)
    mixture = "mixture/zeroimpl-experts mixture/deepspeed-gpu-autoep mixture/zeroimpl"
    yield bench("mixture", mixture, 240, 75)
    long = f"{_PYTHON} -m benchmarks long-context --device {device} --only"
    yield Wave([Case("long-context/256k", f"{long} memory")], 240, 120)
    yield Wave([Case("long-context/longest", f"{long} longest")], 2400, 900)


def checks(world: World, gpus: int) -> list[Case]:
    found = (path.stem for path in (ROOT / "tests" / "gpu").glob("test_*_on_gpu.py"))
    subjects = {stem.removeprefix("test_").removesuffix("_on_gpu") for stem in found}
    return [
        demo(world),
        *(tests(world, subject) for subject in FIRST_TESTS),
        *([self_test(world, gpus)] if world.backend != "gloo" else []),  # on GPUs it takes NCCL
        *(tests(world, subject) for subject in sorted(subjects - set(FIRST_TESTS))),
    ]


def demo(world: World) -> Case:
    """The simulated GPU does not reach a launcher's ranks, so a rehearsal has them on the CPU."""
    rehearsed = world.backend == "simulated"
    steps, where, backend = (
        (3, "the CPU", "gloo") if rehearsed else (50, "(?!the CPU).*", world.backend)
    )
    return Case(
        f"{world}/demo",
        f"make demo GPU_PYTHON={_PYTHON} RANKS={world.size} "
        f"ARGS='--steps {steps} --backend {backend}'",
        expect=f"Ranks: {world.size} on {where}, over {backend}",
    )


def self_test(world: World, gpus: int) -> Case:
    sharing = world.backend == "nccl" and world.size > gpus
    zeroimpl = f"--no-python {_PYTHON} -c '{_SHARING}'" if sharing else "-m zeroimpl"
    launcher = f"{_PYTHON} -m zeroimpl run --nproc-per-node {world.size}"
    return Case(f"{world}/self-test", f"{launcher} {zeroimpl} doctor --self-test")


def tests(world: World, subject: str) -> Case:
    device = "simulated" if world.backend == "simulated" else "cuda"
    return Case(
        f"{world}/{subject}",
        f"env ZEROIMPL_TEST_DEVICE={device} ZEROIMPL_TEST_WORLDS={world} OMP_NUM_THREADS=1 "
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {_PYTHON} -m pytest tests/gpu/test_{subject}_on_gpu.py "
        "-q -s --tb=short -p no:cacheprovider",
    )
