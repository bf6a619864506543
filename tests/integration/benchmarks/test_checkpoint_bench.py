"""The checkpoint benchmark runs, and reports what it has measured."""

from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from swapping import linux_only
from torch import nn

from benchmarks.checkpoints import measuring, save_and_load
from benchmarks.checkpoints.savers import Zeroimpl

pytestmark = linux_only


class Forgetful(Zeroimpl):
    def load(self, path: Path) -> None:
        self.engine.load_checkpoint(path, load_optimizer_states=False)


@on_ranks(2)
def test_a_load_that_loses_the_optimizers_state_fails_the_run(tmp_path):
    saver, x = Forgetful(nn.Linear(4, 4)), torch.randn(2, 4)
    saver.step(x)
    with pytest.raises(SystemExit, match="After a load the losses are"):
        measuring.check_resuming(saver, x, tmp_path)


@on_ranks(2)
def test_the_memory_run_goes_through_its_phases(tmp_path):
    measured = measuring.memory(str(tmp_path), 1)
    assert {"save", "load"} < {title for title, *_ in measured["phases"]}
    assert measured["bytes"] >= 16 * 2048**2
    assert (tmp_path / "live" / "model.safetensors").stat().st_size > 4 * 2048**2


def test_ratios_are_taken_within_a_round():
    rounds = [
        {"disk": 1.0, "save": 2.0, "load": 3.0, "copy": 0.1, "stall": 0.4},
        {"disk": 2.0, "save": 2.5, "load": 1.0, "copy": 0.3, "stall": 0.3},
        {"disk": 9.0, "save": 10.0, "load": 2.0, "copy": 0.2, "stall": 0.3},
    ]
    run = {"written": 1.5e9, "first_stall": 1.2, "rounds": rounds}
    cells = dict(zip(save_and_load.COLUMNS, save_and_load.row("one", run), strict=True))
    assert cells["Share of the disk's rate"] == "0.80 (0.50-0.90)"
    assert cells["Stall in copies"] == "1.50 (1.00-4.00)"
    assert len(save_and_load.row("other", run | {"first_stall": None})) == len(cells)
