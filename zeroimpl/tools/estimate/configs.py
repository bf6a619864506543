"""The config of each setting: the user's own, with the stage and the stores replaced."""

import json
import os
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from zeroimpl.config import ConfigError, read_config
from zeroimpl.config.findings import Findings
from zeroimpl.config.load import examine
from zeroimpl.config.tidy import tidy
from zeroimpl.tools.estimate.job import Setting, Store

MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_HALVES = ("bf16", "fp16")
_OFFLOADS = ("offload_optimizer", "offload_param")


def read_base(
    source: str | None, precision: str | None, swap: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the config and its warnings. Without one, the precision is bf16 unless it is given."""
    if source is None:
        base: dict[str, Any] = {}
        precision, findings = precision or "bf16", Findings()
    else:
        base = tidy(read_config(source))
        config, findings = examine(base)
        if problems := [p for p in findings.problems if ".nvme_path: is required" not in p]:
            raise ConfigError(*problems)
        left_open = any(f"{half}.enabled" in findings.automatic for half in _HALVES)
        if precision is None and left_open and not (config.bf16.enabled or config.fp16.enabled):
            raise ConfigError(f'{source}: leaves the precision on "auto"; give --precision')
    for half in _HALVES if precision else ():
        if half == precision or half in base:
            base[half] = {**_block(base, half), "enabled": half == precision}
    if swap is not None:
        zero = _block(base, "zero_optimization")
        blocks = {key: {**_block(zero, key), "nvme_path": swap} for key in _OFFLOADS}
        base["zero_optimization"] = zero | blocks
    return base, findings.warnings


def config_for(base: dict[str, Any], setting: Setting, swap: str | None = None) -> dict[str, Any]:
    """Return a setting's config. `swap` is the `nvme_path` to use if `base` names none."""
    config = deepcopy(base)
    zero = config["zero_optimization"] = {**_block(config, "zero_optimization")}
    zero["stage"] = setting.stage
    directory = _swap_directory(base) or swap
    for key, store in zip(_OFFLOADS, (setting.optimizer, setting.weights), strict=True):
        block = _block(zero, key)
        zero.pop(key, None)
        if store != "device":
            zero[key] = block = {**block, "device": "cpu" if store == "host" else "nvme"}
        if store == "host":
            block.pop("nvme_path", None)
        elif store == "disk" and directory and not _names_a_path(block):
            block["nvme_path"] = directory
    if setting.weights == "disk":
        zero["offload_param"].setdefault("max_in_cpu", 0)
    return config if setting.experts is None else with_expert_size(config, setting.experts)


def setting_of(base: dict[str, Any]) -> Setting | None:
    """Return the config's own setting, if it names a stage."""
    if "stage" not in _block(base, "zero_optimization"):
        return None
    zero = examine(base)[0].zero_optimization
    stores: dict[str | None, Store] = {"cpu": "host", "nvme": "disk"}
    weights = stores.get(zero.offload_param.device, "device") if zero.stage == 3 else "device"
    return Setting(zero.stage, stores.get(zero.offload_optimizer.device, "device"), weights)


def with_tiling(config: dict[str, Any]) -> dict[str, Any]:
    own = _block(config, "zeroimpl")
    return config | {"zeroimpl": own | {"tiling": _block(own, "tiling") | {"enabled": True}}}


def with_cpu_checkpointing(config: dict[str, Any]) -> dict[str, Any]:
    block = _block(config, "activation_checkpointing") | {"cpu_checkpointing": True}
    return config | {"activation_checkpointing": block}


def with_sequence_size(config: dict[str, Any], size: int, ranks: int) -> dict[str, Any]:
    """Keep the micro-batch. If the config fixes the samples of a step, accumulation keeps those."""
    changed = {key: value for key, value in config.items() if key != "data_parallel_size"}
    before = examine(config)[0]
    if before.train_batch_size is not None:
        with suppress(ConfigError):  # the sizes may suit only the new groups
            changed[MICRO_BATCH] = before.batch_sizes(ranks).micro
            changed.pop(ACCUMULATION, None)
    return changed | {"sequence_parallel_size": size}


def with_expert_size(config: dict[str, Any], size: int) -> dict[str, Any]:
    block = {**_block(config, "expert_parallel"), "enabled": True, "autoep_size": size}
    return config | {"expert_parallel": block}


def write_config(config: dict[str, Any], path: Path) -> None:
    if problems := examine(config)[1].problems:
        hint = ["--nvme-path sets it"] * any(".nvme_path" in problem for problem in problems)
        raise ConfigError("; ".join([f"{path} was not written", *problems, *hint]))
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_text(json.dumps(config, indent=2, default=str) + "\n", encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _swap_directory(base: dict[str, Any]) -> str | None:
    blocks = (_block(_block(base, "zero_optimization"), key) for key in _OFFLOADS)
    return next((block["nvme_path"] for block in blocks if _names_a_path(block)), None)


def _names_a_path(block: dict[str, Any]) -> bool:
    return str(block.get("nvme_path")).strip().lower() not in ("", "none", "auto")


def _block(config: dict[str, Any], key: str) -> dict[str, Any]:
    block = config.get(key)
    return block if isinstance(block, dict) else {}
