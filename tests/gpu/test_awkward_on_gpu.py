"""The awkward models on the card, where backward has a thread of its own."""

import pytest
from awkward import CASES
from layouts import config, on_gpus, train
from oracle import Twins

BF16_INSIDE = {"Lora": 2e-3}


@pytest.mark.parametrize("name", CASES)
@on_gpus(max_ranks=3)  # some of them have a layer for each rank
def test_awkward_model(name):
    case = CASES[name]
    for settings in (config(3), config(2, store="host")):
        train(Twins(case(), settings, tolerance=BF16_INSIDE.get(name)), case.loss)
