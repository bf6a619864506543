"""Fitting a checkpoint to an engine, by name. Nothing here changes either."""

from dataclasses import dataclass, field
from typing import Any

import torch

from zeroimpl.checkpoint.contents import OUTSIDE, CheckpointError, Entry, SavedOptimizer, Training
from zeroimpl.checkpoint.job import EngineState, Inventory, Item, plain_name
from zeroimpl.optim.foreign.elementwise import sample_state
from zeroimpl.optim.optimizers.fused_updater import FusedUpdater

_MOST_SHOWN = 8
_WITHOUT_OPTIMIZER = "pass load_optimizer_states=False to start the optimizer afresh"
_OF_THIS_RUN = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
"""Options that say how the optimizer runs, and not what it computes."""
_OF_THE_CLASS = {"decoupled_weight_decay", "adam_w_mode"}


@dataclass
class Match:
    pairs: list[tuple[Item, str]] = field(default_factory=list)
    """Each tensor of the model that the checkpoint has, with the name of its entry."""
    missing: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)
    """The entries that no tensor of the model takes."""
    untied: list[str] = field(default_factory=list)
    """The entries that lose to another, because the model has one tensor for both."""


def match(inventory: Inventory, entries: dict[str, Entry], check_shapes: bool) -> Match:
    known = {plain_name(alias): name for name, entry in entries.items() for alias in entry.aliases}
    known.update({plain_name(name): name for name in entries})
    found, taken, wrong = Match(), set(), []
    for item in inventory.items.values():
        if not (names := [known[name] for name in item.names if name in known]):
            found.missing += [] if item.name.startswith(OUTSIDE) else [item.name]
            continue
        taken.update(names)
        name = next((name for name in names if entries[name].state), names[0])
        found.untied += dict.fromkeys(other for other in names if other != name)
        saved, shape = entries[name].shape, tuple(item.tensor.shape)
        if saved == shape or item.info is None:  # a module may resize its buffers as it loads
            found.pairs.append((item, name))
        else:
            wrong.append(f"{item.name} has shape {saved} there and {shape} here")
    if wrong and check_shapes:
        raise CheckpointError(
            f"It is of another model: {listed(wrong)}. Build the model as it was when it was "
            "saved, or adapt the weights in a custom_load_fn."
        )
    found.left_over = [n for n in entries if n not in taken and not n.startswith(OUTSIDE)]
    return found


def require_all(missing: list[str], unexpected: list[str]) -> None:
    problems = [f"it lacks {listed(missing)}"] * bool(missing)
    problems += [f"the model lacks {listed(unexpected)}"] * bool(unexpected)
    if problems:
        raise CheckpointError(
            f"It does not fit the model: {', and '.join(problems)}. Pass load_module_strict=False "
            "to load what both have, as a save with exclude_frozen_parameters needs."
        )


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(names[:_MOST_SHOWN]) + more


@dataclass
class OptimizerMatch:
    options: list[dict[str, Any]]
    """What to put into each of the engine's groups."""
    pairs: list[tuple[Item, str]]
    """The sharded parameters of those groups that the checkpoint has."""
    scalars: dict[str, dict[str, Any]]


def match_optimizer(
    job: EngineState, found: Match, entries: dict[str, Entry], saved: SavedOptimizer | None
) -> OptimizerMatch:
    assert job.stepper is not None
    if saved is None:
        raise CheckpointError(f"It has no optimizer state; {_WITHOUT_OPTIMIZER}.")
    if saved.flaw is not None:
        raise CheckpointError(f"{saved.flaw}; {_WITHOUT_OPTIMIZER}.")
    updater, device = job.stepper.updater, job.runtime.resources.device.where
    same_class = saved.name == type(updater.optimizer).__name__
    optional = updater.optional_keys if isinstance(updater, FusedUpdater) else set()
    pair_of = {item.tensor: (item, name) for item, name in found.pairs if item.info}
    result = OptimizerMatch([], [], {})
    for number, group in enumerate(job.groups):
        pairs = [pair_of[param] for param in group["params"] if param in pair_of]
        options = _saved_options(saved, number, [name for _, name in pairs], len(job.groups))
        if not same_class:
            options = {k: v for k, v in options.items() if _carries_over(k, group)}
        result.options.append({k: v for k, v in options.items() if k not in _OF_THIS_RUN})
        sample = sample_state(updater, {**group, **result.options[-1]}, device)
        for item, name in pairs:
            scalars = saved.scalars.get(name, {})
            keys = {*scalars, *entries[name].state}
            checked = not same_class or isinstance(updater, FusedUpdater)
            if keys and checked and (keys ^ sample.keys()) - optional:
                raise CheckpointError(
                    f"Its optimizer, {saved.name or 'of DeepSpeed'}, keeps {sorted(keys)} for "
                    f"{item.name}, but {type(updater.optimizer).__name__} here keeps "
                    f"{sorted(sample)}. Use the same optimizer, or {_WITHOUT_OPTIMIZER}."
                )
            result.scalars[name] = {k: _like(sample.get(k), v) for k, v in scalars.items()}
        result.pairs += pairs
    return result


def unused_state(
    taken: OptimizerMatch, entries: dict[str, Entry], saved: SavedOptimizer
) -> list[str]:
    """Name the entries with optimizer state or a gradient that this optimizer has no place for."""
    optimized = {name for names, _ in saved.groups for name in names}
    return [
        name
        for name, entry in entries.items()
        if name not in taken.scalars
        and (entry.state or saved.scalars.get(name) or (entry.gradient and name in optimized))
    ]


def check_accumulation(job: EngineState, training: Training) -> None:
    """Gradients that were saved between two updates are a share of a step of that length."""
    steps = training.accumulation["steps"] if training.accumulation else job.accumulation_steps
    if steps != job.accumulation_steps:
        raise CheckpointError(
            f"It was saved between two updates, with gradient_accumulation_steps of {steps}, but "
            f"this engine has {job.accumulation_steps}. Resume with {steps}, and call "
            "engine.set_train_batch_size() after the next update; or load a tag that was saved "
            "at an update."
        )


def check_scheduler(job: EngineState, training: Training) -> None:
    """torch's schedulers would take any other's state without a word."""
    if training.scheduler is None:
        raise CheckpointError(
            "It has no scheduler's state; pass load_lr_scheduler_states=False to start the "
            "schedule afresh."
        )
    name, saved = type(job.scheduler).__name__, training.scheduler
    own = job.scheduler.state_dict().keys()
    if training.scheduler_name is None:
        differs = bool(own) and own.isdisjoint(saved)
    else:
        differs = training.scheduler_name != name and own != saved.keys()
    if differs:
        raise CheckpointError(
            f"Its scheduler is {training.scheduler_name or 'of another kind'}, but this engine's "
            f"is {name}. Use the same, or pass load_lr_scheduler_states=False."
        )


def _saved_options(
    saved: SavedOptimizer, number: int, names: list[str], groups: int
) -> dict[str, Any]:
    """Groups are told by their parameters, so their order does not matter."""
    wanted = set(names)
    sources = [group for group in saved.groups if not wanted.isdisjoint(group[0])]
    if not names and len(saved.groups) == groups and not saved.groups[number][0]:
        return saved.groups[number][1]
    if any(repr(options) != repr(sources[0][1]) for _, options in sources):
        first, second = (next(n for n in members if n in wanted) for members, _ in sources[:2])
        raise CheckpointError(
            f"{first} and {second} were in different parameter groups, and are in one now. Group "
            f"them as before, or {_WITHOUT_OPTIMIZER}."
        )
    return sources[0][1] if sources else {}


def _carries_over(option: str, group: dict[str, Any]) -> bool:
    return option in group and option not in _OF_THE_CLASS


def _like(sample: Any, value: Any) -> Any:
    """Some optimizers count their steps in an int, and some in a tensor."""
    if isinstance(sample, torch.Tensor) and isinstance(value, torch.Tensor | int | float):
        dtype = value.dtype if isinstance(value, torch.Tensor) else sample.dtype
        return torch.as_tensor(value, dtype=dtype, device=sample.device).clone()
    return type(sample)(value) if isinstance(sample, int | float) else value
