"""The block of the schema for ZenFlow, and the rules between its keys."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from zeroimpl.config.values import (
    AnyCase,
    ConfigBlock,
    Count,
    Flag,
    NonNegative,
    Positive,
    PositiveCount,
)


class ZenFlow(ConfigBlock):
    topk_ratio: Annotated[Positive, Field(le=1)] = 0.1
    """The share of each matrix's columns that the device updates in every step."""
    select_strategy: Annotated[Literal["auto", "step", "epoch"], AnyCase] = "auto"
    """What `select_interval` counts. With "auto", columns are selected once an epoch."""
    select_interval: Count | None = None
    """Steps or epochs from one selection of the columns to the next; 0 selects only once."""
    steps_per_epoch: PositiveCount | None = None
    """Optimizer steps in an epoch; unset follows from the `training_data` of `initialize`."""
    update_interval: PositiveCount | None = None
    """Steps between the host's updates of any other element; "auto" follows the gradients."""
    auto_ratio: Annotated[NonNegative, Field(le=1)] = 0.99
    """The share of the matrices for which an automatic `update_interval` must be long enough."""
    full_warm_up_rounds: Count = 0
    """Steps of plain Adam before the first selection."""
    overlap_step: Flag = False
    """Run the host's part behind the next step's passes, and apply its result one step late."""
    pt_reserved_cores_perc: Annotated[NonNegative, Field(le=1)] = 0.5
    """The share of a rank's cores that the worker of `overlap_step` leaves to training."""
    offload: Flag = False
    """Keep the selected columns' state on the host too, and copy it to the device in each step."""

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield the key and the message for each value that another in this block rules out."""
        strategy = self.select_strategy
        if strategy == "auto" and self.select_interval is not None:
            yield "select_interval", 'has no unit; set select_strategy to "step" or "epoch"'
        if strategy != "auto" and self.select_interval is None:
            yield "select_interval", f'is required for "{strategy}"; give the number of {strategy}s'

    def warnings(self, is_offloaded: bool, accumulation: int) -> Iterator[tuple[str, str]]:
        """Yield the end of the key path and the message for each value that may mislead."""
        for key in sorted(self.model_fields_set):
            if reason := self.why_inactive(key):
                yield f".{key}", f"has no effect: {reason}"
        if not is_offloaded:
            yield "", 'changes the mathematics, and saves nothing without offload_optimizer "cpu"'
        if accumulation > 1:
            yield "", accumulation_warning(accumulation)

    def why_inactive(self, key: str) -> str | None:
        """Return the reason why the block's other keys leave one without effect, if they do."""
        if key == "steps_per_epoch" and self.select_strategy == "step":
            return "select_interval counts steps"
        if key == "auto_ratio" and self.update_interval is not None:
            return "update_interval is a number"
        if key == "pt_reserved_cores_perc" and not self.overlap_step:
            return "without overlap_step there is no worker"
        return None


def accumulation_warning(steps: int) -> str:
    return (
        f"a step is {steps} micro-batches here, and the intervals count such steps. DeepSpeed "
        "ignores the accumulation and takes a step for each micro-batch; for that, set "
        "gradient_accumulation_steps to 1"
    )
