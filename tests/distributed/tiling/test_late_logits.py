"""Lazy logits that are read after the forward, when the head may have been edited."""

import pytest
import torch
from oracle import config
from ranks import on_ranks

from zeroimpl import ZeroEngine


@pytest.mark.slow
@on_ranks(2)
def test_an_edit_through_an_alias_from_before_the_forward_is_noticed():
    from long_context import batch, causal_lm

    model = causal_lm(num_hidden_layers=1)
    engine = ZeroEngine(model, config(1, own={"tiling": {"enabled": True}}))
    alias = model.lm_head.weight.data
    with torch.no_grad():
        logits = engine(batch(0, 0)["input_ids"]).logits
        assert logits.argmax(-1).shape == (2, 11)
        alias.add_(1)
        with pytest.raises(RuntimeError, match="the head's weights have changed"):
            logits.logsumexp(-1)
