"""The ranks' side of test_two_nodes.py: python two_node_job.py FUNCTION [SETTING ...]

A rank that pauses leaves a file NAME.RANK, and goes on once the test has made the file NAME.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # Collecting among torch's objects takes a quarter of a rank's time.

import torch
import torch._dynamo
import torch.distributed as dist
from models import LanguageModel, language_loss, square_loss, stack
from oracle import Twins, config
from torch import nn

from zeroimpl import ZeroEngine

TIMEOUT = 5
LONG = {"timeout": 600}
SETTINGS = {
    "plain": {},
    "two-hops": {"mics_hierarchical_params_gather": True},
    "hybrid": {"mics_shard_size": 2},
    "secondary": {"zero_hpz_partition_size": 2},
    "zero++": {
        "zero_hpz_partition_size": 2,
        "zero_quantized_weights": True,
        "zero_quantized_gradients": True,
    },
}


def pause(name, value=None):
    note = Path(f".{name}.{os.environ['RANK']}")
    note.write_text(json.dumps(value))
    note.rename(note.name[1:])
    while not Path(name).exists():
        time.sleep(0.02)


def build(setting, width):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    settings = config(3, zero=SETTINGS[setting], own=LONG, optimizer={"type": "AdamW"})
    return ZeroEngine(model, settings)


def train(engine, steps):
    for step in range(steps):
        engine.backward(square_loss(engine, dist.get_rank(), step, engine.module[0].in_features))
        engine.step()


def compare(*settings):
    for setting in settings:
        torch.manual_seed(0)
        twins = Twins(LanguageModel(), config(3, zero=SETTINGS[setting], own=LONG))
        twins.train(language_loss).engine.destroy()
        print(f"{setting} matches on rank {twins.rank} of {twins.ranks}\n", end="")


def compare_in_a_group_of_the_script(rank, address, interface):
    """Only the script's own group is told an interface, as only NCCL is in a job on GPUs."""
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    dist.init_process_group("gloo", f"tcp://{address}:29600", rank=int(rank), world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]
    torch.manual_seed(0)
    Twins(stack(2), config(3, own=LONG), process_group=dist.group.WORLD).train(square_loss)


def compare_and_measure(*settings):
    compare("plain")
    for setting in settings:
        train(engine := build(setting, 1024), 2)
        before = engine.stats().internode_bytes
        pause(f"before {setting}")
        train(engine, 2)
        pause(f"after {setting}", engine.stats().internode_bytes - before)
        engine.destroy()


def be_cut(setting):
    """The cut comes in the middle of a forward, with gathers in flight."""
    train(engine := build(setting, 512), 2)
    # The last config counts. Start-up, whose length depends on the machine's load, is over.
    ZeroEngine(stack(1), config(3, own={"timeout": TIMEOUT}))
    engine.module[1].register_forward_hook(lambda *_: pause("cut", os.getpid()))
    train(engine, 2)


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    globals()[sys.argv[1]](*sys.argv[2:])
