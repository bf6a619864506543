"""Counting micro-batches and optimizer steps."""

from dataclasses import dataclass

from zeroimpl.config import BatchSizes


@dataclass
class Accumulation:
    """The engine's counters, which decide whether a call of `engine.step()` updates the weights."""

    sizes: BatchSizes
    managed: bool
    """Whether the engine counts micro-batches. If not, every call of `step` is an update."""
    forced_boundary: bool | None = None
    """What `set_gradient_accumulation_boundary` has set. It overrides the count."""
    micro_steps: int = 0
    window_start: int = 0
    """The micro-step at which the number of accumulation steps last changed."""
    global_steps: int = 0
    skipped_steps: int = 0
    global_samples: int = 0
    step_applied: bool = False

    @property
    def at_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if not self.managed:
            return True
        if self.forced_boundary is not None:
            return self.forced_boundary
        return (self.micro_steps - self.window_start + 1) % self.sizes.accumulation == 0

    def rewind(self) -> None:
        """Go back to the first micro-batch of the current step."""
        if self.managed:
            self.micro_steps -= (self.micro_steps - self.window_start) % self.sizes.accumulation

    def count_update(self, skipped: bool, backwards: int) -> None:
        """Count an optimizer step, for which all ranks together have run `backwards` backwards."""
        self.step_applied = not skipped
        self.skipped_steps += skipped
        self.global_steps += 1
        if self.managed:
            self.global_samples += self.sizes.total or 0
        else:
            self.global_samples += backwards * (self.sizes.micro or 0)
