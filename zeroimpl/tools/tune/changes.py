"""Changes to a config, made to the config as its user spelt it."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any

from zeroimpl.config import Config, read_config
from zeroimpl.config.schema import ZeroOptimization
from zeroimpl.config.screening import inner_block, spelled_out
from zeroimpl.config.values import ConfigBlock

Changes = Mapping[str, Any]
"""Values by the dotted paths of the schema's fields. None removes a key."""

STAGE = "zero_optimization.stage"
OPTIMIZER_STORE = "zero_optimization.offload_optimizer.device"
OPTIMIZER_PATH = "zero_optimization.offload_optimizer.nvme_path"
OPTIMIZER_RATIO = "zero_optimization.offload_optimizer.ratio"
OPTIMIZER_BUFFERS = "zero_optimization.offload_optimizer.buffer_count"
WEIGHT_STORE = "zero_optimization.offload_param.device"
WEIGHT_PATH = "zero_optimization.offload_param.nvme_path"
WEIGHTS_IN_CPU = "zero_optimization.offload_param.max_in_cpu"
GATHER_ON_SAVE = "zero_optimization.gather_16bit_weights_on_model_save"
OVERLAP = "zero_optimization.overlap_comm"
REDUCE_BUCKET = "zero_optimization.reduce_bucket_size"
PREFETCH = "zero_optimization.prefetch_bucket_size"
REUSE = "zero_optimization.max_reuse_distance"
LIVE = "zero_optimization.max_live_parameters"
PERSISTENCE = "zero_optimization.param_persistence_threshold"
MIN_UNIT = "zeroimpl.min_unit_size"
MAX_UNIT = "zeroimpl.max_unit_size"

_PATHS = (
    *(STAGE, OPTIMIZER_STORE, OPTIMIZER_PATH, OPTIMIZER_RATIO, OPTIMIZER_BUFFERS),
    *(WEIGHT_STORE, WEIGHT_PATH, WEIGHTS_IN_CPU, GATHER_ON_SAVE),
    *(OVERLAP, REDUCE_BUCKET, PREFETCH, REUSE, LIVE, PERSISTENCE, MIN_UNIT, MAX_UNIT),
)


def values_of(config: Config) -> dict[str, Any]:
    """The value of each key that tuning looks at."""
    return {path: reduce(getattr, path.split("."), config) for path in _PATHS}


def changed(config: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    result = read_config(config)
    for path, value in changes.items():
        _set(result, Config, path.split("."), value)
    return result


def describe(changes: Changes) -> str:
    """For a row of a table. Keys that only go along with a stage or a store are left out."""
    silent = (OPTIMIZER_PATH, WEIGHT_PATH, WEIGHTS_IN_CPU, GATHER_ON_SAVE)
    words = [
        f"{path.partition('.')[2].removesuffix('.device')} {_shown(value)}"
        for path, value in changes.items()
        if path not in silent and value is not None
    ]
    if removed := [path.partition(".")[2] for path, value in changes.items() if value is None]:
        words.append(f"no {removed[0]}" if len(removed) == 1 else "default budgets")
    return ", ".join(words) or "your config"


def usual_path(path: str) -> str:
    block, _, field = path.rpartition(".")
    return f"{block}.{_usual_name(field)}"


def _usual_name(field: str) -> str:
    """Trainer and Accelerate know only the longer names."""
    return f"stage3_{field}" if f"stage3_{field}" in ZeroOptimization.aliases else field


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _set(raw: dict[str, Any], block: type[ConfigBlock], path: list[str], value: Any) -> None:
    field, *rest = path
    spellings = [key for key in raw if block.aliases.get(key, key) == field]
    if rest:
        inner = inner_block(block, field)
        assert inner is not None
        blocks = (spelled_out(raw[key], inner) for key in spellings)
        merged = {k: v for one in blocks if isinstance(one, dict) for k, v in one.items()}
        _set(merged, inner, rest, value)
        if value is None and not merged and not spellings:
            return
        name, value = field, merged
    else:
        name = spellings[0] if spellings else _usual_name(field)
    for key in spellings:
        if key != name or value is None:
            del raw[key]
    if value is not None:
        raw[name] = value
