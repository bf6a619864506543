"""Every stage, store and precision gives what plain PyTorch gives on the same card."""

import pytest
import torch
from layouts import config, on_gpus, train
from models import LanguageModel, language_loss
from oracle import DEVICE, Twins, adamw, sgd

from zeroimpl import ZeroEngine

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])
ACCUMULATING = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.3}


@STAGES
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@on_gpus()
def test_stages_and_precisions(precision, stage):
    for optimizer, options in [(sgd, {}), (adamw, ACCUMULATING)]:
        twins = Twins(LanguageModel(), config(stage, precision, **options), optimizer)
        train(twins, language_loss)
        assert twins.engine.device.type == DEVICE.type


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("store", ["host", "nvme"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on_gpus()
def test_stores(precision, store, stage):
    for optimizer, options in [(sgd, {}), (adamw, ACCUMULATING)]:
        twins = Twins(LanguageModel(), config(stage, precision, store, **options), optimizer)
        memory = train(twins, language_loss).engine.memory()
        assert (memory.on_host if store == "host" else memory.on_disk) >= memory.optimizer > 0


@pytest.mark.parametrize("store", ["device", "host"])
@on_gpus()
def test_collectives_as_the_engine_chooses(store):
    """A single rank then has none, which is what the benchmark measures first."""
    settings = config(3, "bf16", store, collectives="auto", **ACCUMULATING)
    train(Twins(LanguageModel(), settings, adamw), language_loss)


@on_gpus()
def test_fp32_accumulation_with_bf16():
    settings = config(3, "bf16", data_types={"grad_accum_dtype": "fp32"}, **ACCUMULATING)
    memory = train(Twins(LanguageModel(), settings), language_loss).engine.memory()
    assert memory.gradients == 2 * memory.weights


@pytest.mark.parametrize("stage", [2, 3])
@on_gpus()
def test_autocast(stage):
    settings = config(stage, torch_autocast={"enabled": True, "dtype": "bf16"})
    twins = Twins(LanguageModel(), settings, tolerance=3e-2)
    plain = twins.plain.model
    plain.forward = torch.autocast(DEVICE.type, torch.bfloat16)(plain.forward)
    assert twins.engine(torch.tensor([1], device=DEVICE)).dtype == torch.bfloat16
    train(twins, language_loss)


@pytest.mark.parametrize("store", ["device", "host"])
@on_gpus()
def test_an_overflow_on_one_rank_skips_the_step_on_all(store):
    engine = ZeroEngine(LanguageModel(), config(3, "fp16", store), optimizer=adamw)
    before, rank = engine.full_state_dict(), engine.global_rank
    for factor, applied in [(1e9 if rank == 0 else 1, False), (1, True)]:
        torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)
        engine.backward(language_loss(engine, rank, 0) * factor)
        engine.step()
        assert engine.was_step_applied() == applied
