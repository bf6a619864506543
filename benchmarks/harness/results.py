"""The measurements of training runs, their summary over rounds, and the comparison of losses."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

LOSS_TOLERANCE = 1e-4  # relative; leaves room for the order of fp32 sums and no more
BF16_LOSS_TOLERANCE = 2e-2  # contestants round activations and gradients in different places


@dataclass(frozen=True)
class Run:
    """One contestant in one round."""

    seconds: list[float]  # of each timed step, mean over ranks
    losses: list[float]  # of each step, warm-up included, mean over ranks
    peak_bytes: int  # the largest rank's peak resident set
    setup_peak_bytes: int  # the same, before the first step
    peak_device_bytes: int = 0  # the most that any rank's tensors took of its GPU in a step
    gathered: float = 1.0  # the largest share of the weights that a rank held whole

    @classmethod
    def from_ranks(cls, ranks: list[dict[str, Any]], warmup: int) -> "Run":
        def means(key: str) -> list[float]:
            return [sum(step) / len(step) for step in zip(*(r[key] for r in ranks), strict=True)]

        return cls(
            seconds=means("seconds")[warmup:],
            losses=means("losses"),
            peak_bytes=max(rank["peak_bytes"] for rank in ranks),
            setup_peak_bytes=max(rank["setup_peak_bytes"] for rank in ranks),
            peak_device_bytes=max(rank.get("peak_device_bytes", 0) for rank in ranks),
            gathered=max(rank.get("gathered", 1.0) for rank in ranks),
        )


@dataclass(frozen=True)
class Summary:
    """One contestant over all rounds."""

    median_seconds: float
    quartile_seconds: tuple[float, float]
    peak_bytes: int
    final_loss: float
    peak_device_bytes: int
    gathered: float = 1.0

    @classmethod
    def of(cls, runs: list[Run]) -> "Summary":
        seconds = [step for run in runs for step in run.seconds]
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        return cls(
            median_seconds=median,
            quartile_seconds=(low, high),
            peak_bytes=max(run.peak_bytes for run in runs),
            final_loss=runs[-1].losses[-1],
            peak_device_bytes=max(run.peak_device_bytes for run in runs),
            gathered=max(run.gathered for run in runs),
        )

    def time_cells(self) -> dict[str, str]:
        """The step time's columns in a table."""
        low, high = (f"{seconds * 1e3:,.0f}" for seconds in self.quartile_seconds)
        return {"Step (ms)": f"{self.median_seconds * 1e3:,.0f}", "Spread (ms)": f"{low}-{high}"}


def loss_disagreements(
    results: dict[str, list[Run]], reference: str, bf16: bool, tolerance: float | None = None
) -> list[str]:
    """For each contestant, the first step of any round whose loss is not the reference's."""
    expected = results[reference][0].losses
    tolerance = tolerance or (BF16_LOSS_TOLERANCE if bf16 else LOSS_TOLERANCE)
    messages = []
    for name, runs in results.items():
        wrong = (
            f"{name} has loss {loss:.6f} at step {step + 1} of round {index + 1}, "
            f"where {reference} has {expected[step]:.6f}"
            for index, run in enumerate(runs)
            for step, loss in enumerate(run.losses)
            if not (math.isfinite(loss) and math.isclose(loss, expected[step], rel_tol=tolerance))
        )
        if first := next(wrong, None):
            messages.append(first)
    return messages
