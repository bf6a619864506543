"""DeepSpeed's keys that are not in the schema, and what becomes of each.

A `Lacking` key turns on a feature that zeroimpl does not have, so it is refused unless it is off.
An `Inert` key tunes something that does not exist here, so it earns a warning unless it asks for
what zeroimpl does anyway. A `KeyGroup` is a block of such keys.
"""

import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from zeroimpl.config.values import Flag, NonNegative, Positive, Size, fold, is_unset, unquote


def _is_on(value: Any) -> bool:
    off: tuple[Any, ...] = (False, "no", "off", "none", "", [], {})
    return not is_unset(value) and fold(unquote(value)) not in off


def _is_enabled(value: Any) -> bool:
    """A block is on if an `enabled` switch at any depth is, unless its own switch is off."""
    if not isinstance(value, Mapping):
        return _is_on(value)
    if "enabled" in value:
        return _is_on(value["enabled"])
    return any(_is_enabled(inner) for inner in value.values() if isinstance(inner, Mapping))


def is_switched_off(block: Mapping[Any, Any]) -> bool:
    """Whether a block says that it is off, which makes the rest of it a leftover."""
    switch = next((key for key in ("enabled", "device") if key in block), None)
    return switch is not None and not _is_on(block[switch])


def _is_there(value: Any) -> bool:
    """For a block that is on even when it is empty."""
    return value == {} or _is_given(value)


def _is_given(value: Any) -> bool:
    """For a block that needs no switch: it is on by being there."""
    return (
        _is_enabled(value) if isinstance(value, Mapping) and "enabled" in value else _is_on(value)
    )


def _is_above_one(value: Any) -> bool:
    return _is_on(value) and unquote(value) not in (1, -1)


@dataclass(frozen=True)
class Lacking:
    feature: str
    is_on: Callable[[Any], bool] = _is_enabled


@dataclass(frozen=True)
class Inert:
    reason: str
    quiet: Container[Any]
    """The values that ask for what zeroimpl does anyway."""
    type: Any = Flag


@dataclass(frozen=True)
class KeyGroup:
    keys: Mapping[str, "Rule"]
    others: Literal["refuse", "warn", "accept"] = "warn"
    """What becomes of keys that are neither listed nor near misses."""


# None is a key that only matters once another key, which is refused, turns its feature on.
Rule = Lacking | Inert | KeyGroup | None

_ON, _OFF, _EITHER = (True,), (False,), (True, False)


def _switched(feature: str) -> KeyGroup:
    return KeyGroup({"enabled": Lacking(feature)}, others="accept")


def _with_stage3_prefix(rules: dict[str, Rule]) -> dict[str, Rule]:
    return rules | {f"stage3_{key}": rule for key, rule in rules.items()}


_AVERAGING = "zeroimpl chooses where gradients are divided by the number of ranks"
_TENSOR_PARALLEL = Lacking("tensor parallelism", _is_above_one)

_TOP: dict[str, Rule] = {
    "prescale_gradients": Inert(_AVERAGING, _OFF),
    "gradient_predivide_factor": Inert(_AVERAGING, (1,), Positive),
    "zero_allow_untested_optimizer": Inert("every element-wise optimizer is allowed", _ON),
    "zero_force_ds_cpu_optimizer": Inert("every element-wise optimizer can be offloaded", _OFF),
    "disable_allgather": Inert("shards are always all-gathered", _OFF),
    "seq_parallel_communication_data_type": None,
    "log_level": Inert('set the level of the Python logger "zeroimpl"', (), Any),
    "timers": KeyGroup(
        {
            "throughput": KeyGroup(
                {
                    "enabled": Inert("progress lines always give the throughput", _ON),
                    "synchronized": None,
                }
            )
        }
    ),
    "comet": _switched("the Comet monitor"),
    "disable_python_gc": Lacking("control of Python's garbage collector"),
    "deterministic_mode": Lacking("a deterministic mode"),
    "tensor_parallel": KeyGroup(
        {
            "autotp_size": _TENSOR_PARALLEL,
            "tp_size": _TENSOR_PARALLEL,
            "tp": KeyGroup({"tp_size": _TENSOR_PARALLEL}, others="accept"),
        },
        others="accept",
    ),
    "expert_parallel": _switched("expert parallelism"),
    "pipeline": Lacking("pipeline parallelism", _is_given),
    "sequence_parallel_size": Lacking("sequence parallelism", _is_above_one),
    "data_parallel_size": Lacking("meshes by config, only `device_mesh=`", _is_above_one),
    "compile": KeyGroup(
        {"deepcompile": Lacking("DeepCompile"), "enabled": Lacking("compilation by config")}
    ),
    "hybrid_engine": _switched("the hybrid engine"),
    "data_efficiency": _switched("the data efficiency library"),
    "autotuning": _switched("autotuning"),
    "datastates": Lacking("DataStates checkpoints", _is_given),
    "quantization": Lacking("quantization", _is_given),
    "weight_quantization": Lacking("weight quantization", _is_given),
    "amp": _switched("Apex AMP"),
    "nebula": _switched("Nebula checkpoints"),
    "compression_training": Lacking("compression training"),
    "quantize_training": _switched("quantized training"),
    "sparse_gradients": Lacking("sparse gradients"),
    "sparse_attention": Inert("the engine leaves attention to the model", ({}, False), Any),
    "eigenvalue": _switched("eigenvalue estimation"),
    "elasticity": _switched("elastic training"),
    "graph_harvesting": Lacking("graph harvesting"),
    "curriculum_learning": _switched("curriculum learning"),
    "progressive_layer_drop": _switched("progressive layer drop"),
}

_ZERO: dict[str, Rule] = {
    "contiguous_gradients": Inert("a unit's gradients are always contiguous", _ON),
    "reduce_scatter": Inert("sharded gradients are always reduce-scattered", _ON),
    "use_multi_rank_bucket_allreduce": Inert("a unit is always reduced in one collective", _ON),
    "allgather_partitions": Inert("shards are always all-gathered", _ON),
    "allgather_bucket_size": Inert(
        "weights are gathered a unit at a time; see zeroimpl.max_unit_size",
        range(2**28, sys.maxsize + 1),
        Size,
    ),
    "round_robin_gradients": Inert("every rank owns an equal slice of every unit", _OFF),
    "parameter_alignment": Inert("parameters are always aligned", _ON),
    "compute_grad_norm": Inert("the gradient norm is always computed", _ON),
    "ignore_unused_parameters": Inert("unused parameters are always allowed", _ON),
    "memory_efficient_linear": Inert("no layer keeps its weight gathered for backward", _ON),
    "override_module_apply": Inert("a released parameter is always gathered when touched", _ON),
    "elastic_checkpoint": Inert("it selects one of DeepSpeed's checkpoint formats", _OFF),
    "load_from_fp32_weights": Inert("the float32 masters are always the true weights", _ON),
    "legacy_stage1": Inert("all stages share one implementation", _OFF),
    "log_trace_cache_warnings": Inert("there is no trace cache", _OFF),
    "enable_sanity_checks": Inert("ranks always check that their collectives match", _EITHER),
    **_with_stage3_prefix(
        {
            "module_granularity_threshold": Inert("use zeroimpl.min_unit_size", (0,), Size),
            "use_all_reduce_for_fetch_params": Inert("shards are always all-gathered", _OFF),
            "allgather_sequential": Inert("a unit is always gathered as a whole", _OFF),
        }
    ),
    "cpu_offload_use_pin_memory": Inert("use pin_memory in the offload block", _ON),
    "retain_gpu_grad_partition_until_step": Inert("offloaded gradients leave at once", _OFF),
    "zenflow": Lacking("ZenFlow", _is_there),
    "reflow": Lacking("ReFlow", _is_there),
    "zero_quantized_nontrainable_weights": Lacking("frozen weights that are stored quantized"),
    "pipeline_loading_checkpoint": Lacking("pipelined checkpoint loading"),
    "save_muon_momentum_buffer_in_memory": Inert("it lies with the optimizer's other state", _OFF),
}

# By the path of the schema's block; "" is the top level.
FOREIGN_KEYS: dict[str, dict[str, Rule]] = {
    "": _TOP,
    "zero_optimization": _ZERO,
    "zero_optimization.offload_param": {
        "buffer_size": Inert("a staging buffer takes the size of what it holds", (), Size)
    },
    "zero_optimization.offload_optimizer": {
        "fast_init": Inert("optimizer state is never written before the first step", _EITHER),
        "super_offload": Lacking("SuperOffload"),
        "cpuadam_cores_perc": None,
    },
    "checkpoint": {
        "tag_validation": Inert(
            "different tags are always an error", ("fail", "Fail", "FAIL"), Any
        ),
        "checkpoint_serialization": Inert("there is one format of checkpoints", _ON),
        "parallel_write": KeyGroup({"pipeline_stage": Lacking("pipeline parallelism")}),
        "writer": Lacking("checkpoint writers", _is_given),
    },
    "flops_profiler": {
        "recompute_fwd_factor": Inert("recomputed forwards are counted", (0,), NonNegative)
    },
    "aio": {"use_gds": Lacking("GPUDirect Storage")},
    "optimizer": {"legacy_fusion": Inert("there is one fused optimizer", _OFF)},
    "fp16": {"fp16_master_weights_and_grads": Lacking("16-bit masters")},
    "bf16": {
        "bf16_master_weights_and_grads": Lacking("16-bit masters"),
        "immediate_grad_update": Inert("gradients are always accumulated as they arrive", _ON),
    },
    "torch_autocast": {
        "lower_precision_safe_modules": Inert("use communication_data_type", ([],), Any)
    },
}
