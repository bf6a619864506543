"""The `zeroimpl config` command, the generated reference and the JSON Schema."""

import json

import pytest
from config_reference import BROKEN, BROKEN_PATHS, DOCS, current_files
from jsonschema import Draft202012Validator

from zeroimpl import ConfigError
from zeroimpl.cli import main
from zeroimpl.config import Config, load_config

TYPICAL = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": "auto",
    "fp16": {"enabled": False, "hysteresis": 3},
    "amp": {"enabled": False},
    "optimizer": {"type": "adamw", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
    "zero_optimization": {"stage": 2, "stage3_max_reuse_distance": 1e9, "cpu_offload": True},
    "logging": {},
}


@pytest.fixture
def check(tmp_path, capsys):
    def run(raw, *options):
        (tmp_path / "ds.json").write_text(json.dumps(raw))
        return main(["config", "check", str(tmp_path / "ds.json"), *options]), *capsys.readouterr()

    return run


def test_check_says_what_each_key_will_do(check):
    status, output, errors = check(TYPICAL)
    given, automatic, defaults, idle, batch = output.split("\n\n")
    assert status == 0
    assert 'offload_optimizer.device = "cpu"\n      The store:' in given
    assert automatic.split("\n  ")[1:] == [
        *("gradient_clipping", "optimizer.params.lr", "scheduler.params.total_num_steps")
    ]
    assert "gradient_clipping = 1.0" in defaults and "offload_param" not in defaults
    assert idle.split("\n  ")[1:] == [
        "fp16.hysteresis = 3: its block is not enabled",
        "zero_optimization.max_reuse_distance = 1000000000: it applies at stage 3",
        "amp: its feature is off",
    ]
    assert batch.startswith("A step is 8 rank(s) x 2 micro-batch(es) x 4 sample(s) = 64 sample(s).")
    warned = [line.split(": ")[1] for line in errors.splitlines()]
    assert warned == ["logging", "scheduler.params.total_num_steps"]


@pytest.mark.parametrize(
    ("sizes", "options", "groups"),
    [
        ({}, (), 1),
        ({"data_parallel_size": 3}, (), 3),
        ({"train_batch_size": 16, "gradient_accumulation_steps": 1}, (), 8),
        ({}, ("--ranks", "8"), 2),
    ],
)
def test_a_sequence_group_counts_as_one_rank(sizes, options, groups, check):
    raw = {"sequence_parallel_size": 4, "train_micro_batch_size_per_gpu": 2} | sizes
    step = f"{groups} sequence group(s) of 4 ranks x 1 micro-batch(es) x 2 sample(s) = {2 * groups}"
    assert step in check(raw, *options)[1]
    assert "4 does not divide the number of ranks (6)" in check(raw, "--ranks", "6")[2]


@pytest.mark.filterwarnings("ignore::zeroimpl.ConfigWarning")
def test_the_resolved_config_loads_again(check):
    resolved = json.loads(check(TYPICAL, "--json")[1])
    assert load_config(TYPICAL).model_dump() == load_config(resolved).model_dump()
    assert resolved["gradient_clipping"] == 1.0 and resolved["fp16"]["loss_scale_window"] == 1000
    assert check(resolved)[0] == 0


UNTIDY = """
gradient_accumulation_steps: "2"  # a comment
scheduler: null
optimizer: {type: adamw, params: {lr: AUTO, eps: "1e-8", betas: null}}
bfloat16: {enabled: Auto}
fp16: {enabled: "false"}
tensorboard: {enabled: false, job_name: "007", output_path: ~/runs}
zero_optimization:
  stage: 3.0
  cpu_offload: true
  offload_param: {device: CPU}
  stage3_gather_fp16_weights_on_model_save: "True"
amp: {enabled: false}
"""
TIDY = {
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "adamw", "params": {"lr": "auto", "eps": 1e-8}},
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": False},
    "tensorboard": {"enabled": False, "job_name": "007", "output_path": "~/runs"},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "amp": {"enabled": False},
}


def test_tidy_gives_what_clients_read_and_check_says_when_that_is_needed(check, tmp_path, capsys):
    (path := tmp_path / "ds.yaml").write_text(UNTIDY, encoding="utf-16")
    assert main(["config", "tidy", str(path)]) == 0
    assert capsys.readouterr().out == json.dumps(TIDY, indent=2) + "\n"
    assert main(["config", "check", str(path)]) == 0
    assert "config tidy" in capsys.readouterr().out
    assert "config tidy" in check(TIDY | {"gradient_accumulation_steps": "2"})[1]
    status, output, _ = check(TIDY)
    assert status == 0 and "config tidy" not in output


def test_an_inactive_offload_block_needs_no_path(check, monkeypatch):
    monkeypatch.delenv("ZEROIMPL_NVME_PATH", raising=False)
    offload = {"offload_param": {"device": "nvme"}}
    status, _, errors = check({"zero_optimization": {"stage": 2, **offload}})
    assert status == 0 and "has no effect" in errors
    status, _, errors = check({"zero_optimization": {"stage": 3, **offload}})
    assert status == 1 and "nvme_path: is required" in errors


def test_check_lists_every_problem(check):
    status, output, errors = check(BROKEN, "--ranks", "2")
    assert (status, output) == (1, "")
    assert {line.split(":")[0].strip() for line in errors.splitlines()[1:]} == BROKEN_PATHS
    assert "multiple of ranks (2)" in check({"train_batch_size": 7}, "--ranks", "2")[2]


def test_the_generated_reference_is_current(capsys):
    for path, text in current_files().items():
        assert path.read_text("utf-8") == text, "run `python tests/support/config_reference.py`"
    assert main(["config", "schema"]) == 0
    assert capsys.readouterr().out == (DOCS / "config.schema.json").read_text("utf-8")


def test_the_json_schema_agrees_with_the_loader():
    schema = json.loads((DOCS / "config.schema.json").read_text("utf-8"))
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    spelt = {
        "communication_data_type": "bf16",
        "bfloat16": {"enabled": "auto", "_comment": ""},
        "zero_optimization": {
            "stage3_prefetch_bucket_size": 15099494.4,
            "reduce_scatter": True,
            "offload_param": {"device": "none", "nvme_path": None, "thread_count": 2},
        },
    }
    for raw in (TYPICAL, spelt, Config().model_dump()):
        validator.validate(raw)
    for raw in (
        {"zero_optimization": {"stage": 4}},
        {"zero_optimization": {"stag": 1}},
        {"zero_optimization": {"offload_param": {"device": "ssd"}}},
        {"aio": {"block_size": 5000}},
        {"train_batch_size": 0},
        {"fp16": True},
    ):
        assert not validator.is_valid(raw)
        with pytest.raises(ConfigError):
            load_config(raw)
