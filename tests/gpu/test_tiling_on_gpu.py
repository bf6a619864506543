"""Tiled layers give plain PyTorch's result on the card, and replay its generator for dropout."""

import pytest
import torch
from layouts import config, on_gpus, train
from oracle import DEVICE, Twins, seeded
from torch import nn

from zeroimpl.tiling import TiledMLP


def loss(model, rank, step):
    ids = torch.randint(3, 60, (2, 9 + 4 * rank), generator=seeded(rank, step)).to(DEVICE)
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize(("precision", "store"), [("bf16", "device"), ("fp16", "host")])
@on_gpus()
def test_a_tiled_model(precision, store):
    pytest.importorskip("transformers")
    from architectures import build

    model, settings = build("Gemma2ForCausalLM"), config(3, precision, store)
    model.gradient_checkpointing_enable()
    settings["zeroimpl"]["tiling"] = {"enabled": True, "mlp_tokens": 7, "logits_tokens": 5}
    train(Twins(model, settings), loss)


@on_gpus(max_ranks=1)
def test_backward_draws_the_masks_of_the_forward():
    x = torch.ones(1, 40, 8, device=DEVICE, requires_grad=True)
    y = TiledMLP.apply(nn.Dropout.forward, nn.Dropout(), x, 3, [])
    y.sum().backward()
    assert torch.equal(x.grad, y) and not y.all()
