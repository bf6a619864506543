"""Sequence parallelism across all ranks gives what plain PyTorch gives on the same card."""

from importlib.util import find_spec

import pytest
import torch.distributed as dist
from layouts import config, on_gpus, train
from oracle import DEVICE, Twins

from zeroimpl import checkpointing


def loss(model, rank, step):
    from long_context import batch

    given = batch(rank, step)
    use_cache = given.pop("use_cache")
    return model(**{name: t.to(DEVICE) for name, t in given.items()}, use_cache=use_cache).loss


@pytest.mark.skipif(not find_spec("transformers"), reason="the engine slices only its models")
@pytest.mark.parametrize(("stage", "store", "tiled"), [(1, "device", False), (3, "host", True)])
@on_gpus()
def test_sliced_sequences(stage, store, tiled):
    """A single rank slices nothing."""
    from long_context import causal_lm

    ranks, model = dist.get_world_size(), causal_lm(num_hidden_layers=1)
    settings = config(stage, store=store, sequence_parallel_size=ranks)
    if tiled:
        settings["zeroimpl"]["tiling"] = {"enabled": True, "mlp_tokens": 5, "logits_tokens": 4}
        settings["activation_checkpointing"] = {"cpu_checkpointing": True}
        model._set_gradient_checkpointing(True, checkpointing.checkpoint)
    twins = train(Twins(model, settings), loss)
    assert (twins.engine.stats().model_bytes > 0) == (ranks > 1)
