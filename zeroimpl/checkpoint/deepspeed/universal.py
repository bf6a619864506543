"""Universal checkpoints, which `ds_to_universal` makes: a file for each whole tensor."""

import math
from typing import Any

from zeroimpl.checkpoint.contents import Series
from zeroimpl.checkpoint.deepspeed.files import Files
from zeroimpl.checkpoint.deepspeed.listing import UNIVERSAL_OPTIMIZER
from zeroimpl.checkpoint.deepspeed.partitions import add_groups, inner_optimizer
from zeroimpl.checkpoint.deepspeed.trained import Trained, Weight, loss_scale_of, stage_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


def read_universal(files: Files, shapes: list[Any]) -> Trained:
    with files.blaming(UNIVERSAL_OPTIMIZER):
        wrapper = files.load(UNIVERSAL_OPTIMIZER)
        trained = Trained(UNIVERSAL_OPTIMIZER, stage_of(wrapper), loss_scale=loss_scale_of(wrapper))
        for number, group in enumerate(shapes):
            for name, shape in group.items():
                master = _tensor(files, name, "fp32", shape)
                state = {key: _tensor(files, name, key, shape) for key in _MOMENTS}
                scalars = _step(files, wrapper, number, name)
                trained.weights[name] = Weight(shape, master, state, scalars)
        add_groups(trained, wrapper, shapes)
    return trained


def _tensor(files: Files, name: str, key: str, shape: tuple[int, ...]) -> Series:
    with files.blaming(file := f"zero/{name}/{key}.pt"):
        saved = files.load(file)
        tensor = saved["param"] if isinstance(saved, dict) else saved  # bare and flat from stage 3
        if tensor.numel != math.prod(shape):
            raise ValueError(f"it has {tensor.numel:,} elements for a weight of shape {shape}")
        return tensor.series()


def _step(files: Files, wrapper: Any, number: int, name: str) -> dict[str, Any]:
    if stage_of(wrapper) == 3:
        state = inner_optimizer(wrapper)["state"][number]
        return {"step": state["step"]} if "step" in state else {}
    file = f"zero/{name}/step.pt"
    counted_by_group = all(group.get("step") for group in wrapper["param_groups"])
    if counted_by_group and not (files.directory / file).exists():
        return {}
    return {"step": files.load(file)}
