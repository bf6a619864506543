"""The five schedules. The expected rates are those of DeepSpeed 0.20.3."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from zeroimpl.optim.lr_schedules import (
    LRRangeTest,
    OneCycle,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
)

WARM = {"warmup_num_steps": 4}
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 4}
DECAY = {"cycle_second_step_size": 2, "decay_step_size": 1, "decay_lr_rate": 1}
RANGE = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 4, "lr_range_test_step_rate": 2}
RATIOS = {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "warmup_type": "linear"}

# The rates of the first ten updates of a group whose own rate is 1.
CASES = [
    (partial(WarmupLR, **WARM), [0, 0, 0.5, 0.7925, 1, 1, 1, 1, 1, 1]),
    (partial(WarmupLR, **WARM, warmup_type="linear"), [0, 0, 0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
    (partial(WarmupLR, warmup_min_lr=0.5, warmup_num_steps=1), [0.5, 0.5, 1, 1, 1, 1, 1, 1, 1, 1]),
    (
        partial(WarmupDecayLR, **WARM, total_num_steps=7, warmup_max_lr=3),
        [0, 0, 1.5, 2.3774, 3, 3, 2, 1, 0, 0],
    ),
    (
        partial(WarmupCosineLR, **WARM, total_num_steps=8),
        [0, 0, 0.5, 0.7925, 1, 0.8536, 0.5, 0.1465, 0.0001, 0.0001],
    ),
    (
        partial(WarmupCosineLR, **WARM, **RATIOS, total_num_steps=8),
        [0, 0.2, 0.4, 0.6, 0.8, 0.8682, 0.55, 0.2318, 0.1, 0.1],
    ),
    (partial(OneCycle, **CYCLE, **DECAY), [1, 2, 3, 4, 5, 3, 1, 0.5, 0.3333, 0.25]),
    (partial(OneCycle, **CYCLE, cycle_first_stair_count=2), [1, 1, 3, 3, 5, 3, 3, 1, 1, 1]),
    (partial(LRRangeTest, **RANGE), [1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5]),
    (partial(LRRangeTest, **RANGE, lr_range_test_staircase=True), [1, 1, 1, 1, 3, 3, 3, 3, 5, 5]),
]


def groups(*rates):
    return SimpleNamespace(param_groups=[{"lr": lr, "betas": (0.5, 0.5)} for lr in rates])


def history(schedule, updates=10, key="lr"):
    """What the last group holds at each update."""
    values = []
    for _ in range(updates):
        assert schedule.get_last_lr() == [group["lr"] for group in schedule.optimizer.param_groups]
        values.append(schedule.optimizer.param_groups[-1][key])
        schedule.step()
    return values


@pytest.mark.parametrize(("make", "expected"), CASES)
def test_rates(make, expected):
    assert history(make(groups(7.0, 1.0))) == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize(("make", "expected"), CASES)
def test_a_resumed_schedule_sets_the_rate_at_once(make, expected):
    first, resumed = make(groups(1.0)), make(groups(1.0))
    history(first, 3)
    resumed.load_state_dict(first.state_dict())
    for schedule in (resumed, make(groups(1.0), last_batch_iteration=2)):
        assert history(schedule, 7) == pytest.approx(expected[3:], abs=6e-5)


def test_one_cycle_moves_momentum_against_the_rate():
    schedule = OneCycle(groups(1.0), **CYCLE, **DECAY, decay_mom_rate=0.01)
    first, second = zip(*history(schedule, key="betas"), strict=True)
    assert first == pytest.approx([0.8, 0.875, 0.85, 0.825, 0.8, 0.85, 0.9, 0.909, 0.918, 0.927])
    assert set(second) == {0.99}


def test_one_cycle_on_an_optimizer_without_betas():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with pytest.warns(UserWarning, match="cycle_momentum"):
        OneCycle(optimizer, **CYCLE).step()
    assert "betas" not in optimizer.param_groups[0]


def test_a_value_for_each_group():
    schedule = WarmupLR(groups(1.0, 1.0), warmup_max_lr=[2, 4], **WARM)
    schedule.step(1)
    assert schedule.get_lr() == pytest.approx([1, 2])
    with pytest.raises(ValueError, match="warmup_max_lr has 2 values for 1 parameter groups"):
        WarmupLR(groups(1.0), warmup_max_lr=[2, 4])


def test_a_tensor_rate_is_written_in_place():
    rate = torch.tensor(2.0)
    WarmupLR(groups(rate), **WARM).step(1)
    assert rate.item() == 1


def test_a_warm_up_of_zero_is_the_shortest_one():
    assert history(WarmupLR(groups(1.0), warmup_num_steps=0), 4) == [0, 0, 1, 1]


def test_wrong_arguments():
    with pytest.raises(ValueError, match="warmup_type"):
        WarmupLR(groups(1.0), warmup_type="cosine")
    with pytest.warns(UserWarning, match="never peaks"):
        WarmupDecayLR(groups(1.0), total_num_steps=10)


def test_one_cycle_reports_the_top_momentum_before_its_first_step():
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    schedule = OneCycle(optimizer, 0.1, 0.2, cycle_first_step_size=2, cycle_min_mom=0.5)
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.99)  # as in DeepSpeed
    reported = []
    for _ in range(5):
        reported.append(schedule.get_mom()[0][0])
        schedule.step()
    assert reported == pytest.approx([0.9, 0.7, 0.5, 0.7, 0.9])
