"""The loss scale. The sequences of scales are those of DeepSpeed 0.20.3."""

import pytest

from zeroimpl.config import load_config
from zeroimpl.optim.loss_scale import LossScale

STEPS = "OcOOcccccccO"  # O overflows, c is clean.


def make(**fp16):
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 3, **fp16}
    return LossScale(load_config({"fp16": fp16}).fp16)


def run(scale, steps):
    values = []
    for step in steps:
        scale.update(overflow=step == "O")
        values.append(scale.value)
    return values


@pytest.mark.parametrize(
    ("consecutive", "expected"),
    [
        (False, [16, 16, 8, 4, 4, 4, 4, 8, 8, 8, 16, 16]),
        (True, [16, 16, 16, 8, 8, 8, 8, 16, 16, 16, 32, 32]),
    ],
)
def test_dynamic_sequence(consecutive, expected):
    assert run(make(consecutive_hysteresis=consecutive), STEPS) == expected


@pytest.mark.parametrize(
    ("fp16", "value"), [({"loss_scale": 0.5}, 0.5), ({"enabled": False, "loss_scale": 128}, 1)]
)
def test_a_fixed_scale_never_moves_and_has_no_floor(fp16, value):
    scale = make(hysteresis=1, **fp16)
    assert set(run(scale, STEPS)) == {value}
    assert not scale.dynamic
    assert not scale.at_floor


def test_the_floor_is_reached_by_halving():
    scale = make(min_loss_scale=5)
    assert run(scale, "OO") == [16, 8]
    assert not scale.at_floor
    assert run(scale, "O") == [5]
    assert scale.at_floor


def test_hysteresis_applies_at_the_floor_too():
    scale = make(min_loss_scale=16)
    assert not scale.at_floor
    scale.update(overflow=True)
    assert scale.at_floor


@pytest.mark.parametrize("stop", range(1, len(STEPS)))
def test_resuming_continues_the_sequence(stop):
    first, resumed = make(), make()
    run(first, STEPS[:stop])
    resumed.load_state_dict(first.state_dict())
    assert run(resumed, STEPS[stop:]) == run(first, STEPS[stop:])


def test_a_saved_scale_does_not_cross_between_fixed_and_dynamic():
    fixed, dynamic = make(loss_scale=128), make()
    fixed.load_state_dict(dynamic.state_dict())
    dynamic.load_state_dict(fixed.state_dict())
    assert (fixed.value, dynamic.value) == (128, 16)
