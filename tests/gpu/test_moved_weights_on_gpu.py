"""A script frees the card by moving tensors through `.data`, as ms-swift does, and trains on."""

import pytest
from layouts import config, on_gpus
from models import LanguageModel, language_loss
from moving_through_data import train_with_rollouts
from oracle import Twins, adamw


@pytest.mark.parametrize("stage", [2, 3])
@on_gpus()
def test_weights_and_optimizer_state_leave_the_card_and_return(stage):
    twins = Twins(LanguageModel(layers=2), config(stage, "bf16"), adamw)
    train_with_rollouts(twins, language_loss)
