"""Keys and values of the config: what is understood, what is refused and what earns a warning."""

import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import zeroimpl.config
from zeroimpl.config import Config, ConfigError, ConfigWarning, load_config, read_config
from zeroimpl.config.load import examine

pytestmark = pytest.mark.filterwarnings("error::zeroimpl.config.ConfigWarning")


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def lookup(config, path):
    for key in path.split("."):
        config = getattr(config, key)
    return config


def problems(raw):
    """The message for each key path that `raw` is refused for."""
    with pytest.raises(ConfigError) as caught:
        load_config(raw)
    return dict(problem.split(": ", 1) for problem in caught.value.problems)


@pytest.mark.parametrize(
    ("path", "written", "meant"),
    [
        ("gradient_clipping", "auto", 1.0),
        ("gradient_clipping", None, 1.0),
        ("gradient_clipping", "0.5", 0.5),
        ("train_batch_size", " Auto", None),
        ("train_batch_size", 8.0, 8),
        ("steps_per_print", float("inf"), None),
        ("steps_per_print", 1e5, 100_000),
        ("communication_data_type", "BF16", "bfloat16"),
        ("data_types.grad_accum_dtype", "fp32", "float32"),
        ("torch_autocast.dtype", "torch.half", "float16"),
        ("data_types.keep_in_fp32_modules", [], []),
        ("gradient_allreduce_op", "SUM", "sum"),
        ("fp16.enabled", "True", True),
        ("fp16.enabled", "false", False),
        ("fp16.enabled", 1.0, True),
        ("zero_optimization.stage", "3", 3),
        ("zero_optimization.reduce_bucket_size", 5e8, 500_000_000),
        ("zero_optimization.prefetch_bucket_size", 15099494.4, 15_099_494),
        ("zero_optimization.prefetch_bucket_size", 0.4, 1),
        ("zero_optimization.prefetch_bucket_size", 0, 0),
        ("zero_optimization.max_live_parameters", float("inf"), sys.maxsize),
        (
            "zero_optimization.leaf_module.classes",
            [Path, "Moe"],
            [f"{Path.__module__}.Path", "Moe"],
        ),
        ("optimizer", {}, None),
    ],
)
def test_spellings_of_values(path, written, meant):
    config, findings = examine(nested(path, written))
    assert not findings.problems
    value = lookup(config, path)
    assert (value, type(value)) == (meant, type(meant))


def test_old_key_names():
    zero = {"stage3_max_reuse_distance": 7, "stage3_gather_fp16_weights_on_model_save": True}
    config = load_config({"bfloat16": {"enabled": True}, "zero_optimization": zero})
    assert config.bf16.enabled
    assert config.zero_optimization.max_reuse_distance == 7
    assert config.zero_optimization.gather_16bit_weights_on_model_save
    assert load_config({"zero_optimization": True}).zero_optimization.stage == 1


def test_two_spellings_of_a_key_must_agree():
    zero = {"max_reuse_distance": 7, "stage3_max_reuse_distance": 7}
    assert load_config({"zero_optimization": zero}).zero_optimization.max_reuse_distance == 7
    found = problems({"zero_optimization": {**zero, "max_reuse_distance": 8}})
    assert "contradicts" in found["zero_optimization.stage3_max_reuse_distance"]


def test_constructor_params_are_unquoted_and_lose_auto():
    params = {"lr": "3e-4", "betas": ["0.9", 0.95], "eps": "auto", "torch_adam": "True"}
    optimizer = load_config({"optimizer": {"type": " Adam ", "params": params}}).optimizer
    assert optimizer.type == "Adam"
    assert optimizer.params == {"lr": 3e-4, "betas": [0.9, 0.95], "torch_adam": True}


@pytest.mark.parametrize(
    ("path", "value", "remedy"),
    [
        ("zero_optimization.stage", 4, "less than or equal to 3"),
        ("zero_optimization.stage", True, "a number"),
        ("zero_optimization.stage3_max_live_parameters", -1, "0 or more"),
        ("zero_optimization.reduce_bucket_size", 0, "greater than or equal to 1"),
        ("zero_optimization.reduce_scatter", "maybe", "true or false"),
        ("zero_optimization.offload_param", "cpu", '{"device": ...}'),
        ("bfloat16.enabled", 2, "true or false"),
        ("fp16", True, '{"enabled": ...}'),
        ("train_batch_size", 2.5, "whole number"),
        ("gradient_clipping", float("nan"), "a number"),
        ("gradient_clipping", "0,5", "a number"),
        ("communication_data_type", "int8", '"bf16"'),
        ("data_types.param_dtype", "bf16", "choose float32"),
        ("zeroimpl.units", "blocks.*", "list of names"),
        ("zeroimpl.timeout", 0, "greater than 0"),
        ("zeroimpl.min_unit_size", 1e9, "at most 268435456"),
        ("zero_optimization.stage3_param_persitance_threshold", 1, "stage3_param_persistence_thr"),
        ("zero_optimization.Stage", 3, '"stage"'),
        ("zero_optimization.offload_param.devcie", "cpu", '"device"'),
        ("zero_optimizer", {"stage": 3}, '"zero_optimization"'),
        ("pf16", {"enabled": True}, '"fp16"'),
        ("tensorboard.enable", True, '"enabled"'),
        ("zero_optimization.gradient_clipping", 1, "belongs at the top level"),
        ("expert_parallel.ep_size", 2, '"autoep_size"'),
        ("expert_parallel.expert_parallel_size", 2, '"autoep_size"'),
        ("zeroimpl.colour", "red", "remove it"),
        ("zero_optimization.enabled", False, "remove it"),
        ("zero_optimization.offload_optimizer.device", "ssd", "'nvme'"),
        ("zero_optimization.offload_optimizer.ratio", 1.5, "less than or equal to 1"),
        ("zero_optimization.offload_optimizer.cpuadam_cores_perc", 80, "less than or equal to 1"),
        ("zero_optimization.reflow.num_threads", 0, "greater than or equal to 1"),
        ("zero_optimization.reflow.worker_core_type", "smt", "'logical' or 'physical'"),
        ("zero_optimization.reflow.bucketwise_worker_affinity", "core", "'task' or 'thread'"),
        ("zero_optimization.reflow.main_thread_core", 2, '"main_thread_cores"'),
        ("zero_optimization.offload_param.nvme_path", 5, "path of a directory"),
        ("aio.block_size", 1000, "multiple of 4096"),
        ("aio.thread_count", 0, "greater than or equal to 1"),
        ("zero_optimization.zero_hpz_partition_size", 0, "must be greater"),
        ("zero_optimization.mics_shard_size", -2, "must be greater"),
        ("tensor_parallel.autotp_size", 2, "tensor parallelism"),
        ("comet.enabled", "true", "Comet"),
        ("compression_training", {"pruning": {"shared": {"enabled": True}}}, "compression"),
    ],
)
def test_refusals_name_the_key_as_written_and_the_remedy(path, value, remedy):
    found = problems(nested(path, value))
    assert list(found) == [path]
    assert remedy in found[path]


def test_all_problems_come_at_once():
    found = problems(
        {
            "gradient_cliping": 1,
            "fp16": {"enabled": True, "initial_scale_power": 2, "min_loss_scale": 8},
            "bf16": {"enabled": True},
            "torch_autocast": {"enabled": True, "dtype": "fp32"},
            "optimizer": {"params": {"lr": 1}},
            "zero_optimization": {"stage": 9, "sub_group_size": "big", "zenflow": True},
        }
    )
    assert set(found) == {
        "gradient_cliping",
        "fp16.min_loss_scale",
        "bf16.enabled",
        "torch_autocast.dtype",
        "optimizer.type",
        "zero_optimization.stage",
        "zero_optimization.sub_group_size",
        "zero_optimization.zenflow",
    }


def test_disabled_leftovers_and_harmless_tuning_pass_quietly():
    zero = {
        "offload_param": {"device": "none", "nvme_path": None, "pin_memory": True},
        "zero_hpz_partition_size": "1.0",
        "mics_shard_size": "-1.0",
        "contiguous_gradients": True,
        "allgather_bucket_size": 5e8,
    }
    config = load_config(
        {
            "zero_optimization": zero,
            "amp": {"enabled": False, "opt_level": "O2"},
            "tensorboard": {"enabled": "auto", "output_path": ""},
            "aio": {"use_gds": False},
            "wall_clock_breakdown": "False",
            "prescale_gradients": False,
            "zero_allow_untested_optimizer": True,
        }
    )
    assert config.model_dump() == Config().model_dump()


def test_keys_without_effect_share_one_warning():
    raw = {"monitor_config": {}, "stage": 3, "zero_optimization": {"round_robin_gradients": True}}
    with pytest.warns(ConfigWarning) as caught:
        config = load_config(raw)
    (message,) = [str(warning.message) for warning in caught]
    assert "monitor_config: unknown key" in message
    assert 'belongs in "zero_optimization"' in message
    assert "round_robin_gradients: has no effect" in message
    assert load_config(config) is config


@pytest.mark.parametrize("on", [True, "true", False])
def test_the_old_offload_switches(on):
    zero = {"stage": 3, "cpu_offload": on, "cpu_offload_params": on}
    settings = load_config({"zero_optimization": zero}).zero_optimization
    devices = {settings.offload_optimizer.device, settings.offload_param.device}
    assert devices == {"cpu" if on else "none"}


def test_nvme_needs_a_path():
    found = problems(nested("zero_optimization.offload_optimizer.device", "NVMe"))
    assert list(found) == ["zero_optimization.offload_optimizer.nvme_path"]


def test_weights_are_offloaded_only_at_stage_3():
    with pytest.warns(ConfigWarning, match="offload_param: has no effect"):
        load_config({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}})


def test_offload_at_stage_0_is_a_warning():
    with pytest.warns(ConfigWarning, match="offload_optimizer: stage 0 shards nothing"):
        load_config({"zero_optimization": {"cpu_offload": True}})


def test_oumis_spellings():
    aio = {"block_size": 2**21, "queue_depth": 3, "single_submit": True, "overlap_events": False}
    disk = {"device": "nvme", "nvme_path": "disk"}
    written = {**disk, **aio, "thread_count": 2}
    activations = {
        "checkpoint_in_cpu": "cpu_checkpointing",
        "contiguous_checkpointing": "contiguous_memory_optimization",
        "num_checkpoints": "number_checkpoints",
        "synchronize": "synchronize_checkpoint_boundary",
    }
    zero = {
        "stage": 3,
        "offload_param": written,
        "offload_optimizer": {**written, "queue_depth": "3"},
    }
    oumi = {"zero_optimization": zero, "activation_checkpointing": dict.fromkeys(activations, 1)}
    clean = {
        "zero_optimization": {"stage": 3, "offload_param": disk, "offload_optimizer": disk},
        "aio": {**aio, "intra_op_parallelism": 2},
        "activation_checkpointing": dict.fromkeys(activations.values(), 1),
    }
    assert load_config(oumi).model_dump() == load_config(clean).model_dump()
    found = problems({**oumi, "aio": {"intra_op_parallelism": 4}})
    assert "contradicts aio.intra_op" in found["zero_optimization.offload_param.thread_count"]
    written["block_size"] = zero["offload_optimizer"]["block_size"] = 5
    assert list(problems(oumi)) == ["zero_optimization.offload_param.block_size"]


def test_the_environment_supplies_the_nvme_path(monkeypatch):
    def raw(path, device="NVMe"):
        block = {"device": device, "nvme_path": path}
        return {"zero_optimization": {"stage": 2, "offload_optimizer": block}}

    def resolved(*arguments):
        return load_config(raw(*arguments)).zero_optimization.offload_optimizer.nvme_path

    monkeypatch.setenv("ZEROIMPL_NVME_PATH", "/fast")
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("EMPTY", "")
    assert [resolved(path) for path in (None, "auto", "none", "")] == ["/fast"] * 4
    assert (resolved("$SCRATCH/a"), resolved("${SCRATCH}b")) == ("/scratch/a", "/scratchb")
    assert (resolved("/own"), resolved(None, "cpu")) == ("/own", None)
    assert resolved("$EMPTY/a", "none") == "$EMPTY/a"
    (message,) = problems(raw("$EMPTY/a")).values()
    assert "environment variable EMPTY" in message


def test_old_and_new_offload_keys_complete_each_other():
    zero = {"stage": 2, "cpu_offload": True, "offload_optimizer": {"pin_memory": False}}
    offload = load_config({"zero_optimization": zero}).zero_optimization.offload_optimizer
    assert (offload.device, offload.pin_memory) == ("cpu", False)
    zero["offload_optimizer"]["device"] = "none"
    assert (
        "contradicts"
        in problems({"zero_optimization": zero})["zero_optimization.offload_optimizer"]
    )


def test_a_block_that_is_off_may_keep_its_leftovers():
    raw = {
        "$schema": "config.schema.json",
        "fp16": {"enabled": "false", "_comment": "old"},
        "zero_optimization": {"offload_optimizer": {"device": "none", "fast_init": "soon"}},
        "tensor_parallel": {"enabled": False, "autotp_size": 4},
        "wandb": "false",
    }
    assert load_config(raw).model_dump() == Config().model_dump()
    with pytest.warns(ConfigWarning, match="wandb.entity: unknown key"):
        load_config({"wandb": {"enabled": False, "entity": "x"}})
    assert list(problems({"wandb": {"enabled": True, "entity": "x"}})) == ["wandb.entity"]


def test_a_wrong_value_in_a_block_that_is_off_is_a_warning():
    with pytest.warns(ConfigWarning, match="fp16.hysteresis: must be .* its block is off"):
        config = load_config({"fp16": {"enabled": False, "hysteresis": 0}})
    assert config.model_dump() == Config().model_dump()
    assert list(problems({"fp16": {"enabled": True, "hysteresis": 0}})) == ["fp16.hysteresis"]


def test_a_block_without_its_switch_is_a_warning():
    with pytest.warns(ConfigWarning, match='offload_optimizer: has no "device" key, so it is off'):
        load_config(nested("zero_optimization.offload_optimizer.nvme_path", "disk"))
    with pytest.warns(ConfigWarning, match='tensorboard: has no "enabled" key'):
        load_config({"tensorboard": {"output_path": "logs"}})
    autocast = {"torch_autocast": {"enabled": True, "dtype": "fp16"}, "fp16": {"loss_scale": 8}}
    assert load_config(autocast).fp16.loss_scale == 8


def test_long_context_keys_as_other_tools_have_them():
    with pytest.warns(ConfigWarning, match='cp_size: .* did you mean "sequence_parallel_size"'):
        load_config({"cp_size": 2})
    assert "zeroimpl.tiling.mlps" in problems(nested("zeroimpl.tiled_mlp", 1))["zeroimpl.tiled_mlp"]
    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    filled_in_by_trainer = load_config(
        {**sizes, "train_batch_size": 8, "sequence_parallel_size": 2}
    )
    with pytest.raises(ConfigError, match=r"set it to 4 .* ParallelismConfig\(.*sp_size=2"):
        filled_in_by_trainer.batch_sizes(4)


def test_dotted_keys_and_accelerates_launch_file():
    with pytest.warns(ConfigWarning, match='"reduce_bucket_size" belongs in "zero_optimization"'):
        load_config({"zero_optimization.reduce_bucket_size": 1})
    sizes = (
        "reduce_bucket_size",
        "stage3_param_persistence_threshold",
        "stage3_prefetch_bucket_size",
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        as_trl_writes = load_config({f"zero_optimization.{key}": 0.9 for key in sizes})
    assert as_trl_writes.zero_optimization == load_config({}).zero_optimization
    assert (
        '"stage" belongs in' in problems({"zero_optimization.stage": 3})["zero_optimization.stage"]
    )
    launch = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "DEEPSPEED"}
    assert "accelerate launch" in problems(launch)["compute_environment"]


def test_a_wrong_value_hides_no_problem_of_its_neighbours():
    zero = {"sub_group_size": "big", "offload_optimizer": {"device": "nvme", "ratio": 2}}
    found = problems({"zero_optimization": zero})
    assert {path.split(".")[-1] for path in found} == {"sub_group_size", "ratio", "nvme_path"}


@pytest.mark.parametrize(
    ("block", "warning"),
    [
        ({"prof_ops": ["all_reduce"]}, "while prof_all is true"),
        ({"prof_all": False, "prof_ops": ["scatter"]}, "never calls scatter"),
        ({"prof_all": False}, "nothing is logged"),
    ],
)
def test_collectives_that_will_not_be_logged(block, warning):
    with pytest.warns(ConfigWarning, match=warning):
        load_config({"comms_logger": {"enabled": True, **block}})


def batch_sizes(total, micro, accumulation):
    raw = {
        "train_batch_size": total,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
    }
    return load_config(raw).batch_sizes(world_size=4)


@pytest.mark.parametrize(
    ("given", "resolved"),
    [
        ((None, None, None), (None, None, 1)),
        ((None, None, 3), (None, None, 3)),
        ((24, None, None), (24, 6, 1)),
        ((None, 2, None), (8, 2, 1)),
        ((24, 2, None), (24, 2, 3)),
        ((24, None, 3), (24, 2, 3)),
        ((None, 2, 3), (24, 2, 3)),
        ((24, 2, 3), (24, 2, 3)),
    ],
)
def test_batch_sizes(given, resolved):
    assert batch_sizes(*given) == resolved


@pytest.mark.parametrize(
    ("given", "remedy"),
    [((48, 2, 3), "set it to 24"), ((2, None, None), "such as 4"), ((20, 2, None), "such as 24")],
)
def test_batch_sizes_that_do_not_multiply_out(given, remedy):
    with pytest.raises(ConfigError, match=f"^train_batch_size: .*{remedy}"):
        batch_sizes(*given)


def test_the_config_as_written_is_kept_apart_from_the_callers_dict():
    raw = {"bfloat16": {"enabled": "auto"}}
    config = load_config(raw)
    read_config(raw)["bfloat16"].clear()
    assert raw == {"bfloat16": {"enabled": "auto"}}
    raw["bfloat16"].clear()
    read_config(config)["bfloat16"].clear()
    assert read_config(config) == {"bfloat16": {"enabled": "auto"}}


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(ConfigError("a: x", "b: y")))
    assert str(error) == "the config has 2 problems:\n  a: x\n  b: y"


def test_loading_a_config_does_not_import_torch():
    # A bare stand-in for the parent package, which is free to import torch.
    script = f"""
import sys, types
sys.modules["zeroimpl"] = types.ModuleType("zeroimpl")
sys.modules["zeroimpl"].__path__ = [{str(Path(zeroimpl.config.__file__).parents[1])!r}]
from zeroimpl.config import load_config
load_config(None)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
