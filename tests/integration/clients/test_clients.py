"""Scripts written for DeepSpeed's clients get, under the alias, what they get without DeepSpeed."""

import json

import pytest
import safetensors.torch
import torch
from aliased import JobFailed, job
from paths import SUPPORT
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.tools.drop_in import SCRIPT, trainer_config
from zeroimpl import cli
from zeroimpl.checkpoint import get_fp32_state_dict_from_zero_checkpoint

CLIENTS = SUPPORT / "clients"
SMALL_UNITS = {"zeroimpl": {"min_unit_size": 0, "timeout": 200}}
HOST = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
GATHER = "stage3_gather_16bit_weights_on_model_save"
COMMON = """
    --use_cpu --max_steps 4 --logging_steps 1 --report_to none --save_strategy no --disable_tqdm 1
    --learning_rate 1e-2 --adam_epsilon 1e-3 --weight_decay 0.1 --output_dir out
"""
SAVING = ("--save_strategy", "steps", "--save_steps", 2)
TRAINER = f"{COMMON} --do_train --do_eval --length 13 --gradient_accumulation_steps 2"


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The folder of a tiny GPT-2, and of a tokenizer of single characters."""
    folder = tmp_path_factory.mktemp("pretrained")
    job(CLIENTS / "make_model.py", folder, ranks=0)
    return folder


@pytest.fixture(scope="module")
def plain(pretrained):
    """What one process makes of both ranks' batches, for some flags."""
    known = {}

    def result(*flags):
        if flags not in known:
            batch = ("--per_device_train_batch_size", 4)
            arguments = (*TRAINER.split(), "--model", pretrained, *batch, *flags)
            (known[flags],) = job(SCRIPT, *arguments, ranks=0)
            assert known[flags]["engine"] is None
        return known[flags]

    return result


@pytest.fixture
def config_file(tmp_path):
    def write(blocks=None, **zero):
        path = tmp_path / "ds_config.json"
        path.write_text(json.dumps(trainer_config(**zero) | SMALL_UNITS | (blocks or {})))
        return path

    return write


@pytest.fixture
def trainer(pretrained, config_file):
    def run(*flags, **config):
        batches = ("--per_device_train_batch_size", 2, "--per_device_eval_batch_size", 1)
        arguments = (*TRAINER.split(), "--model", pretrained, *batches, *flags)
        ranks = job(SCRIPT, *arguments, "--deepspeed", config_file(**config))
        assert_sharded(ranks, config["stage"])
        return ranks[0]

    return run


def assert_sharded(ranks, stage, released=True):
    for rank in ranks:
        engine = rank["engine"]
        assert engine is not None and engine["stage"] == stage
        if stage == 3 and released:
            assert 0 < engine["stats"].peak_live_parameters < engine["parameters"]
        assert_same_weights(rank["weights"], ranks[0]["weights"], 0)


def assert_same_weights(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def series(result, key):
    return [entry[key] for entry in result["history"] if key in entry]


def assert_same_run(found, expected, keys=("loss", "grad_norm", "learning_rate", "eval_loss")):
    for key in keys:
        assert series(expected, key), key
        assert series(found, key) == pytest.approx(series(expected, key), rel=1e-4, abs=1e-6), key
    assert_same_weights(found["weights"], expected["weights"])


def after(entries, result):
    return result | {"history": result["history"][entries:]}


def saved(folder, name="model"):
    return safetensors.torch.load_file(folder / f"{name}.safetensors")


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_trainer_trains_evaluates_saves_and_resumes(trainer, plain, stage, tmp_path):
    found = trainer(*SAVING, "--output_dir", tmp_path, stage=stage)
    assert_same_run(found, plain())
    assert_same_weights(saved(tmp_path), found["weights"], 0)
    if stage in (1, 3):
        resumed = trainer("--resume_from_checkpoint", tmp_path / "checkpoint-2", stage=stage)
        assert series(resumed, "loss") == series(found, "loss")
        assert_same_weights(resumed["weights"], found["weights"], 0)


def test_trainer_loads_the_best_model_into_the_engine_that_has_trained(trainer, tmp_path):
    """The best is the one of the highest loss, so that it is not the last."""
    best = "--load_best_model_at_end --eval_strategy steps --eval_steps 2 --greater_is_better 1"
    found = trainer(*SAVING, *best.split(), "--output_dir", tmp_path, stage=3)
    early, late, final = series(found, "eval_loss")
    assert final == early > late
    assert_same_weights(found["weights"], saved(tmp_path / "checkpoint-2"), 0)


def test_trainer_evaluates_the_average_of_a_schedule_free_optimizer(pretrained, tmp_path):
    path = tmp_path / "ds_config.json"
    blocks = {
        k: v for k, v in trainer_config(stage=3).items() if k not in ("optimizer", "scheduler")
    }
    path.write_text(json.dumps(blocks | SMALL_UNITS))
    flags = (*COMMON.split(), "--eval_strategy", "steps", "--eval_steps", 2, "--model", pretrained)
    script = (CLIENTS / "with_schedule_free.py", *flags, "--per_device_train_batch_size")
    (expected,) = job(*script, 4, ranks=0)
    found = job(*script, 2, "--deepspeed", path, *SAVING, "--output_dir", tmp_path)
    assert_sharded(found, 3)
    assert_same_run(found[0], expected)
    resume = ("--resume_from_checkpoint", tmp_path / "checkpoint-2")
    resumed = job(*script, 2, "--deepspeed", path, *resume)
    assert_same_weights(resumed[0]["weights"], found[0]["weights"], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optim", "offload"), [("adamw_bnb_8bit", {}), ("adafactor", HOST), ("galore_adamw", {})]
)
def test_trainer_runs_the_optimizer_that_optim_names(optim, offload, tmp_path):
    """Under offload, Accelerate would swap it for Adam."""
    path, blocks = tmp_path / "ds_config.json", trainer_config(stage=3, **offload)
    blocks = {k: v for k, v in blocks.items() if k not in ("optimizer", "scheduler")}
    path.write_text(json.dumps(blocks | SMALL_UNITS))
    flags = (*COMMON.split(), "--optim", optim, "--model", tmp_path / "model")
    script = (CLIENTS / "with_optim.py", *flags, "--per_device_train_batch_size")
    (expected,) = job(*script, 4, ranks=0)
    found = job(*script, 2, "--deepspeed", path, *SAVING, "--output_dir", tmp_path)
    assert_sharded(found, 3)
    assert series(found[0], "loss") == pytest.approx(series(expected, "loss"), rel=1e-4)
    assert_same_weights(found[0]["weights"], expected["weights"], 2e-4)
    resume = ("--resume_from_checkpoint", tmp_path / "checkpoint-2")
    resumed = job(*script, 2, "--deepspeed", path, *resume)
    assert_same_weights(resumed[0]["weights"], found[0]["weights"], 0)


def test_trainer_that_may_not_gather_saves_a_checkpoint_in_the_models_place(trainer, tmp_path):
    found = trainer("--output_dir", tmp_path, stage=3, **{GATHER: False})
    state = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    assert state.pop("lm_head.weight") is state["transformer.wte.weight"]
    assert_same_weights(state, found["weights"], 0)


def test_trainer_offloads_to_the_host_and_resumes_without(trainer, plain, tmp_path):
    """Accelerate swaps the optimizer for DeepSpeedCPUAdam, which the schedule must still reach."""
    found = trainer(*SAVING, "--output_dir", tmp_path, stage=3, **HOST)
    assert_same_run(found, plain())
    assert found["engine"]["memory"].on_host > 0
    assert_same_run(trainer("--resume_from_checkpoint", tmp_path / "checkpoint-2", stage=2), found)


def test_trainer_offloads_to_disk_with_the_optimizer_of_the_config(trainer, plain, tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    params = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    found = trainer(
        *("--weight_decay", 0),
        blocks={"optimizer": {"type": "AdamW", "params": params}},
        stage=3,
        offload_optimizer=disk,
        offload_param=disk | {"max_in_cpu": 0},
    )
    assert_same_run(found, plain("--weight_decay", 0), keys=("loss", "grad_norm", "eval_loss"))
    assert found["engine"]["memory"].on_disk > 0


def test_trainer_in_bf16(trainer, plain):
    found = trainer("--bf16", stage=3)
    assert found["engine"]["dtypes"] == {torch.bfloat16}
    for key in ("loss", "eval_loss"):
        assert series(found, key) == pytest.approx(series(plain(), key), abs=0.02)


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_with_lora_and_gradient_checkpointing(trainer, plain, pretrained, stage, tmp_path):
    flags = ("--lora", "--gradient_checkpointing")
    found = trainer(*flags, *SAVING, "--output_dir", tmp_path, stage=stage)
    assert_same_run(found, plain("--lora"))
    adapters = {k.replace(".default", ""): v for k, v in found["weights"].items() if "lora" in k}
    assert_same_weights(saved(tmp_path, "adapter_model"), adapters, 0)
    resumed = trainer(*flags, "--resume_from_checkpoint", tmp_path / "checkpoint-2", stage=stage)
    assert_same_weights(resumed["weights"], found["weights"], 0)
    export = ["checkpoint", "export", str(tmp_path / "checkpoint-2")]
    assert cli.main([*export, str(tmp_path / "adapter"), "--adapter"]) == 0
    ours, trainers = (saved(tmp_path / one, "adapter_model") for one in ("adapter", "checkpoint-2"))
    assert_same_weights(ours, trainers, 0)
    assert cli.main([*export, str(tmp_path / "merged"), "--merge", f"--base={pretrained}"]) == 0
    assert saved(tmp_path / "merged").keys() == saved(pretrained).keys()


def test_trainer_evaluates_without_training(trainer, plain, pretrained):
    scheduler = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}
    found = trainer("--do_train", False, blocks=scheduler, stage=3)
    assert_same_run(found, plain("--do_train", False), keys=["eval_loss"])
    assert_same_weights(found["weights"], saved(pretrained), 0)


def test_trainer_resumes_the_optimizer_and_scheduler_of_the_config(trainer, tmp_path):
    rates = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    blocks = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": rates},
    }
    flags, config = (
        ("--bf16", "--warmup_steps", 2, "--max_steps", 5),
        {"blocks": blocks, "stage": 2},
    )
    found = trainer(*flags, *SAVING, "--output_dir", tmp_path, **config)
    assert series(found, "learning_rate") == pytest.approx([0, 1e-2, 1e-2, 2e-2 / 3, 1e-2 / 3])
    resumed = trainer(*flags, "--resume_from_checkpoint", tmp_path / "checkpoint-4", **config)
    assert_same_weights(resumed["weights"], found["weights"], 0)


@pytest.mark.parametrize("kind", ["experts", "classifier", "translator"])
def test_trainer_with_other_kinds_of_model(kind, config_file, tmp_path):
    """Trainer's count of tokens over all ranks is off, as BERT and T5 make no use of it."""
    flags = f"{COMMON} --gradient_accumulation_steps 2 --average_tokens_across_devices 0".split()
    command = (CLIENTS / "with_other_models.py", kind, tmp_path / "model", *flags)
    job(*command, ranks=0)
    command += ("--do_train", "--per_device_eval_batch_size", 1, "--per_device_train_batch_size")
    (expected,) = job(*command, 4, ranks=0)
    ranks = job(*command, 2, "--deepspeed", config_file(stage=3))
    assert_sharded(ranks, 3, released=False)
    assert_same_run(ranks[0], expected, ("loss", "grad_norm", "eval_loss", "eval_sum"))


def test_trainer_takes_a_config_with_comments(pretrained, plain, config_file):
    path = config_file(stage=3)
    path.write_text("// from a tutorial\n" + path.read_text().replace('"stage": 3', 'stage: "3"'))
    command = (SCRIPT, *TRAINER.split(), "--model", pretrained, "--deepspeed", path)
    ranks = job(*command, "--per_device_train_batch_size", 2, "--per_device_eval_batch_size", 1)
    assert_sharded(ranks, 3)
    assert_same_run(ranks[0], plain())
    path.write_text('{"zero_optimization": {"stage": 3}\n"bf16"}')
    with pytest.raises(JobFailed, match=r"ConfigError: .*ds_config.json: is not JSON at line 2"):
        job(*command)


def test_cpu_ranks_that_accelerate_takes_for_one_are_refused(trainer):
    with pytest.raises(JobFailed, match=r"counts 1 process in a job of 2.*use_cpu=True"):
        trainer("--use_cpu", False, stage=2)


def test_a_null_optimizer_that_trainer_takes_for_a_block_is_refused(trainer):
    with pytest.raises(JobFailed, match="optimizer: Accelerate has taken this key"):
        trainer(stage=2, blocks={"optimizer": None})


def launched_with(stage, **more):
    """The variables that `accelerate launch --use_deepspeed` sets."""
    settings = {"ZERO_STAGE": stage, "ZERO3_INIT": stage == 3, **more}
    return {
        "ACCELERATE_USE_DEEPSPEED": True,
        "ACCELERATE_GRADIENT_CLIPPING": 1.0,
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": 2,
        **{f"ACCELERATE_DEEPSPEED_{name}": value for name, value in settings.items()},
    }


@pytest.fixture(scope="module")
def plain_loop(pretrained):
    return job(CLIENTS / "with_accelerate.py", pretrained, "--batch", 4, ranks=0)[0]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_accelerate_loop(pretrained, plain_loop, stage, tmp_path):
    variables = launched_with(stage, OFFLOAD_OPTIMIZER_DEVICE="cpu" if stage == 2 else "none")
    command, keys = (CLIENTS / "with_accelerate.py", pretrained), ("loss", "grad_norm")
    ranks = job(*command, "--save", tmp_path, variables=variables)
    assert_sharded(ranks, stage, released=False)
    assert_same_run(ranks[0], plain_loop, keys)
    if stage == 3:
        resumed = job(*command, "--resume", tmp_path, variables=variables)
        assert_same_run(resumed[0], after(4, plain_loop), keys)


SYNC = "--sync_ref_model --ref_model_sync_steps 2"
TRL = {
    "sft": "",
    "dpo": SYNC,
    "grpo": f"{SYNC} --beta 0.1 --num_generations 2 --max_completion_length 6",
}


@pytest.mark.parametrize("method", TRL)
def test_trl(pretrained, config_file, method):
    """Each rank samples its own completions, so the plain run has two ranks as well."""
    flags = f"{COMMON} --bf16 0 --per_device_train_batch_size 2 {TRL[method]}".split()
    command = (CLIENTS / "with_trl.py", method, pretrained, *flags)
    expected = job(*command)[0]
    assert min(series(expected, "grad_norm")) > 0
    for stage in (2, 3):
        ranks = job(*command, "--deepspeed", config_file(stage=stage))
        assert_sharded(ranks, stage, released=method == "sft")
        assert_same_run(ranks[0], expected, keys=("loss", "grad_norm"))


def test_trainer_reads_tiled_logits(pretrained, config_file):
    flags = f"{COMMON} --label_smoothing_factor 0.1 --per_device_eval_batch_size 1".split()
    command = (CLIENTS / "reading_logits.py", pretrained, *flags, "--per_device_train_batch_size")
    tiling = {"enabled": True, "mlp_tokens": 7, "logits_tokens": 7}
    path = config_file({"zeroimpl": SMALL_UNITS["zeroimpl"] | {"tiling": tiling}}, stage=3)
    found, expected = job(*command, 2, "--deepspeed", path)[0], job(*command, 4, ranks=0)[0]
    assert_same_run(found, expected, keys=("loss", "grad_norm", "eval_largest"))


def test_lightning_fits_validates_resumes_and_converts(tmp_path):
    script, keys = CLIENTS / "with_lightning.py", ("loss", "eval_loss")
    (expected,) = job(script, 0, ranks=0)
    ranks = job(script, 3, "--offload", "--save", tmp_path)
    assert_sharded(ranks, 3, released=False)
    assert_same_run(ranks[0], expected, keys)
    whole = torch.load(tmp_path / "whole.ckpt")
    assert (whole["epoch"], whole["hyper_parameters"]) == (1, {"width": 7})
    assert_same_weights(whole["state_dict"], ranks[0]["weights"], 0)
    resumed = job(script, 2, "--resume", tmp_path / "epoch=0.ckpt")
    assert_same_run(resumed[0], after(4, expected), keys)


@pytest.mark.parametrize(
    ("loop", "stages"),
    [("automatic", [1, 3]), ("unmanaged", [2]), ("manual", [2]), ("fabric", [3])],
)
def test_lightning_accumulates_as_it_does_without_deepspeed(loop, stages):
    script = CLIENTS / "with_lightning_accumulation.py"
    (expected,) = job(script, 0, loop, ranks=0)
    for stage in stages:
        ranks = job(script, stage, loop)
        assert_sharded(ranks, stage, released=False)
        assert_same_weights(ranks[0]["weights"], expected["weights"], 1e-6)
        assert ranks[0]["history"] == expected["history"]


def test_fabric_trains_and_resumes(tmp_path):
    script = CLIENTS / "with_fabric.py"
    (expected,) = job(script, 0, ranks=0)
    ranks = job(script, 3, "--save", tmp_path)
    assert_sharded(ranks, 3, released=False)
    assert_same_run(ranks[0], expected, ["loss"])
    assert_same_run(job(script, 3, "--resume", tmp_path)[0], after(2, expected), ["loss"])


def test_a_loop_of_deepspeeds_own_calls():
    """It also compiles a function, which makes torch inspect what the alias has added to Tensor."""
    ranks = job(CLIENTS / "by_hand.py", 3)
    assert_sharded(ranks, 3, released=False)
    assert_same_run(ranks[0], job(CLIENTS / "by_hand.py", 0, ranks=0)[0], ("loss", "grad_norm"))
    assert_same_weights(*series(ranks[0], "saved"), ranks[0]["weights"], 0)


@pytest.mark.parametrize(
    "way", ["skips within the epoch", "sets the epoch", "skips all used batches", "asks the engine"]
)
def test_a_deepspeed_script_resumes_its_loader_in_its_own_way(way, tmp_path):
    """An epoch has four batches. The job stops inside two epochs, and at the end of one."""
    script = CLIENTS / "skipping_used_batches.py"
    parts = [job(script, tmp_path, stop, way) for stop in (1, 8, 10, 15)]
    rows = torch.randn(15, 3, generator=torch.Generator().manual_seed(0))
    for rank in range(2):
        sampler, expected = DistributedSampler(rows, 2, rank), []
        for epoch in range(4):
            sampler.set_epoch(epoch)
            expected += [batch.tolist() for batch in DataLoader(rows, 2, sampler=sampler)]
        assert [batch for part in parts for batch in part[rank]["history"]] == expected[:15]


@pytest.mark.parametrize(
    ("family", "stage", "flags"),
    [("mixtral", 2, ()), ("gpt_oss", 3, ()), ("qwen3_moe", 2, ("--lora",))],
)
def test_trainer_splits_experts_by_one_config_line(family, stage, flags, config_file, tmp_path):
    """The router's loss depends on how a batch is divided, so the oracle is DDP."""
    from mixtures import causal_lm

    causal_lm(family).save_pretrained(tmp_path / "base")
    batches = ("--per_device_train_batch_size", 2, "--per_device_eval_batch_size", 1)
    script = (CLIENTS / "with_experts.py", *COMMON.split(), *batches, *flags)
    script += ("--model", tmp_path / "base", "--gradient_checkpointing", *SAVING)
    expected = job(*script, "--output_dir", tmp_path / "plain")
    block = {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    script += ("--deepspeed", config_file(block, stage=stage))
    found = job(*script, "--output_dir", tmp_path)
    assert_sharded(found, stage)
    assert found[0]["engine"]["stats"].model_bytes > 0
    assert_same_run(found[0], expected[0])
    assert [rank["notes"] for rank in found] == [rank["notes"] for rank in expected]
    name = "adapter_model" if flags else "model"
    for folder in (".", "checkpoint-2", "alone"):
        assert_same_weights(*(saved(top / folder, name) for top in (tmp_path, tmp_path / "plain")))
    resumed = job(*script, "--resume_from_checkpoint", tmp_path / "checkpoint-2")
    assert_same_weights(resumed[0]["weights"], found[0]["weights"], 0)


def test_trl_may_give_the_config_of_a_mixture_to_a_dense_model(pretrained, config_file):
    """Its reference model stands for a reward model here. The policy itself is refused."""
    block = {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    flags = f"{COMMON} --bf16 0 --per_device_train_batch_size 2".split()
    command = (CLIENTS / "with_trl.py", "dpo", pretrained, *flags)
    with pytest.raises(JobFailed, match=r"(?s)trainer\.train\(\).*the model has no experts"):
        job(*command, "--deepspeed", config_file(block, stage=2))
