"""GPUDirect Storage, where the card, its driver and the disk of the temporary directory have it."""

import pytest
import ranks
import torch.distributed as dist
from layouts import config
from models import LanguageModel, language_loss
from offloading import assert_same
from oracle import adamw
from torch import manual_seed

from zeroimpl import ZeroEngine

ABSENT = ("nvidia-fs driver", "without cuFile", "refuses O_DIRECT", "cuFile refuses")


def train_both_ways():
    """Return why GPUDirect Storage is absent, or None once it has given the staged path's bits."""
    weights, copied = [], []
    for use_gds in (True, False):
        manual_seed(0)
        top = {"aio": {"use_gds": use_gds}, "gradient_accumulation_steps": 2}
        try:
            engine = ZeroEngine(LanguageModel(), config(3, "bf16", "nvme", **top), optimizer=adamw)
        except (OSError, RuntimeError) as error:
            if any(words in str(error) for words in ABSENT):
                return str(error)
            raise
        for batch in range(6):
            engine.backward(language_loss(engine, dist.get_rank(), batch))
            engine.step()
        copied.append(engine._parts.runtime.resources.stores.copy_engine.copied_bytes)
        weights.append(engine.full_state_dict())
        engine.destroy()
    assert_same(*weights, "GPUDirect Storage")
    assert copied[0] == 0 < copied[1]
    return None


def test_the_same_bits_as_through_the_host(world, seconds):
    if reason := ranks.run_in(world, train_both_ways, {}, seconds)[0]:
        pytest.skip(reason)
