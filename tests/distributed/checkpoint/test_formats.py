"""A checkpoint of each released format opens, whole. Never write formats/N again.

Each was saved by `write` on two ranks, between two updates, beside all that it held:

    PYTHONPATH=tests/support python tests/distributed/checkpoint/test_formats.py N
"""

import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from oracle import config
from ranks import on_ranks, run
from released_formats import FORMATS, VERSIONS
from resuming import Run, assert_identical

from zeroimpl.checkpoint import get_fp32_state_dict_from_zero_checkpoint
from zeroimpl.utils import safe_get_full_grad


def build(stage, seed):
    return Run(config(stage, "fp16", gradient_accumulation_steps=2), seed)


def shared_state(this):
    gradients = {name: safe_get_full_grad(p) for name, p in this.model.named_parameters()}
    return this.state() | {f"gradient {name}": value for name, value in gradients.items()}


def client_state(rank):
    return {"rank": np.int64(rank), "out": Path("a/b"), "losses": deque([0.5], 9)}


def write(path):
    (this := build(stage=3, seed=0)).train(5)
    this.engine.save_checkpoint(path, client_state=client_state(dist.get_rank()))
    return shared_state(this), this.own_state()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("ranks", "stage"), [(2, 3), (3, 1)])
@on_ranks()
def test_all_of_its_state_loads(version, ranks, stage):
    path, rank = FORMATS / str(version), dist.get_rank()
    shared, own = torch.load(path / "expected.pt")
    _, loaded = (this := build(stage, seed=1)).engine.load_checkpoint(path)
    if ranks == 2:
        assert loaded == client_state(rank)
        assert_identical(this.own_state(), own[rank])
    actual = shared_state(this)
    for state in (actual, shared):  # its other fields are torch's, and change with its version
        state["scheduler"] = state["scheduler"]["last_epoch"]
    assert_identical(actual, shared)
    this.train(1)
    assert this.engine.global_steps == 3


@pytest.mark.parametrize("version", VERSIONS)
def test_its_weights_export(version):
    shared, own = torch.load(FORMATS / str(version) / "expected.pt")
    masters = {key[7:]: value for key, value in shared.items() if key.startswith("master ")}
    others = {"head.weight": masters["embed.weight"]} | {n: own[0][n] for n in ("mean", "calls")}
    exported = get_fp32_state_dict_from_zero_checkpoint(FORMATS / str(version))
    assert_identical(exported, masters | others)


if __name__ == "__main__":
    import test_formats

    (folder := FORMATS / sys.argv[1]).mkdir()
    results = run(2, test_formats.write, path=folder)
    torch.save((results[0][0], [own for _, own in results]), folder / "expected.pt")
