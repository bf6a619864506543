"""Runs that real DeepSpeed began go on in zeroimpl, to the losses that DeepSpeed went on to."""

import shutil
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from from_deepspeed import cases
from from_deepspeed.cases import CASES
from ranks import on_ranks
from safetensors.torch import load_file
from stores import offloaded

import zeroimpl
from zeroimpl import cli
from zeroimpl.checkpoint import CheckpointError, get_fp32_state_dict_from_zero_checkpoint
from zeroimpl.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

# Relative. In 16 bits, the engines round gradients in different places.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cases.unpack(tmp_path_factory.mktemp("deepspeed"))


def layouts():
    """Each checkpoint goes into another world size and stage, and some into their own too."""
    for number, (name, case) in enumerate(CASES.items()):
        if name == "0-fp16":  # DeepSpeed trains it wrongly, so its state is refused
            continue
        if name in ("0-fp32", "1-bf16", "2-fp16", "3-fp32", "universal-2-fp32"):
            yield case.ranks, name, case.stage, "device"
        stage = (case.stage + 1 + number % 3) % 4
        store = "nvme" if stage and number % 2 else "device"
        yield 1 if number % 4 == 3 else 5 - case.ranks, name, stage, store


def fresh_engine(case, stage, store="device", groups=cases.groups):
    """Its weights are not those that DeepSpeed began with, unless the save left some out."""
    model = cases.Model(case, seed=0 if case.exclude_frozen else 1)
    config = offloaded(case.config() | {"zero_optimization": {"stage": stage}}, store)
    return zeroimpl.initialize(model=model, model_parameters=groups(model), config=config)[0]


def error_of_the_losses(engine, case, expected):
    losses = cases.train(engine, case, range(case.steps, case.steps + cases.STEPS_AFTER))
    return (torch.tensor(losses) / torch.tensor(expected["losses"]) - 1).abs().max().item()


@pytest.mark.parametrize(("ranks", "name", "stage", "store"), sorted(layouts()))
@on_ranks()
def test_the_run_goes_on_as_in_deepspeed(saved, ranks, name, stage, store):
    case, expected = CASES[name], torch.load(saved / name / "expected.pt")
    engine = fresh_engine(case, stage, store)
    warnings.filterwarnings("error", module="zeroimpl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", None)  # so that importing it fails
        path, client_state = engine.load_checkpoint(
            saved / name, load_module_strict=not case.exclude_frozen
        )
    assert path.startswith(str(saved / name / f"global_step{case.steps}"))
    assert client_state["epoch"] == 3

    for key, tensors in expected["trained"].items() if "round-robin" not in name else ():
        param = engine.module.get_parameter(key)
        assert torch.equal(safe_get_full_fp32_param(param), tensors.pop("master"))
        for moment, tensor in tensors.items():
            moment = "sum" if case.top == cases.ADAGRAD else moment
            assert torch.equal(safe_get_full_optimizer_state(param, moment), tensor)

    assert error_of_the_losses(engine, case, expected) < TOLERANCE[case.dtype]
    assert engine.get_lr() == pytest.approx(expected["rates"])
    assert engine.optimizer.loss_scale == expected["scale"]
    counters = engine.global_steps, engine.skipped_steps, engine.global_samples
    assert counters == expected["counters"]
    engine.destroy()


@pytest.mark.parametrize("name", ["3-fp32", "3-bf16", "2-fp16"])
@on_ranks(2)
def test_without_the_optimizers_state_the_losses_would_tell(saved, name):
    case, expected = CASES[name], torch.load(saved / name / "expected.pt")
    engine = fresh_engine(case, 3)
    engine.load_checkpoint(saved / name, load_module_strict=False, load_optimizer_states=False)
    assert error_of_the_losses(engine, case, expected) > 2 * TOLERANCE[case.dtype]


@pytest.mark.parametrize("name", ["0-fp32", "3-fp16-host"])
@on_ranks(2)
def test_an_imported_run_saves_in_zeroimpls_format_beside_deepspeeds(saved, tmp_path, name):
    case, folder = CASES[name], tmp_path / name
    if dist.get_rank() == 0:
        shutil.copytree(saved / name, folder)
    dist.barrier()
    first, second = fresh_engine(case, 2), fresh_engine(case, 3)
    first.load_checkpoint(folder)
    first.save_checkpoint(folder, client_state={"epoch": 4})  # under the same tag
    assert second.load_checkpoint(folder)[1] == {"epoch": 4}
    expected = torch.load(folder / "expected.pt")
    assert error_of_the_losses(second, case, expected) < TOLERANCE[case.dtype]


@on_ranks(2)
def test_state_from_gradients_that_deepspeed_left_too_small_is_refused(saved):
    small, right = (torch.load(saved / name / "expected.pt") for name in ("0-fp16", "2-fp16"))
    norms = [one["trained"]["head.bias"]["exp_avg"].norm() for one in (small, right)]
    assert norms[1] / norms[0] == pytest.approx(128, rel=0.2)
    engine = fresh_engine(CASES["0-fp16"], 0)
    with pytest.raises(zeroimpl.CheckpointError, match=r"128 times too small.*load_optimizer"):
        engine.load_checkpoint(saved / "0-fp16")
    engine.load_checkpoint(saved / "0-fp16", load_optimizer_states=False)
    master = safe_get_full_fp32_param(engine.module.head.bias)
    assert torch.equal(master, small["trained"]["head.bias"]["master"])


@on_ranks(2)
def test_stage_0_loads_into_a_compiled_model_with_an_empty_group(saved):
    case = CASES["0-fp32"]
    model = cases.Model(case, seed=1)
    optimizer = torch.optim.AdamW([*cases.groups(model), {"params": []}], **cases.ADAM)
    model.first = torch.compile(model.first, backend="eager")
    config = {"train_batch_size": cases.BATCH, "zero_optimization": {"stage": 2}}
    engine, *_ = zeroimpl.initialize(model=model, optimizer=optimizer, config=config)
    engine.load_checkpoint(saved / "0-fp32")
    expected = torch.load(saved / "0-fp32" / "expected.pt")["trained"]["first.weight"]["exp_avg"]
    assert torch.equal(safe_get_full_optimizer_state(model.first.weight, "exp_avg"), expected)


@on_ranks(2)
def test_stage_0_into_other_groups_is_refused_but_for_its_weights(saved):
    engine = fresh_engine(CASES["0-fp32"], 3, groups=lambda model: cases.groups(model)[::-1])
    with (
        pytest.warns(UserWarning, match="same groups and order"),
        pytest.raises(CheckpointError, match="load_optimizer_states=False"),
    ):
        engine.load_checkpoint(saved / "0-fp32")
    with pytest.warns(UserWarning):
        engine.load_checkpoint(saved / "0-fp32", load_optimizer_states=False)
    expected = torch.load(saved / "0-fp32" / "expected.pt")["trained"]["first.weight"]["master"]
    assert torch.equal(safe_get_full_fp32_param(engine.module.first.weight), expected)


@on_ranks(2)
def test_damage_is_an_error_on_all_and_changes_nothing(saved, tmp_path):
    folder, name = tmp_path / "copy", "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    if dist.get_rank() == 0:
        path = shutil.copytree(saved / "2-fp16", folder) / "global_step5" / name
        moment = torch.load(folder / "expected.pt")["trained"]["head.bias"]["exp_avg"]
        data = bytearray(path.read_bytes())
        data[data.index(moment.numpy().tobytes())] ^= 1
        path.write_bytes(data)
    dist.barrier()
    engine = fresh_engine(CASES["2-fp16"], 2)
    before = engine.full_state_dict()
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        engine.load_checkpoint(folder)
    torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)
    assert engine.global_steps == 0


@pytest.mark.parametrize("name", ["0-bf16", "1-bf16", "3-fp16-host", "universal-3-fp32"])
def test_verify_and_export_need_no_model(saved, tmp_path, name):
    assert cli.main(["checkpoint", "verify", str(saved / name)]) == 0
    assert cli.main(["checkpoint", "export", str(saved / name), str(tmp_path), "--dtype=fp32"]) == 0
    state = get_fp32_state_dict_from_zero_checkpoint(saved / name)
    cases.Model(CASES[name], seed=1).load_state_dict(state)
    exported = load_file(tmp_path / "model.safetensors")
    for key, tensors in torch.load(saved / name / "expected.pt")["trained"].items():
        assert torch.equal(state[key], tensors["master"])
        assert torch.equal(exported[key], tensors["master"])
