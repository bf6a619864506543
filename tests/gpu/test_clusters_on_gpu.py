"""Codecs, hierarchical collectives and optimizers with their own collectives, on the GPU."""

import pytest
import torch
import torch.distributed as dist
from clusters import FEEDBACK, HIERARCHICAL, SECONDARY, ZEROPP
from layouts import config, on_gpus, train
from models import LanguageModel, language_loss
from oracle import DEVICE, Twins, batch

from zeroimpl import ZeroEngine
from zeroimpl.distributed.codecs import BlockCodec


def on_two_nodes(zero, precision="fp32", stage=3, **top):
    settings = config(stage, precision, zero=zero, **top)
    settings["zeroimpl"]["ranks_per_node"] = max(dist.get_world_size() // 2, 1)
    return settings


@on_gpus(max_ranks=1)
def test_the_codec_gives_the_cpu_s_values():
    values = batch(0, 0, 64 * 1001).bfloat16()
    for codec in map(BlockCodec, (8, 4)):
        results = []
        for device in (DEVICE, "cpu"):
            packet = torch.empty(codec.nbytes(len(values)), dtype=torch.uint8, device=device)
            codec.encode(values.to(device), packet)
            codec.decode(packet, out := torch.empty_like(values, device=device))
            results.append(out.cpu())
        assert (results[0] != results[1]).float().mean() < 0.01  # a tie may go the other way


@pytest.mark.filterwarnings("ignore::zeroimpl.ConfigWarning")
@pytest.mark.parametrize(
    "zero", [{"mics_shard_size": 1}, HIERARCHICAL | SECONDARY], ids=["hybrid", "hierarchical"]
)
@on_gpus()
def test_exact_settings(zero):
    settings = on_two_nodes(zero, gradient_accumulation_steps=2)
    train(Twins(LanguageModel(layers=2), settings), language_loss)


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon", "OneBitAdam"])
@on_gpus()
def test_lossy_settings_learn(name):
    params, stage = {"lr": 0.02}, 3
    if name == "OneBitAdam":
        params, stage = {"lr": 0.01, "freeze_step": 4}, 0
    settings = on_two_nodes(ZEROPP | FEEDBACK if stage else {}, "bf16", stage)
    settings["optimizer"] = {"type": name, "params": params}
    engine, losses = ZeroEngine(LanguageModel(layers=2), settings), []
    for _ in range(10):
        losses.append(language_loss(engine, dist.get_rank(), 0))
        engine.backward(losses[-1])
        engine.step()
    assert losses[-1] < 0.9 * losses[0]
