"""DeepSpeed's keys that zeroimpl does not implement, and the rule by which `screening` treats each.

- An `Unsupported` key turns on a feature that zeroimpl lacks. It is an error if it is on.
- An `Ignored` key tunes a mechanism that zeroimpl lacks. It causes a warning, unless its
  value asks for what zeroimpl does anyway.
- A `KeyGroup` is a block of such keys.
"""

import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from zeroimpl.config.values import (
    AnyCase,
    Count,
    Flag,
    NonNegative,
    Positive,
    PositiveCount,
    Size,
    Text,
    fold,
    is_unset,
    unquote,
)


def _is_on(value: Any) -> bool:
    off: tuple[Any, ...] = (False, "no", "off", "none", "", [], {})
    return not is_unset(value) and fold(unquote(value)) not in off


def _is_enabled(value: Any) -> bool:
    """Test a value, or a block by its `enabled` key. A block without one is on if a child is."""
    if not isinstance(value, Mapping):
        return _is_on(value)
    if "enabled" in value:
        return _is_on(value["enabled"])
    return any(_is_enabled(inner) for inner in value.values() if isinstance(inner, Mapping))


def is_switched_off(block: Mapping[Any, Any]) -> bool:
    """Return whether a block's `enabled` or `device` key turns it off."""
    switch = next((key for key in ("enabled", "device") if key in block), None)
    return switch is not None and not _is_on(block[switch])


def _is_given(value: Any) -> bool:
    """Test a block that is on if it has any content, unless its `enabled` key says otherwise."""
    has_switch = isinstance(value, Mapping) and "enabled" in value
    return _is_enabled(value) if has_switch else _is_on(value)


def _is_above_one(value: Any) -> bool:
    return _is_on(value) and unquote(value) not in (1, -1)


@dataclass(frozen=True)
class Unsupported:
    feature: str
    is_on: Callable[[Any], bool] = _is_enabled


@dataclass(frozen=True)
class Ignored:
    reason: str
    silent: Container[Any]
    """The values that ask for what zeroimpl does anyway."""
    type: Any = Flag


@dataclass(frozen=True)
class KeyGroup:
    keys: Mapping[str, "Rule"]
    others: Literal["refuse", "warn", "accept"] = "warn"
    """How to treat a key that is neither listed nor a misspelling of a listed one."""


# None accepts any value. It is for a key that only matters if an unsupported feature is on.
Rule = Unsupported | Ignored | KeyGroup | None

_ON, _OFF, _EITHER = (True,), (False,), (True, False)


def _switched(feature: str) -> KeyGroup:
    """Make the rule for an unsupported feature whose block has an `enabled` key."""
    return KeyGroup({"enabled": Unsupported(feature)}, others="accept")


_AVERAGING = "zeroimpl chooses where gradients are divided by the number of ranks"
_THROUGHPUT = Ignored("progress lines always give the throughput", _ON)
_GRAPHS = Ignored("the model generates with its own layers, and no graph is captured", _OFF)
_TP_SIZE = Unsupported("tensor parallelism", _is_above_one)
_TP_BLOCK = KeyGroup({"tp_size": _TP_SIZE}, others="accept")

_TOP: dict[str, Rule] = {
    "prescale_gradients": Ignored(_AVERAGING, _OFF),
    "gradient_predivide_factor": Ignored(_AVERAGING, (1,), Positive),
    "zero_allow_untested_optimizer": Ignored("a trial decides how an optimizer runs", _ON),
    "zero_force_ds_cpu_optimizer": Ignored("every optimizer can be offloaded", _OFF),
    "disable_allgather": Ignored("shards are always all-gathered", _OFF),
    "log_level": Ignored('set the level of the Python logger "zeroimpl"', (), Any),
    "timers": KeyGroup({"throughput": KeyGroup({"enabled": _THROUGHPUT, "synchronized": None})}),
    "comet": _switched("the Comet monitor"),
    "disable_python_gc": Unsupported("control of Python's garbage collector"),
    "deterministic_mode": Unsupported("a deterministic mode"),
    "tensor_parallel": KeyGroup(
        {"autotp_size": _TP_SIZE, "tp_size": _TP_SIZE, "tp": _TP_BLOCK}, others="accept"
    ),
    "pipeline": Unsupported("pipeline parallelism", _is_given),
    "compile": KeyGroup(
        {"deepcompile": Unsupported("DeepCompile"), "enabled": Unsupported("compilation by config")}
    ),
    "data_efficiency": _switched("the data efficiency library"),
    "autotuning": _switched("autotuning"),
    "datastates": Unsupported("DataStates checkpoints", _is_given),
    "quantization": Unsupported("quantization", _is_given),
    "weight_quantization": Unsupported("weight quantization", _is_given),
    "amp": _switched("Apex AMP"),
    "nebula": _switched("Nebula checkpoints"),
    "compression_training": Unsupported("compression training"),
    "quantize_training": _switched("quantized training"),
    "sparse_gradients": Unsupported("sparse gradients"),
    "sparse_attention": Ignored("the engine leaves attention to the model", ({}, False), Any),
    "eigenvalue": _switched("eigenvalue estimation"),
    "elasticity": _switched("elastic training"),
    "graph_harvesting": Unsupported("graph harvesting"),
    "curriculum_learning": _switched("curriculum learning"),
    "progressive_layer_drop": _switched("progressive layer drop"),
}

_STAGE_3: dict[str, Rule] = {
    "module_granularity_threshold": Ignored("use zeroimpl.min_unit_size", (0,), Size),
    "use_all_reduce_for_fetch_params": Ignored("shards are always all-gathered", _OFF),
    "allgather_sequential": Ignored("a unit is always gathered as a whole", _OFF),
}

_ZERO: dict[str, Rule] = {
    "contiguous_gradients": Ignored("a unit's gradients are always contiguous", _ON),
    "reduce_scatter": Ignored("sharded gradients are always reduce-scattered", _ON),
    "use_multi_rank_bucket_allreduce": Ignored("a unit is always reduced in one collective", _ON),
    "allgather_partitions": Ignored("shards are always all-gathered", _ON),
    "allgather_bucket_size": Ignored(
        "weights are gathered a unit at a time; see zeroimpl.max_unit_size",
        range(2**28, sys.maxsize + 1),
        Size,
    ),
    "round_robin_gradients": Ignored("every rank owns an equal slice of every unit", _OFF),
    "parameter_alignment": Ignored("parameters are always aligned", _ON),
    "compute_grad_norm": Ignored("the gradient norm is always computed", _ON),
    "ignore_unused_parameters": Ignored("unused parameters are always allowed", _ON),
    "memory_efficient_linear": Ignored("no layer keeps its weight gathered for backward", _ON),
    "override_module_apply": Ignored("a sharded parameter is gathered on demand", _ON),
    "elastic_checkpoint": Ignored("it selects one of DeepSpeed's checkpoint formats", _OFF),
    "load_from_fp32_weights": Ignored("the float32 masters are always the true weights", _ON),
    "legacy_stage1": Ignored("all stages share one implementation", _OFF),
    "log_trace_cache_warnings": Ignored("there is no trace cache", _OFF),
    "enable_sanity_checks": Ignored("ranks always check that their collectives match", _EITHER),
    **_STAGE_3,
    **{f"stage3_{key}": rule for key, rule in _STAGE_3.items()},
    "cpu_offload_use_pin_memory": Ignored("use pin_memory in the offload block", _ON),
    "retain_gpu_grad_partition_until_step": Ignored("offloaded gradients leave at once", _OFF),
    "pipeline_loading_checkpoint": Unsupported("pipelined checkpoint loading"),
    "save_muon_momentum_buffer_in_memory": Ignored("it is kept with the optimizer's state", _OFF),
}


def _one_of(*names: str) -> Any:
    return Annotated[Literal[names], AnyCase]


_KERNELS = "it chooses among DeepSpeed's kernels for experts"
_DEEPEP = "it tunes DeepEP, and tokens travel by all-to-all"
_EXPERT_GRADIENTS = "the experts' gradients are computed in each backward, with their inputs'"

_EXPERTS: dict[str, Rule] = {
    "expert_tensor_parallel_size": _TP_SIZE,
    "validate_folding_routing": Ignored("it checks tensor parallelism", _OFF),
    "load_balance_coeff": Unsupported("balancing the experts' load by a bias"),
    "score_apply": Unsupported("scores on the experts' inputs", lambda v: fold(v) != "post"),
    "expert_activation": Ignored("the experts keep the model's own activation", (), Text),
    "comm_backend": Unsupported("DeepEP", lambda v: fold(v) != "comm"),
    "comm_num_sm": Ignored(_DEEPEP, (12,), PositiveCount),
    "comm_qp_margin": Ignored(_DEEPEP, (4,), Count),
    "comm_max_tokens_per_rank": Ignored(_DEEPEP, (0,), Count),
    "skip_recompute_combine": Ignored(_DEEPEP, _OFF),
    "overlap_weight_grad": Ignored(_DEEPEP, _OFF),
    "async_split_plan": Ignored("the counts of tokens travel in the layer's roll call", _OFF),
    "use_grouped_mm": Ignored("zeroimpl chooses how to multiply by the experts", _ON),
    "disable_triton_grouped_mm": Ignored(_KERNELS, _EITHER),
    "combine_impl": Ignored(
        _KERNELS, ("weighted_sum",), _one_of("weighted_sum", "fused_weighted_sum", "legacy_bmm")
    ),
    "row_weighting_impl": Ignored(_KERNELS, ("eager",), _one_of("eager", "fused", "activation")),
    "gate_up_impl": Ignored(
        "the gate and up projections are one product", ("fused",), _one_of("separate", "fused")
    ),
    "deferred_dw_flush_period": Ignored(_EXPERT_GRADIENTS, (1,), PositiveCount),
    "deferred_dw_rows_per_expert": Ignored(_EXPERT_GRADIENTS, (0,), Count),
}

# The rules for each block of the schema, by its key path. "" is the top level.
FOREIGN_KEYS: dict[str, dict[str, Rule]] = {
    "": _TOP,
    "zero_optimization": _ZERO,
    "zero_optimization.offload_param": {
        "buffer_size": Ignored("a staging buffer takes the size of what it holds", (), Size)
    },
    "zero_optimization.offload_optimizer": {
        "fast_init": Ignored("optimizer state is never written before the first step", _EITHER),
    },
    "zero_optimization.reflow": {
        "bucketwise_worker_affinity": Ignored(
            "a rank has one worker, which moves to the cores of each task",
            ("task",),
            Annotated[Literal["task", "thread"], AnyCase],
        ),
        "state_update_backward_cores": Ignored(
            "a unit's update ends before its forward, so none is left for backward",
            (),
            PositiveCount,
        ),
    },
    "expert_parallel": _EXPERTS,
    "checkpoint": {
        "tag_validation": Ignored(
            "different tags are always an error", ("fail", "Fail", "FAIL"), Any
        ),
        "checkpoint_serialization": Ignored("there is one format of checkpoints", _ON),
        "parallel_write": KeyGroup({"pipeline_stage": Unsupported("pipeline parallelism")}),
        "writer": Unsupported("checkpoint writers", _is_given),
    },
    "hybrid_engine": {
        "max_out_tokens": Ignored("pass max_new_tokens to generate", (), PositiveCount),
        "inference_tp_size": _TP_SIZE,
        "tp_gather_partition_size": None,
        "enable_graph_capture": _GRAPHS,
        "enable_cuda_graph": _GRAPHS,
    },
    "flops_profiler": {
        "recompute_fwd_factor": Ignored("recomputed forwards are counted", (0,), NonNegative)
    },
    "optimizer": {"legacy_fusion": Ignored("there is one fused optimizer", _OFF)},
    "bf16": {
        "immediate_grad_update": Ignored("gradients are always accumulated as they arrive", _ON),
    },
    "torch_autocast": {
        "lower_precision_safe_modules": Ignored("use communication_data_type", ([],), Any)
    },
}
