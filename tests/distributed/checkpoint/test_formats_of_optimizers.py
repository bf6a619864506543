"""What test_formats.py leaves out: each optimizer's state, compression errors, strides and extras.

Never write formats/N-optimizers again. Each tag was saved by `write` on two ranks:

    PYTHONPATH=tests/support python tests/distributed/checkpoint/test_formats_of_optimizers.py N
"""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from clusters import FEEDBACK
from oracle import config
from ranks import on_ranks, run
from released_formats import FORMATS, VERSIONS
from resuming import assert_identical
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.utils import safe_get_full_fp32_param


def case(stage, name, precision="fp32", zero=None, **params):
    return config(stage, precision, zero=zero, optimizer={"type": name, "params": params})


CASES = {
    "lamb": case(3, "Lamb", lr=0.1),
    "muon": case(2, "Muon", lr=0.1),
    "bf16-state": case(3, "AdamW", "bf16", lr=0.1, fp32_optimizer_states=False),
    "error-feedback": case(2, "SGD", zero=FEEDBACK, lr=0.1, momentum=0.9),
    "1-bit-adam": case(0, "OneBitAdam", lr=0.1, freeze_step=2),
    "1-bit-lamb": case(0, "OneBitLamb", lr=0.1, freeze_step=2),
    "0-1-adam": case(0, "ZeroOneAdam", lr=0.1, var_freeze_step=2),
}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.linear, self.calls = nn.Linear(5, 7), 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self):
        self.calls += 1
        shift = dist.get_rank() + self.calls
        aims = ((torch.arange(p.numel()) * 3 + shift) % 7 - 3.25 for p in self.parameters())
        pairs = zip(self.parameters(), aims, strict=True)
        return sum((p.flatten() - aim).square().mean() for p, aim in pairs)


def train(engine, steps):
    for _ in range(steps):
        engine.backward(engine())
        engine.step()
    return engine


def masters(engine):
    return {name: safe_get_full_fp32_param(p).clone() for name, p in engine.named_parameters()}


def state(engine):
    """All that this rank holds."""
    found = masters(engine) | {"calls": engine.module.calls}
    for name, param in engine.named_parameters():
        for key, value in engine.optimizer.state[param].items():
            found[f"{key} of {name}"] = value.clone() if torch.is_tensor(value) else value
    for gradient in engine._parts.runtime.reducer.gradients.values():
        found |= {
            f"{k} of {gradient.unit.plan.name}": s.read() for k, s in gradient.carried.items()
        }
    return found


def write(path):
    expected = {}
    for name, settings in CASES.items():
        (engine := train(ZeroEngine(Small(), settings), 5)).save_checkpoint(path, name)
        expected[name] = state(engine), masters(train(engine, 1))
    return expected


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_it_loads_whole_and_goes_on_as_the_saver_did(name, version):
    path = FORMATS / f"{version}-optimizers"
    saved, later = torch.load(path / "expected.pt")[dist.get_rank()][name]
    (engine := ZeroEngine(Small(), CASES[name])).load_checkpoint(path, name)
    assert_identical(state(engine), saved)
    torch.testing.assert_close(masters(train(engine, 1)), later, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", ["1-bit-adam", "1-bit-lamb", "0-1-adam"])
@on_ranks(2)
def test_errors_without_an_index_load_under_another_plan(name):
    settings = copy.deepcopy(CASES[name])
    settings["zeroimpl"]["min_unit_size"] = 10**6
    same, other = ZeroEngine(Small(), CASES[name]), ZeroEngine(Small(), settings)
    assert len(same.plan.units) > len(other.plan.units)
    for engine in (same, other):
        engine.load_checkpoint(FORMATS / "1-optimizers", name)
    assert_identical(masters(train(other, 3)), masters(train(same, 3)))


if __name__ == "__main__":
    import test_formats_of_optimizers

    (folder := FORMATS / f"{sys.argv[1]}-optimizers").mkdir()
    torch.save(run(2, test_formats_of_optimizers.write, path=folder), folder / "expected.pt")
