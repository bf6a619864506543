"""GPT-2's transposed linear layers compute their gradients in the reducer's buffer too."""

from unittest import mock

import pytest
import torch
from oracle import Twins, config, seeded
from ranks import on_ranks

from zeroimpl.engine import cpu_gradients


@pytest.mark.parametrize(("stage", "checkpointed"), [(2, False), (3, True)])
@on_ranks(2)
def test_layers_of_medium_size_do_unless_a_recompute_could_stop_before_them(stage, checkpointed):
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, rank, step):
        ids = torch.randint(7, (2, 3 + rank), generator=seeded(rank, step))
        return model(ids, labels=ids, use_cache=False).loss

    torch.manual_seed(0)
    dropouts = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    sizes = GPT2Config(vocab_size=7, n_positions=8, n_embd=10, n_layer=1, n_head=2, **dropouts)
    model = GPT2LMHeadModel(sizes)
    if checkpointed:
        model.activation_checkpointing_enable({"use_reentrant": False})
    put = cpu_gradients.Product.put
    with (
        mock.patch.object(cpu_gradients, "MEDIUM_LINEAR", 100),  # all but the head
        mock.patch.object(cpu_gradients.Product, "put", autospec=True, side_effect=put) as spy,
    ):
        Twins(model, config(stage, gradient_accumulation_steps=2)).train(loss, steps=1)
    assert spy.call_count == (0 if checkpointed else 2 * 4)
