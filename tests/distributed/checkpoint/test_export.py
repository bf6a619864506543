"""Whole weights, out of a checkpoint or a running engine, and the `checkpoint` command."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import WIDTH, square_loss, stack
from oracle import adamw, assert_released, config
from paths import SUPPORT
from ranks import on_ranks, run
from resuming import Noisy, Run, assert_identical
from safetensors.torch import load_file, load_model
from stores import device_for, offloaded
from torch import nn

from zeroimpl import CheckpointError, ZeroEngine
from zeroimpl.checkpoint import (
    convert_zero_checkpoint_to_fp32_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
    load_state_dict_from_zero_checkpoint,
)
from zeroimpl.checkpoint.contents import CHUNK
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.cli import main
from zeroimpl.utils import safe_get_full_fp32_param

FORMAT_1 = SUPPORT / "formats" / "1"


def command(*words):
    return main(["checkpoint", *map(str, words)])


@pytest.mark.parametrize(("stage", "store"), [(1, "device"), (3, "nvme"), (3, "host, simulated")])
@on_ranks(3)
def test_16_bit_weights_of_a_running_engine(tmp_path, stage, store):
    """The config does not ask for gathering, and neither tied weight is the model's first."""
    with device_for(store):
        (this := Run(offloaded(config(stage, "bf16"), store))).train(2)
        for name in ("pytorch_model.bin", "model.safetensors"):
            assert this.engine.save_16bit_model(tmp_path, name) is True
            assert_released(this.engine)
        this.engine.save_16bit_model(tmp_path, "trained.bin", exclude_frozen_parameters=True)
        expected = {key: value.cpu() for key, value in this.engine.full_state_dict().items()}
    if dist.get_rank() == 0:
        pickled = torch.load(tmp_path / "pytorch_model.bin")
        assert_identical(pickled, expected)
        assert pickled["head.weight"].data_ptr() == pickled["embed.weight"].data_ptr()
        assert pickled["gain"].untyped_storage().nbytes() == 2
        assert expected.pop("head.weight").dtype == torch.bfloat16
        assert_identical(load_file(tmp_path / "model.safetensors"), expected)
        load_model(Noisy(), tmp_path / "model.safetensors")
        trained = torch.load(tmp_path / "trained.bin").keys()
        assert trained == {key for key in pickled if not key.startswith("frozen")}


@on_ranks(2)
def test_weights_that_cannot_be_written_are_an_error_on_every_rank(tmp_path):
    engine = ZeroEngine(stack(2), config(3))
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"on rank 0.*file/model\.safetensors could not be"):
        engine.save_16bit_model(tmp_path / "file", "model.safetensors")
    assert_released(engine)
    assert square_loss(engine, 0, 0) > 0


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_state_dict_saves_neither_empty_tensors_nor_a_flat_buffer(tmp_path, stage):
    engine, path = (
        ZeroEngine(stack(40), config(stage, own={"min_unit_size": 10**6})),
        tmp_path / str(dist.get_rank()),
    )
    bias = engine.module.state_dict()["7.up.bias"]
    expected = engine.full_state_dict()["7.up.bias"]
    if stage == 3:
        with pytest.raises(TypeError, match=r"each rank holds only a part.*full_state_dict"):
            torch.save(bias, path)
    else:
        torch.save(bias, path)
        assert path.stat().st_size < 3000 and torch.load(path).equal(expected)


@on_ranks(3)
def test_fp32_weights_are_the_masters(tmp_path):
    (this := Run(config(3, "bf16"))).train(2)
    this.engine.save_checkpoint(tmp_path)
    named = this.model.named_parameters(remove_duplicate=False)
    masters = {name: safe_get_full_fp32_param(param) for name, param in named}
    state = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    assert_identical({name: state[name] for name in masters}, masters)
    assert state["head.weight"] is state["embed.weight"] and state["calls"] == 2
    Noisy().load_state_dict(state, strict=True)
    assert load_state_dict_from_zero_checkpoint(Noisy(), tmp_path).gain == masters["gain"]
    with pytest.raises(CheckpointError, match="has none of"):
        load_state_dict_from_zero_checkpoint(nn.Linear(1, 1), tmp_path)
    lazy = get_fp32_state_dict_from_zero_checkpoint(tmp_path, None, True, lazy_mode=True)
    trained = {name: value for name, value in state.items() if not name.startswith("frozen")}
    assert_identical({name: value.contiguous() for name, value in lazy.items()}, trained)


def fine_tune(path):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = GPT2Config(vocab_size=53, n_positions=9, n_embd=12, n_layer=3, n_head=3)
    engine = ZeroEngine(GPT2LMHeadModel(sizes), config(3, "bf16"), optimizer=adamw)
    text = torch.arange(9)[None] + dist.get_rank()
    engine.backward(engine(text, labels=text).loss)
    engine.step()
    engine.save_checkpoint(path / "run")
    engine.save_16bit_model(path / "live", "model.safetensors")
    named = engine.module.named_parameters(remove_duplicate=False)
    return {name: safe_get_full_fp32_param(param) for name, param in named}


def test_from_pretrained_opens_every_export(tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    masters, source = run(2, fine_tune, path=tmp_path)[0], tmp_path / "run"
    assert command("export", source, tmp_path / "one") == 0
    assert command("export", source, tmp_path / "many", "--dtype=FP32") == 0
    assert command("export", source, tmp_path / "many", "--dtype=fp32") == 1
    assert "add --force" in capsys.readouterr().err
    shards = "--max-shard-size", "9K"
    assert command("export", source, tmp_path / "many", "--dtype=fp32", *shards, "--force") == 0
    assert "100%" in capsys.readouterr().err
    index = json.loads((tmp_path / "many/model.safetensors.index.json").read_text())
    assert len(files := set(index["weight_map"].values())) > 2
    assert {path.name for path in (tmp_path / "many").glob("*.safetensors")} == files
    convert_zero_checkpoint_to_fp32_state_dict(source, tmp_path / "bin", max_shard_size="9KB")
    for name in ("live", "one", "many", "bin"):
        model, info = AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        dtype = torch.bfloat16 if name in ("live", "one") else torch.float32
        assert not any(info.values()) and model.lm_head.weight is model.transformer.wte.weight
        assert_identical(model.state_dict(), {key: m.to(dtype) for key, m in masters.items()})


def test_an_export_over_another_takes_its_own_dtype(tmp_path):
    run(2, fine_tune, path=tmp_path)
    for dtype in ("bfloat16", "float32"):
        command("export", tmp_path / "run", tmp_path / "out", "--dtype", dtype, "--force")
        assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == dtype


@on_ranks(1)
def test_an_export_streams(tmp_path):
    engine = ZeroEngine(nn.Linear(WIDTH, 3 * CHUNK // WIDTH), config(3))
    engine.save_checkpoint(tmp_path)
    with mock.patch.object(Reader, "_read", autospec=True, side_effect=Reader._read) as read:
        assert command("export", tmp_path, tmp_path / "out") == 0
    assert max(len(call.args[3]) for call in read.call_args_list) == 4 * CHUNK
    assert_identical(load_file(tmp_path / "out/model.safetensors"), engine.full_state_dict())


def test_inspect(capsys):
    assert command("inspect", FORMAT_1, "--tensors") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    trained = sum(p.numel() for p in Noisy().parameters() if p.requires_grad)
    assert set(lines) >= {
        *("format zeroimpl 1", "ranks 2", "stage 3", "step 2 (0 skipped)"),
        *(f"trained {trained:,} x float16", "optimizer exp_avg, exp_avg_sq"),
        "embed.weight: [37, 13] float16, trained, also head.weight",
    }


def test_verify_and_export_name_the_damage(tmp_path, capsys):
    root = shutil.copytree(FORMAT_1, tmp_path / "run")
    assert command("verify", root) == command("verify", root / "global_step2") == 0
    assert command("export", root, tmp_path / "out", "--exclude-frozen") == 0
    assert "is intact" in capsys.readouterr().out
    assert "frozen.up.bias" not in load_file(tmp_path / "out/model.safetensors")
    earlier = (tmp_path / "out/model.safetensors").read_bytes()
    with (path := next(root.glob("*/*rank00001*"))).open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 9000)
    for words in (["verify", root], ["export", root, tmp_path / "out", "--force"]):
        assert command(*words) == 1
        assert f"{path} is damaged" in capsys.readouterr().err
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [earlier]
    assert command("inspect", root, "--tag", "best") == command("inspect", tmp_path / "no") == 1
    assert "as the tag: global_step2" in capsys.readouterr().err


class Calibrated(nn.Linear):
    calibration = None

    def get_extra_state(self):
        return self.calibration

    def set_extra_state(self, state):
        self.calibration = state


@on_ranks(2)
def test_extra_state_is_not_dropped_from_safetensors_unasked(tmp_path):
    engine = ZeroEngine(Calibrated(3, 5), config(3))
    engine.save_16bit_model(tmp_path / "empty", "model.safetensors")  # None is nothing to lose
    engine.module.calibration = {"scale": 3}
    with pytest.raises(CheckpointError, match=r"_extra_state.*\.bin"):
        engine.save_16bit_model(tmp_path / "live", "model.safetensors")
    engine.save_16bit_model(tmp_path / "live")
    assert os.listdir(tmp_path / "live") == ["pytorch_model.bin"]
    assert torch.load(tmp_path / "live/pytorch_model.bin")["_extra_state"] == {"scale": 3}

    engine.save_checkpoint(root := tmp_path / "run")
    out = tmp_path / f"out{dist.get_rank()}"
    with pytest.raises(CheckpointError, match=r"_extra_state.*--exclude-extra-state"):
        convert_zero_checkpoint_to_fp32_state_dict(root, out, safe_serialization=True)
    assert command("export", root, out) == 1 and not out.exists()
    assert command("export", root, out, "--exclude-extra-state") == 0
    assert set(load_file(out / "model.safetensors")) == {"weight", "bias"}
