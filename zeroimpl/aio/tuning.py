"""The search for a disk's best `aio` block.

1. Sweep block size, queue depth and threads.
2. On the cheapest of the fast ones, try the other ways to submit.
3. The fastest of many noisy trials was probably lucky, so race a few finalists again, in turns.
4. Take the cheapest finalist that is within the noise of the fastest.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zeroimpl.aio.bandwidth import BandwidthMeter, Speed, bytes_in_flight
from zeroimpl.config.offload import Aio

_BLOCK_SIZES = (2**17, 2**18, 2**20, 2**22)
_QUEUE_DEPTHS = (2, 8, 32, 128)
_THREADS = (1, 2, 4, 8)
_MAX_IN_FLIGHT = 2**27

_ROUNDS = 5
_MIN_NOISE, _MAX_NOISE = 0.03, 0.10

# The fractions of the time limit by which filling the file, the sweep and the variants must end.
_FILLED, _SWEPT, _VARIED = 0.15, 0.55, 0.60


class SweepTrial(NamedTuple):
    settings: Aio
    speed: Speed


class SweepOutcome(NamedTuple):
    sweep: list[SweepTrial]  # Fastest first.
    finalists: list[SweepTrial]  # Medians, fastest first.
    noise: float  # Speeds that differ by less than this share count as equal.
    chosen: Aio


def cost(settings: Aio) -> tuple[int, ...]:
    """Return a key that sorts settings from the cheapest to the dearest.

    Threads take cores from the model, and an urgent read waits behind the bytes in flight.
    """
    unusual = settings.single_submit + (not settings.overlap_events)
    return settings.intra_op_parallelism, unusual, bytes_in_flight(settings), settings.queue_depth


def tune(meter: BandwidthMeter, seconds: float, show: Callable[[float, Aio], None]) -> SweepOutcome:
    """Search for about `seconds`. `show` gets the time spent and the settings to be tried."""
    began = time.perf_counter()

    def race(entrants: Sequence[Aio], until: float, at_least: int) -> list[SweepTrial]:
        """Share the time among the entrants. If it runs out, the last ones are left out."""
        trials: list[SweepTrial] = []
        for index, settings in enumerate(entrants):
            spent = time.perf_counter() - began
            left = max(until * seconds - spent, 0)
            if not left and index >= at_least:
                break
            show(spent, settings)
            trials.append(
                SweepTrial(settings, meter.measure(settings, left / (len(entrants) - index)))
            )
        return trials

    # A queue that the disk cannot empty within a trial would break the time limit.
    bytes_a_trial = meter.fill(_FILLED * seconds) * seconds / 200
    sweep = race(_grid(min(_MAX_IN_FLIGHT, meter.size, bytes_a_trial)), _SWEPT, at_least=1)
    sweep += race(_variants(min(_fast(sweep), key=cost)), _VARIED, at_least=0)
    fast = _fast(sweep)
    finalists = list(dict.fromkeys([*fast[:3], *sorted(fast, key=cost)[:3], Aio()]))
    rounds = race(finalists * _ROUNDS, 1.0, at_least=len(finalists))
    return _decide(_fastest_first(sweep), rounds)


def _grid(max_in_flight: float) -> list[Aio]:
    """List the settings to sweep: the default, and then the others from the cheapest on."""
    grid = [
        Aio(block_size=block_size, queue_depth=depth, intra_op_parallelism=threads)
        for block_size, depth, threads in itertools.product(_BLOCK_SIZES, _QUEUE_DEPTHS, _THREADS)
        if block_size * depth * threads <= max_in_flight
    ]
    return list(dict.fromkeys([Aio(), *sorted(grid, key=cost)]))


def _variants(settings: Aio) -> list[Aio]:
    return [
        settings.model_copy(update={"single_submit": single, "overlap_events": overlap})
        for single, overlap in ((True, True), (False, False), (True, False))
    ]


def _fast(sweep: Sequence[SweepTrial]) -> list[Aio]:
    """Return the three fastest settings, and then those that came close to the third."""
    ranked = _fastest_first(sweep)
    floor = (1 - _MAX_NOISE) * ranked[:3][-1].speed.both
    return [settings for settings, speed in ranked if speed.both >= floor]


def _decide(sweep: list[SweepTrial], rounds: Sequence[SweepTrial]) -> SweepOutcome:
    medians, deviations = [], []
    for settings in dict.fromkeys(trial.settings for trial in rounds):
        speeds = [trial.speed for trial in rounds if trial.settings == settings]
        median = Speed(*map(statistics.median, zip(*speeds, strict=True)))
        medians.append(SweepTrial(settings, median))
        deviations += [abs(speed.both / median.both - 1) for speed in speeds]
    finalists = _fastest_first(medians)
    noise = min(max(statistics.mean(deviations), _MIN_NOISE), _MAX_NOISE)
    floor = (1 - noise) * finalists[0].speed.both
    chosen = min((settings for settings, speed in finalists if speed.both >= floor), key=cost)
    return SweepOutcome(sweep, finalists, noise, chosen)


def _fastest_first(trials: Sequence[SweepTrial]) -> list[SweepTrial]:
    return sorted(trials, key=lambda trial: -trial.speed.both)
