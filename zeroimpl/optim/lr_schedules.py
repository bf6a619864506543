"""DeepSpeed's five learning-rate schedulers, with the same argument names and the same rates.

Each rate is a function of one counter, `last_batch_iteration`. It starts at -1 and the first
`step()` brings it to 0, so a warm-up makes its first two updates at the minimum rate.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Protocol

import torch
from pydantic import Field, PlainValidator, SkipValidation, TypeAdapter, validate_call

from zeroimpl.config.values import AnyCase, Count, Flag, NonNegative, Number, PositiveCount, Whole


class HasParamGroups(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


def _one_or_many(value: Any) -> Any:
    kind: Any = list[NonNegative] if isinstance(value, list | tuple) else NonNegative
    return TypeAdapter(kind).validate_python(value)


PerGroup = Annotated[float | Sequence[float], PlainValidator(_one_or_many)]
"""One number for all parameter groups, or a list with one for each."""
Iteration = Annotated[Whole, Field(ge=-1)]
WarmupType = Annotated[Literal["log", "linear"], AnyCase]
Scheduled = Annotated[HasParamGroups, SkipValidation]

_validated = validate_call(config={"arbitrary_types_allowed": True})


class LRSchedule(ABC):
    """The base class, which writes `get_lr()` into the groups whenever the counter changes."""

    def __init__(self, optimizer: HasParamGroups, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    @abstractmethod
    def get_lr(self) -> list[float]:
        """Return the rate of each group at the current iteration."""

    def get_last_lr(self) -> list[float]:
        """Return the rates that were last written, which the next update uses."""
        return list(self._last_lr)

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Advance by one iteration, or jump to the given one."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.last_batch_iteration = state["last_batch_iteration"]
        self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        # A group that was added after the schedule was built keeps its own rate.
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr


class WarmupLR(LRSchedule):
    """Rise from `warmup_min_lr` to `warmup_max_lr` (unset: each group's rate), then stay there."""

    @_validated
    def __init__(
        self,
        optimizer: Scheduled,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: Count = 1000,
        warmup_type: WarmupType = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        if warmup_max_lr is None:
            warmup_max_lr = _rates(optimizer)
        self.min_lrs = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = _per_group(optimizer, "warmup_max_lr", warmup_max_lr)
        self.warmup_num_steps = max(2, warmup_num_steps)  # The log ramp divides by ln(steps).
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        i = max(0, self.last_batch_iteration)
        if i >= self.warmup_num_steps:
            return self._after_warmup(i)
        if self.warmup_type == "log":
            height = math.log(i + 1) / math.log(self.warmup_num_steps)
        else:
            height = i / self.warmup_num_steps
        return _between(self.min_lrs, self.max_lrs, height)

    def _after_warmup(self, i: int) -> list[float]:
        return list(self.max_lrs)


class WarmupDecayLR(WarmupLR):
    """Warm up, then fall in a straight line to `warmup_min_lr` at `total_num_steps`."""

    @_validated
    def __init__(
        self,
        optimizer: Scheduled,
        total_num_steps: Count,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: Count = 1000,
        warmup_type: WarmupType = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        _warn_if_all_warmup(total_num_steps, warmup_num_steps)
        self.total_num_steps = total_num_steps
        super().__init__(
            optimizer,
            warmup_min_lr,
            warmup_max_lr,
            warmup_num_steps,
            warmup_type,
            last_batch_iteration,
        )

    def _after_warmup(self, i: int) -> list[float]:
        length = max(1, self.total_num_steps - self.warmup_num_steps)
        return _between(self.min_lrs, self.max_lrs, max(0, self.total_num_steps - i) / length)


class WarmupCosineLR(WarmupLR):
    """Warm up to each group's rate, then fall along half a cosine to `cos_min_ratio` of it."""

    @_validated
    def __init__(
        self,
        optimizer: Scheduled,
        total_num_steps: Count,
        warmup_min_ratio: NonNegative = 0.0,
        warmup_num_steps: Count = 1000,
        cos_min_ratio: NonNegative = 1e-4,
        warmup_type: WarmupType = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        _warn_if_all_warmup(total_num_steps, warmup_num_steps)
        self.total_num_steps = total_num_steps
        peaks = _rates(optimizer)
        starts = [peak * warmup_min_ratio for peak in peaks]
        self.final_lrs = [peak * cos_min_ratio for peak in peaks]
        super().__init__(
            optimizer, starts, peaks, warmup_num_steps, warmup_type, last_batch_iteration
        )

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < 0:  # DeepSpeed starts at 0 whatever `warmup_min_ratio` is.
            return [0.0] * len(self.max_lrs)
        return super().get_lr()

    def _after_warmup(self, i: int) -> list[float]:
        length = max(1, self.total_num_steps - self.warmup_num_steps)
        progress = min(1.0, (i + 1 - self.warmup_num_steps) / length)
        return _between(self.final_lrs, self.max_lrs, (1 + math.cos(math.pi * progress)) / 2)


class OneCycle(LRSchedule):
    """Rise to `cycle_max_lr` and fall back, smoothly or in stairs, then decay.

    With `cycle_momentum`, Adam's first beta moves the opposite way and its second is 0.99.
    """

    @_validated
    def __init__(
        self,
        optimizer: Scheduled,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: NonNegative = 0.0,
        cycle_first_step_size: PositiveCount = 2000,
        cycle_second_step_size: Count | None = None,
        cycle_first_stair_count: Count = 0,
        cycle_second_stair_count: Count | None = None,
        decay_step_size: Count = 0,
        cycle_momentum: Flag = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: Number = 0.0,
        last_batch_iteration: Iteration = -1,
    ) -> None:
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self.rise, self.rise_stairs = cycle_first_step_size, cycle_first_stair_count
        self.fall, self.fall_stairs = cycle_second_step_size, cycle_second_stair_count
        self.min_lrs = _per_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self.max_lrs = _per_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self.min_moms = _per_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self.max_moms = _per_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.cycle_momentum = cycle_momentum and all("betas" in g for g in optimizer.param_groups)
        if cycle_momentum and not self.cycle_momentum:
            message = "OneCycle leaves momentum alone, as the optimizer has no betas"
            warnings.warn(f"{message}; set cycle_momentum to false", stacklevel=2)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        decay = 1 + self.decay_lr_rate * self._decay_intervals()
        return [lr / decay for lr in _between(self.min_lrs, self.max_lrs, self._height())]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Return the betas of each group, or None if momentum is not cycled."""
        return self._betas(self._height()) if self.cycle_momentum else None

    def _betas(self, height: float) -> list[tuple[float, float]]:
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        return [(mom * growth, 0.99) for mom in _between(self.max_moms, self.min_moms, height)]

    def _height(self) -> float:
        """Return the position in the cycle: 0 at its start and after its end, and 1 at its peak."""
        done = self.last_batch_iteration + 1
        if done >= self.rise + self.fall:
            return 0.0
        if done <= self.rise:
            steps, length, stairs = done, self.rise, self.rise_stairs
        else:
            steps, length, stairs = self.rise + self.fall - done, self.fall, self.fall_stairs
        return steps * stairs // length / stairs if stairs else steps / length

    def _decay_intervals(self) -> float:
        past_cycle = max(0, self.last_batch_iteration + 1 - self.rise - self.fall)
        return past_cycle / self.decay_step_size if self.decay_step_size else 0.0

    def _apply(self) -> None:
        super()._apply()
        if self.cycle_momentum:
            # DeepSpeed makes the very first update at the minimum, though `get_mom` says otherwise.
            height = 1.0 if self.last_batch_iteration < 0 else self._height()
            for group, betas in zip(self.optimizer.param_groups, self._betas(height), strict=False):
                group["betas"] = betas


class LRRangeTest(LRSchedule):
    """Raise the rate without end, to find where training diverges."""

    @_validated
    def __init__(
        self,
        optimizer: Scheduled,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: PositiveCount = 2000,
        lr_range_test_step_rate: NonNegative = 1.0,
        lr_range_test_staircase: Flag = False,
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.min_lrs = _per_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        done = self.last_batch_iteration + 1
        intervals = done // self.step_size if self.staircase else done / self.step_size
        return [lr * (1 + self.step_rate * intervals) for lr in self.min_lrs]


LR_SCHEDULES: dict[str, type[LRSchedule]] = {
    cls.__name__: cls for cls in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}
VALID_LR_SCHEDULES = list(LR_SCHEDULES)


def _rates(optimizer: HasParamGroups) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _per_group(optimizer: HasParamGroups, name: str, value: float | Sequence[float]) -> list[float]:
    groups = len(optimizer.param_groups)
    if not isinstance(value, Sequence):
        return [value] * groups
    if len(value) != groups:
        raise ValueError(
            f"{name} has {len(value)} values for {groups} parameter groups; "
            "give one number, or one for each group"
        )
    return list(value)


def _between(starts: list[float], ends: list[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


def _warn_if_all_warmup(total_num_steps: int, warmup_num_steps: int) -> None:
    if total_num_steps < warmup_num_steps:
        warnings.warn(
            f"the rate never peaks: total_num_steps ({total_num_steps}) is less than "
            f"warmup_num_steps ({warmup_num_steps})",
            stacklevel=2,
        )
