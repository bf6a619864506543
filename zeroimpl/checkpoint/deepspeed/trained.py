"""What an optimizer's files say, whichever layout they have, and in torch.optim's words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zeroimpl.checkpoint.contents import Series
from zeroimpl.checkpoint.deepspeed.located import Located, sizes
from zeroimpl.checkpoint.deepspeed.pickles import Stranger

# Which kernel does the arithmetic is for the optimizer that goes on to say.
_NOT_OPTIONS = {"params", "param_names", "step", "foreach", "fused", "capturable", "differentiable"}


@dataclass
class Weight:
    shape: tuple[int, ...]
    master: Series
    state: dict[str, Series] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    order: tuple[int, ...] | None = None
    """None for row-major."""


@dataclass
class Trained:
    file: str
    """Where the groups' options and the loss scale were found."""
    stage: int
    weights: dict[str, Weight] = field(default_factory=dict)
    groups: list[tuple[list[str], dict[str, Any]]] = field(default_factory=list)
    loss_scale: dict[str, Any] | None = None
    obstacle: str | None = None
    """Why only the weights can be imported, if so."""

    def add_group(self, names: list[str], group: Mapping[str, Any]) -> None:
        """Call it when `weights` has these names."""
        self.groups.append((names, {k: v for k, v in group.items() if k not in _NOT_OPTIONS}))
        weights = [self.weights[name] for name in names]
        # Apex's FusedAdam counts steps in the group, and DeepSpeed's in its last parameter only.
        counts = [group.get("step"), *(weight.scalars.get("step") for weight in weights)]
        step = max((count for count in counts if isinstance(count, int)), default=counts[0])
        for weight in weights:
            if weight.state and "step" in group and isinstance(weight.scalars.get("step", 0), int):
                weight.scalars["step"] = step
            if set(weight.state) == {"exp_avg_sq"} and "betas" not in group:
                weight.state = {"sum": weight.state["exp_avg_sq"]}  # DeepSpeed's Adagrad


def is_elementwise(key: str, value: Any) -> bool:
    return isinstance(value, Located) and len(value.shape) > 0 and key != "step"


def shapes_by_group(model: Mapping[str, Any]) -> list[dict[str, tuple[int, ...]]]:
    """At stage 3, these are the sub-groups."""
    return [{name: sizes(size) for name, size in group.items()} for group in model["param_shapes"]]


def stage_of(wrapper: Mapping[str, Any]) -> int:
    """The optimizer of stage 1 that accumulates bf16 gradients in fp32 does not say."""
    stage = wrapper.get("zero_stage", 1)
    return int(stage.args[0] if isinstance(stage, Stranger) else stage)


def loss_scale_of(wrapper: Mapping[str, Any]) -> dict[str, Any] | None:
    """Translate for `LossScale`. Stages 1 to 3 pickle their scaler; stage 0 saves its fields."""
    scaler = wrapper["loss_scaler"].state if "loss_scaler" in wrapper else wrapper
    if "cur_scale" not in scaler:
        return None
    dynamic = bool(wrapper["dynamic_loss_scale"]) and "last_overflow_iter" in scaler
    clean_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1 if dynamic else 0
    return {
        "dynamic": dynamic,
        "value": float(scaler["cur_scale"]),
        "clean_steps": int(clean_steps),
        "overflows_tolerated": max(int(scaler.get("cur_hysteresis", 1)) - 1, 0),
    }
