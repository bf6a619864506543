"""The contents of the alias: each DeepSpeed module, and the object behind each of its names.

`NAMES[module][name]` is a "module:attribute" string, which `alias` resolves at the name's first
use, so that this table imports nothing. `explain_missing` words the error for any other name.
"""

import os

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
"""The file of variables for other nodes. `accelerate launch` imports it, even on one node."""

VERSION = "0.20.3+zeroimpl"
"""The release whose behaviour zeroimpl follows. The metadata in `site/` says the same."""
MAJOR, MINOR, PATCH = 0, 20, 3
NO_GIT = "unknown"
"""The hash and branch that DeepSpeed, too, reports when it was not built from a git clone."""


def _from(module: str, names: str = "", **renamed: str) -> dict[str, str]:
    """Map `names`, which are the same in DeepSpeed, and `deepspeed_name="ours"` into `module`."""
    pairs = {name: name for name in names.split()} | renamed
    return {theirs: f"{module}:{ours}" for theirs, ours in pairs.items()}


_UTILS = "zeroimpl.compat.zero_utils"
_ACCELERATOR = _from("zeroimpl.compat.accelerator", "get_accelerator")
_CHECKPOINTING = _from(
    "zeroimpl.checkpointing", "checkpoint configure is_configured non_reentrant_checkpoint reset"
)
_COMM = _from(
    "zeroimpl.compat.distributed",
    "get_local_rank get_rank get_world_group get_world_size init_distributed",
) | _from(
    "torch.distributed",
    """ProcessGroup ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce
    all_to_all all_to_all_single barrier batch_isend_irecv broadcast broadcast_object_list
    destroy_process_group gather get_backend get_global_rank irecv is_available is_initialized
    isend monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor scatter
    send""",
)
_COMM |= _from("zeroimpl.monitor.timers", "log_summary")
_CONFIG_ERROR = _from("zeroimpl.config", DeepSpeedConfigError="ConfigError")
_ENGINE = _from("zeroimpl.engine.engine", DeepSpeedEngine="ZeroEngine")
_LOGGING = _from("zeroimpl.compat.distributed", "log_dist logger")
_OPTIMIZER = _from("zeroimpl.optim.sharded_optimizer", DeepSpeedOptimizer="ShardedOptimizer")
_CPU_ADAM = _from("zeroimpl.compat.optimizers", "DeepSpeedCPUAdam")
_FUSED_ADAM = _from("zeroimpl.compat.optimizers", "FusedAdam")
_LEAF_MODULES = _from(
    "zeroimpl.compat.leaf_modules",
    """get_z3_leaf_modules set_z3_leaf_modules set_z3_leaf_modules_by_name
    set_z3_leaf_modules_by_suffix unset_z3_leaf_modules z3_leaf_module""",
)
_ACCESSORS = {
    name: f"zeroimpl.zero.accessors:{name}"
    for verb in ("get", "set")
    for extent in ("full", "local")
    for name in (f"safe_{verb}_{extent}_{x}" for x in ("fp32_param", "grad", "optimizer_state"))
}
_ACCESSORS |= _from("zeroimpl.zero.accessors", "safe_update_full_grad_vectorized")
_ACCESSORS |= _from(_UTILS, "safe_get_full_fp32_param safe_get_local_fp32_param")
_LOADER = _from("zeroimpl.compat.initialize", "RepeatingLoader")
_TILING = _from("zeroimpl.zero", "TiledLinear TiledLinearReturnBias")
_PARTITIONING = (
    _from("zeroimpl.zero", "GatheredParameters Init")
    | _from("zeroimpl.sharding.parameters.ds_attributes", "ZeroParamStatus")
    | _from(_UTILS, "register_external_parameter unregister_external_parameter")
)
_MICS = _from("zeroimpl.zero", MiCS_Init="Init")
_GENERATION = _from(_UTILS, "unwrap_model_for_generation")
_ESTIMATORS = {
    stage: _from("zeroimpl.compat.estimators", f"{name} {name}_all_cold {name}_all_live")
    for stage in (2, 3)
    for name in [f"estimate_zero{stage}_model_states_mem_needs"]
}

NAMES: dict[str, dict[str, str]] = {
    "deepspeed": {
        **_from(__name__, __version__="VERSION", version="VERSION", __version_major__="MAJOR"),
        **_from(__name__, __version_minor__="MINOR", __version_patch__="PATCH"),
        **_from(__name__, __git_hash__="NO_GIT", __git_branch__="NO_GIT"),
        **_from("zeroimpl.compat.initialize", "add_config_arguments"),
        **_from("zeroimpl.compat.clients", "initialize"),
        **_from("zeroimpl.compat.distributed", "init_distributed"),
        **(_ACCELERATOR | _CONFIG_ERROR | _ENGINE | _LOGGING | _OPTIMIZER),
    },
    "deepspeed.accelerator": _ACCELERATOR,
    "deepspeed.accelerator.real_accelerator": _ACCELERATOR,
    "deepspeed.checkpoint.utils": _from(_UTILS, "clone_tensors_for_torch_save"),
    "deepspeed.checkpointing": _CHECKPOINTING,
    "deepspeed.comm": _COMM,
    "deepspeed.comm.comm": _COMM,
    "deepspeed.env_report": _from("zeroimpl.tools.doctor", main="report", cli_main="report"),
    "deepspeed.git_version_info": _from(
        __name__, version="VERSION", git_hash="NO_GIT", git_branch="NO_GIT"
    ),
    "deepspeed.launcher.runner": _from(__name__, "DEEPSPEED_ENVIRONMENT_NAME")
    | {"main": "zeroimpl.cli.as_deepspeed:deepspeed_main"},
    "deepspeed.linear": _from(
        "zeroimpl.linear", "Init LoRAConfig OptimizedLinear QuantizationConfig init_lora"
    ),
    "deepspeed.linear.config": _from("zeroimpl.linear", "LoRAConfig QuantizationConfig"),
    "deepspeed.linear.context_manager": _from("zeroimpl.linear", "Init init_lora"),
    "deepspeed.linear.optimized_linear": _from(
        "zeroimpl.linear", "LoRAOptimizedLinear OptimizedLinear"
    ),
    "deepspeed.linear.quantization": _from("zeroimpl.linear", "QuantizedLinear QuantizedParameter"),
    "deepspeed.moe.experts": _from("zeroimpl.moe.layer", "Experts"),
    "deepspeed.moe.layer": _from("zeroimpl.moe.layer", "Experts MOELayer MoE TopKGate"),
    "deepspeed.moe.sharded_moe": _from("zeroimpl.moe.layer", "MOELayer")
    | _from("zeroimpl.moe.gating", "TopKGate top1gating top2gating topkgating"),
    "deepspeed.moe.utils": _from(
        "zeroimpl.moe.utils",
        """configure_moe_param_groups has_moe_layers is_moe_param is_moe_param_group
        split_params_grads_into_shared_and_expert_params
        split_params_into_different_moe_groups_for_optimizer
        split_params_into_shared_and_expert_params""",
    ),
    "deepspeed.ops.adagrad": _from("zeroimpl.compat.optimizers", "DeepSpeedCPUAdagrad"),
    "deepspeed.ops.adam": _CPU_ADAM | _FUSED_ADAM,
    "deepspeed.ops.adam.cpu_adam": _CPU_ADAM,
    "deepspeed.ops.adam.fused_adam": _FUSED_ADAM,
    "deepspeed.ops.lamb": _from("zeroimpl.optim.optimizers.lamb", FusedLamb="Lamb"),
    "deepspeed.ops.lion": _from("zeroimpl.compat.optimizers", "DeepSpeedCPULion FusedLion"),
    "deepspeed.runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "deepspeed.runtime.base_optimizer": _OPTIMIZER,
    "deepspeed.runtime.config": _CONFIG_ERROR,
    "deepspeed.runtime.dataloader": _LOADER,
    "deepspeed.runtime.engine": _ENGINE,
    "deepspeed.runtime.lr_schedules": _from(
        "zeroimpl.optim.lr_schedules",
        "LRRangeTest OneCycle VALID_LR_SCHEDULES WarmupCosineLR WarmupDecayLR WarmupLR",
    ),
    "deepspeed.runtime.sequence_parallel.ulysses_sp": _from(
        "zeroimpl.tiling", "TiledFusedLogitsLoss TiledMLP sequence_tiled_compute"
    )
    | _from("zeroimpl.sequence", "UlyssesSPAttentionHF UlyssesSPDataLoaderAdapter"),
    "deepspeed.runtime.sequence_parallel.parallel_state_sp": _from(
        "zeroimpl.parallel.ulysses.parallel_state",
        """get_model_parallel_group get_model_parallel_rank get_model_parallel_world_size
        get_sequence_data_parallel_group get_sequence_data_parallel_rank
        get_sequence_data_parallel_world_size get_sequence_parallel_group
        get_sequence_parallel_rank get_sequence_parallel_world_size initialize_sequence_parallel""",
    ),
    "deepspeed.runtime.utils": _from(
        "zeroimpl.compat.distributed", "move_to_device see_memory_usage"
    ),
    "deepspeed.runtime.zero": _PARTITIONING | _MICS | _TILING | _GENERATION,
    "deepspeed.runtime.zero.mics": _MICS,
    "deepspeed.runtime.zero.offload_config": _from(
        "zeroimpl.sharding.offloading", "OffloadStateTypeEnum"
    )
    | _from(_UTILS, "OffloadDeviceEnum"),
    "deepspeed.runtime.zero.partition_parameters": {
        **(_PARTITIONING | _ACCELERATOR),
        **_from(_UTILS, "zero_wrapper_for_fp_tensor_constructor"),
        **_from("torch", _orig_torch_arange="arange"),
    },
    "deepspeed.runtime.zero.stage3": _GENERATION | _ESTIMATORS[3],
    "deepspeed.runtime.zero.stage_1_and_2": _ESTIMATORS[2],
    "deepspeed.runtime.zero.tiling": _TILING,
    "deepspeed.sequence.layer": _from("zeroimpl.sequence", "DistributedAttention"),
    "deepspeed.utils": _ACCESSORS | _LEAF_MODULES | _LOADER | _LOGGING,
    "deepspeed.utils.groups": _from(
        "zeroimpl.moe.groups",
        """_get_expert_data_parallel_group _get_expert_data_parallel_group_dict
        _get_expert_data_parallel_group_ranks _get_expert_data_parallel_rank
        _get_expert_data_parallel_world_size _get_expert_parallel_group
        _get_expert_parallel_group_dict _get_expert_parallel_group_ranks _get_expert_parallel_rank
        _get_expert_parallel_src_rank _get_expert_parallel_world_size
        _get_max_expert_parallel_group _get_max_expert_size _get_max_expert_size_name""",
    )
    | _from(
        "zeroimpl.parallel.ulysses.groups",
        """_get_data_parallel_group _get_data_parallel_group_ranks _get_data_parallel_rank
        _get_data_parallel_world_size _get_model_parallel_world_size
        _get_sequence_data_parallel_group _get_sequence_data_parallel_rank
        _get_sequence_data_parallel_world_size _get_sequence_parallel_group
        _get_sequence_parallel_rank _get_sequence_parallel_world_size""",
    ),
    "deepspeed.utils.logging": _LOGGING,
    "deepspeed.utils.tensor_fragment": _ACCESSORS,
    "deepspeed.utils.zero_to_fp32": _from(
        "zeroimpl.checkpoint",
        """convert_zero_checkpoint_to_fp32_state_dict get_fp32_state_dict_from_zero_checkpoint
        load_state_dict_from_zero_checkpoint""",
    )
    | _from(_UTILS, "get_model_state_file get_optim_files"),
    "deepspeed.zero": _PARTITIONING | _MICS | _TILING | _GENERATION,
}

MODULES = frozenset(
    name.rsplit(".", depth)[0] for name in NAMES for depth in range(name.count(".") + 1)
)
"""The modules of `NAMES`, and their parent packages."""

_REMEDIES = {
    "init_inference InferenceEngine inference module_inject": (
        "It has no inference kernels; initialize() without an optimizer runs a sharded model."
    ),
    "PipelineEngine PipelineModule pipe": "It has no pipeline parallelism.",
    "tp_model_init tensor_parallel": "It has no tensor parallelism.",
    "_SeqAllToAll single_all_to_all fpdt_layer": "Wrap the attention in DistributedAttention.",
    "cross_entropy": "Take each rank's loss on its own tokens; the engine adds up the gradients.",
    "auto_sp autosp_detector": "Set sequence_parallel_size, and give the engine whole batches.",
    "op_builder": "Its kernels are built when it is installed, so remove this use.",
    "profiling flops_profiler": "Enable the config's flops_profiler block instead.",
    "elasticity": "DeepSpeed has removed it too. Checkpoints load on any number of ranks.",
    "DeepSpeedZeroOptimizer DeepSpeedZeroOptimizer_Stage3": (
        "It has no class for each stage to patch. In place of axolotl's lora_fp32_gradients, set "
        'data_types.grad_accum_dtype and communication_data_type to "fp32".'
    ),
    "OnDevice": 'Build the model under torch.device("meta").',
    "ds_to_universal": "Its checkpoints load on any number of ranks as they are.",
}


def explain_missing(path: str) -> str:
    """Return the message for a module or a name that the alias does not have, with a remedy."""
    last = path.rpartition(".")[2]
    remedies = (remedy for names, remedy in _REMEDIES.items() if last in names.split())
    remedy = next(remedies, "Remove this use, or run the job without the alias.")
    return f"In this job deepspeed stands for zeroimpl, which does not have {path}. {remedy}"
