"""The factor that keeps small float16 gradients from rounding to zero."""

from collections.abc import Mapping
from typing import Any

from zeroimpl.config.schema import Fp16


class LossScale:
    """A fixed scale, or a dynamic one that halves on overflow and doubles after many clean steps.

    `Stepper` owns it, and calls `update` at the end of each step. Hysteresis tolerates stray
    overflows: the first `hysteresis - 1` leave the scale as it is. That allowance is restored when
    the scale grows or, with `consecutive_hysteresis`, by every clean step.
    """

    def __init__(self, config: Fp16) -> None:
        self._config = config
        self.dynamic = config.enabled and config.loss_scale == 0
        self.value: float = 1.0
        if config.enabled:
            self.value = 2.0**config.initial_scale_power if self.dynamic else config.loss_scale
        self._clean_steps = 0
        self._overflows_tolerated = config.hysteresis - 1

    @property
    def at_floor(self) -> bool:
        """Whether the next overflow would have to lower the scale, which is already at its minimum.

        Ask before `update(True)`. While hysteresis still tolerates an overflow, this is false.
        """
        return (
            self.dynamic
            and self._overflows_tolerated == 0
            and self.value <= self._config.min_loss_scale
        )

    def update(self, overflow: bool) -> None:
        """Record the outcome of one optimizer step."""
        if not self.dynamic:
            return
        config = self._config
        if overflow:
            self._clean_steps = 0
            if self._overflows_tolerated:
                self._overflows_tolerated -= 1
            else:
                self.value = max(self.value / 2, config.min_loss_scale)
            return

        # The window is counted before this step, so the first doubling is on step window + 1.
        grows = self._clean_steps > 0 and self._clean_steps % config.loss_scale_window == 0
        self._clean_steps += 1
        if grows:
            self.value *= 2
        if grows or config.consecutive_hysteresis:
            self._overflows_tolerated = config.hysteresis - 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "dynamic": self.dynamic,
            "value": self.value,
            "clean_steps": self._clean_steps,
            "overflows_tolerated": self._overflows_tolerated,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume a dynamic scale. If either run's scale is fixed, the config decides."""
        if self.dynamic and state["dynamic"]:
            self.value = max(state["value"], self._config.min_loss_scale)
            self._clean_steps = state["clean_steps"]
            self._overflows_tolerated = state["overflows_tolerated"]
