"""Each awkward model trains to plain PyTorch's gradients and weights, unannotated."""

import pytest
from awkward import CASES
from oracle import Twins, config
from ranks import on_ranks

from zeroimpl.utils import set_z3_leaf_modules

SETTINGS = {
    "stage 2": config(2),
    "stage 3": config(3),
    "stage 3, merged and kept": config(
        3, own={"min_unit_size": 400}, zero={"max_reuse_distance": 900, "prefetch_bucket_size": 900}
    ),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_awkward_model(name, settings):
    case = CASES[name]
    twins = Twins(case(), SETTINGS[settings], tolerance=2e-3 if name == "Lora" else None)
    twins.train(case.loss, steps=2, check_weights=False)
    twins.train(case.loss, steps=3, check_gradients=False, check_weights=False).check_weights()


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("name", ["ExpertsByData", "LayerDrop", "RankWithoutAnyGradient"])
@on_ranks(3)
def test_ranks_that_differ_under_accumulation(name, stage):
    settings = config(stage, gradient_accumulation_steps=3, gradient_clipping=0.05)
    Twins(CASES[name](), settings).train(CASES[name].loss)


@pytest.mark.parametrize("how", ["function", "config"])
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_leaf_modules_become_one_unit(how, stage):
    case = CASES["ExpertsByData"]
    model, leaf = case(), {}
    if how == "function":
        assert model.experts in set_z3_leaf_modules(model, ["ModuleList"])
    else:
        leaf = {"leaf_module": {"name_suffixes": ["experts"]}}
    twins = Twins(model, config(stage, zero=leaf)).train(case.loss)
    assert [unit.name for unit in twins.engine.plan.units if "experts" in unit.name] == ["experts"]
