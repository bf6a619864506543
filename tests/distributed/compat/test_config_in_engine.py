"""The checks and warnings of a config that take an engine to test."""

import pytest
from config_reference import BROKEN, BROKEN_PATHS
from models import size, square_loss, stack
from oracle import Twins, config, sgd
from ranks import on_ranks

from zeroimpl import ConfigError, ConfigWarning, ZeroEngine


@on_ranks(2)
def test_an_engine_lists_every_problem_but_those_of_blocks_that_it_does_not_use():
    with pytest.raises(ConfigError) as caught:
        ZeroEngine(stack(), BROKEN)
    assert sorted(p.split(":")[0] for p in caught.value.problems) == sorted(BROKEN_PATHS)
    with pytest.raises(ConfigError) as caught:
        ZeroEngine(stack(), BROKEN, optimizer=sgd)
    assert {p.split(":")[0] for p in caught.value.problems} == BROKEN_PATHS - {"optimizer.type"}


@on_ranks(2)
def test_offload_at_a_low_stage_does_what_its_warning_says():
    def memory(stage, key, warning):
        with pytest.warns(ConfigWarning, match=warning):
            twins = Twins(stack(), config(stage, zero={key: {"device": "cpu"}}))
        return twins.train(square_loss).engine.memory()

    held = memory(0, "offload_optimizer", "whole copy.*gradients stay on the device")
    assert held.on_host == held.optimizer >= 4 * size(stack())
    assert memory(2, "offload_param", "stay on the device").on_host == 0
