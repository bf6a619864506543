"""`zeroimpl estimate`: its figures, its advice, the config that it writes, and bad input."""

import json
import sys
from collections import Counter

import pytest
import torch
from estimating import estimator_for, with_weights, write_model
from models import LanguageModel, language_loss
from ranks import run
from tiers import slow

from benchmarks.tools.estimate import MODELS
from zeroimpl import initialize
from zeroimpl.cli import main
from zeroimpl.engine.simulation.events import EventKind
from zeroimpl.tools.estimate import models
from zeroimpl.tools.estimate.job import Setting
from zeroimpl.tools.estimate.recording import Recorder
from zeroimpl.tools.estimate.repeats import middle_blocks

SMALL = ["--params", "2M", "--gpus", "2"]


@pytest.fixture
def command(capsys):
    """Returns the status, the output and the errors."""

    def call(*arguments):
        try:
            status = main(["estimate", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def result(command):
    def call(*arguments):
        status, printed, errors = command(*arguments, "--json")
        assert status == 0, errors
        return json.loads(printed)

    return call


def setting_of(found):
    return Setting(**found["recommended"])


def test_the_figures_of_the_zero_paper(command):
    status, printed, _ = command("--params", "7.5B", "--gpus", 64)
    rows = [line.split() for line in printed.splitlines() if line.startswith("  stage")]
    assert status == 0
    assert [" ".join(row[2:4]) for row in rows[:4]] == ["120 GB", "31.4 GB", "16.6 GB", "1.9 GB"]
    assert "Activations are not known" in printed


def test_the_stores_and_their_traffic_are_those_of_the_manual(result):
    """The table of docs/guides/offload.md, in bytes for each parameter."""
    rows = [row for row in result("--params", "100M")["rows"] if row["setting"]["stage"] == 3]
    keys = "host_bytes", "disk_read_bytes", "disk_written_bytes"
    found = [[*row["state"].values(), *(row["traffic"][key] for key in keys)] for row in rows]
    assert [[round(nbytes / 1e8) for nbytes in row] for row in found] == [
        [16, 0, 0, 0, 0, 0],
        [2, 14, 0, 4, 0, 0],
        [0, 16, 0, 6, 0, 0],
        [0, 2, 14, 6, 14, 14],
        [0, 0, 16, 6, 18, 16],
    ]


def levels(events):
    """What happens, with the highest level of memory since the event before."""
    found, level, peak = [], 0, 0
    for event in events:
        level, peak = level + event.net, max(peak, level + event.rise)
        if event.kind is not EventKind.PRE_BACKWARD:
            found.append((event.kind, event.name, peak))
            peak = 0
    return found


def work_of(events):
    kernels = Counter(op for event in events for op in event.operators if op.kernel)
    return kernels, sum(event.saved for event in events)


@pytest.mark.parametrize(
    ("name", "checkpointing"), [("gpt2", False), ("llama", True), slow("llama", False)]
)
def test_four_blocks_without_values_take_what_six_real_ones_do(name, checkpointing, tmp_path):
    depth = {"n_layer" if name == "gpt2" else "num_hidden_layers": 6}
    path, flags = write_model(tmp_path, name, **depth), ["--checkpointing"] * checkpointing
    estimator = estimator_for(path, "--cpu-ranks", 1, "--sequence-length", 19, *flags)
    (skipping,) = estimator.model.repeats
    predicted = models._record(
        estimator.model.module, estimator.job, estimator.config, (3, 19), [skipping]
    )
    model = with_weights(path, checkpointing)
    for param in model.parameters():
        param.data = param.data.bfloat16()
    real = Recorder(model).record(lambda: models.loss_of(model, torch.ones(3, 19, dtype=int)))
    assert len(skipping.skipped) == 2
    assert levels(predicted) == levels(real)
    assert work_of(predicted) == work_of(real)


def test_the_recorder_counts_bytes():
    model = torch.nn.Linear(100, 300, bias=False)
    inputs = torch.ones(50, 100)
    events = Recorder(model).record(lambda: model(inputs).exp().sum())
    found = {kind: level for kind, _, level in levels(events)}
    output, scalar = 50 * 300 * 4, 4
    assert found[EventKind.POST_FORWARD] == output
    assert found[EventKind.END_OF_FORWARD] == 2 * output
    assert found[EventKind.GRADIENT] == output + model.weight.nbytes + 2 * scalar


def test_a_gpus_attention_keeps_no_matrix_of_scores(tmp_path):
    (path := tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 2}')
    flags = path, "--sequence-length", 1024, "--precision", "fp32"
    on_gpu, on_cpu = (
        estimator_for(*flags, ranks, 1).row(Setting(0)).activations
        for ranks in ("--gpus", "--cpu-ranks")
    )
    scores = 2 * 12 * 1024**2 * 4
    assert 3 < (on_cpu - on_gpu) / scores < 3.5  # after softmax, the mask, and after dropout


def activations(folder, length, **config):
    path = write_model(folder, "llama", **config)
    return estimator_for(path, "--gpus", 1, "--sequence-length", length).row(Setting(0)).activations


@pytest.mark.slow
def test_nor_does_it_with_heads_of_two_widths_or_a_trained_mask(tmp_path):
    latent = {"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 5}
    latent |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], 8)
    scores = 4 * 1024**2 * 4  # of one layer, in fp32
    assert activations(tmp_path, 1024, **latent, qk_rope_head_dim=4) < scores
    t5 = {"model_type": "t5", "d_kv": 6, "d_ff": 37, "decoder_start_token_id": 0}
    two, three = (activations(tmp_path, 1024, **t5, num_decoder_layers=n) for n in (2, 3))
    assert 0 < three - two < scores


@pytest.mark.slow
def test_blocks_with_a_sliding_window_are_not_taken_for_those_without(tmp_path, monkeypatch):
    config = {"model_type": "qwen2", "num_hidden_layers": 10, "max_window_layers": 5}
    config |= {"use_sliding_window": True, "sliding_window": 16}
    shortened = activations(tmp_path, 256, **config)
    monkeypatch.setattr(models, "find_repeats", lambda _: [])
    assert shortened == activations(tmp_path, 256, **config)


@pytest.mark.slow
def test_layer_drop_is_estimated_for_a_step_that_keeps_all_blocks(tmp_path):
    opt = {"model_type": "opt", "ffn_dim": 37, "word_embed_proj_dim": 24}
    assert len({activations(tmp_path, 64, **opt, layerdrop=rate) for rate in (0.0, 0.9)}) == 1


@pytest.mark.parametrize(
    ("flags", "base", "settings"),
    [
        (
            "--gpus 8",
            {"torch_autocast": {"enabled": True}},
            [Setting(2), Setting(3, "host", "host")],
        ),
        (
            "--cpu-ranks 4 --checkpointing --accumulation 3",
            {"zero_optimization": {"mics_shard_size": 2, "stage3_prefetch_bucket_size": 5e8}},
            [Setting(3, "disk", "disk")],
        ),
    ],
)
def test_leaving_out_the_middle_blocks_changes_no_figure(
    flags, base, settings, tmp_path, monkeypatch
):
    sizes = {"num_hidden_layers": 50, "hidden_size": 8192, "intermediate_size": 28672}
    path, base = write_model(tmp_path, "llama", **sizes), json.dumps(base)
    estimator = estimator_for(path, *flags.split(), "--sequence-length", 8, "--config", base)
    for setting in settings:
        config = estimator._config(setting)
        (repeats,), plan = estimator.model.repeats, estimator._plan(config).plan
        assert middle_blocks(repeats, plan, config.zero_optimization)
    shortened = [estimator.row(setting) for setting in settings]
    monkeypatch.setattr("zeroimpl.tools.estimate.rows.middle_blocks", lambda *_: [])
    assert shortened == [estimator.row(setting) for setting in settings]
    assert not estimator.unknown


def test_a_llama_of_405b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Llama 405B"]))
    estimator = estimator_for(
        tmp_path, "--gpus", 1024, "--sequence-length", 8192, "--checkpointing"
    )
    row = estimator.row(Setting(3))
    assert estimator.model.parameters == 405_853_388_800
    assert row.state.device == pytest.approx(16 * 405_853_388_800 / 1024, rel=0.002)
    checkpoints, logits = 126 * 8192 * 16384 * 2, 8192 * 128256 * 4
    assert checkpoints + 2 * logits < row.activations < checkpoints + 4 * logits
    assert all(param.is_meta for param in estimator.model.module.parameters())


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ("--gpus 1 --gpu-memory 200GB", Setting(0)),
        ("--gpus 8 --gpu-memory 200GB", Setting(1)),
        ("--gpus 8 --gpu-memory 6GB", Setting(2)),
        ("--gpus 8 --gpu-memory 4GB", Setting(3)),
        ("--gpus 1 --gpu-memory 4GB --host-memory 20GB", Setting(2, "host")),
        (
            "--gpus 1 --gpu-memory 2GB --host-memory 8GB --disk-space 1TB",
            Setting(3, "disk", "host"),
        ),
        ("--cpu-ranks 2 --host-memory 3GB --disk-space 1TB", Setting(3, "disk", "disk")),
    ],
)
def test_it_takes_the_first_setting_that_fits(result, limits, expected):
    found = result("--params", "1B", *limits.split())
    fitting = [Setting(**row["setting"]) for row in found["rows"] if row["fits"]]
    assert setting_of(found) == expected
    assert expected in fitting[:2]
    assert found["remedies"] == []


def test_remedies_work(command, result, tmp_path):
    flags = [write_model(tmp_path, "llama"), "--sequence-length", 64, "--gpu-memory", "700KB"]
    output = tmp_path / "out.json"
    status, printed, errors = command(*flags, "--micro-batch", 8, "--output", output)
    assert (status, output.exists()) == (1, False)
    assert "was not written" in errors
    assert "stage 0, with --checkpointing --micro-batch 1\n" in printed
    assert setting_of(result(*flags, "--checkpointing")) == Setting(0)


def test_more_nodes_or_more_memory(result):
    flags = "--params", "1B", "--gpu-memory", "2GB"
    found = result(*flags, "--gpus", 2)
    assert found["recommended"] is found["config"] is None
    assert found["remedies"] == [
        "stage 3, on 16 GPUs in 8 nodes",
        "stage 3, optimizer on host, with 15.7 GB of memory a node",
    ]
    assert setting_of(result(*flags, "--gpus", 16, "--nodes", 8)) == Setting(3)
    assert setting_of(result(*flags, "--gpus", 2, "--host-memory", "15.7GB")) == Setting(3, "host")


def train_with(path):
    model = LanguageModel()
    engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=path)
    losses = []
    for _ in range(3 * engine.gradient_accumulation_steps()):
        engine.backward(loss := language_loss(engine, 0, 0))
        engine.step()
        losses.append(loss.item())
    return losses[-1] < losses[0], engine.memory().on_disk > 0


def test_the_written_config_keeps_the_base_and_trains(command, tmp_path, capsys):
    base, output = tmp_path / "base.yaml", tmp_path / "out.json"
    base.write_text(
        "fp16: {enabled: auto}\noptimizer: {type: AdamW, params: {lr: 1e-2}}\n"
        "train_batch_size: 24\nzero_optimization: {stage: 2, cpu_offload: true}\n"
    )
    flags = [
        "--params",
        "1B",
        "--cpu-ranks",
        "2",
        "--host-memory",
        "3.3GB",
        "--disk-space",
        "1TB",
        "--micro-batch",
        "3",
    ]
    flags += ["--config", base, "--precision", "bf16", "--output", output]
    status, _, errors = command(*flags)
    assert (status, output.exists(), "--nvme-path" in errors) == (1, False, True)
    assert command(*flags, "--nvme-path", tmp_path)[0] == 0
    swap = {"device": "nvme", "nvme_path": str(tmp_path)}
    assert json.loads(output.read_text()) == {
        "bf16": {"enabled": True},
        "fp16": {"enabled": False},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "train_batch_size": 24,
        "train_micro_batch_size_per_gpu": 3,
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": swap,
            "offload_param": swap | {"max_in_cpu": 0},
        },
    }
    assert main(["config", "check", str(output), "--ranks", "2"]) == 0
    assert capsys.readouterr().err == ""
    assert run(2, train_with, path=str(output)) == [(True, True)] * 2


def test_a_file_is_replaced_only_by_force(command, tmp_path):
    (output := tmp_path / "mine.json").write_text("mine")
    flags = *SMALL, "--gpu-memory", "1GB", "--output", output
    assert (command(*flags)[0], output.read_text()) == (1, "mine")
    assert command(*flags, "--force")[0] == 0
    assert json.loads(output.read_text())["zero_optimization"] == {"stage": 1}
    assert list(tmp_path.iterdir()) == [output]


def test_spellings(result):
    limits = "--gpu-memory", "80GB", "--host-memory", "1.5 tib", "--disk-space", "2G"
    found = result("--params", "1,234,567", *limits)
    assert [*found["cluster"].values()][3:] == [80 * 10**9, 3 * 2**39, 2**31]
    assert found["model"]["parameters"] == 1_234_567
    for spelling in ("1.5m", "15e5", "1_500_000", "0.0015B"):
        assert estimator_for("--params", spelling).model.parameters == 1_500_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "one of the arguments MODEL --params is required"),
        ("--params 7,5B", "such as 7.5B"),
        ("--params 7.5", "such as 7.5B"),
        ("--params 1M --gpu-memory 80", "with a unit"),
        ("--params 1M --gpus 0", "from 1"),
        ("--params 1M --gpus 6 --nodes 4", "do not spread evenly"),
        ("--params 1M --sequence-length 8", "need a model's config"),
        ("--params 1M --cpu-ranks 2 --gpu-memory 1GB", "give --host-memory"),
        ("--params 1M --output a.json", "needs --gpu-memory"),
        ("--params 1M --gpu-memory 1GB --output no/such/folder.json", "a folder that exists"),
        ("--params 1M --cpu-ranks 1000", "at most 256 ranks"),
        ("--params 1M --nvme-path swap", "without --output"),
        ("--params 1M --force", "without --output"),
        ('--params 1M --config {"bf16":{"enabled":"auto"}}', "give --precision"),
        ('--params 1M --gpus 2 --config {"train_batch_size":3}', "not a multiple"),
        ('--params 1M --config {"optimizer":{"type":"Adamm"}}', 'did you mean "Adam'),
        ("--params 1M --card H100-SXM", "needs a model's config and --sequence-length"),
        ("--params 1M --card H1000", "invalid choice"),
        ("--params 1M --network-bandwidth 400Gb", "such as 400Gbit/s"),
        ("--params 1M --gpus 16 --network-bandwidth 50GB/s", "without --rates or --card"),
        ("x --sequence-length 8 --card l40s --network-bandwidth 1GB", "without several nodes"),
        ("x --sequence-length 8 --card l40s --cpu-ranks 2", "CPU ranks have none"),
        ("x --sequence-length 8 --rates missing.json", "write one with `zeroimpl doctor"),
        ("--params 1M --lora 8", "needs a model's config"),
        ("x --quantize 4bit", "add --lora"),
        ("--params 1M --optimizer AdamW8bit", "give an installed class in full"),
        ("--params 1M --optimizer torch.nn.Linear", "is no subclass"),
        ("--params 1M --optimizer torch.optim.LBFGS", "cannot run"),
        ("x --lora-targets q_proj", "without --lora"),
        ("./missing", "no such file or folder"),
        ("config.json --checkpointing", "needs --sequence-length"),
        ("x --tiling", "needs --sequence-length or --longest"),
        ("x --longest", "needs --gpu-memory"),
        ("--params 1M --gpu-memory 1GB --longest", "need a model's config"),
        ("x --sequence-length 8 --cpu-ranks 2 --cpu-checkpointing", "saves nothing"),
    ],
)
def test_bad_flags(command, flags, message):
    status, printed, errors = command(*flags.split())
    assert status and not printed and message in errors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "gpt2", ', "is not JSON"),
        ('{"zero_optimization": {}}', "a training config with --config"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}', "own code is never run"),
        ('{"model_type": "gpt2", "n_head": 7}', "cannot build this model"),
        ('{"model_type": "gpt2", "n_layer": 1, "n_positions": 4}', "only 4 positions"),
    ],
)
def test_bad_models(command, text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    status, printed, errors = command(tmp_path, "--sequence-length", 8)
    assert status == 1 and not printed and message in errors


def test_without_transformers(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in command("config.json")[2]
    assert command(*SMALL)[0] == 0


def test_a_model_that_needs_values_has_unknown_activations(result, tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: x if x.sum() > 0 else -x)
    found = result(write_model(tmp_path, "llama"), "--sequence-length", 8)
    assert {row["activations"] for row in found["rows"]} == {None}
    assert "cannot run without values" in found["notes"][0]


def test_a_models_error_is_named_and_the_estimators_own_is_raised(result, tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    flags = write_model(tmp_path, "llama"), "--sequence-length", 8
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: {}["pixels"])
    note = result(*flags)["notes"][0]
    assert "fails on a batch of tokens alone (KeyError: 'pixels', at " in note
    monkeypatch.setattr("zeroimpl.tools.estimate.operators._LOOKUPS", None)
    with pytest.raises(TypeError, match="NoneType"):
        estimator_for(*flags).row(Setting(0))
