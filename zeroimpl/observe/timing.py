"""`wall_clock_breakdown`: where the time of a step goes."""

from collections import defaultdict

from zeroimpl.observe.text import milliseconds

PHASES = ("forward", "backward", "step")


class Times:
    """Seconds by phase, added up over micro-batches or steps."""

    def __init__(self) -> None:
        self.total: defaultdict[str, float] = defaultdict(float)
        self.waited: defaultdict[str, float] = defaultdict(float)
        """The part of each phase for which collectives held up the computation."""

    def add(self, phase: str, seconds: float) -> None:
        self.total[phase] += seconds

    def add_wait(self, phase: str, seconds: float) -> None:
        self.waited[phase] += seconds

    def move_to(self, other: "Times") -> None:
        for phase in PHASES:
            other.add(phase, self.total.pop(phase, 0.0))
            other.add_wait(phase, self.waited.pop(phase, 0.0))

    def scalars(self) -> dict[str, float]:
        """Under DeepSpeed's names, in which every collective of a backward is an "allreduce"."""
        seconds = {phase: self.total[phase] for phase in PHASES}
        seconds["backward_allreduce"] = self.waited["backward"]
        seconds["backward_inner"] = self.total["backward"] - self.waited["backward"]
        return {f"elapsed_time_ms_{name}": value * 1e3 for name, value in seconds.items()}

    def line(self, steps: int) -> str:
        return ", ".join(
            f"{phase} {milliseconds(self.total[phase] / steps)} "
            f"({milliseconds(self.waited[phase] / steps)} in collectives)"
            for phase in PHASES
        )
